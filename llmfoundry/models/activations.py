"""The ways of keeping fewer activations on the device. They cost time, and change a result only by rounding.

- Checkpointing runs a layer a second time in backward, and dropout must then draw the same masks.
- Tiles run MLPs and norms on a part of the tokens at a time. Backward computes each again, so only one is kept.
- Offloading keeps the inputs of checkpointed layers in the host's memory. They are copied on a second stream.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from llmfoundry.models.dropout import has_dropout
from llmfoundry.models.towers import is_in_a_tower
from llmfoundry.utils.compat import enable_activation_checkpointing

TILES = 16
FEWEST_TOKENS_PER_TILE = 256

_NAMES_OF_MLPS = "mlp", "feed_forward", "block_sparse_moe", "shared_mlp"
# torch rounds each block of pinned memory up to a power of two, so a tensor in one block could waste half.
_BYTES_PER_PIECE = 2**26


@dataclass(frozen=True)
class ActivationSavings:
    """A rung of the ladder that a run climbs while memory is short."""

    checkpointed_layers: int = 0
    layers: int = 1
    is_tiled: bool = False
    is_offloaded: bool = False

    @property
    def checkpointed_share(self) -> float:
        return self.checkpointed_layers / self.layers

    def __str__(self) -> str:
        count = "all" if self.checkpointed_share == 1 else f"{self.checkpointed_layers} of {self.layers}"
        others = {"MLPs and norms in tiles": self.is_tiled, "the layers' inputs in host memory": self.is_offloaded}
        added = " and ".join(text for text, is_on in others.items() if is_on)
        return f"{count} layers, with {added}" if added else f"{count} layers"


def checkpointable_layers(model: Any) -> list[Any]:
    """A model without transformers' class of layers has one switch for all of them, and this list is empty."""
    layers = ((name, each) for name, each in model.named_modules() if isinstance(each, GradientCheckpointingLayer))
    # A frozen tower keeps no activations.
    return [each for name, each in layers if not is_in_a_tower(name) or any(w.requires_grad for w in each.parameters())]


def checkpoint_first_layers(model: Any, count: int, device: torch.device) -> None:
    """Backward starts at the last layers, so by the time that it recomputes one, their activations are gone."""
    if not any(getattr(each, "gradient_checkpointing", False) for each in model.modules()):
        enable_activation_checkpointing(model, **_checkpoint_options(device))
    for number, layer in enumerate(checkpointable_layers(model)):
        layer.gradient_checkpointing = number < count


def recomputed(function: Callable[..., Any], first: torch.Tensor, *others: Any) -> Any:
    """Calls the function, and keeps only its arguments for backward."""
    return checkpoint(function, first, *others, use_reentrant=False, **_checkpoint_options(first.device))


def _checkpoint_options(device: torch.device) -> dict[str, Any]:
    """torch replays the generators of the CPU and of CUDA itself, but not that of Apple's GPU."""
    return {"context_fn": partial(replaying_dropout, torch.mps)} if device.type == "mps" else {}


def replaying_dropout(backend: Any) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """A checkpoint's `context_fn`, which is called just before the forward. `backend` is a module like `torch.mps`."""
    at_forward = backend.get_rng_state()

    @contextmanager
    def recomputing() -> Iterator[None]:
        now = backend.get_rng_state()
        backend.set_rng_state(at_forward)
        try:
            yield
        finally:
            backend.set_rng_state(now)

    return nullcontext(), recomputing()


def can_run_in_tiles(decoder: torch.nn.Module) -> bool:
    """Dropout would draw other masks for the tiles than for the whole, and so change the gradient."""
    return not any(map(has_dropout, _mlps_and_norms(decoder)))


def run_in_tiles(decoder: torch.nn.Module) -> None:
    """Changes the forward of the MLPs and norms. The decoder's type must be one in which they treat tokens alone."""
    for module in _mlps_and_norms(decoder):
        module.forward = partial(_in_tiles, module.forward)


def _mlps_and_norms(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for name, child in module.named_children():
        is_tiled = name in _NAMES_OF_MLPS or type(child).__name__.endswith(("RMSNorm", "LayerNorm"))
        yield from [child] if is_tiled else _mlps_and_norms(child)


@torch.compiler.disable
def _in_tiles(forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    if named or len(arguments) > 1 or (count := _tile_count(arguments[0])) < 2:
        return forward(*arguments, **named)
    # One split has one backward; a slice per tile would each fill a gradient of the whole length.
    tiles = arguments[0].split(-(-arguments[0].shape[1] // count), 1)
    outputs = [recomputed(forward, tile) for tile in tiles]
    return tuple(map(_joined, zip(*outputs, strict=True))) if isinstance(outputs[0], tuple) else _joined(outputs)


def _tile_count(values: Tensor) -> int:
    """A forest's values are [1, tokens, ...], or [1, heads, ...] in a norm of the queries, which may be split too."""
    is_of_a_forest = values.dim() > 2 and len(values) == 1
    return min(TILES, values.shape[:-1].numel() // FEWEST_TOKENS_PER_TILE) if is_of_a_forest else 1


def _joined(parts: Any) -> Tensor | None:
    """A mixture of experts may also return its router's scores, which have the tokens in their first dimension."""
    return None if parts[0] is None else torch.cat(parts, 1 if parts[0].dim() > 2 else 0)


def offload_inputs(model: Any, device: torch.device) -> None:
    offloader = Offloader(device)
    for layer in checkpointable_layers(model):
        layer._gradient_checkpointing_func = partial(offloader.checkpoint, layer._gradient_checkpointing_func)


class Offloader:
    """At most two layers' inputs are on the GPU: the one in use, and the one that is being copied."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._latest: Callable[[], _Input | None] = lambda: None

    def checkpoint(self, checkpoint: Callable[..., Any], layer: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `checkpoint`, and offloads the first argument that it saves. All layers may share the others."""
        address = arguments[0].data_ptr() if arguments else None

        def pack(tensor: Tensor) -> Tensor | _Input:
            return self._offloaded(tensor.detach()) if tensor.data_ptr() == address else tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
            return checkpoint(layer, *arguments)

    def _offloaded(self, tensor: Tensor) -> _Input:
        if previous := self._latest():
            previous.leave_device()
        offloaded = _Input(tensor, self._stream, previous)
        self._latest = weakref.ref(offloaded)
        return offloaded


def _unpack(saved: Tensor | _Input) -> Tensor:
    return saved if isinstance(saved, Tensor) else saved.for_backward()


class _Input:
    """Device memory is allocated and freed only on the compute stream, which waits for a copy before it frees any."""

    def __init__(self, tensor: Tensor, stream: torch.cuda.Stream, previous: _Input | None) -> None:
        self._stream, self._previous, self._copied = stream, previous, torch.cuda.Event()
        self._shape, self._dtype, self._device = tensor.shape, tensor.dtype, tensor.device
        self._on_device: Tensor | None = tensor.contiguous()
        self._on_host = [torch.empty(len(each), dtype=each.dtype, pin_memory=True) for each in self._pieces()]
        self._start_copying(self._on_host, self._pieces())

    def __del__(self) -> None:
        self.leave_device()

    def leave_device(self) -> None:
        self._wait_for_copy()
        self._on_device = None

    def for_backward(self) -> Tensor:
        """Returns the tensor, and starts to fetch the one that backward needs next."""
        self._fetch()
        self._wait_for_copy()
        if self._previous:
            self._previous._fetch()
        assert self._on_device is not None
        return self._on_device

    def _fetch(self) -> None:
        if self._on_device is None:
            self._on_device = torch.empty(self._shape, dtype=self._dtype, device=self._device)
            self._start_copying(self._pieces(), self._on_host)

    def _pieces(self) -> list[Tensor]:
        assert self._on_device is not None
        return list(self._on_device.view(-1).split(_BYTES_PER_PIECE // self._dtype.itemsize))

    def _start_copying(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        self._copied.record(self._stream)

    def _wait_for_copy(self) -> None:
        torch.cuda.current_stream(self._device).wait_event(self._copied)
