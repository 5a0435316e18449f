"""Activation checkpointing runs a layer a second time, and dropout must then draw the same masks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any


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
