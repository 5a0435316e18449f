"""Where rows come from: local jsonl files, or whatever `datasets` can load."""

from __future__ import annotations

import glob
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from llmfoundry.config.data import DatasetConfig
from llmfoundry.data import jsonl
from llmfoundry.utils.exceptions import InputFileError, MisconfiguredHfDatasetError

_JSONL_SUFFIXES = (".jsonl", ".ndjson")
_OTHER_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".gz", ".zst", ".zip")


class Source(Protocol):
    @property
    def files(self) -> Sequence[str]: ...

    def fingerprint(self) -> list[str]:
        """Changes whenever the rows do."""

    def rows(self) -> Iterator[tuple[int, int, str | dict[str, Any]]]:
        """(index into `files`, line from 1, row). A line of JSON comes unparsed, to be parsed in parallel."""


@dataclass(frozen=True)
class JsonlFiles:
    files: Sequence[str]

    def fingerprint(self) -> list[str]:
        return [_digest(file) for file in self.files]

    def rows(self) -> Iterator[tuple[int, int, str]]:
        for index, file in enumerate(self.files):
            for number, line in jsonl.read_lines(file):
                yield index, number, line


@dataclass(frozen=True)
class HfDataset:
    files: Sequence[str]
    dataset: Any
    local_files: Sequence[str]

    def fingerprint(self) -> list[str]:
        return [self.dataset._fingerprint, *map(_digest, self.local_files)]

    def rows(self) -> Iterator[tuple[int, int, dict[str, Any]]]:
        for number, row in enumerate(self.dataset, start=1):
            yield 0, number, _without_borrowed_nulls(row)


def open_source(config: DatasetConfig) -> Source:
    """Find the data. A hub data set's revision is written into `config`, so that the run can be repeated."""
    return JsonlFiles(_find_files(config.path)) if config.path else _open_hf_dataset(config)


def _find_files(pattern: str) -> list[str]:
    path = Path(pattern)
    if path.is_dir():
        files = [str(file) for file in path.iterdir() if file.suffix.lower() in _JSONL_SUFFIXES]
        files = [file for file in files if not Path(file).name.startswith(".")]
    else:
        files = [pattern] if path.exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207 - may be absolute
    files = sorted(file for file in files if Path(file).is_file())
    if not files:
        reason = "The folder holds no .jsonl file" if path.is_dir() else "No such file"
        raise InputFileError(
            f"{reason}. dataset.path starts at the working directory ({Path.cwd()}), or else beside the config."
        ).at(pattern)
    for file in files:
        if Path(file).suffix.lower() in _OTHER_SUFFIXES:
            raise InputFileError("dataset.path reads uncompressed jsonl. Load other formats with hf_name.").at(file)
    return files


def _open_hf_dataset(config: DatasetConfig) -> Source:
    import datasets

    name = str(config.hf_name)
    try:
        builder = datasets.load_dataset_builder(name, **config.hf_kwargs)
        if builder.repo_id:
            config.hf_kwargs["revision"] = builder.hash
        by_split = {str(split): files for split, files in (builder.config.data_files or {}).items()}
        local = [file for file in by_split.get(str(config.split).partition("[")[0], ()) if Path(file).is_file()]
        is_plain = set(config.hf_kwargs) <= {"data_files", "data_dir"} and by_split.get(str(config.split)) == local
        if is_plain and local and all(file.lower().endswith(_JSONL_SUFFIXES) for file in local):
            # Arrow would guess column types, and lose the line numbers.
            return JsonlFiles(local)
        dataset = datasets.load_dataset(name, split=config.split, **config.hf_kwargs)
    except Exception as error:
        # `datasets` reports missing files, bad arguments and unreadable rows with many unrelated types.
        raise MisconfiguredHfDatasetError(name, config.split, str(error.__cause__ or error)) from None
    if not isinstance(dataset, datasets.Dataset):
        raise MisconfiguredHfDatasetError(name, config.split, "This loader indexes every row, so it cannot stream.")
    is_one_whole_file = len(local) == 1 and config.split in by_split
    return HfDataset(local if is_one_whole_file else [f"{name}/{config.split}"], dataset, local)


def _digest(file: str) -> str:
    try:
        with Path(file).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise InputFileError(f"Cannot read the file: {error.strerror}.").at(file) from None


def _without_borrowed_nulls(value: Any) -> Any:
    """Arrow gives each mapping the keys of all others in its column."""
    if isinstance(value, dict):
        return {key: _without_borrowed_nulls(item) for key, item in value.items() if item is not None}
    return [_without_borrowed_nulls(item) for item in value] if isinstance(value, list) else value
