"""Attention within one block as plain matrix products in bf16, for the processors on which torch's own kernel is slow.

That kernel multiplies in MKL, which leaves the bf16 instructions of AMD's AVX-512 unused. As in FlashAttention, the
scores are in fp32, and backward computes them again.
"""

import itertools
from typing import Any

import torch
import transformers
from torch import Tensor

from llmfoundry.models.fused import matmul

TOWER_ATTENTION = "llmfoundry_tower"

# With fewer multiplications for each key head, the calls cost more than they save.
FEWEST_MULTIPLICATIONS = 2**19
# More would not stay in the processor's cache.
_MOST_SCORES = 2**22


def suits_products(query: Tensor, key: Tensor) -> bool:
    (_, heads, queries, size), (_, key_heads, keys, _) = query.shape, key.shape
    has_the_size = FEWEST_MULTIPLICATIONS * key_heads / size <= heads * queries * keys <= _MOST_SCORES
    return has_the_size and query.is_cpu and query.dtype == torch.bfloat16 and matmul.prefers_onednn()


def attend_by_products(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Takes and returns what SDPA does. Without a mask, the queries are the last of the keys, and see no later one."""
    return _Attention.apply(query[0], key[0], value[0], mask, scale)[None]


class _Attention(torch.autograd.Function):
    """The heads that share a key head become more rows of one product: [key heads, their heads * queries, size]."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        rows, key, value = query.reshape(len(key), -1, query.shape[2]), key.contiguous(), value.contiguous()
        ctx.save_for_backward(rows, key, value, mask)
        ctx.scale, shares = scale, _shares(rows, key, mask, scale, query.shape[1])
        return (shares.to(value.dtype) @ value).view(*query.shape[:2], -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        rows, key, value, mask = ctx.saved_tensors
        shares, rows_grad = _shares(rows, key, mask, ctx.scale, gradient.shape[1]), gradient.reshape(rows.shape)
        value_grad = shares.to(value.dtype).mT @ rows_grad
        shares_grad = (rows_grad @ value.mT).float()
        scores_grad = torch._softmax_backward_data(shares_grad, shares, -1, torch.float32).to(rows.dtype)
        query_grad = (scores_grad @ key).mul_(ctx.scale).view(gradient.shape)
        return query_grad, (scores_grad.mT @ rows).mul_(ctx.scale), value_grad, None, None


def _shares(rows: Tensor, key: Tensor, mask: Tensor | None, scale: float, queries: int) -> Tensor:
    scores = matmul.batched_linear(rows.float(), key.float() * scale)
    hidden = (
        scores.new_full((queries, queries), -torch.inf).triu_(1) if mask is None else torch.where(mask, 0, -torch.inf)
    )
    scores.view(-1, queries, key.shape[1])[..., -hidden.shape[1] :].add_(hidden)
    return torch.softmax(scores, -1, out=scores)


def _tower_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *arguments: Any, **options: Any) -> Any:
    """For a frozen vision tower, also in fp32. Whatever has a mask or is small goes to torch's kernel."""
    mask = arguments[0] if arguments else options.get("attention_mask")
    (images, heads, length, size), is_causal = query.shape, options.get("is_causal", module.is_causal)
    if mask is not None or is_causal or key.shape != query.shape or length**2 * size < FEWEST_MULTIPLICATIONS:
        return transformers.AttentionInterface()["sdpa"](module, query, key, value, *arguments, **options)
    output, scale = value.new_empty(images, length, heads, size), options.get("scaling") or size**-0.5
    rows = max(1, _MOST_SCORES // length)
    for image, head in itertools.product(range(images), range(heads)):
        keys, values = key[image, head].float() * scale, value[image, head].contiguous()
        for queries, result in zip(query[image, head].split(rows), output[image, :, head].split(rows), strict=True):
            scores = matmul.linear(queries.float(), keys)
            result.copy_(matmul.linear(torch.softmax(scores, -1, out=scores).to(values.dtype), values.T))
    return output, None


transformers.AttentionInterface.register(TOWER_ATTENTION, _tower_attention)
transformers.AttentionMaskInterface.register(TOWER_ATTENTION, transformers.AttentionMaskInterface()["sdpa"])
