"""The values in a row's columns, as JSON has them or as a table spells them."""

import ast
import json
from collections.abc import Iterable, Mapping
from typing import Any

from llmfoundry.utils.exceptions import InvalidCellError

_LONGEST_LITERAL = 2**20


def text_in(row: Mapping[str, Any], key: str) -> str:
    if not isinstance(row[key], str):
        raise InvalidCellError(key, f"must be text, not {type(row[key]).__name__}")
    return row[key]


def structured(value: Any) -> Any:
    """A list or mapping that a cell holds as JSON, or as pandas writes it. Anything else is returned as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")) or len(value) > _LONGEST_LITERAL:
        return value
    for read in (json.loads, _python_literal):
        try:
            return read(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return value


def _python_literal(text: str) -> Any:
    # numpy writes ['a' 'b'], which Python would read as one string.
    if "' '" in text.replace(", ' '", "").replace("[' '", ""):
        raise ValueError(text)
    return ast.literal_eval(text)


def list_in(row: Mapping[str, Any], key: str) -> list[Any]:
    if not isinstance(items := structured(row[key]), list):
        raise InvalidCellError(key, 'must be a list, such as ["a", "b"]')
    return items


def label_of(value: Any, key: str) -> str:
    """The same name for `1` and `"1"`, and for `true` and `"TRUE"`."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str | int) or not (name := str(value).strip()):
        raise InvalidCellError(key, "must hold a label: text, a whole number, true or false")
    return name.lower() if name.lower() in ("true", "false") else name


def in_order(labels: Iterable[str]) -> list[str]:
    """Numbers by their value, so that label 10 is output 10."""
    return sorted(set(labels), key=lambda name: (not name.isdecimal(), name.isdecimal() * len(name), name))
