"""Folders that appear, and disappear, whole."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_FILLING = "llmfoundry"


def staging_path(target: Path) -> Path:
    """Where `target` is written before `publish` moves it into place."""
    return target.with_name(f".{target.name}.partial")


def make_staging(target: Path) -> Path:
    staging = staging_path(target)
    remove(staging)
    staging.mkdir(parents=True)
    return staging


def publish(target: Path) -> None:
    staging = staging_path(target)
    # safetensors makes files that only their owner can read, and a server may run as someone else.
    for file in staging.rglob("*.safetensors"):
        with suppress(OSError):
            file.chmod(staging.stat().st_mode & 0o666)
    for path in (*staging.iterdir(), staging):
        flush_to_disk(path)
    remove(target)
    staging.rename(target)
    flush_to_disk(target.parent)


def write_whole(target: Path, content: bytes) -> None:
    staging_path(target).write_bytes(content)
    staging_path(target).replace(target)


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Gives the folder to write in. It becomes `target` if the block ends well."""
    try:
        yield make_staging(target)
        publish(target)
    finally:
        shutil.rmtree(staging_path(target), ignore_errors=True)


@contextmanager
def filled_folder(target: Path) -> Iterator[Path]:
    """As `new_folder`, but one that exists stays in place, since it may be a mount point or a working directory."""
    if not target.is_dir():
        with new_folder(target) as staging:
            yield staging
        return
    with new_folder(inner := target / _FILLING) as staging:
        yield staging
    for entry in list(inner.iterdir()):
        entry.rename(target / entry.name)
    inner.rmdir()


def can_be_filled(target: Path) -> bool:
    """Whether it is missing or empty, but for what a killed `filled_folder` left."""
    return not target.exists() or (target.is_dir() and set(target.iterdir()) <= {staging_path(target / _FILLING)})


def remove(path: Path) -> None:
    """Delete a file or folder. A folder loses its name first, so that a kill cannot leave half of it in use."""
    doomed = path.with_name(f".{path.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.rename(doomed))
    else:
        path.unlink(missing_ok=True)


def remove_leftovers(folder: Path) -> None:
    """Delete what a process that was killed while writing or removing left in `folder`."""
    for leftover in (*folder.glob(".*.partial"), *folder.glob(".*.removed")):
        shutil.rmtree(leftover, ignore_errors=True)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
