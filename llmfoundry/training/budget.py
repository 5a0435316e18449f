"""Works out from the free memory how many tokens fit in a micro-batch, and how many labels in a slice of the head."""

import os
from dataclasses import dataclass

import psutil
import torch

from llmfoundry.distributed.world import World
from llmfoundry.models.head import LABELS_PER_SLICE
from llmfoundry.preflight.memory import USABLE_SHARE

FEWEST_LABELS_PER_SLICE = 16
# The output head's share of a micro-batch's memory. The rest is better spent on more tokens than on a larger slice.
_SHARE_OF_THE_HEAD = 0.25


@dataclass(frozen=True)
class MemoryNeeds:
    """The bytes that a micro-batch takes, beside the weights and the optimizer's state."""

    fixed: float
    per_token: float
    per_label: float
    """The bytes for each label in a slice of the head."""


@dataclass(frozen=True)
class Budget:
    tokens: int
    labels_per_slice: int


def largest_budget(needs: MemoryNeeds, world: World) -> Budget:
    """Returns the largest budget that fits on the rank with the least free memory."""
    room = -world.max([needs.fixed - USABLE_SHARE[world.device.type] * free_bytes(world.device)])[0]
    per_token, labels = world.max([needs.per_token])[0], LABELS_PER_SLICE[world.device.type]
    while labels > FEWEST_LABELS_PER_SLICE and labels * needs.per_label > _SHARE_OF_THE_HEAD * room:
        labels //= 2
    return Budget(int((room - labels * needs.per_label) / per_token), labels)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
