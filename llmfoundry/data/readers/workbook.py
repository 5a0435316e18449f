"""Excel workbooks."""

import datetime
import re
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from llmfoundry.data.readers.rows import ReadOptions, Remark, Rows, open_bytes
from llmfoundry.data.readers.tables import HEADER_SEARCH_ROWS, FailedFormula, Record, find_header, keyed_rows
from llmfoundry.utils.exceptions import InputFileError
from llmfoundry.utils.extras import require_for

MAX_UNPACKED_BYTES = 2**30

# Control characters and surrogate pairs, which XML cannot hold. Any other _xHHHH_ is the user's own text.
_ESCAPED = re.compile(r"_x(00[01][0-9A-F])_|_x(D[89AB][0-9A-F]{2})__x(D[C-F][0-9A-F]{2})_")


def read_workbook(file: str, options: ReadOptions) -> Rows:
    require_for("openpyxl", "Cannot read a workbook")
    import openpyxl

    with open_bytes(file) as stream:
        if sum(member.file_size for member in zipfile.ZipFile(stream).infolist()) > MAX_UNPACKED_BYTES:
            raise InputFileError(f"The workbook unpacks to over {MAX_UNPACKED_BYTES:,} bytes. Save it as .csv.")
        with closing(openpyxl.load_workbook(stream, read_only=True, data_only=True)) as book:
            sheet = _data_sheet(book, options)
            if len(book.worksheets) > 1 and not options.sheet:
                yield 1, Remark(f"Of its {len(book.worksheets)} sheets, only {sheet.title!r} is read.")
            reworded: list[tuple[int, str]] = []
            yield from keyed_rows(_records(sheet, reworded), options.column_names)
            for line, text in reworded[:1]:
                message = f"{len(reworded):,} formatted numbers or dates are read in plain form, such as {text!r}."
                yield line, Remark(f"{message} To keep them as they are shown, save the sheet as .csv.")


def _data_sheet(book: Any, options: ReadOptions) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if options.sheet:
        if options.sheet not in sheets:
            raise InputFileError(f"It has no sheet {options.sheet!r}, only {', '.join(map(repr, sheets))}.")
        return sheets[options.sheet]
    known = {
        title: find_header(list(islice(_records(sheet, []), HEADER_SEARCH_ROWS)), options.column_names)[0]
        for title, sheet in sheets.items()
    }
    best = [title for title in sheets if known[title] == max(known.values())]
    if len(best) > 1 and known[best[0]]:
        raise InputFileError(f"The sheets {', '.join(map(repr, best))} all hold examples. Choose one with sheet.")
    return sheets[best[0]]


def _records(sheet: Any, reworded: list[tuple[int, str]]) -> Iterator[Record]:
    # Some programs store too small a size, and rows past it would be lost.
    sheet.reset_dimensions()
    for line, cells in enumerate(sheet.iter_rows(), start=1):
        texts = [FailedFormula(cell.value) if cell.data_type == "e" else _as_text(cell.value) for cell in cells]
        for cell, text in zip(cells, texts, strict=True):
            if text and not isinstance(cell.value, str) and cell.number_format not in ("General", "@", "0"):
                reworded.append((line, text))
        yield line, texts


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return _ESCAPED.sub(lambda match: bytes.fromhex("".join(match.groups(""))).decode("utf-16-be"), value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)
