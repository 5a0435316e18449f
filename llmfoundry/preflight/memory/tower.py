"""What a vision tower costs in a step that runs it, from its shapes alone."""

from functools import cached_property
from typing import Any

from llmfoundry.models import towers
from llmfoundry.models.activations import ActivationSavings, checkpointable_layers
from llmfoundry.preflight.plan import Plan
from llmfoundry.tasks.task import Task

# The keys for the side of the square of patches that become one token.
_MERGED_SIDES = "spatial_merge_size", "scale_factor", "pooling_kernel_size"


class TowerActivations:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._layers = sum(map(self._modules.__contains__, checkpointable_layers(plan.skeleton.model)))

    def of_text(self, savings: ActivationSavings) -> ActivationSavings:
        """Returns the text model's part of the savings. A trained tower's layers are checkpointed first."""
        count, layers = max(0, savings.checkpointed_layers - self._layers), max(1, savings.layers - self._layers)
        return ActivationSavings(count, layers, savings.is_tiled, savings.is_offloaded)

    def per_token(self, savings: ActivationSavings) -> float:
        """Returns the bytes for each token of a micro-batch that is as full of pictures as any example."""
        if not self._plan.task.runs_tower:
            return 0
        shape, checkpointed = self._plan.task.architecture.vision_config, min(self._layers, savings.checkpointed_layers)
        hidden = getattr(shape, "embed_dim", None) or shape.hidden_size
        inner = getattr(shape, "intermediate_size", None) or 4 * hidden
        of_a_layer = self._plan.optimizations.dtype.itemsize * (10 * hidden + 3 * inner)
        # One more layer is at work, which is all that a frozen tower needs.
        per_patch = (self._layers - checkpointed + 1) * of_a_layer + checkpointed * 4 * hidden
        return per_patch * patches_per_token(self._plan.task.architecture) * self._image_share

    @cached_property
    def _modules(self) -> set[Any]:
        vision = self._plan.skeleton.vision
        return {each for part in vision.parts for each in part.modules()} if vision else set()

    @cached_property
    def _image_share(self) -> float:
        examples = (each for share in (*self._plan.work.shares, [self._plan.data.longest]) for each in share)
        return max(each.image_tokens / each.tokens for each in examples)


def patches_per_token(architecture: Any) -> float:
    vision = architecture.vision_config
    if tokens := getattr(architecture, "mm_tokens_per_image", None):
        return (vision.image_size // vision.patch_size) ** 2 / tokens
    sides = (getattr(each, key, None) for each in (architecture, vision) for key in _MERGED_SIDES)
    return next(filter(None, sides), 1) ** 2


def frozen_tower_bytes(task: Task, model: Any, width: int) -> int:
    """Returns the memory of a frozen tower that runs in every step. Each device has all of it."""
    if task.config.model.train_vision or not task.runs_tower:
        return 0
    return width * sum(each.numel() for each in towers.vision_parameters(model))
