"""Rows whose replies the model samples: a prompt, any columns, and perhaps a reply that serves as the reference."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np

from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.data.batch.steps import TokenSequence
from llmfoundry.data.chat.encoding import RowEncoder
from llmfoundry.data.digests import content_hash
from llmfoundry.data.encoder import EncodedRow, Shortfall
from llmfoundry.data.images.image import images_of
from llmfoundry.data.readers.reader import like
from llmfoundry.data.rows.examples import Chat, Message, PromptResponse, as_chat, as_context
from llmfoundry.data.rows.formats import parse_request, read_row
from llmfoundry.data.rows.images import image_columns, image_key
from llmfoundry.data.rows.keys import as_row, is_empty, is_preference_key, without_keys
from llmfoundry.data.rows.messages import roles_in
from llmfoundry.data.rows.unused_keys import ExtraKeys, is_guarded
from llmfoundry.utils import exceptions as errors
from llmfoundry.utils.seeds import derive_seed

Prompt = Chat | PromptResponse
"""It has the shape of a supervised example. Its last reply is the reference, and is empty if the row has none."""

_HAS_NO_REPLY = errors.UnknownExampleTypeError, errors.InvalidLastChatMessageRoleError, errors.NotEnoughChatDataError
_STAND_IN: Message = {"role": "assistant", "content": "-"}
# Without these keys, a row is in none of the formats that have no `prompt`.
_OF_OTHER_FORMATS = "messages", "conversations", "output"


def read_prompt(written: object, config: FormatConfig) -> tuple[Prompt, list[str]]:
    """Returns a row's prompt, and the keys that look like a part of it and are left out. All others are for scorers."""
    # A reference is often a bare number.
    row = {
        key: str(value) if type(value) in (int, float, Decimal) else value
        for key, value in as_row(written).items()
        if value is not None or config.columns
    }
    try:
        prompt, left_out_keys = _prompt_in(like(written, row), config)
    except errors.ConsecutiveRepeatedChatRolesError:
        if isinstance(row.get("prompt"), list) and roles_in(row["prompt"])[-1:] == ["assistant"]:
            raise errors.InvalidConversationError(
                "The prompt ends with the assistant's message, and the model always starts a new one. To have it go "
                "on from those words, write the whole prompt as text, and set dataset.apply_chat_template: false."
            ) from None
        raise
    if config.columns or is_empty(row.get("prompt")) or row.keys().isdisjoint(_OF_OTHER_FORMATS):
        return prompt, left_out_keys
    # Scripts for TRL add a `prompt` to supervised rows, and it must win unless it only repeats a part of them.
    own, left_out_of_own = _prompt_in(like(written, without_keys(row, _OF_OTHER_FORMATS)), config)
    *asked, reference = as_chat(prompt).messages
    if {each["content"] for each in as_chat(own).messages[:-1]} <= {each["content"] for each in asked}:
        return prompt, left_out_keys
    if isinstance(own, Chat):
        return replace(own, messages=[*own.messages[:-1], reference]), left_out_of_own
    return replace(own, response=reference["content"]), left_out_of_own


def _prompt_in(row: Mapping[str, Any], config: FormatConfig) -> tuple[Prompt, list[str]]:
    guarded = {key: row[key] for key in row if is_guarded(key) and not is_preference_key(key)}
    scored = [*(config.scored_columns or ()), *(row.keys() - guarded.keys())]
    lenient = config.with_changes({"ignore_extra_keys": True, "scored_columns": scored})
    try:
        example, left_out_keys = read_row(row, lenient)
        if isinstance(example, Prompt):
            return example, left_out_keys
    except _HAS_NO_REPLY:
        pass
    request, extras = parse_request(row, config), ExtraKeys(lenient)
    if config.columns:
        extras.settle_unpicked(row, config.columns)
    else:
        read = ("system", "system_prompt", "tools", "functions", "history")
        in_alpaca = ("instruction", "input") if "instruction" in row and "prompt" not in row else ()
        used = [*scored, *read, *in_alpaca, *filter(None, [image_key(extras.unnamed(row))])]
        extras.settle_row(extras.unnamed(without_keys(guarded, used)), row)
    if isinstance(request, str):
        return PromptResponse(request, ""), extras.left_out
    return replace(request, messages=[*request.messages, {**_STAND_IN, "content": ""}]), extras.left_out


@dataclass(frozen=True)
class PromptEncoder:
    """Encodes a row as the tokens that come before its last reply. None of them is labelled.

    The sequence's targets are a hash of the row's cells, so that a resume notices if what the rewards read has changed.
    """

    supervised: RowEncoder
    room: int
    """The tokens that a reply may take."""

    tools: list[dict[str, Any]] | None = None
    """The schemas of the tools that the model may call, in place of the row's own."""

    def identity(self) -> list[Any]:
        return ["prompts", self.room, self.tools, *self.supervised.identity()]

    def parse(self, row: object) -> Prompt:
        return self._read(row)[0]

    def __call__(self, row: object) -> EncodedRow:
        config, (prompt, left_out_keys) = self.supervised.config, self._read(row)
        encoded = self.supervised.encode(_with_stand_in(prompt), left_out_keys)
        if not encoded.sequences:
            return encoded
        whole = encoded.sequences[-1]
        ids, shortfalls = whole.ids[: whole.labelled.argmax()], {*encoded.shortfalls}
        if config.max_seq_len and len(ids) + self.room > config.max_seq_len:
            if config.on_too_long == "stop":
                raise errors.ExampleTooLongError(config.max_seq_len)
            if config.on_too_long != "truncate":
                return EncodedRow([], shortfalls=[Shortfall.NO_ROOM], images=encoded.images)
            shortfalls.add(Shortfall.CUT)
        sequence = TokenSequence(ids, np.zeros(len(ids), bool), _hash_of(as_row(row), prompt, config))
        return replace(encoded, sequences=[sequence], shortfalls=shortfalls, content_hash=content_hash(prompt))

    def _read(self, row: object) -> tuple[Prompt, list[str]]:
        prompt, left_out_keys = read_prompt(row, self.supervised.config)
        return replace(as_chat(prompt), tools=self.tools) if self.tools else prompt, left_out_keys


def _with_stand_in(prompt: Prompt) -> Prompt:
    """Returns an example that trains only a short last reply. The reference may be missing, or too long."""
    if isinstance(prompt, Chat):
        return replace(prompt, messages=[*as_context(prompt.messages[:-1]), _STAND_IN])
    return replace(prompt, response=_STAND_IN["content"])


def _hash_of(row: Mapping[str, Any], prompt: Prompt, config: FormatConfig) -> np.ndarray:
    if images_of(prompt):
        # An image counts by its pixels, so that its file may move.
        holders = [*image_columns(row, config), *(key for key in row if "user" in roles_in(row[key]))]
        row = {**without_keys(row, holders), "": content_hash(prompt)}
    cells = json.dumps(sorted(map(repr, without_keys(row, config.keys_outside_the_example).items())))
    return np.array([derive_seed(0, cells) % 2**31], np.int32)
