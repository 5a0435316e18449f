"""LoRA through peft, with each new tensor drawn from the seed and its own name."""

import math
import re
import warnings
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL_TARGETS
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D
from transformers.utils import hub

from llmfoundry.config.schema.model import LoraConfig, ModelConfig, TrainVision
from llmfoundry.models.fused.lora import ADAPTER
from llmfoundry.models.hub import reporting_unavailable
from llmfoundry.models.identity import other_base
from llmfoundry.models.lora.stored import ADAPTER_WEIGHTS, shapes_in_adapter
from llmfoundry.models.lora.targets import (
    ALL_LINEAR,
    agrees_with_stored,
    expert_layer_names,
    is_named,
    with_explicit_targets,
)
from llmfoundry.models.lora.token_rows import with_rows_that_peft_takes
from llmfoundry.models.towers import with_towers
from llmfoundry.utils.exceptions import ConfigError
from llmfoundry.utils.seeds import derive_seed

_DERIVED = {
    "auto_mapping",
    "base_model_name_or_path",
    "modules_to_tie",
    "peft_version",
    "revision",
    "target_modules_to_tie",
}
_TOKENS = "trainable_token_indices"
_SIZE_MISMATCH = re.compile(r"size mismatch for (\S+): .*?(\[.*?]).*?(\[.*?])")
_NEW_HEADS = "SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"
_HEAD_NAMES = "classifier", "pre_classifier", "score", "qa_outputs"


def add_lora(
    model: Any, config: LoraConfig, revision: str | None, as_written: bool = False, train_vision: TrainVision = False
) -> Any:
    """Wraps the model in peft's. `as_written` leaves the choice of layers to peft, as a stored adapter needs."""
    if config.target_modules == "usual":
        config = config.model_copy(update={"target_modules": USUAL_TARGETS.get(model.config.model_type, ALL_LINEAR)})
    _check_names(model, config)
    config = with_rows_that_peft_takes(model, config)
    exact = config if as_written else with_explicit_targets(model, config, train_vision)
    is_transposed = any(isinstance(module, Conv1D) for module in model.modules())
    # A key that the installed peft does not have is an error only where it differs from its default.
    arguments = {
        name: value
        for name, value in exact.model_dump().items()
        if name in peft.LoraConfig.__dataclass_fields__ or value != config.default_of(name)
    }
    try:
        settings = peft.LoraConfig(**arguments, fan_in_fan_out=is_transposed)
        adapted = peft.get_peft_model(model, settings, revision=revision)
    except (TypeError, ValueError, re.error) as error:
        raise ConfigError(
            "model.peft_config", f"{error} The model's linear layers are {_linear_names(model)}."
        ) from None
    if exact is not config:
        # peft shortens a long list, and when it loads the adapter it would take the short names for those of experts.
        adapted.active_peft_config.target_modules = set(exact.target_modules)
    _separate_tied_adapters(adapted)
    return adapted


def _check_names(model: Any, config: LoraConfig) -> None:
    """Raise if a listed name matches no layer. peft would complain only if none of them matched."""
    modules = list(dict(model.named_modules()))
    known = {
        "target_modules": [*modules, *expert_layer_names(model)],
        "target_parameters": list(dict(model.named_parameters())),
        "modules_to_save": modules,
    }
    for key, names in known.items():
        listed = getattr(config, key)
        for wanted in listed if isinstance(listed, list) else ():
            if wanted != ALL_LINEAR and not any(is_named(name, wanted) for name in names):
                reason = f"the model has no {wanted!r}. Its linear layers are {_linear_names(model)}."
                raise ConfigError(f"model.peft_config.{key}", reason)


def _separate_tied_adapters(adapted: Any) -> None:
    """Gives a tied head an adapter of its own, and saves it as such.

    peft ties it to the embeddings' adapter only by sharing memory between two parameters, which no engine keeps up.
    They would be trained apart, and on loading one would overwrite the other.
    """
    settings = adapted.peft_config["default"]
    if not (heads := getattr(settings, "target_modules_to_tie", None)):
        return
    for name in heads:
        for parameter in adapted.get_base_model().get_submodule(name).parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    adapted_layers = (name for name, each in adapted.get_base_model().named_modules() if isinstance(each, LoraLayer))
    settings.target_modules, settings.target_modules_to_tie = set(adapted_layers), None
    settings.ensure_weight_tying = False


@torch.no_grad()
def draw_adapters(model: Any, config: LoraConfig, seed: int) -> None:
    """Redraw what peft drew, from the same distributions. What it set to zero stays zero."""
    for name, parameter in model.named_parameters():
        generator = torch.Generator().manual_seed(derive_seed(seed, name))
        is_down, is_up = ".lora_A." in name, ".lora_B." in name
        if is_down and config.init_lora_weights == "gaussian":
            parameter.copy_(_on_the_host(parameter).normal_(std=1 / len(parameter), generator=generator))
        elif is_down or (is_up and config.init_lora_weights is False):
            bound = 1 / math.sqrt(parameter.shape[1])
            parameter.copy_(_on_the_host(parameter).uniform_(-bound, bound, generator=generator))
        elif ".lora_embedding_B." in name:
            parameter.copy_(_on_the_host(parameter).normal_(generator=generator))
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer) and ADAPTER in layer.lora_magnitude_vector and ADAPTER in layer.lora_B:
            _give_zero_rows_a_direction(layer, torch.Generator().manual_seed(derive_seed(seed, name)))


def _give_zero_rows_a_direction(layer: Any, generator: torch.Generator) -> None:
    """DoRA divides each row by its length, which is 0 / 0 for a row of zeros, such as a padding token's.

    Such a row starts with a random update. Its magnitude is zero, so the layer still computes what it did.
    """
    is_zero, up = layer.lora_magnitude_vector[ADAPTER].weight.flatten() == 0, layer.lora_B[ADAPTER].weight
    up[is_zero] = _on_the_host(up[is_zero]).normal_(generator=generator).to(up.device)


def _on_the_host(parameter: torch.Tensor) -> torch.Tensor:
    """Each device's generator gives other numbers, so they are all drawn on the CPU."""
    return torch.empty_like(parameter, device="cpu")


def settings_of_adapter(model: ModelConfig) -> LoraConfig:
    """Reads the settings of the adapter that is trained further. Any that `peft_config` also has must agree."""
    name, key = str(model.pretrained_lora_id_or_path), "model.pretrained_lora_id_or_path"
    with reporting_unavailable(name):
        stored = peft.PeftConfig.from_pretrained(name).to_dict()
    usual = peft.LoraConfig().to_dict()
    unknown = set(stored).difference(LoraConfig.model_fields, LoraConfig.NO_EFFECT, _DERIVED)
    if stored["peft_type"] != "LORA" or (unknown := {each for each in unknown if stored[each] != usual.get(each)}):
        raise ConfigError(key, f"only plain LoRA adapters are trained further, and it has {sorted(unknown)}.")
    with reporting_unavailable(name):
        settings = {each: sorted(value) if isinstance(value, set) else value for each, value in stored.items()}
        if stored["task_type"] in _NEW_HEADS:
            # peft lists every name that a head may have. The task adds the one that this model has.
            saved = [each for each in settings["modules_to_save"] or () if each not in _HEAD_NAMES]
            settings["modules_to_save"] = saved or None
        settings["target_modules"] = settings["target_modules"] or []
        own = LoraConfig.model_validate({each: settings[each] for each in LoraConfig.model_fields if each in settings})
    written = model.peft_config.model_dump(exclude_unset=True, exclude={"target_modules"}) if model.peft_config else {}
    if model.peft_config and isinstance(model.peft_config.target_modules, list):
        written["target_modules"] = sorted(model.peft_config.target_modules)
    for each, value in written.items():
        if value is not None and not agrees_with_stored(each, value, own, model.train_vision):
            raise ConfigError(f"model.peft_config.{each}", f"it is {value}, and {name} has {getattr(own, each)}.")
    return own.with_changes({_TOKENS: written.get(_TOKENS) or own.trainable_token_indices})


def read_adapter(model: Any, name: str) -> None:
    with reporting_unavailable(name):
        weights = load_file(hub.cached_file(name, ADAPTER_WEIGHTS))
    # Modules that are trained whole still have the base's type, which would round their training away.
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    _set_weights(model, weights, name)


def check_adapter_fits(empty_model: Any, name: str) -> None:
    """Raises what `read_adapter` would, from the names and shapes in the adapter's file alone."""
    shapes = {key: torch.empty(shape, device="meta") for key, shape in shapes_in_adapter(name).items()}
    # torch warns that nothing is copied.
    with with_towers(empty_model), warnings.catch_warnings(action="ignore"):
        _set_weights(empty_model.to("meta"), shapes, name)


def _set_weights(model: Any, weights: dict[str, torch.Tensor], name: str) -> None:
    try:
        result = peft.set_peft_model_state_dict(model, _with_added_tokens(weights, model))
    except KeyError as error:
        raise other_base(name, f"it has no {error}") from None
    except RuntimeError as error:
        if not (misfit := _SIZE_MISMATCH.search(str(error))):
            raise
        raise other_base(name, "its {} has the shape {}, and this model needs {}".format(*misfit.groups())) from None
    # When peft saves the embedding layers, it stores their trained parts under a second name that it cannot load.
    second_names = "trainable_tokens", ".modules_to_save."
    if unexpected := [key for key in result.unexpected_keys if not any(each in key for each in second_names)]:
        raise other_base(name, f"this model has no place for its {unexpected[0]}")
    if missing := [key for key in result.missing_keys if "lora_" in key]:
        raise other_base(name, f"it has no {missing[0]}")


def _with_added_tokens(stored: dict[str, torch.Tensor], model: Any) -> dict[str, torch.Tensor]:
    """Extends an adapter's tensors with the model's own values for the tokens that were added since it was saved."""
    vocabulary = model.config.get_text_config().vocab_size
    owned = peft.get_peft_model_state_dict(model, save_embedding_layers=True)
    # A layer's matrix has another name once some of its rows are trained.
    renamed = {key.replace(".token_adapter.base_layer.", "."): key for key in owned}
    stored = {renamed.get(key, key): tensor for key, tensor in stored.items()}
    extended = dict(stored)
    for key, own in owned.items():
        if key.endswith(".trainable_tokens_delta") and key not in stored:
            extended[key] = own
        elif key in stored and (key.endswith(".trainable_tokens_delta") or vocabulary in own.shape):
            axis = own.shape.index(vocabulary) if vocabulary in own.shape else 0
            known = stored[key].shape[axis]
            if known < own.shape[axis] and own.narrow(axis, 0, known).shape == stored[key].shape:
                added = own.narrow(axis, known, own.shape[axis] - known).to(stored[key])
                extended[key] = torch.cat([stored[key], added], axis)
    return extended


def _linear_names(model: Any) -> str:
    linear = (name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear | Conv1D))
    return ", ".join(
        sorted({name.removesuffix(".base_layer").rpartition(".")[2] for name in linear if "lora_" not in name})
    )


def share_configs_with_copies(model: torch.nn.Module) -> None:
    """peft copies a module that is trained whole with its config, so the copy would miss a change of attention."""
    for wrapper in (each for each in model.modules() if isinstance(each, peft.utils.ModulesToSaveWrapper)):
        for copy in wrapper.modules_to_save.values():
            for name, module in copy.named_modules():
                if "config" in vars(module):
                    module.config = wrapper.original_module.get_submodule(name).config
