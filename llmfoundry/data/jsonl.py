"""One row of JSON, parsed on its own so that it keeps its own types."""

import json
import re
from typing import Any

from llmfoundry.utils.exceptions import BrokenLineError, UserError

MAX_ROW_CHARACTERS = 64 * 2**20
MAX_NESTING = 64

_UNDECODED = re.compile("[\x00\udc80-\udcff]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def parsed(row: Any) -> Any:
    """Parses a reader's row if it is a line of JSON, raises it if it is an error, and otherwise returns it."""
    if isinstance(row, UserError):
        raise row
    return parse_line(row) if isinstance(row, str) else row


def parse_line(line: str) -> Any:
    if ("\x00" in line or not line.isascii()) and _UNDECODED.search(line):
        raise BrokenLineError("The line is not UTF-8 text. Save the file as UTF-8.")
    try:
        # Files that were joined with `cat` keep each part's byte order mark.
        value = _DECODER.decode(line.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        reason = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
        message = f"Not valid JSON ({reason}). Each line must be one whole JSON object."
        raise BrokenLineError(message, kind="Not valid JSON") from None
    except (RecursionError, ValueError):
        raise BrokenLineError("The line nests too deeply, or holds a number that is too long.") from None
    # Most lines cannot have either fault, and walking them would cost more than parsing did.
    if "\\ud" in line or "\\uD" in line or line.count("[") + line.count("{") > MAX_NESTING:
        _check_contents(value, depth=0)
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        repeated = next(key for (key, _), first in zip(pairs, [*mapping, None], strict=False) if key != first)
        raise BrokenLineError(f"The key {repeated!r} is there twice.")
    return mapping


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _check_contents(value: Any, depth: int) -> None:
    if depth > MAX_NESTING:
        raise BrokenLineError(f"The line nests more than {MAX_NESTING} levels deep.")
    if isinstance(value, str) and _SURROGATE.search(value):
        raise BrokenLineError("A \\u escape holds half of a character (a lone surrogate).")
    if isinstance(value, dict | list):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            _check_contents(item, depth + 1)
