"""Takes a generated reply apart into its reasoning, its answer and its tool calls.

transformers does that for a tokenizer that has a `response_template`. For any other, the chat template shows the form.
"""

import itertools
import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from llmfoundry.data.chat.calls import PROBE_TEXT, UNITS, Call, CallForm, Tools, as_call, write_as_hermes
from llmfoundry.data.chat.template import ChatTemplate, RenderedReply
from llmfoundry.data.chat.tokenization import decode
from llmfoundry.data.rows.examples import Chat, Message
from llmfoundry.utils.exceptions import UserError

_PROBE_REASONING = "probereasoning"
_PROBE_CALL = {"name": "probe_function", "arguments": {"probe_key": "probe_value"}}
# A generation prompt that opens the reasoning does so within this many tokens of its end.
_END_OF_PROMPT = 32


@dataclass(frozen=True)
class ParsedReply:
    text: str
    """The whole reply, without the tokens that frame a turn."""

    content: str
    """The answer. A call that cannot be read stays in it."""

    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)

    @property
    def message(self) -> Message:
        calls = [{"type": "function", "function": call} for call in self.calls]
        others = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: each for key, each in others.items() if each}

    @property
    def shown(self) -> str:
        """The answer, and each call as `name({...})`."""
        calls = (f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in self.calls)
        # JSON can spell half of a surrogate pair, which no file could hold.
        return "\n".join(filter(None, (self.content, *calls))).encode(errors="backslashreplace").decode()


class _Tags(NamedTuple):
    opening: str
    closing: str

    @property
    def is_closing_enough(self) -> bool:
        """Whether the closing tag ends nothing but reasoning."""
        return not self.opening or "think" in self.closing.lower()


class ReplyParser:
    def __init__(self, tokenizer: Any, template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template

    def parse(
        self, prompt: Sequence[int], reply: Sequence[int], ends: Collection[int], tools: Tools = None
    ) -> ParsedReply:
        """`reply` goes up to the first of the tokens `ends`. If it has none, it was cut off."""
        # The tokens of images have no text.
        prompt = [token for token in prompt if token >= 0]
        ids = [*itertools.takewhile(lambda token: token not in ends, reply)]
        text = decode(self._tokenizer, ids)
        if self._has_response_template:
            with suppress(ValueError, TypeError, KeyError):
                whole = decode(self._tokenizer, reply[: len(ids) + 1])
                return self._parsed(text, *self._by_transformers(decode(self._tokenizer, prompt), whole, tools))
        opening = decode(self._tokenizer, prompt[-_END_OF_PROMPT:])
        reasoning, answer = self._split_off_reasoning(opening, text, is_cut_off=len(ids) == len(reply))
        rest, calls = self._call_form.read(answer, tools)
        return self._parsed(text, self._unframed(rest) if rest != text or self._is_framed else text, reasoning, calls)

    def calls_in(self, text: str) -> list[Call]:
        """Returns the calls that a message spells out in its text."""
        return self._call_form.read(text, None)[1]

    @cached_property
    def writes_a_space_first(self) -> bool:
        """Whether the template puts a space before a reply, as in `Assistant: red`, which the model then writes too."""
        return self._written([], PROBE_TEXT).startswith(f" {PROBE_TEXT}")

    def _parsed(self, text: str, content: str, reasoning: str, calls: list[Call]) -> ParsedReply:
        return ParsedReply(self._controls.sub("", text), self._controls.sub("", content), reasoning.strip(), calls)

    def _by_transformers(self, prompt: str, reply: str, tools: Tools) -> tuple[str, str, list[Call]]:
        message = self._tokenizer.parse_response(reply, prefix=prompt, tools=tools)
        functions = (call["function"] for call in message.get("tool_calls") or ())
        calls = [as_call(each["name"], each["arguments"]) for each in functions]
        reasoning = message.get("reasoning_content") or message.get("thinking") or ""
        return (message.get("content") or "").strip(), reasoning, calls

    @cached_property
    def _has_response_template(self) -> bool:
        """It counts only if it reads what the chat template writes, for the user may have replaced that."""
        if not getattr(self._tokenizer, "response_template", None):
            return False
        for calls, text in (([], PROBE_TEXT), ([_PROBE_CALL], "")):
            try:
                if written := self._rendered(calls, text):
                    content, _, found = self._by_transformers(written.context, written.text, None)
                    if (content, found) != (text, calls):
                        return False
            except (ValueError, TypeError, KeyError):
                return False
        return True

    def _split_off_reasoning(self, prompt: str, text: str, is_cut_off: bool) -> tuple[str, str]:
        """Reasoning that is never closed leaves no answer, unless only the prompt opened it and the reply has ended."""
        for tags in self._tags:
            rest = text.lstrip().removeprefix(tags.opening)
            opens_it, was_opened = rest != text.lstrip(), bool(tags.opening) and prompt.rstrip().endswith(tags.opening)
            reasoning, is_closed, answer = rest.partition(tags.closing)
            if opens_it or (was_opened and (is_closed or is_cut_off)) or (is_closed and tags.is_closing_enough):
                return reasoning, answer
        return "", text

    @cached_property
    def _tags(self) -> list[_Tags]:
        """The template's own tags around reasoning, and those that data sets spell out in their replies."""
        opening, after = self._around_reasoning
        closing = next((each for each in UNITS.findall(after) if each.strip()), "")
        own = [_Tags(opening.strip(), closing)] if len(closing) > 1 and closing != "</think>" else []
        return [*own, _Tags("<think>", "</think>")]

    @cached_property
    def _around_reasoning(self) -> tuple[str, str]:
        """What the template writes before reasoning, and between that and the answer."""
        opening, is_written, rest = self._written([], PROBE_TEXT, _PROBE_REASONING).partition(_PROBE_REASONING)
        if is_written:
            return opening, rest.partition(PROBE_TEXT)[0]
        # Some templates keep reasoning only before a call.
        opening, is_written, rest = self._written([_PROBE_CALL], "", _PROBE_REASONING).partition(_PROBE_REASONING)
        return (opening, UNITS.findall(rest.strip())[0]) if is_written else ("", "")

    @cached_property
    def _frame(self) -> tuple[str, str, str]:
        """The header that follows reasoning, and what stands before and after an answer. gpt-oss has the first two."""
        before, _, after = (each.strip() for each in self._without_reasoning([], PROBE_TEXT).partition(PROBE_TEXT))
        header = self._around_reasoning[1].partition(self._tags[0].closing)[2].strip().removesuffix(before)
        return header.strip(), before, after

    @property
    def _is_framed(self) -> bool:
        return any(self._frame)

    def _unframed(self, answer: str) -> str:
        header, before, after = self._frame
        return answer.strip().removeprefix(header).strip().removeprefix(before).removesuffix(after).strip()

    @cached_property
    def _call_form(self) -> CallForm:
        with suppress(ValueError):
            return CallForm(self._without_reasoning)
        return CallForm(write_as_hermes)

    @cached_property
    def _controls(self) -> re.Pattern[str]:
        """Matches the special tokens that frame turns. Others may be the answer, as a class's own token is."""
        tokenizer, tags = self._tokenizer, {tag for each in self._tags for tag in each}
        special = (each.content for each in tokenizer.added_tokens_decoder.values() if each.special)
        own = {each for each in special if each in self._template.sample_chat and each not in tags}
        controls = filter(None, (*own, tokenizer.bos_token, tokenizer.pad_token))
        return re.compile("|".join(map(re.escape, controls)) or "(?!)")

    def _without_reasoning(self, calls: list[Call], text: str) -> str:
        written = self._written(calls, text)
        reasoning, answer = self._split_off_reasoning("", written, is_cut_off=False)
        # gpt-oss writes the text beside a call as reasoning.
        return written if PROBE_TEXT in reasoning else answer

    def _written(self, calls: list[Call], text: str, reasoning: str = "") -> str:
        """Returns a made-up reply as the template writes it, up to the token that would end it."""
        written = rendered.text if (rendered := self._rendered(calls, text, reasoning)) else ""
        for end in filter(None, (*self._template.stop_tokens, self._tokenizer.eos_token)):
            written = written.partition(end)[0]
        return written

    def _rendered(self, calls: list[Call], text: str, reasoning: str = "") -> RenderedReply | None:
        reply = ParsedReply(text, text, reasoning, calls).message
        for number, call in enumerate(reply.get("tool_calls", ()), start=1):
            call["id"] = f"call0000{number}"
        with suppress(UserError):
            return next(self._template.replies(Chat([{"role": "user", "content": "probe_question"}, reply])))
        return None
