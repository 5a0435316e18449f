"""Resolves the settings that a config leaves open. Each function returns a new config, and leaves its input as it is.

They are listed in the order in which a run calls them. The last result is `Plan.config`, which the task, the engine and
the loop all read, and which the run's config.yaml holds.
"""

import datetime
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llmfoundry.checkpoints import upgrade
from llmfoundry.checkpoints.format import STATE
from llmfoundry.checkpoints.resume import Start
from llmfoundry.checkpoints.run_folder import kept_start
from llmfoundry.checkpoints.store import CHECKPOINTS
from llmfoundry.config import Config
from llmfoundry.data.chat.named_templates import template_named
from llmfoundry.data.readers.sources import HfDataset, Source
from llmfoundry.data.rows.preprocessing import Preprocessed
from llmfoundry.distributed.world import World
from llmfoundry.models import hub, towers
from llmfoundry.models.identity import with_overrides_of_adapter
from llmfoundry.models.lora.adapter import settings_of_adapter
from llmfoundry.models.lora.stored import embedding_rows_of_adapter, is_for_text_class, tokenizer_of_adapter
from llmfoundry.preflight.data.untrained_tokens import with_tokens_of_checkpoint
from llmfoundry.storage.location import locate
from llmfoundry.utils.exceptions import RunFolderError
from llmfoundry.utils.key_names import user_key

_ROWS = "train_loader.dataset"


def with_run_name(config: Config, world: World) -> Config:
    """Resolves `run_name` and `save_folder`, each of which can follow from the other. All ranks get the same."""
    name, folder = config.run_name, config.save_folder or "runs/{run_name}"
    if "{run_name}" in folder:
        model = Path(config.model.pretrained_model_name_or_path).name
        name = name or world.from_main(f"{model}-{datetime.datetime.now():%Y%m%d-%H%M%S}")
        folder = folder.replace("{run_name}", name)
    if "\0" in folder:
        raise RunFolderError(f"{user_key('save_folder')} must not have a null character in it.")
    return config.with_changes({"run_name": name or locate(folder).resolve().name, "save_folder": folder})


def with_pins_of_checkpoint(config: Config, start: Start) -> Config:
    """Keeps what was chosen when the checkpoint's run first started, such as hub revisions and the template's date."""
    if not start.checkpoint:
        return config
    if start.continued:
        config = upgrade.with_defaults_of(start.continued, config)
    config, stored = upgrade.with_model_of(start.checkpoint, config), start.checkpoint.settings
    pins: dict[str, Any] = {"starting_checkpoint": _starting_checkpoint(config, start)}
    is_same_model = config.model.pretrained_model_name_or_path == stored["model.pretrained_model_name_or_path"]
    if is_same_model and not config.model.revision:
        pins["model.revision"] = stored["model.revision"]
    for key, frozen in config.objective.frozen_models.items():
        if frozen.pretrained_model_name_or_path == stored.get(f"{key}.pretrained_model_name_or_path"):
            pins[f"{key}.revision"] = frozen.revision or stored[f"{key}.revision"]
    for key, dataset in config.datasets.items():
        if (revision := stored.get(f"{key}.hf_kwargs.revision")) and dataset.hf_name == stored[f"{key}.hf_name"]:
            pins[f"{key}.hf_kwargs.revision"] = dataset.hf_kwargs.get("revision", revision)
    rows = config.train_loader.dataset
    is_same_data = (rows.path, rows.hf_name) == (stored.get(f"{_ROWS}.path"), stored.get(f"{_ROWS}.hf_name"))
    if "split_by" not in rows.model_fields_set and (start.continued or (is_same_data and not rows.parts)):
        # Another split would hold out rows that these weights were trained on.
        pins[f"{_ROWS}.split_by"] = stored[f"{_ROWS}.split_by"]
    if (date := stored["tokenizer.chat_template_date"]) and not config.tokenizer.chat_template_date:
        pins["tokenizer.chat_template_date"] = datetime.date.fromisoformat(date)
    return with_tokens_of_checkpoint(config.with_changes(pins), stored)


def _starting_checkpoint(config: Config, start: Start) -> str | None:
    assert start.checkpoint
    if start.takes_weights_only:
        return str(start.checkpoint.folder.resolve())
    stored = start.checkpoint.settings.get("starting_checkpoint")
    if stored and (kept := kept_start(start.checkpoint.folder.parent.parent)):
        return kept
    if not (stored and config.load_path and config.load_weights_only):
        return stored
    # The run that it started from may have moved, or have gone on since.
    folder = locate(config.load_path).resolve()
    names_a_checkpoint = folder.parent.name == CHECKPOINTS or (folder / STATE).exists()
    in_a_run = locate(stored).parent.name == CHECKPOINTS and not names_a_checkpoint
    return str(folder / CHECKPOINTS / locate(stored).name if in_a_run else folder)


def with_global_batch_size(config: Config, start: Start, world: World) -> Config:
    """Multiplies a per-rank batch size by the number of ranks. A resumed run keeps the global size it began with."""
    if not (per_rank := config.batch_size_per_rank or config.batch_tokens_per_rank):
        return config
    if start.continued:
        return with_examples_per_step(config, start.continued.settings["global_train_batch_size"])
    key = "global_train_batch_size" if config.batch_size_per_rank else "global_train_batch_tokens"
    return config.with_changes({key: math.ceil(round(per_rank * world.data_parallel.size, 6))})


def with_engine_defaults(config: Config, world: World) -> Config:
    """Resolves each `auto` for which DeepSpeed's config or ONNX Runtime leaves only one choice."""
    implied: dict[str, Any] = {}
    if config.deepspeed_config and (steps := config.deepspeed_config.gradient_accumulation_steps):
        implied["device_train_microbatch_size"] = max(
            1, config.global_train_batch_size // (steps * world.data_parallel.size)
        )
    if config.ort:
        implied |= {"precision": "fp32", "activation_checkpointing": False}
    return config.with_changes({key: value for key, value in implied.items() if getattr(config, key) == "auto"})


def with_dataset_revisions(config: Config, sources: Mapping[str, Source]) -> Config:
    """Pins each data set from the hub at the revision that was opened. `sources` are by their keys in the config."""
    pins = {}
    for key, source in sources.items():
        opened = source.source if isinstance(source, Preprocessed) else source
        if isinstance(opened, HfDataset) and opened.revision:
            pins[f"{key}.hf_kwargs.revision"] = opened.revision
    return config.with_changes(pins)


def with_pinned_model(config: Config) -> Config:
    return config.with_changes({"model": with_overrides_of_adapter(hub.pinned(config.model))})


def with_adapter_settings(config: Config, architecture: Any) -> Config:
    """Takes `peft_config`, added embedding rows and the tokenizer from the adapter that is trained further."""
    if not (adapter := config.model.pretrained_lora_id_or_path):
        return config
    changes: dict[str, Any] = {"model.peft_config": settings_of_adapter(config.model)}
    if embedding_rows_of_adapter(adapter) > architecture.get_text_config().vocab_size:
        changes["model.allow_embedding_resizing"] = True
    if not config.tokenizer.name:
        changes["tokenizer.name"] = tokenizer_of_adapter(adapter)
    return config.with_changes(changes)


def with_markers_of_template(config: Config, tokenizer: Any) -> Config:
    """Adds the markers of a named template that the tokenizer lacks, and rows for them unless the config says no."""
    named = template_named(config.tokenizer.chat_template) if config.task.is_causal else None
    if not (missing := [each for each in named.markers if each not in tokenizer.get_added_vocab()] if named else []):
        return config
    # The argument replaces the tokenizer's own list.
    special = [*map(str, tokenizer.extra_special_tokens), *missing]
    resizing = config.model.allow_embedding_resizing
    return config.with_changes(
        {
            "tokenizer.kwargs.extra_special_tokens": special,
            "model.allow_embedding_resizing": resizing
            if "allow_embedding_resizing" in config.model.model_fields_set
            else "auto",
        }
    )


def with_embedding_resizing(config: Config, architecture: Any, tokenizer: Any) -> Config:
    if config.model.allow_embedding_resizing != "auto":
        return config
    has_new_tokens = len(tokenizer) > architecture.get_text_config().vocab_size
    return config.with_changes({"model.allow_embedding_resizing": has_new_tokens})


def with_class_of_adapter(config: Config, architecture: Any) -> Config:
    """Builds the model in its text-only class if the adapter was made for that class, whose weight names differ."""
    adapter = config.model.pretrained_lora_id_or_path
    if adapter and config.task.is_causal and towers.has_text_only_class(architecture) and is_for_text_class(adapter):
        return config.with_changes({"is_stock_model": True})
    return config


def with_template(config: Config, tokenizer: Any, today: datetime.date) -> Config:
    """Pins the date that the chat template gets as today's, and replaces a template's name or file with its text."""
    written = config.tokenizer
    return config.with_changes(
        {
            "tokenizer.chat_template_date": written.chat_template_date or today,
            "tokenizer.chat_template": tokenizer.chat_template if written.chat_template else None,
        }
    )


def with_examples_per_step(config: Config, examples: int) -> Config:
    """Puts a number of examples in place of `global_train_batch_tokens`."""
    return config.with_changes({"global_train_batch_size": examples, "global_train_batch_tokens": None})
