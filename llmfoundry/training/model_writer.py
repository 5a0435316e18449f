"""Writes the model in Hugging Face format: `final/` at the end, and `hf_checkpointer`'s folders during the run."""

import os
from contextlib import suppress
from pathlib import Path

import torch

from llmfoundry.checkpoints.atomic import write_folder
from llmfoundry.checkpoints.model_files import model_files
from llmfoundry.checkpoints.model_uploads import ModelUploads, has_model
from llmfoundry.checkpoints.run_folder import RunFolder
from llmfoundry.config.duration import Clock
from llmfoundry.config.outputs import HfCheckpointerConfig
from llmfoundry.engines.engine import Engine
from llmfoundry.optim.averaging import averaged_weights
from llmfoundry.utils.exceptions import UserError
from llmfoundry.utils.object_store import Location, Url
from llmfoundry.utils.spilling import scratch_beside
from llmfoundry.utils.terminal import log


def write_final(engine: Engine, folder: RunFolder) -> None:
    with engine.world.together():
        advice = folder.before_final() if engine.world.is_main else ""
    engine.drop_moments()
    with averaged_weights(engine):
        _write(engine, folder.final, None, engine.world.from_main(advice))


def write_hf_checkpoint(engine: Engine, settings: HfCheckpointerConfig, clock: Clock, uploads: ModelUploads) -> None:
    """Writes the model of this step. The run is worth more than this copy, so a failure is only a warning."""
    world, target = engine.world, settings.folder_at(clock, engine.setup.config.run_name)
    with world.together():
        is_kept = world.is_main and not settings.overwrite and _exists(target)
    if world.from_main(is_kept):
        log.warning(f"{target} exists and is kept, since callbacks.hf_checkpointer.overwrite is false.")
        return
    folder = target.local_folder if isinstance(target, Url) else target
    with averaged_weights(engine):
        try:
            _write(engine, folder, getattr(torch, settings.precision), advice="")
        except UserError as error:
            log.warning(f"hf_checkpointer could not write {target}, and the run goes on: {error.__context__ or error}")
            return
    with world.together():
        if world.is_main and isinstance(target, Url):
            uploads.waiting[target] = folder
            if failure := uploads.upload():
                log.warning(f"Cannot upload {target}: {failure}. It is kept in {folder}, and is tried again.")


def _exists(target: Location) -> bool:
    if isinstance(target, Path):
        return os.path.exists(target)  # noqa: PTH110 - never raises
    with suppress(OSError):
        return has_model(target)
    # During an outage nobody can tell, and the user has asked for nothing to be replaced.
    return True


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
