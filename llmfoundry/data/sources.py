"""Where rows come from: files, or whatever `datasets` can load."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import fsspec

from llmfoundry.config.data import SourceConfig
from llmfoundry.data import mltable
from llmfoundry.data.readers import files
from llmfoundry.data.readers.parquet import without_borrowed_nulls
from llmfoundry.data.readers.rows import ReadOptions, SourceRows, format_suffix
from llmfoundry.utils.exceptions import ConfigError, FinetuningFileNotFoundError, MisconfiguredHfDatasetError
from llmfoundry.utils.extras import require_for

_SPLIT_SUFFIXES = ".csv", ".json", ".jsonl", ".parquet"


class Source(Protocol):
    @property
    def files(self) -> Sequence[str]: ...

    def fingerprint(self) -> list[str]:
        """Changes whenever the rows do."""

    def rows(self) -> SourceRows:
        """(index into `files`, line from 1, row)."""


@dataclass(frozen=True)
class Files:
    files: Sequence[str]
    options: ReadOptions

    def fingerprint(self) -> list[str]:
        return [*map(files.fingerprint, self.files), str(self.options.encoding), str(self.options.sheet)]

    def rows(self) -> SourceRows:
        for index, file in enumerate(self.files):
            for number, row in files.read_rows(file, self.options):
                yield index, number, row


@dataclass(frozen=True)
class HfDataset:
    files: Sequence[str]
    dataset: Any
    local_files: Sequence[str]
    revision: str | None = None
    """The commit that was read, if it is from the hub."""

    def fingerprint(self) -> list[str]:
        return [self.dataset._fingerprint, *map(files.fingerprint, self.local_files)]

    def rows(self) -> SourceRows:
        for number, row in enumerate(self.dataset, start=1):
            yield 0, number, without_borrowed_nulls(row)


@dataclass(frozen=True)
class HubStream:
    """Read once, as it downloads."""

    name: str
    subset: str | None
    split: str

    @property
    def files(self) -> list[str]:
        return [f"{self.name}/{self.split}"]

    def fingerprint(self) -> list[str]:
        datasets = _datasets(self.name)
        with _reporting_misconfigured(self.name, self.split):
            builder = datasets.load_dataset_builder(self.name, self.subset)
        # The data files' entry has each one's revision, or for a folder its time of change.
        return [*self.files, str(self.subset), datasets.fingerprint.Hasher.hash(builder.config.data_files)]

    def rows(self) -> SourceRows:
        datasets = _datasets(self.name)
        with _reporting_misconfigured(self.name, self.split):
            dataset = datasets.load_dataset(self.name, self.subset, split=self.split, streaming=True)
            for number, row in enumerate(dataset, start=1):
                yield 0, number, without_borrowed_nulls(row)


def open_source(config: SourceConfig, example_keys: Sequence[str]) -> Source:
    """Finds the data."""
    options = ReadOptions(
        list(config.columns.values()) if config.columns else example_keys, config.encoding, config.sheet
    )
    if isinstance(config.path, str) and (Path(config.path) / mltable.FILE_NAME).is_file():
        return mltable.open_table(Path(config.path), options)
    is_folder_url = "://" in str(config.hf_name) and not str(config.hf_name).startswith("hf://")
    if is_folder_url and config.hf_kwargs:
        raise ConfigError("dataset.hf_kwargs", "a URL in hf_name is a folder of files, which takes none.")
    paths = [_split_file_at(str(config.hf_name), str(config.split))] if is_folder_url else config.paths
    source = Files(files.find_files(paths), options) if paths else _open_hf_dataset(config, options)
    suffixes = {format_suffix(file) for file in source.files} if isinstance(source, Files) else set()
    if config.sheet and not suffixes & {".xlsx", ".xlsm"}:
        raise ConfigError("dataset.sheet", f"{config.source} has no workbook.")
    if config.encoding and not suffixes - {".xlsx", ".xlsm", ".parquet"}:
        raise ConfigError("dataset.encoding", f"{config.source} has no text file.")
    return source


def _split_file_at(url: str, split: str) -> str:
    """To llm-foundry, a URL in `hf_name` is a folder with a file for each split."""
    searched = [f"{url.rstrip('/')}/{split}{suffix}" for suffix in _SPLIT_SUFFIXES]
    with files.reporting_unreadable(url):
        found = next(filter(fsspec.url_to_fs(url)[0].isfile, searched), None)
    if not found:
        raise FinetuningFileNotFoundError(searched, list(_SPLIT_SUFFIXES))
    return found


def _open_hf_dataset(config: SourceConfig, options: ReadOptions) -> Source:
    name = str(config.hf_name)
    datasets = _datasets(name)
    with _reporting_misconfigured(name, config.split):
        builder = datasets.load_dataset_builder(name, **config.hf_kwargs)
        revision = builder.hash if builder.repo_id else None
        arguments = {**config.hf_kwargs, "revision": revision} if revision else config.hf_kwargs
        by_split = {str(split): found for split, found in (builder.config.data_files or {}).items()}
        local = [file for file in by_split.get(str(config.split).partition("[")[0], ()) if Path(file).is_file()]
        is_plain = set(arguments) <= {"data_files", "data_dir"} and by_split.get(str(config.split)) == local
        if is_plain and local and name != "text" and all(format_suffix(file) in files.READERS for file in local):
            # Arrow would guess column types, and lose the line numbers.
            return Files(local, options)
        dataset = datasets.load_dataset(name, split=config.split, **arguments)
    if not isinstance(dataset, datasets.Dataset):
        raise MisconfiguredHfDatasetError(name, config.split, "This loader indexes every row, so it cannot stream.")
    is_one_whole_file = len(local) == 1 and config.split in by_split
    return HfDataset(local if is_one_whole_file else [f"{name}/{config.split}"], dataset, local, revision)


def _datasets(name: str) -> Any:
    for module in ("datasets", "pyarrow"):
        require_for(module, f"Cannot load the data set {name}")
    import datasets

    return datasets


@contextmanager
def _reporting_misconfigured(name: str, split: str | None) -> Iterator[None]:
    """`datasets` reports missing files, bad arguments and unreadable rows with many unrelated types."""
    try:
        yield
    except Exception as error:
        raise MisconfiguredHfDatasetError(name, split, str(error.__cause__ or error)) from None
