"""Where rows come from: files, or whatever `datasets` can load."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, TypeVar

import fsspec
from pydantic import ValidationError

from llmfoundry.config.schema.data import FormatConfig, SourceConfig, names_in
from llmfoundry.data.readers import files, mds, mltable
from llmfoundry.data.readers.files import TRAIN, FileChoice, choose_split, split_named_in
from llmfoundry.data.readers.parquet import rows_of_dataset, without_borrowed_nulls
from llmfoundry.data.readers.reader import (
    ENCODING_KEY,
    Dropped,
    ReadOptions,
    Remark,
    SourceRows,
    format_suffix,
    in_folder,
    parsed,
    reporting_unreadable,
)
from llmfoundry.storage.folders import cache_folder
from llmfoundry.storage.location import file_system, is_url
from llmfoundry.utils.exceptions import ConfigError, FinetuningFileNotFoundError, MisconfiguredHfDatasetError, UserError
from llmfoundry.utils.key_names import user_key

T = TypeVar("T")

_SPLIT_SUFFIXES = ".csv", ".json", ".jsonl", ".parquet"
_KEY = rf"\bdataset\.({'|'.join(SourceConfig.model_fields)})\b"
_SENTENCE_BREAK = re.compile(r"(?<=\.) (?=[A-Z])")
_ADVICE = re.compile(rf"\b(set|name|list|load|see)\b.*{_KEY}", re.IGNORECASE)
_OTHER_ADVICE = re.compile(rf",? or {_ADVICE.pattern}.*")


class Source(Protocol):
    @property
    def files(self) -> Sequence[str]: ...

    def fingerprint(self) -> list[str]:
        """Returns values that change whenever the rows do."""

    def rows(self) -> SourceRows:
        """Yields each row with the index of its file in `files`, and its line, which counts from 1."""


def open_source(
    config: SourceConfig, example_keys: Sequence[str], purpose: str = TRAIN, evaluated: Collection[str] = ()
) -> Source:
    """Finds the data. Of a folder that holds several splits, it takes the one that suits the loader's `purpose`.

    A folder or a glob leaves out the files in `evaluated`.
    """
    columns = names_in(config.columns) if config.columns else example_keys
    options = ReadOptions(
        columns,
        config.encoding,
        config.sheet,
        quoting=config.quoting,
        split_on=config.split_on,
        as_shown=config.cells == "shown",
        # hf_name gives the rows that datasets gives.
        keep_totals=config.keep_totals or bool(config.hf_name),
    )
    if isinstance(config.path, str) and (Path(config.path) / mltable.FILE_NAME).is_file():
        if config.split:
            raise ConfigError("dataset.split", "an MLTable names its own files.")
        return mltable.open_table(Path(config.path), options)
    source = _open(config, options, purpose, evaluated)
    suffixes = {format_suffix(file) for file in source.files} if isinstance(source, Files) else set()
    if config.token_encoding_type and not isinstance(source, mds.MdsStream):
        raise ConfigError("dataset.token_encoding_type", f"{config.source} is no MDS stream.")
    if config.sheet and not suffixes & {".xlsx", ".xlsm"}:
        raise ConfigError("dataset.sheet", f"{config.source} has no workbook.")
    if config.encoding and not suffixes - {".xlsx", ".xlsm", ".parquet"}:
        raise ConfigError("dataset.encoding", f"{config.source} has no text file.")
    if config.quoting is False and not suffixes & {".csv", ".tsv"}:
        raise ConfigError("dataset.quoting", f"{config.source} has no .csv or .tsv file.")
    if config.split_on and not suffixes.intersection(files.TEXT_SUFFIXES):
        raise ConfigError("dataset.split_on", f"{config.source} has no .txt or .md file.")
    return source


def good_rows(
    source: Source | None, read: Callable[[Any, FormatConfig], T], config: FormatConfig, first: int | None = None
) -> Iterator[T]:
    """Yields what `read` makes of each of the `first` rows. It skips errors, which encoding the rows reports."""
    with suppress(UserError):
        rows = (row for *_, row in (source.rows() if source else ()) if not isinstance(row, Dropped))
        for row in islice(rows, first):
            with suppress(UserError):
                if isinstance(row, str | dict):
                    yield read(parsed(row), config)


def source_of_command(path: str | list[str], encoding: str | None) -> SourceConfig:
    """Returns the config of the files that a command is given, with its `--encoding`."""
    try:
        return SourceConfig(path=path, encoding=encoding)
    except ValidationError as error:
        (problem, *_) = error.errors()
        key = "--encoding" if problem["loc"] == ("encoding",) else ""
        raise ConfigError(key, f"{problem['msg'].removeprefix('Value error, ')}.") from None


def for_command(message: str, flags: Collection[str]) -> str:
    """Rewords a message for a command that has no config, and only these `flags` in place of a data set's keys."""
    message = message.replace(ENCODING_KEY, "dataset.encoding")
    for flag in flags:
        message = re.sub(rf"\bdataset\.{flag.removeprefix('--').replace('-', '_')}\b", user_key(flag), message)
    sentences = (_OTHER_ADVICE.sub(".", each) for each in _SENTENCE_BREAK.split(message))
    return " ".join(each for number, each in enumerate(sentences) if not (number and _ADVICE.search(each)))


@contextmanager
def errors_for_command(flags: Collection[str], kind: type[UserError] = UserError) -> Iterator[None]:
    """Passes this block's errors of that kind through `for_command`."""
    try:
        yield
    except UserError as error:
        for problem in (each for each in (error, *error.others) if isinstance(each, kind)):
            problem.error = for_command(problem.error, flags)
        raise


@dataclass(frozen=True)
class Files:
    files: Sequence[str]
    options: ReadOptions
    remarks: Sequence[str] = ()
    """What the user should know about how the files were chosen."""

    def fingerprint(self) -> list[str]:
        return [*map(files.fingerprint, self.files), repr(self.options), *self.remarks]

    def rows(self) -> SourceRows:
        yield from ((0, 1, Remark(text)) for text in self.remarks)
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

    remarks: Sequence[str] = ()
    folder: str | None = None
    """Where the paths of its images start, unless that is the working directory."""

    def fingerprint(self) -> list[str]:
        return [self.dataset._fingerprint, *map(files.fingerprint, self.local_files), *self.remarks]

    def rows(self) -> SourceRows:
        yield from ((0, 1, Remark(text)) for text in self.remarks)
        for number, row in enumerate(rows_of_dataset(self.dataset), start=1):
            yield 0, number, in_folder(row, self.folder)


@dataclass(frozen=True)
class HubStream:
    """A data set of the hub that is read once, as it downloads."""

    name: str
    subset: str | None
    split: str

    @property
    def files(self) -> list[str]:
        return [f"{self.name}/{self.split}"]

    def fingerprint(self) -> list[str]:
        import datasets

        with _reporting_misconfigured(self.name, self.split):
            builder = datasets.load_dataset_builder(self.name, self.subset)
        # The data files' entry has each one's revision, but for a local file only its time of change.
        data_files = builder.config.data_files or {}
        local = _local(data_files.get(self.split, ()))
        return [
            *self.files,
            str(self.subset),
            datasets.fingerprint.Hasher.hash(data_files),
            *map(files.fingerprint, local),
        ]

    def rows(self) -> SourceRows:
        import datasets

        with _reporting_misconfigured(self.name, self.split):
            dataset = datasets.load_dataset(self.name, self.subset, split=self.split, streaming=True)
            for number, row in enumerate(dataset, start=1):
                yield 0, number, without_borrowed_nulls(row)


@dataclass(frozen=True)
class FirstRows:
    source: Source
    count: int

    @property
    def files(self) -> Sequence[str]:
        return self.source.files

    def fingerprint(self) -> list[str]:
        return [*self.source.fingerprint(), f"first {self.count}"]

    def rows(self) -> SourceRows:
        return islice(self.source.rows(), self.count)


def _open(config: SourceConfig, options: ReadOptions, purpose: str, evaluated: Collection[str]) -> Source:
    if config.stream:
        return mds.open_stream("/".join(filter(None, [config.stream.rstrip("/"), config.split])), config)
    name = str(config.hf_name)
    if saved := [folder for folder in config.paths or [name] if _is_saved_dataset(folder, bool(config.paths))]:
        if len(config.paths) > 1 or config.hf_kwargs:
            reason = f"{saved[0]} was written by save_to_disk, and is read alone. List several under dataset.parts."
            raise ConfigError("dataset.hf_kwargs" if config.hf_kwargs else "dataset.path", reason)
        return _open_saved_dataset(saved[0], config.split, purpose)
    if config.paths:
        choice = FileChoice(config, purpose, evaluated)
        return Files(choice.files, options, choice.remarks)
    if "://" not in name or name.startswith("hf://"):
        return _open_hf_dataset(config, options)
    if config.hf_kwargs:
        raise ConfigError("dataset.hf_kwargs", "a URL in hf_name is a folder of files, which takes none.")
    return Files(files.find_files([_split_file_at(name, str(config.split))]), options)


def _is_saved_dataset(folder: str, may_be_remote: bool) -> bool:
    """Whether `datasets` wrote this folder with `save_to_disk`."""
    if ("://" in folder and not may_be_remote) or not files.is_folder(folder):
        return False
    names = files.list_folder(folder).keys()
    return "dataset_dict.json" in names or names >= {"state.json", "dataset_info.json"}


def _open_saved_dataset(folder: str, split: str | None, purpose: str) -> HfDataset:
    import datasets

    name, remarks = folder, []
    with _reporting_misconfigured(folder, split):
        dataset = datasets.load_from_disk(folder, storage_options={"use_listings_cache": False})
    if isinstance(dataset, datasets.DatasetDict):
        names = {name: split_named_in(name) for name in map(str, dataset)}
        chosen = [split or purpose] if (split or purpose) in names else choose_split(names, split, purpose)
        if len(chosen) != 1:
            raise ConfigError("dataset.split", f"set it to one of the splits of {folder}: {', '.join(names)}.")
        if not split and (others := [each for each in names if each not in chosen]):
            remarks.append(f"Its split {chosen[0]} is read, which leaves out {', '.join(others)}. See dataset.split.")
        elif not split and purpose == TRAIN and split_named_in(chosen[0]) not in (TRAIN, None):
            remarks.append(f"Its only split, {chosen[0]}, is by its name for evaluation, and is trained.")
        dataset, name = dataset[chosen[0]], f"{folder.rstrip('/')}/{chosen[0]}"
    elif split not in (None, TRAIN):
        raise ConfigError("dataset.split", f"{folder} holds one data set, without splits.")
    stored = [each["filename"] for each in dataset.cache_files]
    around = files.folder_around(f"{folder.rstrip('/')}/state.json")
    return HfDataset([name], dataset.with_format(None), stored, remarks=remarks, folder=around)


def _split_file_at(url: str, split: str) -> str:
    """Returns the file of a split. As in llm-foundry, a URL in `hf_name` is a folder with a file for each split."""
    searched = [f"{url.rstrip('/')}/{split}{suffix}" for suffix in _SPLIT_SUFFIXES]
    with reporting_unreadable(url):
        found = next(filter(file_system(url)[0].isfile, searched), None)
    if not found:
        raise FinetuningFileNotFoundError(searched, list(_SPLIT_SUFFIXES))
    return found


def _open_hf_dataset(config: SourceConfig, options: ReadOptions) -> Source:
    import datasets

    name = str(config.hf_name)
    with _reporting_misconfigured(name, config.split):
        _forget_listings(config.hf_kwargs.get("data_files"))
        builder = datasets.load_dataset_builder(name, **config.hf_kwargs)
        revision = builder.hash if builder.repo_id else None
        arguments = {**config.hf_kwargs, "revision": revision} if revision else config.hf_kwargs
        by_split = {str(split): found for split, found in (builder.config.data_files or {}).items()}
        local = _local(by_split.get(str(config.split).partition("[")[0], ()))
        is_plain = set(arguments) <= {"data_files", "data_dir"} and by_split.get(str(config.split)) == local
        if is_plain and local and name != "text" and all(format_suffix(file) in files.ROW_SUFFIXES for file in local):
            # Arrow would guess column types, and lose the line numbers.
            return Files(local, options)
        if not revision:
            arguments = {**_against_stale_copies(by_split, arguments), **arguments}
        dataset = datasets.load_dataset(name, split=config.split, **arguments)
    if not isinstance(dataset, datasets.Dataset):
        raise MisconfiguredHfDatasetError(name, config.split, "This loader indexes every row, so it cannot stream.")
    is_one_whole_file = len(local) == 1 and config.split in by_split
    names = local if is_one_whole_file else [f"{name}/{config.split}"]
    return HfDataset(names, dataset, local, revision, folder=files.folder_around(local[0]) if local else None)


def _local(names: Iterable[str]) -> list[str]:
    return [name for name in names if Path(name).is_file()]


def _against_stale_copies(by_split: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns arguments with which `datasets` reads files as they are now, into our own cache.

    It knows its Arrow copy by the settings and each file's ETag or time of change, and a download by its URL alone.
    """
    from datasets import DownloadConfig

    access = {key: arguments[key] for key in ("token", "storage_options") if key in arguments}
    local = _local(file for found in by_split.values() for file in found)
    return {
        "description": " ".join(map(files.fingerprint, local)),
        # Other users may be able to read the library's own cache.
        "cache_dir": str(cache_folder() / "arrow-copies"),
        "download_config": DownloadConfig(
            cache_folder() / "arrow-copies/downloads", force_download=True, force_extract=True, **access
        ),
    }


def _forget_listings(data_files: Any) -> None:
    """`datasets` opens URLs with fsspec's shared file systems, which remember what a folder held."""
    if isinstance(data_files, dict | list):
        for each in data_files.values() if isinstance(data_files, dict) else data_files:
            _forget_listings(each)
    elif is_url(data_files):
        fsspec.get_filesystem_class(data_files.partition("://")[0]).clear_instance_cache()


@contextmanager
def _reporting_misconfigured(name: str, split: str | None) -> Iterator[None]:
    """Turns any error of `datasets` into one of ours, since it raises many unrelated types for the user's mistakes."""
    try:
        yield
    except Exception as error:
        raise MisconfiguredHfDatasetError(name, split, str(error.__cause__ or error)) from None
