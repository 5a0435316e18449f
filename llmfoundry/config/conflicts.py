"""Finds settings that are each valid, but conflict with one another or leave one another without effect.

`deepspeed_config` and `fsdp_config` can repeat settings of the run. A repeated value fills a gap, or else must agree.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from llmfoundry.config.duration import Duration
from llmfoundry.config.errors import always_idle_keys
from llmfoundry.config.schema.data import HOLDOUT_LABEL
from llmfoundry.config.schema.objective import SFTConfig
from llmfoundry.config.schema.run import Config, UserConfig
from llmfoundry.config.schema.sampling import SamplingKeys
from llmfoundry.config.schema.task import COLUMNS
from llmfoundry.utils.exceptions import ConfigError
from llmfoundry.utils.key_names import user_key

_CLIPPING = "algorithms.gradient_clipping"


def conflicts(config: Config) -> Iterator[ConfigError]:
    train = config.train_loader.dataset
    labels: list[str] = [HOLDOUT_LABEL, *train.carve] if train.holdout else [*train.carve]
    yield from _task_conflicts(config)
    yield from objective_conflicts(config)
    for key, loader in config.eval_loaders.items():
        if loader.label in labels:
            yield ConfigError(f"{key}.label", f"{loader.label!r} is taken; give each evaluation set its own label.")
        labels.append(loader.label)
        if loader.name == "chunked":
            yield ConfigError(
                f"{key}.name", "evaluation reads each source's *.val.jsonl, or the files in dataset.path."
            )
        for name in (name for name in ("holdout", "carve") if getattr(loader.dataset, name)):
            yield ConfigError(f"{key}.dataset.{name}", "belongs in train_loader.dataset.")
    if config.is_chunked and config.train_subset_num_batches > 0:
        yield ConfigError("train_subset_num_batches", "the chunked loader does not count an epoch. Set max_duration.")
    yield from _batch_conflicts(config)
    for key, model in config.models.items():
        if model.load_in_8bit and model.load_in_4bit:
            reason = f"{user_key(f'{key}.load_in_4bit')} is true as well, and weights have one size."
            yield ConfigError(f"{key}.load_in_8bit", f"{reason} Set one of them to false.")
    if config.activation_offloading is True and config.activation_checkpointing is False:
        yield ConfigError(
            "activation_offloading", "it offloads what activation_checkpointing keeps, and that is false."
        )
    if config.optimizer.loraplus_lr_ratio and not config.model.has_adapter:
        yield ConfigError("optimizer.loraplus_lr_ratio", "LoRA+ needs an adapter. Set model.peft_config.")
    if config.neftune_noise_alpha and (config.ort or not config.task.is_causal):
        yield ConfigError("neftune_noise_alpha", "NEFTune is for text generation, without ort.")
    if config.autoresume and not (config.save_folder or config.run_name):
        yield ConfigError("autoresume", "needs save_folder, to know which run to continue.")
    no_checkpoints = f"needs checkpoints, and {user_key('save_num_checkpoints_to_keep')} is 0."
    if config.autoresume and config.save_num_checkpoints_to_keep == 0:
        yield ConfigError("autoresume", no_checkpoints)
    if config.keep_best and config.save_num_checkpoints_to_keep == 0:
        yield ConfigError("keep_best", no_checkpoints)
    yield from _disagreements(config)


def objective_conflicts(config: Config) -> Iterator[ConfigError]:
    if isinstance(config.objective, SFTConfig) and config.objective.token_loss and not config.task.is_causal:
        advice = "To weight its classes or rows, set dataset.weight_column."
        yield ConfigError("objective.token_loss", f"it is for text generation, not for {config.task.name}. {advice}")
    if config.objective.is_supervised:
        return
    name = config.objective.name
    if not config.task.is_causal:
        yield ConfigError("objective", f"{name} is for text generation, not for {config.task.name}.")
    if config.ort:
        yield ConfigError("ort", f"ONNX Runtime trains only the supervised objective, not {name}.")
    if config.neftune_noise_alpha:
        yield ConfigError("neftune_noise_alpha", f"NEFTune goes only with the supervised objective, not with {name}.")
    if config.model.config_overrides.get("output_router_logits"):
        reason = f"the router's auxiliary loss goes only with the supervised objective, not with {name}."
        yield ConfigError("model.config_overrides.output_router_logits", reason)
    if isinstance(config.objective, SamplingKeys):
        yield from _sampling_conflicts(config, config.objective)
    if not (config.objective.learns_preferences or config.objective.samples_replies):
        return
    if config.is_chunked:
        yield ConfigError("train_loader.name", f"{name} does not read chunks. Name its files in dataset.path.")
    for key, dataset in config.datasets.items():
        if dataset.target_prompts != "none":
            yield ConfigError(f"{key}.target_prompts", f"{name} scores only the replies. Remove this key.")


def _sampling_conflicts(config: Config, keys: SamplingKeys) -> Iterator[ConfigError]:
    if not config.objective.samples_replies:
        for key in SamplingKeys.model_fields.keys() - {"temperature"}:
            if getattr(keys, key) != keys.default_of(key):
                yield ConfigError(f"objective.{key}", "nothing is sampled. Set on_policy: true, or remove this key.")
        return
    unknown = "the tokens of a step are known only once its replies are sampled."
    if config.global_train_batch_tokens:
        yield ConfigError("global_train_batch_tokens", f"{unknown} Set global_train_batch_size, which counts prompts.")
    spans = {"max_duration": config.max_duration, **{f"scheduler.{key}": each for key, each in config.scheduler}}
    for key, span in spans.items():
        if isinstance(span, Duration) and span.unit == "tok":
            yield ConfigError(key, f"{unknown} Count steps (ba), prompts (sp) or epochs (ep).")


def with_gaps_filled(written: Mapping[str, Any], config: UserConfig) -> dict[str, Any]:
    """Returns `written` plus the settings that only an engine's section gives. `config` is `written`, validated."""
    filled = dict(written)
    for _, key, value in _statements(config):
        section, _, name = key.rpartition(".")
        if key == _CLIPPING and filled.get(section) is not None:
            continue
        target = filled
        if section:
            target = filled[section] = dict(filled.get(section) or {})
        if target.get(name) in (None, "auto"):
            target[name] = value
    return filled


def idle_keys(config: Config, written: Mapping[str, Any]) -> Iterator[str]:
    """Yields the keys that were written and have no effect, each with the reason."""
    yield from always_idle_keys(UserConfig, written)
    if config.load_weights_only and not config.load_path:
        yield "load_weights_only (there is no load_path)"
    trained = config.train_loader.dataset, *config.train_loader.sources("train_loader").values()
    for key, loader in config.eval_loaders.items():
        if loader.drop_last:
            yield f"{key}.drop_last (every evaluation row counts)"
        if loader.dataset.shuffle and "shuffle" in loader.dataset.model_fields_set:
            yield f"{key}.dataset.shuffle (evaluation reads rows in order)"
        if loader.dataset.keep_together:
            yield f"{key}.dataset.keep_together (evaluation reads rows in order)"
        for name, dataset in loader.sources(key).items():
            for weight in (each for each in ("repeat", "proportion", "choose") if getattr(dataset, each)):
                yield f"{name}.{weight} (every evaluation row counts once)"
            if dataset.weight_column not in (None, *(each.weight_column for each in trained)):
                yield f"{name}.weight_column (every evaluation row counts once)"
    for key, dataset in config.datasets.items():
        if dataset.remote and dataset.local:
            yield f"{key}.local (the stream is read from remote, straight into the token cache)"
    if not config.task.is_causal:
        yield from (f"{key} (it is for text generation)" for key in _changed_for_generation(config))


def _batch_conflicts(config: Config) -> Iterator[ConfigError]:
    if not config.global_train_batch_tokens:
        return
    if config.deepspeed_config and config.deepspeed_config.gradient_accumulation_steps:
        reason = 'the number of examples in a step is not known yet. Write "auto" here.'
        yield ConfigError("deepspeed_config.gradient_accumulation_steps", reason)
    if "global_train_batch_size" in config.model_fields_set:
        yield ConfigError("global_train_batch_tokens", "it chooses global_train_batch_size, so set only one of them.")
    elif config.is_chunked:
        yield ConfigError("global_train_batch_tokens", "a step of chunks has global_train_batch_size full windows.")


def _task_conflicts(config: Config) -> Iterator[ConfigError]:
    task, own = config.task, COLUMNS.get(config.task.name)
    of_other_tasks = {key for keys in COLUMNS.values() for key in keys} - {"text"}
    if config.objective.reads_ratings or not config.objective.model_fields_set:
        of_other_tasks.remove("label")
    for key, dataset in config.datasets.items():
        written = set(dataset.columns or ())
        # Beside `text`, a label is a class and not a rating.
        misplaced = of_other_tasks | {"label"} if "text" in written else of_other_tasks
        if foreign := sorted(written.difference(own) if own else written & misplaced):
            advice = f"It has {', '.join(own)}." if own else "Set task."
            yield ConfigError(f"{key}.columns", f"{task.name} has no column {foreign[0]}. {advice}")
        if dataset.on_too_long == "split" and not task.is_causal:
            reason = f"split is for documents in text generation, not for {task.name}. Use truncate or drop."
            yield ConfigError(f"{key}.on_too_long", reason)
    for key, loader in config.loaders.items():
        if not own and loader.dataset.decoder_only_format not in (None, task.is_causal):
            reason = "it is true for model.name: hf_causal_lm, and false for hf_t5."
            yield ConfigError(f"{key}.dataset.decoder_only_format", reason)
    if not task.is_causal and config.is_chunked:
        yield ConfigError("train_loader.name", f"chunks are for text generation, not for {task.name}.")
    if not task.is_causal and (quantization := config.model.quantization):
        yield ConfigError(f"model.{quantization.key}", f"it is for text generation, not for {task.name}.")


def _disagreements(config: UserConfig) -> Iterator[ConfigError]:
    settings = config.model_dump()
    for source, key, value in _statements(config):
        section, _, name = key.rpartition(".")
        own = (settings[section] if section else settings)[name]
        if own != value:
            advice = (
                'Remove one of them, or write "auto" in deepspeed_config.' if "deepspeed" in source else "Keep one."
            )
            yield ConfigError(source, f"it asks for {value}, but {key} is {own}. {advice}")
    if not (deepspeed := config.deepspeed_config):
        return
    if config.fsdp_config:
        yield ConfigError("deepspeed_config", "choose one of fsdp_config and deepspeed_config.")
    for name in ("fp16", "bf16"):
        half = getattr(deepspeed, name)
        if half and half.enabled is False and config.precision == f"amp_{name}":
            yield ConfigError(f"deepspeed_config.{name}.enabled", f"it is false, but precision is amp_{name}.")


def _statements(config: UserConfig) -> Iterator[tuple[str, str, Any]]:
    """Yields each restated setting: its key in the engine's section, the run's own key, and the value for that."""
    if config.fsdp_config and (is_on := config.fsdp_config.activation_checkpointing) is not None:
        yield "fsdp_config.activation_checkpointing", "activation_checkpointing", is_on
    if not (deepspeed := config.deepspeed_config):
        return
    statements: list[tuple[str, str, Any]] = [
        ("train_batch_size", "global_train_batch_size", deepspeed.train_batch_size),
        ("train_micro_batch_size_per_gpu", "device_train_microbatch_size", deepspeed.train_micro_batch_size_per_gpu),
    ]
    if deepspeed.optimizer:
        settings = deepspeed.optimizer.params.model_dump(exclude={"adam_w_mode"})
        statements += [(f"optimizer.params.{name}", f"optimizer.{name}", value) for name, value in settings.items()]
        if config.optimizer.is_decoupled:
            statements.append(("optimizer.type", "optimizer.name", "adamw"))
    halves = {"fp16": deepspeed.fp16, "bf16": deepspeed.bf16}
    statements += [(f"{name}.enabled", "precision", f"amp_{name}") for name, on in halves.items() if on and on.enabled]
    if config.precision == "auto" and all(half and half.enabled is False for half in halves.values()):
        statements.append(("bf16.enabled", "precision", "fp32"))
    yield from ((f"deepspeed_config.{source}", key, value) for source, key, value in statements if value is not None)
    if (threshold := deepspeed.gradient_clipping) is not None:
        clipping = {"clipping_type": "norm", "clipping_threshold": threshold} if threshold else None
        yield "deepspeed_config.gradient_clipping", _CLIPPING, clipping


def _changed_for_generation(config: Config) -> Iterator[str]:
    yield from (
        f"tokenizer.{key}" for key in ("chat_template", "chat_template_kwargs") if getattr(config.tokenizer, key)
    )
    yield from (f"processor.{key}" for key in ("kwargs", "image_size") if getattr(config.processor, key))
    usual = {"apply_chat_template": False, "system_prompt": None, "target_prompts": "none"}
    usual |= dict.fromkeys(("message_keys", "roles", "prompt_template", "min_seq_len"))
    for key, dataset in config.datasets.items():
        yield from (f"{key}.{name}" for name, value in usual.items() if getattr(dataset, name) not in (None, value))
