"""Writes the model for other tools: `final/`, and `hf_checkpointer`'s folders on the way there."""

import glob
import os
import re
from pathlib import Path

import torch

from llmfoundry.checkpoints.atomic import write_folder
from llmfoundry.config import Config
from llmfoundry.config.duration import Clock
from llmfoundry.config.outputs import HfCheckpointerConfig
from llmfoundry.engines.engine import Engine
from llmfoundry.training.averaging import averaged_weights
from llmfoundry.utils import files
from llmfoundry.utils.exceptions import CheckpointError, ConfigError
from llmfoundry.utils.terminal import log

_COUNTER = re.compile(r"\{(batch|epoch|sample|token)\b[^}]*}")


def write_final(engine: Engine, target: Path) -> None:
    with averaged_weights(engine):
        _write(engine, target, None)


def write_hf_checkpoint(engine: Engine, settings: HfCheckpointerConfig, clock: Clock) -> None:
    """The run is worth more than this copy, so a failure is only a warning."""
    target = _folder(settings, clock, engine.setup.config.run_name)
    if not settings.overwrite and engine.world.from_main(target.exists()):
        log.warning(f"{target} exists and is kept, since callbacks.hf_checkpointer.overwrite is false.")
        return
    with averaged_weights(engine):
        try:
            _write(engine, target, getattr(torch, settings.precision))
        except CheckpointError as error:
            log.warning(f"hf_checkpointer could not write {target}, and the run goes on: {error.__context__ or error}")


def check_hf_checkpointer(config: Config) -> None:
    if config.callbacks and (settings := config.callbacks.hf_checkpointer):
        nearest = next(filter(os.path.exists, _folder(settings, Clock(), config.run_name).absolute().parents))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise ConfigError("callbacks.hf_checkpointer.save_folder", f"nothing can be written in {nearest}.")
        replaced = _existing_folders(settings, config.run_name) if settings.overwrite else []
        for path in (*config.input_paths, str(config.save_folder)):
            if any(Path(path).expanduser().resolve().is_relative_to(each) for each in replaced):
                reason = f"its models could replace {path}, which this run needs. Choose another folder."
                raise ConfigError("callbacks.hf_checkpointer.save_folder", reason)


def _existing_folders(settings: HfCheckpointerConfig, run_name: str | None) -> list[Path]:
    """Those whose names some step could have."""
    pattern = _COUNTER.sub("\0", _pattern(settings)).format(run_name=run_name)
    return [Path(each).resolve() for each in glob.glob(glob.escape(pattern).replace("\0", "[0-9]*"))]  # noqa: PTH207


def _pattern(settings: HfCheckpointerConfig) -> str:
    return str(Path(settings.save_folder, "huggingface", settings.huggingface_folder_name).expanduser())


def _folder(settings: HfCheckpointerConfig, clock: Clock, run_name: str | None) -> Path:
    now = {"batch": clock.steps, "epoch": int(clock.epochs), "sample": clock.examples, "token": clock.tokens}
    return Path(_pattern(settings).format(**now, run_name=run_name))


def _write(engine: Engine, target: Path, dtype: torch.dtype | None) -> None:
    with write_folder(target, engine.world) as writer:
        scratch = writer.staging / "scratch"
        with writer.explaining_failure():
            module = engine.whole_module(scratch)
        with writer.together():
            if module:
                engine.setup.task.save(module, writer.staging, dtype)
                files.remove(scratch)
