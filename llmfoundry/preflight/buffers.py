"""Estimates what a sharding engine holds beside its shards: gathered weights, and gradients on their way out."""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from llmfoundry.engines.precision import COMPUTE_DTYPES
from llmfoundry.models.architectures import repeated_layers, untied_embeddings
from llmfoundry.models.quantized import BYTES_PER_WEIGHT
from llmfoundry.preflight.plan import Plan

Parameters = Collection[torch.nn.Parameter]


@dataclass(frozen=True)
class Buffers:
    """In bytes. The last two come and go, so they count against the activations of their moment."""

    gathered: int = 0
    in_a_layer: int = 0
    at_the_ends: int = 0
    """Before the first layer's forward and after its backward, when no activations are kept."""


def estimate_buffers(plan: Plan) -> Buffers:
    if not plan.engine.is_sharded:
        return Buffers()
    layers = [set(each.parameters()) for each in repeated_layers(plan.skeleton)]
    embeddings = set(module.parameters()) if (module := untied_embeddings(plan.skeleton.model)) else set()
    outer, layer = (
        set(plan.skeleton.parameters()).difference(*layers, embeddings),
        max(layers, key=_count, default=set()),
    )
    # A whole gradient is copied to be reduced.
    of_layer, of_outer = (8 * _trained_count(each) for each in (layer, outer))
    if plan.config.deepspeed_config and not plan.engine.gathers_for_each_module:
        return Buffers(0, of_layer, of_outer)
    # The head stays gathered through a micro-batch. While one layer works, the next one is arriving.
    gathered = _gathered_bytes(plan, outer) + 2 * _gathered_bytes(
        plan, layer, plan.quantized_count // max(1, len(layers))
    )
    # Weights arrive in one buffer, and are copied to another.
    return Buffers(
        gathered, of_layer, max(of_outer, _gathered_bytes(plan, outer), 2 * _gathered_bytes(plan, embeddings))
    )


def _gathered_bytes(plan: Plan, parameters: Parameters, quantized: int = 0) -> int:
    config, width = plan.config, COMPUTE_DTYPES[plan.precision].itemsize
    # ZeRO-3 sends trained weights in the compute type, and then widens them again.
    is_widened = config.deepspeed_config or (config.fsdp_config and config.fsdp_config.mixed_precision == "FULL")
    widened = _trained_count(parameters) if is_widened else 0
    return int(width * _count(parameters) + (4 - width) * widened - (width - BYTES_PER_WEIGHT) * quantized)


def _count(parameters: Parameters) -> int:
    return sum(each.numel() for each in parameters)


def _trained_count(parameters: Parameters) -> int:
    return _count([each for each in parameters if each.requires_grad])
