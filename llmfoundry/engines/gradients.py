"""Arithmetic on gradients that must come out the same however they are sharded."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from llmfoundry.config.optimization import ClippingConfig

# torch's norm on the CPU adds in fp32 from left to right, and is off by 1e-3 over tens of millions of values.
_VALUES_PER_NORM = 2**16


def gradients_of(parameters: Iterable[torch.nn.Parameter]) -> list[Tensor]:
    """Returns the gradients, with zeros for unused parameters. Flat shards have those too, so all engines agree."""
    gradients = []
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradients.append(parameter.grad)
    return gradients


def squared_norm(gradients: Sequence[Tensor]) -> float:
    parts = [gradient.flatten() for gradient in gradients if gradient.numel()]
    if not parts:
        return 0.0
    if parts[0].device.type == "cpu":
        parts = [run for part in parts for run in part.split(_VALUES_PER_NORM)]
    return torch.stack(torch._foreach_norm(parts)).cpu().double().square().sum().item()


def unscale_and_clip(gradients: Sequence[Tensor], norm: float, scale: float, clipping: ClippingConfig | None) -> None:
    """Unscales and clips the gradients in place. `norm` is the unscaled norm of the whole gradient over all ranks."""
    factor = 1 / scale
    if clipping and clipping.clipping_type == "norm":
        factor *= min(1.0, clipping.clipping_threshold / (norm + 1e-6))
    if factor != 1:
        torch._foreach_mul_(list(gradients), factor)
    if clipping and clipping.clipping_type == "value":
        for gradient in gradients:
            gradient.clamp_(-clipping.clipping_threshold, clipping.clipping_threshold)
