"""The example types, and the checks on a row that is in llm-foundry's own shape."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.data.images.image import shown
from llmfoundry.data.rows.tools import parse_calls, parse_tools
from llmfoundry.utils import exceptions as errors

Message = dict[str, Any]
Turns = Sequence[Mapping[str, Sequence[int]]]

IGNORE_INDEX = -100
_MAX_MESSAGES = 4096
ROLES = {"system", "user", "assistant", "tool"}
MESSAGE_KEYS = {"role", "content", "tool_calls", "tool_call_id", "name", "reasoning_content", "weight"}


@dataclass(frozen=True)
class PromptResponse:
    prompt: str
    response: str


@dataclass(frozen=True)
class Continuation(PromptResponse):
    """The two parts of one text. No chat template is applied to it."""


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Text:
    """A document, all of whose tokens are trained on."""

    text: str

    @classmethod
    def of(cls, written: object) -> Self:
        if not isinstance(written, str):
            raise errors.InvalidContentTypeError(type(written).__name__, "A document's text must be a string")
        return cls(written)


@dataclass(frozen=True)
class Tokenized:
    """A sequence that the user has tokenized, with a flag for each token that is trained."""

    ids: list[int]
    is_trained: list[bool]


@dataclass(frozen=True)
class Segments:
    """A text in pieces, with a flag for each piece that is trained. No token is added to them, not even BOS or EOS."""

    texts: list[str]
    is_trained: list[bool]

    @property
    def prompt(self) -> str:
        """The text before the last run of trained pieces."""
        flags = "".join("01"[each] for each in self.is_trained)
        return "".join(self.texts[: len(flags.rstrip("0").rstrip("1"))])


ParsedExample = PromptResponse | Chat | Text | Tokenized | Segments


def exchange(request: str, reply: str) -> list[Message]:
    return [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]


def as_chat(example: PromptResponse | Chat) -> Chat:
    return example if isinstance(example, Chat) else Chat(exchange(example.prompt, example.response))


def is_trained_reply(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def as_context(messages: list[Message]) -> list[Message]:
    """Returns the messages with none of their replies trained."""
    return [{**each, "weight": 0} if each["role"] == "assistant" else each for each in messages]


def prompt_of(example: object) -> Any:
    """Returns the input to show beside a prediction, for the parsed example of any task."""
    if isinstance(example, Tokenized):
        return ""
    if isinstance(example, Segments):
        return example.prompt
    if isinstance(example, Chat):
        return "".join(map(shown, example.messages[-2:-1]))
    first = next(iter(vars(example).values()))
    # A classifier reads one text or a pair.
    return (first[0] if len(first) == 1 else list(first)) if isinstance(first, tuple) else first


def parse_chat(example: Mapping[str, Any]) -> Chat:
    written = example["messages"]
    if not isinstance(written, list):
        raise errors.InvalidMessageTypeError(type(written).__name__)
    if len(written) < 2:
        raise errors.NotEnoughChatDataError()
    if len(written) > _MAX_MESSAGES:
        raise errors.InvalidConversationError(f"The chat has more than {_MAX_MESSAGES:,} messages.")
    last_role = as_mapping(written[-1]).get("role", "assistant")
    if last_role != "assistant":
        raise errors.InvalidLastChatMessageRoleError(last_role, {"assistant"})
    messages: list[Message] = []
    for message in map(_parse_message, written):
        if messages and message["role"] == messages[-1]["role"] != "tool":
            raise errors.ConsecutiveRepeatedChatRolesError(message["role"])
        messages.append(message)
    tools = parse_tools(example["tools"]) if example.get("tools") else None
    switches = example.get("chat_template_kwargs") or {}
    if not isinstance(switches, dict):
        raise errors.InvalidConversationError("'chat_template_kwargs' must be a mapping.")
    return Chat(messages, tools, switches)


def as_mapping(value: object) -> Mapping[str, Any]:
    if not isinstance(value, dict) and not isinstance(value, Mapping):
        raise errors.InvalidExampleTypeError(type(value).__name__)
    return value


def join_turns(turns: Turns, config: FormatConfig) -> tuple[list[int], list[int]]:
    """Returns the ids and aligned labels of llm-foundry's turns, each a prompt's `input_ids` and a reply's `labels`."""
    ids: list[int] = []
    labels: list[int] = []
    for number, turn in enumerate(turns, start=1):
        prompt, reply = list(turn["input_ids"]), list(turn["labels"])
        is_reply_trained = config.target_responses == "all" or number == len(turns)
        ids += prompt + reply
        labels += prompt if config.trains_prompt_of(len(prompt)) else [IGNORE_INDEX] * len(prompt)
        labels += reply if is_reply_trained else [IGNORE_INDEX] * len(reply)
    return ids, labels


def _parse_message(written: object) -> Message:
    keys = as_mapping(written)
    if "role" not in keys or not ("content" in keys or keys.get("tool_calls")):
        raise errors.UnknownExampleTypeError(keys, "A message must have both 'role' and 'content'.")
    # Only `parse_messages` makes a tuple of images.
    if set(keys) - MESSAGE_KEYS - ({"images"} if isinstance(keys.get("images"), tuple) else set()):
        raise errors.IncorrectMessageKeyQuantityError(list(keys))
    if not isinstance(keys["role"], str) or keys["role"] not in ROLES:
        raise errors.InvalidRoleError(keys["role"], ROLES)
    message = {key: value for key, value in keys.items() if value is not None and (key != "tool_calls" or value)}
    message["content"] = _text_of(message.get("content", "" if "tool_calls" in message else None))
    if "tool_calls" in message:
        message["tool_calls"] = parse_calls(message["tool_calls"])
    if not isinstance(message.get("reasoning_content", ""), str):
        raise errors.InvalidConversationError("A message's 'reasoning_content' must be a string.")
    if message.get("weight", 1) not in (0, 1):
        raise errors.InvalidConversationError("A message's 'weight' must be 0 (not trained) or 1.")
    return message


def _text_of(content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise errors.InvalidContentTypeError(type(content).__name__)
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if kind != "text" or not isinstance(part.get("text"), str):
            raise errors.InvalidContentTypeError(f"a list with a part of type {kind!r}")
    return "".join(part["text"] for part in content)
