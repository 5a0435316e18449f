"""How a command starts and ends."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from llmfoundry.utils.compat import freeze_objects
from llmfoundry.utils.exceptions import BaseContextualError
from llmfoundry.utils.exits import report


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Pauses the garbage collector during heavy imports, which saves seconds since they create a million objects."""
    is_first = "torch" not in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if is_first:
            freeze_objects()
        gc.enable()


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count()


@contextmanager
def exiting_on_failure() -> Iterator[None]:
    try:
        yield
    except BaseContextualError as error:
        status = report(error)
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            # An orderly exit would wait for collectives that other ranks have left.
            os._exit(status)
        raise typer.Exit(status) from None
