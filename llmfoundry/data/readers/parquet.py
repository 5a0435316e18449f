"""Parquet files, where a row's line is its number."""

from typing import Any

from llmfoundry.data.readers.rows import ReadOptions, Rows, open_bytes

_ROWS_PER_READ = 256


def read_parquet(file: str, options: ReadOptions) -> Rows:
    from pyarrow.parquet import ParquetFile

    with open_bytes(file) as stream:
        batches = ParquetFile(stream, buffer_size=2**20, pre_buffer=False).iter_batches(_ROWS_PER_READ)
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
        yield from enumerate(map(without_borrowed_nulls, rows), start=1)


def without_borrowed_nulls(value: Any) -> Any:
    """Arrow gives each mapping the keys of all others in its column."""
    if isinstance(value, dict):
        return {key: without_borrowed_nulls(item) for key, item in value.items() if item is not None}
    return [without_borrowed_nulls(item) for item in value] if isinstance(value, list) else value
