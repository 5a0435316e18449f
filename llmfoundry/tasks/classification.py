"""Single-label and multi-label classification of a text or a pair of texts."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
import torch.nn.functional as F

from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.data.batch.padded import UNLABELLED
from llmfoundry.data.batch.steps import TokenSequence
from llmfoundry.data.readers.cells import ClassNumber
from llmfoundry.data.rows.keys import Cells, list_in, pick_columns, text_in
from llmfoundry.models.load import ModelKind
from llmfoundry.tasks.class_labels import (
    LabelParser,
    Unlabelled,
    are_scores,
    as_setting,
    is_no_label,
    label_text,
    may_mark_no_label,
)
from llmfoundry.tasks.heads import HeadBatch, HeadModule, HeadTask, Inputs, Query, sequence_of
from llmfoundry.tasks.task import Prediction, Sums, TaskModule
from llmfoundry.utils.exceptions import InvalidCellError


@dataclass(frozen=True)
class LabelledText:
    texts: tuple[str, ...]
    labels: tuple[str, ...]


class TextParser(LabelParser):
    def learn(self, training_examples: Iterable[Any]) -> None:
        first = list(islice(examples := iter(training_examples), 1))
        self.reads_pairs = any(isinstance(each, LabelledText) and len(each.texts) > 1 for each in first)
        super().learn(chain(first, examples))

    def parse(self, row: object, dataset: FormatConfig) -> LabelledText | Unlabelled:
        cells = pick_columns(row, dataset.columns)
        texts = tuple(text_in(cells, key) for key in ("text", "text_pair") if key == "text" or cells.get(key))
        column = cells.written_name("label" if "label" in cells else "labels")
        if self.labels and not self.settings.labels and are_scores(tuple(self.labels)):
            rule = "holds scores, not classes, and regression is not offered. Turn the scores into a few classes"
            raise InvalidCellError(column, f"{rule}. If they are classes as they stand, set {as_setting(self.labels)}")
        if "label" not in cells:
            return LabelledText(texts, self._several_labels(cells, column))
        if is_no_label(cells["label"], column) and self._is_unlabelled(cells["label"], column):
            return Unlabelled()
        return LabelledText(texts, (self._label_in(cells["label"], column),))

    def _is_unlabelled(self, minus_one: Any, column: str) -> bool:
        """Whether a label of -1 marks a row without a label. It may also be a class, as in sentiment ratings."""
        if not self.labels:
            return isinstance(minus_one, ClassNumber)
        if not any(is_no_label(label, column) for label in self.labels):
            return True
        if not self.settings.labels and may_mark_no_label(self.labels):
            others = [label for label in self.labels if not is_no_label(label, column)]
            raise InvalidCellError(
                column,
                f"is -1, which often marks a row without a label. To leave such rows out, set {as_setting(others)}. "
                f"If -1 is a class, set {as_setting(self.labels)}",
            )
        return False

    def _several_labels(self, cells: Cells, column: str) -> tuple[str, ...]:
        value = cells["labels"]
        if value in ("", None):
            return ()
        # A cell with separators and no brackets could be one label or several.
        is_bare = not isinstance(value, list) and not re.search(r"[][,;|]", str(value))
        written = [value] if is_bare else list_in(cells, "labels")
        flags = [label_text(each, column) for each in written if not isinstance(each, ClassNumber)]
        names = self.settings.labels or []
        if flags and set(flags) <= {"0", "1"}:
            if len(flags) == len(names) and not set(names) & {"0", "1"}:
                return tuple(sorted(name for name, flag in zip(names, flags, strict=True) if flag == "1"))
            if len(set(flags)) < len(flags) and not names:
                rule = "holds a 0 or 1 for each class. List the names of the classes, in that order, in task.labels"
                raise InvalidCellError(column, rule)
        return tuple(sorted({self._label_in(each, column) for each in written}))


class SingleLabelModule(HeadModule):
    def forward(self, batch: HeadBatch, sequences_to_predict: Sequence[TokenSequence] | None = None) -> Sums:
        logits = self.logits_of(batch)
        loss = batch.total(F.cross_entropy(logits, batch.targets[:, 0], ignore_index=UNLABELLED, reduction="none"))
        return (
            {"loss": loss} if sequences_to_predict is None else {"loss": loss, "outputs": logits.softmax(-1).tolist()}
        )


class MultiLabelModule(HeadModule):
    def forward(self, batch: HeadBatch, sequences_to_predict: Sequence[TokenSequence] | None = None) -> Sums:
        logits = self.logits_of(batch)
        wanted = (batch.targets[:, :, None] == torch.arange(logits.shape[1], device=logits.device)).any(1)
        losses = F.binary_cross_entropy_with_logits(logits, wanted.float(), reduction="none").mean(1)
        loss = batch.total(losses * batch.labelled[:, 0])
        return {"loss": loss} if sequences_to_predict is None else {"loss": loss, "outputs": logits.sigmoid().tolist()}


class SingleLabelTask(HeadTask):
    KIND = ModelKind("SequenceClassification", "SEQ_CLS")
    PARSER = TextParser
    INPUTS = "text", "text_pair"

    def tokenize(self, example: LabelledText, limit: int) -> tuple[list[TokenSequence], bool]:
        if not "".join(example.texts).strip():
            return [], False
        (encoding,) = self.tokenizer(*example.texts, verbose=False).encodings
        if is_cut := len(encoding) > limit:
            (encoding,) = self.tokenizer(*example.texts, truncation=True, max_length=limit).encodings
        return [sequence_of(encoding, [0], [self.label_ids[name] for name in example.labels])], is_cut

    def query(self, inputs: Inputs, limit: int) -> Query:
        sequences, is_cut = self.tokenize(LabelledText(_texts_in(inputs), ()), limit)
        return Query(sequences, lambda logits: self._answer(logits[0]), is_cut)

    def predict(self, example: LabelledText, outputs: Sequence[list[float]]) -> Prediction:
        return self._chosen(outputs[0]) | {"reference": example.labels[0]}

    def right_prediction(self, example: LabelledText) -> Prediction:
        return dict.fromkeys(("prediction", "reference"), example.labels[0])

    def score(self, predictions: list[Any], references: list[Any]) -> dict[str, float]:
        from sklearn import metrics

        *macro, _ = metrics.precision_recall_fscore_support(references, predictions, average="macro", zero_division=0)
        has_variety = len({*references, *predictions}) > 1
        return {
            "accuracy": metrics.accuracy_score(references, predictions),
            **dict(zip(("precision_macro", "recall_macro", "f1_macro"), macro, strict=True)),
            "mcc": metrics.matthews_corrcoef(references, predictions) if has_variety else 0.0,
        }

    def _answer(self, logits: torch.Tensor) -> Prediction:
        return self._chosen(logits.softmax(-1).tolist())

    def _chosen(self, probabilities: list[float]) -> Prediction:
        probability, label = max(zip(probabilities, self.labels, strict=True))
        return {"prediction": label, "probability": probability}

    def _module(self, model: Any) -> TaskModule:
        model.config.problem_type = "single_label_classification"
        return SingleLabelModule(model)


class MultiLabelTask(SingleLabelTask):
    PREDICTED = (*SingleLabelTask.PREDICTED, "probabilities")

    def predict(self, example: LabelledText, outputs: Sequence[list[float]]) -> Prediction:
        return {"prediction": self._chosen(outputs[0])["prediction"], "reference": list(example.labels)}

    def right_prediction(self, example: LabelledText) -> Prediction:
        return {key: list(example.labels) for key in ("prediction", "reference")}

    def score(self, predictions: list[Any], references: list[Any]) -> dict[str, float]:
        from sklearn import metrics, preprocessing

        tables = [*map(preprocessing.MultiLabelBinarizer(classes=self.labels).fit_transform, (references, predictions))]
        f1 = {f"f1_{how}": metrics.f1_score(*tables, average=how, zero_division=0) for how in ("micro", "macro")}
        return {"accuracy": metrics.accuracy_score(*tables), **f1}

    def _answer(self, logits: torch.Tensor) -> Prediction:
        return self._chosen(logits.sigmoid().tolist())

    def _chosen(self, probabilities: list[float]) -> Prediction:
        of_all = dict(zip(self.labels, probabilities, strict=True))
        chosen = sorted(label for label, probability in of_all.items() if probability > 0.5)
        return {"prediction": chosen, "probability": [of_all[label] for label in chosen], "probabilities": of_all}

    def _module(self, model: Any) -> TaskModule:
        model.config.problem_type = "multi_label_classification"
        return MultiLabelModule(model)


def _texts_in(inputs: Inputs) -> tuple[str, ...]:
    return (inputs["text"], pair) if (pair := inputs.get("text_pair")) else (inputs["text"],)
