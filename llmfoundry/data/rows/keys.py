"""Finds a row's keys whatever their spelling, and reads their cells as JSON holds them or as a table spells them.

The keys that compare or rate replies are known here too, since a bad reply must never become a supervised target.
"""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from llmfoundry.config.schema.data import names_in
from llmfoundry.data.readers.cells import ClassNumber, decode_cell_if_possible
from llmfoundry.data.rows.examples import as_mapping
from llmfoundry.utils import exceptions as errors
from llmfoundry.utils.exceptions import InvalidCellError
from llmfoundry.utils.words import plain_name

Columns = Mapping[Any, str | list[str]]

CHOSEN = "chosen", "chosen_response", "response_chosen", "chosen_messages", "preferred_output", "preferred"
REJECTED = "rejected", "rejected_response", "response_rejected", "rejected_messages", "non_preferred_output"
PROMPTS = "prompt", "messages", "conversations", "question", "query", "input", "conversation", "contents"
_RATINGS = "label", "kto_tag", "desirable", "correct", "is_correct", "is_good", "accepted", "approved", "thumbs_up"
_GOOD = "good", "desirable", "chosen", "up", "thumbs_up"
_VERDICTS = (*_GOOD, "bad", "undesirable", "rejected", "down", "thumbs_down")


IMAGE_KEYS = "image", "images"
_OPTIONAL_COLUMNS = "tools", "input", "system", "history", "reasoning", *IMAGE_KEYS
# What people and programs write into a cell that has nothing to hold.
_PLACEHOLDER = re.compile(r"-+|n/?a|nan|none|null|<no_?input>|no|false|0")
_CAMEL_HUMP = re.compile("(?<=[a-z])(?=[A-Z])")
_TRUTH = {
    **dict.fromkeys(("true", "yes", "1", "1.0", "1.00", "1,0", "1,00"), True),
    **dict.fromkeys(("false", "no", "0", "0.0", "0.00", "0,0", "0,00"), False),
}


class Cells(dict[str, Any]):
    """A row or a message with its keys renamed to ours. It keeps the names that the user wrote, for error messages."""

    written_names: Mapping[str, str] = {}

    def written_name(self, key: str) -> str:
        return self.written_names.get(key, key)

    def as_written(self, keys: Iterable[str]) -> dict[str, Any]:
        return {self.written_name(key): self[key] for key in keys}


def as_row(written: object) -> Mapping[str, Any]:
    """Returns a row as a mapping. A bare list of mappings or pairs is taken for the messages of a chat."""
    if isinstance(written, list) and written and all(isinstance(item, dict | list) for item in written):
        return {"messages": written}
    return as_mapping(written)


def normalize_keys(mapping: Mapping[Any, Any], wanted: frozenset[str]) -> Cells:
    """Renames each key that is another spelling of a `wanted` key. Nothing is renamed if two keys would collide."""
    if wanted.issuperset(mapping):
        return Cells(mapping)
    spellings = _by_letters(wanted)
    written_names = {key if key in wanted else spellings.get(_letters(key), key): key for key in mapping}
    if len(written_names) < len(mapping):
        return Cells(mapping)
    cells = Cells(zip(written_names, mapping.values(), strict=True))
    cells.written_names = written_names
    return cells


def pick_columns(written: object, columns: Columns | None) -> Cells:
    """Applies `dataset.columns`. Keys match whatever their letter case and spaces."""
    if not columns:
        return Cells(as_row(written))
    row = normalize_keys(as_row(written), frozenset(names_in(columns)))
    cells, written_names = Cells(), {}
    for key, picked in columns.items():
        is_optional = key in _OPTIONAL_COLUMNS or key == picked == "text_pair"
        if isinstance(picked, str):
            cells[key], written_names[key] = _cell_at(row, picked, is_optional), row.written_name(picked)
        else:
            cells[key] = _combined(key, {name: _cell_at(row, name, is_optional) for name in picked})
            written_names[key] = ", ".join(picked)
    cells.written_names = written_names
    return cells


def _cell_at(row: Cells, name: str, is_optional: bool) -> Any:
    """Returns the cell of a column, or the part of a cell that a dotted name leads to."""
    if name in row:
        return row[name]
    value: Any = row
    try:
        for step in name.split("."):
            value = decode_cell_if_possible(value)
            value = value[int(step) if isinstance(value, list) else step]
    except (LookupError, TypeError, ValueError):
        if is_optional:
            return None
        raise errors.MissingColumnError(name, row) from None
    return value


def _combined(key: str, cells: Mapping[str, Any]) -> Any:
    """Returns the one value that `key` gets from a list of columns."""
    if key in ("choices", *IMAGE_KEYS):
        return list(cells.values())
    if key == "labels":
        return [label for name, cell in cells.items() for label in _labels_in(name, cell)]
    if key == "answers" and len(cells) == 2:
        text, start = map(as_text, cells.values())
        return [{"text": text, "answer_start": int(start) if start.isdecimal() else start}] if text else []
    return "\n\n".join(filter(None, map(as_text, cells.values())))


def _labels_in(name: str, cell: Any) -> list[str]:
    """A column of flags stands for the label that it is named after. Any other lists labels, with separators."""
    if (truth := truth_of(cell)) is not None:
        return [name] if truth else []
    if isinstance(cell, int | float) and not is_empty(cell):
        raise InvalidCellError(repr(name), "must be 0 or 1", str(cell))
    return split_labels(as_text(cell))


def split_labels(text: str) -> list[str]:
    return [label for each in re.split(r"[,;|\n]", text) if (label := each.strip())]


def as_text(cell: Any) -> str:
    """Writes any cell as text: a class by its name, a list of texts line by line, and all else as JSON."""
    if isinstance(cell := by_name(cell), str):
        return cell
    if is_empty(cell):
        return ""
    if isinstance(cell, list) and all(isinstance(each, str) for each in cell):
        return "\n".join(cell)
    return json.dumps(cell, ensure_ascii=False, default=str)


def without_keys(row: Mapping[str, Any], names: Iterable[str]) -> Mapping[str, Any]:
    """Returns the row without the keys that have these names, in any spelling."""
    unwanted = {*map(_letters, names)}
    return {key: value for key, value in row.items() if _letters(key) not in unwanted} if unwanted else row


@lru_cache(maxsize=4096)
def snake_case(key: object) -> str:
    """Gives the same name for `toolConfig`, `Tool Config` and `tool_config`."""
    return plain_name(_CAMEL_HUMP.sub("_", unicodedata.normalize("NFC", str(key))))


def text_in(row: Cells, key: str) -> str:
    if not isinstance(row[key], str):
        raise InvalidCellError(row.written_name(key), f"must be text, not {type(row[key]).__name__}")
    return row[key]


def list_in(row: Cells, key: str) -> list[Any]:
    if not isinstance(items := decode_cell_if_possible(row[key]), list):
        raise InvalidCellError(row.written_name(key), 'must be a list, such as ["a", "b"]')
    return items


def is_empty(value: Any) -> bool:
    """Whether a value holds nothing. That includes NaN, which pandas writes for a missing value."""
    if isinstance(value, str):
        return value in ("", "[]", "{}")
    return value is None or (isinstance(value, list | dict) and not value) or (type(value) is float and value != value)


def is_placeholder(value: Any) -> bool:
    return isinstance(value, str | int) and bool(_PLACEHOLDER.fullmatch(str(value).strip().lower()))


def truth_of(value: Any) -> bool | None:
    """Reads true or false as JSON or a table spells it. Any other value gives None."""
    return _TRUTH.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def key_among(row: Mapping[str, Any], names: Sequence[str]) -> str | None:
    """Returns the row's own spelling of the first of `names` that it has."""
    spellings = {snake_case(key): key for key in row}
    return next((spellings[name] for name in names if name in spellings), None)


def is_preference_key(key: str) -> bool:
    return snake_case(key) in (*CHOSEN, *REJECTED, *_RATINGS)


def is_comparison(extra: Mapping[str, Any]) -> bool:
    return any(snake_case(key) in REJECTED and not is_empty(value) for key, value in extra.items())


def rating_key(extra: Mapping[str, Any]) -> str | None:
    """Returns the key that marks the row's reply as good or bad, if there is one."""
    for key, written in extra.items():
        value = by_name(written)
        if snake_case(key) in _RATINGS and (truth_of(value) is not None or snake_case(str(value)) in _VERDICTS):
            return key
    return None


def is_good(rating: Any) -> bool:
    return bool(truth_of(by_name(rating))) or snake_case(str(by_name(rating))) in _GOOD


def by_name(rating: Any) -> Any:
    """Returns a `ClassLabel` rating's name. Its number only follows the order of the names, so 0 may mean good."""
    return rating.name or rating if isinstance(rating, ClassNumber) else rating


@lru_cache(maxsize=4096)
def _letters(key: object) -> str:
    return snake_case(key).replace("_", "")


@lru_cache
def _by_letters(wanted: frozenset[str]) -> dict[str, str]:
    return {_letters(name): name for name in sorted(wanted)}
