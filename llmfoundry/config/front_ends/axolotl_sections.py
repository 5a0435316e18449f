"""Converts the parts of an axolotl YAML that are not about data. A value of None leaves our default in place."""

import json
import math
import re
from pathlib import Path
from typing import Any

from llmfoundry.config.front_ends.axolotl_schema import QUANTIZED_ADAMW, AxolotlFile, Fsdp
from llmfoundry.config.front_ends.axolotl_templates import chat_template
from llmfoundry.config.origin import anchored

LORA_KEYS = {
    "r": "lora_r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "target_modules": "lora_target_modules",
    "target_parameters": "lora_target_parameters",
    "modules_to_save": "lora_modules_to_save",
    "rank_pattern": "lora_rank_pattern",
    "alpha_pattern": "lora_alpha_pattern",
    "use_dora": "peft_use_dora",
    "use_rslora": "peft_use_rslora",
    "init_lora_weights": "peft_init_lora_weights",
    "layers_to_transform": "peft_layers_to_transform",
    "layers_pattern": "peft_layers_pattern",
    "trainable_token_indices": "peft_trainable_token_indices",
    "ensure_weight_tying": "peft_ensure_weight_tying",
}
OBJECTIVE_KEYS = {
    "dpo": {"label_smoothing": "dpo_label_smoothing", "sft_weight": "rpo_alpha"},
    "kto": {"desirable_weight": "kto_desirable_weight", "undesirable_weight": "kto_undesirable_weight"},
    "orpo": {},
    "simpo": {"gamma": "simpo_gamma", "sft_weight": "cpo_alpha"},
}
GRPO_KEYS = (
    "reward_funcs", "reward_weights", "scale_rewards", "num_generations", "max_completion_length", "temperature",
    "top_p", "top_k", "min_p", "loss_type", "importance_sampling_level", "epsilon", "epsilon_high", "num_iterations",
    "mask_truncated_completions",
)  # fmt: skip
"""These have the same names under `trl` as under `objective`."""

_SCHEDULES = {"cosine": "cosine_with_warmup", "linear": "linear_decay_with_warmup"}
_EMBEDDINGS = r"embed_tokens|lm_head|lora_embedding_|modules_to_save\.default\.weight$|trainable_tokens_delta"
_BIASES_AND_NORMS = r"bias$|norm|\.ln_"
_TOWER, _PROJECTOR = re.compile("vision|visual"), re.compile("projector|connector|merger|embed_vision")
_EXCLUSION = re.compile(r"\(\?<?![^)]*\)")
_OWN_DEEPSPEED_FILE = re.compile(r"zero([123])(_bf16|_torch_compile)?(?:_cpuoffload_(all|params))?\.json")
# DeepSpeed reads these with and without the prefix `stage3_`.
_STAGE3_KEYS = "max_live_parameters", "max_reuse_distance", "gather_16bit_weights_on_model_save"


def model(file: AxolotlFile) -> dict[str, Any]:
    adds_tokens = bool(file.special_tokens.model_fields_set or file.tokens or file.tokenizer_config)
    return {
        "pretrained_model_name_or_path": file.base_model,
        "config_path": file.base_model_config if file.base_model_config != file.base_model else None,
        "revision": file.revision_of_model or file.model_revision,
        "config_overrides": file.overrides_of_model_config,
        "trust_remote_code": file.trust_remote_code,
        "pretrained": not file.reinit_weights,
        "load_in_4bit": file.load_in_4bit or (file.adapter == "qlora" and not file.load_in_8bit),
        "load_in_8bit": file.load_in_8bit,
        "allow_embedding_resizing": "auto" if adds_tokens else None,
        "peft_config": _lora(file) if file.adapter else None,
        "pretrained_lora_id_or_path": file.lora_model_dir if file.adapter else None,
    }


def _lora(file: AxolotlFile) -> dict[str, Any]:
    settings = {ours: getattr(file, theirs) for ours, theirs in LORA_KEYS.items()}
    if file.lora_target_linear:
        # In a list, all-linear leaves fused experts to the names beside it.
        settings["target_modules"] = ["all-linear", *file.named_lora_targets]
    elif not file.lora_target_modules:
        settings["target_modules"] = [] if file.lora_target_parameters else "usual"
    if not (file.fix_untrained_tokens or file.lora_model_dir):
        settings["trainable_token_indices"] = file.peft_trainable_token_indices or []
    return settings


def tokenizer(file: AxolotlFile) -> dict[str, Any]:
    arguments = file.special_tokens.model_dump(exclude={"additional_special_tokens"}, exclude_none=True)
    if added := file.special_tokens.additional_special_tokens:
        arguments["extra_special_tokens"] = added
    if file.tokenizer_legacy is not None:
        arguments["legacy"] = file.tokenizer_legacy
    return {
        "name": file.tokenizer_config,
        "kwargs": arguments,
        "added_tokens": file.tokens,
        "chat_template": chat_template(file),
        "chat_template_kwargs": (file.is_grpo and file.trl.chat_template_kwargs) or file.chat_template_kwargs,
    }


def processor(file: AxolotlFile) -> dict[str, Any]:
    side = math.isqrt(math.prod(file.image_size)) if isinstance(file.image_size, list) else file.image_size
    return {"kwargs": file.processor_kwargs, "image_size": side}


def trained_vision(file: AxolotlFile) -> bool | str:
    """Returns `model.train_vision` for a run on images. axolotl freezes nothing unless the file says so."""
    if file.freeze_mm_modules:
        return False
    if file.lora_target_linear if file.adapter else not file.unfrozen_parameters:
        return True
    names = [*file.named_lora_targets, *(file.lora_modules_to_save or ())] if file.adapter else file.unfrozen_parameters
    # A pattern may name the tower in order to leave it out.
    names = [_EXCLUSION.sub("", name) for name in names or ()]
    if any(_TOWER.search(name) and not _PROJECTOR.search(name) for name in names):
        return True
    return "projector" if any(map(_PROJECTOR.search, names)) else False


def objective(file: AxolotlFile, folder: Path) -> dict[str, Any]:
    if not file.rl:
        return {"name": "sft"}
    if file.is_grpo:
        rewards = [code_named(each, folder) for each in file.trl.reward_funcs or ()]
        beta = file.rl_beta if file.trl.beta is None else file.trl.beta
        return {"name": "grpo", **file.trl.model_dump(include={*GRPO_KEYS}), "reward_funcs": rewards, "beta": beta}
    name = "dpo" if file.rl == "ipo" else file.rl
    settings = {ours: getattr(file, theirs) for ours, theirs in OBJECTIVE_KEYS[name].items()}
    if name == "dpo" and (file.rl == "ipo" or file.dpo_loss_type == ["ipo"]):
        settings["loss"] = "ipo"
    return {"name": name, "beta": file.trl.beta or file.rl_beta or file.dpo_beta or file.orpo_alpha or 0.1, **settings}


def code_named(name: str, folder: Path) -> str:
    """Converts `module.function`. Any other name is one of ours, or that of a classifier."""
    module, _, function = name.rpartition(".")
    if Path(place := anchored(name, folder)).is_dir() or not (module and all(map(str.isidentifier, name.split(".")))):
        return place
    file = anchored(f"{module.replace('.', '/')}.py", folder)
    # A module of a package is imported, since it may import others of that package.
    is_in_a_package = "." in module and Path(module.partition(".")[0]).is_dir()
    return f"{file if Path(file).exists() and not is_in_a_package else module}:{function}"


def optimization(file: AxolotlFile) -> dict[str, Any]:
    clipping = {"gradient_clipping": {"clipping_threshold": file.max_grad_norm}}
    return {
        "optimizer": {
            "name": optimizer_name(file),
            "lr": file.learning_rate,
            "betas": [file.adam_beta1, file.adam_beta2],
            "eps": file.adam_epsilon,
            "weight_decay": file.weight_decay,
            "loraplus_lr_ratio": file.loraplus_lr_ratio if file.adapter else None,
            "param_groups": _parameter_groups(file),
            "disable_grad": [_all_but(file.unfrozen_parameters or [])] if freezes_by_name(file) else None,
        },
        "algorithms": clipping if file.max_grad_norm else {},
        "scheduler": {
            "name": _SCHEDULES.get(file.lr_scheduler, "constant_with_warmup"),
            "t_warmup": _warmup(file),
            "alpha_f": file.cosine_min_lr_ratio if file.lr_scheduler == "cosine" else None,
        },
    }


def optimizer_name(file: AxolotlFile) -> str:
    if file.optimizer in QUANTIZED_ADAMW and (file.is_quantized or not file.deepspeed):
        return "adamw_8bit"
    return "muon" if file.optimizer == "muon" else "adamw"


def freezes_by_name(file: AxolotlFile) -> bool:
    return bool(file.unfrozen_parameters) and not file.adapter


def trains_embeddings(file: AxolotlFile) -> bool:
    """Whether axolotl's group for `embedding_lr` can have any parameter."""
    is_adapted = re.search(_EMBEDDINGS, " ".join(file.named_lora_targets))
    return bool(not file.adapter or is_adapted or file.lora_modules_to_save or file.peft_trainable_token_indices)


def _parameter_groups(file: AxolotlFile) -> list[dict[str, Any]]:
    groups: list[dict[str, Any]] = []
    lr = (file.embedding_lr_scale or 0) * (file.learning_rate or 0) or file.embedding_lr
    if lr and trains_embeddings(file):
        groups.append({"param_str_match": _EMBEDDINGS, "lr": lr, "weight_decay": 0.0})
    elif file.adapter and file.loraplus_lr_ratio and "embed_tokens" in file.named_lora_targets:
        groups.append({"param_str_match": r"\.lora_embedding_", "lr": file.loraplus_lr_embedding})
    if file.weight_decay and not (file.adapter or file.unfrozen_parameters):
        # transformers' Trainer decays neither, and with groups of its own axolotl spares the embeddings too.
        undecayed = f"{_BIASES_AND_NORMS}|{_EMBEDDINGS}" if file.lr_groups else _BIASES_AND_NORMS
        groups.append({"param_str_match": undecayed, "weight_decay": 0.0})
    groups += [{"param_str_match": "|".join(map(re.escape, each.modules)), "lr": each.lr} for each in file.lr_groups]
    return groups


def _all_but(patterns: list[str]) -> str:
    """Returns a regular expression for the parameters that none of axolotl's patterns matches.

    Those match at the start of a name, and their dots are literal except in `.+`. Our names start with `model.`.
    """
    expressions = (re.sub(r"(?<!\\)\.(?!\+)", r"\\.", pattern.removeprefix("^")) for pattern in patterns)
    return rf"^model\.(?!{'|'.join(expressions)})"


def _warmup(file: AxolotlFile) -> str:
    if file.lr_scheduler == "constant":
        return "0ba"
    return f"{file.warmup_ratio}dur" if file.warmup_steps is None else _steps_or_share(file.warmup_steps)


def _steps_or_share(count: float) -> str:
    """As in transformers, a number of steps below 1 is a share of the run."""
    return f"{count}dur" if 0 < count < 1 else f"{int(count)}ba"


def _interval(file: AxolotlFile, per_epoch: int | None, steps: float | None) -> str | None:
    if not per_epoch:
        return _steps_or_share(steps) if steps else None
    if per_epoch == 1 and file.max_steps <= 0 and float(file.num_epochs).is_integer():
        return "1ep"
    return f"{min(1, 1 / (per_epoch * file.num_epochs))}dur"


def evaluation(file: AxolotlFile) -> dict[str, Any]:
    if not (file.val_set_size or file.test_datasets):
        return {}
    strategy = file.eval_strategy or file.evaluation_strategy
    interval = _interval(file, file.evals_per_epoch, file.eval_steps) or ("1ep" if strategy == "epoch" else None)
    if strategy == "no":
        interval = None
    samples, most_tokens = file.eval_table_size, file.eval_max_new_tokens or 128
    if file.generate_samples:
        samples, most_tokens = file.num_generation_samples, file.generation_max_new_tokens
    return {
        "eval_samples": samples,
        "task": {"max_new_tokens": most_tokens} if samples else None,
        "eval_interval": interval or "1dur",
        "eval_first": bool(interval) if file.eval_on_start is None else file.eval_on_start,
        "device_eval_batch_size": file.eval_batch_size,
        "early_stopping_patience": file.early_stopping_patience or None,
        "keep_best": file.load_best_model_at_end or bool(file.early_stopping_patience),
    }


def saving(file: AxolotlFile) -> dict[str, Any]:
    interval = _interval(file, file.saves_per_epoch, file.save_steps)
    return {
        "save_folder": file.output_dir,
        "save_interval": interval or (None if file.save_strategy in ("no", "best") else "1ep"),
        "save_num_checkpoints_to_keep": 0 if file.save_strategy == "no" and not interval else file.save_total_limit,
        "autoresume": file.auto_resume_from_checkpoints,
        "load_path": file.resume_from_checkpoint,
    }


def logging(file: AxolotlFile) -> dict[str, Any]:
    loggers: dict[str, Any] = {}
    if file.use_tensorboard:
        loggers["tensorboard"] = {"log_dir": str(Path(file.output_dir, "runs"))}
    if file.use_mlflow or (file.use_mlflow is None and file.mlflow_experiment_name):
        loggers["mlflow"] = {
            key: getattr(file, f"mlflow_{key}") for key in ("tracking_uri", "experiment_name", "run_name")
        }
    if (file.use_wandb or (file.use_wandb is None and file.wandb_project)) and file.wandb_mode != "disabled":
        arguments = {name: value for name, value in (("id", file.wandb_run_id), ("mode", file.wandb_mode)) if value}
        loggers["wandb"] = {key: getattr(file, f"wandb_{key}") for key in ("project", "entity", "name")}
        loggers["wandb"]["init_kwargs"] = arguments
    return {"loggers": loggers, "console_log_interval": file.logging_steps and _steps_or_share(file.logging_steps)}


def computing(file: AxolotlFile, folder: Path) -> dict[str, Any]:
    recomputes = file.gradient_checkpointing or (file.fsdp_config and file.fsdp_config.activation_checkpointing)
    offloads = file.activation_offloading or isinstance(file.gradient_checkpointing, str)
    return {
        "precision": _precision(file),
        "activation_checkpointing": True if recomputes else "auto",
        "activation_offloading": True if offloads else "auto",
        "context_parallel_size": file.context_ranks,
        "compile": file.torch_compile,
        "dist_timeout": file.ddp_timeout,
        "fsdp_config": _fsdp(file),
        "deepspeed_config": None if file.is_quantized else _deepspeed(file.deepspeed, folder),
    }


def _precision(file: AxolotlFile) -> str:
    if file.bf16 is True or file.bfloat16:
        return "amp_bf16"
    if file.fp16 or file.float16:
        return "amp_fp16"
    return "fp32" if file.float32 or file.bf16 is False else "auto"


def _fsdp(file: AxolotlFile) -> dict[str, Any] | None:
    if not (file.fsdp or file.fsdp_config or file.dp_shard_size > 1):
        return None
    settings, flags = file.fsdp_config or Fsdp(), file.fsdp or []
    flagged = next((flag for flag in flags if flag not in ("offload", "auto_wrap")), "full_shard")
    strategy = settings.sharding_strategy or (flagged if settings.reshard_after_forward else "shard_grad_op")
    return {
        "sharding_strategy": strategy,
        "cpu_offload": settings.offload_params or "offload" in flags,
        "data_parallel_replicate_degree": file.dp_replicate_size if file.dp_replicate_size > 1 else None,
    }


def _deepspeed(written: str | dict[str, Any] | None, folder: Path) -> Any:
    """Returns DeepSpeed's settings, or the path of a file that cannot be read, which the config's reader reports."""
    if isinstance(written, str):
        try:
            written = json.loads(Path(anchored(written, folder)).read_bytes())
        except (OSError, ValueError, RecursionError):
            return deepspeed_from_name(str(written), folder) or written
    if not (isinstance(written, dict) and isinstance(zero := written.get("zero_optimization"), dict)):
        return written
    zero = {f"stage3_{key}" if key in _STAGE3_KEYS else key: value for key, value in zero.items()}
    zero["sub_group_size"] = zero.get("sub_group_size") or None
    return {**written, "zero_optimization": zero}


def deepspeed_from_name(path: str, folder: Path) -> dict[str, Any] | None:
    """Returns the settings that the name of one of axolotl's own files stands for, if that file is not here."""
    match = _OWN_DEEPSPEED_FILE.fullmatch(Path(path).name)
    if not match or Path(anchored(path, folder)).exists():
        return None
    offloaded = {"all": ("offload_param", "offload_optimizer"), "params": ("offload_param",)}.get(match[3], ())
    return {"zero_optimization": {"stage": int(match[1]), **{key: {"device": "cpu"} for key in offloaded}}}
