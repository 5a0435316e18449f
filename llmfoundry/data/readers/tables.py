"""Rows of cells, from a CSV file or a sheet, to rows with keys."""

from collections.abc import Collection, Iterable, Sequence
from itertools import chain, islice, zip_longest

from llmfoundry.data.readers.rows import RawRow, Remark, Rows
from llmfoundry.utils.exceptions import BrokenLineError, InputFileError, UserError
from llmfoundry.utils.names import plain_name

Record = tuple[int, list[str] | UserError]

# Titles, notes and empty rows may stand above the header.
HEADER_SEARCH_ROWS = 30


def find_header(head: Sequence[Record], column_names: Collection[str]) -> tuple[int, int]:
    """How many of `column_names` the header has, and its index. Without any, it is the first of the widest rows."""
    wanted = set(map(plain_name, column_names))
    filled = [[cell for cell in cells if cell.strip()] if isinstance(cells, list) else [] for _, cells in head]
    known = [len(wanted.intersection(map(plain_name, cells))) for cells in filled]
    scores = known if any(known) else [len(cells) for cells in filled]
    return max(known, default=0), scores.index(max(scores)) if scores else 0


def keyed_rows(records: Iterable[Record], column_names: Collection[str]) -> Rows:
    filled = (record for record in records if not isinstance(record[1], list) or any(map(str.strip, record[1])))
    head = list(islice(filled, HEADER_SEARCH_ROWS))
    if not head:
        return
    _, index = find_header(head, column_names)
    header_line, header = head[index]
    if isinstance(header, UserError):
        raise header.at(None, header_line)
    names = [cell.strip() for cell in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputFileError(f"The header has the column {repeated[0]!r} twice.").at(None, header_line)
    if index:
        yield header_line, Remark(f"This is the header, and the {index} filled row(s) above it are left out.")
    for line, cells in chain(head[index + 1 :], filled):
        if cells == header:
            yield line, Remark("This repeats the header, and is left out.")
        else:
            yield line, _keyed(names, cells) if isinstance(cells, list) else cells


def _keyed(names: Sequence[str], cells: Sequence[str]) -> RawRow:
    if any(map(str.strip, cells[len(names) :])):
        return BrokenLineError(
            f"The row has more cells than the header's {len(names)}. Put quotes around text that holds the separator."
        )
    pairs = enumerate(zip_longest(names, cells[: len(names)], fillvalue=""), start=1)
    return {name or f"column {number}": cell for number, (name, cell) in pairs if name or cell.strip()}
