"""What a vision tower costs in a step that runs it, from its shapes alone."""

from functools import cached_property
from typing import Any

import torch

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
        """Returns what stays beside the text model's activations, for each token of a micro-batch."""
        if not self._plan.task.runs_tower:
            return 0
        checkpointed = min(self._layers, savings.checkpointed_layers)
        # Backward needs one more layer.
        whole = self._layers - checkpointed + 1 if self._layers else 0
        return self._patches * (self._of_pixels + whole * self._of_a_layer + checkpointed * 4 * self._hidden)

    @property
    def at_work(self) -> float:
        """What a tower needs for each token even if it is frozen, before the text model has any activations."""
        return self._patches * (self._of_pixels + self._of_a_layer) if self._plan.task.runs_tower else 0

    @cached_property
    def _of_a_layer(self) -> float:
        """For a patch, each linear layer keeps about its input and its output, and each norm its input in fp32."""
        model, width = towers.without_peft(self._plan.skeleton.model), self._plan.optimizations.dtype.itemsize
        with towers.with_towers(model):
            layers = towers.tower_modules(model)
        linear = (each for name, each in layers.items() if isinstance(each, torch.nn.Linear) and "lora_" not in name)
        # An RMSNorm is written in several operations, and keeps the normalized values too.
        norms = {"LayerNorm": 4, "RMSNorm": 8}
        of_norms = sum(size for each in layers.values() for kind, size in norms.items() if kind in type(each).__name__)
        total = width * sum(each.in_features + each.out_features for each in linear) + of_norms * self._hidden
        return total / (getattr(self._shape, "depth", None) or getattr(self._shape, "num_hidden_layers", 1))

    @property
    def _of_pixels(self) -> int:
        """A patch's pixels arrive in fp32, and are cast. Qwen repeats them as the frames of a video."""
        values = 3 * getattr(self._shape, "patch_size", 0) ** 2 * getattr(self._shape, "temporal_patch_size", 1)
        return (4 + self._plan.optimizations.dtype.itemsize) * values

    @property
    def _shape(self) -> Any:
        return self._plan.task.architecture.vision_config

    @property
    def _hidden(self) -> int:
        return getattr(self._shape, "embed_dim", None) or self._shape.hidden_size

    @cached_property
    def _modules(self) -> set[Any]:
        vision = self._plan.skeleton.vision
        return {each for part in vision.parts for each in part.modules()} if vision else set()

    @cached_property
    def _patches(self) -> float:
        """The patches for each token of a micro-batch that is as full of images as any example."""
        examples = (each for share in (*self._plan.work.shares, [self._plan.data.longest]) for each in share)
        share = max(each.image_tokens / each.tokens for each in examples)
        return share * patches_per_token(self._plan.task.architecture)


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
