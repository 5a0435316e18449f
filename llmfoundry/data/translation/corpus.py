"""A parallel corpus: read from line-aligned files or a hub data set's columns, encoded, and stored in the token cache.

A row has a `source`, a `target` and a `score`. It becomes one sequence: the source's ids, then the target's ids and
EOS, which are labelled. Any run of pairs can be read from the store, so memory does not grow with the corpus.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from llmfoundry.config.schema.translator import HUB, LengthLimits, ParallelCorpus
from llmfoundry.data.batch.steps import Tokens, TokenSequence
from llmfoundry.data.cache import (
    EncodedBatch,
    EntryWriter,
    FileStamps,
    RowBatch,
    built_once,
    encoded_batches,
    read_summary,
)
from llmfoundry.data.census import Census
from llmfoundry.data.digests import PAIR_STREAMS, content_hash, pair_streams
from llmfoundry.data.encoder import EncodedRow, Shortfall
from llmfoundry.data.readers import files
from llmfoundry.data.readers.reader import UNDECODED, RawRow, SourceRows
from llmfoundry.data.readers.sources import HubStream, Source
from llmfoundry.data.readers.text import NOT_UTF8, read_lines
from llmfoundry.data.translation.vocabulary import END, Vocabularies
from llmfoundry.utils.exceptions import BrokenLineError, InputFileError, InvalidCellError, MissingColumnError, UserError

MOST_POSITIONS = 5000


# Raise this whenever the files, or the tokens that a pair gives, change.
STORE_VERSION = 1

PAIR = np.dtype([("line", np.int64), ("start", np.int64), ("source", np.int32), ("target", np.int32)])
"""`start` is the pair's offset in the ids file. `source` and `target` are lengths, and the target's includes EOS."""


_UTF16_MARKS = "\udcff\udcfe", "\udcfe\udcff"

_ROWS_PER_BATCH = 4096


def open_corpus(corpus: ParallelCorpus) -> Source:
    if not corpus.paths[0].startswith(HUB):
        return _ParallelFiles([_one_file(path) for path in corpus.paths])
    owner, name, *subset, _ = corpus.paths[0].removeprefix(HUB).split("/")
    columns = [path.rpartition("/")[2] for path in corpus.paths]
    return _HubColumns(HubStream(f"{owner}/{name}", next(iter(subset), None), "train"), columns)


def store_once(source: Source, encoder: PairEncoder) -> PairStore:
    stamps = FileStamps(source.files)
    identity = ["pairs", STORE_VERSION, source.fingerprint(), encoder.vocabularies.digest(), encoder.identity()]
    folder = built_once(identity, partial(_build, source, encoder), stamps)
    return TypeAdapter(PairStore).validate_python({**read_summary(folder), "folder": folder, "file": source.files[0]})


@dataclass(frozen=True)
class TextPair:
    source: str
    target: str


@dataclass(frozen=True)
class PairEncoder:
    vocabularies: Vocabularies
    is_split_already: bool
    lengths: LengthLimits | None
    lowest_score: float | None

    def identity(self) -> list[Any]:
        return [self.is_split_already, self.lengths and self.lengths.model_dump(), self.lowest_score]

    def parse(self, row: Any) -> TextPair:
        return TextPair(row["source"], row["target"])

    def __call__(self, row: Any) -> EncodedRow:
        (pair,) = self.encode_all([row])
        if isinstance(pair, Shortfall):
            return EncodedRow([], shortfalls=[pair])
        sequence = pair_sequence(np.array(pair[0] + pair[1], np.int32), len(pair[0]))
        example = self.parse(row)
        return EncodedRow([sequence], content_hash(example), example=example)

    def encode_all(self, rows: Sequence[Mapping[str, Any]]) -> list[tuple[list[int], list[int]] | Shortfall]:
        """Returns for each row the token ids of its two sides, or the reason why it is dropped."""
        sides = (
            vocabulary.encode([row[key] for row in rows], self.is_split_already)
            for key, vocabulary in self.vocabularies._asdict().items()
        )
        end = self.vocabularies.target.ids[END]
        return [
            self._shortfall(len(source), len(target), row["score"]) or (source, [*target, end])
            for row, source, target in zip(rows, *sides, strict=True)
        ]

    def _shortfall(self, source: int, target: int, score: float) -> Shortfall | None:
        if not source or not target:
            return Shortfall.BLANK_SIDE
        if self.lowest_score is not None and score < self.lowest_score:
            return Shortfall.LOW_SCORE
        # The limits count the target's start and end tokens.
        if self.lengths and (source > self.lengths.source or target + 2 > self.lengths.target):
            return Shortfall.FILTERED
        return Shortfall.PAST_POSITIONS if max(source, target + 2) > MOST_POSITIONS else None


@dataclass(frozen=True)
class PairStore:
    folder: Path
    file: str
    count: int
    digest: str
    lengths: Counter[int]
    """How many pairs have each number of tokens, counting both sides together."""

    widest: int
    """The index of the pair that has the longest side."""

    census: Census

    def pairs(self, start: int, stop: int) -> NDArray[np.void]:
        return np.fromfile(self.folder / "pairs", PAIR, stop - start, offset=start * PAIR.itemsize)

    def ids(self, pairs: NDArray[np.void]) -> Tokens:
        """Returns the token ids of consecutive pairs, as one array."""
        count = int(pairs["source"].sum() + pairs["target"].sum())
        return np.fromfile(self.folder / "ids", np.int32, count, offset=4 * int(pairs["start"][0]))


def pair_sequence(ids: Tokens, source_length: int) -> TokenSequence:
    return TokenSequence(ids, np.arange(len(ids)) >= source_length)


def width_of(pairs: NDArray[np.void]) -> NDArray[np.int32]:
    """Returns what each pair takes of a batch's token budget: its longer side, with the target's start token."""
    return np.maximum(pairs["source"], pairs["target"] + 1)


@dataclass(frozen=True)
class _ParallelFiles:
    files: Sequence[str]
    """The file of source texts, that of the targets, and perhaps that of the scores."""

    def fingerprint(self) -> list[str]:
        return [*map(files.fingerprint, self.files)]

    def rows(self) -> SourceRows:
        for number, lines in enumerate(zip_longest(*map(read_lines, self.files)), start=1):
            if None not in lines:
                broken = [index for index, line in enumerate(lines) if UNDECODED.search(line)]
                # A skipped first line would leave the rest of such a file to be misread.
                if broken and lines[broken[0]].startswith(_UTF16_MARKS):
                    raise InputFileError(NOT_UTF8).at(self.files[broken[0]], number)
                yield (broken[0], number, BrokenLineError(NOT_UTF8)) if broken else (0, number, _row(*lines))
            elif any(line and line.strip() for line in lines):
                counts = (f"{file} has {sum(1 for _ in read_lines(file)):,} lines" for file in self.files)
                raise InputFileError(f"The files of a corpus must match line by line, but {' and '.join(counts)}.")


@dataclass(frozen=True)
class _HubColumns:
    stream: HubStream
    columns: Sequence[str]

    @property
    def files(self) -> list[str]:
        return self.stream.files

    def fingerprint(self) -> list[str]:
        return [*self.stream.fingerprint(), *self.columns]

    def rows(self) -> SourceRows:
        for file, number, row in self.stream.rows():
            assert isinstance(row, dict)
            if missing := [column for column in self.columns if column not in row]:
                raise MissingColumnError(missing[0], row, f"the {HUB} paths").at(self.files[0])
            yield file, number, _row(*(row[column] for column in self.columns))


def _one_file(path: str) -> str:
    found = files.find_files([path])
    if len(found) > 1:
        raise InputFileError("It matches several files. Give each pair of files a corpus of its own.").at(path)
    return found[0]


def _row(source: Any, target: Any, score: Any = 1.0) -> RawRow:
    if not all(isinstance(text, str | None) for text in (source, target)):
        return InvalidCellError("source and target", "must be text")
    try:
        value = float(score)
    except (TypeError, ValueError):
        value = math.nan
    if math.isnan(value):
        return InvalidCellError("score", "must be a number", repr(score)[:40])
    return {"source": (source or "").strip(), "target": (target or "").strip(), "score": value}


def _encode_batch(encoder: PairEncoder, batch: RowBatch) -> EncodedBatch:
    census, kept, sides = Census(), [], list[list[int]]()
    encoded = iter(encoder.encode_all([row for *_, row in batch if isinstance(row, dict)]))
    for file, line, row in batch:
        if isinstance(row, UserError):
            census.note_bad_row(row, file, line)
        elif isinstance(pair := next(encoded), Shortfall):
            census.note_shortfall(pair.name, file, line)
        else:
            kept.append((line, 0, *map(len, pair)))
            sides += pair
    pairs, ids = np.array(kept, PAIR), np.fromiter(chain.from_iterable(sides), np.int32)
    return EncodedBatch({"pairs": pairs, "ids": ids}, pair_streams(pairs["source"], pairs["target"], ids), census)


def _build(source: Source, encoder: PairEncoder, folder: Path) -> None:
    lengths: Counter[int] = Counter()
    count, tokens, widest = 0, 0, (0, 0)
    with EntryWriter(folder, ("pairs", "ids"), PAIR_STREAMS) as writer:
        for batch in encoded_batches(source, partial(_encode_batch, encoder), _ROWS_PER_BATCH):
            pairs = batch.arrays["pairs"]
            sizes, widths = pairs["source"] + pairs["target"], width_of(pairs)
            pairs["start"] = tokens + np.cumsum(sizes) - sizes
            writer.write(batch)
            lengths.update(sizes.tolist())
            if len(pairs):
                widest = max(widest, (int(widths.max()), count + int(widths.argmax())))
            count, tokens = count + len(pairs), tokens + len(batch.arrays["ids"])
        writer.write_summary(count=count, lengths=lengths, widest=widest[1])
