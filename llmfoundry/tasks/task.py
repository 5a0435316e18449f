"""The seam between a task and the loop."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from llmfoundry.data.layout import Layout

Sums = dict[str, torch.Tensor]


class TaskModule(torch.nn.Module):
    """What an engine wraps. Its forward takes a micro-batch and returns `Sums` over the labels, `loss` among them."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def borrowed_modules(self) -> list[torch.nn.Module]:
        """Those whose weights this forward reads itself, or that it calls a varying number of times."""
        return []

    def fuse(self) -> None:
        """Join operations. From here on a module may read its children's weights without calling them."""

    def compile_kernels(self, device: torch.device, dtype: torch.dtype, with_layers: bool) -> list[str]:
        """Returns a warning for each part that cannot be compiled on this machine."""
        return []


class Task(Protocol):
    @property
    def layout(self) -> Layout: ...

    @property
    def uses_every_parameter(self) -> bool:
        """Whether each micro-batch is sure to reach all trained parameters."""

    def empty_module(self) -> TaskModule:
        """The module with parameters that take no memory."""

    def load_module(self, dtype: torch.dtype | None, device: torch.device | None = None) -> TaskModule:
        """The module on the CPU, memory-mapped in the stored type if `dtype` is None; or quantized, on `device`."""

    def metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        """An evaluation's figures, from the mean of each of the module's sums."""

    def save(self, module: TaskModule, folder: Path) -> None:
        """Write what stock libraries load."""
