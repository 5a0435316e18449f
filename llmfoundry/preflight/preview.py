"""Shows the first rows as they will be trained: in colour on a terminal, with plain marks elsewhere, or as JSON.

It is quick at any size, unless `carve` or `max_rows` draws from all rows.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from llmfoundry.config import Config
from llmfoundry.data.batch.padded import UNLABELLED
from llmfoundry.data.batch.steps import TokenSequence, as_tokens
from llmfoundry.data.encoder import TOO_LONG, EncodedRow, encode_raw
from llmfoundry.data.images.image import Image
from llmfoundry.data.readers.reader import Remark, item_number
from llmfoundry.preflight.data.evaluation_formats import with_inherited_formats
from llmfoundry.preflight.findings import Findings
from llmfoundry.preflight.openers import Opener, opener_for
from llmfoundry.preflight.scorers import with_scored_columns
from llmfoundry.tasks.task import Task, TextSpan
from llmfoundry.utils.exceptions import ConfigError, InvalidDatasetError, UserError
from llmfoundry.utils.terminal import printable, show

# Enough rows to show which prompts are greetings or standing instructions, and so which rows are held out.
_ROWS_SPLIT = 2500
_CUT_TOKENS_SHOWN = 40

_Place = tuple[int, str, int | None, int]
"""The number of a row's data set, its file, its line, and its number among the rows that were made of that line."""


@dataclass(frozen=True)
class PreviewRow:
    file: str
    line: int
    sequences: list[TokenSequence]
    """The row's token sequences. The list is empty if the row is not trained."""

    notes: list[str]
    cut_ids: list[int]
    sequence_names: Sequence[str] = ()
    """The role of each sequence, such as "chosen", if they have roles."""

    item: int = 0
    images: Sequence[Image] = ()

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" + (f" item {self.item}" if self.item else "")


class Preview:
    def __init__(self, config: Config) -> None:
        self._findings = Findings()
        opener = opener_for(with_inherited_formats(with_scored_columns(config, self._findings)), self._findings)
        self.task = opener.new_task()
        self._label_names: Any = self.task.parser.labels and self.task.architecture.id2label
        self._sources, self._untrained = opener.training_sources(self.task), _UntrainedRows(opener, self.task)

    def rows(self, count: int | None) -> Iterator[PreviewRow]:
        """Yields each data set's rows until `count` of them are trained. Errors are raised at the end."""
        for number, each in enumerate(self._sources):
            source, encoder, dataset = each.source, each.encoder, each.dataset
            trained = bad = 0
            for position, (file, line, raw) in enumerate(source.rows()):
                encoded = raw if isinstance(raw, Remark) else encode_raw(encoder, raw)
                if type(encoded) is ConfigError:
                    # A model that takes no images is not the fault of one row.
                    raise encoded
                if isinstance(encoded, UserError) and dataset.on_bad_rows == "stop":
                    self._findings.errors.append(encoded.at(source.files[file], line))
                    bad += 1
                else:
                    place = number, source.files[file], line, item_number(raw)
                    reason = self._untrained.reason(position, place)
                    row = replace(self._row(source.files[file], line, encoded, reason), item=item_number(raw))
                    trained += bool(row.sequences)
                    yield row
                if trained + bad == count:
                    break
            if not trained and not bad:
                self._findings.errors.append(InvalidDatasetError("it has no row to train.").at(source.files[0]))
        self._findings.raise_errors()

    def spans(self, row: PreviewRow, sequence: TokenSequence) -> Iterator[TextSpan]:
        """Decodes a sequence of this row. One span stands for all tokens of an image."""

        def text_between(start: int, stop: int | None) -> Iterator[TextSpan]:
            return self.task.spans(
                replace(sequence, ids=sequence.ids[start:stop], labelled=sequence.labelled[start:stop])
            )

        done = 0
        for place, image in self.task.images.places(sequence.ids, row.images):
            yield from text_between(done, place.start)
            (width, height), done = image.size, place.stop
            about = f"{image.name}, {width} x {height}, {self.task.images.cost(image):,} tokens"
            yield TextSpan(f"[image: {about}]", is_trained=False, is_special=True)
        yield from text_between(done, None)

    def cut_text(self, row: PreviewRow) -> str:
        """Returns the start of what did not fit. An image counts as one token of that."""
        count = _CUT_TOKENS_SHOWN
        for place, _ in self.task.images.places(row.cut_ids, row.images):
            count += (place.stop - place.start - 1) * (place.start < count)
        ids = as_tokens(row.cut_ids[:count])
        spans = self.spans(row, TokenSequence(ids, np.zeros(len(ids), bool)))
        return "".join(span.text for span in spans) + "..." * (len(row.cut_ids) > count)

    def as_json(self, row: PreviewRow) -> Iterator[dict[str, Any]]:
        """Yields a line for each of the row's sequences. Its ids are those that the stock processor gives."""
        for number, sequence in enumerate(row.sequences):
            ids = [self.task.processor.token_id if token < 0 else token for token in sequence.ids.tolist()]
            labels = np.where(sequence.labelled, sequence.ids, UNLABELLED).tolist()
            labels = sequence.targets.tolist() if len(sequence.token_types) else labels
            item = {"item": row.item} if row.item else {}
            line: dict[str, Any] = {"file": row.file, "line": row.line, **item, "input_ids": ids, "labels": labels}
            if row.sequence_names:
                line["role"] = row.sequence_names[number]
            for place, image in self.task.images.places(sequence.ids, row.images):
                about = {"name": image.name, "size": [*image.size], "start": place.start}
                line.setdefault("images", []).append(about | {"tokens": self.task.images.cost(image)})
            yield line

    def _row(self, file: str, line: int, encoded: EncodedRow | UserError | Remark, untrained: str | None) -> PreviewRow:
        if not isinstance(encoded, EncodedRow):
            note = encoded.text if isinstance(encoded, Remark) else f"skipped as bad: {encoded.error}"
            return PreviewRow(file, line, [], [note], [])
        if untrained:
            return PreviewRow(file, line, [], [untrained], [])
        targets = [each for sequence in encoded.sequences for each in sequence.targets.tolist() if each >= 0]
        names = [self._label_names[each] for each in targets] if self._label_names else [*map(str, targets)]
        notes = sorted(each.describe() for each in encoded.shortfalls)
        if encoded.images and not TOO_LONG.isdisjoint(encoded.shortfalls):
            notes.append(self.task.images.about_cost(encoded.images)[1])
        if encoded.left_out_keys:
            notes.append(f"left out: {', '.join(encoded.left_out_keys)}")
        if encoded.has_weight and encoded.sequences:
            notes.append(f"weight: {encoded.sequences[0].weight:g}")
        objective = self.task.objective
        roles = objective.sequence_names(encoded.sequences) if objective and encoded.sequences else []
        if names and not roles:
            notes.append(f"targets: {' '.join(names)}")
        return PreviewRow(file, line, encoded.sequences, notes, encoded.cut_ids, roles, images=encoded.images)


def print_json(preview: Preview, rows: int | None) -> None:
    for row in preview.rows(rows):
        if row.notes:
            show(f"{row.place}: {'; '.join(row.notes)}", "yellow")
        for line in preview.as_json(row):
            print(json.dumps(line))


def print_text(preview: Preview, rows: int) -> None:
    screen = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    has_colour = screen.is_terminal and not screen.no_color and not screen.is_dumb_terminal

    def put(text: Text) -> None:
        # A character that the terminal cannot show is printed as an escape sequence.
        screen.print(
            text if screen.encoding.startswith("utf") else text.plain.encode("ascii", "backslashreplace").decode()
        )

    put(Text.assemble("Trained tokens are ", ("green", "green") if has_colour else "in [[double brackets]]", "."))
    for row in preview.rows(rows):
        sizes = [f"{len(each.ids):,} tokens, {each.labelled.sum():,} trained" for each in row.sequences]
        put(Text(printable(f"\n{row.place}: {'; '.join([*sizes, *row.notes])}"), "bold"))
        for number, sequence in enumerate(row.sequences, start=1):
            if row.sequence_names:
                put(Text(f"-- {row.sequence_names[number - 1]}", "bold"))
            elif len(row.sequences) > 1:
                put(Text(f"-- sequence {number} of {len(row.sequences)}", "bold"))
            put(_marked(preview.spans(row, sequence), has_colour))
        if row.cut_ids:
            put(Text(printable(f"-- cut from here: {preview.cut_text(row)}"), "red"))


def _marked(of_sequence: Iterator[TextSpan], has_colour: bool) -> Text:
    text = Text()
    for is_trained, spans in groupby(of_sequence, key=lambda span: span.is_trained):
        opening, closing = ("[[", "]]") if is_trained and not has_colour else ("", "")
        style = "green" if is_trained else "dim"
        text.append(opening)
        for span in spans:
            text.append(printable(span.text), f"{style} reverse" if span.is_special else style)
        text.append(closing)
    return text


class _UntrainedRows:
    """Says why a row is not trained, if the row alone does not. All rows are split only once a late one is shown."""

    def __init__(self, opener: Opener, task: Task) -> None:
        self._opener, self._task = opener, task

    def reason(self, position: int, place: _Place) -> str | None:
        return (self._of_first_rows if position < _ROWS_SPLIT else self._of_all_rows).get(place)

    @cached_property
    def _of_first_rows(self) -> dict[_Place, str]:
        # The first rows may all be evaluated, and leave nothing to train.
        with suppress(ConfigError):
            return self._reasons(_ROWS_SPLIT)
        return self._of_all_rows

    @cached_property
    def _of_all_rows(self) -> dict[_Place, str]:
        return self._reasons(None)

    def _reasons(self, first: int | None) -> dict[_Place, str]:
        by_reason = self._opener.untrained_rows(self._task, first).items()
        return {
            (each.part or 0, each.file, each.line, each.item): reason
            for reason, rows in by_reason
            for each in rows.examples()
        }
