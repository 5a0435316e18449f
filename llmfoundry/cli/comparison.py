"""Prints what `eval` found."""

from rich import box
from rich.console import Console
from rich.table import Table

from llmfoundry.runs.comparing import EXAMPLE_COLUMNS, FIGURE_COLUMNS, Comparison
from llmfoundry.utils.terminal import printable

_CHARACTERS_SHOWN = 400


def print_comparison(comparison: Comparison, examples: int) -> None:
    screen = Console(markup=False, highlight=False, emoji=False)

    def shown(value: object) -> str:
        text = printable(str(value))
        if len(text) > _CHARACTERS_SHOWN:
            text = text[:_CHARACTERS_SHOWN] + "..."
        return text.encode(screen.encoding, "backslashreplace").decode(screen.encoding)

    figures = Table(shown(comparison.title), *FIGURE_COLUMNS, box=box.SIMPLE_HEAD)
    for cells in comparison.figure_rows():
        figures.add_row(*cells)
    screen.print(figures)
    screen.print(comparison.note + "\n")
    for row in comparison.rows[:examples]:
        screen.print(shown(f"{row['file']}:{row['line']}"), style="bold")
        screen.print(shown(row["prompt"]))
        sides = Table(box=box.SIMPLE_HEAD, expand=True)
        for name in EXAMPLE_COLUMNS:
            sides.add_column(name, ratio=1, overflow="fold")
        sides.add_row(*(shown(row[name]) for name in EXAMPLE_COLUMNS))
        screen.print(sides)
