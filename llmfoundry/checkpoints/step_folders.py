"""Lists and removes the `step-N` folders of a run, on a disk or in an object store. Other files in them are kept."""

import re
import uuid
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from llmfoundry.checkpoints.tensor_store import FILE_PATTERN, INDEX
from llmfoundry.utils import files
from llmfoundry.utils.object_store import Url

STATE = "train_state_00000.json"

_NAME = r"step-(\d+)"


def own_names(names: Collection[str]) -> list[str]:
    """Returns those of a folder's files that belong to a checkpoint."""
    own = [name for name in names if name == STATE or re.fullmatch(FILE_PATTERN, name)]
    # Other tools write an index.json too, so it counts only beside one of the others, and is deleted before them.
    return [INDEX, *own] if own and INDEX in names else own


def own_files(folder: Path) -> list[Path]:
    return [folder / name for name in own_names([file.name for file in folder.iterdir()])] if folder.is_dir() else []


class StepsOnDisk:
    """A folder is a checkpoint as soon as it has its name, which it gets when it is whole."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def steps(self) -> list[int]:
        found = []
        # Unlike iterdir, glob takes a folder that it cannot read for an empty one.
        with suppress(FileNotFoundError, NotADirectoryError):
            found = list(self._folder.iterdir())
        return sorted(int(match[1]) for path in found if (match := re.fullmatch(_NAME, path.name)) and own_files(path))

    def remove(self, step: int) -> None:
        files.discard(self._folder / f"step-{step}", own_files)

    def move(self, step: int, sibling: str) -> Path:
        """Moves the checkpoint to the folder of that name beside this one, and returns its new place."""
        place = self._folder.with_name(sibling) / f"step-{step}"
        place.parent.mkdir(exist_ok=True)
        files.discard(place, own_files)
        if place.exists():
            # The user keeps files of their own there.
            place = place.with_name(f"{place.name}-{uuid.uuid4().hex[:8]}")
        return (self._folder / f"step-{step}").rename(place)

    def remove_leftovers(self) -> None:
        files.remove_leftovers(self._folder, r"step-\d+", own_files)


class StepsInStore:
    """A store has no rename. A folder is a checkpoint while it has its state file, which comes last and goes first."""

    def __init__(self, folder: Url) -> None:
        self._folder = folder

    def steps(self) -> list[int]:
        return sorted(step for step, names in self._contents().items() if STATE in names)

    def remove(self, step: int) -> None:
        folder = self._folder / f"step-{step}"
        for name in sorted(own_names(folder.sizes()), key=lambda name: name != STATE):
            (folder / name).unlink()

    def move(self, step: int, sibling: str) -> Url:
        folder, place = self._folder / f"step-{step}", self._folder.with_name(sibling) / f"step-{step}"
        for name in own_names(folder.sizes()):
            (folder / name).copy_to(place / name)
        self.remove(step)
        return place

    def remove_leftovers(self) -> None:
        for step in (step for step, names in self._contents().items() if STATE not in names):
            self.remove(step)

    def _contents(self) -> dict[int, set[str]]:
        contents: dict[int, set[str]] = {}
        for match in filter(None, (re.fullmatch(rf"{_NAME}/(.+)", name) for name in self._folder.sizes())):
            contents.setdefault(int(match[1]), set()).add(match[2])
        return contents
