"""Tokenizes the lines of a chunk. Documents become windows, and other rows are encoded as in the indexed loader."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from llmfoundry.config.schema.data import DatasetConfig
from llmfoundry.data.batch.steps import Example
from llmfoundry.data.chat.encoding import RowEncoder, windows_of
from llmfoundry.data.chat.tokenization import encode_texts
from llmfoundry.data.digests import content_hash, encoding_digest, prompt_hashes
from llmfoundry.data.encoder import EncodedRow, Shortfall, encode_raw
from llmfoundry.data.readers.reader import parse_line
from llmfoundry.data.rows.examples import Text
from llmfoundry.data.rows.formats import document_of
from llmfoundry.data.rows.keys import as_row
from llmfoundry.data.weights import weighing, weight_of, with_weight
from llmfoundry.utils.exceptions import UserError


class RecordEncoder:
    def __init__(self, tokenizer: Any, examples: RowEncoder, config: DatasetConfig) -> None:
        self.tokenizer, self._examples, self._config = tokenizer, examples, config
        self._before = [tokenizer.bos_token_id] if config.add_bos and tokenizer.bos_token_id is not None else []
        self._after = [tokenizer.eos_token_id] if config.add_eos else []
        self.window = config.max_seq_len or 0
        self.evaluated: Collection[int] = ()
        """Hashes of the evaluation rows and their prompts. `encode_lines` leaves out the lines that repeat one."""

    def identity(self) -> list[Any]:
        return [*self._examples.identity(), self._before, self._after]

    def digest(self, tokenizer_digest: str) -> str:
        """Returns the digest that checkpoints store. Unlike `identity`, it must stay the same in later releases."""
        template = self._examples.template.renderer.identity()
        return encoding_digest(tokenizer_digest, self._config, template, self._before, self._after)

    def parse(self, row: object) -> Any:
        return document_of(row, self._config) or self._examples.parse(row)

    def __call__(self, row: object) -> EncodedRow:
        weight = weight_of(row, self._config)
        if document := document_of(row, self._config):
            return with_weight(self._windows(encode_texts(self.tokenizer, [document.text])[0], document), weight)
        return with_weight(self._examples(row), weight)

    def encode_lines(self, lines: Sequence[str | UserError]) -> list[EncodedRow | UserError]:
        """Encodes many lines. Their documents go to the tokenizer in one batch, so that it uses every core."""
        rows = weighing(self._examples, self._config)
        parsed = [self._parse(line) if isinstance(line, str) else (line, None) for line in lines]
        ids = iter(encode_texts(self.tokenizer, [each.text for each, _ in parsed if isinstance(each, Text)]))
        encoded = (
            with_weight(self._windows(next(ids), each), weight) if isinstance(each, Text) else encode_raw(rows, each)
            for each, weight in parsed
        )
        left_out = EncodedRow([], shortfalls=[Shortfall.EVALUATED])
        return [left_out if isinstance(each, EncodedRow) and self._is_evaluated(each) else each for each in encoded]

    def _is_evaluated(self, row: EncodedRow) -> bool:
        if not (self.evaluated and row.sequences):
            return False
        has_prompt = not isinstance(row.example, Text)
        return row.content_hash in self.evaluated or (has_prompt and prompt_hashes(row.example)[1] in self.evaluated)

    def _parse(self, line: str) -> tuple[Any, float | None]:
        """Returns the line's document, or else its row or its error, and its weight."""
        try:
            row = as_row(parse_line(line))
            return document_of(row, self._config) or row, weight_of(row, self._config)
        except UserError as error:
            return error, None

    def _windows(self, text_ids: list[int], document: Text) -> EncodedRow:
        has_bos = text_ids[:1] == self._before and not self._config.verbatim
        ended = self._after and self._examples.repairs.up_to_its_end(document.text, text_ids)
        ids = np.array([*([] if has_bos else self._before), *(ended or text_ids + self._after)], np.int32)
        if len(ids) < 2 or document.text.isspace() or not document.text:
            return EncodedRow([], shortfalls=[Shortfall.EMPTY], example=document)
        windows = windows_of(ids, self.window)
        return EncodedRow(windows, content_hash(document), is_document=True, example=document)


def as_examples(encoded: EncodedRow, file: str, offset: int) -> list[Example]:
    """Returns the units that a step cannot split: each window of a document, or all of any other row."""
    if encoded.is_document:
        return [Example(file, None, (each,), offset, number > 0) for number, each in enumerate(encoded.sequences)]
    return [Example(file, None, tuple(encoded.sequences), offset)] if encoded.sequences else []
