"""Attention over a prefix forest, registered with transformers so that no model code is copied.

The tokens are cut into consecutive blocks. Because they lie depth-first, whatever a block attends to outside
itself is an ancestor of its first token. Each block is one SDPA call over those ancestors and itself.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch.nn.attention.bias import causal_lower_right

from llmfoundry.data.forest import Forest

FOREST_ATTENTION = "llmfoundry_forest"

# Types whose tokens meet only in attention, and whose attention has no window. Each is tested against its stock
# forward; a custom attention function gets no mask, so on another type it could be silently wrong.
FAST_MODEL_TYPES = frozenset({"gpt2", "llama"})

# Short segments share a call up to this many tokens. That computes some masked scores, and saves calls and gathers.
BLOCK_TOKENS = 128


@dataclass(frozen=True)
class AttentionPlan:
    """Made once per micro-batch and used by every layer."""

    query_counts: list[int]
    key_counts: list[int]
    key_index: torch.Tensor | None  # every block's keys, one block after another; None where that is all tokens
    masks: list[torch.Tensor | None]  # None where a block is one unbranched chain


def why_not_fast(architecture: Any) -> str | None:
    if architecture.model_type not in FAST_MODEL_TYPES:
        return f"it covers {' and '.join(sorted(FAST_MODEL_TYPES))} models, and this is {architecture.model_type}"
    if getattr(architecture, "auto_map", None) or not getattr(architecture, "is_causal", True):
        return "this model replaces the stock attention"
    if (getattr(architecture, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        return "longrope's frequencies depend on a batch's longest sequence"
    return None


def plan_attention(forest: Forest) -> AttentionPlan:
    device, ends = forest.input_ids.device, forest.subtree_end
    blocks = _blocks(forest.segments)
    keys = []
    masks: list[torch.Tensor | None] = []
    candidates, start = torch.empty(0, dtype=torch.long), 0
    for segments in blocks:
        queries = torch.arange(start, start + sum(segments))
        # A block's ancestors are among the keys of the block before it.
        candidates = torch.cat([candidates[ends[candidates] > start], queries])
        keys.append(candidates)
        if len(segments) == 1:
            masks.append(None)
        else:
            masks.append(((candidates <= queries[:, None]) & (queries[:, None] < ends[candidates])).to(device))
        start += len(queries)
    key_index = torch.cat(keys)
    return AttentionPlan(
        query_counts=[sum(segments) for segments in blocks],
        key_counts=[len(block_keys) for block_keys in keys],
        key_index=key_index.to(device) if len(key_index) > start else None,
        masks=masks,
    )


def _blocks(segments: tuple[int, ...]) -> list[list[int]]:
    blocks: list[list[int]] = []
    for length in segments:
        if blocks and sum(blocks[-1]) + length <= BLOCK_TOKENS:
            blocks[-1].append(length)
        else:
            blocks.append([length])
    return blocks


def forest_attention(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, tokens, head_dim]
    key: torch.Tensor,  # [1, key heads, tokens, head_dim]
    value: torch.Tensor,
    attention_mask: None,
    *,
    attention_plan: AttentionPlan,
    scaling: float | None = None,
    dropout: float = 0.0,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    # Under autocast the rotary embedding leaves these two wider than the values.
    query, key = query.to(value.dtype), key.to(value.dtype)
    plan, groups = attention_plan, query.shape[1] // key.shape[1]
    if plan.key_index is not None:
        key, value = key.index_select(2, plan.key_index), value.index_select(2, plan.key_index)
    if groups > 1 and query.device.type != "cpu":
        # Elsewhere, grouped heads with a mask fall back to the kernel that stores every score.
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    # One split has one backward; a slice per block would each fill a gradient of the whole length.
    blocks = query.split(plan.query_counts, 2), key.split(plan.key_counts, 2), value.split(plan.key_counts, 2)
    outputs = [
        F.scaled_dot_product_attention(
            queries,
            keys,
            values,
            attn_mask=causal_lower_right(queries.shape[2], keys.shape[2]) if mask is None else mask,
            dropout_p=dropout,
            scale=scaling,
            enable_gqa=queries.shape[1] != keys.shape[1],
        ).transpose(1, 2)
        for queries, keys, values, mask in zip(*blocks, plan.masks, strict=True)
    ]
    return torch.cat(outputs, dim=1), None  # [1, tokens, heads, head_dim]


transformers.AttentionInterface.register(FOREST_ATTENTION, forest_attention)
