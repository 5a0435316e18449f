"""Writes what stock libraries load. The model stays as it is, so that training can go on."""

import copy
import functools
import itertools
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
from llmfoundry.utils.spilling import scratch_beside, spilled, spilling_conversions


def save_generation_settings(model: Any, folder: Path, settings: Mapping[str, Any]) -> None:
    generation = model.generation_config
    vars(generation).update(settings)
    with _allowing_conflicts():
        generation.save_pretrained(folder)


def save_adapter(model: Any, folder: Path, dtype: torch.dtype | None, with_embeddings: bool) -> None:
    # Unless it is told, peft goes to the hub to see whether the vocabulary has changed size.
    with with_towers(model):
        model.save_pretrained(folder, save_embedding_layers=with_embeddings)
    if dtype or with_embeddings:
        file = folder / ADAPTER_WEIGHTS
        _copy_adapter(model, file, copied := file.with_suffix(".copied"), dtype, with_embeddings)
        copied.replace(file)


def save_whole(model: Any, folder: Path, dtype: torch.dtype | None) -> None:
    """Saves the whole model, with its adapter merged in if it has one. It copies one tensor at a time to memory."""
    with scratch_beside(folder, "saving") as scratch:
        _save_whole(model, folder, dtype, scratch)


def save_side_files(model: Any, base: ModelConfig, folder: Path) -> None:
    """Adds what the base model's folder has and transformers does not write."""
    if has_towers(model.config) and model.config.sub_configs:
        side_files.copy_processor_files(base, folder)
    if not isinstance(model, peft.PeftModel):
        side_files.copy_unread_weights(model, base, folder)


def _save_whole(model: Any, folder: Path, dtype: torch.dtype | None, scratch: Path) -> None:
    if isinstance(model, peft.PeftModel):
        dtype = dtype or torch.float32
        model = merge_layers(_copy_on_the_host(model), scratch, dtype)
    with _allowing_conflicts(), with_towers(model):
        weights = _weights_in(model, dtype, scratch)
        with spilling_conversions(sum(each.nbytes for each in (weights or model.state_dict()).values())):
            model.save_pretrained(folder, state_dict=weights, max_shard_size="5GB")
    if dtype:
        architecture = copy.deepcopy(model.config)
        architecture.dtype = dtype
        architecture.save_pretrained(folder)


def _copy_adapter(model: Any, file: Path, copied: Path, dtype: torch.dtype | None, with_embeddings: bool) -> None:
    """Copies the adapter's file, in `dtype` and with both the embeddings and the head if it is to have them.

    If LoRA adapts only one of those two, peft leaves out the other, and its added rows with it.
    """
    ends = (model.get_input_embeddings(), model.get_output_embeddings()) if with_embeddings else ()
    plain = {
        f"{name}.weight": module.weight.detach().to("cpu", copy=True)
        for name, module in model.named_modules()
        if module in ends and isinstance(module, torch.nn.Embedding | torch.nn.Linear)
    }
    tensors = {name: _cast(tensor, dtype) for name, tensor in (plain | load_file(file)).items()}
    save_file(tensors, copied, metadata={"format": "pt"})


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


def _weights_in(model: Any, dtype: torch.dtype | None, scratch: Path) -> dict[str, torch.Tensor] | None:
    """Returns the state dict in `dtype`, with what had to be cast mapped from `scratch`. Tied weights stay tied."""
    if not dtype:
        return None
    numbers = itertools.count()

    @functools.cache
    def stored(tensor: torch.Tensor) -> torch.Tensor:
        cast = _cast(tensor, dtype)
        return cast if cast.data_ptr() == tensor.data_ptr() else spilled(cast, scratch / f"cast-{next(numbers)}")

    return {name: stored(tensor) for name, tensor in model.state_dict(keep_vars=True).items()}


def _cast(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    return tensor.detach().to("cpu", dtype if tensor.is_floating_point() else None)
