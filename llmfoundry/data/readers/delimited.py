"""CSV and TSV, as programs and spreadsheets write them."""

import csv
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from typing import Any

from llmfoundry.data.jsonl import MAX_ROW_CHARACTERS
from llmfoundry.data.readers.rows import (
    UNDECODED,
    ReadOptions,
    Remark,
    Rows,
    bounded_lines,
    format_suffix,
    guess_encoding,
    open_text,
)
from llmfoundry.data.readers.tables import HEADER_SEARCH_ROWS, Record, find_header, keyed_rows
from llmfoundry.utils.exceptions import BrokenLineError

_STRAY_QUOTE = (
    "A double quote opens a cell on this line, and the cell takes in later lines that look like rows of their own. If "
    "they are rows, set dataset.quoting: false, which makes every quote text. If they are one cell, set it to true."
)


def read_delimited(file: str, options: ReadOptions) -> Rows:
    encoding, remarks = guess_encoding(file, options)
    yield from remarks
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(file, encoding, newline="") as stream:
        lines = (line.removeprefix("\ufeff") for line in bounded_lines(stream))
        head = list(islice(lines, HEADER_SEARCH_ROWS))
        separators = "\t,;|" if format_suffix(file) == ".tsv" else ",;\t|"
        separator, is_padded = _dialect(head, options.separator or separators, options.column_names)
        remarks = []
        records = _records(chain(head, lines), separator, is_padded, options.quoting, remarks)
        yield from keyed_rows(records, options.column_names)
        yield from remarks


def _dialect(head: list[str], separators: str, column_names: Collection[str]) -> tuple[str, bool]:
    """Returns the separator that gives the best header, and whether a space follows it there."""

    def header(separator: str) -> tuple[tuple[int, int, int], list[str]]:
        """Returns how good the header is, and its cells. If no name is known, it should be as wide as the rows."""
        records = list(_records(head, separator, False, True, []))
        known, index = find_header(list(_records(head, separator, True, True, [])), column_names)
        cells = records[index][1] if index < len(records) else []
        cells = cells if isinstance(cells, list) else []
        as_wide = sum(isinstance(row, list) and len(row) == len(cells) > 1 for _, row in records)
        return (known, 0 if known else as_wide, len(cells)), cells

    headers = {separator: header(separator) for separator in separators}
    best = max(headers, key=lambda separator: headers[separator][0])
    later_cells = headers[best][1][1:]
    return best, bool(later_cells) and all(cell.startswith(" ") for cell in later_cells)


def _records(
    lines: Iterable[str], separator: str, is_padded: bool, quoting: bool | None, remarks: list[tuple[int, Remark]]
) -> Iterator[Record]:
    """Yields the records of a table. An unclosed quote loses only its own row: the lines after it are read again."""
    source, number = iter(lines), 1
    quotes: Any = csv.QUOTE_NONE if quoting is False else csv.QUOTE_MINIMAL
    swallowed: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while line := swallowed.popleft() if swallowed else next(source, ""):
            taken.append(line)
            yield line

    while True:
        try:
            for cells in csv.reader(
                feed(), delimiter=separator, skipinitialspace=is_padded, quoting=quotes, strict=True
            ):
                if any(map(UNDECODED.search, cells)):
                    yield number, BrokenLineError("The row is not in the encoding of the file's start. Set encoding.")
                elif quoting is None and len(taken) > 1 and _look_like_rows(taken, separator, len(cells)):
                    # Quotes enclose cells by the rules of CSV, but most programs that write tabs quote nothing.
                    if separator == "\t":
                        yield number, BrokenLineError(_STRAY_QUOTE)
                    else:
                        remarks.append((number, Remark(_STRAY_QUOTE)))
                        yield number, cells
                else:
                    yield number, cells
                number += len(taken)
                taken.clear()
            return
        except csv.Error:
            if separator == "\t":
                # Most programs that write tabs quote nothing, so this quote is text.
                yield number, taken[0].rstrip("\r\n").split("\t")
            else:
                yield number, BrokenLineError('A quoted cell does not end properly. Write "" for a quote inside one.')
            swallowed.extendleft(reversed(taken[1:]))
            taken.clear()
            number += 1


def _look_like_rows(lines: list[str], separator: str, width: int) -> bool:
    """Whether the lines of one record could each be a row. Prose has a space after a comma, and code is indented."""
    rows = [line.split(separator) for line in lines if line.strip()]
    return width > 1 and all(
        len(cells) == width and cells[0].strip() and not (separator != "\t" and any(cell[:1] == " " for cell in cells))
        for cells in rows
    )
