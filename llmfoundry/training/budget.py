"""Works out from the free memory how many tokens fit in a micro-batch, and how many labels in a slice of the head."""

from dataclasses import dataclass

from llmfoundry.distributed.world import World
from llmfoundry.models.head import LABELS_PER_SLICE
from llmfoundry.preflight.memory import USABLE_SHARE
from llmfoundry.utils.device_memory import free_bytes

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
