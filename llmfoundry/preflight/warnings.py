"""Warnings about settings that can run, and are often not what was meant."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from llmfoundry.config import Config
from llmfoundry.config.duration import Duration
from llmfoundry.data.chat.repairs import TurnMarkers
from llmfoundry.data.indexed.loader import IndexedLoader
from llmfoundry.distributed.launchers import idle_launcher_options
from llmfoundry.engines.precision import COMPUTE_DTYPES, choose_precision
from llmfoundry.models import quantization
from llmfoundry.models.families import overflows_in_fp16, wants_router_loss
from llmfoundry.models.lora.targets import can_adapt_experts, fused_experts, idle_targets, may_ask_for_experts
from llmfoundry.optim.optimizers import covered_names
from llmfoundry.preflight.data.row_problems import count_rows
from llmfoundry.preflight.findings import Notice
from llmfoundry.preflight.memory.ladder import can_offload
from llmfoundry.preflight.model import about_split_markers, split_end_of_turn
from llmfoundry.preflight.plan import Plan, simulate_work
from llmfoundry.tasks.task import Task
from llmfoundry.utils.exceptions import listed
from llmfoundry.utils.key_names import user_key
from llmfoundry.utils.words import counted

_FEW_STEPS = 20
_EVALUATION_KEYS = (
    "metrics",
    "eval_interval",
    "eval_first",
    "eval_samples",
    "eval_subset_num_batches",
    "device_eval_batch_size",
)
# For the advice on `dataset.keep_together`.
_LEAST_SAVING_MENTIONED = 0.2
_EXAMPLES_SAMPLED = 512


def advice(plan: Plan) -> Iterator[Notice]:
    config, world = plan.config, plan.world
    yield from idle_settings(config, bool(plan.eval_loaders))
    yield from (Notice("no_effect", option) for option in idle_launcher_options())
    if config.eval_samples and set(plan.eval_loaders) == {config.test_label}:
        yield Notice("no_effect", f"{user_key('eval_samples')} has no effect, because there is no validation data.")
    if config.compile in (True, "pointwise") and not (
        plan.optimizations.compiles or plan.optimizations.compiles_pointwise
    ):
        yield Notice("no_effect", "compile has an effect only on a causal model's fast path.")
    if config.activation_offloading is True and not can_offload(plan):
        where = "for this type of model" if world.device.type == "cuda" else "without a CUDA device"
        yield Notice("no_effect", f"activation_offloading has no effect {where}.")
    if config.optimizer.name in ("muon", "adamw_8bit") and not covered_names(config.optimizer, plan.skeleton):
        yield Notice("no_effect", f"{config.optimizer.name} suits none of the trained parameters, so AdamW runs.")
    if wants_router_loss(config.model_spec):
        yield Notice(
            "router_loss", "The router's loss is per micro-batch, so the curve depends on their size and ranks."
        )
    if plan.precision == "amp_fp16" and overflows_in_fp16(plan.task.architecture):
        has_bf16 = choose_precision("amp", world.device, world.is_planned) == "amp_bf16"
        other = "precision: amp_bf16" if has_bf16 else "precision: fp32"
        kind = plan.task.architecture.model_type
        yield Notice("fp16", f"A {kind} model often overflows in fp16, which stops the run. Set {user_key(other)}.")
    gpus = torch.cuda.device_count()
    if world.size == 1 and world.device.type == "cuda" and gpus > 1 and not world.is_planned:
        yield Notice("unused_gpus", f"This uses 1 of {gpus} GPUs. `composer train.py CONFIG` uses them all.")
    if plan.end.steps < _FEW_STEPS:
        fix = f"For more, raise {user_key('max_duration')}"
        fix += f" or lower {user_key('global_train_batch_size')}." if config.origin.takes_our_keys else "."
        yield Notice("few_steps", f"The run has only {counted(plan.end.steps, 'step')}. {fix}")
    yield from _about_warm_up(plan)
    yield from _about_keeping_together(plan)
    yield from _about_objective(plan)
    if plan.task.template:
        yield from _about_templates(plan)
    if plan.config.saves_adapter:
        yield from _about_adapters(plan)


def idle_settings(config: Config, evaluates: bool) -> Iterator[Notice]:
    yield from (Notice("converted", note) for note in config.origin.notes)
    idle = config.idle_keys
    if not evaluates:
        changed = (key for key in _EVALUATION_KEYS if getattr(config, key) != config.default_of(key))
        idle += [f"{user_key(key)} (there is no data to evaluate on)" for key in changed]
    if idle:
        yield Notice("no_effect", "These settings have no effect here:\n" + "\n".join(f"  {key}" for key in idle))


def model_notices(plan: Plan, model: Any) -> Iterator[Notice]:
    """Yields warnings about adapters, experts and quantization. `model` is the run's model, built without weights."""
    settings, lora = plan.config.model, plan.config.model.peft_config
    if not plan.config.task.is_causal:
        return
    experts = sum(each.numel() for each in fused_experts(model).values())
    if experts and lora and may_ask_for_experts(lora) and not can_adapt_experts(lora):
        message = "The experts get no adapter, because peft cannot give fused experts lora_dropout or use_dora."
        yield Notice("experts_not_adapted", f"{message} Without those settings they get one.")
    elif lora and (idle := idle_targets(lora, plan.adapted)):
        message = f"{user_key('model.peft_config.target_modules')} has {listed(idle)}, and no such layer is adapted."
        if plan.tower_count:
            message += " Towers get no adapter."
        yield Notice("no_effect", message)
    if experts and settings.quantization:
        key = user_key(f"model.{settings.quantization.key}")
        size = experts * COMPUTE_DTYPES[plan.precision].itemsize
        yield Notice(
            "experts_not_quantized",
            f"{key} leaves the fused experts as they are. They are {experts / plan.parameter_count:.0%} "
            f"of the parameters, and take {size / 1e9:,.2f} GB.",
        )
    stored = quantization.stored_format(plan.task.architecture)
    if stored and settings.pretrained and not settings.quantization:
        message = f"The weights are stored as {stored}. They are dequantized as they load, and are saved so."
        if (own := quantization.stored_quantization(plan.task.architecture)) and lora and not plan.engine.is_sharded:
            message += f" To keep them in {own.bits} bits, set {user_key(f'model.{own.key}')}: true."
        yield Notice("dequantized", message)


def _about_warm_up(plan: Plan) -> Iterator[Notice]:
    config, warm_up = plan.config, plan.config.scheduler.t_warmup
    if config.step_schedule:
        steps = config.step_schedule.warmup_steps if config.step_schedule.name == "noam" else 0
        warm_up = Duration(steps, "ba")
    if not warm_up or not warm_up.value:
        return
    if warm_up.unit == "dur":
        steps = round(warm_up.value * plan.end.steps)
    else:
        steps = plan.data.loader.clock_after(warm_up).steps
    if steps > plan.end.steps:
        yield Notice(
            "long_warm_up",
            f"The warm-up has {steps:,} steps and the run {plan.end.steps:,}, so the learning rate never reaches its "
            f"peak. Lower {user_key('scheduler.t_warmup')}.",
        )


def _about_keeping_together(plan: Plan) -> Iterator[Notice]:
    """Says what `dataset.keep_together` would save, or that it saves nothing."""
    loader, shares_prefixes = plan.data.loader, plan.task.capabilities.packs and plan.task.capabilities.shares_prefixes
    if not isinstance(loader, IndexedLoader):
        return
    if loader.groups and plan.config.train_loader.dataset.keep_together:
        if loader.groups.is_empty:
            reason = "no rows share a long prefix, apart from one that most rows have"
            yield Notice("no_effect", f"dataset.keep_together has no effect: {reason}.")
        elif not shares_prefixes:
            message = "dataset.keep_together orders the rows, but saves nothing: this run computes each prefix anew."
            yield Notice("no_effect", message)
    elif shares_prefixes and not (groups := loader.examples.prefix_groups(loader.batch_size)).is_empty:
        saving = 1 - _computed_share(plan, replace(loader, groups=groups)) / _computed_share(plan, loader)
        if saving > _LEAST_SAVING_MENTIONED:
            yield Notice(
                "keep_together",
                f"Many rows share a long prefix. train_loader.dataset.keep_together: true would put them in the same "
                f"step, and save about {saving:.0%} of the computed tokens. Steps would then be less mixed.",
            )


def _computed_share(plan: Plan, loader: IndexedLoader) -> float:
    """Returns the share of the tokens in the loader's first steps that would be computed."""
    steps = min(math.ceil(_EXAMPLES_SAMPLED / loader.batch_size), loader.steps_per_epoch)
    data = replace(plan.data, first_batches=list(itertools.islice(loader.global_batches(), steps)))
    return 1 - simulate_work(data, loader.layout, plan.world.data_parallel).skipped_share(plan.ample_limit)


def _about_objective(plan: Plan) -> Iterator[Notice]:
    config, objective, loader = plan.config, plan.task.objective, plan.data.loader
    if not objective:
        return
    if isinstance(loader, IndexedLoader):
        batches = itertools.islice(loader.global_batches(), loader.steps_per_epoch)
        yield from itertools.starmap(Notice, objective.warnings(itertools.chain.from_iterable(batches)))
    if not objective.allows_dropout and config.model.peft_config and config.model.peft_config.lora_dropout:
        yield Notice("no_effect", f"lora_dropout has no effect, because {config.objective.name} turns dropout off.")


def _about_templates(plan: Plan) -> Iterator[Notice]:
    config, data, task = plan.config, plan.data, plan.task
    if data.templated_rows and not task.has_own_template:
        message = (
            "The tokenizer has no chat template. Chats are written as ChatML with turns ended by EOS; final/ has it."
        )
        yield Notice("default_template", message)
    if data.templated_rows and task.has_own_template:
        yield from _about_markers(task)
    if data.untemplated_pairs and task.has_own_template:
        yield Notice(
            "untemplated_prompts",
            f"This is a chat model, and {count_rows(data.untemplated_pairs)} trained without its chat template. Set "
            "dataset.apply_chat_template: true, unless you will prompt it that way too.",
        )
    tested = config.test_loader or config.train_loader
    if config.test_label and tested.dataset.target_prompts != "none":
        yield Notice("no_effect", "No reply is generated for a test row whose prompt is trained (target_prompts).")
    trained = config.train_loader.sources("train_loader").values()
    for setting in ("system_prompt", "apply_chat_template"):
        for key, dataset in config.datasets.items():
            if getattr(dataset, setting) not in [getattr(each, setting) for each in trained]:
                message = f"{key}.{setting} differs from train_loader's, so evaluation formats rows in another way."
                yield Notice("evaluation_format", message)


def _about_markers(task: Task) -> Iterator[Notice]:
    """Warns if the template's markers are not tokens. Headers may be plain text, but a turn's end must be a token."""
    config, template = task.config, task.template
    assert template
    markers = TurnMarkers(task.tokenizer, template).not_tokens
    if markers and (config.tokenizer.chat_template or not template.has_own_end) and not split_end_of_turn(task):
        yield Notice("markers_not_tokens", f"The chat template writes {about_split_markers(markers)}")


def _about_adapters(plan: Plan) -> Iterator[Notice]:
    model = plan.config.model
    if not model.pretrained:
        yield Notice("adapter", "final/ will hold only the adapter. `llmfoundry export` adds its random base model.")
    adapts_embeddings = any(".lora_embedding_A." in name for name in plan.trained)
    if model.peft_config and model.peft_config.ensure_weight_tying and adapts_embeddings:
        yield Notice("no_effect", "ensure_weight_tying does not tie LoRA adapters: a tied head gets one of its own.")
    if model.config_overrides:
        message = (
            "peft does not apply model.config_overrides, so whoever loads final/ with it must give them to the base"
        )
        yield Notice("adapter", f"{message}. Exports have them, and so has a run that trains the adapter further.")
