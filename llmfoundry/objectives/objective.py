"""The interface between an objective and the model that it trains."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeVar

from torch import Tensor

from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.config.schema.objective import ObjectiveConfig, SFTConfig
from llmfoundry.data.batch.steps import BatchSize, Example, Step, TokenSequence
from llmfoundry.data.chat.calls import Tools
from llmfoundry.data.chat.encoding import RowEncoder
from llmfoundry.data.chat.replies import ParsedReply
from llmfoundry.data.chat.template import ChatTemplate
from llmfoundry.data.encoder import Encoder
from llmfoundry.data.rows.formats import parse_row
from llmfoundry.distributed.world import World
from llmfoundry.models.fused.head import TokenLoss
from llmfoundry.models.generation.generator import Reply, Request, Sampling

T = TypeVar("T")


@dataclass(frozen=True)
class LabelLogits:
    """The logits that predict each label. They are computed on demand, so they never all exist at once."""

    states: Tensor  # [labels, width]
    to_logits: Callable[[Tensor], Tensor]
    """Turns some rows of `states` into their logits, in fp32."""

    targets: Tensor  # [labels]
    weights: Tensor  # [labels], the summed weights of the sequences that have each label
    labels_per_slice: int
    add_up: Callable[[Tensor], Tensor] = lambda sums: sums
    """Completes sums over these labels. Under context parallelism, other ranks have the rest of the labels."""

    by_token: Callable[[Tensor], Tensor] = lambda values: values
    """Spreads a value for each label over the labelled tokens of the sequences, which may share labels."""


class LabelScores(Protocol):
    """A model's scores for the labelled tokens of a micro-batch. The fast and the stock path give the same values."""

    @property
    def is_training(self) -> bool: ...

    def cross_entropy(self) -> dict[str, Tensor]:
        """Return the summed `loss` of all labelled tokens and, in evaluation, the number predicted `correct`."""

    def cross_entropy_by_sequence(self) -> dict[str, Tensor]:
        """For evaluation. Return each sequence's `loss` and `correct`, in collating order."""

    def log_probs(self) -> Tensor:
        """Return each sequence's summed log-probability of its labelled tokens, in fp32 and in collating order."""

    def token_log_probs(self, temperature: float = 1.0) -> Tensor:
        """Return the log-probability of each labelled token of the first sequence, then of the second, and so on."""

    def token_losses(self, token_loss: TokenLoss) -> dict[str, Tensor]:
        """Return the summed `loss` that a function gives the tokens' log-probabilities, and their `cross_entropy`."""

    def lengths(self) -> Tensor:
        """Return each sequence's number of labelled tokens."""

    def weights(self) -> Tensor:
        """Return each sequence's weight. The sums over all tokens are weighted, and the values by sequence are not."""

    def logits(self) -> LabelLogits: ...


class Batch(Protocol):
    """A micro-batch on the device, as far as an objective needs to know it."""

    @property
    def extras(self) -> Mapping[str, Tensor]:
        """Each of the sequences' extra numbers, as a tensor of shape [sequences].

        Those that have a value for each labelled token are in the order of `LabelScores.token_log_probs`.
        """


class Language(Protocol):
    """How the model's chats are written and read."""

    tokenizer: Any
    template: ChatTemplate

    def parse_reply(self, prompt: Sequence[int], reply: Sequence[int], tools: Tools = None) -> ParsedReply: ...


class Policy(Protocol):
    """The model in training, for an objective that prepares a step. Nothing here has a gradient.

    All ranks must make the same calls, each with its own examples, however few.
    """

    world: World
    """The ranks that have different examples."""

    is_training: bool
    """Whether the step will be trained on, or only evaluated."""

    seed: int
    """A seed for this step. It is the same on every rank, at any world size, and after a resume."""

    progress: Any
    """How far the run has come, as transformers' `TrainerState`."""

    @property
    def language(self) -> Language: ...

    def agreed(self, value: T) -> T:
        """Returns the main rank's value. Ranks that split a micro-batch need that of a result that may be random."""

    def sampled(self, step: Step, roll_out: Callable[[Step, "Policy"], T]) -> T:
        """Returns `roll_out` of the step, which may have run ahead of it."""

    def token_log_probs(
        self, examples: Sequence[Example], temperature: float = 1.0, of_reference: bool = False
    ) -> list[list[list[float]]]:
        """Returns the log-probability of each labelled token, for each sequence of each example."""

    def log_probs(self, examples: Sequence[Example]) -> list[list[float]]:
        """Returns the summed log-probability of the labelled tokens, for each sequence of each example."""

    def reference_log_probs(self, examples: Sequence[Example]) -> list[list[float]]:
        """The same under the reference. Without an adapter, only those of `reference_examples` are known."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Reply]:
        """Returns a reply to each request. Under FSDP2, each rank holds the whole model while it generates."""


class Objective(ABC):
    """Defines the loss of text generation. It never sees a model, a layout or an engine, so it works with them all.

    For supervised rows, a subclass needs only `loss`. The annotated attributes of a user's subclass are its settings.
    """

    keeps_examples_whole: ClassVar[bool] = False
    """Whether the loss compares an example's sequences, which must then be in one micro-batch."""

    pairs_rows_of_a_step: ClassVar[bool] = False
    """Whether the reference also scores examples that are put together from a step's rows, and so change with it."""

    replaces_examples: ClassVar[bool] = False
    """Whether `prepare` returns other tokens than it got. The loader's counts are then no longer those of the run."""

    uses_reference: ClassVar[bool] = False

    teacher: Callable[[Batch], LabelScores]
    """Runs the teacher on a micro-batch, if the settings name one. It is set once the teacher has loaded."""

    def __init__(self, settings: ObjectiveConfig | None = None, max_seq_len: int | None = None) -> None:
        self.settings = settings or SFTConfig()
        self.max_seq_len = max_seq_len

    @property
    def allows_dropout(self) -> bool:
        """An objective that compares two passes would mistake the difference of their dropout masks for a signal."""
        return not (self.uses_reference or self.settings.has_teacher or self.settings.learns_preferences)

    def parse(self, row: object, dataset: FormatConfig) -> Any:
        """Check a row without a tokenizer. Returns its example, or raises a `UserError`."""
        return parse_row(row, dataset)

    def encoder(self, supervised: RowEncoder) -> Encoder:
        """Return the encoder that turns a row into sequences, given the one for supervised rows."""
        return supervised

    @abstractmethod
    def loss(self, scores: LabelScores, batch: Batch) -> dict[str, Tensor]:
        """Return named sums over a micro-batch, among them `loss`. A micro-batch may have no sequences."""
        return scores.cross_entropy()

    def divisor(self, size: BatchSize) -> float:
        """Return what a global batch's summed loss is divided by. In `size`, each row counts by its weight."""
        return size.labelled_tokens

    def metrics(self, sums: Mapping[str, float], size: BatchSize) -> dict[str, float]:
        """Turn the sums over a step or an evaluation into the figures that are logged."""
        figures = {name: total / self.divisor(size) for name, total in sums.items() if name != "correct"}
        return figures | ({"token_accuracy": sums["correct"] / size.labelled_tokens} if "correct" in sums else {})

    def sums_by_sequence(self, scores: LabelScores) -> dict[str, Tensor] | None:
        """For evaluation. Return each sequence's share of the sums of `loss`, if that takes no more work."""
        return None

    def prepare(self, step: Step, policy: Policy) -> list[Example]:
        """Return the examples that this rank trains on or evaluates, with the `extras` that `loss` needs.

        They may be others than the step's, and more or fewer. Only they are counted, for the divisor, the metrics and
        the clock. Each sequence needs a label, and a step in which no rank has an example is skipped. `step.row_of`
        gives an example's row.
        """
        return step.examples

    def step_figures(self) -> Mapping[str, float]:
        """Return what the step that was prepared last adds to its line of metrics. All ranks must have the same."""
        return {}

    def checkpoint_state(self) -> Any:
        """Return the JSON that this rank needs to go on after the step that it prepared last, if it needs any."""
        return None

    def resume_from(self, states: Sequence[Any]) -> None:  # noqa: B027 - most objectives keep nothing between steps
        """Take the `checkpoint_state` of each rank."""

    def reference_examples(self, step: Step, is_training: bool) -> list[Example]:
        """Return the examples that `prepare` will score with the reference, so that this can be done in advance."""
        return []

    def for_dry_run(self, sequences: Sequence[TokenSequence]) -> Sequence[TokenSequence]:
        """Adapt arbitrary sequences so that `loss` accepts them, for the dry run. Their loss need not mean anything."""
        return sequences

    def sequence_names(self, sequences: Sequence[TokenSequence]) -> list[str]:
        """Return what `preview` calls each of an example's sequences, if they have roles."""
        return []

    def wanted_reply(self, example: Any) -> int | None:
        """Return the index of the sequence that holds the reply to compare a generated reply with, or None."""
        return -1

    def warnings(self, examples: Iterable[Example]) -> Iterator[tuple[str, str]]:
        """Yield the type and the text of each warning about the training examples, which are read on demand."""
        return iter(())
