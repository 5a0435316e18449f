"""Evaluates a data set. Each row counts once, at any world size."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import zip_longest
from statistics import fmean
from typing import Any, NamedTuple

from transformers import TrainerState

from llmfoundry.data.batch.layout import CollatedStep, separable_parts
from llmfoundry.data.batch.padded import PaddedLayout
from llmfoundry.data.batch.steps import BatchSize, Example, RowKey, TokenSequence
from llmfoundry.data.indexed.loader import IndexedLoader
from llmfoundry.engines.engine import Engine
from llmfoundry.models.generation.forest import can_decode
from llmfoundry.models.generation.generator import Reply, Request, Sampling, cache_room
from llmfoundry.objectives.rl.grpo import GRPO
from llmfoundry.objectives.rl.rollouts import Rollout, SamplingObjective
from llmfoundry.preflight.plan import evaluation_limit
from llmfoundry.scoring.scorer import Logged
from llmfoundry.tasks.scores import scored, scorers_of
from llmfoundry.tasks.task import Predicted, Prediction, Sums
from llmfoundry.training.out_of_memory import ForwardPasses
from llmfoundry.training.policy import EnginePolicy
from llmfoundry.utils.exceptions import OutOfMemoryError
from llmfoundry.utils.key_names import user_key


class _Found(NamedTuple):
    """What a pass over a data set found. The sums and the size are those of all ranks."""

    sums: Mapping[str, float]
    size: BatchSize
    turns: dict[RowKey, list[Predicted]]
    """For each of this rank's rows, if the pass predicted."""

    rollouts: list[Rollout]
    """One for each of this rank's rows, if the objective samples its replies. They are then its predictions."""


class Evaluator:
    """Evaluates the engine's model, and predicts for rows. All ranks make the same calls."""

    def __init__(self, engine: Engine, microbatch_tokens: int | None, policy: EnginePolicy) -> None:
        self._engine, self._policy = engine, policy
        self._task, self._world = engine.setup.task, engine.world
        config = engine.setup.config
        limit = evaluation_limit(
            config, microbatch_tokens, bool(engine.module.forest) and self._world.device.type == "cpu"
        )
        is_fixed = bool(config.device_eval_batch_size)
        self._passes = ForwardPasses(engine, limit, _does_not_fit, is_fixed, policy.lowered_limits)
        self._sums_by_row: dict[RowKey, Counter[str]] = {}

    def evaluate(
        self, loader: IndexedLoader, predicts: bool, progress: TrainerState | None = None, is_validation: bool = False
    ) -> tuple[dict[str, float], list[Prediction]]:
        """Returns the number of examples with the task's metrics, and with `predicts` a scored prediction for each row.

        Scorers get `progress` as their `trainer_state`.
        """
        sums, size, turns, rollouts = self._run(loader, predicts)
        figures = {"examples": size.examples, **self._task.metrics(sums, size)}
        if not predicts:
            return figures, []
        logged, progress, objective = Logged(), progress or TrainerState(), self._task.objective
        with self._world.together():
            if isinstance(objective, GRPO):
                turns = _as_turns(map(objective.rewards.in_percent, objective.rewards(rollouts, progress, logged)))
            own = scored([*turns.values()], scorers_of(self._task, is_validation), progress, logged)
        predictions = self._of_all_ranks(loader, dict(zip(turns, own, strict=True)))
        return self._with_means(figures | self._task.figures(predictions), logged), predictions

    def predict(self, loader: IndexedLoader) -> list[Prediction]:
        """Returns a prediction for each row, without scores."""
        turns = self._run(loader, predicts=True).turns
        return self._of_all_ranks(loader, dict(zip(turns, scored([*turns.values()], [], None, Logged()), strict=True)))

    def sums_of(self, loader: IndexedLoader) -> Mapping[str, float]:
        """Returns the sums that `Task.metrics` turns into figures, for some rows of the set that was last predicted.

        Those of separate rows can be added. The rows are evaluated again only if the task gave no sums for each.
        """
        if not self._sums_by_row or self._world.data_parallel.size > 1:
            return self._run(loader, predicts=False).sums
        return _added_up(self._sums_by_row[example.key] for example in loader.examples)

    def dry_run(self, loader: IndexedLoader, predicts: bool) -> dict[str, float]:
        """Evaluates the longest rows, so that a run whose evaluation does not fit in memory fails before step 1.

        Returns the task's metrics of them. No scorer runs.
        """
        if predicts:
            # All rows are read now and kept, because their files may change while the run trains.
            with self._world.together():
                loader.examples.parsed()
        count = (self._passes.limit.examples or 1) * self._world.data_parallel.size
        longest = loader.examples.take(loader.examples.column("longest").argsort()[-count:])
        sums, size, *_ = self._run(replace(loader, examples=longest, batch_size=len(longest)), predicts)
        return self._task.metrics(sums, size)

    def _run(self, loader: IndexedLoader, predicts: bool) -> _Found:
        sums: Counter[str] = Counter()
        counts: Counter[str] = Counter()
        turns, rollouts, self._sums_by_row = {}, list[Rollout](), {}
        for step in loader.one_epoch():
            prepared = self._policy.prepare(
                CollatedStep(step, self._task.layout), self._passes.limit, is_training=False
            )
            if isinstance(objective := self._task.objective, SamplingObjective):
                rollouts += objective.rollouts
                predicts = False
            asked = self._asked(loader, prepared.step.examples) if predicts else None
            of_step, by_sequence = self._evaluate_step(prepared, asked)
            sums.update(of_step)
            counts.update(asdict(BatchSize.of(prepared.step.examples)))
            if not asked:
                continue
            for example in prepared.step.examples:
                own_outputs, own_sums = zip(*(by_sequence[id(each)] for each in example.sequences), strict=True)
                own_asked, row = [asked[id(each)] for each in example.sequences], loader.examples.source_of(example)
                turns[example.key] = self._task.predicted(example, row, own_asked, own_outputs)
                if all(own_sums):
                    self._sums_by_row[example.key] = _added_up(own_sums)
        world = self._world.data_parallel
        size = BatchSize(**{name: int(count) for name, count in world.sum_by_name(counts).items()})
        return _Found(world.sum_by_name(sums), size, turns | _as_turns(rollouts), rollouts)

    def _asked(self, loader: IndexedLoader, examples: Sequence[Example]) -> dict[int, Any]:
        """Returns what the module is to predict for each sequence, by the sequence's `id`."""
        asked: dict[int, Any] = {}
        with self._world.together():
            for example in examples:
                to_predict = self._task.to_predict(example, loader.examples.source_of(example))
                asked.update(zip(map(id, example.sequences), to_predict, strict=True))
        return asked

    def _evaluate_step(
        self, prepared: CollatedStep, asked: Mapping[int, Any] | None
    ) -> tuple[Counter[str], dict[int, Any]]:
        """Returns the sums of this rank's examples, and each sequence's output and sums by the sequence's `id`."""
        layout, waiting = self._task.layout, _WaitingRequests(self._engine, self._policy)
        if asked is not None and self._world.device.type != "cpu" and not can_decode(self._task.architecture):
            # transformers' `generate` reads padded prompts, so the memory that it takes follows the padded size.
            layout = PaddedLayout(layout.short_context, layout.keeps_examples_whole)

        def evaluate(sequences: list[TokenSequence]) -> Sums:
            to_predict = None if asked is None else [asked[id(each)] for each in sequences]
            try:
                found = self._engine.evaluate(prepared.collate(sequences), to_predict)
            except Exception:
                # If memory has run out, the whole step is repeated.
                waiting.clear()
                raise
            if "requests" in found:
                found["outputs"] = waiting.add(found.pop("requests"))
            return found

        sums: Counter[str] = Counter()
        by_sequence: dict[int, Any] = {}
        for sequences, found in self._passes.run(separable_parts(prepared.step.examples, layout), layout, evaluate):
            own = zip_longest(found.pop("outputs", ()), found.pop("sums_by_sequence", ()))
            by_sequence.update(zip(map(id, sequences), own, strict=False))
            sums.update({name: value.item() for name, value in found.items()})
        waiting.answer()
        return sums, by_sequence

    def _of_all_ranks(self, loader: IndexedLoader, own: Mapping[RowKey, Prediction]) -> list[Prediction]:
        """Returns a prediction for each row, in the order of the files."""
        of_all = {key: each for of_rank in self._world.data_parallel.gather(own) for key, each in of_rank.items()}
        return [example.origin | of_all[example.key] for example in loader.examples]

    def _with_means(self, figures: dict[str, float], logged: Logged) -> dict[str, float]:
        """Adds the mean of each figure that scorers have given to `log_metric`, unless its name is taken."""
        values: defaultdict[str, list[float]] = defaultdict(list)
        for of_rank in self._world.data_parallel.gather(dict(logged.metrics)):
            for name in of_rank.keys() - {"step", "eval", *figures}:
                values[name] += of_rank[name]
        return figures | {name: fmean(values[name]) for name in sorted(values)}


class _WaitingRequests:
    """Collects the requests of several micro-batches, because a decoding step costs little more for many rows."""

    def __init__(self, engine: Engine, policy: EnginePolicy) -> None:
        self._world, self._architecture, self._policy = engine.world, engine.setup.task.architecture, policy
        self._waiting: list[tuple[Request, list[Reply]]] = []

    def add(self, requests: Sequence[Sequence[Request]]) -> list[list[Reply]]:
        """Returns a list for each sequence, which has the replies to its requests once `answer` has been called."""
        outputs: list[list[Reply]] = [[] for _ in requests]
        self._waiting += [(each, replies) for own, replies in zip(requests, outputs, strict=True) for each in own]
        read = [request.read for request, _ in self._waiting if request.read]
        # The keys and values of the prompts stay in memory beside the cache that is made of them.
        recorded = sum(each.tokens for each in {prompt.recording for prompt in read})
        of_states = 2 * sum(prompt.recording.mixers.bytes_per_row for prompt in read)
        is_full = 2 * recorded > cache_room(self._architecture, self._world.device, of_states)
        # Prompts that are still to be read do not wait, because the micro-batch's size is what is known to fit.
        if any(self._world.max([is_full, len(read) < len(self._waiting)])):
            self.answer()
        return outputs

    def answer(self) -> None:
        if self._world.max([len(self._waiting)])[0]:
            replies = self._policy.generate([request for request, _ in self._waiting], Sampling())
            for (_, of_sequence), reply in zip(self._waiting, replies, strict=True):
                of_sequence.append(reply)
        self.clear()

    def clear(self) -> None:
        self._waiting = []


def _as_turns(rollouts: Iterable[Rollout]) -> dict[RowKey, list[Predicted]]:
    return {each.example.key: [Predicted(each.record(), each.completion)] for each in rollouts}


def _does_not_fit(fewer_examples: int) -> OutOfMemoryError:
    if fewer_examples:
        advice = f"Lower {user_key('device_eval_batch_size')} to {fewer_examples}."
    else:
        advice = f"Lower the evaluation data's {user_key('max_seq_len')}."
    return OutOfMemoryError(f"Evaluation does not fit in memory. {advice}")


def _added_up(parts: Iterable[Mapping[str, float]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part)
    return total
