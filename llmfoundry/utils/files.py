"""Writes and removes folders so that a crash never leaves half of one under its own name."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_FILLING = "llmfoundry"
_REPLACED = ".replaced"


def staging_path(target: Path) -> Path:
    """Returns the path at which `target` is written before `publish` moves it into place."""
    return target.with_name(f".{target.name}.partial")


def make_staging(target: Path) -> Path:
    staging = staging_path(target)
    remove(staging)
    staging.mkdir(parents=True)
    return staging


def publish(target: Path) -> None:
    """Moves the staging folder into place. A folder that is there already is deleted only after that has worked."""
    staging, replaced = staging_path(target), target.with_name(f".{target.name}{_REPLACED}")
    # safetensors makes files that only their owner can read, and a server may run as someone else.
    for file in staging.rglob("*.safetensors"):
        with suppress(OSError):
            file.chmod(staging.stat().st_mode & 0o666)
    for path in (*staging.iterdir(), staging):
        flush_to_disk(path)
    if os.path.lexists(target):
        remove(replaced)
        target.rename(replaced)
    try:
        staging.rename(target)
    except OSError:
        if os.path.lexists(replaced):
            replaced.rename(target)
        raise
    flush_to_disk(target.parent)
    remove(replaced)


def write_whole(target: Path, content: bytes) -> None:
    staging_path(target).write_bytes(content)
    staging_path(target).replace(target)


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yields a staging folder to write in, which becomes `target` unless the block raises."""
    try:
        yield make_staging(target)
        publish(target)
    finally:
        shutil.rmtree(staging_path(target), ignore_errors=True)


@contextmanager
def filled_folder(target: Path) -> Iterator[Path]:
    """Like `new_folder`, but fills an existing folder in place, since it may be a mount point or working directory."""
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
    """Returns whether `target` is missing or empty, apart from what a killed `filled_folder` left there."""
    return not target.exists() or (target.is_dir() and set(target.iterdir()) <= {staging_path(target / _FILLING)})


def remove(path: Path) -> None:
    """Delete a file or folder. A folder is renamed first, so that a kill cannot leave half of it under its name."""
    doomed = path.with_name(f".{path.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.rename(doomed))
    else:
        path.unlink(missing_ok=True)


def remove_leftovers(folder: Path) -> None:
    """Deletes what a killed process left in `folder`, and restores any folder whose replacement was never finished."""
    for replaced in list(folder.glob(f".*{_REPLACED}")):
        target = folder / replaced.name[1:].removesuffix(_REPLACED)
        if os.path.lexists(target):
            remove(replaced)
        else:
            replaced.rename(target)
    for leftover in (*folder.glob(".*.partial"), *folder.glob(".*.removed")):
        shutil.rmtree(leftover, ignore_errors=True)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
