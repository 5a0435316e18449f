"""Beam search for encoder-decoders. It finds what transformers' own does, and with one beam it is greedy.

A row leaves the batch as soon as its search is over. The keys and values of its source are computed once for all of
its beams, and are not reordered with them.
"""

import heapq
import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput


class _Beam(NamedTuple):
    log_prob: float
    parent: int
    """The place in the batch of the beam that this one extends."""

    ids: list[int]

    @property
    def score(self) -> float:
        return self.log_prob / len(self.ids)


@dataclass
class _Row:
    running: list[_Beam] = field(default_factory=lambda: [_Beam(0.0, 0, [])])
    finished: list[_Beam] = field(default_factory=list)


@dataclass(frozen=True)
class BeamSearch:
    beams: int
    ends: Collection[int]
    limit: int

    def __call__(self, model: Any, input_ids: Tensor, logits_processor: Any, **prepared: Any) -> list[list[int]]:
        """This is a `custom_generate`, so transformers has run the encoder. Returns each row's best reply."""
        ((name, cache),) = (each for each in prepared.items() if isinstance(each[1], EncoderDecoderCache))
        context, mask, ids = prepared["encoder_outputs"][0], prepared.get("attention_mask"), input_ids
        rows = unfinished = [_Row() for _ in ids]
        while True:
            inputs = {"encoder_outputs": BaseModelOutput(context), "attention_mask": mask, name: cache}
            logits = model(decoder_input_ids=ids[:, -1:], use_cache=True, **inputs).logits[:, -1]
            candidates = self._candidates(unfinished, logits_processor(ids, logits.float().log_softmax(-1)))
            before, unfinished = unfinished, [*itertools.compress(unfinished, map(self._step, unfinished, candidates))]
            if not unfinished:
                return [row.finished[0].ids for row in rows]
            chosen = [(beam.parent, beam.ids[-1]) for row in unfinished for beam in row.running]
            parents, tokens = torch.tensor(chosen, device=ids.device).unbind(1)
            has_other_rows = len(unfinished) < len(before) or len(parents) != len(ids)
            if has_other_rows or self.beams > 1:
                cache.self_attention_cache.reorder_cache(parents)
            if has_other_rows:
                cache.cross_attention_cache.reorder_cache(parents)
                context, mask = context[parents.to(context.device)], None if mask is None else mask[parents]
            ids = torch.cat([ids[parents], tokens[:, None]], 1)

    def _candidates(self, rows: list[_Row], log_probs: Tensor) -> list[list[_Beam]]:
        """Returns each row's likeliest continuations, in order. Enough of them go on even if every beam can end."""
        count, width = (1 + max(1, len(self.ends))) * self.beams, len(log_probs) // len(rows)
        running = [beam for row in rows for beam in row.running]
        # Of equal logits, greedy decoding takes the first.
        best, tokens = log_probs.max(1, True) if self.beams == 1 else log_probs.topk(min(count, log_probs.shape[1]))
        totals = (best + best.new_tensor([beam.log_prob for beam in running])[:, None]).view(len(rows), -1)
        totals, places = totals.topk(min(count, totals.shape[1]))
        parents = places // best.shape[1] + width * torch.arange(len(rows), device=places.device)[:, None]
        found = totals.tolist(), parents.tolist(), tokens.view(len(rows), -1).gather(1, places).tolist()
        return [
            [_Beam(total, parent, [*running[parent].ids, token]) for total, parent, token in zip(*row, strict=True)]
            for row in zip(*found, strict=True)
        ]

    def _step(self, row: _Row, candidates: list[_Beam]) -> bool:
        """Moves the row on by one token, and returns whether its search goes on."""
        is_last = len(candidates[0].ids) == self.limit
        ended = [each for each in candidates[: self.beams] if is_last or each.ids[-1] in self.ends]
        row.finished = heapq.nlargest(self.beams, row.finished + ended, key=lambda each: each.score)
        running = [each for each in candidates if each.ids[-1] not in self.ends][: self.beams]
        if is_last or not running:
            return False
        # A vocabulary may have fewer tokens than there are beams.
        row.running = running + [running[0]._replace(log_prob=-math.inf)] * (self.beams - len(running))
        return len(row.finished) < self.beams or running[0].score > row.finished[-1].score
