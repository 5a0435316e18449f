"""The errors for a run that does not fit in memory. Each names only settings that are not in use and would help."""

from collections.abc import Iterator

import torch

from llmfoundry.data.steps import Example
from llmfoundry.engines.precision import COMPUTE_DTYPES, choose_precision
from llmfoundry.models.quantized import BYTES_PER_WEIGHT
from llmfoundry.preflight.memory import device_capacity, estimate_memory, offloaded_bytes
from llmfoundry.preflight.plan import Plan
from llmfoundry.utils.exceptions import OutOfMemoryError, UserError
from llmfoundry.utils.key_names import user_key

_LORA, _4_BITS = "model.peft_config: {}", "model.load_in_4bit: true"


def check_memory(plan: Plan) -> None:
    """Raises if weights, gradients and optimizer state do not fit. Activations can always be made smaller."""
    needed, device = estimate_memory(plan).model, plan.world.device
    capacity = device_capacity(device)
    for key in plan.config.objective.frozen_models:
        if plan.frozen_bytes > capacity:
            raise OutOfMemoryError(
                f"{key} needs {plan.frozen_bytes / 1e9:,.2f} GB on each device, and this {device.type} has "
                f"{capacity / 1e9:,.2f} GB. {_one_of([*_smaller_frozen_model(plan)])}"
            )
    if needed > capacity:
        raise OutOfMemoryError(
            f"Weights, gradients and the optimizer need {needed / 1e9:,.2f} GB on each device, and this {device.type} "
            f"has {capacity / 1e9:,.2f} GB. {_one_of([*_smaller_model(plan)])}"
        )
    if (offloaded := offloaded_bytes(plan)) > (host := device_capacity(torch.device("cpu"))):
        raise OutOfMemoryError(
            f"What is offloaded needs {offloaded / 1e9:,.2f} GB on each node, and this one has {host / 1e9:,.2f} GB. "
            "Use more nodes, or offload less."
        )


def model_does_not_fit(plan: Plan) -> OutOfMemoryError:
    advice = _one_of([*_smaller_model(plan)])
    return OutOfMemoryError(f"The model and its optimizer do not fit in the memory that is free. {advice}")


def example_does_not_fit(plan: Plan, example: Example, can_checkpoint: bool) -> UserError:
    remedies = ["set activation_checkpointing: true"] if can_checkpoint else []
    if not plan.config.fast_path and plan.config.task.is_causal:
        remedies.append("set fast_path: true")
    remedies.append(f"lower {user_key('max_seq_len')}")
    problem = f"The model, its optimizer and this example of {example.tokens:,} tokens do not fit in memory."
    return OutOfMemoryError(f"{problem} {_one_of([*remedies, *_smaller_model(plan)])}").at(example.file, example.line)


def microbatch_does_not_fit(plan: Plan, examples: int, tokens: int) -> UserError:
    can_be_auto = plan.config.device_train_microbatch_size != "auto"
    setting = "auto" if can_be_auto else max(1, examples // 2)
    problem = f"A micro-batch of {examples:,} examples and {tokens:,} tokens does not fit in memory."
    return OutOfMemoryError(f"{problem} Set {user_key('device_train_microbatch_size')}: {setting}.")


def _smaller_model(plan: Plan) -> Iterator[str]:
    """Yields the settings that would put less of the model on a device, if the rest would then fit."""
    config, device = plan.config, plan.world.device
    capacity, frozen = device_capacity(device), plan.parameter_count - plan.trained_count
    if config.objective.teacher:
        if estimate_memory(plan).model - plan.frozen_bytes < capacity:
            yield from _smaller_frozen_model(plan)
        capacity -= plan.frozen_bytes
    width = COMPUTE_DTYPES[plan.precision].itemsize
    can_quantize = config.task.is_causal and config.model.pretrained and not config.model.load_in_4bit
    can_quantize &= not plan.engine.is_sharded
    if not config.translator and not config.model.has_adapter and width * plan.parameter_count < capacity:
        yield f"set {user_key(_LORA)}"
    elif can_quantize and width * plan.parameter_count - (width - BYTES_PER_WEIGHT) * plan.linear_count < capacity:
        yield f"set {_4_BITS}" if config.model.has_adapter else f"set {user_key(_LORA)} and {_4_BITS}"
    has_16_bits = choose_precision("auto", device) != "fp32"
    if config.model.has_adapter and width == 4 and has_16_bits and 2 * frozen < capacity:
        yield "set precision: auto"
    if device.type == "cuda" and not config.model.load_in_4bit and not plan.engine.is_sharded:
        yield "shard over more devices with fsdp_config: {}, or set fsdp_config.cpu_offload: true"
    elif device.type != "mps" and not config.model.load_in_4bit:
        yield "shard over more devices" + ("" if plan.engine.is_sharded else " with fsdp_config: {}")


def _smaller_frozen_model(plan: Plan) -> Iterator[str]:
    for key, model in plan.config.objective.frozen_models.items():
        # Each rank holds all of a model in 4 bits, which may be more than its shard was.
        if not model.load_in_4bit and not plan.engine.is_sharded:
            yield f"set {key}.load_in_4bit: true"
        yield f"choose a smaller {key}"


def _one_of(remedies: list[str]) -> str:
    sentence = "; or ".join(remedies) or "use a device with more memory, or a smaller model"
    return f"{sentence[0].upper()}{sentence[1:]}."
