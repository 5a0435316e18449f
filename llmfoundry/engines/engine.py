"""The interface between the training loop and the ways of distributing a model over ranks.

The arithmetic on gradients is here too, because it must come out the same however they are sharded.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from llmfoundry.config import Config
from llmfoundry.config.schema.optimization import ClippingConfig
from llmfoundry.data.batch.layout import MicroBatch
from llmfoundry.data.batch.steps import TokenSequence
from llmfoundry.distributed.world import World
from llmfoundry.models.families import repeated_layers
from llmfoundry.models.generation.generator import RequestBatch
from llmfoundry.models.optimize import Optimizations, Stage, optimize, probed
from llmfoundry.tasks.task import Sums, Task, TaskModule

Parameters = Mapping[str, torch.nn.Parameter]

WEIGHT = "weight"
AVERAGE = "average"

# torch's norm on the CPU adds in fp32 from left to right, and is off by 1e-3 over tens of millions of values.
_VALUES_PER_NORM = 2**12


@dataclass(frozen=True)
class Setup:
    task: Task
    world: World
    optimizations: Optimizations
    """As they are planned. Those in force are `Engine.optimizations`."""

    make_optimizer: Callable[[Parameters], torch.optim.Optimizer]

    @property
    def config(self) -> Config:
        return self.task.config

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.optimizations.dtype

    @property
    def frozen_dtype(self) -> torch.dtype:
        """The dtype of frozen weights. A LoRA run stores its base model in the compute dtype, and so does a teacher."""
        return self.compute_dtype if self.config.model.peft_config or self.task.is_frozen else torch.float32

    def dtype_of(self, parameter: torch.nn.Parameter) -> torch.dtype:
        if not parameter.is_floating_point():
            return parameter.dtype
        return torch.float32 if parameter.requires_grad else self.frozen_dtype


@dataclass(frozen=True)
class TensorShard:
    """A rank's contiguous slice of a flattened weight or optimizer moment. `values` is a view of the live tensor."""

    parameter: str
    kind: str  # WEIGHT, AVERAGE, or the optimizer's name for the moment
    shape: tuple[int, ...]
    start: int
    values: Tensor
    is_replica: bool = False  # Another rank has the same values, and saves them.

    @property
    def name(self) -> str:
        return f"{self.kind}/{self.parameter}"


class SequencesToPredict:
    """Wraps the sequences to predict for, so that DDP, FSDP2 and DeepSpeed do not search them for tensors."""

    def __init__(self, sequences: Sequence[TokenSequence]) -> None:
        self.sequences = sequences


class Autocast(torch.nn.Module):
    """Applies autocast inside the engine's own wrapper, so that all engines compute in the same dtypes."""

    def __init__(self, inner: TaskModule, setup: Setup) -> None:
        super().__init__()
        self.inner = inner
        self._device, self._dtype = setup.world.device, setup.compute_dtype

    def forward(self, batch: MicroBatch | RequestBatch, sequences_to_predict: SequencesToPredict | None = None) -> Sums:
        arguments = batch.to(self._device), sequences_to_predict.sequences if sequences_to_predict else None
        if self._dtype == torch.float32:
            return self.inner(*arguments)
        # Autocast's cache would hold a second copy of every weight that sharding has just released.
        with torch.autocast(self._device.type, self._dtype, cache_enabled=False):
            return self.inner(*arguments)


class Engine(ABC):
    """Owns the model and the optimizer. Every rank must make the same calls, with the same number of micro-batches."""

    module: TaskModule
    optimizer: torch.optim.Optimizer
    wrapped: torch.nn.Module

    can_abandon_a_step = False
    """Whether clearing the gradient is enough to start again after a failure in the middle of backward."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.world = setup.world
        self.optimizations = probed(setup.optimizations, setup.task.architecture)
        self._is_training: bool | None = None

    def backward(self, batch: MicroBatch, scale: float, is_last: bool) -> Sums:
        """Accumulate the gradient of `scale` times the summed loss, and return the module's named sums.

        The gradients are averaged over the ranks, at the latest with the step's last micro-batch.
        """
        sums = self.wrapped(batch)
        self._backpropagate(sums["loss"] * scale)
        return {name: value.detach() for name, value in sums.items()}

    @abstractmethod
    def update(self, loss_scale: float) -> float:
        """Unscale, clip and apply the gradient, then clear it. Returns its norm, and skips the update if not finite."""

    @abstractmethod
    def tensor_shards(self) -> Iterator[TensorShard]:
        """Yield this rank's shards of the weights and moments. To restore them, write to them and call `resume_at`."""

    @abstractmethod
    def whole_module(self, scratch: Path) -> TaskModule | None:
        """Return the unsharded module on the main rank, and None elsewhere. It may be backed by files in `scratch`.

        If reading or writing a file fails on one rank, all ranks raise that error.
        """

    @torch.no_grad()
    def evaluate(self, batch: MicroBatch | RequestBatch, sequences_to_predict: Sequence[TokenSequence] | None) -> Sums:
        return self.wrapped(batch, None if sequences_to_predict is None else SequencesToPredict(sequences_to_predict))

    def keeping_weights_gathered(self) -> AbstractContextManager[None]:
        """For many forwards in a row, as in generating. Under FSDP2 each rank holds the whole model, if it fits."""
        return nullcontext()

    def set_training(self, is_training: bool) -> None:
        # This visits every module, while the device has nothing to do.
        if is_training != self._is_training:
            self.wrapped.train(is_training)
        self._is_training = is_training

    def set_lr_factor(self, factor: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor

    def resume_at(self, steps: int) -> None:
        """Tell the optimizer how many updates its moments have seen."""
        for state in self.optimizer.state.values():
            if "step" in state:
                state["step"].fill_(steps)
        self.use_written_weights()

    def use_written_weights(self) -> None:  # noqa: B027 - a replica's shards are its live weights
        """Make the model use the values that were written into the weights from `tensor_shards`."""

    def drop_moments(self) -> None:
        """Free the optimizer's state after the last step, apart from a moving average."""
        for state in self.optimizer.state.values():
            for kind in state.keys() - {AVERAGE}:
                del state[kind]

    def optimize(self, stage: Stage, **changes: Any) -> None:
        """Runs the converters of a stage, after making `changes` to the record.

        An engine runs those before sharding by itself, and whoever has built it runs the others.
        """
        self.optimizations = replace(self.optimizations, **changes)
        optimize(self.module, self.optimizations, stage)

    def close(self) -> None:  # noqa: B027 - most engines leave nothing behind
        """Undo what the engine did to the process."""

    def _backpropagate(self, loss: Tensor) -> None:
        loss.backward()

    def _apply(self, gradients: Sequence[Tensor], scaled_norm: float, loss_scale: float) -> float:
        """Finish `update`, given this rank's gradients and their norm over all ranks."""
        norm = scaled_norm / loss_scale
        if math.isfinite(norm):
            unscale_and_clip(gradients, norm, loss_scale, self.setup.config.clipping)
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm


def trained_parameters(module: TaskModule) -> dict[str, torch.nn.Parameter]:
    return {name: parameter for name, parameter in module.model.named_parameters() if parameter.requires_grad}


def sharded_layers(module: TaskModule) -> list[torch.nn.Module]:
    """Returns the layers that are gathered one at a time. All ranks must call them equally often."""
    borrowed = {each for part in module.borrowed_modules() for each in part.modules()}
    return [each for each in repeated_layers(module) if each not in borrowed]


def local_shard(tensor: Any) -> Tensor:
    """Returns this rank's part of a tensor that FSDP2 has sharded, or all of any other tensor."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def moments(state: Mapping[str, Tensor]) -> Iterable[tuple[str, Tensor]]:
    return ((kind, tensor) for kind, tensor in state.items() if kind != "step")


def gradients_of(parameters: Iterable[torch.nn.Parameter]) -> list[Tensor]:
    """Returns the gradients, with zeros for unused parameters. Flat shards have those too, so all engines agree."""
    gradients = []
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradients.append(parameter.grad)
    return gradients


def squared_norm(gradients: Sequence[Tensor]) -> float:
    parts = [gradient.flatten() for gradient in gradients if gradient.numel()]
    if not parts:
        return 0.0
    norms = torch.cat([*map(_norms_of_runs, parts)]) if parts[0].is_cpu else torch.stack(torch._foreach_norm(parts))
    return norms.cpu().double().square().sum().item()


def _norms_of_runs(values: Tensor) -> Tensor:
    """A single norm would also use only one thread."""
    whole = len(values) - len(values) % _VALUES_PER_NORM
    runs = values[:whole].view(-1, _VALUES_PER_NORM), values[None, whole:]
    return torch.cat([torch.linalg.vector_norm(each, dim=1) for each in runs])


def unscale_and_clip(gradients: Sequence[Tensor], norm: float, scale: float, clipping: ClippingConfig | None) -> None:
    """Unscales and clips the gradients in place. `norm` is the unscaled norm of the whole gradient over all ranks."""
    factor = 1 / scale
    if clipping and clipping.clipping_type == "norm":
        factor *= min(1.0, clipping.clipping_threshold / (norm + 1e-6))
    if factor != 1:
        torch._foreach_mul_(list(gradients), factor)
    if clipping and clipping.clipping_type == "value":
        for gradient in gradients:
            gradient.clamp_(-clipping.clipping_threshold, clipping.clipping_threshold)
