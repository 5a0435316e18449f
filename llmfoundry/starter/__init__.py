"""A first YAML file and its data, for those who have no clone."""

from importlib.resources import files
from pathlib import Path

from llmfoundry.utils.exceptions import InputFileError

_FILES = "run.yaml", "tickets.jsonl"


def write_starter(folder: Path) -> Path:
    """Returns the YAML file."""
    for name in _FILES:
        if (folder / name).exists():
            raise InputFileError("It exists, and is kept. Name another folder.").at(str(folder / name))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            (folder / name).write_bytes(files(__name__).joinpath(name).read_bytes())
    except OSError as error:
        raise InputFileError(f"Cannot write in it: {error.strerror}.").at(str(folder)) from None
    return folder / _FILES[0]
