"""Counts the rows that are skipped, dropped or cut. The counts are plain JSON, and can be summed over workers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from llmfoundry.data.encoder import EncodedRow, Shortfall
from llmfoundry.data.rows.examples import Text
from llmfoundry.utils import exceptions
from llmfoundry.utils.exceptions import BadImageError, BaseContextualError, UserError, restore_error

MOST_KINDS = 50
MOST_LISTED_PER_KIND = 1000


@dataclass
class Tally:
    """How many rows something happened to, and the first of them, each as [file's index, line, details...]."""

    count: int = 0
    first: list[Any] = field(default_factory=list)

    def add(self, other: Tally) -> None:
        self.count += other.count
        self.first += other.first[: MOST_LISTED_PER_KIND - len(self.first)]


@dataclass
class Census:
    shortfalls: dict[str, Tally] = field(default_factory=dict)
    remarks: dict[str, Tally] = field(default_factory=dict)
    bad_rows: dict[str, Tally] = field(default_factory=dict)
    bad_count: int = 0
    left_out_keys: dict[str, Tally] = field(default_factory=dict)
    lost_tokens: int = 0
    """The tokens of documents that are cut or dropped as too long."""

    rows: int = 0
    """How many rows were encoded, whether or not they have something to train."""

    blank_documents: int = 0
    costliest_images: tuple[int, str] = (0, "")
    """The most tokens that images take in a row that is too long, and a sentence that says so."""

    has_failed_download: bool = False

    def note_encoded(self, row: EncodedRow, file: int, line: int) -> None:
        self.rows += 1
        self.lost_tokens += row.lost_tokens
        self.blank_documents += Shortfall.EMPTY in row.shortfalls and isinstance(row.example, Text)
        for shortfall in row.shortfalls:
            self.note_shortfall(shortfall.name, file, line)
        for key in row.left_out_keys:
            _add(self.left_out_keys, key, Tally(1, [[file, line]]))

    def note_shortfall(self, name: str, file: int, line: int) -> None:
        _add(self.shortfalls, name, Tally(1, [[file, line]]))

    def note_remark(self, text: str, file: int, line: int) -> None:
        _add(self.remarks, text, Tally(1, [[file, line]]))

    def note_bad_row(self, error: UserError, file: int, line: int) -> None:
        self.bad_count += 1
        self.has_failed_download |= isinstance(error, BadImageError) and error.may_pass
        _add(self.bad_rows, error.kind, Tally(1, [[file, line, type(error).__name__, vars(error)]]))

    def add(self, other: Census) -> None:
        self.costliest_images = max(self.costliest_images, other.costliest_images)
        self.has_failed_download |= other.has_failed_download
        for name in ("bad_count", "lost_tokens", "rows", "blank_documents"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name in ("shortfalls", "remarks", "bad_rows", "left_out_keys"):
            for kind, tally in getattr(other, name).items():
                _add(getattr(self, name), kind, tally)

    def count(self, shortfalls: Iterable[Shortfall]) -> int:
        return sum(self.shortfalls[each.name].count for each in shortfalls if each.name in self.shortfalls)

    def errors(self, files: Sequence[str]) -> list[BaseContextualError]:
        """Returns the errors of the listed bad rows, in the order of the rows."""
        located = []
        for tally in self.bad_rows.values():
            for file, line, kind, attributes in tally.first:
                error = restore_error(getattr(exceptions, kind, UserError), attributes).at(files[file], line)
                located.append(((file, line), error))
            error.unlisted = tally.count - len(tally.first)
        return [error for _, error in sorted(located, key=lambda pair: pair[0])]


def _add(tallies: dict[str, Tally], kind: str, tally: Tally) -> None:
    if kind in tallies or len(tallies) < MOST_KINDS:
        tallies.setdefault(kind, Tally()).add(tally)
