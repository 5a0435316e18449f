"""The base class of the sharding engines. Weights are loaded and saved one tensor at a time, by the main rank."""

from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from torch import Tensor

from llmfoundry.distributed.world import ensure_process_group
from llmfoundry.engines.engine import Engine, Setup
from llmfoundry.tasks.task import TaskModule
from llmfoundry.utils.exceptions import ModelUnavailableError
from llmfoundry.utils.spilling import spilled


class ShardedEngine(Engine):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        ensure_process_group(self.world)
        self.module = setup.task.empty_module()
        for parameter in self.module.parameters():
            parameter.data = parameter.data.to(setup.dtype_of(parameter))
        # Other buffers, such as rotary frequencies, were computed on each rank.
        self._stored_names = set(self.module.model.state_dict())
        for name, buffer in self.module.model.named_buffers():
            if buffer.is_meta:
                torch.utils.swap_tensors(buffer, torch.zeros_like(buffer, device="cpu"))
                self._stored_names.add(name)

    @abstractmethod
    def _gather(self, name: str) -> Tensor:
        """Returns the unsharded value of the named parameter. This is a collective."""

    def _read_weights(self) -> Iterator[tuple[torch.nn.Parameter, Tensor]]:
        """Yields each parameter with a full-size tensor on the device, which holds its values on the main rank only."""
        model, device = self.module.model, self.world.device
        stored = self._stored_module()
        weights = dict(stored.model.named_buffers()) | stored.model.state_dict() if stored else {}
        for name, buffer in model.named_buffers():
            buffer.data = buffer.data.to(device)
            if name in self._stored_names:
                dist.broadcast(self._filled(buffer, weights[name] if stored else None), src=0)
        for name, parameter in list(model.named_parameters()):
            whole = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
            yield parameter, self._filled(whole, weights[name] if stored else None)

    def _filled(self, tensor: Tensor, stored: Tensor | None) -> Tensor:
        """Copies `stored` from the disk into `tensor`. The other ranks wait here, so that no collective times out."""
        with self.world.together():
            return tensor if stored is None else tensor.copy_(stored)

    def whole_module(self, scratch: Path) -> TaskModule | None:
        stored = self._stored_module()
        for name, parameter in list(self.module.model.named_parameters()):
            if not parameter.requires_grad and self.setup.config.model.peft_config:
                continue
            whole = self._gather(name)
            with self.world.together(OSError):
                if stored:
                    stored.model.get_parameter(name).data = spilled(whole, scratch / name)
        return stored

    def _stored_module(self) -> TaskModule | None:
        """Returns the untrained module on the main rank, memory-mapped from its files, and None on other ranks."""
        model, stored = self.setup.config.model, None
        with self.world.together(OSError, SafetensorError):
            if self.world.is_main:
                # DoRA takes the norms of the weights when it is added, so it needs them in their training dtype.
                is_dora = model.peft_config and model.peft_config.use_dora
                stored = self.setup.task.load_module(self.setup.frozen_dtype if is_dora else None)
                if len(list(stored.parameters())) != len(list(self.module.parameters())):
                    reason = "its files and its config differ on tied weights. Set tie_word_embeddings in the config."
                    raise ModelUnavailableError(model.pretrained_model_name_or_path, reason)
        return stored
