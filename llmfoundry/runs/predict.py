"""Labels rows with a classifier, a tagger or an answerer, in their order and a part of them at a time."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from llmfoundry.config import Config
from llmfoundry.config.schema.data import names_in
from llmfoundry.data.batch.steps import TokenSequence
from llmfoundry.data.readers.cells import decode_cell_if_possible
from llmfoundry.data.readers.reader import UNDECODED, Remark, format_suffix, parsed
from llmfoundry.data.readers.sources import errors_for_command, for_command, open_source
from llmfoundry.data.readers.text import read_text_lines
from llmfoundry.data.rows.keys import Columns, is_empty, pick_columns
from llmfoundry.data.rows.preprocessing import find_preprocessor, preprocess, run_code_file
from llmfoundry.distributed.world import planned_world
from llmfoundry.engines.choice import choose_optimizations
from llmfoundry.engines.device_check import fall_back_on_faults
from llmfoundry.models.optimize import optimize_for_use
from llmfoundry.runs.pretrained import Model, computing_in, load_for_use
from llmfoundry.runs.user_files import FILE_FLAGS, UserFile, as_file
from llmfoundry.tasks import TASKS
from llmfoundry.tasks.heads import HeadTask, Inputs, Query
from llmfoundry.utils.exceptions import (
    ConfigError,
    InvalidCellError,
    MissingColumnError,
    UserError,
    listed,
    raise_together,
)
from llmfoundry.utils.key_names import user_key
from llmfoundry.utils.terminal import counting, log
from llmfoundry.utils.words import counted

# So many batches of rows are sorted together, which is all that is held in memory.
_BATCHES_SORTED = 32
# A batch whose sequences are longer than this has fewer of them.
_TOKENS_PER_SEQUENCE = 128
_BAD_ROWS_SHOWN = 20

Row = Mapping[str, Any]


@dataclass(frozen=True)
class GivenRows:
    name: str
    """Stands for the file in messages."""

    read: Callable[[], Iterable[tuple[int, object]]]
    """Yields each row with its line. It is called twice, since all rows are checked before any is labelled."""


def predict(model: Model, rows: GivenRows, columns: Mapping[str, str], batch_size: int) -> Iterator[dict[str, Any]]:
    """Yields each row with its prediction added. `columns` replaces the model's own names for its inputs."""
    config = model.config()
    reader, task = _InputReader(config, columns), model.tuned_task(config)
    assert isinstance(task, HeadTask)
    count = reader.check(rows)
    labeller, limit = _Labeller(model, task, batch_size), task.config.first_dataset.max_seq_len or 0
    remaining, shortfalls = (row for _, row in rows.read() if not isinstance(row, Remark)), Counter[str]()
    with counting("Labelling", "rows", count) as advance:
        while part := [*map(reader.as_row, islice(remaining, _BATCHES_SORTED * batch_size))]:
            queries = [task.query(reader.inputs_of(row), limit) for row in part]
            for row, query, logits in zip(part, queries, labeller.logits(queries), strict=True):
                shortfalls.update(cut=query.is_cut and bool(logits), unread=not logits)
                yield _with_prediction(row, query.answer(logits) if logits else dict.fromkeys(task.PREDICTED))
            advance(len(part))
    if cut := shortfalls["cut"]:
        log.warning(f"Only the first {limit:,} tokens were read of {counted(cut, 'row')}, as in training.")
    if unread := shortfalls["unread"]:
        reason = "the text is empty, or a question leaves no room for its context"
        log.warning(f"The prediction is null for {counted(unread, 'row')}, in which {reason}.")


def rows_of_file(file: UserFile, config: Config, columns: Mapping[str, str]) -> GivenRows:
    """A .txt file has a text on each line, and other files are read as the training data was."""
    name = str(file.path)
    if file.path.is_dir():
        raise ConfigError("--file", f"{name} is a folder. Name one file.")

    def read() -> Iterator[tuple[int, object]]:
        with errors_for_command(FILE_FLAGS):
            if format_suffix(name) == ".txt" and not file.sheet:
                lines = enumerate(read_text_lines(name, file.encoding), start=1)
                yield from ((line, text) for line, text in lines if text.strip())
                return
            # The names only help to find a table's header.
            names = [*columns.values(), *names_in(config.first_dataset.columns or {}), *_task_of(config).INPUTS]
            for _, line, row in open_source(as_file(config, file).with_changes({"keep_totals": True}), names).rows():
                try:
                    yield line, row if isinstance(row, Remark) else parsed(row)
                except UserError as error:
                    yield line, error

    return GivenRows(name, read)


class _InputReader:
    """Finds what the model reads in a row, which needs no label."""

    def __init__(self, config: Config, columns: Mapping[str, str]) -> None:
        keys, dataset = _task_of(config).INPUTS, config.first_dataset
        if unknown := columns.keys() - keys:
            raise ConfigError("--column", f"this model reads {listed(keys)}, not {listed(unknown)}.")
        # A tagger reads either words or a text.
        self._needs_all = "tokens" not in keys
        trained: Columns = dataset.columns or {}
        self._places = {
            key: [columns[key]] if key in columns else [trained.get(key, key), key]
            for key in (keys if self._needs_all else columns or keys)
        }
        self._function, self._unprocessed = None, 0
        if dataset.preprocessing_fn and not columns:
            for path in config.code_paths:
                run_code_file(path)
            self._function = find_preprocessor(dataset.preprocessing_fn, dataset.preprocessing_setup)

    def check(self, rows: GivenRows) -> int:
        """Returns the number of rows, or raises the errors of the first few that are bad."""
        count, bad_rows = 0, list[UserError]()
        for line, row in rows.read():
            if isinstance(row, Remark):
                log.warning(f"{rows.name}:{line}: {for_command(row.text, FILE_FLAGS)}")
                continue
            count += 1
            try:
                self.inputs_of(self.as_row(row))
            except UserError as error:
                bad_rows.append(error.at(rows.name, line))
                if len(bad_rows) == _BAD_ROWS_SHOWN:
                    break
        with errors_for_command(FILE_FLAGS):
            raise_together(bad_rows)
        if self._unprocessed:
            rows_left = counted(self._unprocessed, "row")
            fact = f"Training rows went through preprocessing_fn, which makes no example of {rows_left} here."
            log.warning(f"{fact} Those are read as they stand, so write them as it did.")
        return count

    def as_row(self, given: object) -> Row:
        """A text, or a tagger's list of words, is a row with one column."""
        if isinstance(given, UserError):
            raise given
        if isinstance(given, Mapping):
            return given
        if (key := "tokens" if isinstance(given, list) else "text") not in self._places:
            raise UserError(f"This model needs rows with the keys {listed(self._places)}.")
        return {str(self._places[key][-1]): given}

    def inputs_of(self, row: Row) -> Inputs:
        if not self._function:
            return self._inputs_in(row)
        made, *others = preprocess(self._function, _WithAnyLabel(row))
        with suppress(UserError):
            if isinstance(made, dict) and not others:
                return self._inputs_in(made)
        self._unprocessed += 1
        try:
            return self._inputs_in(row)
        except MissingColumnError as error:
            raise made if isinstance(made, UserError) else error from None

    def _inputs_in(self, row: Row) -> Inputs:
        found = {key: _input_in(row, key, places) for key, places in self._places.items()}
        missing = [key for key, value in found.items() if value is None]
        if missing and (self._needs_all or len(missing) == len(found)):
            key = missing[0 if self._needs_all else -1]
            column, *_ = names_in({key: self._places[key][0]})
            raise MissingColumnError(column, row, f"{user_key('--column')}, as in {key}=NAME")
        return {key: value for key, value in found.items() if value is not None}


class _WithAnyLabel(dict[str, Any]):
    """`preprocessing_fn` was written for rows with labels. It may pass a missing one on, but cannot make it text."""

    def __missing__(self, key: str) -> object:
        return _Missing(key)


@dataclass(frozen=True)
class _Missing:
    key: str

    def __str__(self) -> str:
        raise KeyError(self.key)


class _Labeller:
    def __init__(self, model: Model, task: HeadTask, batch_size: int) -> None:
        world = planned_world(1)
        self._module, self._precision = load_for_use(model, task, world.device)
        fall_back_on_faults(task, world, self._precision)
        optimize_for_use(self._module, choose_optimizations(task, world, self._precision))
        self._layout, self._device, self._batch_size = task.layout, world.device, batch_size

    def logits(self, queries: Sequence[Query]) -> Iterator[list[Tensor]]:
        """Yields the logits of each query's sequences. Sequences of like length share a batch, so few are padded."""
        sequences = [each for query in queries for each in query.sequences]
        waiting = sorted(range(len(sequences)), key=lambda number: -len(sequences[number].ids))
        found: dict[int, Tensor] = {}
        while waiting:
            fitting = self._batch_size * _TOKENS_PER_SEQUENCE // len(sequences[waiting[0]].ids)
            size = max(1, min(self._batch_size, fitting))
            batch, waiting = waiting[:size], waiting[size:]
            found.update(zip(batch, self._forward([sequences[number] for number in batch]), strict=True))
        in_order = (found[number] for number in range(len(sequences)))
        return ([*islice(in_order, len(query.sequences))] for query in queries)

    def _forward(self, sequences: Sequence[TokenSequence]) -> Tensor:
        batch: Any = self._layout.collate(sequences).to(self._device)
        with torch.no_grad(), computing_in(self._precision, self._device):
            return self._module.logits_of(batch).cpu()


def _task_of(config: Config) -> type[HeadTask]:
    if not issubclass(task := TASKS[config.task.name], HeadTask):
        advice = f"Use {user_key('`llmfoundry generate`')}."
        raise ConfigError("", f"A model for {config.task.name} writes text, and gives no labels. {advice}")
    return task


def _input_in(row: Row, key: str, places: Sequence[str | list[str]]) -> str | list[str] | None:
    """Returns the cell at the first of `places` that the row has. A missing value is an empty text."""
    for place in places:
        # Only a model that was not trained on pairs does without a second text.
        if place == "text_pair" != places[0] and place not in row:
            break
        with suppress(MissingColumnError):
            cells = pick_columns(row, {key: place})
            value, column = cells[key], cells.written_name(key)
            is_split = key == "tokens" and isinstance(words := decode_cell_if_possible(value), list)
            texts = words if is_split else [value] if isinstance(value, str) or not is_empty(value) else [""]
            if not all(isinstance(each, str) and not UNDECODED.search(each) for each in texts):
                raise InvalidCellError(column, "must be a list of words" if is_split else "must be Unicode text")
            return texts if is_split else texts[0]
    return None


def _with_prediction(row: Row, predicted: Mapping[str, Any]) -> dict[str, Any]:
    """A column that has the name of one of ours, such as `entities`, is kept as `input_entities`."""

    def kept_as(key: str) -> str:
        name = key
        while name in predicted or (name != key and name in row):
            name = f"input_{name}"
        return name

    return {kept_as(key): value for key, value in row.items()} | dict(predicted)
