"""Tokenizes a source once into memory-mapped arrays, cached by its content, the tokenizer and the settings."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import transformers
from numpy.typing import NDArray
from pydantic import TypeAdapter

from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.data.batch.steps import Example, Tokens, TokenSequence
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
from llmfoundry.data.chat.images import ImageEncoder
from llmfoundry.data.digests import SEQUENCE_STREAMS, prompt_hashes, sequence_streams
from llmfoundry.data.encoder import Encoder, Shortfall, encode_raw
from llmfoundry.data.images.album import ImageTable
from llmfoundry.data.images.image import images_of, knowing
from llmfoundry.data.images.places import watching
from llmfoundry.data.indexed.images import IMAGE_DTYPES, BatchImages, Numbering, Spool, are_files_unchanged
from llmfoundry.data.readers.in_memory import check_stored_rows
from llmfoundry.data.readers.reader import Dropped, Remark, item_number, parsed
from llmfoundry.data.readers.sources import Source
from llmfoundry.utils.exceptions import InputFileError, UserError, describe_place

# Raise this whenever the arrays, or the tokens that a row gives, change. Checkpoints do not depend on it.
CACHE_VERSION = 18

# Decoding a photo takes as long as tokenizing a hundred rows.
_ROWS_PER_BATCH, _ROWS_WITH_IMAGES_PER_BATCH = 512, 32
_ROW_FIELDS = "file", "line", "item", "is_templated", "is_untemplated_pair"
_HASH_FIELDS = "content_hash", "holdout_hash", "prompt_hash", "follow_up_hash"
_SIZE_FIELDS = "sequences", "tokens", "labelled_tokens", "longest", "window", "images"
_SEQUENCE_FIELDS = "ids", "labelled", "targets", "token_types"
_DTYPES: dict[str, np.dtype[Any]] = {
    "rows": np.dtype([(name, np.int64) for name in (*_ROW_FIELDS, *_HASH_FIELDS, *_SIZE_FIELDS)]),
    # A weight for each sequence, or none at all if the data set has no weights.
    "weights": np.dtype("<f8"),
    "lengths": np.dtype([(name, np.int32) for name in _SEQUENCE_FIELDS]),
    **{name: np.dtype(np.bool_ if name == "labelled" else np.int32) for name in _SEQUENCE_FIELDS},
    **IMAGE_DTYPES,
}


class _ImageFoundError(Exception):
    """Ends the tokenizing of a source as text. Its arguments are the file's index and the line."""


class SourceRow(NamedTuple):
    """A row as it was before tokenizing."""

    example: Any
    columns: Mapping[str, Any]
    """Its cells under the names that the user gave them."""

    dataset: FormatConfig


class TokenizedRows:
    """The rows of a source that have something to train. `census` counts those that were bad, dropped or cut.

    A document that `on_too_long: split` has cut appears in `table` once for each of its windows.
    """

    def __init__(
        self, folder: Path, source: Source, encoder: Encoder, stamps: FileStamps, dataset: FormatConfig
    ) -> None:
        self.files, self.source, self._encoder, self._stamps = source.files, source, encoder, stamps
        self._dataset = dataset
        self._parsed: dict[tuple[int, ...], Callable[[], SourceRow]] = {}
        self._spool = Spool()
        self._arrays = {name: _map(folder / name, dtype) for name, dtype in _DTYPES.items()}
        self.table = self._arrays["rows"]
        self._first_sequence = np.concatenate([[0], np.cumsum(self.table["sequences"])])
        self._starts = {name: np.append(0, np.cumsum(self._arrays["lengths"][name])) for name in _SEQUENCE_FIELDS}
        self.images = ImageTable(self._arrays["images"], folder / "image_sources")
        summary = read_summary(folder)
        self.digest_of_images: str = summary["digest_of_images"]
        """Covers their content and the processor's settings. It is empty if there are none."""

        self.digest: str = summary["digest"] + self.digest_of_images
        self.used_ids = set(summary["used_ids"])
        self.census = TypeAdapter(Census).validate_python(summary["census"])

    def example(self, row: int, part: int | None = None, is_weighted: bool = False) -> Example:
        weights = self._arrays["weights"]
        sequences = tuple(
            TokenSequence(
                self._with_images(self._values("ids", number)),
                *(self._values(name, number) for name in _SEQUENCE_FIELDS[1:]),
                weight=float(weights[number]) if is_weighted and len(weights) else 1.0,
            )
            for number in range(*self._first_sequence[row : row + 2])
        )
        file, line, item, window = (int(self.table[name][row]) for name in ("file", "line", "item", "window"))
        return Example(self.files[file], line, sequences, part=part, window=window, item=item)

    def first_lengths(self) -> NDArray[np.int32]:
        """Returns the length of each row's first sequence."""
        return self._arrays["lengths"]["ids"][self._first_sequence[:-1]]

    def first_tokens(self, rows: NDArray[np.int64], start: int, stop: int) -> Tokens:
        """Returns [rows, stop - start] tokens of the first sequences of these rows, which must be that long."""
        places = self._starts["ids"][self._first_sequence[rows], None] + np.arange(start, stop)
        return self._with_images(self._arrays["ids"][places])

    @property
    def row_images(self) -> NDArray[np.int64]:
        """The tokens of each row's distinct images, end to end. The column `images` counts them."""
        return self._arrays["row_images"]

    def source_rows(self, rows: Sequence[int]) -> list[Callable[[], SourceRow]]:
        """Returns a function for each row that gives it as it was before tokenizing, for what its tokens do not hold.

        The source is read again only the first time that a row is asked for, so it may change afterwards.
        """
        places = [tuple(int(self.table[name][row]) for name in ("file", "line", "item")) for row in rows]
        if unread := {place: row for place, row in zip(places, rows, strict=True) if place not in self._parsed}:
            try:
                for file, line, raw in self.source.rows():
                    if (place := (file, line, item_number(raw))) in unread and not isinstance(raw, Remark):
                        self._parsed[place] = self._kept(unread[place], parsed(raw))
            finally:
                self._stamps.check_unchanged()
        return [self._parsed[place] for place in places]

    def _kept(self, row: int, written: object) -> Callable[[], SourceRow]:
        columns = written if isinstance(written, Mapping) else {}
        if not self.table["images"][row]:
            return partial(SourceRow, self._encoder.parse(written), columns, self._dataset)
        stored = self.example(row)
        tokens = {token for each in stored.sequences for token in each.ids[each.ids < 0].tolist()}
        with knowing([*filter(None, map(self.images.get, tokens))]):
            example = self._encoder.parse(written)
        if not tokens <= {image.token for image in images_of(example)}:
            message = "An image of this row has changed since the row was read. Put it back, or start again."
            raise InputFileError(message).at(stored.file, stored.line)
        spooled, dataset = self._spool.put((example, columns)), self._dataset
        return lambda: SourceRow._make((*spooled(), dataset))

    def _values(self, name: str, sequence: int) -> NDArray[Any]:
        return self._arrays[name][slice(*self._starts[name][sequence : sequence + 2])]

    def _with_images(self, stored: Tokens) -> Tokens:
        if not (len(self.images.tokens) and (is_image := stored < 0).any()):
            return stored
        ids = stored.astype(np.int64)
        ids[is_image] = self.images.tokens[~stored[is_image]]
        return ids


def tokenize_once(
    source: Source, encoder: Encoder, tokenizer_digest: str, dataset: FormatConfig, images: ImageEncoder | None = None
) -> TokenizedRows:
    """Returns the source's rows from the cache, after tokenizing them if they are not there.

    `images` is the one that `encoder` uses, and its album gets those of the rows. Images depend on much that text does
    not. So the entry of a source that has any only says so, and its rows are in a second one.
    """
    stamps = FileStamps(source.files)
    check_stored_rows(source.files)
    versions = CACHE_VERSION, transformers.__version__, tokenizers.__version__
    identity = [*versions, source.fingerprint(), tokenizer_digest, encoder.identity()]
    entry = built_once(identity, partial(_build_text, source, encoder), stamps)
    if first := read_summary(entry).get("first_image"):
        try:
            identity += [Path.cwd(), source.files, images and images.identity()]
        except UserError as error:
            error.error += f" The first image is in {describe_place(source.files[first[0]], first[1])}."
            raise
        entry = built_once(identity, partial(_build, source, encoder, images), stamps, partial(_is_current, dataset))
    rows = TokenizedRows(entry, source, encoder, stamps, dataset)
    if images:
        images.album.include(rows.images)
    return rows


def _is_current(dataset: FormatConfig, entry: Path) -> bool:
    """A run that skips a row whose download has failed keeps skipping it, so that it can resume."""
    tries_again = dataset.on_bad_rows == "stop" and read_summary(entry)["census"]["has_failed_download"]
    return not tries_again and are_files_unchanged(entry)


def _map(file: Path, dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.asarray(np.memmap(file, dtype, mode="r")) if file.stat().st_size else np.empty(0, dtype)


def _encode_batch(encoder: Encoder, images: ImageEncoder | None, is_text: bool, batch: RowBatch) -> EncodedBatch:
    def note_image(name: str | None) -> None:
        if is_text:
            raise _ImageFoundError(file, line)
        found.stamp(name)

    rows, sequences, weights, census, found = [], [], [], Census(), BatchImages(images)
    for file, line, row in batch:
        if isinstance(row, Dropped):
            census.note_shortfall(Shortfall.DROPPED_BY_FUNCTION.name, file, line)
            continue
        if isinstance(row, Remark):
            census.note_remark(row.text, file, line)
            continue
        with watching(note_image):
            encoded = encode_raw(encoder, row)
        if isinstance(encoded, UserError):
            census.note_bad_row(encoded, file, line)
            continue
        census.note_encoded(encoded, file, line)
        image_count = found.add(encoded)
        if not encoded.sequences:
            continue
        hashes = encoded.content_hash, encoded.holdout_hash, *prompt_hashes(encoded.example)
        examples = [[each] for each in encoded.sequences] if encoded.is_split else [encoded.sequences]
        for window, of_example in enumerate(examples):
            lengths = [len(sequence.ids) for sequence in of_example]
            labelled = sum(np.count_nonzero(sequence.labelled) for sequence in of_example)
            sizes = len(lengths), sum(lengths), labelled, max(lengths), window, image_count
            rows.append(
                (file, line, item_number(row), encoded.is_templated, encoded.is_untemplated_pair, *hashes, *sizes)
            )
            sequences += of_example
            weights += [each.weight for each in of_example if encoded.has_weight]
    arrays = {"rows": np.array(rows, _DTYPES["rows"]), "lengths": np.empty(len(sequences), _DTYPES["lengths"])}
    for name in _SEQUENCE_FIELDS:
        values = [getattr(sequence, name) for sequence in sequences]
        arrays[name] = np.concatenate([np.empty(0, _DTYPES[name]), *values])
        arrays["lengths"][name] = [*map(len, values)]
    arrays["weights"] = np.array(weights, _DTYPES["weights"])
    arrays |= found.arrays()
    census.costliest_images = found.costliest
    return EncodedBatch(arrays, {**sequence_streams(sequences), "weights": arrays["weights"].tobytes()}, census)


def _build_text(source: Source, encoder: Encoder, folder: Path) -> None:
    try:
        _build(source, encoder, None, folder, is_text=True)
    except _ImageFoundError as found:
        for file in folder.iterdir():
            file.unlink()
        with EntryWriter(folder, ["rows"], ()) as writer:
            writer.write_summary(first_image=found.args)


def _build(source: Source, encoder: Encoder, images: ImageEncoder | None, folder: Path, is_text: bool = False) -> None:
    used_ids, numbering = set[int](), Numbering()
    encode = partial(_encode_batch, encoder, images, is_text)
    with EntryWriter(folder, list(_DTYPES), SEQUENCE_STREAMS) as writer:
        for batch in encoded_batches(source, encode, _ROWS_PER_BATCH if is_text else _ROWS_WITH_IMAGES_PER_BATCH):
            writer.write(batch._replace(arrays=numbering.stored(batch.arrays)))
            ids = batch.arrays["ids"]
            used_ids.update(np.flatnonzero(np.bincount(ids[ids >= 0])).tolist())
        digest_of_images = ""
        if images and numbering.numbers:
            content = json.dumps([images.processor.identity(), [*numbering.numbers]], sort_keys=True, default=str)
            digest_of_images = hashlib.sha256(content.encode()).hexdigest()
        writer.write_summary(used_ids=sorted(used_ids), digest_of_images=digest_of_images)
