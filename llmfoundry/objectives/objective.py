"""The seam between an objective and the model that it trains."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Protocol

from torch import Tensor

from llmfoundry.config.data import FormatConfig
from llmfoundry.data.finetuning.encoding import Encoder, RowEncoder
from llmfoundry.data.steps import BatchSize


class LabelScores(Protocol):
    """What a model makes of a micro-batch's labelled tokens. The fast and the plain path give the same values."""

    def cross_entropy(self) -> dict[str, Tensor]:
        """The summed `loss` of all labelled tokens and, in evaluation, the number that are predicted `correct`."""

    def log_probs(self) -> Tensor:
        """For each sequence, in the order of collating, the summed log-probability of its labelled tokens in fp32."""


class Objective(ABC):
    """An objective never sees a model, a layout or an engine, so it works with all of them."""

    keeps_examples_whole: ClassVar[bool] = False
    """Whether the loss compares an example's sequences, which must then be in one micro-batch."""

    @abstractmethod
    def parse(self, row: object, dataset: FormatConfig) -> Any:
        """Check a row without a tokenizer. Returns its example, or raises a `UserError`."""

    @abstractmethod
    def encoder(self, supervised: RowEncoder) -> Encoder:
        """Return the encoder that turns a row into sequences, given the one for supervised rows."""

    @abstractmethod
    def loss(self, scores: LabelScores, extras: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return named sums over a micro-batch, among them `loss`. `extras` holds each sequence's extra numbers."""

    @abstractmethod
    def divisor(self, size: BatchSize) -> int:
        """Return what a global batch's summed loss is divided by."""

    @abstractmethod
    def metrics(self, sums: Mapping[str, float], size: BatchSize) -> dict[str, float]:
        """Turn the sums over a step or an evaluation into the figures that are logged."""
