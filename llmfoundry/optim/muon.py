"""torch's Muon for matrices that FSDP2 has sharded by rows.

Given sharded tensors, torch's own runs a collective for each product, and fails on a matrix with fewer rows than
shards. Here the momentum stays sharded, and each update is gathered once.
"""

from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

# Scaled in this way, Muon's updates are as large as AdamW's, so one learning rate serves both.
_SCALING = "match_rms_adamw"


def build_muon(groups: list[dict[str, Any]], momentum: float) -> torch.optim.Optimizer:
    if isinstance(groups[0]["params"][0], DTensor):
        return ShardedMuon(groups, momentum)
    return torch.optim.Muon(groups, momentum=momentum, adjust_lr_fn=_SCALING)


class ShardedMuon(torch.optim.Optimizer):
    def __init__(self, groups: Iterable[dict[str, Any]], momentum: float) -> None:
        super().__init__(groups, {"momentum": momentum})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            lr, momentum = group["lr"], group["momentum"]
            for parameter in (each for each in group["params"] if each.grad is not None):
                if not (state := self.state[parameter]):
                    state["momentum_buffer"] = torch.zeros_like(parameter)
                average = state["momentum_buffer"].lerp_(parameter.grad, 1 - momentum)
                whole = _orthogonal_step(cast(DTensor, parameter.grad.lerp(average, momentum)).full_tensor(), lr)
                own_rows = distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
                parameter.mul_(1 - lr * group["weight_decay"]).add_(own_rows)


def _orthogonal_step(direction: Tensor, lr: float) -> Tensor:
    """Returns what torch's Muon adds to a matrix for this direction."""
    step = torch.zeros_like(direction)
    step.grad = direction
    torch.optim.Muon([step], lr, weight_decay=0, momentum=0, nesterov=False, adjust_lr_fn=_SCALING).step()
    return step
