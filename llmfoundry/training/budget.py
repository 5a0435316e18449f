"""Works out from the free memory how many tokens fit in a micro-batch, and how many labels in a slice of the head."""

from dataclasses import dataclass

from llmfoundry.distributed.world import World
from llmfoundry.preflight.ladder import labels_per_slice
from llmfoundry.preflight.memory import USABLE_SHARE
from llmfoundry.utils.device_memory import free_bytes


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


def largest_budget(needs: MemoryNeeds, fewest_tokens: int, world: World) -> Budget:
    """Returns the largest budget that fits on the rank with the least free memory. It may have too few tokens."""
    lack, per_token = world.max(
        [needs.fixed - USABLE_SHARE[world.device.type] * free_bytes(world.device), needs.per_token]
    )
    labels = labels_per_slice(-lack, fewest_tokens * per_token, needs.per_label, world.device)
    return Budget(int((-lack - labels * needs.per_label) / per_token), labels)
