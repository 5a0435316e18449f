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
from operator import sub
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from llmfoundry.data.batch.labels import Labels, all_to_device, stack_extras, to_device
from llmfoundry.data.batch.layout import Costs
from llmfoundry.data.batch.steps import Example, Tokens, TokenSequence

# For a shorter prefix, gathering its keys costs more than computing it again.
MIN_SHARED_TOKENS = 4
# A recurrent layer reads chunks of this length, and hands its state to a branch at the start of one.
CHUNK_TOKENS = 32
# The chunks, with their padding, may have this many times the tokens of a micro-batch's budget.
MOST_CHUNK_EXPANSION = 2


@dataclass(frozen=True)
class Forest:
    input_ids: torch.Tensor  # [tokens], negative for the tokens of an image
    host_ids: torch.Tensor  # [tokens], the ids again, kept on the CPU so that finding the images needs no device sync
    position_ids: torch.Tensor  # [tokens]
    # [tokens], the positions again, kept on the CPU so that planning attention needs no device sync
    depth: torch.Tensor
    subtree_end: torch.Tensor  # [tokens], on the CPU
    segments: tuple[int, ...]  # the lengths of the unbranched chains that the tokens were appended in
    labels: Labels
    extras: dict[str, torch.Tensor]  # each [sequences]
    lone_position: int = 0  # the position of a last token that is only there to be the greatest

    @property
    def computed_tokens(self) -> int:
        return len(self.input_ids)

    def to(self, device: torch.device) -> Forest:
        return dataclasses.replace(
            self,
            input_ids=to_device(self.input_ids, device),
            position_ids=to_device(self.position_ids, device),
            labels=self.labels.to(device),
            extras=all_to_device(self.extras, device),
        )


@dataclass(frozen=True)
class ForestLayout:
    short_context: int | None = None
    keeps_examples_whole: bool = False
    shares_prefixes: bool = True
    """If false, the sequences are packed but share no tokens."""

    is_recurrent: bool = False
    """Whether some layers keep a state for each chunk of each branch, however short the branch is."""

    def arrange(self, examples: Sequence[Example]) -> tuple[list[Example], Costs]:
        shared = shared_length if self.shares_prefixes else _nothing_shared
        keyed = [(sorted(map(_inputs, example.sequences), key=_sort_key), example) for example in examples]
        keyed.sort(key=lambda pair: _sort_key(pair[0][0]))
        trees = [tree for tree, _ in keyed]

        def costs_in(unit: int) -> Costs:
            whole = (sum(-(-len(each) // unit) for each in tree) for tree in trees)
            within = (sum(shared(old, new) // unit for old, new in pairwise(tree)) for tree in trees)
            saved = [0, *(shared(old[-1], new[0]) // unit for old, new in pairwise(trees))]
            return _ForestCosts([*map(sub, whole, within)], saved)

        costs = _CostsWithChunks(costs_in(1), costs_in(CHUNK_TOKENS)) if self.is_recurrent else costs_in(1)
        return [example for _, example in keyed], costs

    def collate(self, sequences: Sequence[TokenSequence]) -> Forest:
        if not sequences:
            return _unlabelled_forest()
        forest = build_forest(sequences, self.shares_prefixes)
        if self.short_context and forest.depth.max() < self.short_context < max(len(each.ids) for each in sequences):
            # The model picks its rotary frequencies by the greatest position, and the tokens at those positions were
            # left out.
            return _with_lone_token(forest, self.short_context)
        return forest


class _ForestCosts:
    def __init__(self, alone: list[int], saved: list[int]) -> None:
        """`alone` is each example's cost by itself, and `saved` the tokens that it shares with the previous example."""
        self._alone, self._saved = alone, np.array(saved)
        self._totals = [0, *accumulate(cost - shared for cost, shared in zip(alone, saved, strict=False))]

    def of_run(self, start: int, stop: int) -> int:
        return self._totals[stop] - self._totals[start] + int(self._saved[start])

    def of(self, items: Sequence[int]) -> int:
        # In sorted order, the common prefix of two examples is the shortest among the adjacent pairs between them.
        saved = np.minimum.reduceat(self._saved[: items[-1] + 1], np.add(items[:-1], 1)).sum() if items[1:] else 0
        return sum(self._alone[item] for item in items) - int(saved)


class _CostsWithChunks:
    def __init__(self, tokens: Costs, chunks: Costs) -> None:
        self._tokens, self._chunks = tokens, chunks

    def of_run(self, start: int, stop: int) -> int:
        return max(self._tokens.of_run(start, stop), self._least(self._chunks.of_run(start, stop)))

    def of(self, items: Sequence[int]) -> int:
        return max(self._tokens.of(items), self._least(self._chunks.of(items)))

    @staticmethod
    def _least(chunks: int) -> int:
        return chunks * CHUNK_TOKENS // MOST_CHUNK_EXPANSION


def build_forest(sequences: Sequence[TokenSequence], shares_prefixes: bool = True) -> Forest:
    all_inputs = [_inputs(each) for each in sequences]
    subtree_end = np.empty(sum(map(len, all_inputs)), np.int64)
    chains, positions, paths = [], [], {}
    previous, path, size = np.empty(0, np.int32), np.empty(0, np.int64), 0
    for number, inputs in sorted(enumerate(all_inputs), key=lambda pair: _sort_key(pair[1])):
        shared = shared_length(previous, inputs) if shares_prefixes else 0
        subtree_end[path[shared:]] = size
        # A sequence's path holds the index in the forest of each of its tokens.
        paths[number] = path = np.concatenate([path[:shared], np.arange(size, size + len(inputs) - shared)])
        size += len(inputs) - shared
        chains.append(inputs[shared:])
        positions.append(np.arange(shared, len(inputs)))
        previous = inputs
    subtree_end[path] = size
    ids, depth = torch.from_numpy(np.concatenate(chains)).long(), torch.from_numpy(np.concatenate(positions))
    return Forest(
        input_ids=ids,
        host_ids=ids,
        position_ids=depth,
        depth=depth,
        subtree_end=torch.from_numpy(subtree_end[:size]),
        segments=tuple(len(chain) for chain in chains if len(chain)),
        labels=Labels.of(sequences, [paths[number] for number in range(len(sequences))]),
        extras=stack_extras(sequences),
    )


def _unlabelled_forest() -> Forest:
    zero = torch.zeros(1, dtype=torch.long)
    return Forest(zero, zero, zero, zero, zero + 1, (1,), Labels.none(), {})


def _with_lone_token(forest: Forest, position: int) -> Forest:
    end = forest.computed_tokens + 1
    added = {"input_ids": 0, "host_ids": 0, "position_ids": position, "depth": 0, "subtree_end": end}
    longer: dict[str, Any] = {name: F.pad(getattr(forest, name), (0, 1), value=added[name]) for name in added}
    return dataclasses.replace(forest, segments=(*forest.segments, 1), lone_position=position, **longer)


def _inputs(sequence: TokenSequence) -> Tokens:
    """Returns the tokens that the model must compute, which are those before the last labelled token, or a prompt."""
    labels = np.flatnonzero(sequence.labelled)
    return sequence.ids[: labels[-1]] if len(labels) else sequence.ids


def _sort_key(tokens: Tokens) -> bytes:
    # Any order that compares token by token puts shared prefixes side by side. Rows with images have 64-bit ids, of
    # which half is enough for an order: what is shared is decided on the whole ids.
    return tokens.astype(np.int32, copy=False).tobytes()


def shared_length(old: Tokens, new: Tokens) -> int:
    length = min(len(old), len(new))
    differences = np.flatnonzero(old[:length] != new[:length])
    common = int(differences[0]) if len(differences) else length
    return common if common >= MIN_SHARED_TOKENS or common == len(new) else 0


def _nothing_shared(old: Tokens, new: Tokens) -> int:
    return 0
