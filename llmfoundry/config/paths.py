"""Resolves the relative paths in a config."""

import glob
import os
from pathlib import Path


def anchored(written: str, config_folder: Path) -> str:
    """Resolves a relative path against the working directory or, if nothing is there, the config file's folder."""
    path = os.path.expanduser(written)  # noqa: PTH111 - Path.expanduser raises for an unknown user
    beside_config = str(config_folder / path)
    return beside_config if not _matches(path) and _matches(beside_config) else path


def _matches(pattern: str) -> bool:
    return os.path.lexists(pattern) or any(glob.iglob(pattern, recursive=True))  # noqa: PTH207
