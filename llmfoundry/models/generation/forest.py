"""Decodes on a forest, which skips work as training does.

The prompts are read as a forest, so a shared prefix is computed once and padding never. That may be the very forest
whose loss an evaluation computes. The keys and values are kept in an attention plan, so the model runs just as it does
in training.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llmfoundry.data.batch.forest import Forest, build_forest
from llmfoundry.data.batch.steps import Tokens, TokenSequence
from llmfoundry.models.families import attention_cap, family_of, short_context
from llmfoundry.models.generation.cache import Indices, KeyValueCache, RecordedLayer, Sharing, on
from llmfoundry.models.generation.recurrent import MixerCache, MixerRecording
from llmfoundry.models.graphs import ReplayedStep
from llmfoundry.models.runner import ModelRunner

# The cache grows by this many tokens at a time. A CPU pays for the empty columns, and a GPU for each new shape.
_ROOM_ON_A_CPU, _ROOM = 32, 128


def can_decode(architecture: Any) -> bool:
    """Whether all that a token leaves behind is plain attention's keys and values, or the states of a hybrid."""
    family = family_of(architecture)
    if not family or family.special_attention:
        return False
    return not (attention_cap(architecture) or short_context(architecture))


class Recording:
    """What the prompts of one forest have left behind. It is no dataclass, or the engines would search and copy it."""

    last_states: Tensor  # [prompts, width]
    next_positions: Indices
    """The position of the token that follows each prompt. Under M-RoPE, an image takes fewer positions than tokens."""

    def __init__(self, tokens: int, mixers: MixerRecording) -> None:
        self.tokens, self.mixers = tokens, mixers
        self.layers: list[RecordedLayer] = []


@dataclass(frozen=True)
class ReadPrompt:
    """A prompt that the model has read, so that decoding can go on from its end."""

    recording: Recording
    number: int
    path: Indices
    """The index of each of its tokens in the recording."""


def paths_in(forest: Forest) -> list[Indices]:
    """Returns the index in the forest of each token of each sequence, up to its last label."""
    labels, ends = forest.labels, forest.subtree_end.numpy()
    leaves = labels.host_sources[labels.members[labels.counts.cumsum() - 1]]
    return [np.flatnonzero(ends[: leaf + 1] > leaf) for leaf in leaves]


def read_forest(runner: ModelRunner, forest: Forest, paths: Sequence[Indices]) -> tuple[Tensor, list[ReadPrompt]]:
    """Returns the states that predict the forest's labels, and the prompts at `paths` as they were read on the way."""
    assert runner.forest
    device, tokens = forest.input_ids.device, np.unique(np.concatenate(paths))
    ends = [path[-1] for path in paths]
    recording, recorded = Recording(len(tokens), MixerRecording(forest, ends)), on(device, tokens)

    def record(key: Tensor, value: Tensor, window: int | None) -> None:
        keys, values = (each[0].index_select(1, recorded) for each in (key, value))
        recording.layers.append(RecordedLayer(keys, values, window))

    kept = on(device, np.append(forest.labels.host_sources, ends))
    with torch.compiler.set_stance("force_eager"):
        states, next_positions = runner.forest.read(forest, kept, runner.vision, recording.mixers, record)
    recording.last_states, recording.next_positions = states[-len(paths) :].clone(), next_positions[ends]
    read = [ReadPrompt(recording, number, tokens.searchsorted(path)) for number, path in enumerate(paths)]
    return states[: -len(paths)], read


class ForestDecoder:
    """Decodes one batch. `start` and `extend` return the logits of each row's next token."""

    _cache: KeyValueCache

    def __init__(self, runner: ModelRunner, device: torch.device) -> None:
        assert runner.forest
        self._runner, self._forest, self._logits_of, self._device = runner, runner.forest, runner.head_logits, device

    def read(self, prompts: Sequence[Tokens]) -> list[ReadPrompt]:
        # A forest holds the tokens before each sequence's last label.
        labelled = [TokenSequence(np.append(ids, 0), np.arange(len(ids) + 1) == len(ids)) for ids in prompts]
        forest = build_forest(labelled).to(self._device)
        return read_forest(self._runner, forest, paths_in(forest))[1]

    def start(self, prompts: Sequence[Tokens], read: Sequence[ReadPrompt], limits: Sequence[int]) -> Tensor:
        """Prompts that start alike should be side by side. They may have been read in different forests."""
        starts = np.array([each.recording.next_positions[each.number] for each in read])
        self._cache = KeyValueCache(*_joined(read), Sharing.of(prompts), self._device)
        self._mixers = MixerCache([(each.recording.mixers, each.number) for each in read], self._device)
        self._steps_left, self._last_position = max(limits) - 1, int((starts + limits).max()) - 2
        self._positions = on(self._device, starts - 1)
        self._reshaped()
        return self._logits_of(torch.stack([each.recording.last_states[each.number] for each in read]))

    def extend(self, tokens: Tensor) -> Tensor:
        if not self._cache.spare_columns:
            self._cache.make_room(min(self._steps_left, _ROOM_ON_A_CPU if self._is_on_a_cpu else _ROOM))
            self._reshaped()
        self._cache.count_step()
        self._steps_left -= 1
        self._tokens.copy_(tokens)
        return self._replayed(self._step)

    def keep_rows(self, kept: list[int]) -> list[int]:
        """Returns the rows in their new order. On a GPU others stay too, so that there are few shapes.

        The last rows move into the gaps, so that the others need not be copied.
        """
        count = len(kept) if self._is_on_a_cpu else 1 << (len(kept) - 1).bit_length()
        if count >= len(self._positions):
            return list(range(len(self._positions)))
        beyond, is_kept = (each for each in kept if each >= count), set(kept)
        order = np.array([place if place in is_kept else next(beyond, place) for place in range(count)])
        self._cache.keep_rows(order)
        self._mixers.keep_rows(order)
        self._positions = self._positions.index_select(0, on(self._device, order))
        self._reshaped()
        return order.tolist()

    @property
    def _is_on_a_cpu(self) -> bool:
        return self._device.type == "cpu"

    def _reshaped(self) -> None:
        """Called whenever the buffers of a step have other places or shapes."""
        self._replayed = ReplayedStep(self._forest.graphs_of_decoding)
        self._tokens = torch.empty_like(self._positions)
        self._every_row = torch.arange(len(self._positions), device=self._device)

    def _step(self) -> Tensor:
        """It reads and changes only buffers on the device, and never waits for it."""
        self._cache.begin_step()
        # A finished row that is still in the batch could pass the end of a table of positions.
        self._positions.add_(1).clamp_(max=self._last_position)
        states = self._forest.states(
            self._tokens, self._positions, self._cache, self._every_row, mixer_plan=self._mixers
        )
        return self._logits_of(states)


def _joined(prompts: Sequence[ReadPrompt]) -> tuple[list[RecordedLayer], list[Indices]]:
    """Returns the layers of all the prompts' recordings as one, and each prompt's path in that."""
    recordings = list(dict.fromkeys(each.recording for each in prompts))
    starts = dict(zip(recordings, np.cumsum([0, *(each.tokens for each in recordings)]), strict=False))
    layers = recordings[0].layers
    if recordings[1:]:
        parts = (zip(*each, strict=True) for each in zip(*(each.layers for each in recordings), strict=True))
        layers = [RecordedLayer(torch.cat(keys, 1), torch.cat(values, 1), window[0]) for keys, values, window in parts]
    return layers, [each.path + starts[each.recording] for each in prompts]
