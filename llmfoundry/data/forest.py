"""The prefix forest: sequences merged on their common prefixes and laid out flat.

    the cat sat         tokens       the cat sat ran a dog
    the cat ran    ->   positions      0   1   2   2 0   1
    a dog               subtree_end    4   4   3   4 6   6

Sorting the sequences and appending what each adds to the one before lays the tokens out depth-first. Token k is
then an ancestor of token q, or q itself, exactly when `k <= q < subtree_end[k]`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from llmfoundry.data.layout import Costs
from llmfoundry.data.steps import Example, Tokens, TokenSequence

# Below this, gathering a prefix's keys costs more than computing it again.
MIN_SHARED_TOKENS = 4


@dataclass(frozen=True)
class Forest:
    input_ids: torch.Tensor  # [tokens]
    position_ids: torch.Tensor  # [tokens]
    depth: torch.Tensor  # the same, on the host, where attention is planned without waiting for the device
    subtree_end: torch.Tensor  # [tokens], on the host
    segments: tuple[int, ...]  # the lengths of the unbranched chains that the tokens were appended in
    sources: torch.Tensor  # [labels], the token that predicts each target
    targets: torch.Tensor  # [labels]
    weights: torch.Tensor  # [labels], how many sequences have that same label

    @property
    def computed_tokens(self) -> int:
        return len(self.input_ids)

    def to(self, device: torch.device) -> Forest:
        names = ("input_ids", "position_ids", "sources", "targets", "weights")
        moved: dict[str, Any] = {name: to_device(getattr(self, name), device) for name in names}
        return dataclasses.replace(self, **moved)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Without waiting for what the device is still working on."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@dataclass(frozen=True)
class ForestLayout:
    short_context: int | None = None

    def arrange(self, examples: Sequence[Example]) -> tuple[list[Example], Costs]:
        keyed = [(sorted(map(_inputs, example.sequences), key=_sort_key), example) for example in examples]
        keyed.sort(key=lambda pair: _sort_key(pair[0][0]))
        trees = [tree for tree, _ in keyed]
        alone = [len(tree[0]) + sum(len(new) - _shared(old, new) for old, new in pairwise(tree)) for tree in trees]
        saved = [0, *(_shared(old[-1], new[0]) for old, new in pairwise(trees))]
        return [example for _, example in keyed], _ForestCosts(alone, saved)

    def collate(self, sequences: Sequence[TokenSequence]) -> Forest:
        if not sequences:
            return _unlabelled_forest()
        forest = build_forest(sequences)
        if self.short_context and forest.depth.max() < self.short_context < len(sequences[0].ids):
            # The model goes by the greatest position, and the tokens that reached it have been left out.
            return _with_lone_token(forest, self.short_context)
        return forest


class _ForestCosts:
    def __init__(self, alone: list[int], saved: list[int]) -> None:
        """`saved` is what each shares with the one before."""
        self._alone, self._saved = alone, np.array(saved)
        self._totals = [0, *accumulate(cost - shared for cost, shared in zip(alone, saved, strict=False))]

    def of_run(self, start: int, stop: int) -> int:
        return self._totals[stop] - self._totals[start] + int(self._saved[start])

    def of(self, items: Sequence[int]) -> int:
        # In sorted order, two share the least that any neighbours between them do.
        saved = np.minimum.reduceat(self._saved[: items[-1] + 1], np.add(items[:-1], 1)).sum() if items[1:] else 0
        return sum(self._alone[item] for item in items) - int(saved)


def build_forest(sequences: Sequence[TokenSequence]) -> Forest:
    ordered = sorted(((_inputs(each), each) for each in sequences), key=lambda pair: _sort_key(pair[0]))
    subtree_end = np.empty(sum(len(inputs) for inputs, _ in ordered), np.int64)
    chains, positions, labels = [], [], []
    previous, path, size = np.empty(0, np.int32), np.empty(0, np.int64), 0
    for inputs, sequence in ordered:
        shared = _shared(previous, inputs)
        subtree_end[path[shared:]] = size
        path = np.concatenate([path[:shared], np.arange(size, size + len(inputs) - shared)])
        size += len(inputs) - shared
        chains.append(inputs[shared:])
        positions.append(np.arange(shared, len(inputs)))
        labelled = np.flatnonzero(sequence.labelled)
        labels.append(path[labelled - 1] << 32 | sequence.ids[labelled])
        previous = inputs
    subtree_end[path] = size
    pairs, repeats = np.unique(np.concatenate(labels), return_counts=True)
    depth = torch.from_numpy(np.concatenate(positions))
    return Forest(
        input_ids=torch.from_numpy(np.concatenate(chains)).long(),
        position_ids=depth,
        depth=depth,
        subtree_end=torch.from_numpy(subtree_end[:size]),
        segments=tuple(len(chain) for chain in chains if len(chain)),
        sources=torch.from_numpy(pairs >> 32),
        targets=torch.from_numpy(pairs & 0xFFFFFFFF),
        weights=torch.from_numpy(repeats).float(),
    )


def _unlabelled_forest() -> Forest:
    """One token with a label of weight zero: every parameter takes part in it, as the engines require."""
    zero = torch.zeros(1, dtype=torch.long)
    return Forest(zero, zero, zero, zero + 1, (1,), zero, zero, torch.zeros(1))


def _with_lone_token(forest: Forest, position: int) -> Forest:
    added = {"input_ids": 0, "position_ids": position, "depth": 0, "subtree_end": forest.computed_tokens + 1}
    longer: dict[str, Any] = {name: F.pad(getattr(forest, name), (0, 1), value=added[name]) for name in added}
    return dataclasses.replace(forest, segments=(*forest.segments, 1), **longer)


def _inputs(sequence: TokenSequence) -> Tokens:
    """The tokens that some label depends on: those before the last one."""
    return sequence.ids[: np.flatnonzero(sequence.labelled)[-1]]


def _sort_key(tokens: Tokens) -> bytes:
    # Any order that compares token by token puts shared prefixes side by side.
    return tokens.tobytes()


def _shared(old: Tokens, new: Tokens) -> int:
    length = min(len(old), len(new))
    differences = np.flatnonzero(old[:length] != new[:length])
    common = int(differences[0]) if len(differences) else length
    return common if common >= MIN_SHARED_TOKENS or common == len(new) else 0
