"""What an eole YAML means in the run's own settings, and those settings in eole's words."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from llmfoundry.config.eole import VALIDATION, Recipe
from llmfoundry.utils.exceptions import ConfigError

MODEL_NAME = "eole's transformer"
OWN_KEYS = (
    "activation_checkpointing", "autoresume", "deepspeed_config", "dist_timeout", "early_stopping_patience",
    "fast_path", "fsdp_config", "keep_best", "ledger", "log_to_console", "loggers", "metadata", "progress_bar",
    "run_name", "save_overwrite",
)  # fmt: skip
"""What an eole YAML may have beside eole's keys."""

_ANY_NUMBER = 10**9
_IN_EOLE = {
    "device_eval_batch_size": "training.valid_batch_size",
    "device_train_microbatch_size": "training.batch_size",
    "load_path": "training.train_from",
    "load_weights_only: true": "training.reset_optim: all",
    "loggers.tensorboard": "tensorboard",
    "max_duration": "training.train_steps",
    "max_seq_len": "training.batch_size",
    "optimizer.lr": "training.learning_rate",
    "precision: amp_bf16": "training.compute_dtype: bf16",
    "save_folder": "training.model_path",
    "save_num_checkpoints_to_keep": "training.keep_checkpoint",
}


def is_eole(written: Mapping[Any, Any]) -> bool:
    return "train_loader" not in written and ("src_vocab" in written or "transforms_configs" in written)


def split_keys(written: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """eole's keys, and ours."""
    theirs = {key: value for key, value in written.items() if key not in OWN_KEYS}
    if isinstance(theirs.get("training"), dict) and (folder := theirs.pop("save_folder", None)):
        theirs["training"]["model_path"] = folder
    return theirs, {key: value for key, value in written.items() if key in OWN_KEYS}


def settings_for(recipe: Recipe, own: Mapping[str, Any]) -> dict[str, Any]:
    training = recipe.training
    paths = [path for each in recipe.data.values() for path in each.paths]
    clipping = {"gradient_clipping": {"clipping_threshold": training.max_grad_norm}}
    settings = {
        "task": "translation",
        "model": {"pretrained_model_name_or_path": MODEL_NAME, "pretrained": False},
        "train_loader": {"dataset": {"path": paths or "-", "on_bad_rows": recipe.on_bad_rows}},
        "seed": recipe.seed if recipe.seed >= 0 else None,
        "max_duration": f"{training.train_steps}ba",
        # The loader's batches are the micro-batches.
        "device_train_microbatch_size": _ANY_NUMBER,
        "precision": training.compute_dtype,
        "optimizer": {
            "name": "adamw",
            "lr": training.learning_rate,
            "betas": [training.adam_beta1, training.adam_beta2],
            "eps": training.adam_eps,
            "weight_decay": training.weight_decay,
        },
        "algorithms": clipping if training.max_grad_norm else {},
        "device_eval_batch_size": training.valid_batch_size if VALIDATION in recipe.data else None,
        "eval_interval": f"{training.valid_steps}ba" if VALIDATION in recipe.data else None,
        "console_log_interval": f"{recipe.report_every}ba",
        "save_folder": training.model_path,
        "save_interval": f"{training.save_checkpoint_steps}ba",
        "save_num_checkpoints_to_keep": training.keep_checkpoint,
        **own,
    }
    if training.train_from and not weights_folder(recipe):
        settings |= {"load_path": training.train_from, "load_weights_only": training.reset_optim == "all"}
    if recipe.tensorboard and isinstance(loggers := own.get("loggers") or {}, Mapping):
        settings["loggers"] = {"tensorboard": {"log_dir": recipe.tensorboard_log_dir}, **loggers}
    return settings


def anchor_paths(recipe: Recipe, anchored: Callable[[str], str]) -> None:
    pieces = recipe.transforms_configs.sentencepiece
    for section in (recipe, recipe.training, pieces, *recipe.data.values()):
        for key, path in section:
            if path and re.fullmatch(r"path_.*|.*_subword_model|(src|tgt)_vocab|train_from", key):
                setattr(section, key, anchored(path))


def weights_folder(recipe: Recipe) -> Path | None:
    """`train_from`, where it holds weights alone: a checkpoint of eole's, or a run's final/."""
    folder = recipe.training.train_from
    return Path(folder) if folder and any(Path(folder).glob("model*.safetensors")) else None


def conflicts(recipe: Recipe) -> Iterator[ConfigError]:
    if not recipe.training_corpora:
        yield ConfigError("data", f"it needs a corpus to train on, beside {VALIDATION}.")
    for side in ("src",) if recipe.share_vocab else ("src", "tgt"):
        vocabulary, model, _ = recipe.vocabulary_of(side)
        if not vocabulary:
            yield ConfigError(f"{side}_vocab", "this key is required, unless share_vocab is true.")
        if recipe.uses_sentencepiece and not model:
            key = f"transforms_configs.sentencepiece.{side}_subword_model"
            yield ConfigError(key, "name the file. If it does not exist, it is trained.")
    if recipe.model.share_embeddings and not recipe.share_vocab:
        yield ConfigError("model.share_embeddings", "one table needs share_vocab: true.")
    if weights_folder(recipe) and recipe.training.reset_optim != "all":
        reason = "only its weights can be read, since eole's optimizer.pt is a pickle. Set training.reset_optim: all."
        yield ConfigError("training.train_from", reason)


def idle_keys(recipe: Recipe) -> Iterator[str]:
    """Those that other keys leave without effect."""
    training, transforms = recipe.training, recipe.transforms_configs
    filters = any(recipe.applies("filtertoolong", corpus) for corpus in recipe.data.values())
    is_scored, is_xavier = any(each.path_sco for each in recipe.data.values()), training.param_init_method != "uniform"
    is_other_size = recipe.share_vocab and recipe.tgt_vocab_size != recipe.src_vocab_size
    pieces = transforms.sentencepiece
    is_other_model = recipe.share_vocab and pieces.tgt_subword_model != pieces.src_subword_model
    cases: list[tuple[BaseModel, str, str, bool, str]] = [
        (recipe, "", "tgt_vocab_size", is_other_size, "share_vocab is true"),
        (recipe, "", "tgt_vocab", recipe.share_vocab and recipe.tgt_vocab != recipe.src_vocab, "share_vocab is true"),
        (recipe, "", "valid_metrics", VALIDATION not in recipe.data, f"data has no {VALIDATION}"),
        (training, "training.", "valid_steps", VALIDATION not in recipe.data, f"data has no {VALIDATION}"),
        (training, "training.", "warmup_steps", training.decay_method != "noam", "decay_method is not noam"),
        (training, "training.", "average_every", not training.average_decay, "average_decay is 0"),
        (pieces, "transforms_configs.sentencepiece.", "tgt_subword_model", is_other_model, "share_vocab is true"),
        (training, "training.", "param_init", is_xavier, "it is for the uniform method"),
        (training, "training.", "score_threshold", not is_scored, "no corpus has path_sco"),
        (transforms, "transforms_configs.", "sentencepiece", not recipe.uses_sentencepiece, "it is not in transforms"),
        (transforms, "transforms_configs.", "filtertoolong", not filters, "it is not in transforms"),
    ]
    if validation := recipe.data.get(VALIDATION):
        cases.append((validation, f"data.{VALIDATION}.", "weight", validation.weight != 1, "it is not trained"))
    if training.train_from:
        yield "src_vocab, tgt_vocab, their sizes, and any subword model it has (training.train_from brings its own)"
    for section, prefix, key, is_idle, reason in cases:
        if is_idle and key in section.model_fields_set:
            yield f"{prefix}{key} ({reason})"


def in_terms_of_eole(text: str) -> str:
    return re.sub(rf"(?<![\w./])({'|'.join(map(re.escape, _IN_EOLE))})\b", lambda found: _IN_EOLE[found[0]], text)


def with_variables(value: Any) -> Any:
    """`$NAME` comes from the environment."""
    if isinstance(value, dict):
        return {key: with_variables(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(with_variables, value)]
    return os.path.expandvars(value) if isinstance(value, str) else value
