"""Saves and finds `checkpoints/step-N/`. Each is written atomically, and resumes under any engine and world size."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from safetensors import SafetensorError

from llmfoundry.checkpoints import tensor_store
from llmfoundry.checkpoints.atomic import write_folder
from llmfoundry.checkpoints.state import TrainState
from llmfoundry.config import upgrade_stored_settings
from llmfoundry.distributed.world import World
from llmfoundry.engines.engine import AVERAGE, WEIGHT, Engine, TensorShard
from llmfoundry.utils import files
from llmfoundry.utils.exceptions import CheckpointError
from llmfoundry.utils.format_versions import check_format_version
from llmfoundry.utils.secrets import redact_settings
from llmfoundry.utils.terminal import log

FORMAT_VERSION = 1
NEWEST_KEPT = 2
CHECKPOINTS = "checkpoints"
DAMAGED_CHECKPOINTS = "damaged-checkpoints"

_STATE = "train_state_00000.json"
# A file is missing or its content is wrong. Any other error in reading says nothing about the checkpoint.
_SIGNS_OF_DAMAGE = (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, SafetensorError)


class DamagedCheckpointError(CheckpointError):
    """A file of the checkpoint is missing, cut short or malformed."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: TrainState
    settings: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> Checkpoint:
        """Reads the state and the settings, and none of the tensors."""
        with _reading(folder):
            stored = json.loads((folder / _STATE).read_text())
            check_format_version(stored["format_version"], FORMAT_VERSION, CheckpointError, folder)
            state = TypeAdapter(TrainState).validate_python(stored["state"])
            # The first release stored secrets among the settings.
            return cls(folder, state, redact_settings(upgrade_stored_settings(stored["settings"])))

    @classmethod
    def open_and_check(cls, folder: Path) -> Checkpoint:
        """Opens the checkpoint as `open` does, and raises unless all of its tensor files are complete."""
        checkpoint = cls.open(folder)
        with _reading(folder):
            tensor_store.check_files(folder)
        return checkpoint

    @property
    def has_model_of_first_release(self) -> bool:
        return self.settings.get("model_as_first_release", True)

    def restore(self, engine: Engine) -> None:
        """Loads the weights and the optimizer's state into the engine."""
        with engine.world.together(), _reading(self.folder):
            tensor_store.read_shards(self.folder, engine.tensor_shards())

    def restore_weights(self, engine: Engine) -> None:
        """Loads only the weights into the engine. A moving average, if there is one, also starts from these weights."""
        with engine.world.together():
            self.read_weights(shard for shard in engine.tensor_shards() if shard.kind in (WEIGHT, AVERAGE))
        engine.use_written_weights()

    def read_weights(self, shards: Iterable[TensorShard]) -> None:
        """Fills the shards with the weights that were evaluated: the moving average, if the run kept one."""
        with _reading(self.folder):
            is_averaged = any(name.startswith(f"{AVERAGE}/") for name in tensor_store.read_index(self.folder))
            kind = AVERAGE if is_averaged else WEIGHT
            tensor_store.read_shards(self.folder, (replace(shard, kind=kind) for shard in shards))

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        with _reading(self.folder):
            tensors, prefix = tensor_store.read_index(self.folder), f"{WEIGHT}/"
        return {name.removeprefix(prefix): tuple(tensors[name]["shape"]) for name in tensors if name.startswith(prefix)}


def find_checkpoint(path: Path) -> Checkpoint | None:
    """Returns the checkpoint at `path`, or the newest one if `path` is a run folder. Returns None if there is none."""
    with _reading(path):
        is_checkpoint = (path / _STATE).exists()
    return Checkpoint.open_and_check(path) if is_checkpoint else Checkpoints(path / CHECKPOINTS).newest([])


def check_ranks_agree(world: World, checkpoint: Checkpoint | None) -> None:
    """Raises on all ranks unless they have found the same step. Network file systems can show a node an old listing."""
    steps = world.gather(checkpoint.state.clock.steps if checkpoint else None)
    if len(set(steps)) > 1:
        found = ", ".join(
            f"rank {steps.index(step)} found {'none' if step is None else f'step {step}'}"
            for step in dict.fromkeys(steps)
        )
        raise CheckpointError(
            f"The ranks do not see the same checkpoints: {found}. Nothing was removed. "
            "Once all nodes see the same files, start again."
        )


class Checkpoints:
    """The checkpoints of one run."""

    def __init__(
        self, folder: Path, keep: int | None = None, keeps_best: bool = False, world: World | None = None
    ) -> None:
        """`keep` is a count, -1 for all, or None for the newest two and the best."""
        self._folder, self._keep, self._world = folder, keep, world or World()
        self._damaged_steps: set[int] = set()
        self.keeps_best = keeps_best or keep is None

    def steps(self) -> list[int]:
        names = []
        # This uses iterdir, because glob treats a folder that it cannot read as empty.
        with _reading(self._folder), suppress(FileNotFoundError, NotADirectoryError):
            names = [path.name for path in self._folder.iterdir()]
        return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"step-(\d+)", name)))

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def newest(self, warnings: list[str]) -> Checkpoint | None:
        """Returns the newest whole checkpoint. Damaged ones are passed over with a warning, unless all are damaged."""
        damaged = []
        for step in reversed(self.steps()):
            try:
                checkpoint = Checkpoint.open_and_check(self.path(step))
            except DamagedCheckpointError as error:
                damaged.append(str(error))
                self._damaged_steps.add(step)
            else:
                warnings += [f"{each} Going back to step {step}." for each in damaged]
                return checkpoint
        if damaged:
            raise CheckpointError(f"{' '.join(damaged)} Restore it from a copy, or remove it to start again.")
        return None

    def best(self) -> Checkpoint | None:
        """Returns the checkpoint with the lowest loss on the current validation set. All ranks call this together."""
        with self._world.together():
            best = self._find_best()
        check_ranks_agree(self._world, best)
        return best

    def save(self, engine: Engine, state: TrainState, settings: dict[str, Any]) -> None:
        """Writes the checkpoint of this step, and then removes those that are no longer kept."""
        world, target = engine.world, self.path(state.clock.steps)
        with write_folder(target, world) as writer:
            with writer.together():
                own = tensor_store.write_shards(writer.staging, engine.tensor_shards(), world.rank)
                for file in {run["file"] for *_, run in own}:
                    files.flush_to_disk(writer.staging / file)
            entries = [entry for of_rank in world.gather(own) for entry in of_rank]
            with writer.together():
                if world.is_main:
                    tensor_store.write_index(writer.staging, entries)
                    stored = {"format_version": FORMAT_VERSION, "state": asdict(state), "settings": settings}
                    (writer.staging / _STATE).write_text(json.dumps(stored, indent=2))
        with world.together():
            try:
                if world.is_main:
                    self._prune()
            except (CheckpointError, OSError) as error:
                log.warning(f"Older checkpoints are kept until the next save: {error}")

    def remove_after(self, step: int) -> None:
        """Removes the checkpoints after `step`, for a resume. Those that looked damaged are moved aside instead."""
        for later in (each for each in self.steps() if each > step):
            if later in self._damaged_steps:
                aside = self._folder.with_name(DAMAGED_CHECKPOINTS) / self.path(later).name
                aside.parent.mkdir(exist_ok=True)
                files.remove(aside)
                self.path(later).rename(aside)
                log.warning(f"The damaged checkpoint is now {aside}. Remove it once you do not need it.")
            else:
                files.remove(self.path(later))
        files.remove_leftovers(self._folder)

    def _prune(self) -> None:
        if self._keep == -1:
            return
        steps = self.steps()
        kept = set(steps[-max(1, NEWEST_KEPT if self._keep is None else self._keep) :])
        if self.keeps_best and (best := self._find_best()):
            kept.add(best.state.clock.steps)
        for step in set(steps) - kept:
            files.remove(self.path(step))

    def _find_best(self) -> Checkpoint | None:
        checkpoints = []
        for step in self.steps():
            with suppress(DamagedCheckpointError):
                checkpoints.append(Checkpoint.open(self.path(step)))
        comparable = [
            each
            for each in checkpoints
            if each.state.eval_loss is not None
            and each.state.clock.steps >= checkpoints[-1].state.first_comparable_step
        ]
        return min(comparable, key=lambda each: each.state.eval_loss or 0.0, default=None)


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    """Turns a read error into `DamagedCheckpointError`, or into `CheckpointError` if it may be temporary."""
    try:
        yield
    except _SIGNS_OF_DAMAGE as error:
        raise DamagedCheckpointError(f"It is damaged ({error}).").at(str(folder)) from None
    except OSError as error:
        message = f"Cannot read it: {error.strerror or error}. Nothing was removed. Once it can be read, start again."
        raise CheckpointError(message).at(str(folder)) from None
