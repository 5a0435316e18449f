"""What a hybrid's prompts leave in its convolutions and recurrences, and how each row of a batch goes on from that.

Both classes are a `MixerPlan`. They tell the layers apart by the order of their calls, and hold nothing for a model
without such layers.
"""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llmfoundry.data.batch.forest import Forest
from llmfoundry.models.generation.cache import Indices, on
from llmfoundry.models.hybrid.mixers import mixers_in, state_shape
from llmfoundry.models.hybrid.plan import Convolution, ForestPlan
from llmfoundry.models.hybrid.recurrences import Recurrence


def state_bytes(model: Any) -> int:
    """Returns what one row keeps in these layers, however long it is. It is counted in fp32."""
    mixers = [mixer for _, mixer in mixers_in(model)]
    windows = (each for mixer in mixers for each in mixer.modules() if isinstance(each, torch.nn.Conv1d))
    values = sum(each.in_channels * (each.kernel_size[0] - 1) for each in windows)
    return torch.float32.itemsize * (values + sum(int(np.prod(state_shape(each))) for each in mixers))


class MixerRecording(ForestPlan):
    """Reads a forest, and keeps each convolution's window and each recurrence's state at the ends of the prompts."""

    def __init__(self, forest: Forest, ends: Sequence[int]) -> None:
        """`ends` has the index of each prompt's last token."""
        distinct, self.places = np.unique(ends, return_inverse=True)
        super().__init__(forest, distinct)
        self.kept: list[Tensor] = []
        """Each is [distinct prompts, ...], and `places` has each prompt's row in it."""

        self._found: list[tuple[Indices, Tensor]] = []

    @property
    def bytes_per_row(self) -> int:
        return sum(each.nbytes // len(each) for each in self.kept)

    def convolve(self, convolution: Convolution, reach: int, values: Tensor) -> Tensor:
        table = on(values.device, self._ancestors(self._ends, self._depth[self._ends, None] + np.arange(1 - reach, 1)))
        self.kept.append(values[table].masked_fill_(table[..., None] < 0, 0))
        return super().convolve(convolution, reach, values)

    def scan(self, recurrence: Recurrence, values: Sequence[Tensor], gates: Sequence[Tensor]) -> Tensor:
        output = super().scan(recurrence, values, gates)
        (tokens, states), self._found = zip(*self._found, strict=True), []
        self.kept.append(torch.cat(states).float().index_select(0, on(output.device, np.concatenate(tokens).argsort())))
        return output

    def _after_level(self, last_tokens: Indices, states: Tensor) -> None:
        rows = np.flatnonzero(np.isin(last_tokens, self._ends))
        self._found.append((last_tokens[rows], states.index_select(0, on(states.device, rows))))


class MixerCache:
    """The plan for one new token in each row. Each has a copy of its prompt's states, which changes in place."""

    def __init__(self, prompts: Sequence[tuple[MixerRecording, int]], device: torch.device) -> None:
        """Each prompt is given by its recording, and its number there."""
        recordings, self._device = list(dict.fromkeys(each for each, _ in prompts)), device
        starts = dict(zip(recordings, np.cumsum([0, *(each.places.max() + 1 for each in recordings)]), strict=False))
        rows = on(device, np.array([starts[each] + each.places[number] for each, number in prompts]))
        by_layer = zip(*(each.kept for each in recordings), strict=True)
        self._hold([torch.cat(parts).index_select(0, rows) for parts in by_layer])

    def keep_rows(self, order: Indices) -> None:
        changed = np.flatnonzero(order != np.arange(len(order)))
        gaps, moved = on(self._device, np.stack([changed, order[changed]]))
        self._hold([each.index_copy_(0, gaps, each.index_select(0, moved))[: len(order)] for each in self._kept])

    def convolve(self, convolution: Convolution, reach: int, values: Tensor) -> Tensor:
        window = next(self._in_turn)
        rows = torch.cat([window, values[:, None]], 1)
        window.copy_(rows[:, 1:])
        return convolution(rows).squeeze(1)

    def scan(self, recurrence: Recurrence, values: Sequence[Tensor], gates: Sequence[Tensor]) -> Tensor:
        with torch.autocast(self._device.type, enabled=False):
            output = recurrence.step(next(self._in_turn), *(each.float() for each in (*values, *gates)))
        return output.to(values[0].dtype)

    def _hold(self, kept: list[Tensor]) -> None:
        self._kept, self._in_turn = kept, cycle(kept)
