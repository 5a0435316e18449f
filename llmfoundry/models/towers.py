"""Vision and audio towers, which text never reaches.

A model is loaded in its published class, so that what is saved has the same class and weight names. Its frozen towers
are then taken out of the module tree. Engines do not see them, so they are not sharded or moved to the device.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers

from llmfoundry.config.schema.model import TrainVision
from llmfoundry.models.families import family_of

_TOWER_NAME = re.compile("vision|visual|image|video|audio|multi_?modal|projector|connector")
_PROJECTOR_NAME = re.compile("projector|connector|merger|embed_vision")
_DETACHED = "_detached_towers"


def has_towers(architecture: Any) -> bool:
    return type(architecture) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def has_text_only_class(architecture: Any) -> bool:
    """Whether `AutoModelForCausalLM` gives a class without the towers, whose weights have other names."""
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(architecture), None)
    return has_towers(architecture) and causal is not None and causal.config_class is not type(architecture)


def without_peft(model: Any) -> Any:
    """Return the transformers model inside peft's, with its adapters in place."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def text_decoder(model: Any) -> Any:
    """Return the module that turns token ids into the last hidden states."""
    embeddings = model.get_input_embeddings()
    models = (each for each in model.modules() if isinstance(each, transformers.PreTrainedModel))
    return [each for each in models if embeddings in set(each.modules())][-1]


def tower_names(model: Any) -> list[str]:
    """Return the names of the towers that are in the module tree, and of the projections that follow them."""
    if not has_towers(model.config):
        return []
    decoder = text_decoder(model)
    around = ((name, each) for name, each in model.named_modules() if decoder in set(each.children()) or each is model)
    return [
        f"{prefix}.{name}".lstrip(".")
        for prefix, parent in around
        for name, child in parent.named_children()
        if _TOWER_NAME.search(name) and child is not decoder
    ]


def vision_names(model: Any) -> list[str]:
    """Return the names of the vision tower and of its projector, if they are in the module tree."""
    return [name for name in tower_names(model) if "audio" not in name]


def vision_parts(model: Any) -> torch.nn.ModuleList:
    return torch.nn.ModuleList(map(model.get_submodule, vision_names(model)))


def vision_parameters(model: Any) -> set[torch.nn.Parameter]:
    """Return those of the vision tower and of its projector, even if they are set aside."""
    with with_towers(model := without_peft(model)):
        return parameters_in(model, vision_names(model))


def parameters_in(model: Any, names: Iterable[str]) -> set[torch.nn.Parameter]:
    return {each for name in names for each in model.get_submodule(name).parameters()}


def unknown_parts(model: Any) -> list[torch.nn.Module]:
    """Return the modules beside the text decoder that have no tower's name, as an untested type's projector may."""
    known = {text_decoder(model), model.get_output_embeddings()}
    children = model.base_model.named_children()
    return [each for name, each in children if not is_in_a_tower(name) and known.isdisjoint(each.modules())]


def reads_images(model: Any) -> bool:
    """Whether the model has a vision tower whose features replace placeholder tokens."""
    return bool(vision_parameters(model)) and hasattr(without_peft(model).base_model, "get_image_features")


def projector_names(model: Any) -> list[str]:
    """Return the names of the modules that give the tower's states the text's width. Qwen's lie inside its tower."""

    def within(name: str, module: torch.nn.Module) -> Iterator[str]:
        if _PROJECTOR_NAME.search(name) and not isinstance(module, torch.nn.ModuleList):
            yield name
        else:
            yield from (each for part, child in module.named_children() for each in within(f"{name}.{part}", child))

    return [each for name in vision_names(model) for each in within(name, model.get_submodule(name))]


def tower_modules(model: Any) -> dict[str, torch.nn.Module]:
    """Return the modules within the vision tower by their names, without those of the projector."""
    inside, outside = (tuple(f"{name}." for name in names(model)) for names in (vision_names, projector_names))
    modules = ((name, each) for name, each in model.named_modules() if name.startswith(inside))
    return {name: each for name, each in modules if not f"{name}.".startswith(outside)}


def is_in_a_tower(name: str) -> bool:
    """Whether the dotted name of a weight or a layer lies in a tower or a projector."""
    return bool(_TOWER_NAME.search(name))


def set_towers_aside(model: Any, train_vision: TrainVision = False) -> None:
    """Freeze what is not trained, and take the towers that are wholly frozen out of the module tree.

    An untested type might call them, so its towers stay.
    """
    kept = vision_names(model) if train_vision else []
    if train_vision == "projector":
        for parameter in parameters_in(model, kept) - parameters_in(model, projector_names(model)):
            parameter.requires_grad_(False)
    for full_name in (each for each in tower_names(model) if each not in kept):
        path, _, name = full_name.rpartition(".")
        parent, tower = model.get_submodule(path), model.get_submodule(full_name).requires_grad_(False)
        if family_of(model.config):
            # Quantizing has put the whole model on the device.
            is_on_device = any(each.device.type not in ("cpu", "meta") for each in tower.parameters())
            vars(parent).setdefault(_DETACHED, []).append(name)
            _detach(parent, name, tower.to("cpu") if is_on_device else tower)


def detached_parameter_count(model: Any) -> int:
    return sum(each.numel() for *_, tower in _detached_towers(model) for each in tower.parameters())


def _detached_towers(model: Any) -> list[tuple[torch.nn.Module, str, torch.nn.Module]]:
    """Return each tower that was set aside, after its parent and its name there."""
    return [
        (each, name, vars(each)[name])
        for each in model.modules()
        for name in vars(each).get(_DETACHED, ())
        if name in vars(each)
    ]


@contextmanager
def with_towers(model: Any) -> Iterator[None]:
    """Put the towers back into the module tree, so that they are merged and saved."""
    towers = _detached_towers(model)
    for parent, name, tower in towers:
        setattr(parent, name, tower)
    try:
        yield
    finally:
        for parent, name, _ in towers:
            _detach(parent, name, getattr(parent, name))


@contextmanager
def lending(lender: Any, model: Any) -> Iterator[None]:
    """Meanwhile the model's own code calls the vision tower and the projector of `lender`."""
    with ExitStack() as undo:
        for full_name in vision_names(lender):
            path, _, name = full_name.rpartition(".")
            # A plain attribute hides a submodule of its name.
            attributes = vars(model.get_submodule(path))
            if name in attributes:
                undo.callback(attributes.update, {name: attributes[name]})
            else:
                undo.callback(attributes.pop, name)
            attributes[name] = lender.get_submodule(full_name)
        yield


def _detach(parent: torch.nn.Module, name: str, tower: torch.nn.Module) -> None:
    delattr(parent, name)
    # As a plain attribute it is still there for the model's own code.
    vars(parent)[name] = tower
