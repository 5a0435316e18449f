"""The seam between a task and the loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch

from llmfoundry.config import Config
from llmfoundry.config.data import DatasetConfig, FormatConfig
from llmfoundry.data.chunked.records import RecordEncoder
from llmfoundry.data.finetuning.encoding import Encoder
from llmfoundry.data.finetuning.examples import Chat
from llmfoundry.data.finetuning.template import ChatTemplate
from llmfoundry.data.layout import Layout
from llmfoundry.data.steps import BatchSize
from llmfoundry.models import saving
from llmfoundry.models.capabilities import Capabilities
from llmfoundry.models.head import SlicedHead
from llmfoundry.models.loading import ModelKind, build_empty_model, load_model
from llmfoundry.models.stored_adapter import ADAPTER_FOLDER
from llmfoundry.objectives.objective import Objective
from llmfoundry.utils.extras import require_for

Sums = dict[str, Any]
Prediction = dict[str, Any]

RUN_INFO = "run-info"
"""In a run folder, for what using the run needs beside its weights."""


class TaskModule(torch.nn.Module):
    """The module that an engine wraps: the model together with its loss.

    `forward(batch)` returns named sums over a micro-batch, among them `loss`. If it is also given the micro-batch's
    sequences, as `sequences_to_predict`, it adds `outputs`: the model's prediction for each, as plain Python data.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.ort_forward: Callable[..., torch.Tensor] | None = None
        """Another runtime's `stock_logits`, for training."""

        self.head: SlicedHead | None = None
        """Where the logits are computed a slice at a time."""

    def logits(self, **inputs: torch.Tensor) -> torch.Tensor:
        return (self.ort_forward if self.ort_forward and self.training else self.stock_logits)(**inputs).float()

    def stock_logits(self, **inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**inputs).logits

    def begin_step(self, step: int) -> None:
        """For what follows a schedule. Steps count from 1."""

    def borrowed_modules(self) -> list[torch.nn.Module]:
        """Those whose weights this forward reads itself, or that it calls a varying number of times."""
        return []

    def fuse(self) -> None:
        """Join operations. From here on a module may read its children's weights without calling them."""

    def choose_attention(self, device: torch.device, dtype: torch.dtype, may_compile: bool) -> None:
        """Take the fastest kernel that works on this device."""

    def compile_kernels(self, with_layers: bool) -> None:
        """Each part is compiled when it is first called."""


class RowParser(ABC):
    """A task's rows, as far as they can be checked without a model."""

    def __init__(self, config: Config) -> None:
        self.settings = config.task
        self.labels: list[str] | None = None
        """Those of the training rows, once they are known."""

    @abstractmethod
    def parse(self, row: object, dataset: FormatConfig) -> Any:
        """A dataclass, or a `UserError`."""

    def identity(self) -> list[Any]:
        """Return all that decides what `parse` accepts, beside the data set's settings."""
        return [self.settings.model_dump(), self.labels]

    def learn(self, training_examples: Iterable[Any]) -> None:  # noqa: B027 - some tasks need nothing from them
        """Called once, before any row is encoded. The examples are read only as they are asked for."""


class Task(ABC):
    KIND: ClassVar[ModelKind]
    PARSER: ClassVar[type[RowParser]]
    METRIC_LIBRARY: ClassVar[str | None] = None
    """The module that `score` imports."""

    layout: Layout
    objective: Objective | None = None
    """Only text generation has a choice of objectives."""

    frozen_task: "Task | None" = None
    """The task of the objective's teacher or named reference."""

    capabilities = Capabilities(limited_because="the fast path is for causal language models")
    uses_every_parameter = False
    """Whether each micro-batch is sure to reach all trained parameters."""

    predicts_in_validation = True
    template: ChatTemplate | None = None
    """How chats are written as text, in a task that trains on chats."""

    has_own_template = False
    """Whether the tokenizer brings a chat template that the task uses."""

    is_templated = False
    """Set once it is known that some training row goes through a chat template."""

    def __init__(self, config: Config, architecture: Any, tokenizer: Any, parser: RowParser) -> None:
        self.config, self.architecture, self.tokenizer, self.parser = config, architecture, tokenizer, parser

    @classmethod
    def with_defaults(cls, config: Config, architecture: Any, tokenizer: Any) -> Config:
        """Returns `config` with the defaults that this task takes from the model. It is then built from that."""
        return config

    @abstractmethod
    def encoder(self, dataset: FormatConfig) -> Encoder: ...

    @abstractmethod
    def predict(self, example: Any, outputs: Sequence[Any]) -> Prediction:
        """`prediction` and `reference`, from a parsed row and the outputs of its sequences."""

    @abstractmethod
    def score(self, predictions: list[Any], references: list[Any]) -> dict[str, float]: ...

    @abstractmethod
    def save(self, module: TaskModule, folder: Path, dtype: torch.dtype | None = None) -> None:
        """Write what stock libraries load."""

    @abstractmethod
    def _module(self, model: Any) -> TaskModule: ...

    def record_encoder(self, dataset: DatasetConfig) -> RecordEncoder:
        """Returns the encoder for the chunked loader. The config refuses chunks for the tasks that have none."""
        raise NotImplementedError

    def check_can_score(self) -> None:
        if self.METRIC_LIBRARY:
            require_for(self.METRIC_LIBRARY, "Cannot score this task's predictions")

    def empty_module(self) -> TaskModule:
        """The module with parameters that take no memory."""
        return self._module(build_empty_model(self.config.model_spec, self.architecture, self.KIND))

    def load_module(self, dtype: torch.dtype | None, device: torch.device | None = None) -> TaskModule:
        """The module on the CPU, memory-mapped in the stored type if `dtype` is None; or quantized, on `device`."""
        return self._module(load_model(self.config.model_spec, self.architecture, self.KIND, dtype, device))

    def loss_divisor(self, size: BatchSize) -> int:
        """Return what a global batch's summed loss is divided by before its gradient is taken."""
        return size.labelled_tokens

    def store_info(self, folder: Path) -> None:  # noqa: B027 - most tasks have a tokenizer elsewhere
        """Store what its checkpoints cannot be used without."""

    def metrics(self, sums: Mapping[str, float], size: BatchSize) -> dict[str, float]:
        """Turn the module's sums over a step or an evaluation into the figures that are logged."""
        return {name: total / size.labelled_tokens for name, total in sums.items()}

    @property
    def saves_adapter(self) -> bool:
        """An adapter has no place for a head's labels or a translation's language, so for those it is merged."""
        return bool(self.config.model.peft_config) and self.config.task.is_causal

    def _save_model(self, model: Any, folder: Path, dtype: torch.dtype | None, **generation_settings: Any) -> None:
        if generation_settings:
            saving.save_generation_settings(model, folder, generation_settings)
        if self.config.model.peft_config:
            adapter_folder = folder if self.saves_adapter else folder / ADAPTER_FOLDER
            saving.save_adapter(model, adapter_folder, dtype, self.config.model.allow_embedding_resizing)
        if not self.saves_adapter:
            saving.save_whole(model, folder, dtype)
        if self.config.task.is_causal:
            saving.save_side_files(model, self.config.model, folder)


class GenerativeTask(Task):
    """One whose model answers a text with a text."""

    @abstractmethod
    def prompt(self, request: Chat | str) -> list[int]:
        """In the form that training gave it."""

    @abstractmethod
    def text_of(self, ids: Sequence[int]) -> str:
        """Of what the model wrote, up to the token that ends it."""

    @abstractmethod
    def generation_settings(self, model: Any) -> dict[str, Any]:
        """Those that the saved model has."""


def add_up(of_microbatches: Sequence[Sums]) -> dict[str, float]:
    """Add up the named sums of several micro-batches, with a single wait for the device."""
    names = list(of_microbatches[0])
    values = torch.stack([sums[name].float() for sums in of_microbatches for name in names]).tolist()
    return {name: sum(values[number :: len(names)]) for number, name in enumerate(names)}
