"""Parquet files, where a row's line is its number."""

from typing import Any

from llmfoundry.data.readers.rows import ReadOptions, Rows, open_bytes
from llmfoundry.utils.extras import require_for

_ROWS_PER_READ = 256


def read_parquet(file: str, options: ReadOptions) -> Rows:
    require_for("pyarrow", "Cannot read Parquet")
    from pyarrow.parquet import ParquetFile

    with open_bytes(file) as stream:
        batches = ParquetFile(stream, buffer_size=2**20, pre_buffer=False).iter_batches(_ROWS_PER_READ)
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
        yield from enumerate(map(without_borrowed_nulls, rows), start=1)


def without_borrowed_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each mapping in a cell the keys of all others in its column. The columns themselves stay."""
    return {column: _without_nulls(cell) for column, cell in row.items()}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
