"""Keeps the inputs of checkpointed layers in the host's memory. They are copied on a second stream."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# torch rounds each block of pinned memory up to a power of two, so a tensor in one block could waste half.
_BYTES_PER_PIECE = 2**26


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
