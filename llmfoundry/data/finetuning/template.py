"""Finds each reply in a rendered chat from the template's behaviour alone: no markers, no table of models."""

import datetime
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llmfoundry.data.finetuning.examples import Chat, Message
from llmfoundry.utils.exceptions import ChatTemplateError, InvalidConversationError

_PROBE = [
    {"role": role, "content": f"probe{number}text"} for number, role in enumerate(["user", "assistant"] * 2, start=1)
]
_DATE_FORMATS = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1""")
# Shadows the global of this name, which reads the clock.
_PINNED_CLOCK = "{% macro strftime_now(format) %}{{ pinned_dates[format] }}{% endmacro -%}"


def chatml(end_of_turn: str = "'<|im_end|>'", opening: str = "''") -> str:
    """The ChatML template. Both arguments are Jinja expressions."""
    return (
        f"{{{{ {opening} }}}}{{% for message in messages %}}"
        f"{{{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + {end_of_turn} + '\\n' }}}}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )


@dataclass(frozen=True)
class RenderedReply:
    message: Message
    context: str  # what inference would give the model, through the generation prompt
    text: str  # what the template writes after that


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Any,
        source: str | None = None,
        switches: Mapping[str, Any] | None = None,
        date: datetime.date | None = None,
    ) -> None:
        """`source` takes the place of the tokenizer's template. `date` is what the template is told of today."""
        self._tokenizer = tokenizer
        self._source = source
        self._switches = dict(switches or {})
        self._date = date or datetime.date.today()

    def identity(self) -> list[Any]:
        """All that decides the rendered text."""
        source = str(self._source or self._tokenizer.chat_template)
        reads_date = "date_string" in source or "strftime_now" in source
        return [source, self._switches, self._date.isoformat() if reads_date else None]

    def render(self, chat: Chat, messages: Sequence[Message], add_generation_prompt: bool = False) -> str:
        source = ""
        try:
            source = self._tokenizer.get_chat_template(self._source, chat.tools)
            dates = {written: self._date.strftime(written) for _, written in _DATE_FORMATS.findall(source)}
            today = {"date_string": self._date.strftime("%d %b %Y"), "pinned_dates": dates}
            return self._tokenizer.apply_chat_template(
                list(messages),
                tools=chat.tools,
                chat_template=_PINNED_CLOCK + source if dates else source,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **{**today, **self._switches, **chat.template_kwargs},
            )
        except Exception as error:
            # A template is a program, and can fail in any way.
            raise ChatTemplateError(source, list(messages), str(error).rstrip(".")) from None

    def replies(self, chat: Chat) -> list[RenderedReply]:
        found = []
        for index, message in enumerate(chat.messages):
            if message["role"] != "assistant":
                continue
            whole = self.render(chat, chat.messages[: index + 1])
            context = self.render(chat, chat.messages[:index], True) if index else self._opening(whole)
            if not whole.startswith(context):
                raise InvalidConversationError(
                    "The chat template writes a reply that does not continue its own generation prompt, so its "
                    "tokens cannot be found. Set tokenizer.chat_template or tokenizer.chat_template_kwargs."
                )
            found.append(RenderedReply(message, context, whole[len(context) :]))
        self._check_tools_are_kept(chat, found)
        return found

    def split_at_end_of_turn(self, reply: str) -> tuple[str, str]:
        """The reply through the token that ends its turn, and what the template puts after that."""
        end = self.end_of_turn
        if end in reply:
            stop = reply.rindex(end) + len(end)
        elif reply.rstrip().endswith(self._markers) and end != self._tokenizer.eos_token:
            # Some templates close a tool call with a token of its own.
            stop = len(reply.rstrip())
        else:
            return reply + end, ""
        return reply[:stop], reply[stop:]

    @cached_property
    def end_of_turn(self) -> str:
        """The token that closes a reply wherever it stands in a chat; EOS if the template has none."""
        probe = Chat(_PROBE)
        as_last = self.render(probe, _PROBE[:2]).rpartition("probe2text")[2]
        as_earlier = self.render(probe, _PROBE).rpartition("probe2text")[2]
        always = self._markers_in(os.path.commonprefix([as_last, as_earlier]))
        if self._tokenizer.eos_token in always:
            return self._tokenizer.eos_token
        return next(iter([*always[-1:], *self._markers_in(as_last)]), self._tokenizer.eos_token)

    @cached_property
    def _markers(self) -> tuple[str, ...]:
        added = {*self._tokenizer.get_added_vocab(), *self._tokenizer.all_special_tokens}
        return tuple(token for token in added if token.strip())

    def _markers_in(self, text: str) -> list[str]:
        return sorted((marker for marker in self._markers if marker in text), key=lambda m: (text.index(m), len(m)))

    def _opening(self, whole: str) -> str:
        """The context of a reply that opens the chat. A template cannot be asked to render no messages."""
        probe = Chat(_PROBE)
        header = self.render(probe, _PROBE[:1], True).removeprefix(self.render(probe, _PROBE[:1]))
        if not header or header not in whole:
            raise InvalidConversationError("The chat template cannot open a chat with a reply. Add a user message.")
        return whole[: whole.index(header) + len(header)]

    def _check_tools_are_kept(self, chat: Chat, replies: Sequence[RenderedReply]) -> None:
        fix = "Set tokenizer.chat_template to one that supports tools."
        whole = replies[-1].context + replies[-1].text
        if chat.tools and whole == self.render(Chat(chat.messages, None, chat.template_kwargs), chat.messages):
            raise InvalidConversationError(f"The chat template leaves out the row's tools. {fix}")
        for reply in replies:
            if any(call["function"]["name"] not in reply.text for call in reply.message.get("tool_calls", ())):
                raise InvalidConversationError(f"The chat template leaves out the row's tool calls. {fix}")
