"""Writes a run's metrics, samples, rollouts and predictions, and its ledger of the rows that each step trained on.

A line is flushed when its step ends, and a resume drops the lines that are later than its checkpoint.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from llmfoundry.data.batch.steps import Example
from llmfoundry.distributed.world import World
from llmfoundry.storage import folders
from llmfoundry.utils.exceptions import RunFolderError
from llmfoundry.utils.secrets import with_variables

METRICS = "metrics.jsonl"
PREDICTIONS = "predictions.jsonl"
SAMPLES = "samples.jsonl"
ROLLOUTS = "rollouts.jsonl"
LEDGER = "ledger"
LEDGER_FILE = r"rank\d+\.jsonl"


class Records:
    """Each rank adds its own examples. Only the main rank may add the rest."""

    def __init__(self, run_folder: Path, world: World, keeps_ledger: bool) -> None:
        self._folder = run_folder
        # Ranks that split their micro-batches have the same examples, so only the first of them lists those.
        keeps_ledger = keeps_ledger and world.context.rank == 0
        self._ledger = run_folder / LEDGER / f"rank{world.rank}.jsonl" if keeps_ledger else None
        self._files = [file for file in (run_folder / METRICS if world.is_main else None, self._ledger) if file]
        for file in self._files:
            with _writing(file):
                file.parent.mkdir(exist_ok=True)
                file.touch()

    def add_metrics(self, line: Mapping[str, Any]) -> None:
        _append(self._folder / METRICS, [line])

    def add_samples(self, lines: Sequence[Mapping[str, Any]]) -> None:
        _append_rows(self._folder / SAMPLES, lines)

    def add_rollouts(self, lines: Sequence[Mapping[str, Any]]) -> None:
        _append_rows(self._folder / ROLLOUTS, lines)

    def set_rollouts(self, lines: Sequence[Mapping[str, Any]]) -> None:
        _replace_rows(self._folder / ROLLOUTS, lines)

    def rollouts(self) -> list[dict[str, Any]]:
        return read_records(self._folder / ROLLOUTS)

    def size_of_rollouts(self) -> int:
        return file.stat().st_size if (file := self._folder / ROLLOUTS).exists() else 0

    def add_examples(self, step: int, examples: Sequence[Example]) -> None:
        if self._ledger:
            _append(self._ledger, ({"step": step, **each.origin} for each in examples if not each.is_continuation))

    def set_predictions(self, lines: Sequence[Mapping[str, Any]]) -> None:
        _replace_rows(self._folder / PREDICTIONS, lines)

    def flush_to_disk(self) -> None:
        for file in self._files:
            with _writing(file):
                folders.flush_to_disk(file)


def strict_json(value: Any) -> str:
    """Writes null for a number that is not finite, since most readers of JSON refuse Python's `NaN`."""
    try:
        return json.dumps(value, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))


def read_records(file: Path) -> list[dict[str, Any]]:
    """Returns the intact lines of a file that a run may still be writing."""
    lines = file.read_bytes().splitlines(keepends=True) if file.exists() else []
    return list(filter(None, map(_parse_if_intact, lines)))


def rewind_records(run_folder: Path, step: int, repeated_evaluation: str | None = None) -> None:
    """Drops every line after `step`, also from the ledgers of ranks that no longer exist.

    `repeated_evaluation` is the label of an evaluation at `step` that the resumed run will make again. A damaged line
    does not cost those after it.
    """

    def is_kept(record: Mapping[str, Any]) -> bool:
        return record["step"] <= step and (record["step"], record.get("eval", "")) != (step, repeated_evaluation)

    ledgers = (file for file in run_folder.glob(f"{LEDGER}/*") if re.fullmatch(LEDGER_FILE, file.name))
    for file in (*run_folder.glob(METRICS), *run_folder.glob(SAMPLES), *run_folder.glob(ROLLOUTS), *ledgers):
        kept = 0
        with file.open("rb") as stream:
            for line in stream:
                if (record := _parse_if_intact(line)) and is_kept(record):
                    kept = stream.tell()
        os.truncate(file, kept)


def _parse_if_intact(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError, KeyError, TypeError):
        if line.endswith(b"\n") and isinstance((record := json.loads(line))["step"], int):
            return record
    return None


def _append(file: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    with _writing(file), file.open("a") as stream:
        stream.write(_as_text(lines))


def _append_rows(file: Path, lines: Sequence[Mapping[str, Any]]) -> None:
    """The lines quote the user's rows, so the file is no more readable than those."""
    with _writing(file):
        file.touch()
        folders.restrict_like(file, _sources(lines))
    _append(file, lines)


def _replace_rows(file: Path, lines: Sequence[Mapping[str, Any]]) -> None:
    with _writing(file):
        folders.write_whole(file, _as_text(lines).encode(), _sources(lines))


def _sources(lines: Iterable[Mapping[str, Any]]) -> list[str]:
    return [*map(with_variables, {line["file"] for line in lines})]


def _as_text(lines: Iterable[Mapping[str, Any]]) -> str:
    return "".join(strict_json(line) + "\n" for line in lines)


@contextmanager
def _writing(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "Once that is fixed, continue with autoresume: true."
        raise RunFolderError(f"Cannot write it: {error.strerror}. {advice}").at(str(file)) from None
