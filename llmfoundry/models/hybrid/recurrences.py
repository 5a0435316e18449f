"""The gated delta rule and Mamba-2's scan, from a given state: over rows of tokens, and for one token in place.

Rows go through transformers' own functions, which use the kernels of `fla-core` and `mamba-ssm` where they are
installed. `code` is the module of transformers that defines the layer.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

_EPSILON = 1e-6
# Smaller decays count as this one. They change nothing, and subnormal numbers would slow a processor down.
_LEAST_LOG_DECAY = -30.0


class Recurrence(Protocol):
    def scan(self, state: Tensor | None, /, *inputs: Any) -> tuple[Tensor, Tensor]:
        """Returns the outputs and the last state. Inputs are [rows, length, heads, ...], and None stands for zeros."""

    def step(self, state: Tensor, /, *inputs: Any) -> Tensor:
        """Returns the outputs of one more token, and updates the state. Inputs are [rows, heads, ...], in fp32."""


@dataclass(frozen=True)
class DeltaRule:
    """Its state is [rows, heads, key_dim, value_dim]."""

    code: Any

    def scan(
        self, state: Tensor | None, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
    ) -> tuple[Tensor, Tensor]:
        if value.is_cpu:
            with torch.autocast("cpu", enabled=False):
                return _DeltaChunk.apply(state, query, key, value, log_decay, beta)
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return self.code.torch_chunk_gated_delta_rule(query, key, value, g=log_decay, beta=beta, **options)

    def step(self, state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        both, _ = _normalized(key[:, None], query[:, None])
        key, query = both.chunk(2, 2)
        of_key, of_query = (both @ state.mul_(log_decay.exp()[..., None, None])).chunk(2, 2)
        written = (value[:, :, None] - of_key) * beta[..., None, None]
        state.addcmul_(key.mT, written)
        return of_query.addcmul(written, (query * key).sum(-1, keepdim=True)).squeeze(2) * key.shape[-1] ** -0.5


@dataclass(frozen=True)
class SelectiveScan:
    """Its state is [rows, heads, head_dim, state_size]. `writes` and `reads` are Mamba's B and C, by group."""

    code: Any
    rates: Tensor  # [heads], Mamba's A
    skips: Tensor  # [heads], Mamba's D
    chunk_size: int

    def scan(
        self, state: Tensor | None, values: Tensor, writes: Tensor, reads: Tensor, times: Tensor
    ) -> tuple[Tensor, Tensor]:
        options = {"D": self.skips, "initial_states": state, "return_final_states": True}
        chunk_size = values.shape[1] if values.is_cpu else self.chunk_size
        return self.code.mamba2_chunk_scan(values, times, self.rates, writes, reads, chunk_size=chunk_size, **options)

    def step(self, state: Tensor, values: Tensor, writes: Tensor, reads: Tensor, times: Tensor) -> Tensor:
        state.mul_((times * self.rates).exp()[..., None, None])
        by_group = state.view(*writes.shape[:2], -1, writes.shape[2])
        by_group.addcmul_((values * times[..., None]).view(*writes.shape[:2], -1, 1), writes[:, :, None])
        return (by_group @ reads[..., None]).view_as(values) + values * self.skips[:, None]


def _normalized(key: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the keys and then the queries at unit length, [rows, heads, 2 * length, key_dim], and the factors."""
    both = torch.cat([key.transpose(1, 2), query.transpose(1, 2)], 2).float()
    factors = torch.linalg.vector_norm(both, dim=-1, keepdim=True).square_().add_(_EPSILON).rsqrt_()
    return both.mul_(factors), factors


class _DeltaChunk(torch.autograd.Function):
    """One chunk of the gated delta rule, in fp32, with fewer operations than autograd needs and far less kept.

    With unit keys K, the decays a since the chunk's start and D between its tokens, the tokens write
    U = (I + strictly_lower(beta * D * K K^T))^-1 (beta * (V - a * K S)). The output is a * Q S + (D * Q K^T) U, and the
    next state is a[-1] * S + (D[-1] * K)^T U. Keys and queries are stacked, so that they share their products.
    """

    @staticmethod
    def forward(
        ctx: Any, state: Tensor | None, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
    ) -> tuple[Tensor, Tensor]:
        rows, length, heads, size = key.shape
        both, factors = (each.flatten(0, 1) for each in _normalized(key, query))
        value, beta, log_decay = map(_by_head, (value, beta[..., None], log_decay[..., None]))
        keys, total = both[:, :length], log_decay.cumsum(1)
        since_start = total.clamp(min=_LEAST_LOG_DECAY).exp_()
        between = (total - total.mT).clamp_(_LEAST_LOG_DECAY, 0).exp_().tril_()
        scores = (both @ keys.mT).unflatten(1, (2, length)).mul_(between[:, None])
        read = None
        if state is not None:
            state = state.flatten(0, 1)
            read = (both @ state).unflatten(1, (2, length)).mul_(since_start[:, None])
            value = value - read[:, 0]
        identity = torch.eye(length).expand_as(between)
        inverse = torch.linalg.solve_triangular(scores[:, 0] * beta, identity, upper=False, unitriangular=True)
        written = (inverse * beta.mT) @ value
        output = scores[:, 1] @ written
        following = (keys * between[:, -1, :, None]).mT @ written
        if read is not None and state is not None:
            output += read[:, 1]
            following.addcmul_(state, since_start[:, -1:])
        ctx.save_for_backward(state, both, factors, value, beta, since_start, between, scores, inverse, written)
        ctx.set_materialize_grads(False)
        return _by_token(output.mul_(size**-0.5), rows).to(key.dtype), following.unflatten(0, (rows, heads))

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor, following_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        state, both, factors, value, beta, since_start, between, scores, inverse, written = ctx.saved_tensors
        rows, length = output_grad.shape[:2]
        keys, to_end = both[:, :length], between[:, -1, :, None]
        with torch.autocast("cpu", enabled=False):
            # The gradients of what the keys and the queries read, from the state and from the chunk's own tokens.
            read_grad = written.new_empty(len(written), 2, *written.shape[1:])
            torch.mul(_by_head(output_grad), keys.shape[-1] ** -0.5, out=read_grad[:, 1])
            written_grad = scores[:, 1].mT @ read_grad[:, 1]
            if following_grad is not None:
                following_grad = following_grad.flatten(0, 1)
                written_grad.addcmul_(keys @ following_grad, to_end)
            target_grad = inverse.mT @ written_grad
            value_grad = target_grad * beta
            torch.neg(value_grad, out=read_grad[:, 0])
            errors = torch.baddbmm(value, scores[:, 0].tril(-1), written, alpha=-1)
            scores_grad = (read_grad.flatten(1, 2) @ written.mT).unflatten(1, (2, length))
            scores_grad[:, 0].diagonal(0, 1, 2).zero_()
            products_grad = scores_grad.mul_(between[:, None]).flatten(1, 2)
            # Each key and query is a reader, and each key a writer too.
            as_reader, as_writer, state_grad = products_grad @ keys, products_grad.mT @ both, None
            if state is not None:
                read_grad = read_grad.mul_(since_start[:, None]).flatten(1, 2)
                as_reader.baddbmm_(read_grad, state.mT)
                state_grad = both.mT @ read_grad
            of_last = torch.zeros_like(since_start[:, -1:])
            if following_grad is not None:
                through_state = (written @ following_grad.mT).mul_(to_end)
                as_writer += through_state
                of_last += _dot(through_state, keys).sum(1, keepdim=True)
                if state is not None and state_grad is not None:
                    state_grad.addcmul_(following_grad, since_start[:, -1:])
                    of_last += _dot(following_grad, state).sum(1, keepdim=True) * since_start[:, -1:]
            # A token's total decay scales all that it reads, and divides all that it writes.
            along, along_written = _dot(as_reader, both), _dot(as_writer, keys)
            total_grad = along[:, :length] + along[:, length:] - along_written
            decay_grad = total_grad.flip(1).cumsum(1).flip(1) + of_last
            as_reader[:, :length] += as_writer
            along[:, :length] += along_written
            key_grad, query_grad = as_reader.addcmul_(both, along, value=-1).mul_(factors).chunk(2, 1)
            gradients = query_grad, key_grad, value_grad, decay_grad[..., 0], _dot(target_grad, errors)[..., 0]
        state_grad = None if state_grad is None else state_grad.unflatten(0, (rows, -1))
        return state_grad, *(_by_token(each, rows) for each in gradients)


def _by_head(values: Tensor) -> Tensor:
    """From [rows, length, heads, size] to [rows * heads, length, size], in fp32."""
    return values.transpose(1, 2).to(torch.float32, memory_format=torch.contiguous_format).flatten(0, 1)


def _by_token(values: Tensor, rows: int) -> Tensor:
    return values.unflatten(0, (rows, -1)).transpose(1, 2)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return torch.linalg.vecdot(first, second)[..., None]
