"""Steps that change nothing, taken before step 1 to create the optimizer's state and to size the micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from llmfoundry.data.batch.layout import MicroBatch, MicroBatchLimit, split_into_microbatches
from llmfoundry.data.batch.steps import Example, Tokens, TokenSequence
from llmfoundry.engines.engine import WEIGHT, Engine
from llmfoundry.models.activations import ActivationSavings
from llmfoundry.models.fused.head import LABELS_PER_SLICE
from llmfoundry.models.optimize import Stage
from llmfoundry.models.vision.cache import rehearsing
from llmfoundry.preflight.memory import ladder, remedies
from llmfoundry.preflight.memory.estimate import USABLE_SHARE, Activations, Load, fit_of
from llmfoundry.preflight.memory.tower import frozen_tower_bytes
from llmfoundry.preflight.plan import Plan, Run, microbatch_limit
from llmfoundry.training.out_of_memory import if_out_of_memory, until_it_fits
from llmfoundry.utils.memory import free_bytes
from llmfoundry.utils.terminal import log

_PROBE_TOKENS = 16
_TRIALS_OF_LAYERS = 6
# With this many times the estimated memory free, no measurement would change the budget.
_AMPLE_MARGIN = 4


@rehearsing()
def dry_run(engine: Engine, plan: Plan) -> int:
    """Fails now if a step will not fit. Returns the token budget of a micro-batch, the same on every rank.

    It leaves the savings and the head's slice that it has found in `engine.optimizations`.
    """
    engine.set_training(True)
    engine.set_lr_factor(0)
    with if_out_of_memory(lambda: remedies.model_does_not_fit(plan)):
        engine.optimize(Stage.AFTER_SHARDING)
        search = _BudgetSearch(engine, plan)
        search.predict()
    if engine.optimizations.compiles or engine.optimizations.compiles_pointwise:
        log.info("Compiling, which delays the first step. compile: false turns it off.")
    engine.optimize(Stage.AFTER_MEASURING)
    return search.confirm()


@dataclass(frozen=True)
class _Trial:
    """A micro-batch to try. `tokens` is its size as the token budget counts it."""

    examples: Sequence[Example]
    tokens: int
    batch: MicroBatch


class _BudgetSearch:
    """Predicts a rung of the ladder and a budget from short probes, and then tries their largest micro-batch."""

    _tokens: int
    """The tokens that are expected to fit. They may be fewer than the costliest example has."""

    _labels: int
    """Those in a slice of the head."""

    def __init__(self, engine: Engine, plan: Plan) -> None:
        self._engine, self._plan, self._rungs = engine, plan, ladder.rungs(plan)
        self._activations = Activations(plan, engine.optimizations)
        self._is_auto = plan.config.device_train_microbatch_size == "auto"
        # The example that computes the most tokens, in a micro-batch of its own.
        self._costliest = self._largest(MicroBatchLimit(tokens=1) if self._is_auto else MicroBatchLimit(examples=1))
        self._tried = self._costliest
        self._least = Load.of(plan, plan.least_limit)
        # On a CPU a trial takes as long as a step, and the system pages or kills where a GPU raises an error.
        self._tries_the_largest = engine.world.device.type != "cpu"

    def predict(self) -> None:
        """Takes the first rung on which the least micro-batch is expected to fit on the rank with the least memory."""
        engine, world, activations = self._engine, self._engine.world, self._activations
        unexplained_peak, kept = self._measure()
        # The probes have no image, so such a tower has not loaded yet.
        tower = frozen_tower_bytes(self._plan.task, self._plan.skeleton.model, engine.optimizations.dtype.itemsize)
        gradients = sum(shard.values.nbytes for shard in engine.tensor_shards() if shard.kind == WEIGHT)
        ample = Load.of(self._plan, self._plan.ample_limit)
        # That copy is made after the dry run.
        reference = gradients if self._plan.copies_reference else 0
        for savings in self._rungs:
            fixed = max(unexplained_peak, gradients) + reference + tower + activations.of_gathered_keys(ample, savings)
            fixed += activations.fixed(savings) + activations.fixed_in_graphs(savings)
            usable = USABLE_SHARE[world.device.type] * free_bytes(world.device)
            lack, per_token = world.max([fixed - usable, activations.per_token(savings, self._least, kept)])
            room, for_tokens = -lack, self._least.tokens * per_token
            self._labels = ladder.labels_per_slice(room, for_tokens, activations.per_label, world.device)
            self._tokens = int((room - self._labels * activations.per_label) / per_token)
            if self._tokens >= self._least.tokens:
                break
        engine.optimize(Stage.AFTER_SHARDING, savings=savings)

    def confirm(self) -> int:
        """Tries the prediction, climbs further if it was too hopeful, and returns the token budget."""
        engine, budget = self._engine, until_it_fits(self._engine, self._try, self._shrink, self._failure)
        if engine.module.head and self._labels < LABELS_PER_SLICE[engine.world.device.type]:
            log.info(f"Memory is short, so the head takes {self._labels:,} labels at a time.")
        if (savings := engine.optimizations.savings) != ladder.rungs(self._plan)[0]:
            log.info(f"Activation checkpointing is on for {savings}, since a micro-batch would not fit with less.")
            if engine.optimizations.may_replay_training:
                log.warning("Training runs without CUDA graphs, which cannot hold activation checkpointing.")
        return budget

    def _measure(self) -> tuple[int, float]:
        """Returns the peak bytes of a nearly empty step beyond the estimate, and those that a token keeps."""
        engine = self._engine
        engine.optimize(Stage.AFTER_SHARDING, labels_per_slice=ladder.FEWEST_LABELS_PER_SLICE)
        if self._probes_need_checkpointing():
            self._rungs = [each for each in self._rungs if each.checkpointed_share == 1]
            engine.optimize(Stage.AFTER_SHARDING, savings=self._rungs[0])
        _empty_step(engine, [self._plan.task.layout.collate([])])
        if self._has_memory_to_spare():
            return 0, self._activations.kept_per_token(self._least)

        longest = max((sequence.ids for sequence in self._plan.data.longest.sequences), key=len)
        lengths = 2, min(2 + _PROBE_TOKENS * engine.world.context.size, len(longest))
        probes = [TokenSequence(np.full(length, _ordinary_id(longest)), np.arange(length) > 0) for length in lengths]
        short, long = (self._collate([probe]) for probe in probes)
        with torch.compiler.set_stance("force_eager"):
            # The difference leaves the weights out.
            kept = max(_kept_bytes(engine, long) - _kept_bytes(engine, short), 1)
            unexplained = _peak_bytes(engine, [short, short]) - self._activations.fixed(engine.optimizations.savings)
        if engine.optimizations.savings.checkpointed_layers:
            return unexplained, self._activations.kept_per_token(self._least)
        return unexplained, kept / max(long.computed_tokens - short.computed_tokens, 1)

    def _has_memory_to_spare(self) -> bool:
        """On a CPU even a short probe takes long, since it reads every weight of the model and of its teacher."""
        world, activations, savings = self._engine.world, self._activations, self._rungs[0]
        if world.device.type != "cpu":
            return False
        tokens = max(self._least.tokens, self._plan.ample_tokens(self._costliest.tokens))
        per_token = activations.per_token(savings, self._least, activations.kept_per_token(self._least))
        needed = activations.fixed(savings) + tokens * per_token + LABELS_PER_SLICE["cpu"] * activations.per_label
        return world.max([_AMPLE_MARGIN * needed - free_bytes(world.device)])[0] < 0

    def _probes_need_checkpointing(self) -> bool:
        """Without it even an empty micro-batch has a 16-bit copy of each trained matrix, which may be too much."""
        world, needed = self._engine.world, self._activations.fixed(ActivationSavings())
        is_short = world.device.type == "cuda" and needed > fit_of(self._plan).usable_room
        return bool(world.max([is_short])[0] and self._rungs[-1].checkpointed_layers)

    @property
    def _budget(self) -> int:
        least = self._costliest.tokens
        return max(least, min(self._tokens, self._plan.ample_tokens(least)))

    def _try(self) -> int:
        engine, costliest = self._engine, self._costliest
        engine.optimize(Stage.AFTER_SHARDING, labels_per_slice=self._labels)
        if not self._tries_the_largest:
            _empty_step(engine, [self._on_a_cpu(costliest)])
            return self._budget
        limit = microbatch_limit(self._plan.config, self._budget)
        self._tried = largest = self._largest(limit)
        # The later micro-batches add to an existing gradient, as under gradient accumulation.
        if largest.tokens == costliest.tokens and len(largest.examples) == 1:
            # One very long row can take minutes.
            _empty_step(engine, [self._collate([]), costliest.batch])
        else:
            _empty_step(engine, [largest.batch, largest.batch, costliest.batch])
        if self._plan.task.runs_tower:
            _empty_step(engine, [self._collate([]), self._trial(self._plan.work.fullest_of_images(limit), limit).batch])
        # A micro-batch may be larger than the one that was tried only where twice its size would fit.
        return max(largest.tokens, min(self._budget, self._tokens // 2))

    def _on_a_cpu(self, trial: _Trial) -> MicroBatch:
        """The tower would take most of the time, so it runs only where memory may be short."""
        if not (self._plan.task.runs_tower and self._has_memory_to_spare()):
            return trial.batch
        rows = (each for example in trial.examples for each in example.sequences)
        return self._collate([replace(row, ids=np.where(row.ids < 0, _ordinary_id(row.ids), row.ids)) for row in rows])

    def _shrink(self) -> bool:
        """Makes the cheapest change that needs less memory, and returns whether there was one."""
        engine, labels, savings = self._engine, self._labels, self._engine.optimizations.savings
        fewer_labels = min(labels, max(labels // 2, ladder.FEWEST_LABELS_PER_SLICE))
        higher = self._rungs[self._rungs.index(savings) + 1 :]
        if self._is_auto and min(self._budget, self._tried.tokens) > self._costliest.tokens:
            self._tokens, self._labels = self._tried.tokens // 2, fewer_labels
        elif engine.module.head and fewer_labels < labels and (labels > ladder.FEW_LABELS_PER_SLICE or not higher):
            self._labels = fewer_labels
        elif higher:
            # A trial for each further layer would take too long.
            rungs_up = min(savings.layers - savings.checkpointed_layers, savings.layers // _TRIALS_OF_LAYERS)
            engine.optimize(Stage.AFTER_SHARDING, savings=higher[max(0, rungs_up - 1)])
        else:
            return False
        return True

    def _failure(self) -> Exception:
        if self._tried.tokens > self._costliest.tokens:
            return remedies.microbatch_does_not_fit(self._plan, len(self._tried.examples), self._tried.tokens)
        return remedies.example_does_not_fit(self._plan, self._costliest.examples[0])

    def _largest(self, limit: MicroBatchLimit) -> _Trial:
        return self._trial(self._plan.work.largest_microbatch(limit), limit)

    def _trial(self, run: Run, limit: MicroBatchLimit) -> _Trial:
        examples, tokens = run
        batches = map(self._collate, split_into_microbatches(examples, self._plan.task.layout, limit))
        return _Trial(examples, tokens, max(batches, key=lambda each: each.computed_tokens))

    def _collate(self, sequences: Sequence[TokenSequence]) -> MicroBatch:
        task = self._plan.task
        return task.layout.collate(task.objective.for_dry_run(sequences) if task.objective else sequences)


def _ordinary_id(ids: Tokens) -> int:
    """The lowest id that is no image's is valid in both vocabularies of a translator."""
    return int(ids[ids >= 0].min())


def _empty_step(engine: Engine, batches: Sequence[MicroBatch]) -> float:
    """Runs a step with a zero gradient, and returns its norm. At a learning rate of zero, nothing changes."""
    for number, batch in enumerate(batches, 1):
        engine.backward(batch, 0.0, is_last=number == len(batches))
    return engine.update(1.0)


def _kept_bytes(engine: Engine, batch: MicroBatch) -> int:
    storages = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        # Gathered weights come and go, and their addresses are used again.
        if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        # A result would make a cycle with its node, which is never freed if backward does not run. A detached weight
        # would keep the memory that ZeRO-3 releases.
        return tensor if tensor.is_leaf else tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        _empty_step(engine, [batch])
    return sum(storages.values())


def _peak_bytes(engine: Engine, batches: Sequence[MicroBatch]) -> int:
    """Returns how far a step's peak memory exceeds what stays allocated, or 0 if the device is not CUDA.

    That includes what an engine gathers and buffers.
    """
    device = engine.world.device
    if device.type != "cuda" or not torch.cuda.memory_stats(device):
        return 0
    torch.cuda.reset_peak_memory_stats(device)
    _empty_step(engine, batches)
    return torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
