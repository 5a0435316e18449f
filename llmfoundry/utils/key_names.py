"""Lets a message call a setting by the name that the user wrote, which may be that of another tool's file."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType

_names: ContextVar[Mapping[str, str]] = ContextVar("key_names", default=MappingProxyType({}))


def user_key(key: str) -> str:
    """Returns the user's name for one of our dotted keys, or for a key with its value, as in `fast_path: true`."""
    return _names.get().get(key, key)


@contextmanager
def using_key_names(names: Mapping[str, str]) -> Iterator[None]:
    """In this block, `user_key` looks keys up in `names`."""
    token = _names.set(names)
    try:
        yield
    finally:
        _names.reset(token)
