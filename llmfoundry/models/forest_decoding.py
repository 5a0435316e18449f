"""Greedy generation that skips work, as training does.

The prompts are read as one forest, so a shared prefix is computed once and padding never. After that each step computes
one token for each row that has not finished.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llmfoundry.data.forest import build_forest
from llmfoundry.data.labels import to_device
from llmfoundry.data.steps import Tokens, TokenSequence
from llmfoundry.models import architectures
from llmfoundry.models.attention import AttentionPlan, MakePlan
from llmfoundry.models.attention_cache import KeyValueCache
from llmfoundry.models.families import family_of

Predict = Callable[[Tensor, Tensor, AttentionPlan, Tensor], Tensor]
"""From token ids, their positions, a plan and the indices of some tokens, to the likeliest token after each."""


def can_decode(architecture: Any) -> bool:
    """Whether all that a token leaves behind is plain attention's keys and values, which no later token changes."""
    family = family_of(architecture)
    if not family or family.recurrent_layer or family.convolution_layer or family.special_attention:
        return False
    return not (architectures.attention_cap(architecture) or architectures.short_context(architecture))


@dataclass(frozen=True)
class ForestDecoder:
    predict: Predict
    make_plan: MakePlan
    device: torch.device

    def steps(
        self,
        prompts: Sequence[Tokens],
        limits: Sequence[int],
        ends: Collection[int],
        goes_on: Callable[[bool], bool] = bool,
    ) -> Iterator[dict[int, int]]:
        """Yields each step's new tokens, by the number of their prompt, until each row has finished.

        A row finishes with one of `ends`, or once it has as many new tokens as its entry in `limits`. `goes_on` is told
        whether rows are left. While it returns true the model is called, even with none left, to keep ranks in step.
        """
        tokens, cache = self._read(prompts)
        rows = list(range(len(prompts)))
        for count in itertools.count(1):
            written = dict(zip(rows, tokens.tolist(), strict=False))
            yield written
            kept = [place for place, row in enumerate(rows) if written[row] not in ends and count < limits[row]]
            if not goes_on(bool(kept)):
                return
            if 0 < len(kept) < len(rows):
                places = to_device(torch.tensor(kept), self.device)
                cache.keep_rows(places)
                tokens = tokens.index_select(0, places)
            rows = [rows[place] for place in kept]
            tokens = self._extend(tokens, cache)

    def _read(self, prompts: Sequence[Tokens]) -> tuple[Tensor, KeyValueCache]:
        # Each prompt gets a label behind it, whose source is then its last token.
        labelled = (
            TokenSequence(np.append(ids, 0).astype(np.int32), np.arange(len(ids) + 1) == len(ids)) for ids in prompts
        )
        forest = build_forest(list(labelled)).to(self.device)
        lasts, ends = forest.labels.host_sources[forest.labels.members], forest.subtree_end.numpy()
        cache = KeyValueCache([np.flatnonzero(ends[: last + 1] > last) for last in lasts], self.device)
        plan = cache.recording(self.make_plan(forest))
        tokens = self.predict(forest.input_ids, forest.position_ids, plan, to_device(torch.tensor(lasts), self.device))
        return tokens, cache

    def _extend(self, tokens: Tensor, cache: KeyValueCache) -> Tensor:
        return self.predict(tokens, cache.advance(), cache, torch.arange(len(tokens), device=self.device))


def replies_of(steps: Iterable[dict[int, int]]) -> list[list[int]]:
    """Returns the tokens that `ForestDecoder.steps` has for each prompt."""
    replies: dict[int, list[int]] = {}
    for written in steps:
        for row, token in written.items():
            replies.setdefault(row, []).append(token)
    return list(replies.values())
