"""Prints what `eval` found."""

from rich import box
from rich.console import Console
from rich.table import Table

from llmfoundry.runs.comparing import Comparison
from llmfoundry.utils.terminal import printable

_CHARACTERS_SHOWN = 400
_COLUMNS = "reference", "base", "tuned"


def print_comparison(comparison: Comparison, examples: int) -> None:
    screen = Console(markup=False, highlight=False, emoji=False)

    def shown(value: object) -> str:
        text = printable(str(value))
        if len(text) > _CHARACTERS_SHOWN:
            text = text[:_CHARACTERS_SHOWN] + "..."
        return text.encode(screen.encoding, "backslashreplace").decode(screen.encoding)

    figures = Table(shown(f"{comparison.label}, {len(comparison.rows):,} rows"), "base", "tuned", box=box.SIMPLE_HEAD)
    for name in (each for each in comparison.tuned if each != "examples"):
        figures.add_row(name.replace("_", " "), f"{comparison.base[name]:.4f}", f"{comparison.tuned[name]:.4f}")
    screen.print(figures)
    for row in comparison.rows[:examples]:
        screen.print(shown(f"{row['file']}:{row['line']}"), style="bold")
        screen.print(shown(row["prompt"]))
        sides = Table(box=box.SIMPLE_HEAD, expand=True)
        for name in _COLUMNS:
            sides.add_column(name, ratio=1, overflow="fold")
        sides.add_row(*(shown(row[name]) for name in _COLUMNS))
        screen.print(sides)
