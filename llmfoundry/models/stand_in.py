"""A small model that stands in for a run's own while its device is checked.

It has the run's kinds of layer, size of heads, adapters and quantization, and so it calls the same kernels.
"""

import inspect
import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llmfoundry.config.schema.model import ModelConfig, Quantization
from llmfoundry.data.batch.steps import TokenSequence
from llmfoundry.models.capabilities import CHOSEN_EXPERTS, DELTA_HEADS, EXPERTS, MLP_WIDTHS, shrunken
from llmfoundry.models.dropout import disable_dropout
from llmfoundry.models.quantization import (
    bitsandbytes_settings,
    keep_trainable,
    matrix_of,
    quantizable_layers,
    without_quantization,
)
from llmfoundry.models.vision.features import ImageFeatures, Vision

# The kernels for 4 bits need whole blocks, and a window has to be shorter than the rows to have any effect.
_LIMITS = {MLP_WIDTHS: 128, "sliding_window|attention_chunk_size": 48, "mamba_num_heads": 4, "n_groups": 2}
_FEWEST_LAYERS = 2
_IMAGE_TOKEN, _GRID = -1, (6, 8)


def small_architecture(architecture: Any, keeps_all_layers: bool) -> Any:
    # fla compiles and tunes its kernels for each number of heads, which is too slow to do twice.
    limits = _LIMITS | ({DELTA_HEADS: sys.maxsize} if find_spec("fla") else {})
    plain = without_quantization(architecture)
    _fit_the_width_to_the_heads(plain.get_text_config())
    small = shrunken(plain, limits)
    text = small.get_text_config()
    values = vars(text)
    # Rounding could send a token to another expert, which would look like a fault. So each goes to all of them.
    if experts := next((values[name] for name in values if re.fullmatch(EXPERTS, name) and values[name]), None):
        values.update({name: experts for name in values if re.fullmatch(CHOSEN_EXPERTS, name) and values[name]})
    if not keeps_all_layers:
        _keep_a_layer_of_each_kind(text)
    return small


def small_model_settings(model: ModelConfig) -> ModelConfig:
    """Its adapter names none of the tokens and layers that the small model may lack."""
    unnamed = dict.fromkeys(("trainable_token_indices", "layers_to_transform", "layers_pattern"))
    lora = model.peft_config and model.peft_config.with_changes(unnamed)
    changes = {"pretrained": False, "pretrained_lora_id_or_path": None, "use_kernels": False, "peft_config": lora}
    return model.with_quantization(None).with_changes(changes | {"train_vision": False})


@torch.no_grad()
def make_faults_show(model: Any) -> None:
    """Draws weights under which attention is sharp and every adapter, bias and norm matters, and turns noise off."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator).to(parameter.device)
        if name.endswith("A_log"):
            # At its usual rates, a random recurrence forgets its state within a token or two.
            parameter.copy_(noise - 4)
        elif parameter.dim() < 2:
            parameter.add_(0.1 * noise)
        else:
            parameter.copy_(noise * parameter.shape[-1] ** -0.5 * (0.2 if "lora_B" in name else 1))
    disable_dropout(model)


def with_an_image(sequence: TokenSequence) -> TokenSequence:
    """Puts the image of `MadeUpVision` just before the token that predicts the first label."""
    ids, end = sequence.ids.astype(np.int64), int(sequence.labelled.argmax()) - 1
    ids[end - math.prod(_GRID) : end] = _IMAGE_TOKEN
    return replace(sequence, ids=ids)


class MadeUpVision(Vision):
    """Knows one image, whose features are noise. So the check needs no processor, and runs no tower."""

    def features_of(self, token: int) -> ImageFeatures:
        width = self._model.config.get_text_config().hidden_size
        noise = torch.randn(1, math.prod(_GRID), width, generator=torch.Generator().manual_seed(0))
        return ImageFeatures(noise.to(self.device) * width**-0.5, _GRID)

    @contextmanager
    def stock_inputs(self, ids: Tensor) -> Iterator[dict[str, Tensor]]:
        """Without pixels, the stock forward still makes its own masks and positions from the tokens' types."""
        config, is_image = self._model.config, ids == _IMAGE_TOKEN
        count, merged = int(is_image.any(1).sum()), getattr(config.vision_config, "spatial_merge_size", 1)
        inputs = {
            "input_ids": ids.masked_fill(is_image, config.image_token_id),
            "image_grid_thw": torch.tensor([1, *(merged * side for side in _GRID)]).repeat(count, 1),
            **dict.fromkeys(("token_type_ids", "mm_token_type_ids"), is_image.long()),
        }
        known = inspect.signature(self._model.base_model.forward).parameters
        states = self.features_of(_IMAGE_TOKEN).states.repeat(count, 1, 1)
        with self._model.get_input_embeddings().register_forward_hook(
            lambda _, __, embedded: embedded.masked_scatter(is_image[..., None], states.to(embedded.dtype))
        ):
            yield {name: each for name, each in inputs.items() if name in known}


def quantize(model: Any, quantization: Quantization, dtype: torch.dtype, device: torch.device) -> None:
    """Replaces the layers that transformers would quantize while it loads them."""
    from bitsandbytes import nn

    settings = bitsandbytes_settings(quantization, dtype)
    nf4 = {"quant_type": settings.bnb_4bit_quant_type, "compress_statistics": settings.bnb_4bit_use_double_quant}
    names = {module: name for name, module in model.named_modules()}
    for plain in quantizable_layers(model, quantization).values():
        matrix = matrix_of(plain).cpu().contiguous()
        outputs, inputs = matrix.shape
        if quantization.bits == 4:
            layer: Any = nn.Linear4bit(inputs, outputs, compute_dtype=dtype, **nf4)
            layer.weight = nn.Params4bit(matrix, requires_grad=False, module=layer, **nf4)
        else:
            layer = nn.Linear8bitLt(inputs, outputs, has_fp16_weights=False)
            layer.weight = nn.Int8Params(matrix, requires_grad=False)
        layer.bias = plain.bias
        model.set_submodule(names[plain], layer.to(device))
    model.config.dtype = dtype
    keep_trainable(model)


def _fit_the_width_to_the_heads(text: Any) -> None:
    """The width shrinks to that of two heads, and the experts' grouped product needs a multiple of 8."""
    width, heads, size = map(vars(text).get, ("hidden_size", "num_attention_heads", "head_dim"))
    if isinstance(width, int) and isinstance(heads, int) and isinstance(size, int) and width % (4 * heads):
        text.hidden_size = heads * size


def _keep_a_layer_of_each_kind(text: Any) -> None:
    values, layers = vars(text), text.num_hidden_layers
    lists = {name: each for name, each in values.items() if isinstance(each, list) and len(each) == layers}
    first_of_kinds = [each.index(kind) for each in lists.values() for kind in each]
    dense_layers = [values.get(name) or 0 for name in ("first_k_dense_replace", "num_dense_layers")]
    count = min(layers, 1 + max(_FEWEST_LAYERS - 1, *first_of_kinds, *dense_layers))
    values.update({name: each[:count] for name, each in lists.items()})
    text.num_hidden_layers = count
