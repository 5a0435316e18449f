"""Tables and progress bars for Jupyter. They are plain HTML, so they need no widgets and stay in a saved notebook."""

import html
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

_REDRAW_SECONDS = 0.2
_CELL_STYLE = "text-align: left; vertical-align: top; white-space: pre-wrap"


class Markup(str):
    """Text that is HTML already. Any other text in a table is escaped."""


class ShownList(list[T]):
    """A list that Jupyter shows as HTML. In every other way, also when it is copied or pickled, it is a plain list."""

    def __init__(self, items: Iterable[T], as_html: Callable[[], str]) -> None:
        super().__init__(items)
        self._repr_html_ = as_html

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def html_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        texts = (cell if isinstance(cell, Markup) else html.escape(str(cell)) for cell in cells)
        return "<tr>" + "".join(f'<{tag} style="{_CELL_STYLE}">{text}</{tag}>' for text in texts) + "</tr>"

    # These classes keep MathJax from reading the text between two dollar signs as a formula.
    lines = [line("th", header), *(line("td", row) for row in rows)]
    return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(lines)}</table>'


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
