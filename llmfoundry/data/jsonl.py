"""JSON Lines, read one line at a time so that every row knows its line and keeps its own types."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llmfoundry.utils.exceptions import BrokenLineError, InputFileError

MAX_LINE_CHARACTERS = 64 * 2**20
MAX_NESTING = 64

_UNDECODED = re.compile("[\x00\udc80-\udcff]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_lines(file: str) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number from 1."""
    with Path(file).open(encoding="utf-8-sig", errors="surrogateescape") as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise InputFileError(f"The line is over {MAX_LINE_CHARACTERS:,} characters long.").at(file, number)
            if line.strip():
                yield number, line


def parse_line(line: str) -> Any:
    if _UNDECODED.search(line):
        raise BrokenLineError("The line is not UTF-8 text. Save the file as UTF-8.")
    try:
        # Files that were joined with `cat` keep each part's byte order mark.
        value = json.loads(line.removeprefix("\ufeff"), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        reason = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
        raise BrokenLineError(f"Not valid JSON ({reason}). Each line must be one whole JSON object.") from None
    except (RecursionError, ValueError):
        raise BrokenLineError("The line nests too deeply, or holds a number that is too long.") from None
    _check_contents(value, depth=0)
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise BrokenLineError(f"The key {key!r} is there twice.")
        mapping[key] = value
    return mapping


def _check_contents(value: Any, depth: int) -> None:
    if depth > MAX_NESTING:
        raise BrokenLineError(f"The line nests more than {MAX_NESTING} levels deep.")
    if isinstance(value, str) and _SURROGATE.search(value):
        raise BrokenLineError("A \\u escape holds half of a character (a lone surrogate).")
    if isinstance(value, dict | list):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            _check_contents(item, depth + 1)
