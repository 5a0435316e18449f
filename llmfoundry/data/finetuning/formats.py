"""The shapes in which people keep their rows, each detected per row and turned into one of the example types."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import Any

from llmfoundry.config.data import FormatConfig
from llmfoundry.data.finetuning.examples import (
    MESSAGE_KEYS,
    Chat,
    Message,
    PromptResponse,
    Text,
    as_mapping,
    parse_chat,
    parse_pair,
)
from llmfoundry.data.jsonl import parse_line
from llmfoundry.utils import exceptions as errors
from llmfoundry.utils.names import plain_name

Row = dict[str, Any]

_SPEAKERS = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function_response"), "tool"),
    "system": "system",
}
_OPENAI_ROLES = {"developer": "system", "function": "tool"}
_WRITTEN_MESSAGE_KEYS = frozenset({*MESSAGE_KEYS, "function_call", "thinking", "reasoning"})
_REPLY_KEYS = "response", "completion", "output"
_SHAREGPT_KEYS = frozenset({"from", "value", "weight"})


@dataclass(frozen=True)
class _Format:
    required: tuple[str, ...]
    optional: tuple[str, ...]
    convert: Callable[[Row, bool], PromptResponse | Chat | Text]


def parse_row(written: object, config: FormatConfig) -> PromptResponse | Chat | Text:
    row = pick_columns(written, config.columns)
    # A table gives each row the columns of all the types in it.
    filled = {key for key, value in row.items() if key not in _KEYS or not (value is None or value == "")}
    present = [each for each in _FORMATS if all(map(row.__contains__, each.required))]
    # `text` comes last, so that an example with an empty reply is not taken for a document.
    whole = (each for each in present if each is not _FORMATS[-1] and filled.issuperset(each.required))
    begun = (each for each in present if filled.intersection(each.required))
    found = next(chain(whole, begun, present), None)
    is_ambiguous = {"response", "completion"} <= filled
    if (
        not found
        or is_ambiguous
        or (filled.difference(found.required, found.optional) and not config.ignore_extra_keys)
    ):
        if {"chosen", "rejected"} <= set(map(plain_name, map(str, row))):
            raise errors.PreferenceDataError(row)
        raise errors.UnknownExampleTypeError(row)
    own = {key: row[key] for key in (*found.required, *filled.intersection(found.optional))}
    return found.convert(own, config.ignore_extra_keys)


def parse_request(written: object, config: FormatConfig) -> Chat | str:
    """What a row asks. It need not have a reply, and one that it has is left out."""
    columns = {key: name for key, name in (config.columns or {}).items() if key not in _REPLY_KEYS}
    row = {key: value for key, value in pick_columns(written, columns).items() if key not in _REPLY_KEYS}
    settings, reply = FormatConfig(ignore_extra_keys=True), {"role": "assistant", "content": "-"}
    if row.keys() & {"prompt", "instruction"} and not any(row.get(each.required[0]) for each in _FORMATS):
        raise errors.InvalidCellError("prompt", "must not be empty")
    if row.get("prompt"):
        row["response"] = [reply] if isinstance(row["prompt"], list) else "-"
    elif row.get("instruction"):
        row["output"] = "-"
    try:
        example = parse_row(row, settings)
    except (errors.InvalidLastChatMessageRoleError, errors.NotEnoughChatDataError):
        key = "conversations" if row.get("conversations") or "messages" not in row else "messages"
        example = parse_row({**row, key: [*_items(row[key]), reply]}, settings)
    if isinstance(example, Chat):
        return replace(example, messages=example.messages[:-1])
    return example.prompt if isinstance(example, PromptResponse) else example.text


def document_of(written: object, columns: Mapping[Any, str] | None) -> Text | None:
    """A chunk's record is a document if it has `text` or `content`, whatever else it has, unless that is an example."""
    row = pick_columns(written, columns) if columns else _respelled(as_mapping(written), _RECORD_KEYS)
    key = "content" if row.get("text") is None and "content" in row else "text"
    is_example = len(row) > 1 and any(
        all(map(row.__contains__, each.required)) and any(map(row.get, each.required)) for each in _FORMATS[:-1]
    )
    return Text.of(row[key]) if key in row and not is_example else None


def pick_columns(written: object, columns: Mapping[Any, str] | None) -> Row:
    """Apply `dataset.columns`. Keys match whatever their letter case and spaces."""
    if not columns:
        return _respelled(as_mapping(written), _KEYS)
    row = _respelled(as_mapping(written), frozenset(columns.values()))
    for key, column in columns.items():
        if column not in row and key not in ("tools", "input", "system") and not key == column == "text_pair":
            raise errors.MissingColumnError(column, row)
    return {key: row.get(column) for key, column in columns.items()}


def _respelled(mapping: Mapping[Any, Any], wanted: frozenset[str]) -> Row:
    """Rename keys that are a wanted one in another spelling, unless two would collide."""
    if wanted.issuperset(mapping):
        return dict(mapping)
    spelling = _spellings(wanted)
    renamed = {key if key in wanted else spelling.get(plain_name(str(key)), key): mapping[key] for key in mapping}
    return renamed if len(renamed) == len(mapping) else dict(mapping)


@lru_cache
def _spellings(wanted: Collection[str]) -> dict[str, str]:
    return {plain_name(name): name for name in wanted}


def _structured(value: Any) -> Any:
    """Cells and parquet columns hold lists as JSON text, whole or item by item."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return parse_line(value)
        except errors.BrokenLineError as error:
            reason = error.error.partition(". ")[0].rstrip(".")
            message = f"A cell that must hold a list in JSON, with double quotes, does not: {reason}."
            raise errors.BrokenLineError(message, kind="Not JSON in a cell") from None
    return (
        [_structured(item) if isinstance(item, str) else item for item in value] if isinstance(value, list) else value
    )


def _items(value: Any) -> list[Any]:
    if not isinstance(items := _structured(value), list):
        raise errors.InvalidMessageTypeError(type(items).__name__)
    return items


def _message(written: object, ignore_extra_keys: bool) -> Message:
    message = _respelled(as_mapping(written), _WRITTEN_MESSAGE_KEYS)
    if isinstance(role := message.get("role"), str):
        role = role.strip().lower()
        message["role"] = _OPENAI_ROLES.get(role, role)
    if call := message.pop("function_call", None):
        message["tool_calls"] = [call]
    for other_name in ("thinking", "reasoning"):
        if other_name in message and not message.get("reasoning_content"):
            message["reasoning_content"] = message.pop(other_name)
    if "tool_calls" in message:
        message["tool_calls"] = _structured(message["tool_calls"])
    if ignore_extra_keys and "role" in message:
        return {key: value for key, value in message.items() if key in MESSAGE_KEYS}
    return message


def _chat(messages: list[Message], row: Row) -> Chat:
    if "system" in row and (system := {"role": "system", "content": row["system"]}) not in messages[:1]:
        messages = [system, *messages]
    tools = _structured(row.get("tools"))
    if "functions" in row and not tools:
        tools = [{"type": "function", "function": function} for function in _items(row["functions"])]
    switches = _structured(row.get("chat_template_kwargs"))
    return parse_chat({"messages": messages, "tools": tools, "chat_template_kwargs": switches})


def _from_messages(row: Row, ignore_extra_keys: bool) -> Chat:
    return _chat([_message(each, ignore_extra_keys) for each in _items(row["messages"])], row)


def _from_sharegpt(row: Row, ignore_extra_keys: bool) -> Chat:
    messages = []
    for written in _items(row["conversations"]):
        turn = _respelled(as_mapping(written), _SHAREGPT_KEYS)
        if "from" in turn and "value" in turn:
            speaker, value = plain_name(str(turn.pop("from"))), turn.pop("value")
            if speaker not in _SPEAKERS:
                raise errors.InvalidRoleError(speaker, set(_SPEAKERS))
            if speaker == "function_call":
                calls = _structured(value)
                turn["tool_calls"], value = calls if isinstance(calls, list) else [calls], None
            turn |= {"role": _SPEAKERS[speaker], "content": value}
        messages.append(_message(turn, ignore_extra_keys))
    return _chat(messages, row)


def _from_pair(row: Row, ignore_extra_keys: bool) -> PromptResponse | Chat:
    prompt, response = row["prompt"], row.get("response", row.get("completion"))
    if not (isinstance(prompt, list) and isinstance(response, list)):
        pair = parse_pair({"prompt": prompt, "response": response})
        return pair if len(row) == 2 else _chat(exchange(pair.prompt, pair.response), row)
    context, completion = ([_message(each, ignore_extra_keys) for each in _items(side)] for side in (prompt, response))
    if not completion:
        raise errors.InvalidConversationError("The completion is an empty list.")
    return _chat(
        [{**each, "weight": 0} if each.get("role") == "assistant" else each for each in context] + completion, row
    )


def _from_alpaca(row: Row, ignore_extra_keys: bool) -> Chat:
    parts = [row["instruction"], row.get("input", "")]
    prompts = [parse_pair({"prompt": part, "response": row["output"]}).prompt for part in parts]
    request = "\n\n".join(part for part in prompts if part.strip())
    return _chat(exchange(request, row["output"]), row)


def exchange(request: str, reply: str) -> list[Message]:
    return [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]


def _from_text(row: Row, ignore_extra_keys: bool) -> Text:
    return Text.of(row["text"])


_CHAT_OPTIONS = ("system", "tools", "chat_template_kwargs")
_FORMATS = (
    # OpenAI's parallel_tool_calls only describes the calls that the messages hold.
    _Format(("messages",), (*_CHAT_OPTIONS, "functions", "parallel_tool_calls"), _from_messages),
    _Format(("conversations",), _CHAT_OPTIONS, _from_sharegpt),
    _Format(("prompt", "response"), _CHAT_OPTIONS, _from_pair),
    _Format(("prompt", "completion"), _CHAT_OPTIONS, _from_pair),
    # The original Alpaca data repeats the other keys in `text`.
    _Format(("instruction", "output"), ("input", "system", "text"), _from_alpaca),
    _Format(("text",), (), _from_text),
)
_KEYS = frozenset(key for each in _FORMATS for key in (*each.required, *each.optional))
_RECORD_KEYS = _KEYS | {"content"}
EXAMPLE_KEYS = sorted(_KEYS)
