"""Where a config came from, and the ranks and GPUs that were asked for with it. None of it changes what is trained."""

import glob
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llmfoundry.config.interpolation import Reference, as_references, with_marks
from llmfoundry.config.schema.section import MOST_RANKS
from llmfoundry.storage.location import Location
from llmfoundry.utils.exceptions import ConfigError
from llmfoundry.utils.secrets import redact_settings

_MOST_GIGABYTES = 2000


@dataclass(frozen=True)
class Launch:
    """The processes and GPUs that a job asks for. Our own files leave both to the launcher."""

    ranks: int | None = None
    """How many ranks `validate` plans for."""

    def ranks_to_start(self, count_gpus: Callable[[], int]) -> int:
        """Returns how many ranks `llmfoundry train` must start itself, or 1 to train in this process."""
        return 1

    def check_gpus(self, available: int) -> None:
        """Raises if the job asks for more GPUs than this machine has."""


@dataclass(frozen=True)
class StoredFile:
    """What a run's config.yaml holds, if our own keys cannot describe the run."""

    settings: Mapping[str, Any]
    """The foreign file's keys."""

    our_keys: Sequence[str]
    """The keys of our own that may be added to the foreign file."""

    shareable: Mapping[str, Any]
    """The settings for trackers and model cards, which have no paths in them."""


@dataclass(frozen=True)
class Origin:
    key_names: Mapping[str, str] = field(default_factory=dict)
    """The user's name for each of our dotted keys, where the two differ. Messages look it up with `user_key`."""

    idle_keys: Sequence[str] = ()
    """The keys that were written and have no effect, each with the reason."""

    launch: Launch = Launch()
    stored_file: StoredFile | None = None

    notes: Sequence[str] = ()
    """How the run differs from what the foreign tool would have made of the same file."""

    for_images: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The settings, by their dotted keys, that the file means only if its training rows have images."""

    check_own_template: Callable[[str, bool], None] | None = field(default=None, compare=False)
    """Takes the model's type, and whether its tokenizer has a template. Raises if the file asks for another."""

    file: Location | None = field(default=None, compare=False)
    """The absolute path of the file that was read. A mapping and flags have none."""

    references: Sequence[Reference] = field(default=(), compare=False)
    """The settings that came from the environment."""

    @property
    def takes_our_keys(self) -> bool:
        """Whether advice may name any of our keys and values. A file that our keys cannot describe takes only a few."""
        return not self.stored_file

    def marked(self, settings: Any) -> Any:
        return with_marks(settings, self.references, self.key_names)

    def redacted(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Returns nested or flat settings as others may see them: without secrets or values of the environment."""
        return as_references(redact_settings(self.marked(settings)))

    def stored_key(self, key: str) -> str:
        """Returns the name that one of our keys has in the run's config.yaml."""
        return self.key_names.get(key, key) if self.stored_file else key


def check_planned_gpus(count: int | None, gigabytes: float | None, count_name: str, size_name: str) -> None:
    """Checks the GPUs that `validate` is asked to plan for, in place of the launch that the file asks for."""
    if count is not None and not (isinstance(count, int) and 1 <= count <= MOST_RANKS):
        raise ConfigError(count_name, f"it must be a whole number from 1 to {MOST_RANKS:,}.")
    if gigabytes is None and count is not None:
        raise ConfigError(count_name, f"give the GB of each GPU too, in {size_name}.")
    if gigabytes is not None and not (isinstance(gigabytes, int | float) and 1 <= gigabytes <= _MOST_GIGABYTES):
        raise ConfigError(size_name, f"it is the memory of one GPU in GB, from 1 to {_MOST_GIGABYTES:,}.")


def anchored(written: str, config_folder: Path) -> str:
    """Resolves a relative path against the working directory or, if nothing is there, the config file's folder."""
    path = os.path.expanduser(written)  # noqa: PTH111 - Path.expanduser raises for an unknown user
    beside_config = str(config_folder / path)
    return beside_config if not _matches(path) and _matches(beside_config) else path


def _matches(pattern: str) -> bool:
    return os.path.lexists(pattern) or any(glob.iglob(pattern, recursive=True))  # noqa: PTH207
