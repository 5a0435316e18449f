"""Estimates what a sharding engine holds beside its shards: gathered weights, and gradients on their way out."""

from collections.abc import Collection

import torch

from llmfoundry.engines.precision import COMPUTE_DTYPES
from llmfoundry.models.architectures import repeated_layers, untied_embeddings
from llmfoundry.models.quantized import BYTES_PER_WEIGHT
from llmfoundry.preflight.plan import Plan

Parameters = Collection[torch.nn.Parameter]


def buffer_bytes(plan: Plan) -> int:
    if not plan.engine.is_sharded:
        return 0
    layers = [set(each.parameters()) for each in repeated_layers(plan.skeleton)]
    embeddings = untied_embeddings(plan.skeleton.model)
    outer = set(plan.skeleton.parameters()).difference(*layers, embeddings.parameters() if embeddings else ())
    layer = max(layers, key=_count, default=set())
    if plan.config.deepspeed_config and not plan.engine.gathers_for_each_module:
        # ZeRO-1 and 2 gather nothing. The largest gradient is copied to be reduced.
        return 4 * (max(each.numel() for each in plan.trained.values()) + _trained_count(layer))
    # The head stays gathered through a micro-batch. While one layer works, the next one is arriving.
    gathered = _gathered_bytes(plan, outer, 0) + 2 * _gathered_bytes(
        plan, layer, plan.quantized_count // max(1, len(layers))
    )
    # Embeddings with their own turn are as large as the head. They arrive in one buffer, and are copied to another.
    return gathered + max(4 * _trained_count(layer), _gathered_bytes(plan, outer, 0) if embeddings else 0)


def _gathered_bytes(plan: Plan, parameters: Parameters, quantized: int) -> int:
    config, width = plan.config, COMPUTE_DTYPES[plan.precision].itemsize
    # ZeRO-3 sends trained weights in the compute type, and then widens them again.
    is_widened = config.deepspeed_config or (config.fsdp_config and config.fsdp_config.mixed_precision == "FULL")
    widened = _trained_count(parameters) if is_widened else 0
    return int(width * _count(parameters) + (4 - width) * widened - (width - BYTES_PER_WEIGHT) * quantized)


def _count(parameters: Parameters) -> int:
    return sum(each.numel() for each in parameters)


def _trained_count(parameters: Parameters) -> int:
    return _count([each for each in parameters if each.requires_grad])
