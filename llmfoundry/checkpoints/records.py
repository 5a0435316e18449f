"""Writes `metrics.jsonl` and the ledger, which lists the rows that each step trained on.

A line is flushed when its step ends, and a resume drops the lines that are later than its checkpoint.
"""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from llmfoundry.data.steps import Example
from llmfoundry.distributed.world import World
from llmfoundry.utils import files
from llmfoundry.utils.exceptions import RunFolderError

METRICS = "metrics.jsonl"
PREDICTIONS = "predictions.jsonl"
SAMPLES = "samples.jsonl"
LEDGER = "ledger"

Listener = Callable[[dict[str, Any]], object]
"""Gets each line of the metrics, and after an evaluation its `step` with its `samples`."""


def only_for_metrics(listener: Listener) -> Listener:
    return lambda line: None if "samples" in line else listener(line)


class Records:
    def __init__(self, run_folder: Path, world: World, keeps_ledger: bool, listeners: Sequence[Listener] = ()) -> None:
        self._listeners = listeners
        self._metrics = run_folder / METRICS if world.is_main else None
        self._ledger = run_folder / LEDGER / f"rank{world.rank}.jsonl" if keeps_ledger else None
        for file in filter(None, (self._metrics, self._ledger)):
            file.parent.mkdir(exist_ok=True)
            file.touch()

    def add_metrics(self, line: Mapping[str, Any]) -> None:
        _append(self._metrics, [line])
        for listener in self._listeners:
            listener(dict(line))

    def add_samples(self, lines: Sequence[Mapping[str, Any]]) -> None:
        _append(self._metrics and self._metrics.with_name(SAMPLES), lines)
        for listener in self._listeners:
            listener({"step": lines[0]["step"], "samples": lines})

    def add_examples(self, step: int, examples: Sequence[Example]) -> None:
        started = (example for example in examples if not example.is_continuation)
        _append(self._ledger, ({"step": step, **each.origin} for each in started))

    def set_predictions(self, lines: Iterable[Mapping[str, Any]]) -> None:
        if self._metrics:
            files.remove(file := self._metrics.with_name(PREDICTIONS))
            _append(file, lines)

    def flush_to_disk(self) -> None:
        for file in filter(None, (self._metrics, self._ledger)):
            files.flush_to_disk(file)


def read_records(file: Path) -> list[dict[str, Any]]:
    """Returns the complete lines of a file that a run may still be writing."""
    lines = file.read_bytes().splitlines(keepends=True) if file.exists() else []
    return [json.loads(line) for line in lines if _parse_if_complete(line)]


def rewind_records(run_folder: Path, step: int, repeated_evaluation: str | None = None) -> None:
    """Drops every line after `step`, also from the ledgers of ranks that no longer exist.

    `repeated_evaluation` is the label of an evaluation at `step` that the resumed run will make again.
    """
    for file in (*run_folder.glob(METRICS), *run_folder.glob(SAMPLES), *run_folder.glob(f"{LEDGER}/rank*.jsonl")):
        kept = 0
        with file.open("rb") as stream:
            for line in stream:
                found = _parse_if_complete(line)
                if (
                    not found
                    or found["step"] > step
                    or (found["step"], found.get("eval", "")) == (step, repeated_evaluation)
                ):
                    break
                kept += len(line)
        os.truncate(file, kept)


def _parse_if_complete(line: bytes) -> dict[str, Any] | None:
    try:
        return json.loads(line) if line.endswith(b"\n") else None
    except ValueError:
        return None


def _append(file: Path | None, lines: Iterable[Mapping[str, Any]]) -> None:
    if file is None:
        return
    try:
        with file.open("a") as stream:
            stream.write("".join(json.dumps(line) + "\n" for line in lines))
    except OSError as error:
        advice = "Once that is fixed, continue with autoresume: true."
        raise RunFolderError(f"Cannot write it: {error.strerror}. {advice}").at(str(file)) from None
