"""Which layers get an adapter, in models that are more than a stack of dense layers.

peft's `all-linear` would adapt towers and routers, and it finds fused experts in only some model types. Here the choice
is spelled out in peft's own settings, so that stock peft rebuilds the same adapter on the published class.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import check_target_module_exists
from transformers.pytorch_utils import Conv1D

from llmfoundry.config.schema.model import LoraConfig, TrainVision
from llmfoundry.models.families import family_of
from llmfoundry.models.towers import is_in_a_tower, projector_names, tower_modules, tower_names, vision_names
from llmfoundry.utils.exceptions import ConfigError

ALL_LINEAR = "all-linear"
"""Alone, it selects the usual linear layers and the fused experts. In a list, it selects only those linear layers."""

# For each parameter of fused experts, the sets of layer names that ask for it.
_ASKED_FOR_BY: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3"), ("gate_up_proj",)],
    "up_proj": [("up_proj",)],
    "down_proj": [("down_proj",), ("w2",)],
}
_EXPERT_LAYER_NAMES = frozenset(name for sets in _ASKED_FOR_BY.values() for names in sets for name in names)
# An indexer picks keys as a router picks experts, and gets no gradient.
_ROUTER = re.compile(r"\.(router|gate|shared_expert_gate|indexer)(\.|$)")
# peft's own key, so that its conversion of an adapter's settings changes nothing.
_GATE_AND_UP = r".*\.gate_up_proj"


def fused_experts(model: Any) -> dict[str, torch.nn.Parameter]:
    """Return, by name, the parameters that hold one matrix for each expert."""
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter.dim() == 3 and name.rpartition(".")[2] in _ASKED_FOR_BY
    }


def expert_layer_names(model: Any) -> list[str]:
    """Return the names that the layers of fused experts would have if they were modules."""
    return [name for key in fused_experts(model) for names in _names_asking_for(key) for name in names]


def is_named(full_name: str, ending: str) -> bool:
    return f".{full_name}".endswith(f".{ending}")


def can_adapt_experts(config: LoraConfig) -> bool:
    """peft adds an expert's adapter to its weight, which leaves no place for dropout or DoRA."""
    return not config.lora_dropout and not config.use_dora


def with_explicit_targets(model: Any, config: LoraConfig, train_vision: TrainVision = False) -> LoraConfig:
    """Return `config` with the exact layers and parameters to adapt, or as it is if peft chooses the same."""
    modules, experts = dict(model.named_modules()), fused_experts(model)
    towers = tuple(f"{name}." for name in tower_names(model))
    bypassed = set(_bypassed_by_mamba_kernels(modules))
    has_experts = experts or any(name.endswith(".experts") for name in modules)
    # peft applies `layers_to_transform` only to a list of names.
    limits_a_pattern = config.layers_to_transform is not None and isinstance(config.target_modules, str)
    wants_all = config.target_modules == ALL_LINEAR
    lists_all = isinstance(config.target_modules, list) and ALL_LINEAR in config.target_modules
    if not (towers or has_experts or bypassed or limits_a_pattern or lists_all):
        return config

    limits = config.model_dump(include={"exclude_modules", "modules_to_save"})
    allowed, named = (peft.LoraConfig(**limits, target_modules=each) for each in (".+", config.target_modules))
    within_layers = _in_chosen_layers(config, [*modules, *expert_layer_names(model)])

    def is_in(settings: Any, name: str) -> bool:
        if (family := family_of(model.config)) and family.unadapted_layers and family.unadapted_layers in name:
            return False
        is_within_reach = name in within_layers and not f"{name}.".startswith(towers)
        return is_within_reach and bool(check_target_module_exists(settings, name))

    def is_usual(name: str) -> bool:
        is_linear = isinstance(layer := modules[name], torch.nn.Linear | Conv1D) and not _is_special_linear(layer)
        is_head = layer is model.get_output_embeddings()
        return is_linear and not is_head and name not in bypassed and not _ROUTER.search(name) and is_in(allowed, name)

    layers = [name for name in modules if is_in(named, name) or ((wants_all or lists_all) and is_usual(name))]
    if train_vision is True:
        linear = (name for name, layer in tower_modules(model).items() if type(layer) is torch.nn.Linear)
        adaptable = [name for name in linear if check_target_module_exists(allowed, name)]
        layers += _named_in_tower(config, adaptable) or adaptable
    if special := [name for name in layers if _is_special_linear(modules[name])]:
        reason = f"{special[0]} is a {type(modules[special[0]]).__name__}, which LoRA cannot adapt. Leave it out."
        raise ConfigError("model.peft_config.target_modules", reason)

    def asks_for(key: str) -> bool:
        is_excluded = _is_excluded(allowed, key.rpartition(".")[0]) or _is_excluded(allowed, key)
        wanted, asking = (allowed, _names_asking_for(key)[:1]) if wants_all else (named, _names_asking_for(key))
        return not is_excluded and any(all(is_in(wanted, name) for name in names) for names in asking)

    chosen = [
        key for key in experts if config.target_parameters is None and can_adapt_experts(config) and asks_for(key)
    ]
    if not (layers or chosen or config.target_parameters):
        check_layer_numbers(config, modules)
        reason = (
            "it matches no layer that can be adapted. A vision tower is adapted only with model.train_vision: true, "
            "and experts only without lora_dropout and use_dora."
        )
        raise ConfigError("model.peft_config.target_modules", reason)
    left_out = [name for key in experts if key not in chosen for names in _names_asking_for(key) for name in names]
    changes: dict[str, Any] = {"target_modules": shortest_endings(layers, [*modules, *left_out])}
    if train_vision:
        # Gemma 3's projector has no linear layer to adapt, so every projector is trained whole.
        changes["modules_to_save"] = [*dict.fromkeys([*(config.modules_to_save or ()), *projector_names(model)])]
    if train_vision is True:
        # The names are exact, and peft would apply these to the tower's layers too.
        changes |= {"layers_to_transform": None, "layers_pattern": None}
    if chosen:
        changes["target_parameters"] = shortest_endings(chosen, dict(model.named_parameters()))
    if any(key.endswith(".gate_up_proj") for key in chosen):
        # It stands for two layers, so it gets the rank of both.
        changes["rank_pattern"] = {**config.rank_pattern, _GATE_AND_UP: 2 * config.r}
        changes["alpha_pattern"] = {**config.alpha_pattern, _GATE_AND_UP: 2 * config.lora_alpha}
    return config.model_copy(update=changes)


def _named_in_tower(config: LoraConfig, layers: Collection[str]) -> list[str]:
    """Return those of a tower's layers that `target_modules` names. Gemma 4 has each in a wrapper of the usual name."""
    named = peft.LoraConfig(target_modules=config.target_modules)
    return [
        name
        for name in layers
        if any(check_target_module_exists(named, each) for each in (name, name.removesuffix(".linear")))
    ]


def tower_targets(model: Any, config: LoraConfig) -> dict[str, list[str]]:
    """Return the vision layers that each setting asks for. A plain name that the text model has too means only that."""
    names, inside = [name for name, _ in model.named_modules()], tuple(f"{name}." for name in vision_names(model))

    def asked_for_by(target: str | list[str]) -> list[str]:
        settings = peft.LoraConfig(target_modules=target, exclude_modules=config.exclude_modules)
        matched = [name for name in names if check_target_module_exists(settings, name)]
        in_text = {name.rpartition(".")[2] for name in matched if not is_in_a_tower(name)}
        meant = (name for name in matched if is_in_a_tower(str(target)) or name.rpartition(".")[2] not in in_text)
        return [name for name in meant if f"{name}.".startswith(inside)]

    found = {}
    for key in "target_modules", "modules_to_save":
        targets = getattr(config, key) or []
        alone = [targets] if isinstance(targets, str) else [[each] for each in targets]
        found[key] = [name for each in alone for name in asked_for_by(each)]
    return found


def agrees_with_stored(key: str, written: Any, stored: LoraConfig, train_vision: TrainVision = False) -> bool:
    """Whether a setting, once its targets are made explicit, can have given a stored adapter's."""
    value = getattr(stored, key)
    if key in ("target_modules", "target_parameters") and isinstance(value, list):
        moved = _EXPERT_LAYER_NAMES if key == "target_modules" and stored.target_parameters else frozenset()
        ours, theirs = ({name.rpartition(".")[2] for name in names} - moved for names in (written, value))
        return ours - {ALL_LINEAR} <= theirs if ALL_LINEAR in ours or train_vision is True else ours == theirs
    if key == "modules_to_save" and train_vision:
        return {*written} <= {*(value or ())} and all(map(is_in_a_tower, {*(value or ())} - {*written}))
    if key in ("layers_to_transform", "layers_pattern") and train_vision is True:
        # They have gone into the names.
        return True
    if key in ("rank_pattern", "alpha_pattern"):
        return value in (written, {**written, _GATE_AND_UP: value.get(_GATE_AND_UP)})
    if key == "ensure_weight_tying":
        # It follows from the layers that are trained, and from their rows.
        return True
    if key == "trainable_token_indices":
        # Tokens may be added after the adapter's own.
        new, old = ([*each.values()] if isinstance(each, dict) else [each or []] for each in (written, value))
        return not written or all(any(tokens[: len(kept)] == kept for tokens in new) for kept in old)
    return bool(written == value)


def adapted_names(model: Any) -> list[str]:
    """Return the kinds of layer that have an adapter, in the model's order."""
    names = []
    for full_name, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            name = full_name.replace(".base_layer", "").rpartition(".")[2]
            names.append(f"{name}.{layer.parameter_name}" if hasattr(layer, "parameter_name") else name)
    return list(dict.fromkeys(names))


def idle_targets(config: LoraConfig, adapted: Collection[str]) -> list[str]:
    """Return the names in `target_modules` that have led to no adapter. `adapted` is what `adapted_names` returns."""
    used = {ALL_LINEAR, *(part for kind in adapted for part in kind.split("."))}
    for parameter in (kind.partition(".")[2] for kind in adapted):
        used.update(*_ASKED_FOR_BY.get(parameter, ()))
    listed = config.target_modules if isinstance(config.target_modules, list) else []
    return [name for name in listed if name.rpartition(".")[2] not in used]


def may_ask_for_experts(config: LoraConfig) -> bool:
    targets = config.target_modules
    return isinstance(targets, str) or any(name.rpartition(".")[2] in _EXPERT_LAYER_NAMES for name in targets)


def check_layer_numbers(config: LoraConfig, names: Collection[str]) -> None:
    numbers, nested = config.layers_to_transform, [name for name in names if "." in name]
    for number in [numbers] if isinstance(numbers, int) else numbers or ():
        if not _in_chosen_layers(config.with_changes({"layers_to_transform": [number]}), nested):
            among = " in a list that model.peft_config.layers_pattern names" if config.layers_pattern else ""
            reason = f"the model has no layer {number}{among}. They count from 0."
            raise ConfigError("model.peft_config.layers_to_transform", reason)


def _in_chosen_layers(config: LoraConfig, names: Collection[str]) -> set[str]:
    """Return those of `names` that `layers_to_transform` allows."""
    if config.layers_to_transform is None:
        return set(names)
    settings = peft.LoraConfig(
        **config.model_dump(include={"layers_to_transform", "layers_pattern"}),
        target_modules=[name.rpartition(".")[2] for name in names],
    )
    return {name for name in names if check_target_module_exists(settings, name)}


def _names_asking_for(key: str) -> list[list[str]]:
    experts, _, parameter = key.rpartition(".")
    return [[f"{experts}.{name}" for name in names] for names in _ASKED_FOR_BY[parameter]]


def _is_excluded(settings: Any, name: str) -> bool:
    """peft answers with an object of its own for a name that is excluded, and not merely unmatched."""
    answer = check_target_module_exists(settings, name)
    return not answer and answer not in (False, None)


def _is_special_linear(layer: torch.nn.Module) -> bool:
    """A model's own subclass of `Linear` takes or returns something else, as Llama 4's router does."""
    is_own = type(layer).__module__.startswith("transformers.models.") and "forward" in vars(type(layer))
    return is_own and isinstance(layer, torch.nn.Linear)


def _bypassed_by_mamba_kernels(modules: dict[str, torch.nn.Module]) -> Iterator[str]:
    """Mamba's fused kernels read the weights of all layers but `in_proj` themselves, and would miss an adapter."""
    for prefix, module in modules.items():
        if hasattr(module, "A_log") and hasattr(module, "D"):
            yield from (f"{prefix}.{name}" for name, _ in module.named_children() if name != "in_proj")


def shortest_endings(names: Collection[str], all_names: Collection[str]) -> list[str]:
    """Return endings of dotted names that together match `names`, and none of the rest of `all_names`."""

    def endings(name: str) -> list[str]:
        parts = name.split(".")
        return [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]

    taken = {ending for other in set(all_names).difference(names) for ending in endings(other)}
    return sorted({next((each for each in endings(name) if each not in taken), name) for name in names})
