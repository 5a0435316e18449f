"""Shows a comparison as tables and sentences: on a terminal, and as HTML for Jupyter and the report."""

import html
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable

from llmfoundry.objectives.rl.rewards import REWARD
from llmfoundry.runs.evaluate.comparison import BASE, TUNED, Comparison, Difference
from llmfoundry.runs.evaluate.history import Best
from llmfoundry.runs.evaluate.models import MOST_BLOCKS
from llmfoundry.utils.terminal import html_table, printable
from llmfoundry.utils.words import counted, words_of

# These figures are stored as shares. They are shown from 0 to 100, as the built-in scorers are.
_SHARES = {
    "token_accuracy",
    "reward_accuracy",
    "preference_accuracy",
    "cut_off_share",
    "equal_rewards_share",
    "teacher_agreement",
}
_SHARES_OF_CLASSES = {
    "accuracy",
    "precision",
    "recall",
    "f1",
    "precision_macro",
    "recall_macro",
    "f1_macro",
    "f1_micro",
    "mcc",
}
_PERCENTAGES = {
    "exact", "exact_match", "number_match", "json_match", "tool_call_match", "tool_call_parsed", "cut_off", "f1",
    "rouge1", "rouge2", "rougeL", "rougeLsum", "bleu", "chrf",
}  # fmt: skip
# Each of these says nothing that the other figure does not.
_REPEATS = {"exact": "exact_match", "perplexity": "loss"}
_MOST_CLASSES, _MOST_CONFUSIONS, _MOST_CHARACTERS = 100, 10, 400
# Outside a terminal, figures are never wrapped.
_WIDTH_OF_A_FILE, _WIDTH_OF_TEXTS = 1000, 120


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    has_texts: bool = False
    """Whether its cells are texts, which share the whole width."""


Block = Table | str


def shown_once(figures: Iterable[str]) -> list[str]:
    names = list(figures)
    return [name for name in names if _REPEATS.get(name) not in names]


def scale_of(figure: str, task: str) -> int:
    return 100 if figure in _SHARES or (figure in _SHARES_OF_CLASSES and task.endswith("classification")) else 1


def number(value: float, figure: str, task: str, sign: str = "") -> str:
    scale = scale_of(figure, task)
    return f"{scale * value:{sign}.{1 if scale > 1 or figure in _PERCENTAGES else 4}f}"


def describe_best(best: Best | None, task: str) -> str:
    return f"{_words(best.figure)} {number(best.value, best.figure, task)} at step {best.step:,}" if best else "none"


def settings_table(settings: Mapping[str, Mapping[str, Any]]) -> Table:
    def cell(value: Any) -> str:
        return "not set" if value is None else cut(value if isinstance(value, str) else json.dumps(value))

    rows = [[key, *map(cell, values.values())] for key, values in settings.items()]
    return Table(["setting", *next(iter(settings.values()))], rows)


def blocks_of(comparisons: Sequence[Comparison], examples: int) -> Iterator[Block]:
    """Yields all that `eval` shows."""
    first = comparisons[0]
    if first.settings:
        yield settings_table(first.settings)
    if first.best_validation:
        rows = [[name, describe_best(best, first.task)] for name, best in first.best_validation.items()]
        yield Table(["run", "best validation figure"], rows)
    for each in comparisons:
        yield from scores(each)
        yield from _classes(each)
        yield from (_lowest_rewards if each.is_of_rewards else _errors)(each, examples)


def scores(found: Comparison) -> Iterator[Block]:
    """Yields the table of figures, and what it means."""
    names, notes = list(found.results), list(found.notes)
    blocks = len(found.results[names[0]].replicates)
    header = [f"{found.label}, {counted(found.row_count, 'row')}", *names]
    if len(names) > 1:
        header += ["difference", "95% interval"] if len(names) == 2 else ["best", "gap to the next", "95% interval"]
    is_cut_off = any(each.figures.get("cut_off") for each in found.results.values())
    figures = [name for name in shown_once(found.figures) if name != "cut_off" or is_cut_off]
    yield Table(header, [_figure_row(found, name) for name in figures])
    if found.is_of_rewards:
        if uneven := found.unevenly_rewarded:
            notes.append(
                f"In {counted(uneven, 'row')} only some models have a reward, and a mean leaves out each None."
            )
        notes.append("Each model gave its likeliest reply, and not a sampled one as in training.")
    elif found.is_against_base and blocks:
        notes.append("A difference whose interval includes 0 may be noise.")
    if len(names) > 1 and not blocks:
        notes.append("One prompt or image gives no interval, so any difference may be noise.")
    elif len(names) > 1 and found.row_count < MOST_BLOCKS:
        notes.append("With so few rows, the intervals are rough.")
    elif len(names) > 1 and blocks < MOST_BLOCKS:
        notes.append("The rows have so few different prompts or images that the intervals are rough.")
    yield "\n".join(filter(None, [" ".join(_verdict(found)), " ".join(notes), *_cut_off(found), *_near_misses(found)]))


def _figure_row(found: Comparison, figure: str) -> list[str]:
    names = list(found.results)
    cells = [_words(figure), *(number(each.figures[figure], figure, found.task) for each in found.results.values())]
    if len(names) == 2:
        return [*cells, *_difference(found.difference(figure, *names), figure, found.task)]
    if len(names) > 2:
        lead = found.lead(figure)
        return [*cells, lead.name if lead.gap.value else "tie", *_difference(lead.gap, figure, found.task)]
    return cells


def _difference(found: Difference, figure: str, task: str) -> tuple[str, str]:
    ends = (number(each, figure, task, "+") for each in (found.low, found.high) if each is not None)
    return number(found.value, figure, task, "+"), " to ".join(ends)


def _verdict(found: Comparison) -> Iterator[str]:
    if (found.is_against_base and not found.is_of_rewards) or len(found.results) == 1:
        return
    if found.is_of_rewards and not found.winner:
        scored = "different rows for each model" if found.unevenly_rewarded else "none of these rows"
        yield f"There is no winner, since the reward functions have scored {scored}."
        return
    if not (lead := found.winner):
        yield "There is no winner, since the models have no figure in common."
        return
    name, runner_up = _model(lead.name, found), _model(lead.runner_up, found)
    if not lead.gap.value:
        yield f"There is no winner: {name} and {runner_up} have the same {_words(lead.figure)}."
        return
    gap = number(abs(lead.gap.value), lead.figure, found.task)
    yield f"The winner by {_words(lead.figure)} is {name}, {gap} ahead of {runner_up}."
    yield "That gap may be noise." if lead.may_be_noise else "That gap is larger than the noise of these rows."


def _cut_off(found: Comparison) -> Iterator[str]:
    counts = {
        name: sum(bool(turn.get("is_cut_off")) for row in own.predictions for turn in row.get("turns", [row]))
        for name, own in found.results.items()
    }
    if any(counts.values()):
        yield f"The length limit has cut off replies: {_of_each(counts, found)}. --max-new-tokens raises it."


def _near_misses(found: Comparison) -> Iterator[str]:
    """A base model that writes "Red." for "red" knows the answer, and training has only changed its style."""

    def is_near_miss(row: Mapping[str, Any]) -> bool:
        is_miss = row.get("scores", {}).get("exact_match") == 0
        return is_miss and words_of(str(row["prediction"])) == words_of(str(row["reference"]))

    counts = {name: sum(map(is_near_miss, own.predictions)) for name, own in found.results.items()}
    if "exact_match" in found.figures and any(counts.values()):
        yield f"Exact match fails replies that differ only in case or punctuation: {_of_each(counts, found)}."


def _of_each(counts: Mapping[str, int], found: Comparison) -> str:
    return " and ".join(f"{count:,} of {_model(name, found)}" for name, count in counts.items() if count)


def _classes(found: Comparison) -> Iterator[Block]:
    if not found.classes:
        return
    by_model = found.classes
    first = next(iter(by_model.values()))
    worst_first = sorted(first, key=lambda name: sum(each.get(name, {}).get("f1", 0) for each in by_model.values()))
    if len(by_model) == 1:
        columns = {key: (first, key) for key in ("precision", "recall", "f1")}
    else:
        columns = {f"f1 of {name}": (each, "f1") for name, each in by_model.items()}
    rows = [
        [
            name,
            f"{first[name]['count']:,}",
            *(f"{own[name][key]:.1f}" if name in own else "" for own, key in columns.values()),
        ]
        for name in worst_first[:_MOST_CLASSES]
    ]
    yield Table(["class", "count", *columns], rows)
    if len(first) > _MOST_CLASSES:
        yield f"These are the worst {_MOST_CLASSES} of {len(first):,} classes. --json has all."
    for name, confusions in found.confusions.items():
        if rows := [
            [cut(each["reference"]), cut(each["prediction"]) or "(nothing)", f"{each['count']:,}"]
            for each in confusions
        ]:
            yield Table(
                ["confused class", f"what {_model(name, found)} takes it for", "count"], rows[:_MOST_CONFUSIONS]
            )


def _errors(found: Comparison, count: int) -> Iterator[Block]:
    if not (count and any(row["reference"] for row in found.rows)):
        return
    who = _model(TUNED, found) if found.is_against_base else "a model" if len(found.results) > 1 else "the model"
    shown = found.errors[:count]
    more = f" Here {'is 1' if len(shown) == 1 else f'are {len(shown)}'}." if len(shown) < len(found.errors) else ""
    yield f"{who.capitalize()} is wrong in {len(found.errors):,} of {counted(len(found.rows), 'row')}.{more}"
    yield from _replies(shown)


def _lowest_rewards(found: Comparison, count: int) -> Iterator[Block]:
    def lowest(row: Mapping[str, Any]) -> float:
        rewards = (row["details"][name]["scores"][REWARD] for name in found.judged)
        return min((each for each in rewards if each is not None), default=math.inf)

    if shown := sorted((row for row in found.rows if lowest(row) < math.inf), key=lowest)[:count]:
        who = _model(TUNED, found) if found.is_against_base else "a model"
        yield f"{who.capitalize()} gets the lowest rewards in {'this row' if len(shown) == 1 else 'these rows'}."
    yield from _replies(shown)


def _replies(rows: Iterable[Mapping[str, Any]]) -> Iterator[Block]:
    for row in rows:
        replies = row.get("replies") or {name: row[name] for name in (BASE, TUNED)}
        columns = [("reference", row["reference"])] if row["reference"] else []
        columns += [(name + _mark(row["details"][name]), reply) for name, reply in replies.items()]
        yield "\n".join([f"{row['file']}:{row['line']}", *row.get("images", ()), cut(row["prompt"])])
        yield Table([name for name, _ in columns], [[cut(text) for _, text in columns]], has_texts=True)


def _mark(details: Mapping[str, Any]) -> str:
    if (reward := details.get("scores", {}).get(REWARD)) is not None:
        return f" (reward {reward:.4g}{', cut off' if details.get('is_cut_off') else ''})"
    return " (right)" if details["is_right"] else " (cut off)" if details.get("is_cut_off") else ""


def _model(name: str, found: Comparison) -> str:
    return f"the {name} model" if found.is_against_base else name


def _words(figure: str) -> str:
    return figure.replace("_", " ")


def cut(value: object, most: int = _MOST_CHARACTERS) -> str:
    """A long text keeps both its ends, since that is where a question and an answer usually are."""
    text = " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    half = most // 2
    return f"{text[:half]} ... {text[-half:]}" if len(text) > most else text


def as_html(blocks: Iterable[Block]) -> str:
    style = 'class="tex2jax_ignore mathjax_ignore" style="white-space: pre-wrap"'
    return "".join(
        html_table(each.header, each.rows) if isinstance(each, Table) else f"<p {style}>{html.escape(each)}</p>"
        for each in blocks
    )


def print_blocks(blocks: Iterable[Block]) -> None:
    screen = Console(markup=False, highlight=False, emoji=False)
    width_of_texts = screen.width
    if not screen.is_terminal:
        screen.width, width_of_texts = _WIDTH_OF_A_FILE, _WIDTH_OF_TEXTS

    def safe(text: str) -> str:
        return printable(text).encode(screen.encoding, "backslashreplace").decode(screen.encoding)

    for block in blocks:
        if isinstance(block, str):
            screen.print(safe(block), soft_wrap=True)
            continue
        columns = (Column(safe(name), overflow="fold", ratio=1 if block.has_texts else None) for name in block.header)
        table = RichTable(*columns, box=box.SIMPLE_HEAD, width=width_of_texts if block.has_texts else None)
        for row in block.rows:
            table.add_row(*map(safe, row))
        screen.print(table)
