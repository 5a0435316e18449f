"""Row encoding and padded batches for the tasks that add their own head to a model, such as classification."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llmfoundry.config import Config
from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.data.batch.labels import stack_weights, to_device
from llmfoundry.data.batch.padded import UNLABELLED, UnpaddingLayout, pad
from llmfoundry.data.batch.steps import Tokens, TokenSequence
from llmfoundry.data.chat.encoding import UnknownTokens
from llmfoundry.data.digests import content_hash
from llmfoundry.data.encoder import EncodedRow, Encoder, Shortfall
from llmfoundry.data.rows.formats import read_row
from llmfoundry.data.rows.unused_keys import unpicked_keys
from llmfoundry.data.weights import weighing
from llmfoundry.models.attention.packed import PackedRows
from llmfoundry.models.capabilities import BEGAN_WITH_PADDING, Capabilities
from llmfoundry.models.packing import ENCODER_DECODERS, TYPES_WITH_HEADS, Packing
from llmfoundry.models.save import save_tokenizer
from llmfoundry.tasks.class_labels import LabelParser, Unlabelled
from llmfoundry.tasks.task import Prediction, RowParser, Task, TaskModule
from llmfoundry.utils.exceptions import ExampleTooLongError

MADE_UP_LENGTHS = 4, 7, 9, 16, 55
_FEWEST_TOKENS_IN_A_WINDOW = 4

Inputs = Mapping[str, Any]
"""What a model reads of a row, by our names for the columns."""


@dataclass(frozen=True)
class Query:
    """A row that is to be labelled."""

    sequences: list[TokenSequence]
    """There are none if the row has nothing to read."""

    answer: Callable[[Sequence[Tensor]], Prediction]
    """Turns the logits of each sequence, which may be padded, into the prediction and its probability."""

    is_cut: bool = False


@dataclass(frozen=True)
class Window:
    """A part of a long text, with all the tokens that stand before and after that text."""

    ids: list[int]
    type_ids: list[int]
    offsets: dict[int, tuple[int, int]]
    """For each token of the text in this window, the range of characters that it covers."""

    shift: int
    """How much later each of those tokens stands in the whole."""


@dataclass(frozen=True)
class HeadBatch:
    inputs: dict[str, Tensor]  # the model's keyword arguments, each [sequences, width]
    labelled: Tensor  # [sequences, width]
    targets: Tensor  # [sequences, at least the width], padded with UNLABELLED
    weights: Tensor  # [sequences]
    tokens: NDArray[np.bool_] | None = None
    """Which positions are no padding, if the layers run on those alone."""

    kept: NDArray[np.bool_] | None = None
    """Those of them whose logits are read, unless all are."""

    @property
    def computed_tokens(self) -> int:
        return self.labelled.numel() if self.tokens is None else int(self.tokens.sum())

    def to(self, device: torch.device) -> HeadBatch:
        inputs = {name: to_device(tensor, device) for name, tensor in self.inputs.items()}
        labelled, targets, weights = (to_device(each, device) for each in (self.labelled, self.targets, self.weights))
        return HeadBatch(inputs, labelled, targets, weights, self.tokens, self.kept)

    def total(self, losses: Tensor) -> Tensor:
        """Adds up one or more losses for each sequence, by the weights of the sequences."""
        return (losses.view(len(self.weights), -1).sum(1) * self.weights).sum()


@dataclass(frozen=True)
class HeadLayout(UnpaddingLayout):
    pad_id: int = 0
    has_token_types: bool = False
    reads_every_token: bool = False

    def collate(self, sequences: Sequence[TokenSequence]) -> HeadBatch:  # type: ignore[override]
        sequences = sequences or [TokenSequence(np.full(2, self.pad_id, np.int32), np.zeros(2, bool))]
        ids = pad([each.ids for each in sequences], self.pad_id)
        inputs = {"input_ids": ids, "attention_mask": pad([np.ones_like(each.ids) for each in sequences], 0)}
        if self.has_token_types:
            inputs["token_type_ids"] = pad([each.token_types for each in sequences], 0, ids.shape[1])
        targets = pad([each.targets for each in sequences], UNLABELLED, ids.shape[1])
        labelled = pad([each.labelled for each in sequences], 0).bool()
        batch = HeadBatch(inputs, labelled, targets, stack_weights(sequences))
        if not self.unpads:
            return batch
        # A row without labels is one that is to be labelled, at any of its tokens.
        kept = None if self.reads_every_token or not labelled.any(1).all() else labelled.numpy()
        return replace(batch, tokens=inputs["attention_mask"].bool().numpy(), kept=kept)


class HeadModule(TaskModule):
    def logits_of(self, batch: HeadBatch) -> Tensor:
        """Returns them in fp32, for the padded batch. Those of tokens that are not read may be anything."""
        if batch.tokens is None:
            return self.logits(**batch.inputs)
        tokens = PackedRows(batch.tokens, batch.weights.device)
        kept = None if batch.kept is None else PackedRows(batch.kept, tokens.device)
        return Packing(tokens, kept=kept).run(self.logits, **batch.inputs)


@dataclass(frozen=True)
class TaskEncoder:
    """Checks a row with the task's parser, and has the task tokenize it."""

    task: Any
    dataset: FormatConfig

    def identity(self) -> list[Any]:
        return [
            self.task.config.task.model_dump(exclude={"max_new_tokens", "num_beams", "allow_no_answer"}),
            self.dataset.model_dump(exclude={"on_bad_rows"}, include=set(FormatConfig.model_fields)),
            self.dataset.refuses_bookkeeping_keys,
            self.dataset.is_evaluated,
            self.task.identity(),
        ]

    def parse(self, row: object) -> Any:
        return self.task.parser.parse(row, self.dataset)

    def __call__(self, row: object) -> EncodedRow:
        example, limit = self.parse(row), self.dataset.max_seq_len or 0
        if isinstance(example, Unlabelled):
            return EncodedRow([], shortfalls=[Shortfall.NO_LABEL])
        sequences, is_cut = self.task.tokenize(example, limit)
        if is_cut and self.dataset.on_too_long == "stop":
            raise ExampleTooLongError(limit)
        if is_cut and not (sequences and self._may_cut(example, limit)):
            return EncodedRow([], shortfalls=[Shortfall.TOO_LONG])
        if not sequences:
            return EncodedRow([], shortfalls=[Shortfall.EMPTY])
        columns = self.dataset.columns
        left_out = unpicked_keys(row, self.dataset, columns) if columns else read_row(row, self.dataset)[1]
        shortfalls = [*([Shortfall.CUT] if is_cut else []), *self._unknown_tokens.check(example, sequences)]
        return EncodedRow(
            sequences, content_hash(example), shortfalls=shortfalls, left_out_keys=left_out, example=example
        )

    @cached_property
    def _unknown_tokens(self) -> UnknownTokens:
        return UnknownTokens(self.task.tokenizer, self.dataset)

    def _may_cut(self, example: Any, limit: int) -> bool:
        rule = self.dataset.on_too_long
        return rule == "truncate" if rule else self.task.is_true_when_cut(example, limit)


class HeadTask(Task):
    INPUTS: ClassVar[tuple[str, ...]]
    """The columns that `query` reads."""

    PREDICTED: ClassVar[tuple[str, ...]] = "prediction", "probability"
    """The keys that every answer to a query has."""

    READS_EVERY_TOKEN: ClassVar = False
    """Whether the loss reads the logits of tokens that have no label."""

    def __init__(self, config: Config, architecture: Any, tokenizer: Any, parser: RowParser) -> None:
        super().__init__(config, architecture, tokenizer, parser)
        self.set_capabilities(packing_capabilities(config, architecture, TYPES_WITH_HEADS))
        # A decoder-only classifier uses the padding id to find each row's last token.
        architecture.get_text_config().pad_token_id = tokenizer.pad_token_id
        own = [name for _, name in sorted(architecture.id2label.items())]
        if isinstance(parser, LabelParser):
            parser.adopt_head(own)
        self.labels = parser.labels or own
        self.label_ids = {name: number for number, name in enumerate(self.labels)}
        architecture.id2label, architecture.label2id = dict(enumerate(self.labels)), self.label_ids

    @abstractmethod
    def tokenize(self, example: Any, limit: int) -> tuple[list[TokenSequence], bool]:
        """Returns the example's sequences, and whether it was truncated. An empty row has no sequences."""

    @abstractmethod
    def query(self, inputs: Inputs, limit: int) -> Query:
        """Prepares a row that needs no label, in sequences of at most `limit` tokens."""

    def set_capabilities(self, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self.layout = HeadLayout(
            unpads=capabilities.unpads,
            pad_id=self.tokenizer.pad_token_id,
            has_token_types="token_type_ids" in self.tokenizer.model_input_names,
            reads_every_token=self.READS_EVERY_TOKEN,
        )

    def made_up_sequences(self, draw: Callable[[int], Tokens]) -> list[TokenSequence]:
        """Two labels of class 0 suit every head."""
        return [
            TokenSequence(draw(length), np.arange(length) < 2, np.zeros(2, np.int32), np.zeros(length, np.int32))
            for length in MADE_UP_LENGTHS
        ]

    def is_true_when_cut(self, example: Any, limit: int) -> bool:
        """Whether the truncated example still teaches a right answer. If not, it is dropped by default."""
        return True

    def identity(self) -> list[Any]:
        return self.parser.identity() if isinstance(self.parser, LabelParser) else self.labels

    def encoder(self, dataset: FormatConfig) -> Encoder:
        return weighing(TaskEncoder(self, dataset), dataset)

    def save(self, module: TaskModule, folder: Path, dtype: torch.dtype | None = None) -> None:
        self._save_model(module.model, folder, dtype)
        save_tokenizer(self.tokenizer, folder)


def packing_capabilities(config: Config, architecture: Any, tested: tuple[str, ...]) -> Capabilities:
    """Returns what can be skipped in a task whose fast path has been tested on these model types."""
    kind = architecture.model_type
    limits = {
        "fast_path is false": not config.fast_path,
        BEGAN_WITH_PADDING: config.keeps_padding,
        "ONNX Runtime runs the stock forward": config.ort,
        "the model brings its own code": config.model.trust_remote_code and getattr(architecture, "auto_map", None),
        f"{kind} is not among the tested types": kind not in tested,
        "the model is set up as a decoder": getattr(architecture, "is_decoder", False),
        "the model's config sets is_causal to false": not getattr(architecture, "is_causal", True),
    }
    if reason := next((reason for reason, applies in limits.items() if applies), None):
        return Capabilities(limited_because=reason)
    reason = "forests are for text generation"
    return Capabilities(unpads=True, slices_head=kind in ENCODER_DECODERS, limited_because=reason)


def windows_over(encoding: Any, side: int, limit: int, overlap: int) -> list[Window]:
    """Returns overlapping windows over the first or the second text. There are none if the other leaves no room."""
    ids, types, offsets = encoding.ids, encoding.type_ids, encoding.offsets
    text = [token for token, each in enumerate(encoding.sequence_ids) if each == side]
    room = limit - (len(ids) - len(text))
    if not text or room < min(_FEWEST_TOKENS_IN_A_WINDOW, len(text)):
        return []
    shared, windows = min(overlap, room // 2), []
    for start in range(0, max(len(text) - shared, 1), room - shared):
        part = text[start : start + room]
        kept = [*range(text[0]), *part, *range(text[-1] + 1, len(ids))]
        own_offsets = {token - start: offsets[token] for token in part}
        windows.append(Window([ids[token] for token in kept], [types[token] for token in kept], own_offsets, start))
    return windows


def sequence_of(encoding: Any, labelled_at: Sequence[int], targets: Sequence[int]) -> TokenSequence:
    """Builds a `TokenSequence` from a tokenizer's encoding, which must have `ids` and `type_ids`."""
    labelled = np.zeros(len(encoding.ids), bool)
    labelled[list(labelled_at)] = True
    ids, own_targets, types = (np.array(each, np.int32) for each in (encoding.ids, targets, encoding.type_ids))
    return TokenSequence(ids, labelled, own_targets, types)
