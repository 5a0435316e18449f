"""Runs a causal model without a gradient: for a reference's log-probabilities, or as a teacher."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

from accelerate.utils.memory import clear_device_cache

from llmfoundry.data.layout import MicroBatchLimit, most_in_a_microbatch, pad_to_same_count, split_into_microbatches
from llmfoundry.data.steps import Example, TokenSequence
from llmfoundry.engines.engine import Engine
from llmfoundry.engines.frozen import build_frozen_engine
from llmfoundry.objectives.objective import Batch, LabelScores
from llmfoundry.objectives.supervised import Supervised
from llmfoundry.preflight.plan import Plan
from llmfoundry.tasks.causal_modules import CausalLM
from llmfoundry.training.out_of_memory import if_out_of_memory, unless_out_of_memory
from llmfoundry.training.tuning import choose_kernels
from llmfoundry.utils.exceptions import OutOfMemoryError


@dataclass
class TokenCount:
    """The number of tokens that have been run through a reference or a teacher."""

    tokens: int = 0


class _LogProbs(Supervised):
    def loss(self, scores: LabelScores, batch: Batch) -> dict[str, Any]:
        return {"log_probs": scores.log_probs()}


class _Scores(Supervised):
    def loss(self, scores: LabelScores, batch: Batch) -> dict[str, Any]:
        return {"scores": scores}


@contextmanager
def _swapped_objective(engine: Engine, objective: Supervised) -> Iterator[None]:
    """Temporarily swap the module's objective, because an engine gathers weights only inside the module's forward."""
    module = cast(CausalLM, engine.module)
    own, module.objective = module.objective, objective
    try:
        yield
    finally:
        module.objective = own


def log_probs_of(
    engine: Engine, examples: Sequence[Example], limit: MicroBatchLimit, count: TokenCount
) -> list[list[float]]:
    """Return the log-probability of each sequence of each example. All ranks call this together.

    A single process that runs out of memory tries again in smaller micro-batches.
    """
    layout = engine.setup.task.layout
    while True:
        microbatches = pad_to_same_count(split_into_microbatches(examples, layout, limit), engine.world)
        by_sequence = unless_out_of_memory(_log_probs_by_id, engine, microbatches, count)
        if by_sequence is not None:
            return [[by_sequence[id(each)] for each in example.sequences] for example in examples]
        most = most_in_a_microbatch(examples, layout, limit)
        if most <= 1 or engine.world.size > 1 or not engine.can_abandon_a_step:
            fewer = f"Lower device_train_microbatch_size and device_eval_batch_size to {most // 2}."
            advice = fewer if most > 1 else "Lower max_seq_len."
            raise OutOfMemoryError(f"Scoring the rows with the reference does not fit in memory. {advice}")
        limit = replace(limit, examples=most // 2)
        clear_device_cache(garbage_collection=True)


def _log_probs_by_id(engine: Engine, microbatches: list[list[TokenSequence]], count: TokenCount) -> dict[int, float]:
    of_microbatches, tokens = [], 0
    engine.set_training(False)
    with _swapped_objective(engine, _LogProbs()):
        for batch in map(engine.setup.task.layout.collate, microbatches):
            of_microbatches.append(engine.evaluate(batch, None)["log_probs"])
            tokens += batch.computed_tokens
    count.tokens += tokens
    return {
        id(sequence): log_prob
        for sequences, log_probs in zip(microbatches, of_microbatches, strict=True)
        for sequence, log_prob in zip(sequences, log_probs.tolist(), strict=True)
    }


def load_frozen_model(plan: Plan) -> Engine:
    """Load the run's teacher or named reference."""
    assert plan.task.frozen_task
    (key,) = plan.config.objective.frozen_models
    advice = f"Choose a smaller one, or set {key}.load_in_4bit: true."
    with if_out_of_memory(lambda: OutOfMemoryError(f"{key} does not fit in memory. {advice}")):
        engine = build_frozen_engine(plan.task.frozen_task, plan.world, plan.precision, plan.engine.is_sharded)
        choose_kernels(engine, compiles=False)
    engine.set_training(False)
    return engine


@dataclass(frozen=True)
class Teacher:
    engine: Engine
    count: TokenCount

    def __call__(self, batch: Any) -> LabelScores:
        """Return the teacher's scores for a micro-batch.

        A sharded teacher keeps its head gathered after a forward,
        so the scores stay usable through backward.
        """
        self.count.tokens += batch.computed_tokens
        with _swapped_objective(self.engine, _Scores()):
            return self.engine.evaluate(batch, None)["scores"]
