"""Rows that are passed in from Python. They are stored as a file, so that the run can be resumed and evaluated."""

import json
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from llmfoundry.data.images.cells import packed
from llmfoundry.data.readers.cells import class_names_in
from llmfoundry.data.readers.files import ASKED_ROWS, TEST, TRAIN, TRAINED_ROWS, stored_rows_folder
from llmfoundry.data.readers.parquet import rows_of_dataset, without_borrowed_nulls
from llmfoundry.data.readers.reader import folder_of
from llmfoundry.storage import folders
from llmfoundry.utils.exceptions import BadImageError, ConfigError, InputFileError

_ANOTHER_SOURCE = "hf_name", "hf_kwargs", "split", "encoding", "sheet", "quoting", "split_on"
_MISSING_IN_PANDAS = "NAType", "NaTType"


def as_overrides(data: Any, eval_data: Any) -> list[str]:
    """Returns the overrides that make a config read these rows or splits. A row's line is its number, from 1."""
    others, overrides = _splits_of(data), []
    if data is not None:
        overrides += _reading("train_loader", others.pop(TRAIN) if TRAIN in others else data, "data")
    if eval_data is not None:
        others = {TEST: others[TEST]} if TEST in others else {}
    given = _splits_of(eval_data)
    if TEST in others and TEST not in given:
        overrides += _reading("test_loader", others[TEST], "data")
    if sets := given or {name: rows for name, rows in others.items() if name != TEST}:
        key = "eval_data" if given else "data"
        loaders = [
            {"label": name, "dataset": {"path": str(store_rows(rows, TRAINED_ROWS, key))}}
            for name, rows in sets.items()
        ]
        return [*overrides, "eval_loader=null", f"eval_loader={json.dumps(loaders, ensure_ascii=False)}"]
    return overrides if eval_data is None else [*overrides, *_reading("eval_loader", eval_data, "eval_data")]


def _splits_of(data: Any) -> dict[str, Any]:
    """Returns the splits of a `DatasetDict` or the like, and none for a mapping of columns."""

    def is_split(rows: Any) -> bool:
        return isinstance(rows[0], Mapping) if isinstance(rows, list) and rows else not isinstance(rows, str | list)

    return dict(data) if isinstance(data, Mapping) and all(map(is_split, data.values())) else {}


def _reading(loader: str, rows: Any, key: str) -> list[str]:
    path = json.dumps(str(store_rows(rows, TRAINED_ROWS, key)), ensure_ascii=False)
    return [f"{loader}.dataset.path={path}", *(f"{loader}.dataset.{name}=null" for name in _ANOTHER_SOURCE)]


def store_rows(rows: Any, part: str = ASKED_ROWS, key: str = "data") -> Path:
    """Writes the rows to a file in that part of the cache, and returns the file, which is named by its content."""
    if hasattr(rows, "iterrows"):
        # pandas has several marks for a missing value, and JSON has one.
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    if isinstance(rows, str | Path | Mapping) or not _is_iterable(rows):
        expected = "expected a list of rows, a pandas table or a datasets.Dataset"
        splits = f" Splits must have one named {TRAIN}." if key == "data" and _splits_of(rows) else ""
        raise ConfigError(key, f"{expected}; found {type(rows).__name__}.{splits}")
    folder = stored_rows_folder(part)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            if _is_plain_dataset(rows) and class_names_in(rows.features.to_dict()):
                # JSON would lose the names of the classes.
                rows.to_parquet(file := Path(scratch, "rows.parquet"))
            else:
                with (file := Path(scratch, "rows.jsonl")).open("wb") as stream:
                    for number, row in enumerate(rows_of_dataset(rows) if _is_plain_dataset(rows) else rows, start=1):
                        line = _as_json(row if isinstance(rows, list) else without_borrowed_nulls(row), number, key)
                        stream.write(f"{line}\n".encode())
            folders.make_private(file)
            return file.replace(folder / f"{folders.checksum(file)}{file.suffix}")
    except OSError as error:
        message = f"Cannot store the rows: {error.strerror}. Set LLMFOUNDRY_CACHE to another folder."
        raise InputFileError(message).at(str(folder)) from None


def check_stored_rows(names: Iterable[str]) -> None:
    """Raises if one of these files was written by `store_rows`, and no longer has the content that it is named by."""
    folder = stored_rows_folder(TRAINED_ROWS)
    for file in (each for each in map(Path, names) if each.parent == folder):
        if folders.checksum(file) != file.stem:
            raise InputFileError("The stored rows are damaged. Pass them again as `data`.").at(str(file))


def _is_plain_dataset(rows: Any) -> bool:
    """Whether this is a `datasets.Dataset` that gives its rows as it stores them."""
    return (
        hasattr(rows, "to_parquet")
        and getattr(rows, "format", {}).get("type", "") is None
        and rows.format["columns"] == rows.column_names
    )


def _is_iterable(rows: object) -> bool:
    """Whether `rows` can be iterated. A torch data set may have only `__getitem__`."""
    return isinstance(rows, Iterable) or hasattr(rows, "__getitem__")


def _as_json(row: Any, number: int, key: str) -> str:
    try:
        return packed(row, folder_of(row), _plain)
    except (TypeError, ValueError, BadImageError) as error:
        raise ConfigError(key, f"row {number} cannot be stored as JSON: {str(error).rstrip('.')}.") from None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, bytes):
        return value.decode()
    if type(value).__name__ in _MISSING_IN_PANDAS:
        return None
    return value.tolist() if hasattr(value, "tolist") else str(value)
