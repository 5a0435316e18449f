"""Chooses the files of a data set, so that a folder's validation and test files are not trained."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from llmfoundry.data.readers import files
from llmfoundry.data.readers.rows import format_suffix
from llmfoundry.data.readers.splits import TEST, TRAIN, VALIDATION, choose_split, split_named_in
from llmfoundry.utils.exceptions import ConfigError, InputFileError

# These describe a data set, and are no part of it.
_DESCRIPTIONS = "readme", "license", "licence", "notice", "changelog", "dataset_info", "dataset_infos", "dataset_dict"
_NAMES_SHOWN = 5


def choose_files(patterns: Sequence[str], split: str | None, purpose: str) -> tuple[list[str], list[str]]:
    """Returns the files that a loader reads, and what the user should know about that choice.

    Each pattern is a file, a folder or a glob. Only in a folder are files left out.
    """
    chosen: list[str] = []
    remarks: list[str] = []
    for pattern in patterns:
        entries = _data_files_in(pattern) if files.is_folder(pattern) else None
        if entries is None and split:
            raise ConfigError("dataset.split", f"it chooses among the files of a folder, and {pattern} is no folder.")
        own = _choose_in_folder(pattern, entries, split, purpose, remarks) if entries else files.find_files([pattern])
        is_named_by_the_user = split or own == [pattern]
        held_out = [name for file in own if split_named_in(name := PurePosixPath(file).name) in (VALIDATION, TEST)]
        if purpose == TRAIN and held_out and not is_named_by_the_user:
            remarks.append(
                f"{pattern} includes {_some(held_out)}, which is trained although it is named for evaluation."
            )
        chosen += own
    return list(dict.fromkeys(chosen)), remarks


def _data_files_in(folder: str) -> dict[str, str]:
    """Maps each file's name within the folder to its path. A hub repository keeps its splits one level further down."""

    def at_depth(depth: int) -> dict[str, str]:
        paths = {file: PurePosixPath(file) for file in files.list_folder(folder, depth)}
        return {
            "/".join(path.parts[-depth:]): file
            for file, path in paths.items()
            if format_suffix(file) in files.READERS and path.stem.lower() not in _DESCRIPTIONS
        }

    return at_depth(1) or {name: file for name, file in at_depth(2).items() if split_named_in(name)}


def _choose_in_folder(
    folder: str, entries: dict[str, str], split: str | None, purpose: str, remarks: list[str]
) -> list[str]:
    # Beside files of rows, a text file is likely to be a note about them.
    of_rows = [name for name in entries if format_suffix(name) not in files.TEXT_SUFFIXES]
    chosen = choose_split(of_rows or list(entries), split, purpose)
    if not chosen:
        reason = f"The folder has {_some(list(entries))}, and no file of the split {split or purpose!r}."
        raise InputFileError(f"{reason} Name the files in dataset.path.").at(folder)
    if left_out := [name for name in entries if name not in chosen]:
        remarks.append(
            f"{folder} is read for its {split or purpose} data, which leaves out {_some(left_out)}. To read other "
            "files, list them in dataset.path."
        )
    return [entries[name] for name in chosen]


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
