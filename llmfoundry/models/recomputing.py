"""Activation checkpointing runs a layer a second time, and dropout must then draw the same masks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint


def recomputed(function: Callable[..., Any], first: torch.Tensor, *others: Any) -> Any:
    """Calls the function, and keeps only its arguments for backward."""
    return checkpoint(function, first, *others, use_reentrant=False, **checkpoint_options(first.device))


def checkpoint_options(device: torch.device) -> dict[str, Any]:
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
