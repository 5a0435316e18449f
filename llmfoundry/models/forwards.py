"""Gives one module another forward. Its class keeps its name, by which transformers and peft recognize it."""

import functools
from collections.abc import Callable
from typing import Any


def replace_forward(module: Any, forward: Callable[..., Any]) -> None:
    """`forward` is called with the module and its arguments. The module's own forward stays, as `stock_forward`.

    This changes the class. A function that was stored in the module would make a cycle, which delays freeing it.
    """
    if type(module).forward is not forward:
        module.__class__ = _with_forward(module.__class__, forward)


@functools.cache
def _with_forward(kind: Any, forward: Callable[..., Any]) -> type:
    return type(kind.__name__, (kind,), {"forward": forward, "stock_forward": kind.forward})
