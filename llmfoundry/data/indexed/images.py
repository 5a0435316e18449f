"""What an entry of the token cache holds about the images of its rows, and whether that is still true.

On disk, an image's tokens are the complement of its number in the entry's table, so that ids stay 32 bits wide.
"""

import dataclasses
import json
import os
import tempfile
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmfoundry.data.chat.images import ImageEncoder
from llmfoundry.data.encoder import TOO_LONG, EncodedRow
from llmfoundry.data.images.album import TABLE_DTYPES, ImageTable
from llmfoundry.data.images.image import Image
from llmfoundry.data.images.places import stamp_of

_LONGEST_IN_MEMORY = 1024
IMAGE_DTYPES: dict[str, np.dtype[Any]] = {
    **TABLE_DTYPES,
    # The token of each distinct image of each row.
    "row_images": np.dtype(np.int64),
    # For each batch, a line of JSON with the stamp of every file that its rows have looked for.
    "image_stamps": np.dtype(np.uint8),
}


class BatchImages:
    """Collects the images of a batch of rows. Without an encoder, the rows are only checked."""

    def __init__(self, encoder: ImageEncoder | None) -> None:
        self._encoder = encoder
        self._costs: dict[Image, int] = {}
        self._of_rows: list[int] = []
        self._stamps: dict[str, str | None] = {}
        self.costliest = 0, ""
        """As `Census.costliest_images`."""

    def stamp(self, file: str | None) -> None:
        """Call this before a file is read, so that no image is stored under the stamp of later content."""
        if file and file not in self._stamps:
            self._stamps[file] = stamp_of(file)

    def add(self, row: EncodedRow) -> int:
        """Returns how many distinct images the row's sequences have."""
        if not (row.images and self._encoder):
            return 0
        if not TOO_LONG.isdisjoint(row.shortfalls):
            self.costliest = max(self.costliest, self._encoder.about_cost(row.images))
        kept = [each for each in dict.fromkeys(row.images) if any(each.token in own.ids for own in row.sequences)]
        self._costs |= {image: self._encoder.cost(image) for image in kept}
        self._of_rows += (image.token for image in kept)
        return len(kept)

    def arrays(self) -> dict[str, NDArray[Any]]:
        stamps = f"{json.dumps(self._stamps)}\n" if self._stamps else ""
        return {
            **ImageTable.arrays_of(self._costs),
            "row_images": np.array(self._of_rows, np.int64),
            "image_stamps": np.frombuffer(stamps.encode(), np.uint8),
        }


class Numbering:
    """Numbers the distinct images of an entry as its batches are written."""

    def __init__(self) -> None:
        self.numbers: dict[int, int] = {}

    def stored(self, arrays: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """Returns a batch's arrays with numbers for tokens, and without the images that an earlier batch had."""
        records, ids, known = arrays["images"], arrays["ids"], len(self.numbers)
        if not len(records):
            return arrays
        numbers = np.array([self.numbers.setdefault(token, len(self.numbers)) for token in records["token"].tolist()])
        order, narrow, is_new = np.argsort(records["token"]), ids.astype(np.int32), numbers >= known
        narrow[ids < 0] = ~numbers[order[np.searchsorted(records["token"], ids[ids < 0], sorter=order)]]
        sources = arrays["image_sources"][np.repeat(is_new, records["source_length"])]
        return arrays | {"ids": narrow, "images": records[is_new], "image_sources": sources}


class _Spooled(NamedTuple):
    length: int
    offset: int
    is_text: bool


class Spool:
    """Keeps the long values of parsed rows in a temporary file, so that embedded images do not fill the memory."""

    def put(self, row: Any) -> Callable[[], Any]:
        """Returns a function that gives the row back."""
        light = _with_values(row, self._write)
        return lambda: _with_values(light, self._read)

    @cached_property
    def _file(self) -> int:
        descriptor, name = tempfile.mkstemp()
        Path(name).unlink()
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def _write(self, value: Any) -> Any:
        if not isinstance(value, str | bytes) or len(value) <= _LONGEST_IN_MEMORY:
            return value
        content = value.encode(errors="surrogatepass") if isinstance(value, str) else value
        with open(self._file, "ab", closefd=False) as file:
            offset = file.tell()
            return _Spooled(file.write(content), offset, isinstance(value, str))

    def _read(self, value: Any) -> Any:
        if not isinstance(value, _Spooled):
            return value
        content = os.pread(self._file, value.length, value.offset)
        return content.decode(errors="surrogatepass") if value.is_text else content


def _with_values(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _with_values(each, change) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_with_values(each, change) for each in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **_with_values(vars(value), change))
    return change(value)


def are_files_unchanged(entry: Path) -> bool:
    """Whether each image file is as it was when the entry was built, and each that was missing still is."""
    with (entry / "image_stamps").open() as lines, ThreadPoolExecutor() as pool:
        return all([*pool.map(stamp_of, stamps)] == [*stamps.values()] for stamps in map(json.loads, lines))
