"""Writes and removes folders on a disk, so that a crash never leaves half of one under its own name.

A folder in which users may keep files of their own is never deleted whole. `discard` is told which entries are ours.
"""

import filecmp
import hashlib
import itertools
import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from llmfoundry.utils.terminal import log

OwnEntries = Callable[[Path], list[Path]]
"""Takes a folder, and returns the files in it that we wrote."""

CACHE_PARTS = {
    "tokens": "tokenized data sets",
    "features": "what vision towers have computed for images",
    "arrow-copies": "files that the datasets library has converted",
    "given-prompts": "rows that were passed to evaluate or generate",
    "digests": "hashes of models' weights",
    "rows": "training rows that were passed from Python, which their runs need",
    "downloads": "images from the web, which their runs need",
    "stores": "runs on their way to or from an object store",
}
_PRIVATE = 0o700

# The parts of a hidden entry's name that follow its target's: an optional random tag, and a staging folder's ending.
_TAG = r"(?:[0-9a-f]{8}\.)?"
_STAGED = r"partial(?:\..+\.scratch)?"


def cache_folder() -> Path:
    """Returns this user's cache, which exists unless it cannot be made. Nobody else can read its `CACHE_PARTS`."""
    named = os.environ.get("LLMFOUNDRY_CACHE")
    folder = Path(named or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llmfoundry")
    # Whoever writes in it reports the failure, with advice that fits.
    with suppress(OSError):
        if (tokens := folder / "tokens").exists() and tokens.stat().st_uid != os.getuid():
            folder /= f"user-{os.getuid()}"
        for each in (folder, *(folder / name for name in CACHE_PARTS)):
            if not each.exists():
                each.mkdir(_PRIVATE, parents=True, exist_ok=True)
            # A folder that the user has named may hold other things, so it keeps its mode.
            elif each != folder or not named:
                make_private(each)
    return folder


def make_private(path: Path) -> None:
    _keep_access(path, _PRIVATE)


def restrict_like(target: Path, sources: Iterable[str]) -> None:
    """Lets the group and others read a copy of rows only if they can read all the local files that it is from."""
    local = {Path(name).resolve() for name in sources if "://" not in name and Path(name).exists()}
    # A private folder guards a source too, unless it guards the copy as well.
    folders = {folder for file in local for folder in file.parents}.difference(target.resolve().parents)
    group, allowed = target.stat().st_gid, 0o777
    for path in local | folders:
        status, needed = path.stat(), stat.S_IXOTH if path in folders else stat.S_IROTH
        if not status.st_mode & needed:
            allowed &= 0o770 if status.st_mode & (needed << 3) and status.st_gid == group else _PRIVATE
    _keep_access(target, allowed)


def staging_path(target: Path) -> Path:
    """Returns the path at which `target` is written before `publish` moves it into place."""
    return target.with_name(f".{target.name}.partial")


def make_staging(target: Path) -> Path:
    staging = staging_path(target)
    with suppress(FileNotFoundError):
        shutil.rmtree(staging)
    staging.mkdir(parents=True)
    return staging


@contextmanager
def private_staging(target: Path, check_lock: Callable[[], None]) -> Iterator[Path]:
    """Yields a staging folder for the holder of `target`'s lock, and removes what earlier holders have left.

    An earlier holder whose lease has expired may still be writing, so each has a folder with a name of its own.
    """
    for entry in target.parent.glob(".*"):
        if re.fullmatch(rf"\.{re.escape(target.name)}\.{_TAG}{_STAGED}", entry.name):
            shutil.rmtree(entry, ignore_errors=True)
    staging = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        staging.mkdir(parents=True)
        yield staging
    except OSError:
        # If a successor has removed the folder, that is the cause to report.
        check_lock()
        raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def publish(staging: Path, target: Path, own_entries: OwnEntries = lambda folder: []) -> None:
    """Moves the staging folder into place. A folder that is there already is discarded only after that has worked."""
    replaced = _replaced_path(target)
    finish_writing(staging)
    _finish_replacing(target, own_entries)
    if os.path.lexists(target):
        target.rename(replaced)
    try:
        staging.rename(target)
    except OSError:
        _finish_replacing(target, own_entries)
        raise
    flush_to_disk(target.parent)
    with suppress(OSError):
        _finish_replacing(target, own_entries)


def finish_writing(folder: Path) -> None:
    """Flushes all that is in the folder to the disk."""
    # safetensors makes files that only their owner can read, and a server may run as someone else.
    for file in folder.rglob("*.safetensors"):
        with suppress(OSError):
            file.chmod(folder.stat().st_mode & 0o666)
    for path in (*folder.rglob("*"), folder):
        flush_to_disk(path)


def write_whole(target: Path, content: bytes, sources: Iterable[str] = ()) -> None:
    """Replaces the file atomically. If `content` has rows of the files `sources`, it is no more readable than they."""
    staging = staging_path(target)
    if sources:
        staging.touch()
        restrict_like(staging, sources)
    staging.write_bytes(content)
    flush_to_disk(staging)
    staging.replace(target)


def discard(folder: Path, own_entries: OwnEntries, heir: Path | None = None) -> None:
    """Deletes our own files in `folder`. Any others stay there, or move to the folder `heir`.

    The folder is renamed first, so that a kill cannot leave half of it under its name.
    """
    heir = heir or folder
    if folder.is_symlink():
        folder.unlink()
    elif folder.is_dir():
        doomed = folder.rename(heir.with_name(f".{heir.name}.{uuid.uuid4().hex[:8]}.removed"))
        _empty(doomed, own_entries, heir)
    elif folder != heir and folder.exists():
        _hand_over(folder, heir / heir.name)


def remove_leftovers(folder: Path, names: str, own_entries: OwnEntries) -> None:
    """Finishes what a killed process left undone, for the entries of `folder` that match the pattern `names`."""
    pattern = re.compile(rf"\.({names})\.{_TAG}({_STAGED}|replaced|removed)")
    for entry in sorted(folder.glob(".*")):
        if not (match := pattern.fullmatch(entry.name)):
            continue
        if match[2] == "replaced":
            _finish_replacing(folder / match[1], own_entries)
        elif match[2] == "removed":
            _empty(entry, own_entries, folder / match[1])
        else:
            shutil.rmtree(entry, ignore_errors=True)


def is_listed(path: Path) -> bool:
    """Whether `path` exists. NFS may answer `exists` from its cache, but asks the server when a folder is listed."""
    try:
        return path in path.parent.iterdir()
    except FileNotFoundError:
        return False


def checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_64).hexdigest()


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _keep_access(path: Path, allowed: int) -> None:
    mode = stat.S_IMODE(path.stat().st_mode)
    if surplus := mode & 0o777 & ~allowed:
        # Some file systems have no modes.
        with suppress(OSError):
            path.chmod(mode & ~surplus)


def _replaced_path(target: Path) -> Path:
    return target.with_name(f".{target.name}.replaced")


def _finish_replacing(target: Path, own_entries: OwnEntries) -> None:
    """Discards the folder that `target` has replaced, or puts it back if its successor never came."""
    replaced = _replaced_path(target)
    if os.path.lexists(target):
        discard(replaced, own_entries, heir=target)
    elif os.path.lexists(replaced):
        replaced.rename(target)


def _empty(doomed: Path, own_entries: OwnEntries, heir: Path) -> None:
    """Removes a folder that has lost its name already, so a failure costs only disk space."""
    try:
        for file in own_entries(doomed):
            file.unlink()
        _hand_over(doomed, heir)
    except OSError as error:
        log.warning(f"Cannot remove {doomed}: {error.strerror}. The next start tries again.")


def _hand_over(entry: Path, place: Path) -> None:
    """Moves a file, or all files of a folder, without replacing any."""
    if entry.is_dir() and not entry.is_symlink():
        for each in list(entry.iterdir()):
            _hand_over(each, place / each.name)
        entry.rmdir()
    elif place.is_file() and entry.is_file() and filecmp.cmp(entry, place, shallow=False):
        entry.unlink()
    else:
        place.parent.mkdir(parents=True, exist_ok=True)
        names = itertools.chain([place], (place.with_name(f"{place.name}.kept-{n}") for n in itertools.count(1)))
        entry.rename(next(name for name in names if not os.path.lexists(name)))
