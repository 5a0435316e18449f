"""CUDA graphs, which replay a pass's kernels without its Python. A small step is otherwise spent waiting for that.

A graph holds addresses and numbers as they were at its capture. So whatever changes between passes has to be in tensors
that keep their places and shapes, and sizes are rounded up so that a few graphs serve all micro-batches.

In training, the decoder's forward and backward are a graph each. The head and the loss run between them as they always
do, in few and large kernels. So any objective works, and the loss scale arrives in the gradient, as a tensor.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from llmfoundry.data.batch.forest import Forest
from llmfoundry.data.batch.labels import to_device
from llmfoundry.models.attention.flash import FlashAttention
from llmfoundry.models.attention.forest import AttentionPlan

# Lengths are rounded up to one of this many between two powers of two.
LENGTHS_PER_DOUBLING = 8
# A longer pass keeps the GPU busy by itself.
MOST_TOKENS = 16384
# Without FlashAttention, all pairs of tokens are scored.
MOST_TOKENS_UNDER_A_MASK = 2048
_LEAST_STEP = 64
_MOST_SHAPES = 64

_Result = TypeVar("_Result")


class GraphPool:
    """Captures graphs that share their memory. A replay may overwrite whatever another graph has left there."""

    def __init__(self) -> None:
        # torch cannot use a pool again once all of its graphs are gone.
        self._latest: torch.cuda.CUDAGraph | None = None

    def capture(self, function: Callable[[], _Result]) -> tuple[torch.cuda.CUDAGraph, _Result]:
        """No kernel runs yet. The function must have run before, for the libraries to have set themselves up."""
        graph, pool = torch.cuda.CUDAGraph(), self._latest.pool() if self._latest else None
        # torch would stay on its own stream after a capture that fails. Other threads may go on using the device.
        with torch.cuda.stream(torch.cuda.current_stream()):  # noqa: SIM117 - the order matters
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                result = function()
        self._latest = graph
        return graph, result


class ReplayedStep:
    """Runs a step that reads and writes only fixed buffers: as it is the first time, and then from a graph."""

    def __init__(self, pool: GraphPool | None) -> None:
        """Without a pool it always runs as it is."""
        self._pool, self._has_run = pool, False
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def __call__(self, step: Callable[[], Tensor]) -> Tensor:
        """The result is valid until the next call."""
        if not (self._pool and self._has_run):
            self._has_run = True
            return step()
        graph, result = self._captured = self._captured or self._pool.capture(step)
        graph.replay()
        return result


class ReplayedDecoder:
    """A decoder's passes in training. Each backward has to come before the next forward."""

    def __init__(self, decoder: Any, has_flash: bool) -> None:
        self._decoder, self._has_flash, self._pool = decoder, has_flash, GraphPool()
        self._trained = {name: each for name, each in decoder.named_parameters() if each.requires_grad}
        # The graphs differentiate by other parameters with the same memory. DDP's hooks on the real ones cannot be
        # captured, and these have gradients that stay in place.
        self._twins: dict[str, Tensor] = {name: Parameter(each.detach()) for name, each in self._trained.items()}
        self._gradients = [torch.zeros_like(each) for each in self._twins.values()]
        for twin, gradient in zip(self._twins.values(), self._gradients, strict=True):
            twin.grad = gradient
        self._states: Tensor | None = None
        self._passes: dict[Hashable, _CapturedPass | None] = {}

    def __call__(self, forest: Forest) -> Tensor | None:
        """Returns the last states of the tokens and their padding, or None for a forest that no graph could take."""
        if not (self._trained and (inputs := self._rounded(forest))):
            return None
        if inputs.shape not in self._passes:
            # The result is the same without a graph, so a shape is captured only if it comes again.
            states = self._decoder(**inputs.arguments).last_hidden_state[0]
            if len(self._passes) < _MOST_SHAPES:
                self._passes[inputs.shape] = None
            if self._states is None or len(self._states) < len(states):
                self._states = torch.empty_like(states)
            return states
        captured = self._passes[inputs.shape] = self._passes[inputs.shape] or self._capture(inputs)
        torch._foreach_copy_(captured.inputs.buffers, inputs.buffers)
        return _Replay.apply(captured, self._gradients, *self._trained.values())

    def _rounded(self, forest: Forest) -> "_Inputs | None":
        tokens = forest.computed_tokens
        step = max(_LEAST_STEP, (1 << tokens.bit_length()) // (2 * LENGTHS_PER_DOUBLING))
        if tokens > (MOST_TOKENS if self._has_flash else MOST_TOKENS_UNDER_A_MASK):
            return None
        padded = _padded(forest, -tokens % step)
        plan = FlashAttention.in_few_shapes(padded, step) if self._has_flash else _MaskedAttention(padded)
        return _Inputs(torch.stack([padded.input_ids, padded.position_ids]), plan) if plan else None

    def _capture(self, inputs: "_Inputs") -> "_CapturedPass":
        assert self._states is not None
        exchanged = self._states[: inputs.tokens.shape[1]]

        def forward() -> Tensor:
            output = torch.func.functional_call(self._decoder, self._twins, (), inputs.arguments).last_hidden_state[0]
            exchanged.copy_(output.detach())
            return output

        def backward() -> None:
            torch._foreach_zero_(self._gradients)
            with torch.autocast(exchanged.device.type, enabled=False):
                states.backward(exchanged.clone())

        forward_graph, states = self._pool.capture(forward)
        return _CapturedPass(inputs, exchanged, forward_graph, self._pool.capture(backward)[0])


class _FixedPlan(AttentionPlan, Protocol):
    """An attention plan that a graph can hold. Two of one shape differ only in the values of their buffers."""

    @property
    def shape(self) -> Hashable: ...

    @property
    def buffers(self) -> list[Tensor]: ...


@dataclass(frozen=True)
class _Inputs:
    tokens: Tensor  # [ids or positions, tokens]
    plan: _FixedPlan

    @property
    def shape(self) -> Hashable:
        return self.plan.shape

    @property
    def buffers(self) -> list[Tensor]:
        return [self.tokens, *self.plan.buffers]

    @property
    def arguments(self) -> dict[str, Any]:
        ids, positions = self.tokens.split(1)
        return {"input_ids": ids, "position_ids": positions, "attention_plan": self.plan, "use_cache": False}


@dataclass(frozen=True)
class _CapturedPass:
    inputs: _Inputs
    exchanged: Tensor
    """Forward leaves the last states here, and backward finds their gradient. It is outside the graphs' pool."""

    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph


class _Replay(torch.autograd.Function):
    """To autograd and the engines, the whole decoder is this one operation on its trained parameters."""

    @staticmethod
    def forward(ctx: Any, captured: _CapturedPass, gradients: Sequence[Tensor], *trained: Tensor) -> Tensor:
        ctx.captured, ctx.gradients = captured, gradients
        captured.forward.replay()
        return captured.exchanged.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.captured.exchanged.copy_(gradient)
        ctx.captured.backward.replay()
        # These are copies, because autograd keeps what it is given, and adds the next micro-batch's to that.
        return None, None, *torch._foreach_mul(ctx.gradients, 1)


class _MaskedAttention:
    """SDPA over the whole forest, under a mask that the device computes."""

    def __init__(self, forest: Forest) -> None:
        self.shape = forest.computed_tokens
        self.buffers = [to_device(torch.stack([forest.subtree_end, forest.depth]), forest.input_ids.device)]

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
        assert not cap, "SDPA has none"
        (ends, depth), places = self.buffers[0], torch.arange(self.shape, device=query.device)
        mask = (places <= places[:, None]) & (places[:, None] < ends)
        if window:
            mask &= depth > depth[:, None] - window
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
        return F.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale).transpose(1, 2)


def _padded(forest: Forest, count: int) -> Forest:
    """Adds a chain of tokens that no other token sees. No label reads them, so they add nothing to a gradient."""
    if not count:
        return forest
    return replace(
        forest,
        input_ids=F.pad(forest.input_ids, (0, count)),
        host_ids=F.pad(forest.host_ids, (0, count)),
        position_ids=F.pad(forest.position_ids, (0, count)),
        depth=torch.cat([forest.depth, torch.arange(count)]),
        subtree_end=F.pad(forest.subtree_end, (0, count), value=forest.computed_tokens + count),
        segments=(*forest.segments, count),
    )
