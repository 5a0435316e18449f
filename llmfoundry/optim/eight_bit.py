"""AdamW with 8-bit moments (Dettmers et al. 2022), in bitsandbytes' kernel.

A moment is stored as one code for each value, and one scale for each block of values. bitsandbytes' own optimizer does
not take sharded parameters, so this one hands the kernel a rank's flattened shard.
"""

import functools
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from llmfoundry.engines.engine import local_shard
from llmfoundry.models.quantized import import_without_hub_kernel

BLOCK = 256
MOMENTS = "exp_avg", "exp_avg_sq"
SCALES = "_scales"
"""The scales of a moment have its name with this ending."""

BYTES_PER_WEIGHT = len(MOMENTS) * (1 + 4 / BLOCK)
# The CPU's kernel makes several fp32 copies of what it is given.
VALUES_AT_A_TIME = 2**24


class AdamW8bit(torch.optim.Optimizer):
    def __init__(self, groups: Iterable[dict[str, Any]], eps: float) -> None:
        super().__init__(groups, {"eps": eps})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                weights, state = local_shard(parameter).view(-1), self.state[parameter]
                if not state:
                    state |= _empty_state(weights)
                state["step"] += 1
                if len(weights):
                    _update(weights, local_shard(parameter.grad).reshape(-1), state, group)


def quantize(values: Tensor, moment: str) -> tuple[Tensor, Tensor]:
    """Returns the codes and the scales of a moment's values."""
    codes, state = _kernels().quantize_blockwise(values, _code_values(moment, values.device), blocksize=BLOCK)
    return codes, state.absmax


def dequantize(codes: Tensor, scales: Tensor, moment: str) -> Tensor:
    return _code_values(moment, codes.device)[codes.int()] * scales.repeat_interleave(BLOCK)[: len(codes)]


def _empty_state(weights: Tensor) -> dict[str, Tensor]:
    state = {"step": torch.zeros((), dtype=torch.int64)}
    for moment in MOMENTS:
        state[moment] = torch.zeros_like(weights, dtype=torch.uint8)
        state[moment + SCALES] = weights.new_zeros(-(-len(weights) // BLOCK))
    return state


def _update(weights: Tensor, gradient: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
    values = [each.split(VALUES_AT_A_TIME) for each in (gradient, weights, *(state[moment] for moment in MOMENTS))]
    scales = [state[moment + SCALES].split(VALUES_AT_A_TIME // BLOCK) for moment in MOMENTS]
    code_values = [_code_values(moment, weights.device) for moment in MOMENTS]
    # The two zeros are settings of another optimizer that the kernel also computes.
    settings = *group["betas"], 0.0, 0.0, group["eps"], int(state["step"]), group["lr"]
    for part, its_scales in zip(zip(*values, strict=True), zip(*scales, strict=True), strict=True):
        _kernels().optimizer_update_8bit_blockwise(
            "adam", *part, *settings, *code_values, *its_scales, weight_decay=group["weight_decay"]
        )


@functools.cache
def _code_values(moment: str, device: torch.device) -> Tensor:
    """Returns the value that each of the 256 codes stands for. The second moment is never negative."""
    return _kernels().create_dynamic_map(signed=moment == MOMENTS[0]).to(device)


@functools.cache
def _kernels() -> ModuleType:
    import_without_hub_kernel()
    from bitsandbytes import functional

    return functional
