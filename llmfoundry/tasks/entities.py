"""Named entities: a BIO tag for each word, learned on the word's first token."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.data.batch.padded import UNLABELLED
from llmfoundry.data.batch.steps import TokenSequence
from llmfoundry.data.readers.cells import ClassNumber
from llmfoundry.data.rows.keys import list_in, pick_columns
from llmfoundry.models.load import ModelKind
from llmfoundry.tasks.class_labels import LabelParser, label_text
from llmfoundry.tasks.heads import HeadBatch, HeadModule, HeadTask, Inputs, Query, Window, sequence_of, windows_over
from llmfoundry.tasks.task import Prediction, Sums, TaskModule
from llmfoundry.utils.exceptions import InvalidCellError

_OUTSIDE = "O"
_TAG = re.compile(r"O|[BI]-.+")


@dataclass(frozen=True)
class TaggedWords:
    words: list[str]
    labels: tuple[str, ...]


@dataclass(frozen=True)
class _Word:
    start: int
    end: int
    first_token: int | None


class TagParser(LabelParser):
    def parse(self, row: object, dataset: FormatConfig) -> TaggedWords:
        cells = pick_columns(row, dataset.columns)
        words, tags = list_in(cells, "tokens"), list_in(cells, "tags")
        column = cells.written_name("tags")
        if not all(isinstance(word, str) for word in words):
            raise InvalidCellError(cells.written_name("tokens"), "must be a list of words")
        if len(words) != len(tags):
            raise InvalidCellError(column, "must have a tag for each word", f"{len(tags)} for {len(words)} words")
        names = [self._name_of(tag, column) for tag in tags]
        if odd := [name for name in names if not _TAG.fullmatch(name)]:
            rule = "must hold BIO tags, such as O, B-city and I-city, or their numbers in a list under task.labels"
            raise InvalidCellError(column, rule, repr(odd[0])[:40])
        return TaggedWords(words, tuple(self._label_in(tag, column) for tag in tags))

    def _name_of(self, tag: Any, column: str) -> str:
        text = tag.name if isinstance(tag, ClassNumber) and tag.name else label_text(tag, column)
        return self._numbered(text) or text


class EntityModule(HeadModule):
    def forward(self, batch: HeadBatch, sequences_to_predict: Sequence[TokenSequence] | None = None) -> Sums:
        logits = self.logits_of(batch)
        targets = batch.targets.flatten()
        loss = batch.total(F.cross_entropy(logits.flatten(0, 1), targets, ignore_index=UNLABELLED, reduction="none"))
        if sequences_to_predict is None:
            return {"loss": loss}
        rows = zip(logits.argmax(-1), batch.labelled, strict=True)
        return {"loss": loss, "outputs": [chosen[labelled].tolist() for chosen, labelled in rows]}


class EntityTask(HeadTask):
    KIND = ModelKind("TokenClassification", "TOKEN_CLS")
    PARSER = TagParser
    INPUTS = "tokens", "text"
    PREDICTED = (*HeadTask.PREDICTED, "entities")

    def tokenize(self, example: TaggedWords, limit: int) -> tuple[list[TokenSequence], bool]:
        encoding, first_tokens = self._encode(example.words, limit)
        targets = [UNLABELLED] * len(encoding)
        for word, token in first_tokens.items():
            targets[token] = self.label_ids[example.labels[word]]
        sequences = [sequence_of(encoding, [*first_tokens.values()], targets)] if first_tokens else []
        return sequences, len(encoding) == limit and len(self._encode(example.words, None)[0]) > limit

    def query(self, inputs: Inputs, limit: int) -> Query:
        """A sentence that has not been split is split here. A long one is read in windows, so all of it is tagged."""
        given = inputs.get("tokens") or inputs.get("text", "")
        if isinstance(given, str):
            text, (encoding,) = given, self.tokenizer(given, verbose=False).encodings
            words = _words_in(text, encoding)
        else:
            text, (encoding, first_tokens) = " ".join(given), self._encode(given, None)
            starts = _starts_of(given)
            words = [_Word(starts[each], starts[each + 1] - 1, first_tokens.get(each)) for each in range(len(given))]
        windows = windows_over(encoding, 0, limit, limit // 4) if text.strip() else []

        def answer(logits: Sequence[Tensor]) -> Prediction:
            of_token = _likeliest_tags(windows, logits)
            # A word without a token is outside, as in `predict`.
            chosen = [None if word.first_token is None else of_token[word.first_token] for word in words]
            tags = [self.labels[each[0]] if each else _OUTSIDE for each in chosen]
            probabilities = [each[1] if each else 1.0 for each in chosen]
            found = {"words": [text[word.start : word.end] for word in words]} if isinstance(given, str) else {}
            entities = _described(text, words, tags, probabilities)
            return {**found, "prediction": tags, "probability": probabilities, "entities": entities}

        return Query([sequence_of(each, [], []) for each in windows], answer)

    def predict(self, example: TaggedWords, outputs: Sequence[list[int]]) -> Prediction:
        """Returns a tag for each word. A word that was cut off, or that has no token, is tagged "O" as outside."""
        _, first_tokens = self._encode(example.words, None)
        chosen = {word: self.labels[tag] for word, tag in zip(sorted(first_tokens), outputs[0], strict=False)}
        tags = [chosen.get(word, _OUTSIDE) for word in range(len(example.words))]
        return {"prediction": tags, "reference": list(example.labels)}

    def right_prediction(self, example: TaggedWords) -> Prediction:
        return {key: list(example.labels) for key in ("prediction", "reference")}

    def score(self, predictions: list[Any], references: list[Any]) -> dict[str, float]:
        found, wanted = (
            {(row, *entity) for row, tags in enumerate(rows) for entity in entities_in(tags)}
            for rows in (predictions, references)
        )
        right = len(found & wanted)
        pairs = [pair for row in zip(predictions, references, strict=True) for pair in zip(*row, strict=True)]
        return {
            "f1": 2 * right / max(len(found) + len(wanted), 1),
            "precision": right / max(len(found), 1),
            "recall": right / max(len(wanted), 1),
            "accuracy": sum(tag == reference for tag, reference in pairs) / len(pairs),
        }

    def _encode(self, words: list[str], limit: int | None) -> tuple[Any, dict[int, int]]:
        """Returns the encoding and each word's first token. Words are joined, to give the tokens of running text."""
        (encoding,) = self.tokenizer(" ".join(words), truncation=bool(limit), max_length=limit, verbose=False).encodings
        starts, first_tokens = _starts_of(words), dict[int, int]()
        for token, (side, (left, right)) in enumerate(zip(encoding.sequence_ids, encoding.offsets, strict=True)):
            if side is not None and left < right:
                first_tokens.setdefault(bisect_left(starts, right) - 1, token)
        return encoding, first_tokens

    def _module(self, model: Any) -> TaskModule:
        return EntityModule(model)


def entities_in(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Returns each entity's kind, first word and last word. As in CoNLL's scorer, a stray I tag begins an entity."""
    entities: list[tuple[str, int, int]] = []
    for word, tag in enumerate(tags):
        if tag.startswith("I-") and word and tags[word - 1][2:] == tag[2:]:
            entities[-1] = *entities[-1][:2], word
        elif tag != _OUTSIDE:
            entities.append((tag[2:], word, word))
    return entities


def _starts_of(words: Sequence[str]) -> list[int]:
    """Returns the place of each word when they are joined by spaces, and that of one more."""
    return [0, *accumulate(len(word) + 1 for word in words)]


def _words_in(text: str, encoding: Any) -> list[_Word]:
    """Splits a text between tokens: where the tokenizer does, and at each space or punctuation mark."""
    words: list[_Word] = []
    previous = None
    for token, (number, (left, right)) in enumerate(zip(encoding.word_ids, encoding.offsets, strict=True)):
        if number is None or not (piece := text[left:right].strip()):
            continue
        left = text.index(piece, left)
        is_apart = any(each.isspace() or unicodedata.category(each)[0] == "P" for each in text[left - 1 : left + 1])
        # Several tokens may share one character.
        if not words or (left >= words[-1].end and (is_apart or number != previous)):
            words.append(_Word(left, left + len(piece), token))
        else:
            words[-1] = _Word(words[-1].start, left + len(piece), words[-1].first_token)
        previous = number
    return words


def _likeliest_tags(windows: Sequence[Window], logits: Sequence[Tensor]) -> dict[int, tuple[int, float]]:
    """Returns each token's tag and its probability, from the window in which it is furthest from an edge."""
    found: dict[int, tuple[int, float]] = {}
    for window, of_window in zip(windows, logits, strict=True):
        probabilities, tags = (each.tolist() for each in of_window.softmax(-1).max(-1))
        shared = sum(token + window.shift in found for token in window.offsets)
        found |= {
            token + window.shift: (tags[token], probabilities[token]) for token in [*window.offsets][shared // 2 :]
        }
    return found


def _described(text: str, words: Sequence[_Word], tags: Sequence[str], probabilities: Sequence[float]) -> list[Any]:
    """Returns each entity with its span. Another tool's model may have tags without B- and I-."""
    entities = []
    for kind, first, last in entities_in([tag if _TAG.fullmatch(tag) else f"I-{tag}" for tag in tags]):
        start, end, probability = words[first].start, words[last].end, fmean(probabilities[first : last + 1])
        entities.append(
            {"label": kind, "text": text[start:end], "start": start, "end": end, "probability": probability}
        )
    return entities
