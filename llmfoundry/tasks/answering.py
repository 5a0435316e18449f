"""Extractive question answering. A long context is read in overlapping windows."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from llmfoundry.config import Config
from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.data.batch.padded import UNLABELLED
from llmfoundry.data.batch.steps import TokenSequence
from llmfoundry.data.readers.cells import decode_cell_if_possible
from llmfoundry.data.rows.keys import pick_columns, text_in
from llmfoundry.models.load import ModelKind
from llmfoundry.tasks.heads import HeadBatch, HeadModule, HeadTask, Inputs, Query, Window, sequence_of, windows_over
from llmfoundry.tasks.metrics import exact_and_f1
from llmfoundry.tasks.task import Prediction, RowParser, Sums, TaskModule
from llmfoundry.utils.exceptions import InvalidCellError


@dataclass(frozen=True)
class Question:
    question: str
    context: str
    answers: list[tuple[int, str]]


class QuestionParser(RowParser):
    def parse(self, row: object, dataset: FormatConfig) -> Question:
        cells = pick_columns(row, dataset.columns)
        keys = self.settings.answer_start_key, self.settings.answer_text_key
        question, context = text_in(cells, "question"), text_in(cells, "context")
        answers, column = decode_cell_if_possible(cells["answers"]), cells.written_name("answers")
        starts, texts = _spans_in(answers, keys, context, column)
        if not (_is_list_of(int, starts) and _is_list_of(str, texts) and len(starts) == len(texts)):
            raise InvalidCellError(column, f"must hold lists of equal length under {keys[0]!r} and {keys[1]!r}")
        for start, text in zip(starts, texts, strict=True):
            if start < 0 or not text.strip() or not context.startswith(text, start):
                miss = f"{context[max(start, 0) :][: len(text)][:40]!r} at {start}, not {text[:40]!r}"
                raise InvalidCellError(column, "must give the character at which the context has each", miss)
        return Question(question, context, list(zip(starts, texts, strict=True)))

    def learn(self, training_examples: Iterable[Question]) -> None:
        if self.settings.allow_no_answer is None:
            self.learned = {"task.allow_no_answer": any(not example.answers for example in training_examples)}


def _spans_in(answers: Any, keys: Sequence[Any], context: str, column: str) -> list[Any]:
    """Returns the starts and the texts, from a list under each key, a mapping for each answer, or one bare text."""
    if isinstance(answers, str):
        if answers not in context:
            raise InvalidCellError(column, "must be a part of the context", repr(answers[:40]))
        return [[context.index(answers)], [answers]] if answers else [[], []]
    if _is_list_of(dict, answers):
        return [[each.get(key) for each in answers] for key in keys]
    return [answers.get(key) if isinstance(answers, Mapping) else None for key in keys]


class AnsweringModule(HeadModule):
    def stock_logits(self, **inputs: torch.Tensor) -> torch.Tensor:
        output = self.model(**inputs)
        return torch.stack([output.start_logits, output.end_logits], dim=-1)

    def forward(self, batch: HeadBatch, sequences_to_predict: Sequence[TokenSequence] | None = None) -> Sums:
        # Otherwise padding would take a share of the probability, and the loss would depend on the micro-batch.
        logits = self.logits_of(batch).masked_fill(batch.inputs["attention_mask"][..., None] == 0, -torch.inf)
        loss = batch.total(F.cross_entropy(logits, batch.targets[:, :2], ignore_index=UNLABELLED, reduction="none")) / 2
        if sequences_to_predict is None:
            return {"loss": loss}
        return {
            "loss": loss,
            "outputs": [row[: len(each.ids)].tolist() for row, each in zip(logits, sequences_to_predict, strict=False)],
        }


class AnsweringTask(HeadTask):
    KIND = ModelKind("QuestionAnswering", "QUESTION_ANS")
    PARSER = QuestionParser
    INPUTS = "question", "context"
    PREDICTED = (*HeadTask.PREDICTED, "start", "end")
    READS_EVERY_TOKEN = True

    def __init__(self, config: Config, architecture: Any, tokenizer: Any, parser: RowParser) -> None:
        # The head has two outputs, a start and an end, whatever the model was trained for before.
        architecture.num_labels = 2
        super().__init__(config, architecture, tokenizer, parser)

    def tokenize(self, example: Question, limit: int) -> tuple[list[TokenSequence], bool]:
        """Returns a sequence for each window, with the start and the end of the first answer as its targets.

        If a window does not hold all of that answer, both targets are the window's first token.
        """
        if not (example.question.strip() and example.context.strip()):
            return [], False
        sequences = []
        for window in self._windows(example, limit):
            span, offsets = [0, 0], window.offsets
            for start, text in example.answers[:1]:
                start, stop = start + len(text) - len(text.lstrip()), start + len(text.rstrip())
                inside = [token for token, (left, right) in offsets.items() if left < stop and right > start]
                if inside and offsets[inside[0]][0] <= start and offsets[inside[-1]][1] >= stop:
                    span = [inside[0], inside[-1]]
            sequences.append(sequence_of(window, [0], span))
        return sequences, not sequences

    def query(self, inputs: Inputs, limit: int) -> Query:
        question = Question(inputs["question"], inputs["context"], [])
        windows = self._windows(question, limit) if question.question.strip() and question.context.strip() else []
        return Query([sequence_of(each, [], []) for each in windows], partial(self._answer, question.context, windows))

    def predict(self, example: Question, outputs: Sequence[list[list[float]]]) -> Prediction:
        # The first window is full unless it is the only one, so its length gives the same windows again.
        found = self._answer(example.context, self._windows(example, len(outputs[0])), [*map(torch.tensor, outputs)])
        return {"context": example.context, **self.right_prediction(example), **found}

    def right_prediction(self, example: Question) -> Prediction:
        answers = [text for _, text in example.answers]
        return {"prediction": next(iter(answers), ""), "reference": answers}

    def score(self, predictions: list[Any], references: list[Any]) -> dict[str, float]:
        return exact_and_f1(predictions, references)

    def _answer(self, context: str, windows: Sequence[Window], logits: Sequence[torch.Tensor]) -> Prediction:
        """Returns the span with the highest score in any window, or none if every window prefers its first token."""
        spans, refusals, longest = [], [], self.config.task.max_answer_length or 1
        for window, of_window in zip(windows, logits, strict=True):
            tokens = list(window.offsets)
            scores = of_window[tokens, 0, None] + of_window[None, tokens, 1]
            allowed = torch.ones_like(scores).triu().tril(longest - 1).bool()
            first, last = divmod(int(scores.where(allowed, -torch.inf).argmax()), len(tokens))
            start, end = window.offsets[tokens[first]][0], window.offsets[tokens[last]][1]
            text = context[start:end].strip()
            start = context.index(text, start)
            # A start and an end are each chosen among the context's tokens and the first.
            log_total = of_window[sorted({0, *tokens})].logsumexp(0).sum().item()
            spans.append((scores[first, last].item(), text, log_total, start, start + len(text)))
            refusals.append((of_window[0].sum().item(), "", log_total, None, None))
        is_refused = self.config.task.allow_no_answer and min(refusals)[0] > max(spans)[0]
        score, text, log_total, *span = min(refusals) if is_refused else max(spans)
        return dict(zip(self.PREDICTED, (text, math.exp(score - log_total), *span), strict=True))

    def _windows(self, example: Question, limit: int) -> list[Window]:
        (whole,) = self.tokenizer(example.question.strip(), example.context, verbose=False).encodings
        return windows_over(whole, 1, limit, self.config.task.doc_stride or 0)

    def _module(self, model: Any) -> TaskModule:
        return AnsweringModule(model)


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)
