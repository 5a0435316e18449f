"""The token cache: folders that are built once, and named by a hash of everything that decides their content."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from llmfoundry.utils import files
from llmfoundry.utils.exceptions import InputFileError
from llmfoundry.utils.leases import LockedError
from llmfoundry.utils.locks import locked
from llmfoundry.utils.version import __version__


class FileStamps:
    """The sizes and times of change of local files, which tell whether two reads saw the same content."""

    def __init__(self, names: Sequence[str]) -> None:
        self._stamps = {name: _stamp(name) for name in names}

    def check_unchanged(self) -> None:
        for name, stamp in self._stamps.items():
            if _stamp(name) != stamp:
                raise InputFileError("The file changed while it was being read. Start again.").at(name)


def _stamp(name: str) -> tuple[int, int] | None:
    """Returns None for a name that is no local file, such as a URL."""
    try:
        status = Path(name).stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def built_once(identity: list[Any], build: Callable[[Path], None], stamps: FileStamps) -> Path:
    """Returns the cache entry for `identity`. If it is missing, one process builds it while the others wait.

    `stamps` were taken before the identity, so that tokens are never stored under the identity of other content.
    """
    key = json.dumps([__version__, *identity], sort_keys=True, default=str)
    folder = cache_root() / hashlib.sha256(key.encode()).hexdigest()[:32]
    try:
        if not folder.exists():
            # A process that loses its lease waits for the one that took it, and then finds the entry.
            while not files.is_listed(folder):
                with suppress(LockedError):
                    _build_under_lock(folder, build, stamps)
    except OSError as error:
        message = f"Cannot write the token cache: {error.strerror}. Set LLMFOUNDRY_CACHE to another folder."
        raise InputFileError(message).at(str(folder.parent)) from None
    return folder


def _build_under_lock(folder: Path, build: Callable[[Path], None], stamps: FileStamps) -> None:
    with locked(folder.with_suffix(".lock"), waits=True) as check_lock:
        if files.is_listed(folder):
            return
        with files.private_staging(folder, check_lock) as staging:
            build(staging)
            stamps.check_unchanged()
            check_lock()
            files.publish(staging, folder)


def cache_root() -> Path:
    return files.cache_folder() / "tokens"


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    as_json = json.dumps(summary, default=lambda value: sorted(value) if isinstance(value, set) else str(value))
    (folder / "summary.json").write_text(as_json)


def read_summary(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "summary.json").read_text())
