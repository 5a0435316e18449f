"""The internal sections of our config that an eole YAML sets, and eole's names for our keys."""

from collections.abc import Mapping
from typing import Any

from llmfoundry.config.front_ends.eole_schema import VALIDATION, Model, Recipe, Training
from llmfoundry.config.translator import TranslatorShape

_SIDES = "src", "tgt"
_UNITS = {"sents": "pairs", "tokens": "tokens"}
_STACK_KEYS = {"layers": "layers", "attention_heads": "heads", "ffn_dim": "transformer_ff"}
_KEY_NAMES = {
    "device_eval_batch_size": "training.valid_batch_size",
    "device_train_microbatch_size": "training.batch_size",
    "load_path": "training.train_from",
    "load_weights_only: true": "training.reset_optim: all",
    "max_duration": "training.train_steps",
    "scheduler.t_warmup": "training.warmup_steps",
    "max_seq_len": "training.batch_size",
    "precision": "training.compute_dtype",
    "precision: amp_bf16": "training.compute_dtype: bf16",
    "save_folder": "training.model_path",
    "save_num_checkpoints_to_keep": "training.keep_checkpoint",
    "algorithms.gradient_clipping.clipping_threshold": "training.max_grad_norm",
    "optimizer.betas": "training.adam_beta1 and adam_beta2",
    "optimizer.eps": "training.adam_eps",
    "optimizer.lr": "training.learning_rate",
    "optimizer.weight_decay": "training.weight_decay",
    "step_schedule.name": "training.decay_method",
    "step_schedule.warmup_steps": "training.warmup_steps",
    "step_schedule.model_width": "model.hidden_size",
    "weight_average.enabled": "averaging (training.average_decay)",
    "weight_average.decay": "training.average_decay",
    "weight_average.every": "training.average_every",
    "translator.batching.unit": "training.batch_type",
    "translator.batching.size": "training.batch_size",
    "translator.batching.pairs_multiple": "training.batch_size_multiple",
    "translator.batching.bucket_size": "training.bucket_size",
    "translator.batching.batches_per_step": "training.accum_count times training.world_size",
    "translator.batching.after_steps": "training.accum_steps",
    "translator.corpora.length_limits": "filtertoolong",
    "translator.corpora.lowest_score": "training.score_threshold",
    "translator.corpora.uses_subwords": "transforms",
    "translator.dropout.hidden": "training.dropout",
    "translator.dropout.attention": "training.attention_dropout",
    "translator.dropout.after_steps": "training.dropout_steps",
    "translator.label_smoothing": "training.label_smoothing",
    "translator.loss_divisor": "training.normalization",
    **{f"translator.shape.{key}": f"model.{key}" for key in TranslatorShape.model_fields},
    **{
        f"translator.shape.{stack}_{ours}": f"model.{stack}.{theirs}"
        for stack in ("encoder", "decoder")
        for ours, theirs in _STACK_KEYS.items()
    },
    **{f"translator.vocabularies.{side}.file": f"{side}_vocab" for side in _SIDES},
    **{f"translator.vocabularies.{side}.max_size": f"{side}_vocab_size" for side in _SIDES},
}


def key_names(recipe: Recipe, ours: Mapping[str, Any]) -> dict[str, str]:
    """Returns eole's name for each of our keys. `ours` holds the keys of our own that the eole file also sets."""
    names = dict(_KEY_NAMES)
    for index, name in enumerate(recipe.training_corpora):
        names[f"translator.corpora.{index}.weight"] = f"data.{name}.weight"
    if recipe.tensorboard and not ours.get("loggers"):
        names["loggers.tensorboard"] = "tensorboard"
    return names


def internal_settings(recipe: Recipe, weights_folder: str | None) -> dict[str, Any]:
    training = recipe.training
    settings = of_model_and_training(recipe.model, training)
    settings["stays_on_cpu"] = not training.gpu_ranks
    settings["translator"] |= {
        "corpora": [_corpus(recipe, name) for name in recipe.training_corpora],
        "validation_corpus": _corpus(recipe, VALIDATION) if VALIDATION in recipe.data else None,
        "vocabularies": {side: _vocabulary(recipe, side) for side in _SIDES},
        "init": {"method": training.param_init_method, "uniform_bound": training.param_init},
        "weights_folder": weights_folder,
        "translates_in_validation": bool(recipe.valid_metrics),
    }
    return settings


def of_model_and_training(model: Model, training: Training) -> dict[str, Any]:
    """Returns the internal settings that a resume compares, all of which follow from these two sections."""
    batching = {
        "unit": _UNITS[training.batch_type],
        "size": training.batch_size,
        "pairs_multiple": training.batch_size_multiple,
        "bucket_size": training.bucket_size,
        "batches_per_step": [training.world_size * count for count in training.accum_count],
        "after_steps": training.accum_steps,
    }
    dropout = {
        "hidden": training.dropout,
        "attention": training.attention_dropout,
        "after_steps": training.dropout_steps,
    }
    return {
        "translator": {
            "shape": _shape(model),
            "batching": batching,
            "dropout": dropout,
            "label_smoothing": training.label_smoothing,
            "loss_divisor": _UNITS[training.normalization],
        },
        "step_schedule": {
            "name": "noam" if training.decay_method == "noam" else "halving",
            "warmup_steps": training.warmup_steps,
            "model_width": model.width,
        },
        "weight_average": {
            "enabled": training.average_decay > 0,
            "decay": training.average_decay,
            "every": training.average_every,
        },
    }


def _shape(model: Model) -> dict[str, Any]:
    same_name = model.model_dump(include=set(TranslatorShape.model_fields), exclude_none=True)
    stacks = {
        f"{stack}_{ours}": model.of_stack(stack)[theirs]
        for stack in ("encoder", "decoder")
        for ours, theirs in _STACK_KEYS.items()
    }
    return {"add_final_linear_bias": model.add_qkvbias, **same_name, **stacks, "hidden_size": model.width}


def _corpus(recipe: Recipe, name: str) -> dict[str, Any]:
    corpus, lengths = recipe.data[name], recipe.transforms_configs.filtertoolong
    limits = {"source": lengths.src_seq_length, "target": lengths.tgt_seq_length}
    return {
        "name": name,
        "paths": corpus.paths,
        "weight": corpus.weight,
        "uses_subwords": recipe.applies("sentencepiece", corpus),
        "length_limits": limits if recipe.applies("filtertoolong", corpus) else None,
        "lowest_score": recipe.training.score_threshold if corpus.path_sco else None,
    }


def _vocabulary(recipe: Recipe, side: str) -> dict[str, Any]:
    file, subword_model, max_size = recipe.vocabulary_of(side)
    # A file that is not named has been reported already.
    return {
        "file": file or "",
        "subword_model": subword_model,
        "max_size": max_size,
        "size_multiple": recipe.vocab_size_multiple,
    }
