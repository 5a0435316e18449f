"""Rows tokenized once into memory-mapped arrays, under a key of the content, the tokenizer and the settings."""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from numpy.typing import NDArray
from pydantic import TypeAdapter

from llmfoundry.data.cache import built_once, read_summary, write_summary
from llmfoundry.data.census import Census
from llmfoundry.data.finetuning.encoding import Encoder, encode_raw
from llmfoundry.data.jsonl import parsed
from llmfoundry.data.parallel import batched, map_in_workers
from llmfoundry.data.readers.rows import RawRow, Remark
from llmfoundry.data.sources import Source
from llmfoundry.data.steps import Example, TokenSequence
from llmfoundry.utils.exceptions import UserError
from llmfoundry.utils.terminal import counting

# Raise this whenever the arrays, or the tokens that a row gives, change.
CACHE_VERSION = 5

_ROWS_PER_BATCH = 512
_CHARACTERS_PER_BATCH = 2**21
_ROW_FIELDS = "file", "line", "content_hash", "is_templated", "is_untemplated_pair"
_SIZE_FIELDS = "sequences", "tokens", "labelled_tokens", "longest"
_SEQUENCE_FIELDS = "ids", "labelled", "targets", "token_types"
_DTYPES: dict[str, np.dtype[Any]] = {
    "rows": np.dtype([(name, np.int64) for name in (*_ROW_FIELDS, *_SIZE_FIELDS)]),
    "lengths": np.dtype([(name, np.int32) for name in _SEQUENCE_FIELDS]),
    **{name: np.dtype(np.bool_ if name == "labelled" else np.int32) for name in _SEQUENCE_FIELDS},
}


class TokenizedRows:
    """The rows of a source that have something to train, and an account of all others."""

    def __init__(self, folder: Path, source: Source, encoder: Encoder) -> None:
        self.files, self._source, self._encoder = source.files, source, encoder
        self._arrays = {name: _map(folder / name, dtype) for name, dtype in _DTYPES.items()}
        self.table = self._arrays["rows"]
        self._first_sequence = np.concatenate([[0], np.cumsum(self.table["sequences"])])
        self._starts = {name: np.append(0, np.cumsum(self._arrays["lengths"][name])) for name in _SEQUENCE_FIELDS}
        summary = read_summary(folder)
        self.digest: str = summary["digest"]
        self.used_ids = set(summary["used_ids"])
        self.census = TypeAdapter(Census).validate_python(summary["census"])

    def example(self, row: int) -> Example:
        sequences = tuple(
            TokenSequence(
                *(self._arrays[name][slice(*starts[number : number + 2])] for name, starts in self._starts.items())
            )
            for number in range(*self._first_sequence[row : row + 2])
        )
        return Example(self.files[self.table["file"][row]], int(self.table["line"][row]), sequences)

    def parsed(self, places: Collection[tuple[str, int | None]]) -> dict[tuple[str, int | None], Any]:
        """The examples at these files and lines, read again, for what their tokens do not hold."""
        rows = (((self.files[file], line), row) for file, line, row in self._source.rows())
        return {
            place: self._encoder.parse(parsed(row))
            for place, row in rows
            if place in places and not isinstance(row, Remark)
        }


def tokenize_once(source: Source, encoder: Encoder, tokenizer_digest: str) -> TokenizedRows:
    identity = [CACHE_VERSION, transformers.__version__, source.fingerprint(), tokenizer_digest, encoder.identity()]
    return TokenizedRows(built_once(identity, partial(_build, source, encoder)), source, encoder)


def _map(file: Path, dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.asarray(np.memmap(file, dtype, mode="r")) if file.stat().st_size else np.empty(0, dtype)


def _encode_batch(encoder: Encoder, batch: list[tuple[int, int, RawRow]]) -> tuple[dict[str, NDArray[Any]], Census]:
    rows, sequences, census = [], [], Census()
    for file, line, row in batch:
        if isinstance(row, Remark):
            census.note_remark(row.text, file, line)
            continue
        encoded = encode_raw(encoder, row)
        if isinstance(encoded, UserError):
            census.note_bad_row(encoded, file, line)
            continue
        for shortfall in encoded.shortfalls:
            census.note_shortfall(shortfall.name, file, line)
        census.note_left_out_keys(encoded.left_out_keys, file, line)
        if encoded.sequences:
            lengths = [len(sequence.ids) for sequence in encoded.sequences]
            labelled = sum(np.count_nonzero(sequence.labelled) for sequence in encoded.sequences)
            sizes = len(lengths), sum(lengths), labelled, max(lengths)
            rows.append((file, line, encoded.content_hash, encoded.is_templated, encoded.is_untemplated_pair, *sizes))
            sequences += encoded.sequences
    arrays = {
        "rows": np.array(rows, _DTYPES["rows"]),
        "lengths": np.empty(len(sequences), _DTYPES["lengths"]),
    }
    for name in _SEQUENCE_FIELDS:
        values = [getattr(sequence, name) for sequence in sequences]
        arrays[name] = np.concatenate([np.empty(0, _DTYPES[name]), *values])
        arrays["lengths"][name] = [*map(len, values)]
    return arrays, census


def _build(source: Source, encoder: Encoder, folder: Path) -> None:
    census, used_ids = Census(), set()
    # A stream per array, so that the digest does not depend on where batches end. Line numbers are not part of it.
    digests = {name: hashlib.sha256() for name in ("lengths", *_SEQUENCE_FIELDS)}
    batches = batched(source.rows(), _ROWS_PER_BATCH, _CHARACTERS_PER_BATCH, lambda row: len(str(row[2])))
    with ExitStack() as stack:
        streams = {name: stack.enter_context((folder / name).open("wb")) for name in _DTYPES}
        advance = stack.enter_context(counting("Tokenizing", "rows"))
        for arrays, of_batch in map_in_workers(partial(_encode_batch, encoder), batches):
            for name, stream in streams.items():
                stream.write(arrays[name].tobytes())
            for name, digest in digests.items():
                digest.update(arrays[name].tobytes())
            census.add(of_batch)
            used_ids.update(np.flatnonzero(np.bincount(arrays["ids"])).tolist())
            advance(len(arrays["rows"]))
    summary = {
        "digest": hashlib.sha256(b"".join(digest.digest() for digest in digests.values())).hexdigest(),
        "used_ids": sorted(used_ids),
        "census": asdict(census),
    }
    write_summary(folder, summary)
