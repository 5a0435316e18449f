"""The images in a forest, as the inputs of the text decoder.

An image's tokens have its own negative id. The sequences of a forest never branch inside an image, so its tokens lie
whole and in order wherever it occurs. All of this is worked out on the host, and never waits for the device.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llmfoundry.data.batch.forest import Forest
from llmfoundry.data.batch.labels import to_device
from llmfoundry.models.attention.blocks import BlockAttention
from llmfoundry.models.attention.context_parallel import AllTokens
from llmfoundry.models.attention.forest import AttentionPlan, PerWindow
from llmfoundry.models.vision.features import ImageFeatures, Vision


class ForestImages:
    def __init__(self, forest: Forest, tokens: Sequence[int], features: Sequence[ImageFeatures]) -> None:
        self._forest, self._features, ids = forest, features, forest.host_ids.numpy()
        # Each is [occurrences, the image's tokens].
        self._places = [
            np.flatnonzero(ids == token).reshape(-1, each.states.shape[1])
            for token, each in zip(tokens, features, strict=True)
        ]

    @classmethod
    def of(cls, forest: Forest, vision: Vision | None) -> ForestImages | None:
        """Returns None for a forest without images."""
        ids = forest.host_ids.numpy()
        if vision is None or not (tokens := np.unique(ids[ids < 0]).tolist()):
            return None
        return cls(forest, tokens, vision.features(tokens))

    @contextmanager
    def put_into(self, embeddings: torch.nn.Module, own: AllTokens) -> Iterator[dict[str, Any]]:
        """In this block, `embeddings` gives features for the images' tokens. Yields the decoder's DeepStack arguments.

        Whatever else makes an embedding, such as Gemma's scale, an adapter or NEFTune's noise, so applies only to text.
        """
        # The table's first row is for text, and has zeros.
        rows, start = np.zeros(self._forest.computed_tokens, np.int64), 1
        for places in self._places:
            rows[places] = start + np.arange(places.shape[1])
            start += places.shape[1]
        states = [each.states for each in self._features]
        table = torch.cat([torch.zeros_like(states[0][:, :1]), *states], 1)
        index = to_device(own.take(torch.from_numpy(rows)).contiguous(), table.device)
        first, *deeper = table.index_select(1, index)

        def replaced(module: torch.nn.Module, inputs: Any, embedded: Tensor) -> Tensor:
            return torch.where(index[:, None] > 0, first.to(embedded.dtype), embedded)

        with embeddings.register_forward_hook(replaced):
            # The decoder indexes its batch with this. A mask of the images' tokens would wait for the device.
            yield {"visual_pos_masks": index.new_zeros(1), "deepstack_visual_embeds": deeper} if deeper else {}

    def mrope_positions(self) -> Tensor:
        """Returns [time, row or column; tokens], on the host. An image takes as many positions as its longer side."""
        ends, changes = self._forest.subtree_end.numpy(), np.zeros(self._forest.computed_tokens + 1, np.int64)
        grids = [(places, each.grid) for places, each in zip(self._places, self._features, strict=True) if each.grid]
        for places, grid in grids:
            # The positions that it saves are saved only for its descendants.
            saved, last = places.shape[1] - max(grid), places[:, -1]
            changes[last + 1] -= saved
            np.add.at(changes, ends[last], saved)
        positions = np.tile(self._forest.depth.numpy() + changes[:-1].cumsum(), (3, 1))
        for places, grid in grids:
            positions[:, places] = positions[0, places[:, :1]] + np.indices((1, *grid)).reshape(3, 1, -1)
        return torch.from_numpy(positions)

    def two_way_plan(self, plan_without_window: AttentionPlan | None) -> AttentionPlan:
        """Returns a plan in which an image's tokens all see each other, but in any layers that get the given plan."""
        last_seen = np.arange(self._forest.computed_tokens)
        for places in self._places:
            # Under Gemma 3's pan and scan, markers lie between an image's crops, and none sees a later crop.
            ends_of_crops = places[np.diff(places, append=-1) != 1]
            last_seen[places] = ends_of_crops[ends_of_crops.searchsorted(places)]
        two_way = PerWindow(partial(BlockAttention, last_seen=torch.from_numpy(last_seen)), self._forest)

        def attend(query: Tensor, key: Tensor, value: Tensor, window: int | None, *options: Any) -> Tensor:
            return (two_way if window else plan_without_window or two_way)(query, key, value, window, *options)

        return attend  # type: ignore[return-value]
