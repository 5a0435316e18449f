"""Keeps sampled replies and their rewards in rollouts.jsonl, evenly spread over the run and within a size limit.

The run's groups are numbered, and those whose number a stride divides are kept. Whenever the file would pass the limit,
the stride doubles. So the length of the run need not be known, and a run that is extended stays evenly covered.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from llmfoundry.checkpoints.records import Records, strict_json
from llmfoundry.config.callback import Callback, RunView
from llmfoundry.distributed.world import World
from llmfoundry.objectives.rl.rollouts import Rollout, SamplingObjective
from llmfoundry.utils.seeds import derive_seed

_OF_THE_PROMPT = "prompt", "images", "messages", "reference"


class KeptRollouts(Callback):
    def __init__(self, objective: SamplingObjective, records: Records, world: World) -> None:
        self._objective, self._records, self._world = objective, records, world.data_parallel
        self._limit = objective.settings.max_rollouts_mb * 1e6
        self._count, self._stride = 0, 1

    def on_step_end(self, run: RunView) -> None:
        if not self._limit:
            return
        own = [_line_of([*group]) for _, group in groupby(self._objective.rollouts, lambda each: id(each.example))]
        lines = [line for of_rank in self._world.gather(own) for line in of_rank]
        # This order depends on neither the ranks nor the lengths, so a stride favours no kind of prompt.
        lines.sort(key=lambda line: derive_seed(run.step, line["line"], line["prompt"]))
        numbered = [{"step": run.step, "group": number, **line} for number, line in enumerate(lines, self._count)]
        self._count += len(lines)
        if run.is_main:
            self._add(numbered)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "stride": self._stride}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count, self._stride = state["count"], state["stride"]

    def _add(self, lines: Sequence[dict[str, Any]]) -> None:
        new = self._kept(lines)
        if self._records.size_of_rollouts() + _size_of(new) <= self._limit:
            self._records.add_rollouts(new)
            return
        kept = self._kept([*self._records.rollouts(), *new])
        while _size_of(kept) > self._limit:
            self._stride *= 2
            kept = self._kept(kept)
        self._records.set_rollouts(kept)

    def _kept(self, lines: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        return [line for line in lines if line["group"] % self._stride == 0 and _size_of([line]) <= self._limit]


def _line_of(group: Sequence[Rollout]) -> dict[str, Any]:
    records = [each.record() | {"tokens": each.length, "advantage": each.advantage} for each in group]
    replies = [{key: value for key, value in each.items() if key not in _OF_THE_PROMPT} for each in records]
    shared = {key: records[0][key] for key in _OF_THE_PROMPT if key in records[0]}
    return {**group[0].example.origin, **shared, "replies": replies}


def _size_of(lines: Sequence[dict[str, Any]]) -> int:
    return sum(len(strict_json(line)) + 1 for line in lines)
