"""Parquet files, where a row's line is its number, and the Arrow tables of `datasets`."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from llmfoundry.data.images.cells import as_image_cells
from llmfoundry.data.readers.cells import class_names_in, with_class_names
from llmfoundry.data.readers.reader import ReadOptions, Rows, open_bytes

_ROWS_PER_READ, _LARGE_ROWS_PER_READ = 256, 16
_DECODED_IMAGE = re.compile(r'(?<!"decode": false, )"_type": "Image"')


def read_parquet(file: str, options: ReadOptions) -> Rows:
    from pyarrow.parquet import ParquetFile

    with open_bytes(file) as stream:
        table = ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        # `datasets` keeps its features here, and with them the names of classes.
        described = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features = described.get("info", {}).get("features") or {}
        batches = table.iter_batches(_LARGE_ROWS_PER_READ if "binary" in str(table.schema_arrow) else _ROWS_PER_READ)
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
        yield from enumerate(with_features(rows, features), start=1)


def rows_of_dataset(dataset: Any) -> Iterator[dict[str, Any]]:
    """Yields the rows of a `datasets.Dataset`, without decoding their images."""
    features, plain = dataset.features.to_dict(), dataset.with_format(None)
    # `with_format` has copied the features. A cast would write the whole table again.
    _keep_images_encoded(plain.info.features)
    return with_features(plain, features)


def with_features(rows: Iterable[dict[str, Any]], features: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Marks the classes and the images in Arrow's rows, given `datasets.Features` in their JSON form."""
    class_names = class_names_in(features)
    of_images = [column for column, feature in features.items() if _DECODED_IMAGE.search(json.dumps(feature))]
    for row in map(without_borrowed_nulls, rows):
        yield with_class_names(row, class_names) | {key: as_image_cells(row[key]) for key in of_images if key in row}


def without_borrowed_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """Removes the null keys inside cells, which Arrow adds to give a column one schema. Null columns are kept."""
    return {column: _without_nulls(cell) for column, cell in row.items()}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _keep_images_encoded(feature: Any) -> None:
    if type(feature).__name__ == "Image":
        feature.decode = False
    for inner in feature.values() if isinstance(feature, dict) else filter(None, [getattr(feature, "feature", None)]):
        _keep_images_encoded(inner)
