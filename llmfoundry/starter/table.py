"""The first rows of a data file, and what each column is by its name and by its values."""

import random
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median
from typing import Any, Self, TypeVar

from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.data.readers.cells import ClassNumber, decode_cell_if_possible
from llmfoundry.data.readers.reader import RawRow, Remark, parsed
from llmfoundry.data.readers.sources import open_source, source_of_command
from llmfoundry.data.rows.images import looks_like_an_image
from llmfoundry.data.rows.keys import as_row, as_text, is_empty, split_labels, truth_of
from llmfoundry.data.rows.messages import roles_in
from llmfoundry.data.rows.questions import choices_in
from llmfoundry.starter.names import Role, role_of
from llmfoundry.utils.exceptions import InputFileError, UserError
from llmfoundry.utils.terminal import log
from llmfoundry.utils.words import length_in_words

T = TypeVar("T")

_MOST_ROWS, _MOST_CHARACTERS, _ROWS_SAMPLED = 50_000, 2**26, 500
_WHOLE_NUMBER = re.compile(r"-?\d+([.,]0+)?(e\+\d+)?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?%?", re.IGNORECASE)
# Dates, times, links, addresses, hashes and codes such as A-1042.
_CODE = re.compile(r"[\d\s:/.,+TZ-]+( ?[AP]M)?|\w+://\S+|\S+@\S+|(?=.*\d)[\w#/:.-]+", re.ASCII)
_MOST_WORDS_IN_A_CLASS = 5


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    role: Role
    cells: Sequence[Any]
    """One for each row of the sample. A list or a mapping that a table holds as text is decoded."""

    parent: str = ""
    """The column of mappings that this is a part of."""

    @cached_property
    def values(self) -> list[Any]:
        return [cell for cell in self.cells if not is_empty(cell)]

    @cached_property
    def texts(self) -> list[str]:
        return [as_text(cell).strip() for cell in self.cells]

    @cached_property
    def distinct(self) -> set[str]:
        return set(self.texts) - {""}

    @cached_property
    def words(self) -> float:
        """The usual length of a cell."""
        return median([length_in_words(text[:2000]) for text in self.texts if text] or [0])

    def holds(self, kind: type) -> bool:
        return mostly([isinstance(value, kind) for value in self.values])

    def matches(self, pattern: re.Pattern[str]) -> bool:
        return mostly([bool(pattern.fullmatch(text)) for text in self.texts if text])

    @property
    def has_class_names(self) -> bool:
        return self.holds(ClassNumber)

    @cached_property
    def is_number(self) -> bool:
        return self.matches(_NUMBER)

    @property
    def has_fractions(self) -> bool:
        return self.is_number and any(_NUMBER.fullmatch(e) and not _WHOLE_NUMBER.fullmatch(e) for e in self.distinct)

    @property
    def is_flag(self) -> bool:
        return all(truth_of(value) is not None for value in self.values)

    @cached_property
    def is_chat(self) -> bool:
        return mostly([bool(roles_in(value)) for value in self.values])

    @property
    def has_replies(self) -> bool:
        return mostly(["assistant" in roles_in(value)[-1:] for value in self.values])

    @cached_property
    def is_text(self) -> bool:
        return self.holds(str) and not (self.is_number or self.is_flag or self.matches(_CODE))

    @property
    def is_short(self) -> bool:
        """Whether each cell could be the name or the number of a class."""
        is_scalar = not (self.holds(list) or self.holds(dict))
        return is_scalar and not self.has_fractions and self.words <= _MOST_WORDS_IN_A_CLASS

    @property
    def recurs(self) -> bool:
        return 2 * len(self.distinct) <= len(self.values)

    @cached_property
    def is_class(self) -> bool:
        """Whether a few short values recur, which those of an id or a free reply do not."""
        return self.has_class_names or (self.is_short and self.recurs and len(self.distinct) > 1)

    @cached_property
    def is_label_list(self) -> bool:
        items = [item for value in self.values if isinstance(value, list) for item in value]
        are_labels = all(isinstance(item, str | int) for item in items)
        return self.holds(list) and are_labels and (self.role == Role.LABEL or 2 * len(set(items)) <= len(items))

    @property
    def has_separated_labels(self) -> bool:
        """Whether cells such as `a, b` list labels that also occur in other company. A class may have a comma too."""
        if not self.holds(str) or self.is_number:
            return False
        counts = Counter(label for text in self.distinct for label in split_labels(text))
        are_short = all(length_in_words(label) <= _MOST_WORDS_IN_A_CLASS for label in counts)
        return are_short and mostly([count > 1 for count in counts.values()])

    @property
    def has_spans(self) -> bool:
        """Whether the cells are answers with their places in a context, as SQuAD has them."""
        firsts = (value[0] if isinstance(value, list) else value for value in self.values)
        return mostly([isinstance(each, dict) and each.keys() >= {"text", "answer_start"} for each in firsts])

    @cached_property
    def has_images(self) -> bool:
        return mostly([looks_like_an_image(value) for value in self.values])

    @property
    def has_choices(self) -> bool:
        return mostly([len(choices_in(value) or ()) > 1 for value in self.values])

    def contains(self, other: "Column") -> bool:
        """Whether most rows have the other column's text within this one's, as whole words."""
        pairs = [(own.lower(), part.lower()) for own, part in zip(self.texts, other.texts, strict=True) if own and part]
        return mostly([_has_phrase(own, part) for own, part in pairs])

    def is_as_long_as(self, other: "Column") -> bool:
        pairs = [pair for pair in zip(self.cells, other.cells, strict=True) if {*map(type, pair)} == {list}]
        return mostly([len(own) == len(theirs) for own, theirs in pairs]) and any(len(own) > 1 for own, _ in pairs)

    def says_the_same_as(self, other: "Column") -> bool:
        """Whether the values of two columns go together one to one, as the numbers and the names of classes do."""
        return len(set(self.texts)) == len(set(other.texts)) == len(set(zip(self.texts, other.texts, strict=True)))


@dataclass(frozen=True)
class Table:
    path: str
    lines: Sequence[tuple[int, RawRow]]
    """Each row with its line. Of a large file, these are only the first."""

    is_whole: bool
    sample: Sequence[Mapping[str, Any]]
    """Drawn from all of `lines`, since files are often sorted by their labels."""

    @classmethod
    def read(cls, path: str, encoding: str | None) -> Self:
        rows: list[tuple[int, RawRow]] = []
        characters, is_whole = 0, True
        for _, line, raw in open_source(source_of_command(path, encoding), ()).rows():
            if isinstance(raw, Remark):
                log.warning(f"{path}:{line}: {raw.text}")
            elif is_whole := len(rows) < _MOST_ROWS and characters < _MOST_CHARACTERS:
                rows.append((line, raw))
                characters += len(str(raw))
            else:
                break
        sample, errors = [], []
        for line, raw in sorted(random.Random(0).sample(rows, min(len(rows), _ROWS_SAMPLED)), key=lambda row: row[0]):
            try:
                sample.append(as_row(parsed(raw)))
            except UserError as error:
                errors.append(error.at(path, line))
        if len(sample) <= len(errors):
            raise errors[0] if errors else InputFileError("It has no rows with named columns.").at(path)
        return cls(path, rows, is_whole, sample)

    def readable(
        self, read: Callable[[Any, FormatConfig], T], config: FormatConfig, only_sample: bool = False
    ) -> Iterator[T]:
        for raw in self.sample if only_sample else (raw for _, raw in self.lines):
            with suppress(UserError):
                yield read(parsed(raw), config)

    def without(self, names: Collection[str]) -> Self:
        return replace(self, sample=[{key: row[key] for key in row if key not in names} for row in self.sample])

    @cached_property
    def columns(self) -> list[Column]:
        """Those that hold anything. A column of mappings is followed by its parts, under dotted names."""
        return list(_columns_of(self.sample))


def mostly(truths: Sequence[bool]) -> bool:
    return 2 * sum(truths) > len(truths)


def _columns_of(rows: Sequence[Mapping[str, Any]], parent: str = "") -> Iterator[Column]:
    for key in dict.fromkeys(key for row in rows for key, value in row.items() if not is_empty(value)):
        cells = [decode_cell_if_possible(row.get(key)) for row in rows]
        column = Column(f"{parent}.{key}" if parent else key, role_of(key), cells, parent)
        if not column.values:
            continue
        yield column
        is_whole = parent or column.has_spans or column.has_images or column.role in (Role.CHOICES, Role.TOOLS)
        if column.holds(dict) and not is_whole:
            yield from _columns_of([cell if isinstance(cell, dict) else {} for cell in cells], key)


def _has_phrase(text: str, phrase: str) -> bool:
    if phrase not in text:
        return False
    return len(phrase) > 20 or bool(re.search(rf"(?<![a-z0-9]){re.escape(phrase)}(?![a-z0-9])", text))
