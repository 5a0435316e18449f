"""One optimizer step over a global batch, and one evaluation: the two things that the loop asks of an engine."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache

from llmfoundry.data.finetuning.loader import IndexedLoader
from llmfoundry.data.layout import MicroBatchLimit, cut, group, one_per_sequence
from llmfoundry.data.steps import Example, TokenSequence
from llmfoundry.engines.engine import Engine
from llmfoundry.preflight.work import microbatch_limit
from llmfoundry.tasks.task import Prediction
from llmfoundry.training.out_of_memory import if_out_of_memory, is_out_of_memory
from llmfoundry.training.state import TrainState
from llmfoundry.utils.exceptions import NonFiniteLossError, OutOfMemoryError
from llmfoundry.utils.seeds import derive_seed
from llmfoundry.utils.terminal import log


@dataclass(frozen=True)
class BatchSize:
    """Of a global batch."""

    examples: int
    tokens: int
    labelled_tokens: int


@dataclass(frozen=True)
class Outcome:
    loss: float
    grad_norm: float
    computed_tokens: int


class Stepper:
    def __init__(self, engine: Engine, state: TrainState) -> None:
        self._engine, self._state = engine, state
        self._config, self._task, self._world = engine.setup.config, engine.setup.task, engine.world

    def measure(self, examples: Sequence[Example]) -> BatchSize:
        started = sum(not each.is_continuation for each in examples)
        own = [started, sum(each.tokens for each in examples), sum(each.labelled_tokens for each in examples)]
        return BatchSize(*map(int, self._world.sum(own)))

    def train(self, examples: Sequence[Example], size: BatchSize) -> Outcome:
        """Update the weights. An attempt that overflows or runs out of memory is made again, so no example is lost."""
        while True:
            try:
                outcome = self._attempt(examples, size)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                outcome = None
            # Outside the handler, whose traceback would keep the failed attempt's tensors alive.
            if outcome is None:
                self._halve_budget(examples)
            elif math.isfinite(outcome.loss) and math.isfinite(outcome.grad_norm):
                break
            elif not (self._state.loss_scale and math.isfinite(outcome.loss) and self._state.loss_scale.lower()):
                raise self.non_finite_error(self._state.clock.steps + 1, examples)
        if self._state.loss_scale:
            self._state.loss_scale.count_good_step()
        return outcome

    def evaluate(self, loader: IndexedLoader, predicts: bool) -> tuple[dict[str, float], list[Prediction]]:
        """`examples` and the task's metrics, and each row's prediction. A row counts once, at any world size."""
        sums: Counter[str] = Counter()
        labelled, outputs = 0, {}
        self._engine.set_training(False)
        failure = OutOfMemoryError(
            "Evaluation does not fit in memory. Lower device_eval_batch_size, or the evaluation data's max_seq_len."
        )
        for step in loader.one_epoch():
            labelled += sum(example.labelled_tokens for example in step.examples)
            by_sequence: dict[int, Any] = {}
            for sequences in self._groups(one_per_sequence(step.examples), self._limit_of_evaluation()):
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

    def _predictions(self, loader: IndexedLoader, outputs: Mapping[tuple[str, int | None], Any]) -> list[Prediction]:
        with self._world.together():
            examples = loader.examples.parsed()
        own = {place: self._task.predict(examples[place], found) for place, found in outputs.items()}
        of_all = {place: prediction for of_rank in self._world.gather(own) for place, prediction in of_rank.items()}
        return [{"file": file, "line": line, **of_all[file, line]} for file, line in examples]

    def rehearse_evaluation(self, loader: IndexedLoader, predicts: bool) -> None:
        """Fail now if its longest rows do not fit."""
        count = (self._limit_of_evaluation().examples or 1) * self._world.size
        longest = loader.examples.take(loader.examples.column("longest").argsort()[-count:])
        self.evaluate(replace(loader, examples=longest, batch_size=len(longest)), predicts)

    def non_finite_error(self, step: int, examples: Sequence[Example]) -> NonFiniteLossError:
        places = [place for own in self._world.gather([each.place for each in examples]) for place in own]
        advice = (
            "Use precision: amp_bf16 or fp32, or lower optimizer.lr."
            if self._state.loss_scale
            else "Lower optimizer.lr."
        )
        return NonFiniteLossError(step, sorted(set(places)), f"{advice} Earlier checkpoints are kept.")

    def _attempt(self, examples: Sequence[Example], size: BatchSize) -> Outcome:
        loss_scale = self._state.loss_scale.value if self._state.loss_scale else 1.0
        # Engines average over ranks, and the loss is the mean over all of the global batch's labels.
        scale = loss_scale * self._world.size / size.labelled_tokens
        batches, losses = [*map(self._task.layout.collate, self._groups(examples, self._limit()))], []
        self._engine.set_training(True)
        for number, batch in enumerate(batches):
            torch.manual_seed(derive_seed(self._config.seed, self._state.clock.steps + 1, self._world.rank, number))
            losses.append(self._engine.backward(batch, scale, is_last=batch is batches[-1]))
        grad_norm = self._engine.update(loss_scale)
        own = [sum(torch.stack(losses).tolist()), sum(batch.computed_tokens for batch in batches)]
        loss, computed_tokens = self._world.sum(own)
        return Outcome(loss / size.labelled_tokens, grad_norm, int(computed_tokens))

    def _limit(self) -> MicroBatchLimit:
        return microbatch_limit(self._config, self._state.microbatch_tokens)

    def _limit_of_evaluation(self) -> MicroBatchLimit:
        cap = self._config.device_eval_batch_size
        return MicroBatchLimit(examples=cap) if cap else self._limit()

    def _groups(self, examples: Sequence[Example], limit: MicroBatchLimit) -> list[list[TokenSequence]]:
        """As many on every rank, for the engines' collectives. Those added to make it so are empty."""
        groups = group(examples, self._task.layout, limit)
        (count,) = self._world.max([len(groups)])
        return groups + [[] for _ in range(int(count) - len(groups))]

    def _halve_budget(self, examples: Sequence[Example]) -> None:
        place = f"Rank {self._world.rank} ran out of memory at step {self._state.clock.steps + 1}."
        batches = cut(examples, self._task.layout, self._limit())
        if len(batches) >= sum(1 if self._limit().examples else len(each.sequences) for each in examples):
            raise OutOfMemoryError(f"{place} Set activation_checkpointing: true, or lower max_seq_len.")
        if not self._engine.can_abandon_a_step or self._config.device_train_microbatch_size != "auto":
            fewer = max(1, len(examples) // len(batches) // 2)
            raise OutOfMemoryError(f"{place} Lower device_train_microbatch_size to {fewer}, and set autoresume: true.")
        budget = min(self._state.microbatch_tokens or math.inf, max(batch.computed_tokens for batch in batches))
        self._state.microbatch_tokens = max(1, int(budget) // 2)
        log.warning(f"{place} Repeating it in micro-batches of {self._state.microbatch_tokens:,} tokens.")
        self._engine.optimizer.zero_grad()
        clear_device_cache(garbage_collection=True)
