"""Folders of tokens that are built once, under a key of all that decides them."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from llmfoundry.utils import files
from llmfoundry.utils.exceptions import InputFileError
from llmfoundry.utils.version import __version__


def built_once(identity: list[Any], build: Callable[[Path], None]) -> Path:
    """One process builds a missing entry while the others wait on a lock that dies with it."""
    key = json.dumps([__version__, *identity], sort_keys=True, default=str)
    folder = cache_root() / hashlib.sha256(key.encode()).hexdigest()[:32]
    try:
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not folder.exists():
                    build(files.make_staging(folder))
                    files.publish(folder)
    except OSError as error:
        message = f"Cannot write the token cache: {error.strerror}. Set LLMFOUNDRY_CACHE to another folder."
        raise InputFileError(message).at(str(folder.parent)) from None
    return folder


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llmfoundry"
    return Path(os.environ.get("LLMFOUNDRY_CACHE") or default) / "tokens"


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    as_json = json.dumps(summary, default=lambda value: sorted(value) if isinstance(value, set) else str(value))
    (folder / "summary.json").write_text(as_json)


def read_summary(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "summary.json").read_text())
