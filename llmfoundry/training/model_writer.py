"""Writes the model in Hugging Face format: `final/` at the end, and `hf_checkpointer`'s folders during the run."""

import os
from pathlib import Path

import torch

from llmfoundry.checkpoints.atomic import write_folder
from llmfoundry.checkpoints.model_files import model_files
from llmfoundry.checkpoints.run_folder import RunFolder
from llmfoundry.config.duration import Clock
from llmfoundry.config.outputs import HfCheckpointerConfig
from llmfoundry.engines.engine import Engine
from llmfoundry.optim.averaging import averaged_weights
from llmfoundry.utils.exceptions import UserError
from llmfoundry.utils.spilling import scratch_beside
from llmfoundry.utils.terminal import log


def write_final(engine: Engine, folder: RunFolder) -> None:
    with engine.world.together():
        folder.checkpoints.check_lock()
        advice = folder.checkpoints.how_to_continue() if engine.world.is_main else ""
    with averaged_weights(engine):
        _write(engine, folder.final, None, engine.world.from_main(advice))


def write_hf_checkpoint(engine: Engine, settings: HfCheckpointerConfig, clock: Clock) -> None:
    """Writes the model of this step. The run is worth more than this copy, so a failure is only a warning."""
    target = settings.folder_at(clock, engine.setup.config.run_name)
    if not settings.overwrite and engine.world.from_main(os.path.exists(target)):  # noqa: PTH110 - never raises
        log.warning(f"{target} exists and is kept, since callbacks.hf_checkpointer.overwrite is false.")
        return
    with averaged_weights(engine):
        try:
            _write(engine, target, getattr(torch, settings.precision), advice="")
        except UserError as error:
            log.warning(f"hf_checkpointer could not write {target}, and the run goes on: {error.__context__ or error}")


def _write(engine: Engine, target: Path, dtype: torch.dtype | None, advice: str) -> None:
    with (
        write_folder(target, engine.world, model_files, advice) as writer,
        scratch_beside(writer.staging, f"rank{engine.world.rank}") as scratch,
    ):
        # This has collectives, so it cannot be in a `together` block. It raises its errors on all ranks by itself.
        with writer.explaining_failure():
            module = engine.whole_module(scratch)
        with writer.together():
            if module:
                engine.setup.task.save(module, writer.staging, dtype)
        del module
