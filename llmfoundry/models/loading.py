"""Builds the model to train, with its weights or without."""

import copy
import re
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights

from llmfoundry.config import Config
from llmfoundry.models import quantized
from llmfoundry.models.hub import hub_arguments, reporting_unavailable
from llmfoundry.models.lora import add_lora, draw_adapters
from llmfoundry.utils.exceptions import ConfigError, ModelUnavailableError
from llmfoundry.utils.seeds import derive_seed


def build_empty_model(config: Config, architecture: Any) -> Any:
    """Every parameter has its shape and `requires_grad`, and no memory. Buffers are real."""
    quantized.check_setting(config.model, architecture)
    with init_empty_weights(include_buffers=False), reporting_unavailable(config.model.pretrained_model_name_or_path):
        model = _from_architecture(config, architecture)
    model.tie_weights()
    with torch.device("meta"):
        return _choose_trained(model, config)


def load_model(config: Config, architecture: Any, dtype: torch.dtype | None, device: torch.device | None) -> Any:
    """With no `dtype`, weights keep their stored type, and so stay memory-mapped. Only 4-bit ones go to `device`."""
    torch.manual_seed(derive_seed(config.seed, "weights"))
    if config.model.pretrained:
        model = _from_weights(config, architecture, dtype, device)
    else:
        model = _from_architecture(config, architecture)
    model = _choose_trained(model, config)
    if config.model.peft_config:
        draw_adapters(model, config.model.peft_config, config.seed)
    return model


def _from_architecture(config: Config, architecture: Any) -> Any:
    return transformers.AutoModelForCausalLM.from_config(
        copy.deepcopy(architecture), dtype=torch.float32, trust_remote_code=config.model.trust_remote_code
    )


def _from_weights(config: Config, architecture: Any, dtype: torch.dtype | None, device: torch.device | None) -> Any:
    name = config.model.pretrained_model_name_or_path
    # A config can claim a narrower type than its file has. Reading in that type would round the weights.
    unclaimed = copy.deepcopy(architecture)
    unclaimed.dtype = None
    with reporting_unavailable(name):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            config=unclaimed,
            dtype=dtype or "auto",
            use_safetensors=config.model.use_safetensors,
            output_loading_info=True,
            **hub_arguments(config.model),
            **(quantized.loading_arguments(dtype, device) if config.model.load_in_4bit else {}),
        )
    if missing := sorted(report["missing_keys"]):
        reason = f"its files lack {len(missing)} of the weights, such as {missing[0]}, which would start out random."
        raise ModelUnavailableError(name, reason)
    quantized.keep_trainable(model)
    return model


def _choose_trained(model: Any, config: Config) -> Any:
    if config.model.peft_config:
        model = add_lora(model, config.model.peft_config, config.model.revision)
    for pattern in config.optimizer.disable_grad:
        matched = [parameter for name, parameter in model.named_parameters() if re.search(pattern, f"model.{name}")]
        if not matched:
            raise ConfigError("optimizer.disable_grad", f"{pattern!r} matches no parameter's name.")
        for parameter in matched:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ConfigError("optimizer.disable_grad", "it leaves nothing to train.")
    return model
