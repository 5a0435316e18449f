"""What a model's output head reads, and what the model does to the head's logits afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from llmfoundry.models.families import FAMILIES

_CAPS = "final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap"
_MULTIPLIERS = "logit_scale", "lm_head_multiplier", "output_multiplier"


def logit_cap(architecture: Any) -> float | None:
    if (family := FAMILIES.get(architecture.model_type)) and family.ignores_logit_cap:
        return None
    return next(filter(None, (getattr(architecture.get_text_config(), name, None) for name in _CAPS)), None)


def logit_scale(architecture: Any) -> float:
    """Return what the logits are multiplied by, before any soft-cap."""
    text = architecture.get_text_config()
    multiplier = next(filter(None, (getattr(text, name, None) for name in _MULTIPLIERS)), 1.0)
    return multiplier / (getattr(text, "logits_scaling", None) or 1.0)


@contextmanager
def intercepting(head: torch.nn.Module) -> Iterator[list[Tensor]]:
    """Collect the head's inputs during a model's own forward, and leave it only one token to compute logits for."""
    inputs: list[Tensor] = []

    def keep(module: torch.nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        inputs.append(arguments[0])
        return arguments[0][:1, :1]

    with head.register_forward_pre_hook(keep):
        yield inputs
