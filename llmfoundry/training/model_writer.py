"""Writes the model in Hugging Face format: `final/` at the end, and `hf_checkpointer`'s folders during the run."""

import os
from pathlib import Path

import torch

from llmfoundry.checkpoints.atomic import write_folder
from llmfoundry.config.duration import Clock
from llmfoundry.config.outputs import HfCheckpointerConfig
from llmfoundry.engines.engine import Engine
from llmfoundry.optim.averaging import averaged_weights
from llmfoundry.utils import files
from llmfoundry.utils.exceptions import UserError
from llmfoundry.utils.terminal import log


def write_final(engine: Engine, target: Path) -> None:
    with averaged_weights(engine):
        _write(engine, target, None)


def write_hf_checkpoint(engine: Engine, settings: HfCheckpointerConfig, clock: Clock) -> None:
    """Writes the model of this step. The run is worth more than this copy, so a failure is only a warning."""
    target = settings.folder_at(clock, engine.setup.config.run_name)
    if not settings.overwrite and engine.world.from_main(os.path.exists(target)):  # noqa: PTH110 - never raises
        log.warning(f"{target} exists and is kept, since callbacks.hf_checkpointer.overwrite is false.")
        return
    with averaged_weights(engine):
        try:
            _write(engine, target, getattr(torch, settings.precision))
        except UserError as error:
            log.warning(f"hf_checkpointer could not write {target}, and the run goes on: {error.__context__ or error}")


def _write(engine: Engine, target: Path, dtype: torch.dtype | None) -> None:
    with write_folder(target, engine.world) as writer:
        scratch = writer.staging / "scratch"
        # This has collectives, so it cannot be in a `together` block. It raises its errors on all ranks by itself.
        with writer.explaining_failure():
            module = engine.whole_module(scratch)
        with writer.together():
            if module:
                engine.setup.task.save(module, writer.staging, dtype)
                files.remove(scratch)
