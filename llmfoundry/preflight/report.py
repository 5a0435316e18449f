"""The plan and the problems: as JSON for programs, and as text for people."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from llmfoundry.config.schema.sampling import SamplingKeys
from llmfoundry.models.activations import ActivationSavings
from llmfoundry.preflight.data.untrained_tokens import named_tokens
from llmfoundry.preflight.memory.estimate import estimate_memory, fit_of, offloaded_bytes
from llmfoundry.preflight.memory.sampling import estimate_sampling, with_sampling
from llmfoundry.preflight.plan import Plan
from llmfoundry.preflight.towers import describe_towers
from llmfoundry.utils.words import counted

_BAR_WIDTH = 30


def plan_figures(plan: Plan, disk_bytes: int) -> dict[str, Any]:
    """Returns the report's `plan`. `examples` counts one epoch, and the tokens are the whole run's."""
    memory, savings = with_sampling(estimate_memory(plan), plan), fit_of(plan).savings
    return {
        "examples": plan.data.examples,
        "tokens": plan.end.tokens,
        "labelled_tokens": plan.end.labelled_tokens,
        "steps": plan.end.steps,
        "epochs": plan.end.epochs,
        "is_estimate": plan.data.is_estimate,
        **plan.data.figures,
        "templated_examples": plan.data.templated_rows,
        "eval_examples": {label: len(loader.examples) for label, loader in plan.eval_loaders.items()},
        **({"labels": plan.task.parser.labels} if plan.task.parser.labels else {}),
        **({"has_images": True} if plan.task.has_images else {}),
        **({"tools": plan.task.tools} if plan.task.tools else {}),
        "length_histogram": _histogram(plan.data.lengths),
        "parameters": plan.parameter_count,
        "trained_parameters": plan.trained_count,
        **({"adapted": plan.adapted} if plan.adapted else {}),
        "task": plan.config.task.name,
        "objective": plan.config.objective.name,
        "engine": plan.engine.name,
        "runtime": "ONNX Runtime" if plan.config.ort else "PyTorch",
        "ranks": plan.world.size,
        "context_parallel_size": plan.world.context.size,
        "device": plan.world.device.type,
        "precision": plan.precision,
        "fast_path": plan.task.capabilities.skips_padding,
        "skipped_share": max(0.0, plan.work.skipped_share(plan.ample_limit)),
        "memory_bytes": memory.total,
        "memory_parts": asdict(memory),
        **({"sampling": asdict(sampling)} if (sampling := estimate_sampling(plan)) else {}),
        "activation_savings": asdict(savings),
        "offloaded_bytes": offloaded_bytes(plan),
        "disk_bytes": disk_bytes,
    }


def describe_plan(plan: Plan, figures: Mapping[str, Any], with_histogram: bool) -> str:
    config, end, about = plan.config, plan.end, "about " if plan.data.is_estimate else ""
    evaluation = "".join(f"; {label}: {count:,}" for label, count in figures["eval_examples"].items())
    ranks = f" on {plan.world.size} ranks" if plan.world.size > 1 else ""
    ranks += f" in groups of {plan.world.context.size} that split the tokens" if plan.world.context.size > 1 else ""
    path = f"fast path, skipping about {figures['skipped_share']:.0%} of the tokens"
    parts = ", ".join(f"{name} {_in_gigabytes(size)}" for name, size in figures["memory_parts"].items() if size)
    path += ", with CUDA graphs" if plan.optimizations.may_replay_training else ""
    if plan.task.capabilities.unpads:
        path = "fast path, without padding"
    elif not plan.task.capabilities.packs:
        head = " with a sliced head" if plan.task.capabilities.slices_head else ""
        path = f"stock path{head} ({plan.task.capabilities.limited_because})"
    epochs = "1 epoch" if f"{end.epochs:.3g}" == "1" else f"{end.epochs:.3g} epochs"
    at_most = "at most " if config.objective.samples_replies else ""
    about_model = [f"LoRA adapts {', '.join(plan.adapted)}"] if plan.adapted else []
    if tokens := plan.config.model.peft_config and plan.config.model.peft_config.trained_tokens:
        about_model.append(f"it also trains the rows of {named_tokens(plan.task.tokenizer, tokens)}")
    about_model += describe_towers(plan)
    rows = {
        "model": [
            f"{config.model.pretrained_model_name_or_path}, training {plan.trained_count:,} of "
            f"{plan.parameter_count:,} parameters",
            *about_model,
        ],
        "loss": list(_describe_objective(plan)),
        "data": [f"{about}{counted(plan.data.examples, 'example')}{evaluation}", *plan.data.details],
        "lengths": list(_bars(figures["length_histogram"])) if with_histogram else [],
        "steps": [
            f"{about}{end.steps:,} of {plan.data.step_size}: {epochs}, {at_most}{end.tokens:,} tokens, "
            f"{end.labelled_tokens:,} of them labelled"
        ],
        "engine": [f"{plan.engine.name}{ranks}, {plan.world.device.type}, {plan.precision}, {path}"],
        "memory": [
            f"about {_in_gigabytes(figures['memory_bytes'])} GB on each device ({parts})",
            *_describe_savings(figures),
            *_describe_sampling(figures.get("sampling"), plan),
        ],
        "disk": [
            f"{_in_gigabytes(figures['disk_bytes'])} GB for checkpoints and final/",
            *_describe_features(figures.get("features")),
            *(["a run on images exports as merged, and not as gguf or mlflow"] if figures.get("has_images") else []),
        ],
    }
    return "\n".join(
        f"{'' if index else name:8}{line}" for name, lines in rows.items() for index, line in enumerate(lines)
    )


def _describe_sampling(sampling: Mapping[str, int] | None, plan: Plan) -> Iterator[str]:
    if not sampling:
        return
    at_a_time, replies = sampling["replies_at_a_time"], sampling["replies"]
    rows = f"{at_a_time:,} at a time" if at_a_time < replies else "together"
    cache = f"a key-value cache of up to {_in_gigabytes(sampling['cache'])} GB"
    gathered = f" and {_in_gigabytes(sampling['gathered'])} GB of gathered weights" if sampling["gathered"] else ""
    yield f"a device samples its {replies:,} replies {rows}, with {cache}{gathered}"
    if plan.engine.gathers_for_each_module:
        yield "ZeRO-3 gathers all weights for each token, which is slow; fsdp_config: {} does so once, if they fit"
    elif plan.config.fsdp_config and plan.engine.is_sharded and not sampling["gathered"]:
        yield "the whole model does not fit beside the cache, so each token gathers it again, which is slow"


def _describe_features(features: Mapping[str, int] | None) -> Iterator[str]:
    if not features:
        return
    images, cached = features["images"], features["cached_images"]
    yield f"{_in_gigabytes(features['bytes'])} GB in the cache for the features of {counted(images, 'image')}"
    if cached < images:
        room = f"the cache may have {_in_gigabytes(features['capacity'])} GB, so only {cached:,} are kept"
        yield f"{room}; the tower stays on the device, and computes the others at each use"
        yield "to keep them all, raise max_feature_cache_gb, or set LLMFOUNDRY_CACHE to a folder on a larger disk"


def _describe_savings(figures: Mapping[str, Any]) -> Iterator[str]:
    if (savings := ActivationSavings(**figures["activation_savings"])).checkpointed_layers:
        yield f"that takes activation checkpointing of {savings}"
    if figures["offloaded_bytes"]:
        yield f"each rank offloads {_in_gigabytes(figures['offloaded_bytes'])} GB to its host"


def _describe_objective(plan: Plan) -> Iterator[str]:
    settings, objective = plan.config.objective, plan.task.objective
    # There are many keys for sampling, so those at their defaults are left out.
    has_keys = isinstance(settings, SamplingKeys)
    usual = {key for key, default in SamplingKeys() if has_keys and getattr(settings, key) == default}
    always = {"temperature", "max_completion_length"} if settings.samples_replies else {"temperature"}
    hidden = {"name", "reference", "teacher", "sampler", "max_rollouts_mb", *(usual - always)}
    numbers = {
        key: " + ".join(map(str, each)) if isinstance(each, list) else each
        for key, each in settings.model_dump(exclude=hidden, exclude_none=True).items()
        if not (has_keys and each is False)
    }
    if not objective or (settings.is_supervised and not numbers):
        return
    dropout = [] if objective.allows_dropout else ["without dropout"]
    yield ", ".join([settings.name, *(f"{key} {value}" for key, value in numbers.items()), *dropout])
    if frozen := next(iter(settings.frozen_models.values()), None):
        role = "the teacher is {}" if settings.has_teacher else "the reference is {}, scored once before step 1"
        yield role.format(frozen.pretrained_model_name_or_path)
    elif objective.uses_reference:
        how = "with no second copy of the weights" if plan.config.model.peft_config else "scored once before step 1"
        if plan.copies_reference and not plan.config.model.peft_config:
            how = "whose weights are kept beside those in training"
        yield f"the reference is the model as the run starts, {how}"


def _histogram(lengths: Counter[int]) -> list[dict[str, int]]:
    """Counts the lengths in buckets that end at powers of two. The last bucket ends at the longest length."""
    buckets: Counter[int] = Counter()
    for length, count in lengths.items():
        buckets[(length - 1).bit_length()] += count
    return [
        {"up_to": min(2**power, max(lengths)), "count": buckets[power]}
        for power in range(min(buckets), max(buckets) + 1)
    ]


def _bars(histogram: list[dict[str, int]]) -> Iterator[str]:
    most = max(bucket["count"] for bucket in histogram)
    for bucket in histogram:
        bar = "#" * -(-_BAR_WIDTH * bucket["count"] // most)
        yield f"up to {bucket['up_to']:>7,} tokens  {bar:{_BAR_WIDTH}} {bucket['count']:,}"


def _in_gigabytes(size: int) -> str:
    return f"{size / 1e9:,.2f}"
