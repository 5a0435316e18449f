"""Estimates the memory that each device will need, from the model's shapes alone."""

from dataclasses import dataclass, replace

import psutil
import torch

from llmfoundry.distributed.world import ranks_on_this_node
from llmfoundry.engines.choice import choose_engine
from llmfoundry.engines.precision import COMPUTE_DTYPES
from llmfoundry.models.quantized import BYTES_PER_WEIGHT
from llmfoundry.preflight.activations import estimate_activations
from llmfoundry.preflight.plan import Plan

# Python, torch and the tokenizer on a CPU; the context and kernels on a GPU.
_RUNTIME_BYTES = 600_000_000
# Resident bytes for each byte of activations, measured with glibc, which cannot reuse all that is freed.
_CPU_FRAGMENTATION = 1.35
# The share of the free memory that micro-batches may use. The rest is for fragmentation and, outside CUDA, for other
# programs.
USABLE_SHARE = {"cuda": 0.85, "mps": 0.6, "cpu": 0.6}


@dataclass(frozen=True)
class Memory:
    """The estimated memory of one device, in bytes."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    runtime: int = _RUNTIME_BYTES

    @property
    def total(self) -> int:
        return sum(vars(self).values())

    @property
    def model(self) -> int:
        """The bytes that do not depend on the size of a micro-batch."""
        return self.weights + self.gradients + self.optimizer


def estimate_memory(plan: Plan) -> Memory:
    config, fractions, trained = plan.config, plan.engine.fractions, plan.trained_count
    width = COMPUTE_DTYPES[plan.precision].itemsize
    weights = 4 * trained + (width if config.model.peft_config else 4) * (plan.parameter_count - trained)
    weights -= int((width - BYTES_PER_WEIGHT) * plan.quantized_count)
    memory = Memory(
        # A named reference is unloaded before the model loads, but a teacher stays in memory.
        weights=int(fractions.weights * weights) + (plan.frozen_bytes if config.objective.teacher else 0),
        gradients=int(fractions.gradients * 4 * trained),
        optimizer=int(4 * trained * (fractions.moments * config.moments + fractions.master_weights)),
        activations=int(estimate_activations(plan) * (_CPU_FRAGMENTATION if plan.world.device.type == "cpu" else 1)),
    )
    if plan.world.device.type == "cuda" and config.device_train_microbatch_size == "auto":
        # The micro-batches shrink to fit the GPU's remaining memory.
        left = max(0, int(USABLE_SHARE["cuda"] * (device_capacity(plan.world.device) - memory.model)))
        return replace(memory, activations=min(memory.activations, left))
    return memory


def offloaded_bytes(plan: Plan) -> int:
    """Returns the bytes of weights, gradients and optimizer state that the ranks of a node keep in host memory."""
    on_the_host = choose_engine(plan.config, replace(plan.world, device=torch.device("cpu")))
    of_a_rank = estimate_memory(replace(plan, engine=on_the_host)).model - estimate_memory(plan).model
    return of_a_rank * ranks_on_this_node(plan.world)


def device_capacity(device: torch.device) -> int:
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        return int(total * torch.cuda.get_per_process_memory_fraction(device))
    return psutil.virtual_memory().total + psutil.swap_memory().total
