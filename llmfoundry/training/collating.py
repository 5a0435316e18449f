"""Collates the next step's micro-batches in a thread, while the device is busy with the current step."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from llmfoundry.data.layout import Layout, MicroBatch, MicroBatchLimit, microbatches_of
from llmfoundry.data.parallel import prefetch_one
from llmfoundry.data.steps import Step


@dataclass(frozen=True)
class _Collated:
    step: Step
    limit: MicroBatchLimit
    batches: list[MicroBatch]


class Collator:
    def __init__(self, layout: Layout, current_limit: Callable[[], MicroBatchLimit]) -> None:
        self._layout, self._current_limit = layout, current_limit
        self._ahead: _Collated | None = None

    @contextmanager
    def working_ahead(self, steps: Iterator[Step]) -> Iterator[Iterator[Step]]:
        with closing(prefetch_one(map(self._collate, steps))) as collated:
            yield map(self._take, collated)

    def batches_of(self, step: Step) -> list[MicroBatch]:
        """They are collated again if an objective has annotated the examples, or if memory has run out."""
        ahead = self._ahead
        if ahead and ahead.step.examples is step.examples and ahead.limit == self._current_limit():
            return ahead.batches
        return self._collate(step).batches

    def _collate(self, step: Step) -> _Collated:
        limit = self._current_limit()
        return _Collated(step, limit, [*map(self._layout.collate, microbatches_of(step, self._layout, limit))])

    def _take(self, collated: _Collated) -> Step:
        self._ahead = collated
        return collated.step
