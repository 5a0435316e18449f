"""The token cache: folders that are built once, and named by a hash of everything that decides their content.

An entry holds arrays and a summary. It has a checksum, and is built again if it does not match.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from llmfoundry.data.census import Census
from llmfoundry.data.digests import StreamDigest
from llmfoundry.data.readers.files import version_tag
from llmfoundry.data.readers.reader import RawRow
from llmfoundry.data.readers.sources import Source
from llmfoundry.data.workers import batched, map_in_workers
from llmfoundry.storage import folders
from llmfoundry.storage.location import is_url
from llmfoundry.storage.locks import LockedError, locked
from llmfoundry.utils.exceptions import InputFileError
from llmfoundry.utils.terminal import counting, log
from llmfoundry.utils.version import __version__

RowBatch = list[tuple[int, int, RawRow]]

_CHECKSUM, _SUMMARY = "checksum", "summary.json"
_CHARACTERS_PER_BATCH = 2**21


class EncodedBatch(NamedTuple):
    """What some rows add to an entry's arrays, to the streams of its digest, and to its census."""

    arrays: dict[str, NDArray[Any]]
    streams: dict[str, bytes]
    census: Census


class FileStamps:
    """The sizes and times of files, or their tags in a store, which tell whether two reads saw the same content."""

    def __init__(self, names: Sequence[str]) -> None:
        self._stamps = {name: _stamp(name) for name in names}

    def check_unchanged(self) -> None:
        for name, stamp in self._stamps.items():
            if _stamp(name) != stamp:
                raise InputFileError("The file changed while it was being read. Start again.").at(name)


def built_once(
    identity: list[Any],
    build: Callable[[Path], None],
    stamps: FileStamps,
    is_current: Callable[[Path], bool] = lambda entry: True,
) -> Path:
    """Returns the cache entry for `identity`. Unless it is intact, one process builds it while the others wait.

    `stamps` were taken before the identity, so that tokens are never stored under the identity of other content.
    `is_current` checks an entry against what only its rows can name, such as the files of their images.
    """
    key = json.dumps([__version__, *identity], sort_keys=True, default=str)
    folder = cache_root() / hashlib.sha256(key.encode()).hexdigest()[:32]
    try:
        is_ready = _is_intact(folder) and is_current(folder)
        # A process that loses its lease waits for the one that took it, and then finds the entry.
        while not is_ready:
            with suppress(LockedError):
                _build_under_lock(folder, build, stamps, is_current)
                is_ready = True
    except OSError as error:
        message = f"Cannot write the token cache: {error.strerror}. Set LLMFOUNDRY_CACHE to another folder."
        raise InputFileError(message).at(str(folder.parent)) from None
    return folder


def cache_root() -> Path:
    return folders.cache_folder() / "tokens"


def read_summary(folder: Path) -> dict[str, Any]:
    return json.loads((folder / _SUMMARY).read_text())


def encoded_batches(
    source: Source, encode: Callable[[RowBatch], EncodedBatch], rows_per_batch: int
) -> Iterator[EncodedBatch]:
    """Encodes the rows of a source on all cores, and yields them in their order."""
    batches = batched(source.rows(), rows_per_batch, _CHARACTERS_PER_BATCH, lambda row: len(str(row[2])))
    return map_in_workers(encode, batches)


class EntryWriter(ExitStack):
    """Appends batches to a file for each array, and keeps their digest and their census for the entry's summary."""

    def __init__(self, folder: Path, arrays: Sequence[str], streams: Sequence[str]) -> None:
        """The first of `arrays` has an item for each row, and the progress is shown under its name."""
        super().__init__()
        self._folder, self._unit = folder, arrays[0]
        self._digest, self._census = StreamDigest(streams), Census()
        self._files = {name: self.enter_context((folder / name).open("wb")) for name in arrays}
        self._advance = self.enter_context(counting("Tokenizing", self._unit))

    def write(self, batch: EncodedBatch) -> None:
        for name, file in self._files.items():
            file.write(batch.arrays[name].tobytes())
        self._digest.update(batch.streams)
        self._census.add(batch.census)
        self._advance(len(batch.arrays[self._unit]))

    def write_summary(self, **figures: Any) -> None:
        summary = {**figures, "digest": self._digest.hexdigest(), "census": asdict(self._census)}
        as_json = json.dumps(summary, default=lambda value: sorted(value) if isinstance(value, set) else str(value))
        (self._folder / _SUMMARY).write_text(as_json)


def _stamp(name: str) -> object:
    """Returns None for a name that is no file, such as that of a data set on the hub."""
    with suppress(OSError, InputFileError):
        if is_url(name):
            return version_tag(name)
        status = Path(name).stat()
        return status.st_size, status.st_mtime_ns
    return None


def _build_under_lock(
    folder: Path, build: Callable[[Path], None], stamps: FileStamps, is_current: Callable[[Path], bool]
) -> None:
    with locked(folder.with_suffix(".lock"), waits=True) as check_lock:
        if folders.is_listed(folder):
            if not _is_intact(folder):
                log.warning(f"The cached tokens in {folder} are damaged, so the rows are tokenized again.")
            elif is_current(folder):
                return
        with folders.private_staging(folder, check_lock) as staging:
            build(staging)
            stamps.check_unchanged()
            (staging / _CHECKSUM).write_bytes(_checksum(staging, folder.name))
            for path in (staging, *staging.iterdir()):
                folders.make_private(path)
            check_lock()
            folders.publish(staging, folder, lambda replaced: list(replaced.iterdir()))


def _is_intact(folder: Path) -> bool:
    try:
        return (folder / _CHECKSUM).read_bytes() == _checksum(folder, folder.name)
    except OSError:
        return False


def _checksum(folder: Path, entry: str) -> bytes:
    """Covers the entry's name too, so that the files of another entry do not pass for its own."""
    checksums = {file.name: folders.checksum(file) for file in folder.glob("[!.]*") if file.name != _CHECKSUM}
    return json.dumps([entry, checksums], sort_keys=True).encode()
