"""One way of reading a table, and the flags with which the user chooses one."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.config.schema.task import COLUMNS, TEXT_GENERATION
from llmfoundry.data.images.image import images_of
from llmfoundry.data.rows.formats import read_row
from llmfoundry.data.rows.keys import IMAGE_KEYS
from llmfoundry.data.rows.preferences import read_pair, read_rated
from llmfoundry.starter.table import Column, Table

SINGLE_LABEL, MULTI_LABEL, ENTITIES, ANSWERING, SUMMARIZATION, TRANSLATION = COLUMNS


def _read_prompt(row: object, config: FormatConfig) -> tuple[Any, list[str]]:
    # This imports torch, which the other readers do without.
    from llmfoundry.objectives.rl.prompts import read_prompt

    return read_prompt(row, config)


READERS: dict[str, Callable[[object, FormatConfig], tuple[Any, list[str]]]] = {
    "sft": read_row,
    "dpo": read_pair,
    "kto": read_rated,
    "grpo": _read_prompt,
}
"""For each objective, what returns a row's example and the keys that it leaves out."""

Picks = dict[str, str | list[str]]
"""A value of `dataset.columns`."""


@dataclass(frozen=True)
class Reading:
    task: str
    columns: Picks = field(default_factory=dict)
    """Empty if the rows are read as they are."""

    objective: str = "sft"
    languages: tuple[str, ...] = ()
    """Those of the source and the target of a translation, if they are known."""

    def __str__(self) -> str:
        columns = ", ".join(f"{key}: {' + '.join(names_of(picked))}" for key, picked in self.columns.items())
        return f"{self.task if self.objective == 'sft' else self.objective} ({columns})"

    @property
    def names(self) -> set[str]:
        return {name for picked in self.columns.values() for name in names_of(picked)}

    @property
    def is_of_documents(self) -> bool:
        return self.task == TEXT_GENERATION and "text" in self.columns

    def has_images_in(self, table: Table) -> bool:
        if self.task != TEXT_GENERATION or self.columns.keys() & IMAGE_KEYS:
            return self.task == TEXT_GENERATION
        read = table.readable(READERS[self.objective], FormatConfig(columns=self.columns or None), only_sample=True)
        return any(images_of(example) for example, _ in read)

    def left_out_of(self, table: Table) -> list[Column]:
        """Returns the columns that the model never sees. A mapping that is used in part is told by its other parts."""
        if not self.columns:
            read = table.readable(READERS[self.objective], FormatConfig(), only_sample=True)
            keys = {key for _, left_out in read for key in left_out}
            return [each for each in table.columns if repr(each.name) in keys]
        roots = {name.partition(".")[0] for name in self.names}
        unused = [each for each in table.columns if each.name not in self.names | roots]
        return [each for each in unused if not each.parent or each.parent in roots - self.names]


@dataclass(frozen=True)
class Wishes:
    """What the user's flags have settled."""

    task: str | None = None
    objective: str | None = None
    columns: Picks = field(default_factory=dict)
    labels: Sequence[str] = ()
    model: str | None = None
    encoding: str | None = None

    def allow(self, reading: Reading) -> bool:
        is_picked = Reading("", self.columns).names <= reading.names | {name.split(".")[0] for name in reading.names}
        return self.task in (None, reading.task) and self.objective in (None, reading.objective) and is_picked

    def flags_beyond(self, given: "Wishes") -> str:
        flags = [
            f"--{key} {getattr(self, key)}"
            for key in ("task", "objective")
            if getattr(self, key) != getattr(given, key)
        ]
        picks = [(key, picked) for key, picked in self.columns.items() if key not in given.columns]
        flags += (f"--column {shlex.quote(f'{key}={name}')}" for key, picked in picks for name in names_of(picked))
        return " ".join(flags)


def names_of(picked: str | list[str]) -> list[str]:
    return [picked] if isinstance(picked, str) else picked
