"""`checkpoints/step-N/`: each appears whole or not at all, and resumes under any engine at any world size."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from safetensors import SafetensorError

from llmfoundry.checkpoints import tensor_store
from llmfoundry.checkpoints.atomic import write_folder
from llmfoundry.checkpoints.state import TrainState
from llmfoundry.config import upgrade_stored_settings
from llmfoundry.engines.engine import AVERAGE, WEIGHT, Engine, TensorShard
from llmfoundry.utils import files
from llmfoundry.utils.exceptions import CheckpointError

FORMAT_VERSION = 1
NEWEST_KEPT = 2
CHECKPOINTS = "checkpoints"

_STATE = "train_state_00000.json"
_DAMAGE = (OSError, ValueError, KeyError, TypeError, SafetensorError)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: TrainState
    settings: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> Checkpoint:
        stored = json.loads((folder / _STATE).read_text())
        if stored["format_version"] > FORMAT_VERSION:
            reason = f"It has format version {stored['format_version']}, which needs a newer llmfoundry."
            raise CheckpointError(reason).at(str(folder))
        return cls(
            folder,
            TypeAdapter(TrainState).validate_python(stored["state"]),
            upgrade_stored_settings(stored["settings"]),
        )

    def restore(self, engine: Engine) -> None:
        with engine.world.together():
            tensor_store.read_shards(self.folder, engine.tensor_shards())

    def restore_weights(self, engine: Engine) -> None:
        """The rest of the engine's state stays as it is, but for an average, which starts from these."""
        with engine.world.together():
            self.read_weights(shard for shard in engine.tensor_shards() if shard.kind in (WEIGHT, AVERAGE))
        engine.use_written_weights()

    def read_weights(self, shards: Iterable[TensorShard]) -> None:
        """The model that was evaluated: the average, where the run kept one."""
        is_averaged = any(name.startswith(f"{AVERAGE}/") for name in tensor_store.read_index(self.folder))
        tensor_store.read_shards(
            self.folder, (replace(each, kind=AVERAGE if is_averaged else WEIGHT) for each in shards)
        )

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        tensors, prefix = tensor_store.read_index(self.folder), f"{WEIGHT}/"
        return {name.removeprefix(prefix): tuple(tensors[name]["shape"]) for name in tensors if name.startswith(prefix)}


def find_checkpoint(path: Path) -> Checkpoint | None:
    """`path` is a checkpoint, or a run folder that stands for its newest."""
    if not (path / _STATE).exists():
        return Checkpoints(path / CHECKPOINTS).newest([])
    try:
        tensor_store.check_files(path)
        return Checkpoint.open(path)
    except _DAMAGE as error:
        raise CheckpointError(f"It is damaged ({error}).").at(str(path)) from None


class Checkpoints:
    def __init__(self, folder: Path, keep: int | None = None, keeps_best: bool = False) -> None:
        """`keep` is a count, -1 for all, or None for the newest two and the best."""
        self._folder = folder
        self._keep = keep
        self.keeps_best = keeps_best or keep is None

    def steps(self) -> list[int]:
        names = (path.name for path in self._folder.glob("step-*"))
        return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"step-(\d+)", name)))

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def newest(self, warnings: list[str]) -> Checkpoint | None:
        """The newest whole one. Damaged ones are passed over with a warning, unless that would lose the run."""
        damaged = []
        for step in reversed(self.steps()):
            try:
                checkpoint = Checkpoint.open(self.path(step))
                tensor_store.check_files(checkpoint.folder)
            except _DAMAGE as error:
                damaged.append(f"{self.path(step)} is damaged ({error}).")
            else:
                warnings += [f"{each} Going back to step {step}." for each in damaged]
                return checkpoint
        if damaged:
            raise CheckpointError(f"{' '.join(damaged)} Restore it from a copy, or remove it to start again.")
        return None

    def best(self) -> Checkpoint | None:
        scored = [(loss, step) for step in self.steps() if (loss := self._eval_loss(step)) is not None]
        return Checkpoint.open(self.path(min(scored)[1])) if scored else None

    def save(self, engine: Engine, state: TrainState, settings: dict[str, Any]) -> None:
        world, target = engine.world, self.path(state.clock.steps)
        with write_folder(target, world) as writer:
            with writer.together():
                own = tensor_store.write_shards(writer.staging, engine.tensor_shards(), world.rank)
                for file in {run["file"] for *_, run in own}:
                    files.flush_to_disk(writer.staging / file)
            entries = [entry for of_rank in world.gather(own) for entry in of_rank]
            with writer.together():
                if world.is_main:
                    tensor_store.write_index(writer.staging, entries, FORMAT_VERSION)
                    stored = {"format_version": FORMAT_VERSION, "state": asdict(state), "settings": settings}
                    (writer.staging / _STATE).write_text(json.dumps(stored, indent=2))
        with world.together():
            if world.is_main:
                self._prune()

    def remove_after(self, step: int) -> None:
        """Clear what a killed or damaged save left behind."""
        for later in (each for each in self.steps() if each > step):
            files.remove(self.path(later))
        files.remove_leftovers(self._folder)

    def _prune(self) -> None:
        if self._keep == -1:
            return
        steps = self.steps()
        kept = set(steps[-max(1, NEWEST_KEPT if self._keep is None else self._keep) :])
        if self.keeps_best and (best := self.best()):
            kept.add(best.state.clock.steps)
        for step in set(steps) - kept:
            files.remove(self.path(step))

    def _eval_loss(self, step: int) -> float | None:
        try:
            return Checkpoint.open(self.path(step)).state.eval_loss
        except _DAMAGE:
            return None
