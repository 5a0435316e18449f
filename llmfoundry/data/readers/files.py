"""Finds the files of a data set, local or at a URL, and hands each to the reader of its format.

Of a folder, the files that are named as validation or test data are not trained, and none is left out unnamed. The
keywords in those names are the ones that `datasets` goes by.
"""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash

from llmfoundry.config.schema.data import SourceConfig
from llmfoundry.data.images.pixels import SUFFIXES as IMAGE_SUFFIXES
from llmfoundry.data.readers.excel import read_workbook
from llmfoundry.data.readers.json_files import read_json
from llmfoundry.data.readers.parquet import read_parquet
from llmfoundry.data.readers.reader import (
    ReadOptions,
    Rows,
    format_suffix,
    in_folder,
    like,
    open_bytes,
    parsed,
    reporting_unreadable,
)
from llmfoundry.data.readers.tables import read_delimited
from llmfoundry.data.readers.text import read_text
from llmfoundry.storage.folders import cache_folder
from llmfoundry.storage.location import file_system, is_url
from llmfoundry.utils.exceptions import ConfigError, InputFileError, UserError

TEXT_SUFFIXES = ".txt", ".text", ".md", ".markdown"
READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), read_json),
    **dict.fromkeys((".csv", ".tsv"), read_delimited),
    **dict.fromkeys((".xlsx", ".xlsm"), read_workbook),
    ".parquet": read_parquet,
    **dict.fromkeys(TEXT_SUFFIXES, read_text),
}
ROW_SUFFIXES = READERS.keys() - TEXT_SUFFIXES
_OTHER_FORMATS = {
    **dict.fromkeys((".xls", ".ods", ".numbers"), "Save it as .xlsx or .csv."),
    **dict.fromkeys((".zip", ".tar", ".tgz"), "Unpack it first."),
    **dict.fromkeys((".pkl", ".pickle", ".pt"), "A pickle can run code. Save the rows as .jsonl."),
    **dict.fromkeys((".pdf", ".doc", ".docx"), "Save its text as .txt."),
    ".arrow": "Name the folder that save_to_disk wrote, or load it with dataset.hf_name: arrow.",
}
_OF_AN_IMAGE_FOLDER = re.compile(r"(^|/)metadata\.(jsonl|csv|parquet)$")
_IMAGE_COLUMNS = {"file_name": "image", "file_names": "images"}
_IMAGE_NAME = re.compile(rf"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b", re.IGNORECASE)
_HIDDEN = re.compile(r"(^|/)([.~]|__MACOSX/)")


TRAIN, VALIDATION, TEST = "train", "validation", "test"
# The parts of the cache that hold rows from Python.
TRAINED_ROWS, ASKED_ROWS = "rows", "given-prompts"

_KEYWORDS = {
    TRAIN: ("train", "training"),
    VALIDATION: ("validation", "valid", "dev", "val"),
    TEST: ("test", "testing", "eval", "evaluation"),
}
# Other scripts need no space before a keyword, so a run of their letters is a word of its own.
_WORD = re.compile(r"[a-zß-ɏ]+|[^\W\d_a-zß-ɏ]+")
_FILLERS = "of", "v", "set", "split", "data", "dataset", "part", "shard"


# These describe a data set, and are no part of it.
_METADATA = "dataset_info", "dataset_infos", "dataset_dict"
_DESCRIPTIONS = "readme", "license", "licence", "notice", "changelog", *_METADATA
_CODE_SUFFIXES = ".yaml", ".yml", ".toml", ".py", ".pyc", ".ipynb", ".sh", ".log"
_IN_OUTPUT = re.compile(r"(.+/)(run-info/|[^/]+\.safetensors$)")
_NAMES_SHOWN = 5


class FileChoice:
    """The files that a loader reads, and what the user should know about that choice.

    Each of the config's paths is a file, a folder or a glob. A folder or a glob leaves out the files in `evaluated`.
    """

    def __init__(self, config: SourceConfig, purpose: str, evaluated: Collection[str] = ()) -> None:
        self._config, self._purpose = config, purpose
        self._evaluated = set(map(_real_name, evaluated))
        self.remarks: list[str] = []
        self.files = list(dict.fromkeys(file for pattern in config.paths for file in self._files_of(pattern)))

    def _files_of(self, pattern: str) -> list[str]:
        if is_folder(pattern):
            found = self._in_folder(pattern)
        elif self._config.split:
            raise ConfigError("dataset.split", f"it chooses among the files of a folder, and {pattern} is no folder.")
        else:
            found = find_files([pattern])
        # If they are all evaluated, the check of the rows says so.
        own = [file for file in found if not self._is_evaluated(file)] or found
        if left_out := sorted({*found} - {*own}):
            self.remarks.append(f"{pattern} includes {_some(left_out)}, which is evaluated, and so is not trained.")
        is_asked_for = self._config.split or self._config.split_by_name is False or own == [pattern]
        names = (PurePosixPath(file).name for file in own)
        held_out = [name for name in names if split_named_in(name) in (VALIDATION, TEST)]
        if self._purpose == TRAIN and held_out and not is_asked_for:
            self.remarks.append(
                f"{pattern} includes {_some(held_out)}, which is trained although its name suggests evaluation."
            )
        return own

    def _is_evaluated(self, file: str) -> bool:
        return bool(self._evaluated) and _real_name(file) in self._evaluated

    def _in_folder(self, folder: str) -> list[str]:
        entries = _with_subfolders(folder) if self._config.subfolders else _without_subfolders(folder)
        readable = [*filter(_is_data, entries)]
        if not readable:
            return find_files([folder])
        # Beside files of rows, a text file is likely to be a note about them.
        names = [name for name in readable if format_suffix(name) in ROW_SUFFIXES] or readable
        split = self._config.split
        chosen = choose_split(self._splits_of({name: entries[name] for name in names}, folder), split, self._purpose)
        if not chosen:
            reason = f"The folder has {_some(readable)}, and no file of the split {split or self._purpose!r}."
            raise InputFileError(f"{reason} Name the files in dataset.path.").at(folder)
        self.remarks += self._about(folder, list(entries), chosen)
        return [entries[name] for name in chosen]

    def _splits_of(self, entries: dict[str, str], folder: str) -> dict[str, str | None]:
        by_name = self._config.split_by_name
        if by_name is not None:
            return {name: split_named_in(name) if by_name else None for name in entries}
        named, doubtful = _splits_of_files(list(entries))
        doubtful = [name for name in doubtful if not self._is_evaluated(entries[name])]
        if doubtful and self._purpose == TRAIN and not self._config.split and None in named.values():
            raise InputFileError(
                f"By its name, {_some(doubtful)} may be data for evaluation. Name the files in place of the folder, or "
                "set dataset.split_by_name: true to leave it out of training, or false to train on all of them."
            ).at(folder)
        return named

    def _about(self, folder: str, names: list[str], chosen: list[str]) -> Iterator[str]:
        left_out = [name for name in sorted({*names} - {*chosen}) if not _is_surely_a_description(name)]
        if others := [name for name in left_out if format_suffix(name) in READERS]:
            yield (
                f"{folder} is read for its {self._config.split or self._purpose} data, which leaves out "
                f"{_some(others)}. To read other files, list them in dataset.path."
            )
        if unread := [
            name for name in left_out if format_suffix(name) not in (*READERS, *_CODE_SUFFIXES, *IMAGE_SUFFIXES)
        ]:
            yield f"{folder} also holds {_some(unread)}, in a format that is not read. {_advice_for(unread[0])}"
        if (below := [name for name in chosen if "/" in name]) and below != chosen:
            advice = "To leave them out, set dataset.subfolders: false."
            yield f"{folder} is read with the files of its subfolders: {_some(below)}. {advice}"


def find_files(patterns: Sequence[str]) -> list[str]:
    """Returns the files that match the patterns, each once. A pattern is a file, a folder or a glob."""
    return list(dict.fromkeys(file for pattern in patterns for file in _matching(pattern)))


def read_rows(file: str, options: ReadOptions) -> Rows:
    folder = folder_around(file)
    # A config that picks `file_name`, and a function, which gets no names, see the column as it is.
    describes_images = _OF_AN_IMAGE_FOLDER.search(file) and options.column_names
    with reporting_unreadable(file):
        for line, row in READERS.get(options.suffix or format_suffix(file), read_json)(file, options):
            placed = in_folder(row, folder)
            yield line, _with_image_column(placed, options.column_names) if describes_images else placed


def _with_image_column(row: Any, picked: Collection[str]) -> Any:
    """Reads a row of an image folder as `datasets` does, where `file_name` is the path of the row's image."""
    with suppress(UserError):
        if isinstance(cells := parsed(row), dict) and cells.keys().isdisjoint(_IMAGE_COLUMNS.values()):
            named = [key for key in _IMAGE_COLUMNS if _IMAGE_NAME.search(str(cells.get(key))) and key not in picked]
            return like(row, {_IMAGE_COLUMNS[key] if key in named else key: cell for key, cell in cells.items()})
    return row


def folder_around(file: str) -> str | None:
    """Returns the folder of a data file, or None for rows from Python, which were only stored in the cache."""
    if is_url(file):
        return file.partition("?")[0].rpartition("/")[0]
    folder = Path(file.removeprefix("file://")).absolute().parent
    return None if folder in (stored_rows_folder(TRAINED_ROWS), stored_rows_folder(ASKED_ROWS)) else str(folder)


def stored_rows_folder(part: str) -> Path:
    return (cache_folder() / part).absolute()


def fingerprint(file: str) -> str:
    """Returns a digest that changes whenever the file does. An object store's ETag is used, to save a download."""
    if tag := version_tag(file):
        return f"{file} {tag}"
    with reporting_unreadable(file):
        digest = xxhash.xxh3_128()
        with open_bytes(file, decompress=False) as stream:
            while block := stream.read(2**20):
                digest.update(block)
        return f"{format_suffix(file)} {digest.hexdigest()}"


def version_tag(file: str) -> str | None:
    """Returns the ETag of a file in an object store. A web server's is often only a size and a time, and is no use."""
    if not is_url(file) or file.startswith("http"):
        return None
    with reporting_unreadable(file):
        system, path = file_system(file)
        return {key.lower(): value for key, value in system.info(path).items()}.get("etag")


def is_folder(path: str) -> bool:
    with reporting_unreadable(path):
        if "://" not in path:
            return Path(path).is_dir()
        system, within = file_system(path)
        return not (format_suffix(path) in READERS and system.isfile(within)) and system.isdir(within)


def list_folder(folder: str, pattern: str = "*") -> dict[str, str]:
    """Returns the files of a folder that match a glob, by their names within it and in that order."""
    with reporting_unreadable(folder):
        if "://" in folder:
            depth = len(PurePosixPath(file_system(folder)[1]).parts)
            found = _glob_remote(f"{folder.rstrip('/')}/{pattern}")
            paths = {"/".join(PurePosixPath(file_system(file)[1]).parts[depth:]): file for file in found}
        else:
            names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207 - does not enter hidden folders
            paths = {name: str(file) for name in names if (file := Path(folder, name)).is_file()}
    # Editors leave hidden copies, Excel a lock file that starts with ~$, and macOS a folder in each archive.
    return {name: paths[name] for name in sorted(paths) if not _HIDDEN.search(name)}


def split_named_in(name: str) -> str | None:
    """Returns the split whose keyword is a word of `name`, as `test` is of `chats_test-01.jsonl`."""
    words = _WORD.findall(name.lower())
    return next((split for split, keywords in _KEYWORDS.items() if any(word in keywords for word in words)), None)


def choose_split(named: Mapping[str, str | None], split: str | None, purpose: str) -> list[str]:
    """Returns those of a folder's entries that a loader is to read, given the split that each is named for.

    `split` is the user's choice, and without one the loader's `purpose` decides. Training then takes all that is not
    named as validation or test data. Evaluation takes its own split, or else the other one, or else everything.
    """
    names = list(named)
    if split:
        chosen = [
            name for name in names if name == split or re.search(rf"(?<![^\W_]){re.escape(split)}(?![a-z])", name)
        ]
        return chosen or [name for name in names if named[name] == split]
    if len(set(named.values())) == 1:
        return names
    if purpose == TRAIN:
        return [name for name in names if named[name] in (TRAIN, None)]
    wanted = next((each for each in (purpose, VALIDATION, TEST) if each in named.values()), None)
    return [name for name in names if not wanted or named[name] == wanted]


def _splits_of_files(names: Sequence[str]) -> tuple[dict[str, str | None], list[str]]:
    """Returns the split that each file of a folder is named for, and the names that leave that in doubt.

    A keyword may also be a topic, as in `web-dev-faq.jsonl`. It surely means a split if it is the whole name, if
    another file has the same name but for it, or if a file is named for training. Otherwise it is taken for a topic in
    the middle of a name, and is in doubt at either end.
    """
    parts = {name: _words_of_parts(name) for name in names}
    named = {name: split_named_in(" ".join(chain(*parts[name]))) for name in names}
    rests = {name: tuple(word for word in chain(*parts[name]) if not split_named_in(word)) for name in names}
    splits_by_rest = defaultdict(set)
    for name in names:
        splits_by_rest[rests[name]].add(named[name])
    at_an_end = {name for name in names if any(split_named_in(f"{each[0]} {each[-1]}") for each in parts[name])}
    if any(named[name] == TRAIN for name in at_an_end):
        return named, []
    unsure = [
        name
        for name in names
        if named[name] in (VALIDATION, TEST)
        and len(splits_by_rest[rests[name]]) == 1
        and not any(all(map(split_named_in, words)) for words in parts[name])
    ]
    topics = dict.fromkeys(name for name in unsure if name not in at_an_end)
    return named | topics, [name for name in unsure if name not in topics]


def _words_of_parts(name: str) -> list[list[str]]:
    """Returns the words of each folder in a path, and of its file without the suffixes."""
    *folders, file = name.lower().split("/")
    stem = file.rpartition(format_suffix(file))[0]
    parts = ([word for word in _WORD.findall(part) if word not in _FILLERS] for part in (*folders, stem))
    return [words for words in parts if words]


def _with_subfolders(folder: str) -> dict[str, str]:
    """Maps each file's name within the folder to its path. Runs and models that are kept there are passed over."""
    entries = list_folder(folder, "**")
    outputs = tuple({found[1] for name in entries if (found := _IN_OUTPUT.match(name))})
    # A link such as `latest` leads to files that are read already.
    first = {_real_name(entries[name]): name for name in reversed(entries)}
    once = set(first.values())
    return {name: file for name, file in entries.items() if name in once and not name.startswith(outputs)}


def _without_subfolders(folder: str) -> dict[str, str]:
    """A hub repository keeps its splits one level down, and has no data of its own."""
    own = list_folder(folder)
    if any(map(_is_data, own)):
        return own
    return {name: file for name, file in list_folder(folder, "*/*").items() if split_named_in(name)}


def _is_data(name: str) -> bool:
    return format_suffix(name) in READERS and PurePosixPath(name).stem.lower() not in _DESCRIPTIONS


def _is_surely_a_description(name: str) -> bool:
    """A file of rows such as `license.csv` may hold examples on that topic, so it is not left out unnamed."""
    has_rows = format_suffix(name) in ROW_SUFFIXES
    return PurePosixPath(name).stem.lower() in (_METADATA if has_rows else _DESCRIPTIONS)


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def _advice_for(file: str) -> str:
    """Says how to get at the rows of a file whose format is not read."""
    return _OTHER_FORMATS.get(format_suffix(file), "If it holds examples, save them as .jsonl or .csv.")


def _real_name(file: str) -> str:
    """Returns one name for all the paths or URLs that lead to a file."""
    if not is_url(file):
        return os.path.realpath(file.removeprefix("file://"))
    system, path = file_system(file)
    return system.unstrip_protocol(path)


def _matching(pattern: str) -> list[str]:
    if is_folder(pattern):
        files = [file for file in list_folder(pattern).values() if format_suffix(file) in ROW_SUFFIXES]
        reason = f"The folder holds no data file that ends in {', '.join(READERS)}"
    else:
        with reporting_unreadable(pattern):
            files = _glob_remote(pattern) if "://" in pattern else _glob_local(pattern)
        reason = "No such file"
    if not files:
        start = f" A relative path starts at the working directory ({Path.cwd()}), or else beside the config."
        raise InputFileError(f"{reason}.{'' if '://' in pattern else start}").at(pattern)
    for file in files:
        if format_suffix(file) in _OTHER_FORMATS:
            raise InputFileError(f"This format is not read. {_advice_for(file)}").at(file)
    return sorted(files)


def _glob_local(pattern: str) -> list[str]:
    matches = [pattern] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207 - may be absolute
    return [file for file in matches if Path(file).is_file()]


def _glob_remote(url: str) -> list[str]:
    system, path = file_system(url)
    if format_suffix(url) in READERS and system.isfile(path):
        return [url]
    found = system.glob(path, detail=True).items()
    return [system.unstrip_protocol(name) for name, entry in found if entry["type"] == "file" or system.isfile(name)]
