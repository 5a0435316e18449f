"""What all file readers share: their options, the types of their rows, and opening files."""

import importlib
import io
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any

import fsspec

from llmfoundry.data.jsonl import MAX_ROW_CHARACTERS
from llmfoundry.utils.exceptions import InputFileError, UserError
from llmfoundry.utils.extras import require_for

ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
UNDECODED = re.compile("[\udc80-\udcff]")
"""Matches the surrogates that `open_text` puts in place of bytes that do not fit the encoding."""

_HEAD_BYTES = 2**20


@dataclass(frozen=True)
class ReadOptions:
    column_names: Collection[str] = ()
    """A table's header is the row that has the most of these."""

    encoding: str | None = None
    sheet: str | None = None
    separator: str | None = None
    suffix: str | None = None
    """Overrides the file's own suffix in choosing the format."""

    quoting: bool | None = None
    """Whether double quotes enclose cells. If this is None they do, and an ambiguous quote is reported."""

    split_on: str | None = None


@dataclass(frozen=True)
class Remark:
    """A notice for the user about a file, which a reader yields among the rows."""

    text: str


# A string is JSON that has not been parsed yet, so that workers can do that. An error is a row that cannot be read.
RawRow = str | dict[str, Any] | UserError | Remark
Rows = Iterator[tuple[int, RawRow]]
SourceRows = Iterator[tuple[int, int, RawRow]]
"""Each row comes with the index of its file, and its line."""


def format_suffix(file: str) -> str:
    """Returns the suffix that names a file's format, such as `.csv` for `Rows.CSV.gz`."""
    path = PurePosixPath(file.lower().partition("?")[0] if "://" in file else file.lower())
    return path.with_suffix("").suffix if path.suffix in _COMPRESSIONS else path.suffix


def is_compressed(file: str) -> bool:
    return _compression(file) is not None


@contextmanager
def open_bytes(file: str, decompress: bool = True) -> Iterator[IO[bytes]]:
    # fsspec.open would take a name with brackets for a pattern.
    system, path = fsspec.url_to_fs(file) if "://" in file else (fsspec.filesystem("file"), file)
    compression = _compression(file) if decompress else None
    if compression != "zstd":
        with fsspec.core.OpenFile(system, path, compression=compression) as stream:
            yield stream
        return
    # Which library fsspec would use depends on its version, and one of them does not report a file that is cut short.
    require_for(ZSTD, "Cannot read zstd")
    with system.open(path) as packed, importlib.import_module(ZSTD).ZstdFile(packed) as stream:
        yield stream


@contextmanager
def open_text(file: str, encoding: str, newline: str | None) -> Iterator[IO[str]]:
    """Opens a text file. Undecodable bytes become surrogates, so that the row that has them can be reported."""
    with open_bytes(file) as stream:
        yield io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline=newline)


def bounded_lines(stream: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputFileError(f"The line is over {MAX_ROW_CHARACTERS:,} characters long.").at(None, number)
        yield line


def encoding_of(file: str, options: ReadOptions, detect: Callable[[bytes], str]) -> str:
    with open_bytes(file) as stream:
        return options.encoding or detect(stream.read(_HEAD_BYTES))


def guess_encoding(file: str, options: ReadOptions) -> tuple[str, list[tuple[int, Remark]]]:
    """Returns the encoding of a file that may have any, with a remark if it is a guess that could be wrong."""
    encoding = encoding_of(file, options, _detect)
    if options.encoding or encoding.lower().startswith("utf"):
        return encoding, []
    text = f"The file is read as {encoding}. If `llmfoundry preview` shows wrong letters, set encoding."
    return encoding, [(1, Remark(text))]


def _detect(head: bytes) -> str:
    require_for("chardet", "Cannot detect the encoding, which is not set")
    import chardet

    found = chardet.detect(head, max_bytes=len(head) + 1, exclude_encodings=["utf-7"])["encoding"]
    return "utf-8" if found in (None, "ascii") else found


def _compression(file: str) -> str | None:
    return _COMPRESSIONS.get(PurePosixPath(file.lower()).suffix)
