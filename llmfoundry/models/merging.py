"""Merges an adapter into its base model, one layer at a time, so that memory does not grow with the model."""

import warnings
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer

from llmfoundry.models.towers import with_towers
from llmfoundry.utils.spilling import spilled


@torch.no_grad()
def merge_layers(model: Any, scratch: Path, dtype: torch.dtype | None) -> Any:
    """Each sum is taken in fp32 and rounded once, to `dtype` or to the weight's own. It then lies in `scratch`."""
    layers = [each for each in model.modules() if isinstance(each, BaseTunerLayer)]
    for number, layer in enumerate(layers):
        if isinstance(layer, ParamWrapper):
            _merge_into_parameter(layer, scratch / str(number), dtype)
            continue
        base = layer.get_base_layer()
        kept = dtype or base.weight.dtype
        # A copy, because a weight that is tied to this one is not adapted with it.
        base.weight = torch.nn.Parameter(base.weight.to(torch.float32, copy=True), requires_grad=False)
        layer.float().merge()
        base.weight.data = spilled(base.to(kept).weight, scratch / str(number))
    # This puts modules that were trained whole in their places. It would say that the rest is merged already.
    with warnings.catch_warnings(action="ignore"):
        return model.merge_and_unload()


def _merge_into_parameter(layer: Any, scratch: Path, dtype: torch.dtype | None) -> None:
    """Fused experts keep several parameters in one module, and each has a wrapper of its own."""
    parameter = layer.get_param()
    kept, parameter.data = dtype or parameter.dtype, parameter.data.to(torch.float32, copy=True)
    layer.lora_A.float()
    layer.lora_B.float()
    layer.merge()
    parameter.data = spilled(parameter.data.to(kept), scratch)


def merge_adapter(model: Any, scratch: Path, dtype: torch.dtype | None) -> Any:
    """Merge a causal model's adapter. Its head stays tied to its embeddings only if they are still equal."""
    # In a model with towers, either config may be the one that says so.
    was_tied = any(
        getattr(each, "tie_word_embeddings", False) for each in (model.config, model.config.get_text_config())
    )
    with with_towers(model):
        merged = merge_layers(model, scratch, dtype)
    table, head = merged.get_input_embeddings(), merged.get_output_embeddings()
    is_tied = was_tied and torch.equal(table.weight, head.weight.to(table.weight.dtype))
    if is_tied:
        head.weight = table.weight
    merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = is_tied
    return merged
