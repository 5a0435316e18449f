"""Rows tokenized once into memory-mapped arrays, under a key of the content, the tokenizer and the settings."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

import llmfoundry
from llmfoundry.data import jsonl
from llmfoundry.data.finetuning.encoding import RowEncoder, Shortfall
from llmfoundry.data.parallel import map_batches
from llmfoundry.data.sources import Source
from llmfoundry.data.steps import Example, TokenSequence
from llmfoundry.utils import exceptions, files
from llmfoundry.utils.exceptions import BaseContextualError, InputFileError, UserError, restore_error

# Raise this whenever the arrays, or the tokens that a row gives, change.
CACHE_VERSION = 1
MOST_PROBLEMS_KEPT = 1000

_ROWS_PER_BATCH = 512
_ROW_FIELDS = ("file", "line", "content_hash", "is_templated", "sequences", "tokens", "labelled_tokens", "longest")
_DTYPES: dict[str, np.dtype[Any]] = {
    "rows": np.dtype([(name, np.int64) for name in _ROW_FIELDS]),
    "lengths": np.dtype(np.int64),
    "ids": np.dtype(np.int32),
    "labelled": np.dtype(np.bool_),
}


@dataclass
class Tally:
    """How many rows something happened to, and the first of them."""

    count: int = 0
    first: list[Any] = field(default_factory=list)

    def add(self, entries: Sequence[Any]) -> None:
        self.count += len(entries)
        self.first += entries[: MOST_PROBLEMS_KEPT - len(self.first)]


class TokenizedRows:
    """The rows of a source that have something to train, and an account of all others."""

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self._names = names
        self._arrays = {name: _map(folder / name, dtype) for name, dtype in _DTYPES.items()}
        self.table = self._arrays["rows"]
        self._first_sequence = np.concatenate([[0], np.cumsum(self.table["sequences"])])
        self._first_token = np.concatenate([[0], np.cumsum(self._arrays["lengths"])])
        summary = json.loads((folder / "summary.json").read_text())
        self.digest: str = summary["digest"]
        self.largest_id: int = summary["largest_id"]
        self.shortfalls = {
            Shortfall[name]: Tally(tally["count"], [f"{names[file]}:{line}" for file, line in tally["first"]])
            for name, tally in summary["shortfalls"].items()
            if tally["count"]
        }
        self.bad_rows = Tally(summary["bad_rows"]["count"], [*map(self._error, summary["bad_rows"]["first"])])

    def example(self, row: int) -> Example:
        bounds = self._first_token[self._first_sequence[row] : self._first_sequence[row + 1] + 1]
        spans = map(slice, bounds[:-1], bounds[1:])
        sequences = tuple(TokenSequence(self._arrays["ids"][span], self._arrays["labelled"][span]) for span in spans)
        return Example(self._names[self.table["file"][row]], int(self.table["line"][row]), sequences)

    def _error(self, record: list[Any]) -> BaseContextualError:
        file, line, kind, attributes = record
        return restore_error(getattr(exceptions, kind), attributes).at(self._names[file], line)


def tokenize_once(source: Source, encoder: RowEncoder, tokenizer_digest: str) -> TokenizedRows:
    """One process builds a missing entry while the others wait on a lock that dies with it."""
    identity = [CACHE_VERSION, llmfoundry.__version__, source.fingerprint(), tokenizer_digest, encoder.identity()]
    folder = cache_root() / hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()[:32]
    try:
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not folder.exists():
                    _build(files.make_staging(folder), source, encoder)
                    files.publish(folder)
    except OSError as error:
        message = f"Cannot write the token cache: {error.strerror}. Set LLMFOUNDRY_CACHE to another folder."
        raise InputFileError(message).at(str(folder.parent)) from None
    return TokenizedRows(folder, source.files)


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llmfoundry"
    return Path(os.environ.get("LLMFOUNDRY_CACHE") or default) / "tokens"


def _map(file: Path, dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.asarray(np.memmap(file, dtype, mode="r")) if file.stat().st_size else np.empty(0, dtype)


@dataclass(frozen=True)
class _EncodedBatch:
    arrays: dict[str, NDArray[Any]]
    shortfalls: dict[Shortfall, list[tuple[int, int]]]
    bad_rows: list[tuple[int, int, str, dict[str, Any]]]


def _encode_batch(encoder: RowEncoder, batch: list[tuple[int, int, Any]]) -> _EncodedBatch:
    rows, sequences, bad_rows = [], [], []
    shortfalls: dict[Shortfall, list[tuple[int, int]]] = {shortfall: [] for shortfall in Shortfall}
    for file, line, row in batch:
        try:
            encoded = encoder(jsonl.parse_line(row) if isinstance(row, str) else row)
        except UserError as error:
            bad_rows.append((file, line, type(error).__name__, vars(error)))
            continue
        if encoded.shortfall:
            shortfalls[encoded.shortfall].append((file, line))
        if encoded.sequences:
            lengths = [len(sequence.ids) for sequence in encoded.sequences]
            labelled = sum(sequence.labelled.sum() for sequence in encoded.sequences)
            sizes = len(lengths), sum(lengths), labelled, max(lengths)
            rows.append((file, line, encoded.content_hash, encoded.is_templated, *sizes))
            sequences += encoded.sequences
    arrays = {
        "rows": np.array(rows, _DTYPES["rows"]),
        "lengths": np.array([len(sequence.ids) for sequence in sequences], _DTYPES["lengths"]),
        "ids": np.concatenate([np.empty(0, _DTYPES["ids"]), *(sequence.ids for sequence in sequences)]),
        "labelled": np.concatenate([np.empty(0, bool), *(sequence.labelled for sequence in sequences)]),
    }
    return _EncodedBatch(arrays, shortfalls, bad_rows)


def _build(folder: Path, source: Source, encoder: RowEncoder) -> None:
    shortfalls, bad_rows, largest_id = {shortfall.name: Tally() for shortfall in Shortfall}, Tally(), 0
    # A stream per array, so that the digest does not depend on where batches end. Line numbers are not part of it.
    digests = {name: hashlib.sha256() for name in ("lengths", "ids", "labelled")}
    with ExitStack() as stack:
        streams = {name: stack.enter_context((folder / name).open("wb")) for name in _DTYPES}
        for batch in map_batches(partial(_encode_batch, encoder), source.rows(), _ROWS_PER_BATCH):
            for name, stream in streams.items():
                stream.write(batch.arrays[name].tobytes())
            for name, digest in digests.items():
                digest.update(batch.arrays[name].tobytes())
            for shortfall, places in batch.shortfalls.items():
                shortfalls[shortfall.name].add(places)
            bad_rows.add(batch.bad_rows)
            largest_id = max(largest_id, int(batch.arrays["ids"].max(initial=0)))
    summary = {
        "digest": hashlib.sha256(b"".join(digest.digest() for digest in digests.values())).hexdigest(),
        "largest_id": largest_id,
        "shortfalls": {name: vars(tally) for name, tally in shortfalls.items()},
        "bad_rows": vars(bad_rows),
    }
    as_json = json.dumps(summary, default=lambda value: sorted(value) if isinstance(value, set) else str(value))
    (folder / "summary.json").write_text(as_json)
