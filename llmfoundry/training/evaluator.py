"""One evaluation. A row counts once, at any world size."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llmfoundry.data.finetuning.loader import IndexedLoader
from llmfoundry.data.layout import as_many_on_all_ranks, group, one_per_sequence
from llmfoundry.engines.engine import Engine
from llmfoundry.preflight.work import evaluation_limit
from llmfoundry.tasks.task import Prediction
from llmfoundry.training.out_of_memory import if_out_of_memory
from llmfoundry.utils.exceptions import OutOfMemoryError


class Evaluator:
    def __init__(self, engine: Engine, microbatch_tokens: int | None) -> None:
        self._engine, self._task, self._world = engine, engine.setup.task, engine.world
        self._limit = evaluation_limit(engine.setup.config, microbatch_tokens)

    def evaluate(self, loader: IndexedLoader, predicts: bool) -> tuple[dict[str, float], list[Prediction]]:
        """`examples` and the task's metrics, and each row's prediction."""
        sums: Counter[str] = Counter()
        labelled, outputs = 0, {}
        self._engine.set_training(False)
        failure = OutOfMemoryError(
            "Evaluation does not fit in memory. Lower device_eval_batch_size, or the evaluation data's max_seq_len."
        )
        for step in loader.one_epoch():
            labelled += sum(example.labelled_tokens for example in step.examples)
            by_sequence: dict[int, Any] = {}
            groups = group(one_per_sequence(step.examples), self._task.layout, self._limit)
            for sequences in as_many_on_all_ranks(groups, self._world):
                with if_out_of_memory(failure):
                    found = self._engine.evaluate(self._task.layout.collate(sequences), sequences if predicts else None)
                by_sequence.update(zip(map(id, sequences), found.pop("outputs", ()), strict=False))
                sums.update({name: value.item() for name, value in found.items()})
            for example in step.examples if predicts else ():
                outputs[example.file, example.line] = [by_sequence[id(each)] for each in example.sequences]
        labelled_everywhere, *totals = self._world.sum([labelled, *sums.values()])
        means = {name: total / labelled_everywhere for name, total in zip(sums, totals, strict=True)}
        figures = {"examples": len(loader.examples), **self._task.metrics(means)}
        if not predicts:
            return figures, []
        predictions = self._predictions(loader, outputs)
        scores = self._task.score(*([each[key] for each in predictions] for key in ("prediction", "reference")))
        return figures | {name: float(value) for name, value in scores.items()}, predictions

    def rehearse(self, loader: IndexedLoader, predicts: bool) -> None:
        """Fail now if its longest rows do not fit."""
        count = (self._limit.examples or 1) * self._world.size
        longest = loader.examples.take(loader.examples.column("longest").argsort()[-count:])
        self.evaluate(replace(loader, examples=longest, batch_size=len(longest)), predicts)

    def _predictions(self, loader: IndexedLoader, outputs: Mapping[tuple[str, int | None], Any]) -> list[Prediction]:
        with self._world.together():
            examples = loader.examples.parsed()
        own = {place: self._task.predict(examples[place], found) for place, found in outputs.items()}
        of_all = {place: prediction for of_rank in self._world.gather(own) for place, prediction in of_rank.items()}
        return [{"file": file, "line": line, **of_all[file, line]} for file, line in examples]
