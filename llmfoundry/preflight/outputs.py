"""Checks what a run writes outside its own folder: to trackers, and through `hf_checkpointer`."""

import glob
import os
import re
from pathlib import Path

from llmfoundry.config import Config
from llmfoundry.config.duration import Clock
from llmfoundry.config.outputs import HfCheckpointerConfig
from llmfoundry.utils.exceptions import ConfigError
from llmfoundry.utils.extras import require
from llmfoundry.utils.key_names import user_key
from llmfoundry.utils.object_store import Url

_COUNTER = re.compile(r"\{(batch|epoch|sample|token)\b[^}]*}")


def check_trackers(config: Config) -> None:
    for name, settings in config.loggers or ():
        if settings:
            require(name, user_key(f"loggers.{name}"))


def check_hf_checkpointer(config: Config) -> None:
    if not (config.callbacks and (settings := config.callbacks.hf_checkpointer)):
        return
    key, first = "callbacks.hf_checkpointer.save_folder", settings.folder_at(Clock(), config.run_name)
    if isinstance(first, Url):
        try:
            first.parent.check_writable()
        except OSError as error:
            raise ConfigError(key, f"nothing can be written in {first.parent}: {error.strerror}.") from None
        return
    nearest = next(filter(os.path.exists, first.absolute().parents))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise ConfigError(key, f"nothing can be written in {nearest}.")
    replaced = _existing_folders(settings, config.run_name) if settings.overwrite else []
    for path in (*config.input_paths, str(config.save_folder)):
        if any(Path(path).expanduser().resolve().is_relative_to(each) for each in replaced):
            raise ConfigError(key, f"its models could replace {path}, which this run needs. Choose another folder.")


def _existing_folders(settings: HfCheckpointerConfig, run_name: str | None) -> list[Path]:
    """Returns the existing folders whose names some step of this run could have."""
    pattern = _COUNTER.sub("\0", settings.folder_pattern).format(run_name=run_name)
    return [Path(each).resolve() for each in glob.glob(glob.escape(pattern).replace("\0", "[0-9]*"))]  # noqa: PTH207
