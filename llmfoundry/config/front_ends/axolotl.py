"""The front end for an axolotl YAML. The run that it describes can be written in our own keys alone."""

import math
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from llmfoundry.config.errors import validated
from llmfoundry.config.front_ends import Conversion, FrontEnd
from llmfoundry.config.front_ends import axolotl_sections as sections
from llmfoundry.config.front_ends.axolotl_data import DataConverter
from llmfoundry.config.front_ends.axolotl_schema import QUANTIZED_ADAMW, AxolotlFile
from llmfoundry.config.front_ends.axolotl_templates import check_own_template, names_for_own_template, template_problems
from llmfoundry.config.origin import Launch, Origin
from llmfoundry.config.resume import flatten
from llmfoundry.config.schema.run import UserConfig
from llmfoundry.config.schema.section import dotted, written_sections
from llmfoundry.utils.exceptions import ConfigError

OUR_KEYS = UserConfig.model_fields.keys() - AxolotlFile.model_fields.keys()
"""The keys of ours that may stand beside axolotl's. They replace what axolotl's keys were converted to."""

_KEY_NAMES = {
    "model.pretrained_model_name_or_path": "base_model",
    "model.config_overrides": "overrides_of_model_config",
    "model.load_in_4bit": "load_in_4bit",
    "model.load_in_8bit": "load_in_8bit",
    "model.peft_config": "adapter",
    "model.pretrained_lora_id_or_path": "lora_model_dir",
    **{f"model.peft_config.{ours}": theirs for ours, theirs in sections.LORA_KEYS.items()},
    **{f"objective.{ours}": theirs for keys in sections.OBJECTIVE_KEYS.values() for ours, theirs in keys.items()},
    **{f"objective.{key}": f"trl.{key}" for key in sections.GRPO_KEYS},
    "processor.kwargs": "processor_kwargs",
    "processor.image_size": "image_size",
    "tokenizer.added_tokens": "tokens",
    "tokenizer.chat_template": "chat_template",
    "model.peft_config.trainable_token_indices: null": "fix_untrained_tokens: true",
    "objective": "rl",
    "objective.beta": "rl_beta",
    "train_loader.dataset.holdout": "val_set_size",
    "train_loader.dataset.carve": "val_set_size",
    "max_seq_len": "sequence_len",
    "dataset.min_seq_len": "min_sample_len",
    "global_train_batch_size": "micro_batch_size",
    "optimizer.name": "optimizer",
    "optimizer.lr": "learning_rate",
    "optimizer.weight_decay": "weight_decay",
    "optimizer.loraplus_lr_ratio": "loraplus_lr_ratio",
    "optimizer.disable_grad": "unfrozen_parameters",
    "optimizer.disable_grad.0": "unfrozen_parameters",
    "activation_checkpointing": "gradient_checkpointing",
    "deepspeed_config": "deepspeed",
    "fsdp_config.cpu_offload": "fsdp_config.offload_params",
    "fsdp_config.cpu_offload: true": "fsdp_config.offload_params: true",
    "device_eval_batch_size": "eval_batch_size",
    "keep_best": "load_best_model_at_end",
    "save_folder": "output_dir",
    "save_num_checkpoints_to_keep": "save_total_limit",
    "load_path": "resume_from_checkpoint",
}
_EVALUATION_KEYS = (
    "eval_batch_size", "evals_per_epoch", "eval_steps", "eval_on_start", "eval_table_size", "early_stopping_patience",
    "load_best_model_at_end", "generate_samples",
)  # fmt: skip
_ADAPTER_KEYS = (
    *sections.LORA_KEYS.values(), "lora_target_linear", "lora_model_dir", "loraplus_lr_ratio", "fix_untrained_tokens",
)  # fmt: skip
_ROWS_OF_A_PARAMETER = re.compile(r"\[\d*(:\d*)?]$")
# With an adapter all names start with base_model, so in axolotl such a pattern selects nothing.
_MISSES_PEFTS_NAMES = re.compile(r"\^(model|lm_head)\b[^|]*")


class Axolotl(FrontEnd):
    TITLE = "An axolotl YAML"
    SCHEMA = AxolotlFile

    def recognizes(self, keys: Collection[Any]) -> bool:
        return "base_model" in keys

    def convert(self, written: dict[str, Any], folder: Path, problems: list[ConfigError]) -> Conversion | None:
        ours = {key: value for key, value in written.items() if key in OUR_KEYS}
        theirs = _in_one_spelling({key: value for key, value in written.items() if key not in OUR_KEYS})
        if not any(written.get(key) for key in ("datasets", "pretraining_dataset", "train_loader")):
            problems.append(ConfigError("datasets", "this key is required."))
            theirs["datasets"] = [{"path": "-"}]
        if not (file := validated(AxolotlFile, theirs, problems)):
            return None
        problems += _conflicts(file)

        data = DataConverter(file, folder, problems)
        batch, per_rank = ({}, {}) if _sets_the_batch(ours) else _batch(file)
        settings = {
            "model": sections.model(file),
            "tokenizer": sections.tokenizer(file),
            "processor": sections.processor(file),
            "objective": sections.objective(file, folder),
            "neftune_noise_alpha": file.neftune_noise_alpha or None,
            "max_seq_len": None if file.is_grpo else file.sequence_len,
            "seed": file.seed,
            **_with_duration(file, data.loaders()),
            **batch,
            **sections.optimization(file),
            **sections.computing(file, folder),
            **sections.evaluation(file),
            **sections.saving(file),
            **sections.logging(file),
        }
        names = {**_KEY_NAMES, **data.key_names, "max_duration": "max_steps" if file.max_steps > 0 else "num_epochs"}
        names |= {
            f"objective.reward_funcs.{n}": f"trl.reward_funcs.{n}" for n in range(len(file.trl.reward_funcs or ()))
        }
        overridden = dict(flatten(ours))
        origin = Origin(
            key_names={key: name for key, name in names.items() if key not in overridden},
            idle_keys=[*_idle_keys(file, theirs, _sets_the_batch(ours)), *data.idle_keys],
            notes=[*_notes(file, folder, bool(batch)), *data.notes],
            for_images={key: value for key, value in _for_images(file).items() if key not in overridden},
            launch=_OnEveryGpu(),
            check_own_template=partial(check_own_template, names_for_own_template(file)),
        )
        return Conversion(_merged(settings, ours), per_rank, origin)


@dataclass(frozen=True)
class _OnEveryGpu(Launch):
    def ranks_to_start(self, count_gpus: Callable[[], int]) -> int:
        """Returns a rank for each GPU, as `axolotl train` starts, unless a launcher has started the ranks."""
        return 1 if "WORLD_SIZE" in os.environ else max(1, count_gpus())


def _in_one_spelling(theirs: dict[str, Any]) -> dict[str, Any]:
    # pydantic has a use of its own for the name `model_config`.
    if (overrides := theirs.pop("model_config", None)) is not None:
        theirs["overrides_of_model_config"] = overrides
    if isinstance(fsdp := theirs.get("fsdp_config"), dict):
        theirs["fsdp_config"] = {str(key).removeprefix("fsdp_"): value for key, value in fsdp.items()}
    return {key: value for key, value in theirs.items() if value != ""}


def _merged(converted: Any, ours: Any) -> Any:
    if isinstance(converted, list) and isinstance(ours, dict):
        # An override names an item of a list by its number.
        changes = {str(index): value for index, value in ours.items()}
        return [_merged(item, changes[str(n)]) if str(n) in changes else item for n, item in enumerate(converted)]
    if not (isinstance(converted, dict) and isinstance(ours, dict)):
        return ours
    return converted | {key: _merged(converted.get(key), value) for key, value in ours.items()}


def _for_images(file: AxolotlFile) -> dict[str, Any]:
    """axolotl neither cuts nor drops the rows of a multimodal run."""
    return {"model.train_vision": sections.trained_vision(file), "max_seq_len": None} if file.reads_images else {}


def _sets_the_batch(ours: Mapping[str, Any]) -> bool:
    return bool(ours.get("global_train_batch_size") or ours.get("global_train_batch_tokens"))


def _packs(file: AxolotlFile) -> bool:
    return (file.sample_packing or bool(file.pretraining_dataset)) and not file.rl


def _batch(file: AxolotlFile) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the global batch for the ranks that a launcher has announced, and what settles it once they have met."""
    batches = max(1, int(os.environ.get("WORLD_SIZE") or 1) // file.context_ranks)
    unit, size = "size", file.batch_size_per_rank
    if file.is_grpo:
        # axolotl's batch counts replies, and ours prompts.
        count = file.trl.num_generations
        return {"global_train_batch_size": math.ceil(batches * size / count)}, {"batch_size_per_rank": size / count}
    if _packs(file):
        unit, size = "tokens", size * file.sequence_len
    per_rank = {f"batch_{unit}_per_rank": size}
    return {f"global_train_batch_{unit}": batches * size}, per_rank


def _with_duration(file: AxolotlFile, loaders: dict[str, Any]) -> dict[str, Any]:
    """Returns the loaders with `max_duration`. A fractional number of epochs is one epoch of repeated rows."""
    if file.max_steps > 0:
        return loaders | {"max_duration": f"{file.max_steps}ba"}
    if float(file.num_epochs).is_integer():
        return loaders | {"max_duration": f"{file.num_epochs:.0f}ep"}
    dataset = loaders["train_loader"]["dataset"]
    for part in dataset.get("parts") or [dataset]:
        part["repeat"] = file.num_epochs
    return loaders | {"max_duration": "1ep"}


def _conflicts(file: AxolotlFile) -> Iterator[ConfigError]:
    yield from template_problems(file)
    if any(map(_ROWS_OF_A_PARAMETER.search, file.unfrozen_parameters or ())):
        yield ConfigError("unfrozen_parameters", "a parameter is trained whole, or not. Remove the range of rows.")
    elif file.adapter and not all(map(_MISSES_PEFTS_NAMES.fullmatch, file.unfrozen_parameters or ())):
        reason = "with an adapter, say what is trained in lora_target_modules and lora_modules_to_save instead."
        yield ConfigError("unfrozen_parameters", reason)
    if file.is_grpo and not file.trl.reward_funcs:
        yield ConfigError("trl.reward_funcs", "rl: grpo needs at least one, as in [rewards.accuracy].")
    for key, beta in {"trl.beta": file.trl.beta, "rl_beta": file.rl_beta}.items():
        if beta == 0 and file.rl and not file.is_grpo:
            yield ConfigError(key, f"for {file.rl} it must be greater than 0.")
    if file.load_in_8bit and file.adapter == "qlora":
        yield ConfigError("load_in_8bit", "adapter: qlora means 4 bits. Set this to false, or use adapter: lora.")
    if file.embedding_lr_scale and not file.learning_rate:
        yield ConfigError("embedding_lr_scale", "it needs learning_rate.")


def _idle_keys(file: AxolotlFile, theirs: Mapping[str, Any], has_our_batch: bool) -> Iterator[str]:
    """Yields the keys that are switched on and have no effect, joined where they have the same reason."""
    by_reason: dict[str, list[str]] = {}
    for prefix, section, mapping in written_sections(AxolotlFile, theirs):
        for name in (name for name, value in mapping.items() if value and name in section.NO_EFFECT):
            by_reason.setdefault(section.NO_EFFECT[name], []).append(dotted(prefix, name))

    objective = sections.objective(file, Path())["name"]
    of_objectives = {name: [*keys.values()] for name, keys in sections.OBJECTIVE_KEYS.items()}
    of_other_objectives = [key for name, keys in of_objectives.items() if name != objective for key in keys]
    loggers = sections.logging(file)["loggers"]
    of_unused_trackers = [key for key in theirs if str(key).split("_")[0] in {"wandb", "mlflow"} - loggers.keys()]
    cases: list[tuple[bool, Collection[str], str]] = [
        (True, ["plugins"], "they leave the result as it is"),
        (not file.eval_table_size, ["eval_max_new_tokens"], "eval_table_size is not set"),
        (not file.generate_samples, ["num_generation_samples", "generation_max_new_tokens"], "generate_samples is off"),
        (True, of_other_objectives, f"the objective is {objective}"),
        (not file.rl, ["rl_beta", "dpo_beta", "orpo_alpha", "dpo_loss_type", "trl"], f"the objective is {objective}"),
        (file.is_grpo, ["dpo_beta", "orpo_alpha", "dpo_loss_type"], f"the objective is {objective}"),
        (file.is_grpo, ["sequence_len"], "a prompt and its reply may fill the model's context"),
        (bool(file.rl), ["sample_packing", "train_on_inputs"], f"the objective is {objective}"),
        (True, [key for key in of_unused_trackers if key in AxolotlFile.model_fields], "its tracker is not turned on"),
        (bool(file.adapter), ["unfrozen_parameters"], "only the adapter and lora_modules_to_save are trained"),
        (file.is_quantized, ["deepspeed"], "DeepSpeed cannot shard quantized weights, so each rank holds them all"),
        (bool(file.embedding_lr_scale), ["embedding_lr"], "embedding_lr_scale is set"),
        (not sections.trains_embeddings(file), ["embedding_lr", "embedding_lr_scale"], "no embedding is trained"),
        (not file.adapter, _ADAPTER_KEYS, "there is no adapter"),
        (not sections.evaluation(file), _EVALUATION_KEYS, "there is no data to evaluate on"),
        (file.max_steps > 0 and file.num_epochs != 1, ["num_epochs"], "max_steps is set"),
        (file.lr_scheduler == "constant", ["warmup_steps", "warmup_ratio"], "the schedule is constant"),
        (file.lr_scheduler != "cosine", ["cosine_min_lr_ratio"], "the schedule is no cosine"),
        (file.warmup_steps is not None, ["warmup_ratio"], "warmup_steps is set"),
        (bool(file.gradient_accumulation_steps), ["batch_size"], "gradient_accumulation_steps is set"),
        (has_our_batch, ["micro_batch_size", "gradient_accumulation_steps", "sample_packing"], "a global batch is set"),
    ]
    if file.rl and not file.is_grpo and (of_grpo := sorted(file.trl.model_fields_set - {"beta"})):
        by_reason[f"the objective is {objective}"] = [f"trl.{key}" for key in of_grpo]
    listed: set[str] = set()
    for is_idle, keys, reason in cases:
        if idle := [key for key in keys if is_idle and theirs.get(key) and key not in listed]:
            by_reason.setdefault(reason, []).extend(idle)
            listed.update(idle)
    yield from (f"{', '.join(keys)} ({reason})" for reason, keys in by_reason.items())


def _notes(file: AxolotlFile, folder: Path, sets_the_batch: bool) -> Iterator[str]:
    """Yields each way in which the run differs from axolotl's."""
    if _packs(file) and sets_the_batch:
        key = "sample_packing" if file.sample_packing else "pretraining_dataset"
        packs = f"{file.batch_size_per_rank:,} x {file.sequence_len:,} tokens on each rank"
        yield f"{key}: axolotl's step has up to {packs}. Here it gets as many examples as hold that many on average."
    if file.is_grpo and sets_the_batch and file.batch_size_per_rank % file.trl.num_generations:
        replies = f"{file.batch_size_per_rank:,} replies on each rank"
        yield f"micro_batch_size: axolotl's step has {replies}. Here a step's replies are rounded up to whole groups."
    if file.optimizer in QUANTIZED_ADAMW and sections.optimizer_name(file) == "adamw":
        yield f"optimizer: under DeepSpeed, AdamW keeps 32-bit moments in place of those of {file.optimizer}."
    elif file.optimizer in QUANTIZED_ADAMW and file.optimizer not in ("adamw_bnb_8bit", "adamw_8bit"):
        yield f"optimizer: the 8-bit moments of adamw_8bit are used in place of those of {file.optimizer}."
    if file.optimizer == "muon":
        yield "optimizer: this is torch's Muon, whose updates are scaled to the size of AdamW's."
    for name in names_for_own_template(file):
        yield f"chat_template: the tokenizer's own is used for axolotl's {name}. `llmfoundry preview` shows the result."
    if file.reads_images and file.adapter and not file.freeze_mm_modules:
        if sections.trained_vision(file):
            yield "adapter: on images, the projector is trained whole, unless freeze_mm_modules is set."
        elif not all(re.search("language_model|text_model", name) for name in file.named_lora_targets or [""]):
            yield "lora_target_modules: they adapt the tower only with model.train_vision: true."
    if file.image_size:
        yield "image_size: it becomes the processor's size limit, which servers heed. No image is padded or stretched."
    if file.fix_untrained_tokens and file.adapter:
        yield "fix_untrained_tokens: the adapter trains the rows of those tokens, which axolotl only sets to the mean."
    if file.streaming or file.pretraining_dataset:
        yield (
            f"{'streaming' if file.streaming else 'pretraining_dataset'}: all rows are fetched and tokenized before "
            "step 1. To stream a corpus that is too large for that, see `llmfoundry chunk`."
        )
    path = file.deepspeed if isinstance(file.deepspeed, str) and not file.is_quantized else ""
    if settings := sections.deepspeed_from_name(path, folder):
        yield f"deepspeed: {path} is not here, so its name is taken to mean {settings['zero_optimization']}."
    if file.weight_decay and sections.freezes_by_name(file):
        yield "weight_decay: it also applies to any biases and norms among unfrozen_parameters."
