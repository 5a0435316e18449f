"""Attention over a prefix forest, registered with transformers so that no model code is copied."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor

from llmfoundry.data.batch.forest import Forest
from llmfoundry.utils.exceptions import ConfigError

FOREST_ATTENTION = "llmfoundry_forest"
CHUNKED_FOREST_ATTENTION = "llmfoundry_chunked_forest"

# Models pass these on to every layer. They do not change what attention computes.
_BOOKKEEPING = frozenset(
    {"cache_position", "output_attentions", "output_hidden_states", "output_router_logits", "position_ids"}
    | {"mixer_plan", "return_dict", "use_cache"}
)


class AttentionPlan(Protocol):
    """What a kernel works out once for a micro-batch. Every layer calls it."""

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        scale: float | None,
        cap: float | None,
        dropout: float,
    ) -> Tensor:
        """From [1, heads, tokens, head_dim] to [1, tokens, heads, head_dim]. Keys may have fewer heads."""


MakePlan = Callable[[Forest], AttentionPlan]


class PerWindow:
    """The plan for a kernel whose masks depend on the sliding window. Layers with the same window share them."""

    def __init__(self, make_kernel: Callable[..., Callable[..., Tensor]], forest: Forest) -> None:
        self.forest, self._make_kernel = forest, make_kernel
        self._longest = int(forest.depth.max()) + 1
        self._kernels: dict[int | None, Callable[..., Tensor]] = {}
        self._chunked_plans: dict[int, PerWindow] = {}

    # A compiled layer would otherwise be compiled again for each forest.
    @torch.compiler.disable
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, *options: Any) -> Tensor:
        window = window if window and window < self._longest else None
        if window not in self._kernels:
            self._kernels[window] = self._make_kernel(self.forest, window)
        return self._kernels[window](query, key, value, *options)

    def in_chunks(self, size: int) -> "PerWindow":
        """Return the plan for layers in which a token sees only its own chunk of positions. Only SDPA has one."""
        if size < self._longest and size not in self._chunked_plans:
            self._chunked_plans[size] = PerWindow(partial(self._make_kernel, chunk=size), self.forest)
        return self._chunked_plans.get(size, self)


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
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    for name, argument in {"attention_mask": attention_mask, **others}.items():
        if argument is not None and name not in _BOOKKEEPING:
            reason = f"this model gives its attention `{name}`, which the fast path does not compute. Set it to false."
            raise ConfigError("fast_path", reason)
    # Under autocast the rotary embedding leaves queries and keys wider than the values.
    tensors = query.to(value.dtype), key.to(value.dtype), value
    # Only SDPA's blocks take sinks, and any other kernel raises for the extra argument.
    sinks = () if s_aux is None else (s_aux,)
    return attention_plan(*tensors, sliding_window, scaling, softcap, dropout, *sinks), None


def chunked_forest_attention(
    module: Any, query: Tensor, *arguments: Any, attention_plan: PerWindow, **options: Any
) -> tuple[Tensor, None]:
    """For Llama 4, which has its chunks only in the mask, and takes a token's index in the row for its position."""
    if module.attn_temperature_tuning and not module.use_rope:
        positions = attention_plan.forest.position_ids
        indices = torch.arange(len(positions), device=positions.device)
        wanted, applied = (
            ((each + 1) // module.floor_scale).log1p() * module.attn_scale + 1 for each in (positions, indices)
        )
        query = query * (wanted / applied)[:, None]
    if module.config.layer_types[module.layer_idx] == "chunked_attention":
        attention_plan = attention_plan.in_chunks(module.config.attention_chunk_size)
    return forest_attention(module, query, *arguments, attention_plan=attention_plan, **options)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """SDPA prefers cuDNN on newer GPUs. That builds a plan for each new shape, and our shapes seldom repeat."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


transformers.AttentionInterface.register(FOREST_ATTENTION, forest_attention)
transformers.AttentionInterface.register(CHUNKED_FOREST_ATTENTION, chunked_forest_attention)
