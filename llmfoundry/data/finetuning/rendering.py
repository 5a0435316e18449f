"""Renders a chat template, after probing it to find which form of messages it understands."""

import datetime
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from transformers.utils.chat_template_utils import _compile_jinja_template

from llmfoundry.data.finetuning.examples import Chat, Message
from llmfoundry.utils.exceptions import ChatTemplateError

_QUESTION = {"role": "user", "content": "probe_question"}
_FUNCTION = {"name": "probe_function", "arguments": {"probe_key": "probe_value"}}
_TOOL = {"name": "probe_function", "description": "probe", "parameters": {"type": "object", "properties": {}}}
PROBE_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": "call00001", "function": _FUNCTION}],
}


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


@lru_cache
def _compiled(source: str) -> Callable[[dict[str, Any]], str]:
    """Compiles a template in transformers' sandbox, but caches the globals and attribute checks between calls."""
    stock = _compile_jinja_template(source).environment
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
