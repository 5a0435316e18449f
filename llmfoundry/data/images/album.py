"""Finds an image by the token that stands for it in a sequence. The images of rows stay on disk, in the token cache."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmfoundry.data.images.image import Image

_NUMBERS = [(name, np.int32) for name in ("width", "height", "cost", "source_length")]
TABLE_DTYPES: dict[str, np.dtype[Any]] = {
    "images": np.dtype([("token", np.int64), ("digest", "S32"), *_NUMBERS, ("is_embedded", np.bool_)]),
    "image_sources": np.dtype(np.uint8),
}


class ImageTable:
    """The distinct images of an entry of the token cache: a record for each, and their paths or bytes end to end."""

    def __init__(self, records: NDArray[Any], sources: Path) -> None:
        self.records = records
        self.tokens: NDArray[np.int64] = np.ascontiguousarray(records["token"])
        # The pages of a mapped file would stay in memory once read. Kept open, this one outlasts a rebuilt entry.
        self._sources = os.open(sources, os.O_RDONLY)
        weakref.finalize(self, os.close, self._sources)

    @staticmethod
    def arrays_of(costs: Mapping[Image, int]) -> dict[str, NDArray[Any]]:
        """Returns what these images add to a table's arrays. `costs` has the tokens that each takes in a row."""
        sources = [os.fsencode(image.source) for image in costs]
        records = [
            (image.token, image.digest, *image.size, cost, len(source), isinstance(image.source, bytes))
            for (image, cost), source in zip(costs.items(), sources, strict=True)
        ]
        return {
            "images": np.array(records, TABLE_DTYPES["images"]),
            "image_sources": np.frombuffer(b"".join(sources), np.uint8),
        }

    def get(self, token: int) -> Image | None:
        place = np.searchsorted(self.tokens, token, sorter=self._order)
        if place == len(self.tokens) or self.tokens[number := self._order[place]] != token:
            return None
        record = self.records[number]
        source = os.pread(self._sources, record["source_length"], self._starts[number])
        size = int(record["width"]), int(record["height"])
        return Image(record["digest"].decode(), size, source if record["is_embedded"] else os.fsdecode(source))

    @cached_property
    def _order(self) -> NDArray[np.int64]:
        return np.argsort(self.tokens)

    @cached_property
    def _starts(self) -> NDArray[np.int64]:
        return np.append(0, np.cumsum(self.records["source_length"], dtype=np.int64))


class Album:
    """Every image of the rows that a task has opened, and of the prompts that it has encoded."""

    def __init__(self) -> None:
        self._tables: list[ImageTable] = []
        self._added: dict[int, Image] = {}

    def add(self, image: Image) -> None:
        """Keeps an image in memory, unless it is in a table."""
        if not self._in_tables(image.token):
            self._added[image.token] = image

    def include(self, table: ImageTable) -> None:
        if len(table.tokens):
            # A later table has the newer paths.
            self._tables.insert(0, table)

    def tokens(self) -> NDArray[np.int64]:
        """Returns the token of each distinct image, in an order that is the same on every rank."""
        return np.unique(np.concatenate([np.fromiter(self._added, np.int64), *(each.tokens for each in self._tables)]))

    def __getitem__(self, token: int) -> Image:
        return self._in_tables(token) or self._added[token]

    def __iter__(self) -> Iterator[Image]:
        return (self[int(token)] for token in self.tokens())

    def __len__(self) -> int:
        return len(self.tokens())

    def __bool__(self) -> bool:
        return bool(self._tables or self._added)

    def _in_tables(self, token: int) -> Image | None:
        return next(filter(None, (table.get(token) for table in self._tables)), None)
