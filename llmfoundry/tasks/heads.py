"""What the tasks with a head of their own share: labels from the training rows, and padded batches."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llmfoundry.config import Config
from llmfoundry.config.data import FormatConfig
from llmfoundry.data.finetuning.encoding import EncodedRow, Encoder, Shortfall, content_hash
from llmfoundry.data.labels import to_device
from llmfoundry.data.padded import UNLABELLED, PaddedLayout, pad
from llmfoundry.data.steps import TokenSequence
from llmfoundry.tasks.cells import in_order
from llmfoundry.tasks.task import RowParser, Task, TaskModule
from llmfoundry.utils.exceptions import ExampleTooLongError, InvalidDatasetError, UnknownLabelError


class LabelParser(RowParser):
    """Its examples have `labels`."""

    def learn(self, training_examples: Iterable[Any]) -> None:
        of_rows = {example.labels for example in training_examples}
        found = in_order(label for labels in of_rows for label in labels)
        if of_rows and len(found) < 2:
            raise InvalidDatasetError(f"there must be two labels or more, and the training rows have {found}.")
        self.labels = found or None

    def _known(self, labels: Iterable[str]) -> tuple[str, ...]:
        labels = tuple(labels)
        if self.labels and (unknown := set(labels).difference(self._label_set)):
            raise UnknownLabelError(min(unknown), self.labels)
        return labels

    @cached_property
    def _label_set(self) -> set[str]:
        return set(self.labels or ())


@dataclass(frozen=True)
class HeadBatch:
    inputs: dict[str, Tensor]  # the model's, each [sequences, width]
    labelled: Tensor  # [sequences, width]
    targets: Tensor  # [sequences, at least the width], padded with UNLABELLED

    @property
    def computed_tokens(self) -> int:
        return self.labelled.numel()

    def to(self, device: torch.device) -> HeadBatch:
        inputs = {name: to_device(tensor, device) for name, tensor in self.inputs.items()}
        return HeadBatch(inputs, to_device(self.labelled, device), to_device(self.targets, device))


@dataclass(frozen=True)
class HeadLayout(PaddedLayout):
    pad_id: int = 0
    has_token_types: bool = False

    def collate(self, sequences: Sequence[TokenSequence]) -> HeadBatch:  # type: ignore[override]
        sequences = sequences or [TokenSequence(np.full(2, self.pad_id, np.int32), np.zeros(2, bool))]
        ids = pad([each.ids for each in sequences], self.pad_id)
        inputs = {"input_ids": ids, "attention_mask": pad([np.ones_like(each.ids) for each in sequences], 0)}
        if self.has_token_types:
            inputs["token_type_ids"] = pad([each.token_types for each in sequences], 0, ids.shape[1])
        targets = pad([each.targets for each in sequences], UNLABELLED, ids.shape[1])
        return HeadBatch(inputs, pad([each.labelled for each in sequences], 0).bool(), targets)


@dataclass(frozen=True)
class TaskEncoder:
    """Checks a row with the task's parser, and has the task tokenize it."""

    task: Any
    dataset: FormatConfig

    def identity(self) -> list[Any]:
        settings = self.dataset.model_dump(include={"columns", "max_seq_len", "on_too_long"})
        return [
            self.task.config.task.model_dump(exclude={"max_new_tokens", "num_beams"}),
            settings,
            self.task.identity(),
        ]

    def parse(self, row: object) -> Any:
        return self.task.parser.parse(row, self.dataset)

    def __call__(self, row: object) -> EncodedRow:
        example, limit = self.parse(row), self.dataset.max_seq_len or 0
        sequences, is_cut = self.task.tokenize(example, limit)
        if is_cut and self.dataset.on_too_long == "stop":
            raise ExampleTooLongError(limit)
        if is_cut and (self.dataset.on_too_long == "drop" or not sequences):
            return EncodedRow([], shortfalls=[Shortfall.TOO_LONG])
        shortfalls = [Shortfall.CUT] * is_cut + [Shortfall.EMPTY] * (not sequences)
        return EncodedRow(sequences, content_hash(example), shortfalls=shortfalls)


class HeadTask(Task):
    def __init__(self, config: Config, architecture: Any, tokenizer: Any, parser: RowParser) -> None:
        super().__init__(config, architecture, tokenizer, parser)
        self.layout = HeadLayout(
            pad_id=tokenizer.pad_token_id, has_token_types="token_type_ids" in tokenizer.model_input_names
        )
        # A decoder finds a row's last token by it.
        architecture.get_text_config().pad_token_id = tokenizer.pad_token_id
        own = [name for _, name in sorted(architecture.id2label.items())]
        # A head that was trained on these very labels keeps their order.
        self.labels = own if not parser.labels or set(own) == set(parser.labels) else parser.labels
        self.label_ids = {name: number for number, name in enumerate(self.labels)}
        architecture.id2label, architecture.label2id = dict(enumerate(self.labels)), self.label_ids

    @abstractmethod
    def tokenize(self, example: Any, limit: int) -> tuple[list[TokenSequence], bool]:
        """Its sequences, of which an empty row has none, and whether something had to be cut."""

    def identity(self) -> list[str]:
        return self.labels

    def encoder(self, dataset: FormatConfig) -> Encoder:
        return TaskEncoder(self, dataset)

    def save(self, module: TaskModule, folder: Path, dtype: torch.dtype | None = None) -> None:
        self._save_model(module.model, folder, dtype)
        self.tokenizer.save_pretrained(folder)


def sequence_of(encoding: Any, labelled_at: Sequence[int], targets: Sequence[int]) -> TokenSequence:
    """`encoding` has `ids` and `type_ids`."""
    labelled = np.zeros(len(encoding.ids), bool)
    labelled[list(labelled_at)] = True
    ids, own_targets, types = (np.array(each, np.int32) for each in (encoding.ids, targets, encoding.type_ids))
    return TokenSequence(ids, labelled, own_targets, types)
