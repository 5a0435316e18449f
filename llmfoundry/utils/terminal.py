"""What the user sees: logs, progress and errors on standard error, and tables and progress bars in Jupyter.

The latter are plain HTML, so they need no widgets and stay in a saved notebook.
"""

import html
import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from rich.console import Console

from llmfoundry.utils.exceptions import BaseContextualError, TrainingInterruptedError, UserError
from llmfoundry.utils.secrets import redact

T = TypeVar("T")

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
log = logging.getLogger("llmfoundry")

_REDRAW_SECONDS = 0.2
# These would reorder the rest of a line. Scripts that run from right to left do so without them.
_DIRECTION_CONTROLS = r"\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"
_CONTROL_CHARACTERS = re.compile(rf"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff{_DIRECTION_CONTROLS}]")
_CELL_STYLE = "text-align: left; vertical-align: top; white-space: pre-wrap"
_WAIT_FOR_PRINT_SECONDS = 2
_WAIT_FOR_LAUNCHER_SECONDS = 12


def show(text: str, style: str | None = None) -> None:
    console.print(printable(redact(text, for_terminal=True)), style=style)


def printable(text: str) -> str:
    """Escapes control characters, so that escape codes in a user's file never reach the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def start_logging(is_main: bool) -> None:
    """Sets up logging so that only the main rank prints anything below an error. A caller's own level stays."""
    log.setLevel((log.level or logging.INFO) if is_main else logging.ERROR)
    if not log.handlers:
        log.addHandler(_ConsoleHandler())
        log.propagate = False


def report_error(error: BaseContextualError) -> int:
    """Prints `error`, once on each node, and returns the exit status that goes with it."""
    # torchrun ends all ranks when the first exits, which must be the one that has printed.
    is_follower = os.environ.get("LOCAL_RANK", "0") != "0" and "TORCHELASTIC_RUN_ID" in os.environ
    if isinstance(error, TrainingInterruptedError):
        if is_follower:
            time.sleep(_WAIT_FOR_PRINT_SECONDS)
        else:
            show(str(error), "yellow")
        return 128 + error.signal_number
    if is_follower:
        # If torchrun has not ended this rank after the wait, no other rank had the error, so it is printed here.
        time.sleep(_WAIT_FOR_LAUNCHER_SECONDS)
    show(f"error: {error}", "red")
    return 2 if isinstance(error, UserError) else 1


def counting(label: str, unit: str, total: int | None = None) -> AbstractContextManager[Callable[[int], None]]:
    """Shows a temporary progress bar on a terminal or in a notebook, and yields the function that advances it."""
    return (_counting_in_a_notebook if console.is_jupyter else _counting_on_a_terminal)(label, unit, total)


def html_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        texts = (cell if isinstance(cell, Markup) else html.escape(str(cell)) for cell in cells)
        return "<tr>" + "".join(f'<{tag} style="{_CELL_STYLE}">{text}</{tag}>' for text in texts) + "</tr>"

    # These classes keep MathJax from reading the text between two dollar signs as a formula.
    lines = [line("th", header), *(line("td", row) for row in rows)]
    return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(lines)}</table>'


class Markup(str):
    """Text that is HTML already. Any other text in a table is escaped."""


class ShownList(list[T]):
    """A list that Jupyter shows as HTML. In every other way, also when it is copied or pickled, it is a plain list."""

    def __init__(self, items: Iterable[T], as_html: Callable[[], str]) -> None:
        super().__init__(items)
        self._repr_html_ = as_html

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class NotebookBar:
    """A progress bar that redraws one output of the running cell."""

    def __init__(self, is_transient: bool = False) -> None:
        self._is_transient, self._drawn = is_transient, time.monotonic()
        self._output: Any = None
        self._content: dict[str, str] = {}

    def finish(self) -> None:
        if self._is_transient:
            self._content = {"text/html": "", "text/plain": ""}
        if self._output or (self._content and not self._is_transient):
            self._draw()

    def update(self, done: int, total: int | None, text: str) -> None:
        value = f' value="{done}" max="{total}"' if total else ""
        self._content = {"text/html": f"<progress{value}></progress> {html.escape(text)}", "text/plain": text}
        if time.monotonic() - self._drawn > _REDRAW_SECONDS:
            self._draw()

    def _draw(self) -> None:
        from IPython.display import display

        if self._output:
            self._output.update(self._content, raw=True)
        else:
            self._output = display(self._content, raw=True, display_id=True)
        self._drawn = time.monotonic()


@contextmanager
def _counting_in_a_notebook(label: str, unit: str, total: int | None) -> Iterator[Callable[[int], None]]:
    bar, count = NotebookBar(is_transient=True), 0

    def advance(more: int) -> None:
        nonlocal count
        count += more
        bar.update(count, total, f"{label}: {count:,} {unit}")

    try:
        yield advance
    finally:
        bar.finish()


@contextmanager
def _counting_on_a_terminal(label: str, unit: str, total: int | None) -> Iterator[Callable[[int], None]]:
    from rich.progress import BarColumn, Progress, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), f"{{task.completed:,.0f}} {unit}"
    is_shown = console.is_terminal and log.isEnabledFor(logging.INFO)
    # No thread redraws the bar, because worker processes are forked while it is shown.
    bar = Progress(*columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False)
    task, count, drawn = bar.add_task(printable(label), total=total), 0, time.monotonic()

    def advance(more: int) -> None:
        nonlocal count, drawn
        count += more
        if is_shown and time.monotonic() - drawn > _REDRAW_SECONDS:
            bar.update(task, completed=count, refresh=True)
            drawn = time.monotonic()

    with bar if is_shown else nullcontext():
        yield advance


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            show(f"warning: {record.getMessage()}", "yellow")
        else:
            show(record.getMessage())


def _redacted(record: logging.LogRecord) -> bool:
    """A caller's own handlers get the records too."""
    record.msg, record.args = redact(record.getMessage(), for_terminal=True), None
    return True


log.addFilter(_redacted)
