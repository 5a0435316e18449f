"""Fills a new or empty folder with the output of a command, such as `chunk` or `export`."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llmfoundry.utils import files
from llmfoundry.utils.exceptions import InputFileError, OutputFolderNotEmptyError
from llmfoundry.utils.leases import LockedError
from llmfoundry.utils.locks import locked

# Whatever we keep in the folder while we fill it has a name that starts like this.
_OWN_PREFIX = ".llmfoundry"
_UNFINISHED = f"{_OWN_PREFIX}.unfinished"


@contextmanager
def filled_folder(target: Path) -> Iterator[Path]:
    """Yields a staging folder, whose contents become those of `target` unless the block raises.

    One process at a time can fill a folder, and it takes over from one that was killed. An existing folder is filled in
    place, since it may be a mount point or a working directory.
    """
    _check_empty(target)
    is_in_place = target.is_dir()
    published = target / _OWN_PREFIX.lstrip(".") if is_in_place else target
    try:
        with locked(published.with_name(f".{published.name}.lock")):
            _check_empty(target)
            try:
                yield files.make_staging(published)
                if is_in_place:
                    _move_entries(files.staging_path(published), target)
                else:
                    files.publish(target)
            finally:
                shutil.rmtree(files.staging_path(published), ignore_errors=True)
    except LockedError:
        raise InputFileError("Another command is writing it. Wait for that one.").at(str(target)) from None


def _check_empty(target: Path) -> None:
    if target.is_file() or (target.is_dir() and _names_in(target) - _unfinished_names(target)):
        raise OutputFolderNotEmptyError(str(target))


def _names_in(folder: Path) -> set[str]:
    return {entry.name for entry in folder.iterdir() if not entry.name.startswith(_OWN_PREFIX)}


def _unfinished_names(target: Path) -> set[str]:
    """Returns the entries that a killed command may have put in the folder."""
    with suppress(FileNotFoundError):
        return set(json.loads((target / _UNFINISHED).read_bytes()))
    return set()


def _move_entries(staging: Path, target: Path) -> None:
    files.finish_writing(staging)
    for name in _names_in(target) & _unfinished_names(target):
        _delete(target / name)
    names = sorted(_names_in(staging))
    (listing := staging / _UNFINISHED).write_text(json.dumps(names))
    for name in (listing.name, *names):
        (staging / name).replace(target / name)
    (target / _UNFINISHED).unlink()
    files.flush_to_disk(target)


def _delete(entry: Path) -> None:
    if entry.is_dir():
        shutil.rmtree(entry)
    else:
        entry.unlink()
