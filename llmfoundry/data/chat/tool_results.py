"""Writes what follows a reply that calls tools: their results and the next generation prompt, as token ids.

The reply keeps the ids that were sampled, however the template would rewrite it. So the chat is rendered with a
landmark in the place of each call's arguments, and only what comes after the last call is used.
"""

import functools
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from llmfoundry.data.chat.calls import UNITS
from llmfoundry.data.chat.template import ChatTemplate
from llmfoundry.data.chat.tokenization import ChatTokenizer, decode
from llmfoundry.data.rows.examples import Chat, Message
from llmfoundry.utils.exceptions import ChatTemplateError

_LANDMARK = "llmfoundrylandmark"
# No token spans the place of this word. Templates write it as it is, even within JSON.
_BREAK = "llmfoundrybreak"


class ResultWriter:
    def __init__(self, tokenizer: Any, template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._chat_tokenizer = ChatTokenizer(tokenizer, template.renderer.text)
        added = tokenizer.added_tokens_decoder.values()
        markers = [each.content for each in added if each.special or each.content in template.renderer.text]
        kept_apart = [*(each for each in markers if len(each.strip()) > 1), _LANDMARK, _BREAK]
        self._start_of_a_marker = re.compile(f"(?={'|'.join(map(re.escape, kept_apart))}).", re.DOTALL)

    def ids_after(self, chat: Chat, end: int) -> list[int]:
        """`chat` ends in a reply's calls and their results, and `end` is the token with which the model ended it.

        A special token that a result spells out is tokenized as any other text.
        """
        before = decode(self._tokenizer, [end])
        try:
            text = self._text_after_calls(chat, [*self._stand_ins(chat.messages, slice(None))], before)
        except ChatTemplateError:
            # Llama 3 refuses a reply with several calls, and a model may write one all the same.
            text = self._text_after_calls(chat, [*self._stand_ins(chat.messages, slice(1))], before)
        # A model may have several tokens that end a turn, and the one that it has chosen stands for the template's.
        closing = before if text.startswith(before) else self._template.end_of_turn
        ids: list[int] = []
        for piece in text.removeprefix(closing).split(_BREAK):
            ids += self._chat_tokenizer.encode_after(before, piece)
            before = piece
        return ids

    def _text_after_calls(self, chat: Chat, messages: Sequence[Message], end: str) -> str:
        """Returns the text from the token that ends the last reply, or from where it would if the template has none."""
        renderer = self._template.renderer
        count = max(number for number, each in enumerate(messages, start=1) if each["role"] == "assistant")
        render = functools.partial(renderer.render, chat)
        adapted = [*map(renderer.adapted, messages)]
        alone, whole = (each.rpartition(_LANDMARK)[2] for each in (render(adapted[:count]), render(adapted, True)))
        shared = "".join(os.path.commonprefix([UNITS.findall(alone), UNITS.findall(whole[: len(alone) + 64])]))
        ends = (shared.index(each) for each in (end, *self._template.stop_tokens) if each in shared)
        return whole[min(ends, default=len(shared)) :]

    def _stand_ins(self, messages: Sequence[Message], written_calls: slice) -> Iterator[Message]:
        """Yields the messages with made-up arguments, and with the ids by which templates pair calls and results."""
        call_ids, result_ids = ((f"call{number:05}" for number in itertools.count(1)) for _ in range(2))
        for message in messages:
            if calls := message.get("tool_calls"):
                names = (self._as_text(call["function"]["name"]) for call in calls)
                functions = ({"name": name, "arguments": {"key": _LANDMARK}} for name in names)
                calls = [{"type": "function", "id": next(call_ids), "function": each} for each in functions]
                yield {"role": "assistant", "content": "", "tool_calls": calls[written_calls]}
            elif message["role"] == "tool":
                texts = {key: self._as_text(message[key]) for key in ("name", "content") if message.get(key)}
                yield {**message, **texts, "tool_call_id": next(result_ids)}
            else:
                yield message

    def _as_text(self, text: str) -> str:
        """Puts a break into each marker. JSON can spell half of a surrogate pair, which no tokenizer takes."""
        return self._start_of_a_marker.sub(rf"\g<0>{_BREAK}", text.encode(errors="backslashreplace").decode())
