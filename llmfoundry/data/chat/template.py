"""Renders a chat template, and finds each reply in the text.

What a template needs and does is learned by probing it: there are no markers for replies, and no table of models.
"""

import datetime
import json
import os
import re
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Self

from transformers.utils.chat_template_utils import _compile_jinja_template

from llmfoundry.data.chat.tokenization import adds_bos
from llmfoundry.data.images.image import IMAGE_MARK
from llmfoundry.data.rows.examples import Chat, Message
from llmfoundry.utils.exceptions import ChatTemplateError, InvalidConversationError, UserError

_QUESTION = {"role": "user", "content": "probe_question"}
_FUNCTION = {"name": "probe_function", "arguments": {"probe_key": "probe_value"}}
_TOOL = {"name": "probe_function", "description": "probe", "parameters": {"type": "object", "properties": {}}}
PROBE_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": "call00001", "function": _FUNCTION}],
}
_PROBE = [
    {"role": role, "content": f"probe{number}text"} for number, role in enumerate(["user", "assistant"] * 2, start=1)
]
_LANDMARK = "llmfoundrylandmark"
# Two texts are compared in these units, so that they never diverge inside a tag or a word.
_UNITS = re.compile(r"<[^<>\s]*>|\[/?[A-Z_]+]|\w+|.", re.DOTALL)
_OPEN_TAG = re.compile(r"<(\w+)>\s*$")
# Templates act on these, and so may not write them: tags, the switches for thinking, and the mark of an image.
_DIRECTIVES = re.compile(rf"<[^<>\s]+>|\[/?THINK]|/(?:no_?)?think|/system_override|{IMAGE_MARK}")
# Templates trim white space and escape ASCII punctuation. They keep what lies between, in any script.
_KEPT_PIECES = re.compile(rf"[^\s{re.escape(string.punctuation)}]+")
_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4})+")
_NEEDS_TOOLS = "Set tokenizer.chat_template: chatml, or to another that supports tools."


@dataclass(frozen=True)
class RenderedReply:
    index: int  # The index of the reply's message in the chat.
    context: str  # What the model is given at inference, up to the end of the generation prompt.
    text: str  # What the template writes after the context.
    lost_from_prompt: str | None  # The role of a message since the previous reply that `context` lacks.
    lost_from_reply: str | None  # Names a part of this message that `text` lacks.

    def with_reasoning_closed(self) -> Self:
        """Closes a tag such as `<think>` that the generation prompt opens, if the reply never does."""
        opened = _OPEN_TAG.search(self.context[-32:])
        if opened and "think" in opened[1] and (closing := f"</{opened[1]}>") not in self.text:
            return replace(self, text=f"\n{closing}\n\n{self.text}")
        return self


class Renderer:
    """Gives the text of `tokenizer.apply_chat_template`, without that method's copy of the chat for each call."""

    def __init__(self, tokenizer: Any, source: str | None, switches: Mapping[str, Any], date: datetime.date) -> None:
        self._tokenizer, self._source, self._switches, self._date = tokenizer, source, dict(switches), date
        today: dict[str, Any] = {"strftime_now": date.strftime}
        # A template that has its own default for `date_string` uses that default at inference, so it must here too.
        if not re.search(r"date_string is (not )?defined", self.text):
            today["date_string"] = date.strftime("%d %b %Y")
        self._variables = {**tokenizer.special_tokens_map, "documents": None, **today, **switches}

    @property
    def text(self) -> str:
        return str(self._source or self._tokenizer.chat_template)

    def identity(self) -> list[Any]:
        """Returns everything besides the chat that decides the rendered text."""
        reads_date = any(name in self.text and name in self._variables for name in ("date_string", "strftime_now"))
        return [self.text, self._switches, self._date.isoformat() if reads_date else None]

    def render(self, chat: Chat, messages: Sequence[Message], add_generation_prompt: bool = False) -> str:
        """Renders `messages`, which must have been passed through `adapted`, with the chat's tools and options."""
        source, tools = "", chat.tools
        if tools and self._needs_bare_tools:
            tools = [tool.get("function", tool) for tool in tools]
        try:
            source = self._tokenizer.get_chat_template(self._source, chat.tools)
            own = {"messages": list(messages), "tools": tools, "add_generation_prompt": add_generation_prompt}
            return _compiled(source)({**self._variables, **chat.template_kwargs, **own})
        except Exception as error:
            # A template is a program, and can fail in any way.
            raise ChatTemplateError(source, list(messages), str(error).rstrip(".")) from None

    def adapted(self, message: Message) -> Message:
        if "tool_calls" in message:
            message = _with_calls(message, *self._call_style)
        if "reasoning_content" in message:
            message = {**message, "thinking": message["reasoning_content"]}
        return _with_parts(message) if self._needs_parts else message

    @cached_property
    def writes_names(self) -> bool:
        """Whether the template shows the `name` of a message's speaker."""
        return "probe_name" in self._try([self.adapted({**_QUESTION, "name": "probe_name"})])

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether the template needs content as a list of parts. Templates of vision models ignore a plain string."""
        as_string, as_parts = (self._try([each]) for each in (_QUESTION, _with_parts(_QUESTION)))
        return _QUESTION["content"] in as_parts and _QUESTION["content"] not in as_string

    @cached_property
    def _needs_bare_tools(self) -> bool:
        """Whether the template finds a tool's name only outside OpenAI's `function` wrapper."""

        def is_named(tool: dict[str, Any]) -> bool:
            variables = {"messages": [self.adapted(_QUESTION)], "tools": [tool], "add_generation_prompt": False}
            try:
                template = _compiled(self._tokenizer.get_chat_template(self._source, [tool]))
                return "probe_function" in template(self._variables | variables)
            except Exception:
                return False

        return not is_named({"type": "function", "function": _TOOL}) and is_named(_TOOL)

    @cached_property
    def _call_style(self) -> tuple[bool, bool]:
        """Whether the template needs a call's arguments as JSON text, and whether it needs empty content as null."""
        question = self.adapted(_QUESTION)
        for style in ((False, False), (False, True), (True, False), (True, True)):
            call = _with_calls(PROBE_CALL, *style)
            text = self._try([question, _with_parts(call) if self._needs_parts else call])
            if "probe_value" in text and str(_FUNCTION["arguments"]) not in text:
                return style
        return False, False

    def _try(self, messages: list[Message]) -> str:
        try:
            return self.render(Chat(messages), messages)
        except ChatTemplateError:
            return ""


class ChatTemplate:
    RENDERER = Renderer

    def __init__(
        self,
        tokenizer: Any,
        source: str | None = None,
        switches: Mapping[str, Any] | None = None,
        date: datetime.date | None = None,
    ) -> None:
        """`source` replaces the tokenizer's template. `date` is given to the template as today's date."""
        self._tokenizer = tokenizer
        self.renderer = self.RENDERER(tokenizer, source, switches or {}, date or datetime.date.today())

    def replies(self, chat: Chat) -> Iterator[RenderedReply]:
        render, messages, since = self.renderer.render, [*map(self.renderer.adapted, chat.messages)], 0
        if chat.tools and self.leaves_out_tools(chat):
            raise InvalidConversationError(f"The chat template leaves out the row's tools. {_NEEDS_TOOLS}")
        for index, message in enumerate(chat.messages):
            if message["role"] != "assistant":
                continue
            whole = render(chat, messages[: index + 1])
            context = render(chat, messages[:index], True) if index else self._opening(whole)
            text = (
                whole[len(context) :]
                if whole.startswith(context)
                else self._reply_after_divergence(chat, messages, index)
            )
            text = _with_reasoning(context, text, message)
            if any(call["function"]["name"] not in text for call in message.get("tool_calls", ())):
                raise InvalidConversationError(f"The chat template leaves out the row's tool calls. {_NEEDS_TOOLS}")
            lost = (each["role"] for each in chat.messages[since:index] if not _contains(context, each["content"]))
            yield RenderedReply(index, context, text, next(lost, None), _lost_from(context[-32:] + text, message))
            since = index + 1

    def leaves_out_tools(self, chat: Chat) -> bool:
        render, messages = self.renderer.render, [*map(self.renderer.adapted, chat.messages)]
        return render(chat, messages) == render(Chat(messages, None, chat.template_kwargs), messages)

    def split_at_end_of_turn(self, reply: str) -> tuple[str, str]:
        """Returns the reply up to and including its end-of-turn token, and what the template writes after that."""
        end = self.end_of_turn
        if end in reply:
            stop = reply.rindex(end) + len(end)
        elif reply.rstrip().endswith(self.added_tokens) and self.has_own_end:
            # Some templates close a tool call with a token of its own.
            stop = len(reply.rstrip())
        else:
            return reply + end, ""
        return reply[:stop], reply[stop:]

    @cached_property
    def end_of_turn(self) -> str:
        """The token that closes a reply wherever it stands in a chat; EOS if the template has none."""
        as_last, as_earlier = (self._render_probe(count).rpartition("probe2text")[2] for count in (2, 4))
        always = self._markers_in(os.path.commonprefix([as_last, as_earlier]))
        if self._tokenizer.eos_token in always:
            return self._tokenizer.eos_token
        if self._render_probe(2).partition("probe1text")[2].startswith(f"{as_last}probe2text"):
            # This template always writes the generation prompt, which is no part of the reply.
            always = always[:1]
        return next(iter([*always[-1:], *self._markers_in(as_last)]), self._tokenizer.eos_token)

    @cached_property
    def stop_tokens(self) -> list[str]:
        """The tokens that end a trained reply. Gemma 4 and gpt-oss end a tool call with a separate token."""
        if not self.sample_chat:
            return []
        with suppress(UserError):
            (reply,) = self.replies(Chat([_PROBE[0], PROBE_CALL]))
            trained = self.split_at_end_of_turn(reply.text)[0]
            last = max(filter(trained.endswith, self.added_tokens), key=len, default=self.end_of_turn)
            return list(dict.fromkeys([self.end_of_turn, last]))
        return [self.end_of_turn]

    @cached_property
    def sample_chat(self) -> str:
        """A made-up chat as the template renders it. It is empty if rendering fails."""
        with suppress(UserError):
            return self._render_probe(4)
        return ""

    @cached_property
    def after_request(self) -> tuple[str, str, str]:
        """What follows a request: the end of its turn, the header of every reply, and the whole generation prompt."""
        with suppress(UserError):
            alone, asking, answered = (
                self._render_probe(*how).rpartition("probe1text")[2] for how in ((1, False), (1, True), (4, False))
            )
            end = os.path.commonprefix([alone, asking])
            header = "".join(os.path.commonprefix([_UNITS.findall(asking), _UNITS.findall(answered)]))
            return end, header[len(end) :], asking[len(end) :]
        return "", "", ""

    @cached_property
    def has_own_end(self) -> bool:
        """Whether the template closes a reply with a token, so that no EOS has to be added."""
        return self.end_of_turn in self._render_probe(2).rpartition("probe2text")[2]

    @cached_property
    def added_tokens(self) -> tuple[str, ...]:
        added = {*self._tokenizer.get_added_vocab(), *self._tokenizer.all_special_tokens}
        return tuple(token for token in added if token.strip())

    def _markers_in(self, text: str) -> list[str]:
        return sorted((marker for marker in self.added_tokens if marker in text), key=lambda m: (text.index(m), len(m)))

    def _render_probe(self, count: int, add_generation_prompt: bool = False) -> str:
        messages = [*map(self.renderer.adapted, _PROBE[:count])]
        return self.renderer.render(Chat(messages), messages, add_generation_prompt)

    def _opening(self, whole: str) -> str:
        """Returns the context of a reply that opens the chat, since templates cannot render an empty chat."""
        header = self._render_probe(1, True).removeprefix(self._render_probe(1))
        if not header or header not in whole:
            raise InvalidConversationError("The chat template cannot open a chat with a reply. Add a user message.")
        return whole[: whole.index(header) + len(header)]

    def _reply_after_divergence(self, chat: Chat, messages: Sequence[Message], index: int) -> str:
        """Returns a reply's text, for a template whose generation prompt is not a prefix of the chat with the reply.

        However the template rewrites earlier turns, both renderings agree at the end of the message before the reply.
        """
        before = chat.messages[index - 1]
        marked = [*messages[: index - 1], self.renderer.adapted({**before, "content": before["content"] + _LANDMARK})]
        prompt = self.renderer.render(chat, marked, True).rpartition(_LANDMARK)[2]
        reply = self.renderer.render(chat, [*marked, messages[index]]).rpartition(_LANDMARK)[2]
        shared = os.path.commonprefix([_UNITS.findall(prompt), _UNITS.findall(reply[: len(prompt) + 64])])
        return reply[len("".join(shared)) :]


def chatml(end_of_turn: str = "'<|im_end|>'", opening: str = "''") -> str:
    """The ChatML template. Both arguments are Jinja expressions."""
    return (
        f"{{{{ {opening} }}}}{{% for message in messages %}}"
        f"{{{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + {end_of_turn} + '\\n' }}}}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )


def default_template(tokenizer: Any) -> str | None:
    """Returns ChatML for a tokenizer that has no template, and otherwise None.

    Its turns are closed by EOS, which is the only end token that a base model knows.
    """
    if tokenizer.chat_template:
        return None
    return chatml(end_of_turn="eos_token", opening="bos_token" if adds_bos(tokenizer) else "''")


def with_defaults(template: Any, switches: Mapping[str, Any]) -> Any:
    """Returns the template, or each of a dict of templates, with `switches` as the defaults of its variables."""
    if isinstance(template, Mapping):
        return {name: with_defaults(each, switches) for name, each in template.items()}
    named = ((name, value) for name, value in switches.items() if name.isidentifier())
    return "".join(f"{{% set {name} = {name} | default({value!r}) %}}\n" for name, value in named) + template


def _with_reasoning(context: str, text: str, message: Message) -> str:
    """Restores a reply's reasoning, if the generation prompt opens a thinking tag and the template strips thinking."""
    opened = _OPEN_TAG.search(context[-32:])
    if not opened or (closing := f"</{opened[1]}>") in text:
        return text
    if closing in message["content"]:
        return message["content"].rpartition(closing)[0].rpartition(opened[0].strip())[2].lstrip() + closing + text
    reasoning = message.get("reasoning_content")
    return f"{reasoning}\n{closing}\n\n{text}" if reasoning and not _contains(text, reasoning) else text


def _lost_from(rendered: str, reply: Message) -> str | None:
    if not _contains(rendered, reply["content"]):
        return "reasoning" if "</think>" in reply["content"] and "</think>" not in rendered else "text"
    if "reasoning_content" in reply and not _contains(rendered, reply["reasoning_content"]):
        return "reasoning"
    if "tool_calls" in reply:
        values = _values_in([call["function"]["arguments"] for call in reply["tool_calls"]])
        return None if all(_contains(rendered, value) for value in values) else "arguments"
    return None


def _values_in(arguments: Any) -> Iterator[str]:
    """Yields the texts and whole numbers among a call's arguments. Templates spell other values in their own ways."""
    if isinstance(arguments, dict | list):
        for value in arguments.values() if isinstance(arguments, dict) else arguments:
            yield from _values_in(value)
    elif type(arguments) in (str, int):
        yield str(arguments)


def _contains(rendered: str, text: str) -> bool:
    """Whether `rendered` contains `text`, or at least all of its words in their order."""
    if text.strip() in rendered:
        return True
    text, rendered = (_ESCAPES.sub(lambda run: json.loads(f'"{run[0]}"'), each) for each in (text, rendered))
    place = 0
    for piece in _KEPT_PIECES.findall(_DIRECTIVES.sub(" ", text)):
        if (place := rendered.find(piece, place)) < 0:
            return False
        place += len(piece)
    return True


@lru_cache
def _compiled(source: str) -> Callable[[dict[str, Any]], str]:
    """Compiles a template in transformers' sandbox, but caches the globals and attribute checks between calls."""
    stock = _compile_jinja_template("").environment
    verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(owner: object, name: str, value: object) -> bool:
        if (key := (type(owner), name)) not in verdicts:
            verdicts[key] = stock.is_safe_attribute(owner, name, value)
        return verdicts[key]

    sandbox = stock.overlay()
    sandbox.is_safe_attribute = is_safe_attribute
    template = sandbox.from_string(source)
    template.globals = dict(template.globals)
    return template.render


def _with_parts(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": message["content"] or ""}]}


def _with_calls(message: Message, needs_json: bool, needs_null: bool) -> Message:
    def adapted(function: dict[str, Any]) -> dict[str, Any]:
        return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False, default=str)}

    calls = [{**call, "function": adapted(call["function"])} if needs_json else call for call in message["tool_calls"]]
    return {**message, "tool_calls": calls, "content": message["content"] or (None if needs_null else "")}
