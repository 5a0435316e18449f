"""FSDP2: weights, gradients and moments sharded by rows, and gathered one block of the model at a time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from llmfoundry.config.schema.engines import FsdpConfig
from llmfoundry.data.batch.layout import MicroBatch
from llmfoundry.engines.engine import (
    WEIGHT,
    Autocast,
    Setup,
    TensorShard,
    gradients_of,
    local_shard,
    moments,
    sharded_layers,
    squared_norm,
    trained_parameters,
)
from llmfoundry.engines.sharded import ShardedEngine
from llmfoundry.models.families import untied_embeddings
from llmfoundry.models.generation.footprint import has_room_to_gather
from llmfoundry.tasks.task import Sums
from llmfoundry.utils.compat import reduce_unused_parameters
from llmfoundry.utils.memory import free_bytes


class FSDPEngine(ShardedEngine):
    def __init__(self, setup: Setup, config: FsdpConfig, shards: int) -> None:
        super().__init__(setup)
        self._config, self._shards, self._replicas = config, shards, self.world.size // shards
        self._shard_module()
        # After a forward, the module's own attributes may be the gathered parameters.
        self._sharded = dict(self.module.model.named_parameters())
        self._trained = trained_parameters(self.module)
        for parameter, whole in self._read_weights():
            dist.broadcast(whole, src=0)
            start, values = self._start_of(parameter), local_shard(parameter).view(-1)
            values.copy_(whole.view(-1)[start : start + len(values)])
        self.wrapped = Autocast(self.module, setup)
        self.optimizer = setup.make_optimizer(self._trained)

    def backward(self, batch: MicroBatch, scale: float, is_last: bool) -> Sums:
        root = cast(FSDPModule, self.module)
        root.set_requires_all_reduce(is_last)
        root.set_reshard_after_backward(is_last or self._config.sharding_strategy != "SHARD_GRAD_OP")
        return super().backward(batch, scale, is_last)

    def update(self, loss_scale: float) -> float:
        gradients = [local_shard(gradient) for gradient in gradients_of(self._trained.values())]
        (squared,) = self.world.sum([squared_norm(gradients)])
        return self._apply(gradients, math.sqrt(squared / self._replicas), loss_scale)

    def tensor_shards(self) -> Iterator[TensorShard]:
        for number, (name, parameter) in enumerate(self._trained.items()):
            is_replica = number % self._replicas != self.world.rank // self._shards
            shape, start = tuple(parameter.shape), self._start_of(parameter)
            for kind, tensor in ((WEIGHT, parameter), *moments(self.optimizer.state[parameter])):
                yield TensorShard(name, kind, shape, start, local_shard(tensor).view(-1), is_replica)

    @contextmanager
    def keeping_weights_gathered(self) -> Iterator[None]:
        whole = sum(each.numel() * each.element_size() for each in self._sharded.values())
        (is_too_large,) = self.world.max([not has_room_to_gather(whole, free_bytes(self.world.device))])
        units = [] if is_too_large else self._resharded_after_forward
        for unit in units:
            unit.set_reshard_after_forward(False, recurse=False)
        try:
            yield
        finally:
            for unit in units:
                unit.set_reshard_after_forward(True, recurse=False)
                unit.reshard()

    def use_written_weights(self) -> None:
        for module in self.module.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _gather(self, name: str) -> Tensor:
        return cast(DTensor, self._sharded[name].detach().to(self.world.device)).full_tensor()

    def _start_of(self, sharded: Tensor) -> int:
        """Returns the offset of this rank's rows in the flattened tensor."""
        rows = math.ceil(len(sharded) / self._shards) * (self.world.rank % self._shards)
        return rows * math.prod(sharded.shape[1:])

    def _shard_module(self) -> None:
        config, device, module = self._config, self.world.device, self.module
        sizes = {"replicate": self._replicas} if self._replicas > 1 else {}
        sizes["shard"] = self._shards
        mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        self.world.set_timeout_of(*mesh.get_all_groups())
        compute = self.setup.compute_dtype
        options: dict[str, Any] = {
            "mesh": mesh,
            "mp_policy": MixedPrecisionPolicy(
                param_dtype=None if config.mixed_precision == "FULL" else compute,
                reduce_dtype=compute if config.mixed_precision == "PURE" else torch.float32,
                cast_forward_inputs=False,
            ),
            "offload_policy": CPUOffloadPolicy(device.type == "cuda") if config.cpu_offload else OffloadPolicy(),
        }
        keeps_layers = config.sharding_strategy == "SHARD_GRAD_OP"
        layers = [
            fully_shard(each, reshard_after_forward=not keeps_layers, **options) for each in sharded_layers(module)
        ]
        self._resharded_after_forward = [] if keeps_layers else layers
        if embeddings := untied_embeddings(module.model):
            self._resharded_after_forward.append(fully_shard(embeddings, reshard_after_forward=True, **options))
        # The root holds the head and a trained tower, which stay gathered through forward and backward.
        fully_shard(module, reshard_after_forward=False, **options)
        if not self.setup.task.uses_every_parameter:
            reduce_unused_parameters(module)
        buffers = dict(module.named_buffers())
        module.to_empty(device="cpu" if config.cpu_offload else device)
        for name, buffer in module.named_buffers():
            buffer.copy_(buffers[name])
