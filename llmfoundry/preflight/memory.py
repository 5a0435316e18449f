"""The memory that each device will need, from shapes alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import psutil
import torch

from llmfoundry.engines.precision import COMPUTE_DTYPES
from llmfoundry.models.head import LABELS_PER_SLICE
from llmfoundry.models.quantized import BYTES_PER_WEIGHT
from llmfoundry.utils.exceptions import OutOfMemoryError

if TYPE_CHECKING:
    from llmfoundry.preflight.plan import Plan

# Python, torch and the tokenizer on a CPU; the context and kernels on a GPU.
_RUNTIME_BYTES = 600_000_000


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    runtime: int = _RUNTIME_BYTES

    @property
    def total(self) -> int:
        return sum(vars(self).values())


def estimate_memory(plan: Plan) -> Memory:
    config, held, trained = plan.config, plan.engine.held, plan.trained_count
    width = COMPUTE_DTYPES[plan.precision].itemsize
    weights = 4 * trained + (width if config.model.peft_config else 4) * (plan.parameter_count - trained)
    weights -= int((width - BYTES_PER_WEIGHT) * plan.quantized_count)
    return Memory(
        weights=int(held.weights * weights),
        gradients=int(held.gradients * 4 * trained),
        optimizer=int(held.moments * 4 * trained * config.moments),
        activations=int(_activations(plan, width)),
    )


def check_memory(plan: Plan) -> None:
    """Activations can be made to fit. The rest cannot."""
    memory, device = estimate_memory(plan), plan.world.device
    needed = memory.weights + memory.gradients + memory.optimizer
    if needed > (capacity := device_capacity(device)):
        raise OutOfMemoryError(
            f"Weights, gradients and the optimizer need {needed / 1e9:,.1f} GB on each device, and this {device.type} "
            f"has {capacity / 1e9:,.1f} GB. Set model.peft_config, or shard over more devices with fsdp_config."
        )


def device_capacity(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total + psutil.swap_memory().total


def _activations(plan: Plan, width: int) -> float:
    """What one micro-batch keeps for backward, and the logits."""
    shape, work = plan.task.architecture.get_text_config(), plan.work
    hidden, layers = getattr(shape, "hidden_size", 0), getattr(shape, "num_hidden_layers", 1)
    inner = getattr(shape, "intermediate_size", None) or 4 * hidden
    inner = (inner if isinstance(inner, int) else max(inner)) * (getattr(shape, "num_experts_per_tok", None) or 1)
    # Norms keep fp32 whatever the compute type is.
    layer = width * (6 * hidden + 4 * inner) + 4 * 4 * hidden
    per_token = layer + layers * 4 * hidden if plan.config.activation_checkpointing is True else layers * layer
    rows = min(work.microbatch_labels, LABELS_PER_SLICE[plan.world.device.type])
    logits = 3 * work.microbatch_tokens if plan.task.why_not_fast else 2 * rows
    return per_token * work.microbatch_tokens + 4 * logits * shape.vocab_size * (not plan.task.KIND.has_new_head)
