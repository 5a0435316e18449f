"""Chooses the turns of a row at which a causal model is asked to reply: each that calls a tool, and the last.

Each is asked after the row's true history, in the tokens that training gives it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.data.batch.steps import Example, Tokens, TokenSequence
from llmfoundry.data.chat.calls import Tools
from llmfoundry.data.chat.encoding import RowEncoder
from llmfoundry.data.chat.replies import ParsedReply, ReplyParser
from llmfoundry.data.indexed.store import SourceRow
from llmfoundry.data.rows.examples import Chat, PromptResponse, Tokenized, is_trained_reply, prompt_of
from llmfoundry.data.rows.images import image_columns
from llmfoundry.data.rows.preferences import Pair, Rated
from llmfoundry.models.generation.generator import Reply, Request
from llmfoundry.scoring.completion import Completion
from llmfoundry.tasks.task import Predicted
from llmfoundry.utils.exceptions import UserError

Parse = Callable[[Sequence[int], Sequence[int], Tools], ParsedReply]

WHOLE_LAST_REPLY = {
    "target_prompts": "none",
    "target_responses": "last",
    "max_seq_len": None,
    "min_seq_len": None,
    "on_lost_text": "train",
}
"""With these settings of a data set, the labels of a row are exactly its last reply, which is never cut."""


@dataclass(frozen=True, kw_only=True)
class Turn(Request):
    reference: Tokens
    is_wanted: bool
    """False for a reply that is rated as bad, which is then no reference."""

    example: Any
    """The parsed row, up to and including this turn."""

    def answered(
        self, reply: Reply, parse: Parse, decode: Callable[[list[int]], str], example: Example, row: SourceRow
    ) -> Predicted:
        """The reference is read as the reply is, so that what the template's form loses is lost on both sides."""
        chat, ids = self.example if isinstance(self.example, Chat) else Chat([]), self.prompt.tolist()
        ours, theirs = (parse(ids, each, chat.tools) for each in (reply.ids, self.reference.tolist()))
        calls = [each["function"] for message in chat.messages[-1:] for each in message.get("tool_calls", ())]
        if len(calls) > len(theirs.calls):
            # Calls in a form that cannot be read are right only if they are written exactly as the template does.
            is_the_same = not theirs.calls and ours.content == theirs.content
            theirs = replace(theirs, content=chat.messages[-1]["content"], calls=calls)
            ours = replace(ours, content=theirs.content, calls=calls) if is_the_same else ours
        reference = theirs if self.is_wanted and theirs.shown.strip() else None

        history = [{key: each[key] for key in each if key != "weight"} for each in chat.messages[:-1]]
        prompt = history or (decode(ids) if isinstance(self.example, Tokenized) else prompt_of(self.example))
        place, of_images = (example.file, example.line), image_columns(row.columns, row.dataset)
        completion = Completion(prompt, ours, reference, reply.ids, row.columns, *place, image_columns=of_images)
        record = {
            **completion.asked(),
            **({"reasoning": ours.reasoning} if ours.reasoning else {}),
            "prediction": ours.shown,
            "reference": reference.shown if reference else "",
            "is_cut_off": not reply.has_ended,
        }
        return Predicted(record, completion)


def turns_of(
    example: Any, wanted: TokenSequence, encoder: RowEncoder, parser: ReplyParser, dataset: FormatConfig
) -> list[tuple[Any, Tokens, Tokens]]:
    """Returns each turn's example, prompt and reply. `encoder` has the settings `WHOLE_LAST_REPLY`.

    Of a row that is too long, only the turns count that `dataset` keeps. A row that has no messages, such as one that
    is tokenized already, has only the labels of its `wanted` sequence to go by.
    """
    if isinstance(example, Pair | Rated):
        example = example.chosen if isinstance(example, Pair) else example.reply
    if not isinstance(example, Chat | PromptResponse):
        return [(example, *pair) for pair in _last_reply([wanted])]
    turns: list[tuple[Any, Tokens, Tokens]] = []
    for shortened in _from_the_last_reply(example):
        if turns and not _ends_in_a_call(shortened, parser):
            continue
        with suppress(UserError):
            pairs = _last_reply(encoder.encode(shortened, []).sequences)
            turns += [(shortened, *pair) for pair in pairs if _is_kept(*pair, dataset)]
    return turns[::-1]


def _is_kept(prompt: Tokens, reply: Tokens, dataset: FormatConfig) -> bool:
    least = len(prompt) + (1 if dataset.on_too_long == "truncate" else len(reply))
    return least <= (dataset.max_seq_len or least)


def _from_the_last_reply(example: Chat | PromptResponse) -> Iterator[Any]:
    if isinstance(example, PromptResponse):
        yield example
        return
    for count in range(len(example.messages), 0, -1):
        if is_trained_reply(example.messages[count - 1]):
            yield replace(example, messages=example.messages[:count])


def _ends_in_a_call(chat: Chat, parser: ReplyParser) -> bool:
    return bool(chat.messages[-1].get("tool_calls") or parser.calls_in(chat.messages[-1]["content"]))


def _last_reply(sequences: Sequence[TokenSequence]) -> Iterator[tuple[Tokens, Tokens]]:
    """Yields the tokens before the last reply, and that reply. A text that is trained whole has none."""
    for sequence in sequences[-1:]:
        stop = np.flatnonzero(sequence.labelled)[-1] + 1
        start = np.flatnonzero(~sequence.labelled[:stop])[-1] + 1
        if start > 1:
            yield sequence.ids[:start], sequence.ids[start:stop]
