"""Attention over a prefix forest, registered with transformers so that no model code is copied."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor

from llmfoundry.data.forest import Forest

FOREST_ATTENTION = "llmfoundry_forest"


class Kernel(Protocol):
    """Made once for a micro-batch and a window, and called by every layer that has that window."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, cap: float | None, dropout: float
    ) -> Tensor:
        """From [1, heads, tokens, head_dim] to [1, tokens, heads, head_dim]. Keys may have fewer heads."""


MakeKernel = Callable[[Forest, int | None], Kernel]


class AttentionPlan:
    def __init__(self, forest: Forest, make_kernel: MakeKernel) -> None:
        self._forest, self._make_kernel = forest, make_kernel
        self._longest = int(forest.depth.max()) + 1
        self._kernels: dict[int | None, Kernel] = {}

    def kernel(self, window: int | None) -> Kernel:
        window = window if window and window < self._longest else None
        if window not in self._kernels:
            self._kernels[window] = self._make_kernel(self._forest, window)
        return self._kernels[window]


def forest_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attention_plan: AttentionPlan,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    **unused: Any,
) -> tuple[Tensor, None]:
    # Under autocast the rotary embedding leaves queries and keys wider than the values.
    tensors = query.to(value.dtype), key.to(value.dtype), value
    return _attend(attention_plan, sliding_window, *tensors, scaling, softcap, dropout), None


# A compiled layer would otherwise be compiled again for each forest.
@torch.compiler.disable
def _attend(plan: AttentionPlan, window: int | None, *arguments: Any) -> Tensor:
    return plan.kernel(window)(*arguments)


transformers.AttentionInterface.register(FOREST_ATTENTION, forest_attention)
