"""Writes the model for other tools: `final/`, and `hf_checkpointer`'s folders on the way there."""

from pathlib import Path

import torch

from llmfoundry.config.duration import Clock
from llmfoundry.config.outputs import HfCheckpointerConfig
from llmfoundry.engines.engine import Engine
from llmfoundry.training.atomic import write_folder
from llmfoundry.training.averaging import averaged_weights
from llmfoundry.utils import files
from llmfoundry.utils.terminal import log


def write_model(engine: Engine, target: Path, dtype: torch.dtype | None = None) -> None:
    with averaged_weights(engine), write_folder(target, engine.world) as writer:
        scratch = writer.staging / "scratch"
        with writer.explaining_failure():
            module = engine.whole_module(scratch)
        with writer.together():
            if module:
                engine.setup.task.save(module, writer.staging, dtype)
                files.remove(scratch)


def write_hf_checkpoint(engine: Engine, settings: HfCheckpointerConfig, clock: Clock) -> None:
    now = {"batch": clock.steps, "epoch": int(clock.epochs), "sample": clock.examples, "token": clock.tokens}
    pattern = Path(settings.save_folder, "huggingface", settings.huggingface_folder_name).expanduser()
    target = Path(str(pattern).format(**now, run_name=engine.setup.config.run_name))
    if not settings.overwrite and engine.world.from_main(target.exists()):
        log.warning(f"{target} exists and is kept, since callbacks.hf_checkpointer.overwrite is false.")
    else:
        write_model(engine, target, getattr(torch, settings.precision))
