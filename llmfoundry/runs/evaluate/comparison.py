"""The scores of models on the same rows: which is better, whether that may be noise, and where each goes wrong.

Each difference gets a 95% interval, by a paired jackknife. The rows are divided into random blocks, and each figure is
worked out again without each block in turn. That serves every figure, also those that are no mean over rows, such as
BLEU. For a mean, and a row in each block, it is the paired t interval.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from llmfoundry.objectives.rl.rewards import REWARD
from llmfoundry.runs.evaluate.history import Best
from llmfoundry.runs.evaluate.models import Result
from llmfoundry.tasks.entities import entities_in
from llmfoundry.tasks.metrics import exact_and_f1
from llmfoundry.tasks.task import Prediction

BASE, TUNED = "base", "tuned"

# Where the references are of one of these kinds, the first says whether a reply is right.
_OF_VALUES = "tool_call_match", "json_match", "number_match"
_DECIDING = {
    "text-classification": "accuracy",
    "multi-label-classification": "f1_micro",
    "token-classification": "f1",
    "question-answering": "f1",
    "summarization": "rougeL",
    "translation": "bleu",
}
# Below this percentage the replies are free text, which an exact match does not measure.
_LEAST_EXACT_MATCH = 10
# With fewer blocks, even a model that is better on all of them is so by chance more than once in twenty.
_FEWEST_BLOCKS = 6
_ROUNDING = 1e-5
_MOST_UNEVEN_SHARE = 0.02
_LONGEST_CLASS_NAME = 64
_PLACE = "file", "line", "part", "item", "window", "offset"
_TEXTS = "prompt", "images", "reference", "prediction"


@dataclass(frozen=True)
class Difference:
    value: float
    low: float | None = None
    high: float | None = None
    """The ends of the 95% interval. They are None if there are too few rows."""


@dataclass(frozen=True)
class Lead:
    """By how much the best model beats the next on one figure."""

    figure: str
    name: str
    runner_up: str
    gap: Difference
    may_be_noise: bool


@dataclass(frozen=True)
class Comparison:
    label: str
    task: str
    results: dict[str, Result]
    asked_for: str | None
    """The figure that the user has named, or that all runs follow."""

    falling: Collection[str]
    """The figures of which less is better."""

    is_against_base: bool = False
    notes: list[str] = field(default_factory=list)
    best_validation: Mapping[str, Best | None] = field(default_factory=dict)
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    @cached_property
    def figures(self) -> list[str]:
        """The figures that all models have."""
        *_, last = all_figures = [each.figures for each in self.results.values()]
        return [name for name in last if name != "examples" and all(name in each for each in all_figures)]

    @cached_property
    def is_of_rewards(self) -> bool:
        return any(REWARD in row.get("scores", ()) for each in self.results.values() for row in each.predictions)

    @cached_property
    def unevenly_rewarded(self) -> int:
        """In how many rows only some of the models have a reward. Their means are then over different rows."""
        rows = zip(*(each.predictions for each in self.results.values()), strict=True)
        return sum(len({each.get("scores", {}).get(REWARD) is None for each in row}) > 1 for row in rows)

    @property
    def row_count(self) -> int:
        return int(next(iter(self.results.values())).figures["examples"])

    @cached_property
    def deciding(self) -> str | None:
        """The figure by which a model wins: the one asked for, or the most telling one that is no tie."""
        if self.asked_for == REWARD and self.unevenly_rewarded > _MOST_UNEVEN_SHARE * self.row_count:
            return None
        if self.asked_for in self.figures:
            return self.asked_for
        if self.is_of_rewards:
            return REWARD if REWARD in self.figures else None
        best_match = max(each.figures.get("exact_match", 0) for each in self.results.values())
        of_text = "exact_match" if best_match >= _LEAST_EXACT_MATCH else None
        of_replies = _DECIDING.get(self.task) or next(filter(self._scores_most_rows, _OF_VALUES), of_text)
        order = [name for name in (of_replies, "preference_accuracy", "loss", "rougeL") if name in self.figures]
        return next((name for name in order if self.lead(name).gap.value), order[0] if order else None)

    def difference(self, figure: str, before: str, after: str) -> Difference:
        from scipy import stats

        old, new = self.results[before], self.results[after]
        value = new.figures[figure] - old.figures[figure]
        pairs = list(zip(old.replicates, new.replicates, strict=True))
        if not (pairs and all(figure in ours and figure in theirs for ours, theirs in pairs)):
            return Difference(value)
        degrees_of_freedom = len(pairs) - 1
        spread = np.std([theirs[figure] - ours[figure] for ours, theirs in pairs])
        margin = float(stats.t.ppf(0.975, degrees_of_freedom) * spread * math.sqrt(degrees_of_freedom))
        return Difference(value, value - margin, value + margin)

    def lead(self, figure: str) -> Lead:
        rises = figure not in self.falling
        best, runner_up, *_ = sorted(self.results, key=lambda name: self.results[name].figures[figure], reverse=rises)
        is_tie = math.isclose(*(self.results[name].figures[figure] for name in (best, runner_up)), rel_tol=_ROUNDING)
        gap = Difference(0.0) if is_tie else self.difference(figure, runner_up, best)
        is_clear = gap.low is not None and gap.high is not None and not gap.low <= 0 <= gap.high
        return Lead(figure, best, runner_up, gap, not is_clear or len(self.results[best].replicates) < _FEWEST_BLOCKS)

    @property
    def winner(self) -> Lead | None:
        return self.lead(self.deciding) if len(self.results) > 1 and self.deciding else None

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """Each row's place, prompt and reference, each model's reply, and in `details` how that was scored."""
        rows = []
        for predictions in zip(*(each.predictions for each in self.results.values()), strict=True):
            by_name = dict(zip(self.results, predictions, strict=True))
            is_right = {name: self._is_right(each) for name, each in by_name.items()}
            # In a row with several calls, each prediction has the prompt of its own first wrong call.
            shown = next((by_name[name] for name in reversed(by_name) if not is_right[name]), predictions[-1])
            replies = {name: each["prediction"] for name, each in by_name.items()}
            details = {
                name: {"is_right": is_right[name]} | {key: each[key] for key in each if key not in (*_PLACE, *_TEXTS)}
                for name, each in by_name.items()
            }
            row = {key: shown[key] for key in (*_PLACE, "prompt", "images", "reference") if key in shown}
            rows.append(row | (replies if self.is_against_base else {"replies": replies}) | {"details": details})
        return rows

    @property
    def judged(self) -> list[str]:
        """The models whose errors matter."""
        return [TUNED] if self.is_against_base else list(self.results)

    @cached_property
    def errors(self) -> list[dict[str, Any]]:
        """The rows that a model gets wrong. First come those that another gets right, and the furthest off."""

        def order(row: Mapping[str, Any]) -> tuple[bool, float]:
            nearness = (row["details"][name].get("scores", {}).get("rougeL") or 0 for name in self.judged)
            return not any(each["is_right"] for each in row["details"].values()), min(nearness)

        wrong = (row for row in self.rows if not all(row["details"][name]["is_right"] for name in self.judged))
        return sorted(wrong, key=order)

    @cached_property
    def classes(self) -> dict[str, dict[str, dict[str, float]]]:
        """For each model that classifies, each class's `count`, `precision`, `recall` and `f1` from 0 to 100."""
        return {name: _by_class(*sides) for name, sides in self._answers.items()}

    @cached_property
    def confusions(self) -> dict[str, list[dict[str, Any]]]:
        """For each model that classifies, how often it takes one class for another, the commonest first."""
        return {name: _confusions(*sides) for name, sides in self._answers.items()}

    def as_json(self) -> dict[str, Any]:
        by_class = {"classes": self.classes, "confusions": self.confusions} if self.classes else {}
        if self.is_against_base:
            figures = {name: each.figures for name, each in self.results.items()}
            differences = {name: asdict(self.difference(name, BASE, TUNED)) for name in self.figures}
            verdict = {"winner": self.winner and asdict(self.winner)} if self.is_of_rewards else {}
            return {"label": self.label, **figures, "rows": self.rows, "difference": differences, **verdict, **by_class}
        first = next(iter(self.results))
        models = {
            name: {
                "figures": result.figures,
                "difference": {each: asdict(self.difference(each, first, name)) for each in self.figures},
                "best_validation": (best := self.best_validation.get(name)) and asdict(best),
            }
            for name, result in self.results.items()
        }
        outcome = {"winner": self.winner and asdict(self.winner), "settings": self.settings}
        return {"label": self.label, "models": models, **outcome, "rows": self.rows, **by_class}

    def _scores_most_rows(self, figure: str) -> bool:
        """A few rows that call a tool must not decide for all the others."""
        scores = [row.get("scores", {}).get(figure) for each in self.results.values() for row in each.predictions]
        return figure in self.figures and 2 * scores.count(None) <= len(scores)

    @cached_property
    def _is_asked_pass_or_fail(self) -> bool:
        rows = (row for each in self.results.values() for row in each.predictions)
        return {row.get("scores", {}).get(self.asked_for) for row in rows} <= {None, 0, 1, 100}

    def _is_right(self, row: Prediction) -> bool | None:
        ours, theirs, scores = row["prediction"], row["reference"], row.get("scores", {})
        if self._is_asked_pass_or_fail and (score := scores.get(self.asked_for)) is not None:
            return bool(score) != (self.asked_for in self.falling)
        if self.is_of_rewards and not theirs:
            return None
        if self.task == "question-answering":
            return exact_and_f1([ours], [theirs])["exact"] > 0
        # Right calls do not make up for a wrong value after them. Free text after them has no one right form.
        of_values = [scores.get(name) for name in _OF_VALUES if name in self.figures]
        if known := [each for each in of_values if each is not None]:
            return min(known) == 100
        if (score := scores.get("exact_match")) is not None:
            return score == 100
        # A generated reply that has no score had nothing to be compared with.
        return ours == theirs or "is_cut_off" in row

    @cached_property
    def _answers(self) -> dict[str, tuple["_Answers", "_Answers"]]:
        """For each model, what it has found and what it should have. It is empty if the answers are no classes."""
        answers = {}
        for name in self.judged:
            predictions = self.results[name].predictions
            found, wanted = ([each[key] for each in predictions] for key in ("prediction", "reference"))
            if predictions and (self.task.endswith("classification") or self._are_class_names(wanted)):
                answers[name] = _as_answers(found, self.task), _as_answers(wanted, self.task)
        return answers

    def _are_class_names(self, references: Sequence[Any]) -> bool:
        """Whether generated replies name classes: they are short, and each is the answer to several rows."""
        is_text = "exact_match" in self.figures and not set(_OF_VALUES).intersection(self.figures)
        are_short = is_text and all(0 < len(each) <= _LONGEST_CLASS_NAME for each in references)
        return are_short and 1 < len(set(references)) <= len(references) / 2


_Answers = dict[tuple[Any, ...], str]
"""The class that is given to each thing: a row, an entity's words, or one of a row's several labels."""


def _as_answers(of_rows: Sequence[Any], task: str) -> _Answers:
    if task == "token-classification":
        return {(row, *words): kind for row, tags in enumerate(of_rows) for kind, *words in entities_in(tags)}
    if task == "multi-label-classification":
        return {(row, label): label for row, labels in enumerate(of_rows) for label in labels}
    return {(row,): label.strip() for row, label in enumerate(of_rows)}


def _by_class(found: _Answers, wanted: _Answers) -> dict[str, dict[str, float]]:
    given, right = Counter(found.values()), Counter(name for _, name in found.items() & wanted.items())
    return {
        name: {
            "count": count,
            "precision": 100 * right[name] / max(given[name], 1),
            "recall": 100 * right[name] / count,
            "f1": 200 * right[name] / (given[name] + count),
        }
        for name, count in sorted(Counter(wanted.values()).items())
    }


def _confusions(found: _Answers, wanted: _Answers) -> list[dict[str, Any]]:
    pairs = Counter((name, found[thing]) for thing, name in wanted.items() if found.get(thing, name) != name)
    return [{"reference": ours, "prediction": theirs, "count": count} for (ours, theirs), count in pairs.most_common()]
