"""The errors for a run that does not fit in memory. Each names only settings that are not in use and would help.

A change is advised only if the estimate says that the run fits with it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from llmfoundry.config.schema.engines import FsdpConfig
from llmfoundry.config.schema.model import NF4, QUANTIZATIONS, LoraConfig, ModelConfig, Quantization
from llmfoundry.data.batch.steps import Example
from llmfoundry.distributed.world import ContextRanks, World, ranks_on_this_node
from llmfoundry.engines.choice import choose_engine
from llmfoundry.engines.precision import choose_precision
from llmfoundry.models.families import head_shape
from llmfoundry.models.quantization import can_load_in
from llmfoundry.preflight.findings import Notice
from llmfoundry.preflight.memory.estimate import Load, device_capacity, fit_of, memory_of_model, offloaded_bytes
from llmfoundry.preflight.memory.sampling import estimate_sampling, room_for_sampling
from llmfoundry.preflight.model import why_no_context_parallel
from llmfoundry.preflight.plan import Plan
from llmfoundry.preflight.task import frozen_model_bytes
from llmfoundry.utils.exceptions import OutOfMemoryError, UserError
from llmfoundry.utils.key_names import user_key

_MOST_DEVICES = 1024
_WORTHWHILE_SHARE = 0.85
_HOW_TO_SHARD = {"fsdp_config": "fsdp_config: {}", "deepspeed_config.zero_optimization.stage": "ZeRO stage 3"}
_A_SHORT_ROW = Load.of_one_row(64)

_Change = tuple[str, Plan | None]
"""What to tell the user, and the plan that would result. It is None if the run would be refused."""


def check_memory(plan: Plan) -> list[Notice]:
    """Raises if the run cannot fit. Whether its activations fit on a real device is left to the dry run."""
    world, needed, capacity = plan.world, memory_of_model(plan).model, device_capacity(plan.world)
    has = f"{'each GPU' if world.is_planned else f'this {world.device.type}'} has {capacity / 1e9:,.2f} GB for tensors"
    for key in plan.config.objective.frozen_models:
        if plan.frozen_bytes > capacity:
            problem = f"{key} needs {plan.frozen_bytes / 1e9:,.2f} GB on each device, and {has}."
            raise OutOfMemoryError(f"{problem} {_one_of(_smaller_frozen_model(plan))}")
    if needed > capacity:
        problem = f"Weights, gradients and the optimizer need {needed / 1e9:,.2f} GB on each device, and {has}."
        raise OutOfMemoryError(f"{problem} {_one_of(_smaller_model(plan))}")
    offloaded = 0 if world.is_planned else offloaded_bytes(plan) * ranks_on_this_node(world)
    if offloaded and offloaded > (host := device_capacity(World())):
        raise OutOfMemoryError(
            f"What is offloaded needs {offloaded / 1e9:,.2f} GB on each node, and this one has {host / 1e9:,.2f} GB. "
            "Use more nodes, or offload less."
        )
    if (sampling := estimate_sampling(plan)) and sampling.total > (room := room_for_sampling(plan)):
        cause, needed = "Sampling one reply at a time", capacity - room + sampling.total
        advice = _one_of(_if_short_rows_fit(plan) or _smaller_model(plan))
    elif not (fit := fit_of(plan)).is_safe:
        cause, needed = "Its smallest micro-batch", capacity - fit.room + fit.activations
        advice = _one_of([*_smaller_model(plan), *_if_short_rows_fit(plan)])
    else:
        return []
    problem = f"{cause} takes the run to about {needed / 1e9:,.2f} GB on each device, and {has}."
    if world.is_planned and needed > capacity:
        raise OutOfMemoryError(f"{problem} {advice}")
    return [Notice("memory", f"{problem} It may not fit. {advice}")]


def model_does_not_fit(plan: Plan) -> OutOfMemoryError:
    advice = _one_of(_smaller_model(plan))
    return OutOfMemoryError(f"The model and its optimizer do not fit in the memory that is free. {advice}")


def frozen_model_does_not_fit(plan: Plan) -> OutOfMemoryError:
    (key,) = plan.config.objective.frozen_models
    return OutOfMemoryError(f"{key} does not fit in memory. {_one_of(_smaller_frozen_model(plan))}")


def example_does_not_fit(plan: Plan, example: Example) -> UserError:
    config, can_checkpoint = plan.config, plan.skeleton.model.supports_gradient_checkpointing
    keys = [key for key in ("activation_checkpointing", "activation_offloading") if getattr(config, key) is False]
    remedies = [f"set {user_key(key)}: true" for key in keys[:1] if can_checkpoint]
    if not config.fast_path and config.task.is_causal:
        remedies.append("set fast_path: true")
    remedies += [_shorter_rows(plan), *_smaller_model(plan)]
    problem = f"The model, its optimizer and this example of {example.tokens:,} tokens do not fit in memory."
    return OutOfMemoryError(f"{problem} {_one_of(dict.fromkeys(remedies))}").at(example.file, example.line)


def microbatch_does_not_fit(plan: Plan, examples: int, tokens: int) -> UserError:
    can_be_auto = plan.config.device_train_microbatch_size != "auto"
    setting = "auto" if can_be_auto else max(1, examples // 2)
    problem = f"A micro-batch of {examples:,} examples and {tokens:,} tokens does not fit in memory."
    return OutOfMemoryError(f"{problem} Set {user_key('device_train_microbatch_size')}: {setting}.")


def _if_short_rows_fit(plan: Plan) -> list[str]:
    return [_shorter_rows(plan)] if fit_of(plan, _A_SHORT_ROW).is_safe else []


def _shorter_rows(plan: Plan) -> str:
    """Under a lower `max_seq_len` alone, a prompt that leaves no room for its replies would be dropped."""
    longest = plan.data.longest
    is_mostly_sampled = plan.config.objective.samples_replies and 2 * longest.labelled_tokens > longest.tokens
    return f"lower {user_key('objective.max_completion_length' if is_mostly_sampled else 'max_seq_len')}"


def _smaller_model(plan: Plan) -> Iterator[str]:
    without_teacher = memory_of_model(replace(plan, frozen_bytes=0)).model
    if plan.config.objective.has_teacher and without_teacher < device_capacity(plan.world):
        yield from _smaller_frozen_model(plan)
    yield from _changes_that_fit(plan)


def _smaller_frozen_model(plan: Plan) -> Iterator[str]:
    for key in plan.config.objective.frozen_models:
        frozen = plan.task.frozen_task
        assert frozen
        if NF4 in _smaller_sizes(frozen.config.model, frozen.architecture):
            yield f"set {_how_to_quantize(key, frozen.config.model, NF4)}"
        yield f"choose a smaller {key}"


def _smaller_sizes(model: ModelConfig, architecture: Any) -> list[Quantization]:
    smaller = (each for each in QUANTIZATIONS if not model.quantization or each.bits < model.quantization.bits)
    return [each for each in smaller if model.pretrained and can_load_in(each, architecture)]


def _how_to_quantize(section: str, model: ModelConfig, wanted: Quantization) -> str:
    values = {model.quantization: "false", wanted: "true"}
    return " and ".join(f"{user_key(f'{section}.{each.key}')}: {value}" for each, value in values.items() if each)


def _one_of(remedies: Iterable[str]) -> str:
    sentence = "; or ".join(remedies) or "use a device with more memory, or a smaller model"
    return f"{sentence[0].upper()}{sentence[1:]}."


def _changes_that_fit(plan: Plan) -> Iterator[str]:
    """Yields them from the cheapest to the dearest: settings, a smaller part to train, and then more devices."""
    capacity = device_capacity(plan.world)
    if fit_of(plan).is_safe:
        # The plan expects the run to fit and it did not, so there is less memory than the plan thinks.
        on_the_last_rung = fit_of(plan, capacity=0)
        capacity = int(_WORTHWHILE_SHARE * (on_the_last_rung.activations - on_the_last_rung.room))

    def fits(changed: Plan | None) -> bool:
        return changed is not None and fit_of(changed, capacity=capacity).is_safe

    yield from (text for text, changed in _changed_settings(plan) if fits(changed))
    for changes in (_smaller_tuning(plan), _more_devices(plan)):
        yield from next(([text] for text, changed in changes if fits(changed)), [])
    if plan.world.device.type == "cuda" and not plan.config.deepspeed_config:
        sharding = (plan.config.fsdp_config or FsdpConfig()).with_changes({"cpu_offload": True})
        if sharding != plan.config.fsdp_config and fits(changed_plan(plan, {"fsdp_config": sharding})):
            yield f"set {user_key('fsdp_config.cpu_offload: true')}"


def changed_plan(plan: Plan, settings: dict[str, Any], ranks: int | None = None) -> Plan | None:
    config = plan.config.with_changes(settings)
    task, context = plan.task.with_config(config), ContextRanks(size=config.context_parallel_size)
    world = replace(plan.world, size=ranks or plan.world.size, context=context)
    try:
        engine = choose_engine(config, world)
        precision = choose_precision(config.precision, world.device, world.is_planned)
        skeleton = (
            task.empty_module() if settings.keys() & {"model.peft_config", "model.train_vision"} else plan.skeleton
        )
        frozen_bytes = frozen_model_bytes(task, world, precision, engine.is_sharded)
    except UserError:
        return None
    parts: dict[str, Any] = {"config": config, "task": task, "world": world, "engine": engine, "precision": precision}
    return replace(plan, skeleton=skeleton, frozen_bytes=frozen_bytes, **parts)


def _changed_settings(plan: Plan) -> Iterator[_Change]:
    config = plan.config
    if config.device_train_microbatch_size not in ("auto", 1):
        key = "device_train_microbatch_size"
        yield f"set {user_key(key)}: auto", changed_plan(plan, {key: "auto"})
    for key in ("activation_checkpointing", "activation_offloading"):
        if getattr(config, key) is False:
            yield f"set {user_key(key)}: true", changed_plan(plan, {key: True})
    if (lora := config.model.peft_config) and lora.lora_dropout and not config.model.pretrained_lora_id_or_path:
        # It keeps masks for backward, and rules tiles out.
        without_dropout = {"model.peft_config": lora.with_changes({"lora_dropout": 0.0})}
        yield f"set {user_key('model.peft_config.lora_dropout')}: 0", changed_plan(plan, without_dropout)
    if config.model.train_vision is True:
        key = "model.train_vision"
        yield f"set {user_key(key)}: projector", changed_plan(plan, {key: "projector"})
    if plan.precision == "fp32" and choose_precision("auto", plan.world.device, plan.world.is_planned) != "fp32":
        yield "set precision: auto", changed_plan(plan, {"precision": "auto"})
    if config.optimizer.name == "adamw" and not config.optimizer.amsgrad and config.origin.takes_our_keys:
        yield f"set {user_key('optimizer.name')}: adamw_8bit", changed_plan(plan, {"optimizer.name": "adamw_8bit"})


def _smaller_tuning(plan: Plan) -> Iterator[_Change]:
    model, set_lora = plan.config.model, f"set {user_key('model.peft_config: {}')}"
    adapted = plan if model.has_adapter else None
    if not adapted and plan.config.origin.takes_our_keys:
        yield set_lora, (adapted := changed_plan(plan, {"model.peft_config": LoraConfig()}))
    if adapted and plan.config.task.is_causal:
        for size in _smaller_sizes(model, plan.task.architecture):
            text = f"{'set' if model.has_adapter else f'{set_lora} and'} {_how_to_quantize('model', model, size)}"
            yield text, changed_plan(adapted, {"model": adapted.config.model.with_quantization(size)})


def _more_devices(plan: Plan) -> Iterator[_Change]:
    """Yields twice as many devices each time. They shard the model, and split its rows if that is not enough."""
    config, ranks = plan.config, max(2, plan.world.size)
    sharding = _full_sharding(plan)
    most_splits = 1 if why_no_context_parallel(plan.task) else head_shape(plan.task.architecture)[0]
    while plan.world.device.type != "mps" and ranks <= _MOST_DEVICES:
        how, size = [_HOW_TO_SHARD[key] for key in sharding], config.context_parallel_size
        where = f"shard over {ranks:,} devices" if ranks > plan.world.size else "shard"
        yield where + "".join(f" with {each}" for each in how), changed_plan(plan, sharding, ranks)
        while ranks % (size := 2 * size) == 0 and size <= most_splits:
            text = f"{where} with {' and '.join([*how, f'context_parallel_size: {size}'])}"
            yield text, changed_plan(plan, {**sharding, "context_parallel_size": size}, ranks)
        ranks *= 2


def _full_sharding(plan: Plan) -> dict[str, Any]:
    """Returns the setting with which the weights are sharded too, unless they are already."""
    if (deepspeed := plan.config.deepspeed_config) and deepspeed.zero_optimization.stage < 3:
        return {"deepspeed_config.zero_optimization.stage": 3}
    return {} if plan.engine.is_sharded else {"fsdp_config": FsdpConfig()}
