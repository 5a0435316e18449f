"""The ways of keeping fewer activations on the device. They cost time, and change a result only by rounding."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from llmfoundry.models.offloading import Offloader
from llmfoundry.models.recomputing import checkpoint_options
from llmfoundry.utils.compat import enable_activation_checkpointing


@dataclass(frozen=True)
class ActivationSavings:
    checkpointed_layers: int = 0
    layers: int = 1
    is_tiled: bool = False
    is_offloaded: bool = False

    @property
    def checkpointed_share(self) -> float:
        return self.checkpointed_layers / self.layers

    def __str__(self) -> str:
        count = "all" if self.checkpointed_share == 1 else f"{self.checkpointed_layers} of {self.layers}"
        others = {"MLPs and norms in tiles": self.is_tiled, "the layers' inputs in host memory": self.is_offloaded}
        added = " and ".join(text for text, is_on in others.items() if is_on)
        return f"{count} layers, with {added}" if added else f"{count} layers"


def checkpointable_layers(model: Any) -> list[Any]:
    """A model without transformers' class of layers has one switch for all of them, and this list is empty."""
    return [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]


def checkpoint_first_layers(model: Any, count: int, device: torch.device) -> None:
    """Backward starts at the last layers, so by the time that it recomputes one, their activations are gone."""
    if not any(getattr(each, "gradient_checkpointing", False) for each in model.modules()):
        enable_activation_checkpointing(model, **checkpoint_options(device))
    for number, layer in enumerate(checkpointable_layers(model)):
        layer.gradient_checkpointing = number < count


def offload_inputs(model: Any, device: torch.device) -> None:
    offloader = Offloader(device)
    for layer in checkpointable_layers(model):
        layer._gradient_checkpointing_func = partial(offloader.checkpoint, layer._gradient_checkpointing_func)
