"""The model in training as an objective sees it while it prepares a step, together with its reference or teacher.

With an adapter, the reference is the run's own base weights and a copy of the adapter as it was at the start. Otherwise
its scores are computed before training, while an engine holds its weights. Sampled replies are not known by then, so
only they need a copy of all the weights, which is sharded as those are.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from accelerate.utils.memory import clear_device_cache
from transformers import TrainerState

from llmfoundry.checkpoints.reference_scores import ReferenceScores
from llmfoundry.checkpoints.state import TrainState
from llmfoundry.data.batch.layout import CollatedStep, MicroBatch, MicroBatchLimit
from llmfoundry.data.batch.steps import Example, Step, TokenSequence
from llmfoundry.data.indexed.loader import IndexedLoader
from llmfoundry.engines.choice import build_frozen_engine
from llmfoundry.engines.engine import WEIGHT, Engine
from llmfoundry.models.generation.footprint import MOST_ROWS
from llmfoundry.models.generation.generator import Reply, Request, RequestBatch, Sampling
from llmfoundry.objectives.objective import Batch, LabelScores, Language, Policy
from llmfoundry.objectives.supervised import Supervised
from llmfoundry.preflight.memory.remedies import frozen_model_does_not_fit
from llmfoundry.preflight.plan import Plan
from llmfoundry.preflight.task import starting_checkpoint
from llmfoundry.tasks.causal_lm import CausalLM
from llmfoundry.training.features import filled_cache
from llmfoundry.training.out_of_memory import ForwardPasses, if_out_of_memory, until_it_fits
from llmfoundry.training.signals import StopRequest
from llmfoundry.utils.exceptions import OutOfMemoryError
from llmfoundry.utils.key_names import user_key
from llmfoundry.utils.seeds import derive_seed
from llmfoundry.utils.terminal import counting, log

_Result = TypeVar("_Result")

# Without a terminal, progress is logged this many times.
_PROGRESS_LINES = 10
# More tensors at once would hardly be faster to swap, and take memory meanwhile.
_TENSORS_SWAPPED = 16
_DECIDE_THE_SCORES = {"allow_embedding_resizing", "config_overrides", "load_in_4bit", "peft_config"}


class EnginePolicy:
    """The `Policy` of a run. For a task without an objective, it leaves each step as it is.

    It is created before the run's own model loads. If the config names a reference, the constructor loads it, scores
    the data with it and frees it, so the two models are never in memory together.
    """

    def __init__(
        self, plan: Plan, state: TrainState | None, eval_loaders: Mapping[str, IndexedLoader], folder: Path | None
    ) -> None:
        """`state` is the position from which training will continue, or None if there will be only evaluations."""
        self.world, self.is_training, self.seed = plan.world.data_parallel, False, plan.config.seed
        self._plan, self._objective = plan, plan.task.objective
        self._state, self._eval_loaders, self._folder = state, eval_loaders, folder
        self._limit = plan.ample_limit
        # These are lowered when memory runs out, for the rest of the run.
        self.lowered_limits: dict[MicroBatchLimit, MicroBatchLimit] = {}
        self._most_rows_decoded = MOST_ROWS

        self._teacher: _Teacher | None = None
        self._starting_weights: list[torch.Tensor] | None = None
        self._stored_scores: ReferenceScores | None = None
        # The tokens that this rank has run through the reference: for this step, and for later ones.
        self._reference_tokens = 0
        self._tokens_scored_ahead: dict[int, int] = {}

        self.progress = TrainerState()
        if (
            self._objective
            and state
            and (states := [each["objective"] for each in state.loaders if "objective" in each])
        ):
            self._objective.resume_from(states)
        if plan.config.objective.has_teacher:
            self._teacher = _Teacher(_load_frozen_model(plan, state, eval_loaders))
        elif plan.task.frozen_task:
            self._score_ahead(_load_frozen_model(plan, state, eval_loaders))
            clear_device_cache(garbage_collection=True)

    def attach(self, engine: Engine) -> None:
        """Connects the run's engine. Call this before the engine's first forward."""
        self._engine = engine
        if self._teacher and (objective := engine.setup.task.objective):
            objective.teacher = self._teacher

    def take_reference(self, limit: MicroBatchLimit) -> None:
        """Uses the model's starting weights as the reference, unless the config names another.

        Call this before a checkpoint of the run is restored.
        """
        self._limit = limit
        if self._stored_scores or not (self._objective and self._objective.uses_reference):
            return
        if self._plan.copies_reference and not self._state:
            return
        if checkpoint := starting_checkpoint(self._plan.config):
            checkpoint.restore_weights(self._engine)
        if self._state and (self._plan.config.model.peft_config or self._plan.copies_reference):
            self._starting_weights = [each.clone() for each in _trained_weights(self._engine)]
        else:
            self._score_ahead(self._engine)

    @contextmanager
    def evaluating(self, engine: Engine) -> Iterator[None]:
        """Attaches an engine for one evaluation, and releases it afterwards. The first engine becomes the reference."""
        self.attach(engine)
        self.take_reference(self._limit)
        try:
            yield
        finally:
            del self._engine

    def prepare(self, collated: CollatedStep, limit: MicroBatchLimit, is_training: bool = True) -> CollatedStep:
        """Returns the step with the examples that the objective makes of it. All ranks call this together."""
        if not self._objective:
            return collated
        step = collated.step
        self.is_training, self._limit, self._collated = is_training, limit, collated
        self.seed = derive_seed(self._plan.config.seed, "train" if is_training else "evaluate", step.done)
        self._reference_tokens = self._tokens_scored_ahead.pop(step.done, 0) if is_training else 0
        if self._teacher:
            self._teacher.tokens = 0
        if is_training:
            # A rank that reads no chunk has nothing in an epoch.
            self.progress = TrainerState((step.done - 1) / (step.per_epoch or 1), step.done - 1, self._plan.end.steps)
        prepared = collated.with_examples(self._objective.prepare(step, self))
        if is_training and (state := self._objective.checkpoint_state()) is not None:
            prepared.step = replace(prepared.step, state={**step.state, "objective": state})
        return prepared

    def figures(self) -> dict[str, float]:
        """Returns what the step that was prepared last adds to its line of metrics."""
        if self._plan.config.objective.is_supervised or not self._objective:
            return {}
        tokens = self._teacher.tokens if self._teacher else self._reference_tokens
        return {**self._objective.step_figures(), "reference_tokens": int(self.world.sum([tokens])[0])}

    @property
    def language(self) -> Language:
        return cast(Language, self._engine.setup.task)

    def agreed(self, value: _Result) -> _Result:
        return self._plan.world.from_main(value) if self._plan.world.context.size > 1 else value

    def sampled(self, step: Step, roll_out: Callable[[Step, Policy], _Result]) -> _Result:
        return roll_out(step, self)

    def token_log_probs(
        self, examples: Sequence[Example], temperature: float = 1.0, of_reference: bool = False
    ) -> list[list[list[float]]]:
        with self._as_reference() if of_reference else nullcontext():
            log_probs, tokens = self._score(
                self._engine, examples, self._collated.collate, lambda scores: scores.token_log_probs(temperature)
            )
        self._reference_tokens += tokens * of_reference
        return log_probs

    def log_probs(self, examples: Sequence[Example]) -> list[list[float]]:
        return self._score(self._engine, examples, self._collated.collate)[0]

    def reference_log_probs(self, examples: Sequence[Example]) -> list[list[float]]:
        if self._stored_scores:
            return self._stored_scores.get(examples)
        with self._as_reference():
            log_probs, tokens = self._score(self._engine, examples, self._collated.collate)
        self._reference_tokens += tokens
        return log_probs

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Reply]:
        """Decodes as many requests together as memory allows. If it runs out all the same, they are halved."""

        def attempt() -> list[Reply]:
            with self._engine.keeping_weights_gathered():
                return self._engine.evaluate(RequestBatch(requests, sampling, self._most_rows_decoded), None)["replies"]

        def halve() -> bool:
            rows = min(self._most_rows_decoded, len(requests))
            self._most_rows_decoded = (rows + 1) // 2
            return rows > 1

        def failure() -> OutOfMemoryError:
            rows = user_key("global_train_batch_size" if self.is_training else "device_eval_batch_size")
            fewer = f"Lower {rows}, or ask" if min(self._most_rows_decoded, len(requests)) > 1 else "Ask"
            return OutOfMemoryError(
                f"Generating does not fit in memory. {fewer} for shorter replies to shorter prompts."
            )

        self._engine.set_training(False)
        return until_it_fits(self._engine, attempt, halve, failure)

    def running(self, stop: StopRequest) -> AbstractContextManager[None]:
        """Encloses the loop, for a policy that has work in the background or outside the process."""
        return nullcontext()

    def _as_reference(self) -> AbstractContextManager[None]:
        assert self._starting_weights is not None, "the objective must declare uses_reference"
        return self._with_weights(self._starting_weights)

    @contextmanager
    def _with_weights(self, shards: list[torch.Tensor]) -> Iterator[None]:
        """Meanwhile the list holds the model's own shards."""
        _swap_weights(self._engine, shards)
        yield
        _swap_weights(self._engine, shards)

    def _score(
        self,
        engine: Engine,
        examples: Sequence[Example],
        collate: Callable[[list[TokenSequence]], MicroBatch],
        by_token: Callable[[LabelScores], torch.Tensor] | None = None,
    ) -> tuple[list[list[Any]], int]:
        """Returns the log-probability of each sequence of each example, and how many tokens were computed.

        With `by_token`, a sequence has instead a list of what that reads for each of its labelled tokens.
        """
        read = by_token or (lambda scores: scores.log_probs())

        def score(sequences: list[TokenSequence]) -> tuple[torch.Tensor, int]:
            batch = collate(sequences)
            return _read_scores(engine, batch, read), batch.computed_tokens

        passes = ForwardPasses(engine, self._limit, _scoring_does_not_fit, lowered_limits=self.lowered_limits)
        by_sequence: dict[int, Any] = {}
        computed_tokens = 0
        for sequences, (log_probs, tokens) in passes.run(examples, engine.setup.task.layout, score):
            values = iter(log_probs.tolist())
            for each in sequences:
                count = int(each.labelled.sum())
                by_sequence[id(each)] = [*itertools.islice(values, count)] if by_token else next(values)
            computed_tokens += tokens
        return [[by_sequence[id(each)] for each in example.sequences] for example in examples], computed_tokens

    def _score_ahead(self, reference: Engine) -> None:
        """Scores all that the run will ask the reference for, unless it is stored. Each rank scores its own share."""
        plan, loader = self._plan, self._plan.data.loader
        assert self._objective
        size = plan.config.model.quantization
        model = plan.config.model.model_dump_json(include=_DECIDE_THE_SCORES | ({size.key} if size else set()))
        digest = f"{plan.reference_digest} {model} {plan.precision}"
        if plan.task.has_images:
            digest += str(reference.setup.task.processor.identity())
        self._stored_scores = ReferenceScores(self._folder, digest, plan.world)
        if self._state:
            steps = loader.steps(self._state.loaders)
            if isinstance(loader, IndexedLoader) and not self._objective.pairs_rows_of_a_step:
                steps = _until_all_are_seen(steps, len(loader.examples))
            self._score_steps(reference, steps, max(0, plan.end.steps - self._state.clock.steps), is_training=True)
        for each in self._eval_loaders.values():
            self._score_steps(reference, each.one_epoch(), each.steps_per_epoch, is_training=False)

    def _score_steps(self, reference: Engine, steps: Iterable[Step], count: int, is_training: bool) -> None:
        assert self._objective
        assert self._stored_scores
        label = f"Scoring the {'training' if is_training else 'evaluation'} rows with the reference"
        with counting(label, "steps", count) as advance:
            for number, step in enumerate(itertools.islice(steps, count), start=1):
                missing = self._stored_scores.missing(self._objective.reference_examples(step, is_training))
                if reference.world.max([len(missing)])[0]:
                    log_probs, tokens = self._score(reference, missing, reference.setup.task.layout.collate)
                    self._stored_scores.add(missing, log_probs)
                    if is_training:
                        self._tokens_scored_ahead[step.done] = tokens
                    if number % max(1, count // _PROGRESS_LINES) == 0:
                        log.info(f"{label}: {number:,} of {count:,} steps.")
                advance(1)


@dataclass
class _Teacher:
    """The objective holds this and not the policy, so that the run's own model can be freed while its plan lives on."""

    engine: Engine
    tokens: int = 0

    def __call__(self, batch: Any) -> LabelScores:
        """A sharded teacher keeps its head gathered after a forward, so the scores stay usable through backward."""
        self.tokens += batch.computed_tokens
        return _read_scores(self.engine, batch, lambda scores: scores)


def _load_frozen_model(plan: Plan, state: TrainState | None, eval_loaders: Mapping[str, IndexedLoader]) -> Engine:
    """Loads the run's teacher or named reference."""
    assert plan.task.frozen_task
    features = filled_cache(plan, plan.task.frozen_task, state.clock if state else None, eval_loaders.values())
    with if_out_of_memory(lambda: frozen_model_does_not_fit(plan)):
        engine = build_frozen_engine(plan.task.frozen_task, plan.world, plan.precision, plan.engine.is_sharded)
    engine.module.read_features_from(features)
    engine.set_training(False)
    return engine


def _until_all_are_seen(steps: Iterator[Step], examples: int) -> Iterator[Step]:
    seen = set()
    for step in steps:
        yield step
        seen |= {each.key for each in step.global_batch}
        if len(seen) == examples:
            return


def _scoring_does_not_fit(fewer_examples: int) -> OutOfMemoryError:
    fewer = f"Lower device_train_microbatch_size and device_eval_batch_size to {fewer_examples}."
    advice = fewer if fewer_examples else "Lower max_seq_len."
    return OutOfMemoryError(f"Scoring the rows with the reference does not fit in memory. {advice}")


class _Reader(Supervised):
    """Stands in for a module's objective, because an engine gathers weights only inside the module's forward."""

    def __init__(self, read: Callable[[LabelScores], Any]) -> None:
        super().__init__()
        self._read = read

    def loss(self, scores: LabelScores, batch: Batch) -> dict[str, Any]:
        return {"read": self._read(scores)}


def _read_scores(engine: Engine, batch: Any, read: Callable[[LabelScores], _Result]) -> _Result:
    module = cast(CausalLM, engine.module)
    own, module.objective = module.objective, _Reader(read)
    try:
        return engine.evaluate(batch, None)["read"]
    finally:
        module.objective = own


def _trained_weights(engine: Engine) -> list[torch.Tensor]:
    return [shard.values for shard in engine.tensor_shards() if shard.kind == WEIGHT]


def _swap_weights(engine: Engine, weights: list[torch.Tensor]) -> None:
    if (device := engine.world.device).type == "cuda" and any(each.is_cpu for each in weights):
        # Offloaded weights may still be on their way to the GPU.
        torch.cuda.synchronize(device)
    live = _trained_weights(engine)
    for start in range(0, len(weights), _TENSORS_SWAPPED):
        part = slice(start, start + _TENSORS_SWAPPED)
        kept = [each.clone() for each in live[part]]
        torch._foreach_copy_(live[part], weights[part])
        weights[part] = kept
    engine.use_written_weights()
