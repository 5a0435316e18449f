"""QLoRA's base model: linear layers in NF4 with double quantization, each quantized as it is read."""

import importlib
import logging
import sys
from types import ModuleType
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from llmfoundry.config.model import ModelConfig
from llmfoundry.utils.exceptions import ConfigError
from llmfoundry.utils.extras import is_installed, require

# Four bits, a byte for the scale of each 64 values, and four bytes for that of each 256 scales.
BYTES_PER_WEIGHT = 0.5 + 1 / 64 + 4 / (64 * 256)


def check_setting(model: ModelConfig, architecture: Any) -> None:
    if getattr(architecture, "quantization_config", None):
        reason = "its weights are stored quantized. Name the original model; model.load_in_4bit quantizes it."
        raise ConfigError("model.pretrained_model_name_or_path", reason)
    if model.load_in_4bit:
        require("bitsandbytes", "model.load_in_4bit")


def import_without_hub_kernel() -> None:
    """peft imports bitsandbytes if it is installed, and on some processors that fetches native code from the hub."""
    if "bitsandbytes" in sys.modules or not is_installed("bitsandbytes"):
        return
    # It would warn that it has to do without that kernel, which is only for inference on a CPU.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels, sys.modules["kernels"] = sys.modules.get("kernels"), ModuleType("kernels")
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})


def loading_arguments(dtype: torch.dtype | None, device: torch.device | None) -> dict[str, Any]:
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    return {"quantization_config": settings, "device_map": {"": device}}


def keep_trainable(model: torch.nn.Module) -> None:
    """On some processors an evaluation would repack the weights, into a form that has no backward."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False  # type: ignore[assignment]


def quantizable_count(model: Any) -> int:
    """How many weights of an unquantized model would be stored in four bits."""
    head = set(model.get_output_embeddings().modules())
    layers = (each for name, each in model.named_modules() if "lora_" not in name and "modules_to_save" not in name)
    return sum(each.weight.numel() for each in layers if type(each) in (torch.nn.Linear, Conv1D) and each not in head)
