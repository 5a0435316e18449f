"""Reads text and lists from a row's cells, as JSON holds them or as a table spells them."""

from typing import Any

from llmfoundry.data.cells import decode_cell_if_possible
from llmfoundry.data.finetuning.keys import Cells
from llmfoundry.utils.exceptions import InvalidCellError


def text_in(row: Cells, key: str) -> str:
    if not isinstance(row[key], str):
        raise InvalidCellError(row.written_name(key), f"must be text, not {type(row[key]).__name__}")
    return row[key]


def list_in(row: Cells, key: str) -> list[Any]:
    if not isinstance(items := decode_cell_if_possible(row[key]), list):
        raise InvalidCellError(row.written_name(key), 'must be a list, such as ["a", "b"]')
    return items
