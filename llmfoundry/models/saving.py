"""Writes what stock libraries load. The model stays as it is, so that training can go on."""

import copy
import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig

from llmfoundry.config.model import ModelConfig
from llmfoundry.models import side_files
from llmfoundry.models.merging import merge_layers
from llmfoundry.models.stored_adapter import ADAPTER_WEIGHTS
from llmfoundry.models.towers import has_towers, with_towers
from llmfoundry.utils import files


def save_generation_settings(model: Any, folder: Path, settings: Mapping[str, Any]) -> None:
    generation = model.generation_config
    vars(generation).update(settings)
    with _allowing_conflicts():
        generation.save_pretrained(folder)


def save_adapter(model: Any, folder: Path, dtype: torch.dtype | None, with_embeddings: bool) -> None:
    # Unless it is told, peft goes to the hub to see whether the vocabulary has changed size.
    with with_towers(model):
        model.save_pretrained(folder, state_dict=_weights_in(model, dtype), save_embedding_layers=with_embeddings)
    if with_embeddings:
        _add_plain_embeddings(model, folder / ADAPTER_WEIGHTS, dtype)


def save_whole(model: Any, folder: Path, dtype: torch.dtype | None) -> None:
    """Save the whole model, with its adapter merged in if it has one."""
    whole, scratch = model, folder / "merged-layers"
    if isinstance(model, peft.PeftModel):
        dtype = dtype or torch.float32
        whole = merge_layers(_copy_on_the_host(model), scratch, dtype)
    with _allowing_conflicts(), with_towers(whole):
        whole.save_pretrained(folder, state_dict=_weights_in(whole, dtype), max_shard_size="5GB")
    files.remove(scratch)
    if dtype:
        architecture = copy.deepcopy(whole.config)
        architecture.dtype = dtype
        architecture.save_pretrained(folder)


def save_side_files(model: Any, base: ModelConfig, folder: Path) -> None:
    """Adds what the base model's folder has and transformers does not write."""
    if has_towers(model.config) and model.config.sub_configs:
        side_files.copy_processor_files(base, folder)
    if not isinstance(model, peft.PeftModel):
        side_files.copy_unread_weights(model, base, folder)


def _add_plain_embeddings(model: Any, file: Path, dtype: torch.dtype | None) -> None:
    """If LoRA adapts only one of the embeddings and the head, peft leaves out the other, and its added rows with it."""
    ends, stored = (model.get_input_embeddings(), model.get_output_embeddings()), load_file(file)
    missing = {
        f"{name}.weight": module.weight.detach().to("cpu", dtype, copy=True)
        for name, module in model.named_modules()
        if module in ends and isinstance(module, torch.nn.Embedding | torch.nn.Linear)
        if f"{name}.weight" not in stored
    }
    if missing:
        save_file(stored | missing, longer := file.with_suffix(".longer"), metadata={"format": "pt"})
        longer.replace(file)


@contextmanager
def _allowing_conflicts() -> Iterator[None]:
    """Published generation settings often conflict. transformers loads those, and then refuses to save the model."""
    validate = GenerationConfig.validate
    GenerationConfig.validate = lambda self, strict=False, **options: validate(self, **options)
    try:
        yield
    finally:
        GenerationConfig.validate = validate


def _copy_on_the_host(model: Any) -> Any:
    """Return a copy on the CPU. Weights that are there already share their storage, which merging does not change."""
    copies = {id(each): torch.nn.Parameter(each.detach().cpu(), each.requires_grad) for each in model.parameters()}
    return copy.deepcopy(model, {**copies, **{id(each): each.cpu() for each in model.buffers()}})


def _weights_in(model: Any, dtype: torch.dtype | None) -> dict[str, torch.Tensor] | None:
    """Return the state dict cast to `dtype`. Tied weights stay one tensor."""
    if not dtype:
        return None
    cast = functools.cache(lambda tensor: tensor.detach().to("cpu", dtype if tensor.is_floating_point() else None))
    return {name: cast(tensor) for name, tensor in model.state_dict(keep_vars=True).items()}
