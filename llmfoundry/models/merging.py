"""Merges an adapter into its base model, one layer at a time, so that memory does not grow with the model."""

import warnings
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from llmfoundry.utils.spilling import spilled


@torch.no_grad()
def merge_layers(model: Any, scratch: Path, dtype: torch.dtype | None) -> Any:
    """Each sum is taken in fp32 and rounded once, to `dtype` or to the weight's own. It then lies in `scratch`."""
    layers = [each for each in model.modules() if isinstance(each, BaseTunerLayer)]
    for number, layer in enumerate(layers):
        base = layer.get_base_layer()
        kept = dtype or base.weight.dtype
        # A copy, because a weight that is tied to this one is not adapted with it.
        base.weight = torch.nn.Parameter(base.weight.to(torch.float32, copy=True), requires_grad=False)
        layer.float().merge()
        base.weight.data = spilled(base.to(kept).weight, scratch / str(number))
    # This puts modules that were trained whole in their places. It would say that the rest is merged already.
    with warnings.catch_warnings(action="ignore"):
        return model.merge_and_unload()


def merge_adapter(model: Any, scratch: Path, dtype: torch.dtype | None) -> Any:
    """For a causal model, whose head stays tied to its embeddings only if they are still equal."""
    was_tied = bool(getattr(model.config.get_text_config(), "tie_word_embeddings", False))
    merged = merge_layers(model, scratch, dtype)
    table, head = merged.get_input_embeddings(), merged.get_output_embeddings()
    is_tied = was_tied and torch.equal(table.weight, head.weight.to(table.weight.dtype))
    if is_tied:
        head.weight = table.weight
    merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = is_tied
    return merged
