"""What all readers share: their options, the rows that they yield, and opening a file as bytes or as text.

A row of JSON is yielded as text, and parsed on its own so that it keeps its own types.
"""

import importlib
import io
import json
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any

import fsspec

from llmfoundry.data.images.cells import unpacked
from llmfoundry.storage.location import file_system
from llmfoundry.utils.exceptions import BrokenLineError, InputFileError, UserError

MAX_ROW_CHARACTERS = 64 * 2**20
MAX_NESTING = 64


ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
UNDECODED = re.compile("[\udc80-\udcff]")
"""Matches the surrogates that `open_text` puts in place of bytes that do not fit the encoding."""


_SURROGATE = re.compile("[\ud800-\udfff]")
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}

ENCODING_KEY = "dataset.encoding (--encoding for a file on the command line)"


@dataclass(frozen=True)
class ReadOptions:
    column_names: Collection[str] = ()
    """A table's header is the row that has the most of these."""

    encoding: str | None = None
    """UTF-8, unless it is set."""

    sheet: str | None = None
    separator: str | None = None
    suffix: str | None = None
    """Overrides the file's own suffix in choosing the format."""

    quoting: bool | None = None
    """Whether double quotes enclose cells. If this is None they do, and an ambiguous quote is reported."""

    split_on: str | None = None
    as_shown: bool = True
    """Whether a workbook is read as a spreadsheet shows it, or as its cells are stored."""

    keep_totals: bool = False


@dataclass(frozen=True)
class Remark:
    """A notice for the user about a file, which a reader yields among the rows."""

    text: str


class Dropped(Remark):
    """Stands for a row that `preprocessing_fn` has dropped."""


class Item(dict[str, Any]):
    """A row that knows where it is from."""

    number = 0
    """Its place among the rows that `preprocessing_fn` has made of one line."""

    folder: str | None = None
    """That of its data file, where the paths of its images start."""


class _Line(str):
    folder: str | None = None


class _Messages(list[Any]):
    folder: str | None = None


def in_folder(row: Any, folder: str | None) -> Any:
    """Returns a copy of a row, or of a line of JSON, that knows its folder. Anything else is returned as it is."""
    if not (folder and isinstance(row, str | dict | list)):
        return row
    placed = _Line(row) if isinstance(row, str) else Item(row) if isinstance(row, dict) else _Messages(row)
    placed.folder = folder
    return placed


def folder_of(row: object) -> str | None:
    return getattr(row, "folder", None)


def like(row: object, changed: Any) -> Any:
    """Returns a changed copy of `row` with that one's folder, which copying has lost."""
    return in_folder(changed, folder_of(row))


def item_number(row: object) -> int:
    return row.number if isinstance(row, Item) else 0


# A string is JSON that has not been parsed yet, so that workers can do that. An error is a row that cannot be read.
RawRow = str | dict[str, Any] | UserError | Remark
Rows = Iterator[tuple[int, RawRow]]
SourceRows = Iterator[tuple[int, int, RawRow]]
"""Each row comes with the index of its file, and its line."""


def parsed(row: Any) -> Any:
    """Parses a reader's row if it is a line of JSON, raises it if it is an error, and otherwise returns it."""
    if isinstance(row, UserError):
        raise row
    if not isinstance(row, str):
        return row
    # Only the lines that we have stored lack a folder, so no file of the user's can name its own.
    return like(row, parse_line(row)) if folder_of(row) else in_folder(*unpacked(parse_line(row)))


def parse_line(line: str) -> Any:
    if ("\x00" in line or not line.isascii()) and is_undecoded(line):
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


def format_suffix(file: str) -> str:
    """Returns the suffix that names a file's format, such as `.csv` for `Rows.CSV.gz`."""
    path = PurePosixPath(file.lower().partition("?")[0] if "://" in file else file.lower())
    return path.with_suffix("").suffix if path.suffix in _COMPRESSIONS else path.suffix


def is_compressed(file: str) -> bool:
    return _compression(file) is not None


@contextmanager
def open_bytes(file: str, decompress: bool = True) -> Iterator[IO[bytes]]:
    # fsspec.open would take a name with brackets for a pattern.
    system, path = file_system(file) if "://" in file else (fsspec.filesystem("file"), file)
    compression = _compression(file) if decompress else None
    if compression != "zstd":
        with fsspec.core.OpenFile(system, path, compression=compression) as stream:
            yield stream
        return
    # Which library fsspec would use depends on its version, and one of them does not report a file that is cut short.
    with system.open(path) as packed, importlib.import_module(ZSTD).ZstdFile(packed) as stream:
        yield stream


@contextmanager
def open_text(file: str, encoding: str | None, newline: str | None) -> Iterator[IO[str]]:
    """Opens a text file. Undecodable bytes become surrogates, so that the row that has them can be reported."""
    with open_bytes(file) as stream:
        try:
            yield io.TextIOWrapper(stream, encoding or "utf-8", errors="surrogateescape", newline=newline)
        except UnicodeError as error:
            raise InputFileError(f"It cannot be read as {encoding} ({error}). Correct {ENCODING_KEY}.") from None


def is_undecoded(text: str) -> bool:
    """Whether text from `open_text` had bytes that do not fit the encoding, or the zero bytes of UTF-16."""
    try:
        # This is many times faster than a search for surrogates.
        return b"\0" in text.encode()
    except UnicodeEncodeError:
        return True


def encoding_error(text: str, first_line: int, encoding: str | None) -> tuple[int, BrokenLineError]:
    """Returns the line at which text that `is_undecoded` goes wrong, and the error for it."""
    line = first_line + next(number for number, each in enumerate(text.split("\n")) if is_undecoded(each))
    example = "utf-16" if "\0" in text else "cp1252"
    return line, BrokenLineError(
        f"The line is not {encoding or 'UTF-8'} text. If the whole file has another encoding, such as {example}, save "
        f"it as UTF-8 or name the encoding in {ENCODING_KEY}. Otherwise retype the line."
    )


def bounded_lines(stream: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputFileError(f"The line is over {MAX_ROW_CHARACTERS:,} characters long.").at(None, number)
        yield line


@contextmanager
def reporting_unreadable(file: str) -> Iterator[None]:
    """Turns any error in reading `file` into an `InputFileError`, since each library raises its own types."""
    try:
        yield
    except UserError as error:
        raise error.at(file, error.line) from None
    except MemoryError:
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise InputFileError(f"Cannot read the file: {reason.rstrip('.')}.").at(file) from None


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


def _compression(file: str) -> str | None:
    return _COMPRESSIONS.get(PurePosixPath(file.lower()).suffix)
