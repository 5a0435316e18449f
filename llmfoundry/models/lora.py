"""LoRA through peft, with each new tensor drawn from the seed and its own name."""

import math
from typing import Any

import peft
import torch
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL_TARGETS
from transformers.pytorch_utils import Conv1D

from llmfoundry.config.model import LoraConfig
from llmfoundry.utils.exceptions import ConfigError
from llmfoundry.utils.seeds import derive_seed


def add_lora(model: Any, config: LoraConfig, revision: str | None) -> Any:
    is_transposed = any(isinstance(module, Conv1D) for module in model.modules())
    arguments = config.model_dump()
    if config.target_modules == "usual":
        arguments["target_modules"] = USUAL_TARGETS.get(model.config.model_type, "all-linear")
    try:
        settings = peft.LoraConfig(**arguments, fan_in_fan_out=is_transposed)
        adapted = peft.get_peft_model(model, settings, revision=revision)
    except (TypeError, ValueError) as error:
        raise ConfigError(
            "model.peft_config", f"{error} The model's linear layers are {_linear_names(model)}."
        ) from None
    # peft is content when any one name matches.
    names = [f".{name}" for name, _ in model.named_modules()]
    for key in ("target_modules", "modules_to_save"):
        listed = getattr(config, key)
        for wanted in listed if isinstance(listed, list) else ():
            if not any(name.endswith(f".{wanted}") for name in names):
                reason = f"the model has no {wanted!r}. Its linear layers are {_linear_names(model)}."
                raise ConfigError(f"model.peft_config.{key}", reason)
    return adapted


@torch.no_grad()
def draw_adapters(model: Any, config: LoraConfig, seed: int) -> None:
    """Redraw what peft drew, from the same distributions. What it set to zero stays zero."""
    for name, parameter in model.named_parameters():
        generator = torch.Generator().manual_seed(derive_seed(seed, name))
        is_down, is_up = ".lora_A." in name, ".lora_B." in name
        if is_down and config.init_lora_weights == "gaussian":
            parameter.normal_(std=1 / len(parameter), generator=generator)
        elif is_down or (is_up and config.init_lora_weights is False):
            bound = 1 / math.sqrt(parameter.shape[1])
            parameter.uniform_(-bound, bound, generator=generator)
        elif ".lora_embedding_B." in name:
            parameter.normal_(generator=generator)


def _linear_names(model: Any) -> str:
    linear = (name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear | Conv1D))
    return ", ".join(
        sorted({name.removesuffix(".base_layer").rpartition(".")[2] for name in linear if "lora_" not in name})
    )
