"""The one module that knows how release 0.1 behaved. It restates what that release stored in today's terms.

Each default that has changed has a key, one value of which gives the old result. A run that began under the old
defaults gets those values wherever its file is silent, and from then on its config.yaml has them written out.
"""

import fnmatch
import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmfoundry.checkpoints.run_folder import FINAL, REPORT
from llmfoundry.checkpoints.store import (
    CHECKPOINTS,
    VALIDATION_DIGEST,
    VALIDATION_EXAMPLES,
    VALIDATION_LABEL,
    Checkpoint,
    Checkpoints,
    find_checkpoint,
)
from llmfoundry.checkpoints.stored_config import CONFIG, run_folder_version
from llmfoundry.config import Config, load_config
from llmfoundry.config.front_ends.axolotl_templates import TEMPLATES
from llmfoundry.config.front_ends.eole import of_model_and_training
from llmfoundry.config.front_ends.eole_schema import Model, Training
from llmfoundry.config.resume import flatten, is_under, section_of
from llmfoundry.config.schema.data import FormatConfig, SourceConfig
from llmfoundry.config.schema.model import ModelConfig
from llmfoundry.config.schema.optimization import ParamGroup
from llmfoundry.data.readers.files import find_files
from llmfoundry.data.readers.reader import is_undecoded
from llmfoundry.data.readers.text import read_lines
from llmfoundry.models.hub import load_architecture, tokenizer_digest
from llmfoundry.models.identity import ARCHITECTURE, WEIGHTS, adapter_file
from llmfoundry.models.overrides import idle_rope_keys
from llmfoundry.storage.location import Location, Url, locate, read_range, sizes_in
from llmfoundry.tasks.task import Task
from llmfoundry.utils.exceptions import UserError
from llmfoundry.utils.secrets import redact_settings

_OLD_DEFAULTS = 1
_OVERRIDES, _TOKEN_ROWS = "model.config_overrides", "model.peft_config.trainable_token_indices"
# None stands for a key that 0.1 had too, so that the run has stored its value.
_OF_RUN: dict[str, Any] = {
    "algorithms.gradient_clipping": None,
    "keep_best": None,
    "max_seq_len": None,
    "task.max_new_tokens": None,
    "train_loader.dataset.split_by": "row",
    "train_loader.dataset.on_overlap": "keep",
}
_OF_ROWS: dict[str, Any] = {"on_too_long": None, "ignore_keys": ["*"], "verbatim": True, "on_lost_text": "train"}
_OF_FILES: dict[str, Any] = {"cells": "stored", "quoting": True, "keep_totals": True, "subfolders": False}
_PADDED_TYPES = "idefics3", "qwen2_5_vl", "qwen2_vl", "qwen3_vl_moe", "smolvlm"
_UNFUSED_TYPES = "qwen3_5", "qwen3_next", "qwen3_vl"
_SAMPLES, _SAMPLE_BYTES = 64, 4096


def of_stored_file(config: Config) -> Config:
    """Returns `config` with the old defaults written out, if it was read from a config.yaml that 0.1 wrote."""
    file = config.origin.file
    if not file or run_folder_version(file) != _OLD_DEFAULTS:
        return config
    old = _old_values(config, file.parent, "objective" in config.model_fields_set)
    if config.load_path and config.load_weights_only:
        config = config.with_changes({"starting_checkpoint": config.load_path})
    return _filled_in(config, {key: value for key, value in old if value is not None})


def of_run(config: Config) -> Config:
    """Returns the stored config of a run that is used, and not trained again, as that run had it."""
    config = of_stored_file(config)
    return _with_tokenizer_of_base(config) if config.model.pretrained_lora_id_or_path else config


def of_checkpoint(checkpoint: Checkpoint, config: Config) -> Checkpoint:
    """Returns the checkpoint with its settings in today's keys. `config` is that of the run which opens it."""
    if "defaults_version" in checkpoint.settings:
        return checkpoint
    stored = redact_settings(_with_translator(checkpoint.settings))
    old = _old_values(config, checkpoint.folder.parent.parent, "objective.name" in stored)
    settings = stored | {key: value for key, value in old if value is not None and stored.get(key) is None}
    model = config.model.with_changes({"config_overrides": section_of(stored, _OVERRIDES)})
    settings = {key: value for key, value in settings.items() if not is_under(key, _OVERRIDES)}
    settings |= dict(flatten(_overrides_as_applied(model), _OVERRIDES))
    settings |= {"defaults_version": _OLD_DEFAULTS, "is_stock_model": settings.pop("model_as_first_release", True)}
    if stored["load_path"] and stored["load_weights_only"]:
        # A run folder stood for its newest checkpoint, whichever its final/ held.
        path = config.load_path if config.load_path and config.load_weights_only else stored["load_path"]
        with suppress(UserError):
            path = str(found.folder) if (found := find_checkpoint(locate(path))) else path
        settings["starting_checkpoint"] = path
    return replace(checkpoint, settings=settings)


def with_defaults_of(checkpoint: Checkpoint, config: Config) -> Config:
    """Returns the config of a run that continues `checkpoint`, with the defaults under which that run began."""
    config = config.with_changes(_for_the_same_dropout(checkpoint.settings, config))
    if checkpoint.settings["model.pretrained_lora_id_or_path"] and not checkpoint.settings["tokenizer.name"]:
        config = _with_tokenizer_of_base(config)
    if checkpoint.settings["defaults_version"] != _OLD_DEFAULTS:
        return config
    keys = dict(_old_values(config)).keys() & checkpoint.settings.keys()
    config = _filled_in(config, {key: checkpoint.settings[key] for key in keys})
    # 0.1 took the tokenizer's own template for each of axolotl's names.
    if config.tokenizer.chat_template in TEMPLATES.values() and not checkpoint.settings["tokenizer.chat_template"]:
        config = config.with_changes({"tokenizer.chat_template": None})
    config = config.with_origin(replace(config.origin, check_own_template=None))
    return config.with_changes(dict(_as_converted(checkpoint.settings, config))) if config.origin.key_names else config


def with_model_of(checkpoint: Checkpoint, config: Config) -> Config:
    """Returns a config whose model takes all weights of `checkpoint`, which has been through `of_checkpoint`.

    Unless a run was sharded, 0.1 also trained and stored the weights that the model's class freezes.
    """
    is_stock, names = checkpoint.settings["is_stock_model"], frozenset(checkpoint.weight_shapes())
    return config.with_changes({"is_stock_model": is_stock, "stored_weights": names})


def with_overrides_of_adapter(config: Config) -> Config:
    """Adds the `config_overrides` of an adapter that 0.1 trained. Only the config.yaml of its run has them."""
    adapter = config.model.pretrained_lora_id_or_path
    if not adapter or config.defaults_version == _OLD_DEFAULTS:
        return config
    with suppress(OSError, UserError, StopIteration):
        folder = Path(adapter).resolve()
        file = next(each.parent / CONFIG for each in (folder, folder.parent) if each.name == FINAL)
        if run_folder_version(file) == _OLD_DEFAULTS:
            stored = _overrides_as_applied(load_config(file, is_for_training=False).model)
            return config.with_changes({_OVERRIDES: stored | config.model.config_overrides})
    return config


def with_digests(checkpoint: Checkpoint, task: Task, now: Mapping[str, Any]) -> Checkpoint:
    """Returns the checkpoint with today's digest of each thing that is as it was. `now` has the run's settings."""
    config, stored = task.config, checkpoint.settings
    if ARCHITECTURE in stored:
        return checkpoint
    settings = digests(stored, config, now)
    if config.is_chunked:
        # Under HF_HUB_OFFLINE, the same tokenizer had another digest.
        encoder = task.record_encoder(config.train_loader.dataset)
        if stored["tokens"] == encoder.digest(tokenizer_digest(task.tokenizer, as_offline=True)):
            settings["tokens"] = now["tokens"]
    if VALIDATION_DIGEST in now.keys() - stored.keys():
        # The earliest checkpoints know their validation set only by its label and its size.
        size = checkpoint.state.metrics.get(f"{now[VALIDATION_LABEL]}/examples")
        settings[VALIDATION_DIGEST] = now[VALIDATION_DIGEST] if size == now[VALIDATION_EXAMPLES] else None
    return replace(checkpoint, settings=settings)


def digests(stored: Mapping[str, Any], config: Config, now: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `stored` with the digests of `now` for the models that are as they were, as far as 0.1 could tell."""
    upgraded = dict(stored)
    if ARCHITECTURE in stored or ARCHITECTURE not in now:
        return upgraded
    upgraded[ARCHITECTURE] = now[ARCHITECTURE]
    if stored.get(WEIGHTS) == _sampled_weights(config.model):
        upgraded[WEIGHTS] = now[WEIGHTS]
    if "reference" in now and stored.get("reference") == _sampled_reference(config):
        upgraded["reference"] = now["reference"]
    return upgraded


def final_step(config: Config, folder: Location, metrics: list[dict[str, Any]]) -> int:
    """Returns the step whose weights final/ holds, in a run folder that has no record of it."""
    if config.keep_best and (best := Checkpoints(folder / CHECKPOINTS).best()):
        return best.state.clock.steps
    evaluations = [line for line in metrics if "eval" in line and line["step"]]
    if config.keep_best and evaluations:
        judged = (line for line in evaluations if line["eval"] == evaluations[0]["eval"])
        return min(judged, key=lambda line: line["loss"])["step"]
    return metrics[-1]["step"] if metrics else 0


def _for_the_same_dropout(stored: Mapping[str, Any], config: Config) -> dict[str, bool]:
    """Returns what keeps a run on the path that it began on. One that skips more tokens would draw other masks."""
    if "keeps_padding" in stored:
        return {key: stored.get(key, False) for key in ("keeps_padding", "keeps_stock_layers")}
    types = set()
    # A model that cannot be read is reported when the run opens it.
    with suppress(UserError):
        types = {load_architecture(each).model_type for each in config.models.values() if config.task.is_causal}
    return {
        "keeps_padding": not config.task.is_causal or not types.isdisjoint(_PADDED_TYPES),
        "keeps_stock_layers": any(each.startswith(_UNFUSED_TYPES) for each in types),
    }


def _with_tokenizer_of_base(config: Config) -> Config:
    """Fills in the base model's tokenizer where none is named, since 0.1 never took that of an adapter."""
    return config.with_changes({"tokenizer.name": config.tokenizer.name or config.model.pretrained_model_name_or_path})


def _with_translator(stored: dict[str, Any]) -> dict[str, Any]:
    """For a translator, 0.1 stored eole's own sections, and the corpora's weights as text."""
    if "corpus_weights" not in stored:
        return stored
    model = Model.model_validate(section_of(stored, "eole_model"))
    training = Training.model_validate(section_of(stored, "training"))
    sections = of_model_and_training(model, training)
    sections["translator"]["corpora"] = [{"weight": int(each)} for each in stored["corpus_weights"].split()]
    replaced = ("eole_model", "training", "corpus_weights", "averages_weights")
    kept = {key: value for key, value in stored.items() if key.partition(".")[0] not in replaced}
    return kept | dict(flatten(sections))


def _filled_in(config: Config, values: Mapping[str, Any]) -> Config:
    changes = {key: value for key, value in values.items() if not _is_written(config, key)}
    changes |= {_OVERRIDES: _overrides_as_applied(config.model), "defaults_version": _OLD_DEFAULTS}
    return config.with_changes(changes)


def _old_values(config: Config, folder: Location | None = None, knew_splits: bool = True) -> Iterator[tuple[str, Any]]:
    """Yields each key whose default has changed, with its old value. Some of those are in the run's `folder`.

    The earliest runs, which have no `objective`, knew no splits and trained all the files of a folder.
    """
    report: dict[str, Any] = {}
    with suppress(OSError, ValueError):
        report = json.loads((folder / REPORT).read_bytes()) if folder else {}
    yield from _OF_RUN.items()
    yield from ((f"{key}.inherit", False) for key in config.eval_loaders)
    if config.objective.name == "simpo":
        yield "objective.sft_weight", 0.0
    if "labels" in config.task.KEYS[config.task.name]:
        yield "task.labels", report.get("plan", {}).get("labels")
    if config.model.has_adapter and config.task.is_causal:
        yield _TOKEN_ROWS, []
    for key in {*config.datasets, *(f"{loader}.dataset" for loader in config.loaders)}:
        yield from ((f"{key}.{name}", value) for name, value in _OF_ROWS.items())
    for key, dataset in config.datasets.items():
        if not getattr(dataset, "root_dir", None):
            values = _OF_FILES | {"split_by_name": knew_splits, "encoding": _guessed_encoding(dataset, report)}
            yield from ((f"{key}.{name}", value) for name, value in values.items())


def _as_converted(stored: Mapping[str, Any], config: Config) -> Iterator[tuple[str, Any]]:
    """Yields the stored values of the keys that another tool's file is now converted to in another way."""
    keys = [f"{key}.system_prompt" for key in config.datasets]
    if "sft_weight" in type(config.objective).model_fields:
        keys.append("objective.sft_weight")
    yield from ((key, stored[key]) for key in keys if key in stored)
    if config.model.peft_config and stored.get(key := "model.peft_config.target_modules") == "all-linear":
        yield key, stored[key]
    yield (key := "optimizer.param_groups"), [ParamGroup(**each) for each in section_of(stored, key).values()]


def _is_written(config: Config, key: str) -> bool:
    *path, name = key.split(".")
    sections: list[Any] = [config]
    for part in path:
        sections.append(sections[-1][int(part)] if part.isdigit() else getattr(sections[-1], part))
    if sections[-1] is None:
        # An adapter that is trained further has its own peft_config.
        return True
    # A part takes its format from the data set around it.
    owners = [each for each in sections if isinstance(each, FormatConfig)] or sections[-1:]
    return any(name in each.model_fields_set for each in owners)


def _overrides_as_applied(model: ModelConfig) -> dict[str, Any]:
    """Returns overrides that build the model which 0.1 built, by setting them on the finished config."""

    def built_with(overrides: Mapping[str, Any]) -> Any:
        return load_architecture(model.with_changes({"config_overrides": overrides}))

    # Of the two spellings of RoPE's type, only `rope_type` was read.
    overrides = _without_rope_keys(model.config_overrides, ["type"])
    if not overrides:
        return overrides
    # A model that cannot be read is reported when the run opens it.
    with suppress(UserError):
        then = built_with({})
        overrides = _without_rope_keys(overrides, idle_rope_keys(built_with(overrides), then))
        _set_attributes(then, overrides)
        return _with_differences(overrides, then.to_dict(), built_with(overrides).to_dict())
    return overrides


def _without_rope_keys(section: Any, keys: Collection[str], name: str = "") -> Any:
    if not isinstance(section, dict):
        return section
    removed = keys if name in ("rope_scaling", "rope_parameters") else ()
    return {key: _without_rope_keys(value, keys, key) for key, value in section.items() if key not in removed}


def _set_attributes(architecture: Any, overrides: Mapping[str, Any]) -> None:
    for key, value in overrides.items():
        current = getattr(architecture, key, None)
        if isinstance(value, dict) and key in architecture.sub_configs:
            _set_attributes(current, value)
        else:
            merges = isinstance(value, dict) and isinstance(current, dict)
            setattr(architecture, key, {**current, **value} if merges else value)  # type: ignore[dict-item]


def _with_differences(overrides: Mapping[str, Any], then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `overrides` with those values of `then` that `now` does not have."""
    completed = dict(overrides)
    for key, value in then.items():
        if isinstance(value, dict) and isinstance(now.get(key), dict):
            if inner := _with_differences(overrides.get(key, {}), value, now[key]):
                completed[key] = inner
        elif value != now.get(key):
            completed[key] = value
    return completed


def _guessed_encoding(dataset: SourceConfig, report: Mapping[str, Any]) -> str | None:
    """0.1 guessed for each file. It named its guess in a warning, unless a mark at the file's start showed it."""
    guesses = {
        Path(warning["file"]).name: guess[1]
        for warning in report.get("warnings", ())
        if (guess := re.match(r"The file is read as (\S+)\. If", warning["message"]))
    }
    with suppress(OSError, UserError, IndexError):
        files = find_files(dataset.paths or _local_files_of_hf(dataset))
        guessed = [guesses[name] for file in files if (name := Path(file).name) in guesses]
        # One encoding would garble the files in UTF-8. Without it, the others get an error that names them.
        if guessed and not any(map(_has_letters_of_utf8, files)):
            return guessed[0]
        marked = json.detect_encoding(read_range(locate(files[0]), 0, 4))
        return marked if marked in ("utf-16", "utf-32") else None
    return None


def _local_files_of_hf(dataset: SourceConfig) -> list[str]:
    named = [dataset.hf_name, *(value for _, value in flatten(dataset.hf_kwargs))]
    paths = (path for each in named for path in (each if isinstance(each, list) else [each]))
    return [path for path in paths if isinstance(path, str) and ("*" in path or Path(path).exists())]


def _has_letters_of_utf8(file: str) -> bool:
    first = next((line for line in read_lines(file) if not line.isascii()), None)
    return first is not None and not is_undecoded(first)


def _sampled_weights(model: ModelConfig) -> str:
    if not model.pretrained or not Path(model.pretrained_model_name_or_path).is_dir():
        return str(model.revision if model.pretrained else "random")
    pattern = "model*.safetensors" if model.use_safetensors else "pytorch_model*.bin"
    return _sampled(Path(model.pretrained_model_name_or_path), pattern)


def _sampled_reference(config: Config) -> str:
    for frozen in config.objective.frozen_models.values():
        return f"{_sampled_weights(frozen.as_model)} {frozen.load_in_4bit}"
    digest = hashlib.sha256(f"{_sampled_weights(config.model)} {config.seed}".encode())
    if adapter := config.model.pretrained_lora_id_or_path:
        file = adapter_file(adapter)
        digest.update(_sampled(file.parent, file.name).encode())
    if config.starting_checkpoint and (checkpoint := find_checkpoint(locate(config.starting_checkpoint))):
        digest.update(_sampled(checkpoint.folder, "*.safetensors").encode())
    return digest.hexdigest()


def _sampled(folder: Location, pattern: str) -> str:
    digest = hashlib.sha256()
    sizes = sizes_in(folder) if isinstance(folder, Url) else {f.name: f.stat().st_size for f in folder.glob(pattern)}
    for name in sorted(fnmatch.filter(sizes, pattern)):
        for start in (sample * sizes[name] // _SAMPLES for sample in range(_SAMPLES)):
            digest.update(read_range(folder / name, start, start + _SAMPLE_BYTES))
    return digest.hexdigest()
