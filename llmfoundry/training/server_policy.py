"""The policy of a run whose replies a vLLM server samples, while the step before them trains.

Nothing that is sampled ahead is stored. The loader's state is that of the last trained step, so a resumed run samples
the same prompts again. Evaluations sample in the process, as `eval` does.
"""

import hashlib
import math
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llmfoundry.checkpoints.run_folder import RunFolder
from llmfoundry.checkpoints.state import TrainState
from llmfoundry.config.schema.sampling import SamplerConfig
from llmfoundry.data.batch.layout import CollatedStep, MicroBatchLimit
from llmfoundry.data.batch.steps import Step
from llmfoundry.distributed.world import World
from llmfoundry.engines.engine import WEIGHT, TensorShard
from llmfoundry.models.generation.generator import Reply, Request
from llmfoundry.models.generation.sampler import Sampler, Sampling
from llmfoundry.models.generation.vllm_server import write_adapter
from llmfoundry.objectives.objective import LabelScores, Language, Policy
from llmfoundry.objectives.rl.rollouts import Rollout, SamplingObjective
from llmfoundry.preflight.plan import Plan
from llmfoundry.preflight.sampler import sampler_of, sampling_of, server_for
from llmfoundry.training.policy import EnginePolicy
from llmfoundry.training.signals import StopRequest
from llmfoundry.utils.seeds import derive_seed
from llmfoundry.utils.terminal import log

Groups = list[list[Rollout]]

# So many sampled tokens of a step are compared with the model's own log-probabilities. With the fewest, none are.
_TOKENS_COMPARED, _FEWEST_TOKENS = 256, 10
_STANDARD_ERRORS = 4
# The mean gap between two copies of one model stays below these, by the bits that the base is quantized to.
_LARGEST_GAPS = {0: 0.15, 8: 0.4, 4: 1.0}
# Smaller gaps than these may be the rounding of the run's own passes.
_ROUNDING_IN_FP32, _ROUNDING_IN_16_BITS = 1e-3, 2e-2


@dataclass(frozen=True)
class _Version:
    """An adapter that the server has been given."""

    folder: Path
    steps: int
    """How many steps it has been trained for."""

    shards: list[Tensor]
    """This rank's shards of its weights, on the CPU."""


@dataclass(frozen=True)
class _LonePolicy:
    """As much of a `Policy` as rolling out needs. It has no collectives, so it can be used in a thread."""

    seed: int
    language: Language
    generate: Callable[[Sequence[Request], Sampling], list[Reply]]
    world = World()
    is_training = True

    def agreed(self, value: Any) -> Any:
        return value


class ServerPolicy(EnginePolicy):
    def __init__(self, plan: Plan, state: TrainState, folder: RunFolder) -> None:
        super().__init__(plan, state, plan.eval_loaders, folder.reference_scores)
        self._settings, self._sampling = cast(SamplerConfig, sampler_of(plan.config)), sampling_of(plan.config)
        # Several runs may share a server and a folder, and the server caches prefixes by an adapter's name.
        run = hashlib.sha256(ascii(folder.location.resolve()).encode()).hexdigest()[:12]
        self._adapters = Path(self._settings.adapter_folder or folder.path).expanduser().absolute() / f"sampler-{run}"
        self._attempt = plan.world.from_main(f"{run}-{uuid.uuid4().hex[:8]}")
        self._sent: _Version | None = None
        self._pending: AsyncResult[Groups] | None = None
        self._lag = 0
        self._given_up = dict.fromkeys(self._stored_adapters(), time.monotonic())
        """The adapters whose requests may have had no answer, such as an earlier attempt's, and since when."""

        self._confirmed: list[Tensor] | None = None
        """The shards of the last version that the server could be told to have had."""

    def prepare(self, collated: CollatedStep, limit: MicroBatchLimit, is_training: bool = True) -> CollatedStep:
        prepared = super().prepare(collated, limit, is_training)
        # Where a batch is trained for several steps, the next one is sampled during the last of them.
        if is_training and not self._pending:
            self._sample_ahead(collated.step)
        return prepared

    def sampled(self, step: Step, roll_out: Callable[[Step, Policy], Any]) -> Any:
        if not self.is_training:
            return super().sampled(step, roll_out)
        world = self._plan.world
        self._pending = self._pending or self._start(step, trained_steps=step.done - 1)
        assert self._sent
        with world.together():
            groups = self._pending.get()
        if any(world.gather(self._server.may_be_using(self._sent.folder))):
            self._given_up[self._sent.folder] = time.monotonic()
        self._pending = None
        if world.context.size > 1:
            groups = world.gather(groups)[world.rank - world.context.rank]
        sampled_by, self._lag = self._sent, step.done - 1 - self._sent.steps
        self._sample_ahead(step)
        self._check_log_probs(groups, sampled_by)
        return self._without_limits(groups)

    def figures(self) -> dict[str, float]:
        return {**super().figures(), "sampler_lag": self._lag}

    @contextmanager
    def running(self, stop: StopRequest) -> Iterator[None]:
        # Whatever asks the run to stop may have stopped the server too, and leaves little time to save.
        self._server = server_for(self._plan, may_wait=lambda: not stop.signal_number)
        try:
            with ThreadPool(1) as self._thread:
                yield
        finally:
            self._server.close()
            if self._pending and self._sent:
                self._given_up[self._sent.folder] = time.monotonic()
            if self._plan.world.is_main:
                self._discard_adapters()
                if self._stored_adapters():
                    log.info(f"The server may still be reading {self._adapters}. Delete it once the server is idle.")
                with suppress(OSError):
                    self._adapters.rmdir()

    def _sample_ahead(self, step: Step) -> None:
        if self._settings.sample_ahead and step.done < self._plan.end.steps:
            following = next(self._plan.data.loader.steps([step.state]))
            if not following.iteration:
                self._pending = self._start(following, trained_steps=step.done - 1)

    def _start(self, step: Step, trained_steps: int) -> "AsyncResult[Groups]":
        """Has a step's replies sampled in the background, with the present weights. No rank may be sampling."""
        if not (self._sent and self._sent.steps == trained_steps):
            self._sent = self._send(trained_steps)
        ends = cast(Any, self._engine.module).decoding.settings["eos_token_id"]
        seed = derive_seed(self._plan.config.seed, "train", step.done)
        policy = _LonePolicy(seed, self.language, partial(self._server.generate, self._sent.folder, ends))
        # The ranks that share their examples must have the same replies, so only the first of them samples.
        own = replace(step, examples=[]) if self._plan.world.context.rank else step
        return self._thread.apply_async(cast(SamplingObjective, self._objective).roll_out, (own, policy))

    def _send(self, steps: int) -> _Version:
        world, folder = self._plan.world, self._adapters / f"{self._attempt}-step-{steps}"
        live = (each for each in self._engine.tensor_shards() if each.kind == WEIGHT)
        shards = [replace(each, values=each.values.to("cpu", copy=True)) for each in live]
        of_ranks = world.gather([each for each in shards if not each.is_replica])
        with world.together():
            if world.is_main:
                self._discard_adapters()
                write_adapter(folder, self._plan.skeleton.model, _whole([each for own in of_ranks for each in own]))
                self._server.load(folder)
        return _Version(folder, steps, [each.values for each in shards])

    def _stored_adapters(self) -> list[Path]:
        return [*self._adapters.glob("*-step-*")]

    def _discard_adapters(self) -> None:
        """The files of one that was given up on stay for as long as a reply may take."""
        for each in self._stored_adapters():
            seconds = time.monotonic() - self._given_up.get(each, -math.inf)
            self._server.discard(each, keep_files=seconds < self._settings.timeout)

    def _check_log_probs(self, groups: Groups, version: _Version) -> None:
        """Raises unless the weights that were sent explain the server's log-probabilities better than a fault does.

        Being a step behind plays no part, since the replies are scored under those very weights. Rounding and a
        quantized base add as much to the gap from a rival explanation, so only the test for another model has a limit.
        """
        rollouts = _some_of(groups, math.ceil(_TOKENS_COMPARED / self.world.size))
        as_sampled = partial(_log_probs_as_sampled, sampling=self._sampling)
        # An adapter of zeros leaves the base model as it is.
        self._confirmed = self._confirmed or [*map(torch.zeros_like, version.shards)]
        with self._with_weights([*version.shards]):
            of_sent = of_raw = self._by_token(rollouts, as_sampled)
            if self._sampling != Sampling(temperature=1):
                of_raw = self._by_token(rollouts, lambda scores: scores.token_log_probs())
        with self._with_weights([*self._confirmed]):
            of_older = self._by_token(rollouts, as_sampled)
        columns = [each.sampler_log_probs for each in rollouts], of_sent, of_raw, of_older
        own = np.stack([np.concatenate([[], *each]) for each in columns])
        # Replies that start alike are no independent evidence.
        tokens = np.unique(np.concatenate(self.agreed(self.world.gather(own)), axis=1).round(5), axis=1)
        sent, raw, older = np.abs(tokens[1:] - tokens[0])

        rounding = _ROUNDING_IN_FP32 if self._plan.precision == "fp32" else _ROUNDING_IN_16_BITS
        bits = size.bits if (size := self._plan.config.model.quantization) else 0
        faults = {
            "samples with older weights than it was sent": _is_surely_above(sent - 2 * older, rounding),
            "leaves the temperature and top-p out of its log-probabilities": _is_surely_above(sent - 2 * raw, rounding),
            "seems to have another model than the run": _is_surely_above(sent, _LARGEST_GAPS[bits]),
        }
        if fault := next((each for each, is_found in faults.items() if is_found), None):
            raise self._server.failure(f"{fault}: its log-probabilities are off by {sent.mean():.2g} a token.")
        # Until the two can be told apart, the older version stays, so that small steps add up.
        if _is_surely_above(older - 2 * sent, rounding):
            self._confirmed = version.shards

    def _without_limits(self, groups: Groups) -> Groups:
        """Undoes the rise that top-p and its like give the server's log-probabilities, as the loss has no such limits.

        A token's importance weight is then 1 where the server and the model agree, as it is in the process.
        """
        if self._sampling == Sampling(self._sampling.temperature) or self._teacher:
            return groups
        rollouts = [each for group in groups for each in group]
        kept = iter(self._by_token(rollouts, partial(_log_kept_share, sampling=self._sampling)))
        return [
            [replace(each, sampler_log_probs=each.sampler_log_probs + next(kept)) for each in group] for group in groups
        ]

    def _by_token(self, rollouts: Sequence[Rollout], read: Callable[[LabelScores], Tensor]) -> list[Any]:
        examples = [replace(each.example, sequences=(each.sequence,)) for each in rollouts]
        values, _ = self._score(self._engine, examples, self._collated.collate, read)
        return [np.array(each, np.float32) for (each,) in values]


def _whole(shards: Sequence[TensorShard]) -> dict[str, Tensor]:
    weights = {each.parameter: torch.empty(each.shape) for each in shards}
    for each in shards:
        weights[each.parameter].view(-1)[each.start : each.start + each.values.numel()] = each.values.flatten()
    return weights


def _some_of(groups: Groups, tokens: int) -> list[Rollout]:
    """Returns the first rollouts that together have that many sampled tokens. They share their prompts."""
    rollouts = [each for group in groups for each in group]
    return rollouts[: np.searchsorted(np.cumsum([each.length for each in rollouts]), tokens) + 1]


def _log_kept_share(scores: LabelScores, sampling: Sampling) -> Tensor:
    """Returns, for each labelled token, the logarithm of the probability that the limits of `sampling` leave."""
    labels, sampler = scores.logits(), Sampler(sampling)
    slices = labels.states.split(labels.labels_per_slice)
    shares = torch.cat([sampler.weights(labels.to_logits(each)).sum(-1) for each in slices])
    return labels.add_up(labels.by_token(shares.log()))


def _log_probs_as_sampled(scores: LabelScores, sampling: Sampling) -> Tensor:
    log_probs = scores.token_log_probs(sampling.temperature)
    return log_probs if sampling == Sampling(sampling.temperature) else log_probs - _log_kept_share(scores, sampling)


def _is_surely_above(values: NDArray[np.float64], limit: float) -> bool:
    """Whether the mean of such values is above the limit, beyond the doubt that their number leaves."""
    if len(values) < _FEWEST_TOKENS:
        return False
    return bool(values.mean() - _STANDARD_ERRORS * values.std(ddof=1) / math.sqrt(len(values)) > limit)
