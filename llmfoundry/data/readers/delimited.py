"""CSV and TSV, as programs and spreadsheets write them."""

import csv
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice

from llmfoundry.data.jsonl import MAX_ROW_CHARACTERS
from llmfoundry.data.readers.rows import (
    UNDECODED,
    ReadOptions,
    Remark,
    Rows,
    bounded_lines,
    encoding_of,
    format_suffix,
    open_text,
)
from llmfoundry.data.readers.tables import HEADER_SEARCH_ROWS, Record, find_header, keyed_rows
from llmfoundry.utils.exceptions import BrokenLineError
from llmfoundry.utils.extras import require_for


def read_delimited(file: str, options: ReadOptions) -> Rows:
    encoding = encoding_of(file, options, _detect)
    if not (options.encoding or encoding.lower().startswith("utf")):
        yield 1, Remark(f"The file is read as {encoding}. If `llmfoundry preview` shows wrong letters, set encoding.")
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(file, encoding, newline="") as stream:
        lines = (line.removeprefix("\ufeff") for line in bounded_lines(stream))
        head = list(islice(lines, HEADER_SEARCH_ROWS))
        separators = "\t,;|" if format_suffix(file) == ".tsv" else ",;\t|"
        separator, is_padded = _dialect(head, options.separator or separators, options.column_names)
        yield from keyed_rows(_records(chain(head, lines), separator, is_padded), options.column_names)


def _detect(head: bytes) -> str:
    require_for("chardet", "Cannot detect the encoding, which is not set")
    import chardet

    found = chardet.detect(head, max_bytes=len(head) + 1, exclude_encodings=["utf-7"])["encoding"]
    return "utf-8" if found in (None, "ascii") else found


def _dialect(head: list[str], separators: str, column_names: Collection[str]) -> tuple[str, bool]:
    """The separator that gives the best header, and whether a space follows it. Only the header can tell that."""

    def header(separator: str) -> tuple[int, list[str]]:
        records = list(_records(head, separator, is_padded=False))
        known, index = find_header(list(_records(head, separator, is_padded=True)), column_names)
        cells = records[index][1] if index < len(records) else []
        return known, cells if isinstance(cells, list) else []

    headers = {separator: header(separator) for separator in separators}
    best = max(headers, key=lambda separator: (headers[separator][0], len(headers[separator][1])))
    later_cells = headers[best][1][1:]
    return best, bool(later_cells) and all(cell.startswith(" ") for cell in later_cells)


def _records(lines: Iterable[str], separator: str, is_padded: bool) -> Iterator[Record]:
    """A quote that is never closed costs one row: the lines that it swallowed are read again."""
    source, number = iter(lines), 1
    swallowed: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while line := swallowed.popleft() if swallowed else next(source, ""):
            taken.append(line)
            yield line

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=separator, skipinitialspace=is_padded, strict=True):
                if any(map(UNDECODED.search, cells)):
                    yield number, BrokenLineError("The row is not in the encoding of the file's start. Set encoding.")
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
