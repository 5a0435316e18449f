"""Runs a model's vision tower on the images that a micro-batch's ids stand for.

Ranks have different images, or none, so the tower takes part in no collective. A frozen one is loaded apart from the
model, and no engine sees it. A trained one stays in the model, and an engine gathers it for the whole pass.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from llmfoundry.models import towers
from llmfoundry.models.attention.products import TOWER_ATTENTION
from llmfoundry.models.families import ImageTokens, image_tokens_of
from llmfoundry.models.fused.matmul import compute_dtype, multiply_in_onednn, prefers_onednn
from llmfoundry.models.load import load_tower


@dataclass(frozen=True)
class ImageFeatures:
    states: Tensor  # [levels, tokens, width]. Level 0 replaces the embeddings, and the others are DeepStack's.
    grid: tuple[int, int] | None = None
    """The rows and columns of the tokens, in a model whose positions follow them."""


class FeatureSource(Protocol):
    def features(self, tokens: Sequence[int]) -> list[ImageFeatures]: ...


class ImageTask(Protocol):
    """What `Vision` reads of a task. The processor is not asked for until there is an image."""

    config: Any
    architecture: Any

    @property
    def album(self) -> Any: ...

    @property
    def processor(self) -> Any: ...


class Vision:
    def __init__(self, model: Any, task: ImageTask) -> None:
        self._model, self._task = towers.without_peft(model), task
        self.is_trained = bool(task.config.model.train_vision)
        trained = towers.vision_parts(self._model) if self.is_trained else ()
        self._modules = [*trained, *towers.unknown_parts(self._model)]
        self.cache: FeatureSource | None = None
        """Takes the place of a frozen tower on the forest."""

        self.tokens_in_training = 0
        """Counts the tokens of the images that the tower has read in training passes."""

        self.speeds_up_tower = False
        """Whether a frozen tower gets `speed_up_tower` when it loads. The stock path's does not."""

        self._frozen: Any = None

    @property
    def parts(self) -> list[torch.nn.Module]:
        """What only images reach in the run's own model, with loose weights such as LLaVA-NeXT's newline."""
        return [*self._modules, torch.nn.ParameterList(self._model.base_model.parameters(recurse=False))]

    @property
    def device(self) -> torch.device:
        return self._embeddings.device

    @property
    def _embeddings(self) -> Tensor:
        """Under ZeRO-3, reading the attribute `weight` would be a collective."""
        return next(self._model.get_input_embeddings().parameters())

    def features(self, tokens: Sequence[int]) -> list[ImageFeatures]:
        return self.cache.features(tokens) if self.cache else [*map(self.features_of, tokens)]

    def features_of(self, token: int) -> ImageFeatures:
        """Each image runs alone, so that its features do not depend on the others."""
        model = self._model if self.is_trained else self._frozen_tower()
        return image_features(model, self._pixels([token]))

    def pixel_inputs(self, ids: Tensor) -> dict[str, Tensor]:
        """Returns the arguments for padded rows with images, for a model that runs its own tower."""
        plain = ids.masked_fill(ids < 0, self._task.processor.token_id)
        inputs = {"input_ids": plain, **self._pixels(self._images_in(ids)), **self._task.processor.token_types(plain)}
        return {name: each.to(ids.device) for name, each in inputs.items()}

    @contextmanager
    def stock_inputs(self, ids: Tensor) -> Iterator[dict[str, Tensor]]:
        """Yields the arguments for padded rows of the stock forward or `generate`, which must run in this block."""
        # Qwen would give the rows the offsets of position that its last images have caused.
        if hasattr(self._model.base_model, "rope_deltas"):
            self._model.base_model.rope_deltas = None
        if not (ids < 0).any():
            yield {"input_ids": ids}
            return
        lent = nullcontext() if self.is_trained else towers.lending(self._frozen_tower(), self._model)
        with lent, self._hiding(ids, self._task.processor.token_id) as hidden:
            yield self.pixel_inputs(hidden)

    @contextmanager
    def in_a_pass(self) -> Iterator[None]:
        """Gives each trained weight of the tower a gradient at the very end of backward, with images or without.

        The engines reduce gradients in the order in which they arrive, which must be the same on all ranks. So a zero
        that depends on all those weights is computed first, and is added to the embeddings.
        """
        if self._task.config.model.train_vision == "projector":
            for part in self.parts:
                part.eval()
        trained = [each for part in self.parts for each in part.parameters() if each.requires_grad]
        with ExitStack() as hooks:
            if trained and torch.is_grad_enabled():
                zero = torch.cat([each.flatten()[:0] for each in trained]).sum()
                embeddings = self._model.get_input_embeddings()
                hooks.enter_context(embeddings.register_forward_hook(lambda _, __, states: states + zero))
            yield

    def _frozen_tower(self) -> Any:
        if self._frozen is None:
            task, dtype = self._task, compute_dtype(self._embeddings)
            self._frozen = load_tower(task.config.model_spec, task.architecture, dtype, self.device)
            if self.speeds_up_tower:
                speed_up_tower(self._frozen)
        return self._frozen

    def _pixels(self, tokens: Sequence[int]) -> dict[str, Tensor]:
        if torch.is_grad_enabled():
            self.tokens_in_training += sum(token_count(self._task, token) for token in tokens)
        return pixels_of(self._task, tokens)

    def _images_in(self, ids: Tensor) -> list[int]:
        """Returns the token of each image, row after row. One image may stand twice with nothing between."""
        runs = zip(*(each.tolist() for each in ids[ids < 0].unique_consecutive(return_counts=True)), strict=True)
        return [token for token, length in runs for _ in range(length // token_count(self._task, token))]

    @contextmanager
    def _hiding(self, ids: Tensor, placeholder: int) -> Iterator[Tensor]:
        """Yields the ids without the placeholders that are only text, as when the model has sampled one.

        The stock forward would take them for an image's, so only the embeddings see them.
        """
        is_text, text = ids == placeholder, self._model.config.get_text_config()

        def restore(_: Any, inputs: tuple[Tensor, ...]) -> Tensor | None:
            (read,) = inputs
            if read.shape[1:] != ids.shape[1:]:
                return None
            # Beam search repeats each row.
            return read.masked_fill(is_text.repeat_interleave(len(read) // len(ids), 0), placeholder)

        with ExitStack() as hooks:
            if is_text.any() and not (image_tokens_of(self._model.config) or ImageTokens()).reads_padding:
                hooks.enter_context(self._model.get_input_embeddings().register_forward_pre_hook(restore))
            yield ids.masked_fill(is_text, getattr(text, "pad_token_id", None) or 0)


def speed_up_tower(model: Any) -> None:
    """Gives a frozen tower the memory layout and the kernels that are fastest on a CPU. Elsewhere it does nothing."""
    parts = towers.vision_parts(model)
    if not (weight := next(parts.parameters())).is_cpu:
        return
    # Otherwise the patches would be laid out by channel, and every norm would have to transpose them.
    torch.nn.utils.convert_conv2d_weight_memory_format(parts, torch.channels_last)
    if prefers_onednn():
        model.set_attn_implementation({"vision_config": TOWER_ATTENTION})
    if weight.dtype == torch.float32:
        multiply_in_onednn(parts)


def token_count(task: ImageTask, token: int) -> int:
    return task.processor.token_count(task.album[token].size)


def pixels_of(task: ImageTask, tokens: Sequence[int]) -> dict[str, Tensor]:
    return task.processor.inputs([task.album[token].open() for token in tokens])


def image_features(model: Any, inputs: dict[str, Tensor]) -> ImageFeatures:
    """Runs the tower and the projector on the processor's inputs for one image."""
    inner, weight = model.base_model, next(model.base_model.parameters())
    known = inspect.signature(inner.get_image_features).parameters
    inputs = {name: each.to(weight.device) for name, each in inputs.items() if name in known}
    dtype = compute_dtype(weight)
    with torch.autocast(weight.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
        output = inner.get_image_features(**inputs, return_dict=True)
    levels = output.pooler_output, *(output.get("deepstack_features") or ())
    # A level is a list with a tensor for each tile, or one tensor.
    states = torch.stack([torch.vstack([*level]).to(dtype) for level in levels])
    if (patches := inputs.get("image_grid_thw")) is None:
        return ImageFeatures(states)
    rows, columns = (patches[0, 1:] // model.config.vision_config.spatial_merge_size).tolist()
    return ImageFeatures(states, (rows, columns))
