"""Refuses a config whose `${...}` references multiply, before anything tries to fill them in."""

import re
from typing import Any

from llmfoundry.utils.exceptions import ConfigError

_MOST_VALUES = 10_000
# A long text counts as one value for each so many characters.
_CHARACTERS_PER_VALUE = 1000
# A key after `${`, or as the argument of a resolver such as `oc.select`.
_REFERENCE = re.compile(r"\$\{\s*(?:[\w.]+:\s*['\"]?)?(\.*)([\w.\[\]-]+)")

_Key = tuple[str, ...]


def check_expansion(tree: dict[Any, Any]) -> None:
    """Raises if the references in `tree` stand for too many values. `tree` holds plain containers."""
    nodes = dict(_nodes(tree, ()))
    sizes: dict[_Key, int] = {}

    def size_of(key: _Key) -> int:
        if key not in sizes:
            # A circle then counts as one value, and OmegaConf reports it.
            sizes[key] = 1
            sizes[key] = _own_size(nodes[key]) + sum(map(size_of, _parts(key, nodes)))
        return sizes[key]

    copied = 0
    for key in (key for key, node in nodes.items() if isinstance(node, str)):
        copied += size_of(key) - _own_size(nodes[key])
        if copied > _MOST_VALUES:
            reason = f"the ${{...}} references up to here expand to more than {_MOST_VALUES:,} values."
            raise ConfigError(".".join(key), reason)


def _nodes(node: Any, key: _Key) -> list[tuple[_Key, Any]]:
    return [(key, node), *(each for name, child in _children(node) for each in _nodes(child, (*key, name)))]


def _children(node: Any) -> list[tuple[str, Any]]:
    items = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    return [(str(name), child) for name, child in items]


def _own_size(node: Any) -> int:
    return 1 + (len(node) // _CHARACTERS_PER_VALUE if isinstance(node, str) else 0)


def _parts(key: _Key, nodes: dict[_Key, Any]) -> list[_Key]:
    """Returns the keys of a container's items, or those that a text refers to."""
    if not isinstance(nodes[key], str):
        return [(*key, name) for name, _ in _children(nodes[key])]
    targets = []
    for dots, path in _REFERENCE.findall(nodes[key]):
        target = (*(key[: -len(dots)] if dots else ()), *re.findall(r"[^.\[\]]+", path))
        # A path may lead through another reference, which is then the last key that exists.
        known = next(target[:length] for length in range(len(target), -1, -1) if target[:length] in nodes)
        if known == target or isinstance(nodes[known], str):
            targets.append(known)
    return targets
