"""torch.compile for a model's layers. They share their compiled code, which takes any number of tokens."""

from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer


def why_not_compile(device: torch.device) -> str | None:
    try:
        torch.compile(lambda values: values.sin() + 1)(torch.zeros(8, device=device))
    except Exception as error:
        # It needs a C compiler, and on a GPU Triton.
        return repr(error)[:300]
    return None


def compile_layers(model: Any) -> None:
    if getattr(model, "is_quantized", False):
        return
    # A layer is small enough already for DDP to overlap its reductions.
    torch._dynamo.config.optimize_ddp = False
    torch._dynamo.config.recompile_limit = 64
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            # Attention breaks the graph, and a break inside a checkpoint would leave all of the layer uncompiled.
            for part in layer.children() if layer.gradient_checkpointing else [layer]:
                part.compile(dynamic=True)
