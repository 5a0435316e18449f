"""A frozen model whose linear layers are in 4 or 8 bits, and checkpoints that are published quantized.

Only weights are quantized. bitsandbytes' own product in 8 bits, LLM.int8(), also quantizes the inputs, except in the
columns where any token of the micro-batch has an outlier. A row's loss would depend on the rows beside it.
"""

import copy
import importlib
import logging
import sys
from collections.abc import Callable, Iterable
from functools import cache, partial, wraps
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from llmfoundry.config.schema.model import INT8, QUANTIZATIONS, ModelConfig, Quantization
from llmfoundry.models.forwards import replace_forward
from llmfoundry.models.fused.matmul import compute_dtype, linear
from llmfoundry.models.towers import has_towers, is_in_a_tower, tower_names, without_peft
from llmfoundry.storage.spill import spilled
from llmfoundry.utils.compat import forget_quantized_layout
from llmfoundry.utils.exceptions import ConfigError
from llmfoundry.utils.extras import is_installed, require
from llmfoundry.utils.key_names import user_key

_DEQUANTIZED_WHILE_LOADING = "mxfp4", "fp8"
_QUANTIZED_LAYERS = torch.nn.Linear, Conv1D
# bitsandbytes' layers, and ours for FSDP2. Importing either would need that library.
_BITS_OF_LAYERS = {"Linear4bit": 4, "Flat4bitLinear": 4, "Linear8bitLt": 8, "Flat8bitLinear": 8}
# Models use the weights of these small layers, or their type, without calling them. They would take codes for values.
_NEVER_IN_8_BITS = "weights_proj", "router.classifier", "dt_proj", "_coefs"


def stored_format(architecture: Any) -> str | None:
    """Returns transformers' name for the way in which a checkpoint's weights are quantized, if they are."""
    if quantization := stored_quantization(architecture):
        return quantization.name
    settings = _stored_settings(architecture)
    return settings.get("quant_method", "an unknown format") if settings else None


def stored_quantization(architecture: Any) -> Quantization | None:
    """Returns the size of a checkpoint's weights, if bitsandbytes has quantized them."""
    return next((each for each in QUANTIZATIONS if _stored_settings(architecture).get(each.key)), None)


def can_load_in(quantization: Quantization, architecture: Any) -> bool:
    return stored_format(architecture) in (None, quantization.name)


def check_setting(model: ModelConfig, architecture: Any) -> None:
    if not model.pretrained:
        return
    stored, own_size = stored_format(architecture), stored_quantization(architecture)
    if own_size:
        require("bitsandbytes", "model.pretrained_model_name_or_path")
    elif stored and stored not in _DEQUANTIZED_WHILE_LOADING:
        reason = (
            f"its weights are stored as {stored}, which is not trained. Name the original model, and to quantize it "
            "set model.load_in_4bit."
        )
        raise ConfigError("model.pretrained_model_name_or_path", reason)
    if not (wanted := model.quantization):
        return
    if not can_load_in(wanted, architecture):
        reason = f"the weights are stored as {stored}, and transformers cannot quantize them again. Set it to false."
        advice = f" To keep them as they are, also set {own_size.key}: true." if own_size else ""
        raise ConfigError(f"model.{wanted.key}", reason + advice)
    require("bitsandbytes", f"model.{wanted.key}")


def check_only_adapters_change_layers(model: Any, quantization: Quantization) -> None:
    """Raises if the adapter of a model that is not quantized yet would train, or add to, a quantized matrix."""
    head = set(model.get_output_embeddings().modules())
    for name, layer in model.named_modules():
        if is_in_a_tower(name):
            continue
        if ".modules_to_save." in name and layer not in head and type(layer) in _QUANTIZED_LAYERS:
            key = "modules_to_save"
        elif hasattr(layer, "parameter_name") and type(layer.get_base_layer()) in _QUANTIZED_LAYERS:
            key = "target_parameters"
        else:
            continue
        plain_name = name.removeprefix("base_model.model.").replace(".modules_to_save.default", "")
        reason = f"{plain_name} is stored in {quantization.bits} bits, and only an adapter can change it."
        targets, size = user_key("model.peft_config.target_modules"), user_key(f"model.{quantization.key}")
        advice = f"Name it in {targets} instead, or set {size}: false."
        raise ConfigError(f"model.peft_config.{key}", f"{reason} {advice}")


def ask_for_dequantizing(architecture: Any) -> None:
    """The kernels for these formats have no backward, so transformers is told to widen the weights as it reads them."""
    if stored_format(architecture) in _DEQUANTIZED_WHILE_LOADING:
        _stored_settings(architecture)["dequantize"] = True


def dequantized(model: Any, architecture: Any, dtype: torch.dtype | None) -> Any:
    """Returns a model that was loaded from quantized files with plain weights, which is also how it will be saved."""
    # Codes of 8 bits have fp32 scales, so the type of the other weights would round their values.
    dtype = dtype or (torch.float32 if stored_quantization(architecture) is INT8 else None)
    plain = model.dequantize(dtype) if getattr(model, "is_quantized", False) else model
    forget_quantized_layout(plain)
    return plain


def without_quantization(architecture: Any) -> Any:
    """Returns a copy of the config for a model with ordinary weights."""
    plain = copy.deepcopy(architecture)
    for each in (plain, plain.get_text_config()):
        vars(each).pop("quantization_config", None)
    return plain


def _stored_settings(architecture: Any) -> dict[str, Any]:
    own = getattr(architecture, "quantization_config", None)
    return own or getattr(architecture.get_text_config(), "quantization_config", None) or {}


def import_without_hub_kernel() -> None:
    """peft imports bitsandbytes if it is installed, and on some processors that fetches native code from the hub."""
    if "bitsandbytes" in sys.modules or not is_installed("bitsandbytes"):
        return
    # It would warn that it has to do without that kernel, which is only for inference on a CPU.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels, sys.modules["kernels"] = sys.modules.get("kernels"), ModuleType("kernels")
    compile, torch.compile = torch.compile, partial(_compiled_at_first_call, torch.compile)
    try:
        importlib.import_module("bitsandbytes")
    finally:
        torch.compile = compile
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})


def _compiled_at_first_call(compile: Any, function: Any = None, **options: Any) -> Any:
    """Stands in for `torch.compile`, which takes a second to import the compiler for kernels that few runs call."""
    if function is None:
        return partial(_compiled_at_first_call, compile, **options)
    compiled = cache(lambda: compile(function, **options))
    return wraps(function)(lambda *arguments, **named: compiled()(*arguments, **named))


def loading_arguments(
    quantization: Quantization,
    dtype: torch.dtype | None,
    device: torch.device | None,
    architecture: Any,
    build_empty: Callable[[], Any],
) -> dict[str, Any]:
    if stored_format(architecture):
        _stored_settings(architecture)["bnb_4bit_compute_dtype"] = dtype
        return {"device_map": {"": device}}
    settings = bitsandbytes_settings(quantization, dtype)
    if quantization is INT8 or has_towers(architecture):
        settings.llm_int8_skip_modules = _skipped_names(build_empty(), quantization)
    return {"quantization_config": settings, "device_map": {"": device}}


def bitsandbytes_settings(quantization: Quantization, dtype: torch.dtype | None) -> transformers.BitsAndBytesConfig:
    nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
    return transformers.BitsAndBytesConfig(**{quantization.key: True}, **nf4)


def keep_trainable(model: Any) -> None:
    """Stop bitsandbytes from changing the parameters of its layers as they run, and from quantizing their inputs."""
    for layer in filter(bits_of, model.modules()):
        if bits_of(layer) == 8:
            layer.compute_dtype = model.config.dtype
            replace_forward(layer, with_widened_weight)
            continue
        # An evaluation on a CPU would repack the weight, into a form that has no backward.
        layer.support_avx512bf16_for_cpu = False
        if layer.bias is not None:
            replace_forward(layer, _keeping_a_trained_bias)


def _keeping_a_trained_bias(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    """The layer's own forward would store the bias in 16 bits, which round small updates away."""
    if not layer.bias.requires_grad:
        return layer.stock_forward(inputs)
    from bitsandbytes import matmul_4bit

    dtype, weight = layer.compute_dtype or inputs.dtype, layer.weight
    return matmul_4bit(inputs.to(dtype), weight, weight.quant_state, bias=layer.bias.to(dtype)).to(inputs.dtype)


def compute_in_fp32(model: torch.nn.Module) -> None:
    """Widens a model that was loaded in 16 bits. Its quantized layers keep the values that they have in that type."""
    for layer in filter(bits_of, model.float().modules()):
        # In 4 bits, the layer's own forward would dequantize to the type of its inputs.
        replace_forward(layer, with_widened_weight)


# Each layer has scales of its own, which a compiled graph cannot share.
@torch.compiler.disable
def with_widened_weight(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    """The forward of a plain linear layer that has the values of this quantized one."""
    if not inputs.is_floating_point():
        reason = "its code casts activations to the type of a quantized weight. Train it without quantizing."
        raise ConfigError("model.pretrained_model_name_or_path", reason)
    dtype = compute_dtype(inputs)
    bias = None if layer.bias is None else layer.bias.to(dtype)
    outputs = _WidenedProduct.apply(layer, inputs.to(dtype).reshape(-1, layer.in_features), bias)
    return outputs.view(*inputs.shape[:-1], layer.out_features)


class _WidenedProduct(torch.autograd.Function):
    """Backward dequantizes the weight again. Keeping it would take the memory of an unquantized model."""

    @staticmethod
    def forward(ctx: Any, layer: Any, rows: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.layer = layer
        return linear(rows, dequantized_weight(layer).to(rows.dtype), bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _, needs_rows, needs_bias = ctx.needs_input_grad
        rows_grad = linear(gradient, dequantized_weight(ctx.layer).to(gradient.dtype).T) if needs_rows else None
        return None, rows_grad, gradient.sum(0) if needs_bias else None


def bits_of(layer: torch.nn.Module) -> int | None:
    """Returns the size of a quantized layer's weights, and None for any other module."""
    # peft's wrapper around such a layer has the same name.
    return None if hasattr(layer, "base_layer") else _BITS_OF_LAYERS.get(type(layer).__name__)


def dequantized_weight(layer: Any) -> torch.Tensor:
    """Returns the [outputs, inputs] matrix of a quantized layer."""
    from bitsandbytes.functional import dequantize_4bit

    codes = getattr(layer, "codes", layer.weight)
    if bits_of(layer) == 8:
        return _dequantize_8bit(codes, layer.scales if hasattr(layer, "scales") else codes.SCB, layer.compute_dtype)
    return dequantize_4bit(codes.view(-1, 1), getattr(codes, "quant_state", None) or layer.quant_state)


def quantize_8bit(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the codes that transformers would load, and each row's largest magnitude, which is its scale."""
    from bitsandbytes.functional import int8_vectorwise_quant

    return int8_vectorwise_quant(weight.half())[:2]


def _dequantize_8bit(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Multiplies in fp32 and rounds once. bitsandbytes' function would write two fp32 matrices on the way."""
    return torch.mul(codes, scales[:, None] / 127, out=torch.empty(codes.shape, dtype=dtype, device=codes.device))


def matrix_of(layer: Any) -> torch.Tensor:
    """Returns the [outputs, inputs] weight of a layer that is not quantized yet."""
    return (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).detach()


def quantized_count(model: Any, quantization: Quantization | None) -> int:
    """How many weights of an unquantized model would be quantized."""
    return sum(each.weight.numel() for each in quantizable_layers(model, quantization).values()) if quantization else 0


def saved_bytes(count: int, quantization: Quantization | None, width: int) -> int:
    """How much smaller `count` weights of `width` bytes become."""
    return int((width - quantization.bytes_per_weight) * count) if quantization else 0


def round_as_quantized(models: Iterable[Any], quantization: Quantization, dtype: torch.dtype, scratch: Path) -> None:
    """Gives the layers that would be quantized the values that they have then, in models of the same base."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    done: dict[str, torch.Tensor] = {}
    for name, layer in (each for model in models for each in quantizable_layers(model, quantization).items()):
        if name not in done:
            weight = matrix_of(layer).to(dtype).contiguous()
            if quantization is INT8:
                values = _dequantize_8bit(*quantize_8bit(weight), dtype)
            else:
                values = dequantize_4bit(*quantize_4bit(weight, compress_statistics=True, quant_type="nf4"))
            done[name] = spilled(values.T if isinstance(layer, Conv1D) else values, scratch / name)
        layer.weight.data = done[name]


def quantizable_layers(model: Any, quantization: Quantization) -> dict[str, Any]:
    """Returns the layers that would be quantized, by the names that they have without an adapter."""
    base = without_peft(model)
    skipped = _skipped_names(base, quantization)
    layers = {
        name.removesuffix(".base_layer").removesuffix(".original_module"): each
        for name, each in base.named_modules()
        if type(each) in _QUANTIZED_LAYERS and ".lora_" not in name and ".modules_to_save." not in name
    }
    return {name: each for name, each in layers.items() if should_convert_module(name, skipped)}


def _skipped_names(model: Any, quantization: Quantization) -> list[str]:
    """transformers leaves out the head, and the modules that a model keeps in fp32. We add the towers."""
    usual = HfQuantizer.get_modules_to_not_convert(model, None, model._keep_in_fp32_modules)
    return [
        *usual,
        *(tower_names(model) if model.can_generate() else ()),
        *(_NEVER_IN_8_BITS if quantization is INT8 else ()),
    ]
