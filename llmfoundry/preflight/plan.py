"""The plan of a run: everything about it that can be decided before the weights load.

It simulates the first steps, to tell how large the micro-batches will be and how much work they skip.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from llmfoundry.checkpoints.resume import describe_validation_set, sealed, settings_of
from llmfoundry.config import Config
from llmfoundry.config.duration import Clock, Duration
from llmfoundry.data.batch.layout import Layout, MicroBatchLimit, assign_to_ranks, runs_within
from llmfoundry.data.batch.steps import Example
from llmfoundry.data.indexed.loader import IndexedLoader
from llmfoundry.distributed.world import World
from llmfoundry.engines.choice import EngineChoice, choose_optimizations
from llmfoundry.engines.engine import Parameters, Setup, trained_parameters
from llmfoundry.models.identity import tower_digests
from llmfoundry.models.lora.targets import adapted_names
from llmfoundry.models.optimize import Optimizations
from llmfoundry.models.quantization import quantized_count
from llmfoundry.models.towers import detached_parameter_count
from llmfoundry.optim.optimizers import state_bytes
from llmfoundry.preflight.data import TrainingData
from llmfoundry.scoring.built_in import BUILT_IN
from llmfoundry.scoring.classifier import classifier_named
from llmfoundry.tasks.task import Task, TaskModule
from llmfoundry.utils.secrets import redact_settings

# Larger micro-batches than these are no faster per token.
AMPLE_TOKENS = {"cuda": 16384, "mps": 2048, "cpu": 1024}
# A causal model is nearly as fast with fewer. On the other devices that has not been measured.
ENOUGH_TOKENS = {"cpu": 512}
# An evaluation, or a step of sampled replies, may take this many more, where it would otherwise compute a prefix again.
_TOKENS_TO_KEEP_A_PREFIX_SHARED = 3072
_REPLY_TOKENS_PER_PROMPT_TOKEN = 3
# In parameters times tokens. Such a run takes a few minutes on a large GPU, and compiling takes about one.
_WORTH_COMPILING = 1e16

Run = tuple[list[Example], int]
"""A micro-batch's examples, and the tokens that it computes."""


@dataclass(frozen=True)
class Plan:
    config: Config
    world: World
    task: Task
    precision: str
    engine: EngineChoice
    data: TrainingData
    eval_loaders: dict[str, IndexedLoader]
    skeleton: TaskModule
    """The module, with parameters that have shapes and no values."""

    reference_digest: str | None = None
    """Identifies the objective's reference or teacher, if it has one."""

    frozen_bytes: int = 0
    """The memory of a teacher or a named reference on each device."""

    @cached_property
    def trained(self) -> dict[str, torch.nn.Parameter]:
        return trained_parameters(self.skeleton)

    @cached_property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.skeleton.parameters())

    @cached_property
    def adapted(self) -> list[str]:
        """The kinds of layer that have an adapter."""
        return adapted_names(self.skeleton.model)

    @cached_property
    def tower_count(self) -> int:
        """The number of parameters in vision and audio towers, which stay on the CPU. `parameter_count` omits them."""
        return detached_parameter_count(self.skeleton.model)

    @cached_property
    def optimizer_bytes(self) -> int:
        return state_bytes(self.config, self.skeleton)

    @cached_property
    def classifier_bytes(self) -> int:
        """The memory of the classifiers among the scorers, which each device holds whole."""
        return sum(classifier_named(code).bytes_on(self.world.device) for code in self.config.classifiers)

    @cached_property
    def quantized_count(self) -> int:
        return quantized_count(self.skeleton.model, self.config.model.quantization)

    @property
    def trained_count(self) -> int:
        return sum(parameter.numel() for parameter in self.trained.values())

    @cached_property
    def digests(self) -> dict[str, str]:
        """The digests by which later commands tell whether the base, the data and the reference are still the run's."""
        reference = {"reference": self.reference_digest} if self.reference_digest else {}
        base = self.task.base_digests() | tower_digests(self.config.model)
        return {**base, "tokens": self.data.identity["tokens"], **reference}

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What each checkpoint stores of this run, for a resume to compare."""
        digests = {**self.data.identity, **self.digests}
        settings = settings_of(self.config, self.precision, self.world.device.type, digests)
        validation = {
            label: each.examples for label, each in self.eval_loaders.items() if label != self.config.test_label
        }
        return redact_settings(settings) | describe_validation_set(validation)

    @cached_property
    def stored_settings(self) -> dict[str, Any]:
        return sealed(self.settings, self.config)

    @cached_property
    def end(self) -> Clock:
        return self.data.loader.clock_after(self.config.max_duration)

    @property
    def length(self) -> Duration:
        """The run's length: `max_duration`, converted from epochs to steps where the steps of an epoch are known."""
        in_steps = self.config.max_duration.unit == "ep" and self.data.loader.is_counted
        return Duration(self.end.steps, "ba") if in_steps else self.config.max_duration

    @cached_property
    def optimizations(self) -> Optimizations:
        pays = self.world.device.type == "cuda" and self.parameter_count * self.end.tokens > _WORTH_COMPILING
        may_compile = pays if self.config.compile == "auto" else self.config.compile is True
        return choose_optimizations(self.task, self.world, self.precision, self.engine, may_compile)

    def setup(self, make_optimizer: Callable[[Parameters], torch.optim.Optimizer]) -> Setup:
        return Setup(self.task, self.world, self.optimizations, make_optimizer)

    def predicts_for(self, evaluation: str) -> bool:
        config = self.config
        needs_replies = (
            config.metrics
            or config.objective.rewards
            or config.best_metric in (*BUILT_IN, "exact", "cut_off", "bleu", "chrf")
        )
        return evaluation == config.test_label or self.task.predicts_in_validation or bool(needs_replies)

    @property
    def generates(self) -> bool:
        samples = self.task.objective and self.task.objective.replaces_examples
        return bool(samples or self.config.eval_samples or any(map(self.predicts_for, self.eval_loaders)))

    @property
    def copies_reference(self) -> bool:
        """Sampled replies cannot be scored before step 1, so the run then keeps a copy of its trained weights."""
        objective = self.task.objective
        return bool(objective and objective.uses_reference and objective.settings.samples_replies)

    @cached_property
    def work(self) -> "Work":
        return simulate_work(self.data, self.task.layout, self.world.data_parallel)

    @property
    def least_limit(self) -> MicroBatchLimit:
        """The limit on a micro-batch if memory is short."""
        return microbatch_limit(self.config, 1)

    @property
    def ample_limit(self) -> MicroBatchLimit:
        """The limit on a micro-batch if memory is plentiful."""
        longest = max(len(each.ids) for each in self.data.longest.sequences)
        return microbatch_limit(self.config, self.ample_tokens(longest), self.world)

    def ample_tokens(self, longest: int) -> int:
        """Returns the token budget if memory is plentiful, given the tokens of the longest example."""
        example, budget = self.data.longest, ample_budget(self.world, longest)
        if not self.config.objective.samples_replies:
            return budget
        # Each micro-batch computes the prompt of its replies again, which should be a small part of it.
        prompt = example.tokens - example.labelled_tokens
        return max(budget, prompt + min(_REPLY_TOKENS_PER_PROMPT_TOKEN * prompt, _TOKENS_TO_KEEP_A_PREFIX_SHARED))


@dataclass(frozen=True)
class Work:
    shares: list[list[Example]]
    """The examples that each rank gets in each of the first steps."""

    layout: Layout
    longest: Example
    _runs: dict[MicroBatchLimit, list[Run]] = field(default_factory=dict)

    def skipped_share(self, limit: MicroBatchLimit) -> float:
        """Returns the share of the tokens that are not computed. It is negative where padding is computed."""
        tokens = sum(example.tokens for share in self.shares for example in share)
        return 1 - sum(cost for _, cost in self._microbatches(limit)) / tokens

    def largest_microbatch(self, limit: MicroBatchLimit) -> Run:
        """Returns the largest micro-batch of the first steps, or that of the longest example if it is larger."""
        return max(*self._microbatches(limit), *runs_within([self.longest], self.layout, limit), key=lambda run: run[1])

    def fullest_of_images(self, limit: MicroBatchLimit) -> Run:
        """Returns the micro-batch of the first steps that has the most tokens of images."""
        return max(self._microbatches(limit), key=lambda run: sum(each.image_tokens for each in run[0]))

    def _microbatches(self, limit: MicroBatchLimit) -> list[Run]:
        if limit not in self._runs:
            self._runs[limit] = [run for share in self.shares for run in runs_within(share, self.layout, limit)]
        return self._runs[limit]


def simulate_work(data: TrainingData, layout: Layout, world: World) -> Work:
    shares = [share for batch in data.first_batches for share in assign_to_ranks(batch, layout, world.size)]
    return Work(shares, layout, data.longest)


def ample_budget(world: World, longest: int) -> int:
    """Returns the token budget if memory is plentiful. It has room for the longest example plus half a budget.

    That lets the examples which share its prefix stay in its micro-batch.
    """
    ample = AMPLE_TOKENS[world.device.type] * world.context.size
    return max(ample, longest + ample // 2)


def microbatch_limit(config: Config, budget: int | None, world: World | None = None) -> MicroBatchLimit:
    """With a `world`, micro-batches stay below the budget where that is as fast on its device."""
    if (cap := config.device_train_microbatch_size) != "auto":
        return MicroBatchLimit(examples=cap)
    enough = world and config.task.is_causal and ENOUGH_TOKENS.get(world.device.type, 0) * world.context.size
    return MicroBatchLimit(tokens=budget, enough_tokens=enough or None)


def evaluation_limit(config: Config, budget: int | None, reads_forests_on_cpu: bool) -> MicroBatchLimit:
    if config.device_eval_batch_tokens:
        return MicroBatchLimit(tokens=config.device_eval_batch_tokens)
    cap = config.device_eval_batch_size
    limit = MicroBatchLimit(examples=cap) if cap else microbatch_limit(config, budget)
    if reads_forests_on_cpu and limit.tokens and limit.tokens >= AMPLE_TOKENS["cpu"]:
        # Memory was not what set this budget, and without a gradient a token takes far less of it.
        return MicroBatchLimit(limit.tokens + _TOKENS_TO_KEEP_A_PREFIX_SHARED, enough_tokens=limit.tokens)
    return limit
