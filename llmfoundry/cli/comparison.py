"""Prints what `eval` found."""

from rich import box
from rich.console import Console
from rich.table import Table

from llmfoundry.runs.comparing import Comparison
from llmfoundry.runs.uncertainty import MOST_BLOCKS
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

    title = shown(f"{comparison.label}, {len(comparison.rows):,} rows")
    figures = Table(title, "base", "tuned", "difference", "95% interval", box=box.SIMPLE_HEAD)
    for name, difference in comparison.difference.items():
        if name == "exact" and "exact_match" in comparison.difference:
            continue
        value, low, high = (difference[key] for key in ("value", "low", "high"))
        both = (f"{side[name]:.4f}" for side in (comparison.base, comparison.tuned))
        interval = "" if low is None else f"{low:+.4g} to {high:+.4g}"
        figures.add_row(name.replace("_", " "), *both, f"{value:+.4f}", interval)
    screen.print(figures)
    note = "A difference whose interval includes 0 may be noise."
    if len(comparison.rows) < MOST_BLOCKS:
        note += " With so few rows, the intervals themselves are rough."
    screen.print(note + "\n")
    for row in comparison.rows[:examples]:
        screen.print(shown(f"{row['file']}:{row['line']}"), style="bold")
        screen.print(shown(row["prompt"]))
        sides = Table(box=box.SIMPLE_HEAD, expand=True)
        for name in _COLUMNS:
            sides.add_column(name, ratio=1, overflow="fold")
        sides.add_row(*(shown(row[name]) for name in _COLUMNS))
        screen.print(sides)
