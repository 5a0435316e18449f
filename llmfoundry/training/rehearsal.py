"""Steps that change nothing, taken before step 1 to create the optimizer's state and to size the micro-batches."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from accelerate.utils.memory import clear_device_cache

from llmfoundry.data.layout import MicroBatch, MicroBatchLimit, cut
from llmfoundry.data.steps import Example, TokenSequence
from llmfoundry.engines.engine import WEIGHT, Engine
from llmfoundry.preflight import activations, remedies
from llmfoundry.preflight.plan import Plan
from llmfoundry.preflight.work import ample_budget, microbatch_limit
from llmfoundry.training import tuning
from llmfoundry.training.budget import FEWEST_LABELS_PER_SLICE, Budget, Needs, affordable
from llmfoundry.training.out_of_memory import if_out_of_memory, is_out_of_memory
from llmfoundry.utils.terminal import log

_PROBE_TOKENS = 16


def rehearse(engine: Engine, plan: Plan) -> int:
    """Fail now if a step will not fit. Returns the token budget of a micro-batch, the same on every rank."""
    engine.set_training(True)
    engine.set_rate_factor(0)
    compiles = plan.compiles and tuning.can_compile(engine.world.device)
    with if_out_of_memory(remedies.model_does_not_fit(plan)):
        tuning.choose_kernels(engine, compiles)
        _empty_step(engine, [plan.task.layout.collate([])])
        rehearsal = _Rehearsal(engine, plan)
    if compiles:
        engine.module.compile_kernels(with_layers=not engine.gathers_for_each_module)
    return rehearsal.find_budget()


class _Rehearsal:
    """Predicts a budget from two short probes, and then tries the largest micro-batch that it would give."""

    def __init__(self, engine: Engine, plan: Plan) -> None:
        self._engine, self._plan, self._setting = engine, plan, plan.config.activation_checkpointing
        self._longest = self._largest_of([plan.data.longest], microbatch_limit(plan.config, 1))
        self._use_slices_of(FEWEST_LABELS_PER_SLICE)
        fixed, kept = self._probe()
        model = engine.module.model
        # Backward makes one layer's gradients at a time, and under checkpointing that layer's activations again.
        self._passing = 2 * kept / getattr(model.config.get_text_config(), "num_hidden_layers", 1)
        self._passing += activations.logit_bytes_per_token(plan)
        self._budget = self._predict(fixed, kept)
        self._can_checkpoint = bool(model.supports_gradient_checkpointing)
        is_fixed = plan.config.device_train_microbatch_size != "auto"
        needed = plan.work.largest_microbatch(plan.ample_limit)[1] if is_fixed else self._longest.computed_tokens
        is_short = self._budget.tokens < needed
        if self._can_checkpoint and (self._setting is True or (self._setting == "auto" and is_short)):
            self._checkpoint_activations()

    def find_budget(self) -> int:
        longest, world = self._longest.computed_tokens, self._engine.world
        while True:
            tokens = max(longest, min(self._budget.tokens, ample_budget(world, longest)))
            self._use_slices_of(self._budget.labels_per_slice)
            if world.device.type == "cpu":
                # A trial takes as long as a step here, and the system pages or kills where a GPU raises an error.
                examples, largest, batches = [self._plan.data.longest], self._longest, [self._longest]
            else:
                limit = microbatch_limit(self._plan.config, tokens)
                examples, _ = self._plan.work.largest_microbatch(limit)
                largest = self._largest_of(examples, limit)
                # After the first, they meet a gradient that is there already, as in a step of several.
                batches = [largest, largest, self._longest]
            if self._fits(batches):
                break
            self._shrink(examples, largest.computed_tokens)
        # A micro-batch may be larger than the one that was tried only where twice its size would fit.
        is_tried = world.device.type != "cpu"
        return max(largest.computed_tokens, min(tokens, self._budget.tokens // 2)) if is_tried else tokens

    def _shrink(self, examples: Sequence[Example], tokens: int) -> None:
        """Takes the cheapest step towards less memory, or raises."""
        plan, labels = self._plan, self._budget.labels_per_slice
        can_retry, is_cut = self._engine.can_abandon_a_step, tokens > self._longest.computed_tokens
        if can_retry and is_cut and plan.config.device_train_microbatch_size == "auto":
            self._budget = Budget(tokens // 2, min(labels, max(labels // 2, FEWEST_LABELS_PER_SLICE)))
        elif can_retry and self._can_checkpoint and self._setting == "auto":
            with if_out_of_memory(remedies.model_does_not_fit(plan)):
                self._checkpoint_activations()
        elif can_retry and self._engine.module.head and labels > FEWEST_LABELS_PER_SLICE:
            self._budget = replace(self._budget, labels_per_slice=FEWEST_LABELS_PER_SLICE)
        elif is_cut:
            raise remedies.microbatch_does_not_fit(plan, len(examples), tokens)
        else:
            raise remedies.example_does_not_fit(plan, plan.data.longest, self._can_checkpoint)

    def _checkpoint_activations(self) -> None:
        if self._setting == "auto":
            log.info("Activation checkpointing is on, since a micro-batch would not fit without it.")
        self._engine.checkpoint_activations()
        self._can_checkpoint = False
        self._budget = self._predict(*self._probe())

    def _predict(self, fixed: float, kept: float) -> Budget:
        plan, engine = self._plan, self._engine
        gradients = sum(piece.values.nbytes for piece in engine.pieces() if piece.kind == WEIGHT)
        fixed = max(fixed, gradients + activations.fixed_bytes(plan))
        per_label = activations.bytes_per_label(plan) if engine.module.head else 0
        return affordable(Needs(fixed, kept + self._passing, per_label), engine.world)

    def _probe(self) -> tuple[int, float]:
        """The peak of a step with hardly any tokens, where the device tells it, and what a token keeps for backward."""
        longest = max((sequence.ids for sequence in self._plan.data.longest.sequences), key=len)
        lengths = 2, min(2 + _PROBE_TOKENS, len(longest))
        # The lowest id is one that both sides of a translator have.
        probes = [TokenSequence(np.full(length, longest.min()), np.arange(length) > 0) for length in lengths]
        short, long = (self._plan.task.layout.collate([probe]) for probe in probes)
        with torch.compiler.set_stance("force_eager"):
            # The difference leaves the weights out.
            kept = _kept_bytes(self._engine, long) - _kept_bytes(self._engine, short)
            return _peak_bytes(self._engine, [short, short]), max(kept, 1) / max(lengths[1] - lengths[0], 1)

    def _fits(self, batches: Sequence[MicroBatch]) -> bool:
        try:
            _empty_step(self._engine, batches)
            return True
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback would keep the failed attempt's tensors alive.
        self._engine.optimizer.zero_grad()
        clear_device_cache(garbage_collection=True)
        return False

    def _largest_of(self, examples: Sequence[Example], limit: MicroBatchLimit) -> MicroBatch:
        return max(cut(examples, self._plan.task.layout, limit), key=lambda each: each.computed_tokens)

    def _use_slices_of(self, labels: int) -> None:
        if head := self._engine.module.head:
            head.labels_per_slice = labels


def _empty_step(engine: Engine, batches: Sequence[MicroBatch]) -> None:
    """A zero gradient at a learning rate of zero leaves weights and moments as they are."""
    for number, batch in enumerate(batches, 1):
        engine.backward(batch, 0.0, is_last=number == len(batches))
    engine.update(1.0)


def _kept_bytes(engine: Engine, batch: MicroBatch) -> int:
    storages = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        # Gathered weights come and go, and their addresses are used again.
        if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        # The tensor itself would make a cycle with its node, which no collector frees if backward never runs.
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        _empty_step(engine, [batch])
    return sum(storages.values())


def _peak_bytes(engine: Engine, batches: Sequence[MicroBatch]) -> int:
    """Above what was allocated before. It takes in what an engine gathers and buffers, and is known only on CUDA."""
    device = engine.world.device
    if device.type != "cuda" or not torch.cuda.memory_stats(device):
        return 0
    torch.cuda.reset_peak_memory_stats(device)
    _empty_step(engine, batches)
    return torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
