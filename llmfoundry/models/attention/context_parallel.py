"""Context parallelism over a forest, in the manner of DeepSpeed-Ulysses (Jacobs et al. 2023).

Each rank of a group runs the model on every n-th token, which spreads the labels evenly too. Around attention the
ranks exchange tokens for heads, so each attends over the whole forest with some of the heads, in an unchanged kernel.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from llmfoundry.data.batch.forest import Forest
from llmfoundry.data.batch.labels import Labels
from llmfoundry.distributed.world import ContextRanks
from llmfoundry.models.attention.forest import AttentionPlan
from llmfoundry.models.families import Family


class AllTokens:
    """The tokens of a micro-batch that this rank computes. Without context parallelism it computes them all."""

    def take(self, values: Tensor, padding: int = 0) -> Tensor:
        """Given a value for each token of the micro-batch in the last dimension, returns those of this rank's."""
        return values

    def position_ids(self, forest: Forest) -> Tensor:
        return forest.position_ids

    def labels(self, labels: Labels) -> Labels:
        return labels

    def attention(self, plan: AttentionPlan, forest: Forest) -> AttentionPlan:
        return plan

    def add_up(self, values: Tensor) -> Tensor:
        """Turns sums over this rank's labels into sums over all labels of the micro-batch."""
        return values


@dataclass(frozen=True)
class EveryNthToken(AllTokens):
    ranks: ContextRanks

    def take(self, values: Tensor, padding: int = 0) -> Tensor:
        padded = F.pad(values, (0, _padding(values.shape[-1], self.ranks)), value=padding)
        return padded[..., self.ranks.rank :: self.ranks.size]

    def position_ids(self, forest: Forest) -> Tensor:
        # Each rank's padding has the greatest position, by which some models choose their rotary frequencies.
        return self.take(forest.position_ids, max(int(forest.depth.max()), forest.lone_position))

    def labels(self, labels: Labels) -> Labels:
        return labels.of_every_nth_token(self.ranks.rank, self.ranks.size)

    def attention(self, plan: AttentionPlan, forest: Forest) -> AttentionPlan:
        return _SplitByHeads(plan, forest.computed_tokens, self.ranks)

    def add_up(self, values: Tensor) -> Tensor:
        return _SumOverRanks.apply(values, self.ranks.group)


def why_not_split(family: Family) -> str | None:
    """Returns why a type that runs on a forest cannot have its tokens split."""
    if family.recurrent_layer or family.convolution_layer:
        return f"{family.title} mixes tokens outside attention"
    return f"{family.title} scales its queries by their place in the row" if family.has_chunked_attention else None


def _padding(tokens: int, ranks: ContextRanks) -> int:
    """Returns how many tokens make the ranks' shares equal, with at least one in each."""
    return -tokens % ranks.size + ranks.size


@dataclass(frozen=True)
class _SplitByHeads:
    plan: AttentionPlan
    tokens: int
    ranks: ContextRanks

    @torch.compiler.disable
    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        scale: float | None,
        cap: float | None,
        dropout: float,
        *sinks: Tensor,
    ) -> Tensor:
        heads, key_heads, size = query.shape[1], key.shape[1], self.ranks.size
        # Keys are repeated until each rank has those of its queries. Heads that do not divide get some of zeros.
        blank_heads = -heads % size
        repeats = (heads if blank_heads else math.lcm(key_heads, size)) // key_heads
        inputs = query, *(each.repeat_interleave(repeats, 1) if repeats > 1 else each for each in (key, value))
        by_head = [self._for_own_heads(each, blank_heads) for each in inputs]
        own_sinks = (F.pad(each, (0, blank_heads)).chunk(size)[self.ranks.rank] for each in sinks)
        output = self.plan(*by_head, window, scale, cap, dropout, *own_sinks)  # type: ignore[call-arg, arg-type]
        return self._for_own_tokens(output)[:, :, :heads]

    def _for_own_heads(self, values: Tensor, blank_heads: int) -> Tensor:
        """From [1, heads, own tokens, head_dim] to [1, own heads, tokens, head_dim]."""
        padded = F.pad(values, (0, 0, 0, 0, 0, blank_heads)) if blank_heads else values
        received = _Exchange.apply(padded.squeeze(0).unflatten(0, (self.ranks.size, -1)), self.ranks.group)
        return received.permute(2, 0, 1, 3).flatten(0, 1)[: self.tokens].transpose(0, 1)[None]

    def _for_own_tokens(self, values: Tensor) -> Tensor:
        """From [1, tokens, own heads, head_dim] to [1, own tokens, heads, head_dim]."""
        padded = F.pad(values.squeeze(0), (0, 0, 0, 0, 0, _padding(self.tokens, self.ranks)))
        received = _Exchange.apply(padded.unflatten(0, (-1, self.ranks.size)).transpose(0, 1), self.ranks.group)
        return received.transpose(0, 1).flatten(1, 2)[None]


class _Exchange(torch.autograd.Function):
    """An all-to-all: row r goes to rank r, and the row from that rank takes its place."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, received = group, rows.new_empty(rows.shape)
        dist.all_to_all_single(received, rows.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(gradient, ctx.group), None


class _SumOverRanks(torch.autograd.Function):
    """All ranks go on to compute the same loss from the sum. So each has the whole gradient of its own part."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: dist.ProcessGroup) -> Tensor:
        total = values.clone()
        if total.numel():
            dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
