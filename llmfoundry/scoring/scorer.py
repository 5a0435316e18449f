"""Calls a scorer, built in or the user's, as TRL calls a reward function, and checks what it returns."""

import copy
import functools
import inspect
import math
import numbers
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from llmfoundry.config.user_code import UserCode, defined_at, mentions
from llmfoundry.data.chat.replies import ParsedReply
from llmfoundry.scoring.built_in import BUILT_IN, Score
from llmfoundry.scoring.classifier import classifier_named
from llmfoundry.scoring.completion import Completion, LazyImage
from llmfoundry.utils.exceptions import UserCodeError
from llmfoundry.utils.threads import awaited

_KEYWORDS = "prompts", "completions", "completion_ids", "references", "trainer_state", "log_metric", "log_extra"
_THINKING_TAG = re.compile("</?think>")
# Weighted and summed, rewards of this size still fit into fp32.
_LARGEST_REWARD = 1e30


@dataclass
class Logged:
    """What scorers have given to `log_metric` and `log_extra`."""

    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    columns: dict[str, list[Any]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics[name].append(float(value))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        self.columns[column] = list(values)

    def extra_of(self, number: int) -> dict[str, Any]:
        """Returns what `log_extra` was given for one of the replies, as JSON."""
        own = {name: values[number] for name, values in self.columns.items() if number < len(values)}
        return {name: value if isinstance(value, int | float | None) else str(value) for name, value in own.items()}


class Scorer:
    def __init__(self, code: UserCode, is_reward: bool = False) -> None:
        """A metric's NaN counts as None. A reward's is an error, since it would silently change what is learned."""
        self._is_reward = is_reward
        self.code, self.name, self.is_built_in = code, code.name, code in BUILT_IN
        known = classifier_named(code) if code.model else BUILT_IN.get(code)
        self._function: Callable[..., Any] = known or code.load_function(known=BUILT_IN)
        parameters = inspect.signature(self._function).parameters.values()
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        # A keyword that `functools.partial` has set is a setting of the function's, even if a column has its name.
        self._fixed = getattr(self._function, "keywords", {})
        self._names = [each.name for each in named if each.name not in self._fixed]
        self._required = [each.name for each in named if each.default is each.empty]
        # A metric that looks for the tags must get them. So must any reward, or reasoning would escape a penalty.
        self._reads_reasoning = not self.is_built_in and (is_reward or mentions(self._function, _THINKING_TAG))

    @property
    def is_async(self) -> bool:
        inner = getattr(self._function, "func", self._function)
        return any(map(inspect.iscoroutinefunction, (inner, inspect.unwrap(inner), type(inner).__call__)))

    @property
    def columns(self) -> list[str]:
        """The columns that it takes by name."""
        return [name for name in self._names if name not in _KEYWORDS]

    def check_columns(self, columns: Sequence[str]) -> None:
        """Raises if it needs an argument that rows with these columns do not give."""
        if missing := [name for name in self._required if name not in (*_KEYWORDS, *columns)]:
            raise self.code.error(
                f"takes {missing[0]!r}{defined_at(self._function)}, and the rows have no such column. They have "
                f"{', '.join(columns)}. A scorer may also take {', '.join(_KEYWORDS)}, each as a keyword."
            )

    def __call__(
        self, completions: Sequence[Completion], trainer_state: Any = None, logged: Logged | None = None
    ) -> list[Score]:
        """Returns a number or None for each completion. An error names a row on which the scorer fails alone."""
        if not completions:
            return []
        as_pillow = functools.cache(LazyImage)
        completions = [
            each.for_a_classifier() if self.code.model else each.for_a_function(as_pillow) for each in completions
        ]
        try:
            return self._score(completions, trainer_state, logged or Logged())
        except UserCodeError as error:
            # Only an exception can be a row's fault. A result of the wrong shape is wrong for all of them.
            if error.__cause__ and len(rows := _by_row(completions)) > 1:
                for of_row in rows:
                    self._score(of_row, trainer_state, Logged())
            raise

    def _score(self, completions: Sequence[Completion], trainer_state: Any, logged: Logged) -> list[Score]:
        columns = dict.fromkeys(name for each in completions for name in each.columns if isinstance(name, str))
        # In a file of JSON lines, some rows may leave a column out.
        columns |= dict.fromkeys(name for name in self._required if name not in _KEYWORDS)
        lists = {
            **{name: [each.columns.get(name) for each in completions] for name in columns},
            "prompts": [each.prompt for each in completions],
            "completions": [*map(self._as_completion, completions)],
            "completion_ids": [list(each.ids) for each in completions],
            "references": [*map(self._as_reference, completions)],
        }
        # The rows are kept for the next evaluation, so a scorer gets copies.
        keywords = copy.deepcopy(self._taken(lists)) | self._taken(
            {"trainer_state": trainer_state, "log_metric": logged.log_metric, "log_extra": logged.log_extra}
        )
        place = (completions[0].file, completions[0].line) if len(_by_row(completions)) == 1 else ()
        with self.code.calling(*place):
            result = awaited(self._function(**keywords))
            is_array = hasattr(result, "ndim") and result.ndim > 0
            scores = [*result] if is_array or isinstance(result, Iterator) else result
        return self._checked(scores, completions)

    def _taken(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        names = keywords.keys() - self._fixed.keys() if self._takes_all else self._names
        return {name: value for name, value in keywords.items() if name in names}

    def _as_completion(self, completion: Completion) -> Any:
        earlier, reference = completion.earlier, completion.reference
        if earlier and self.is_built_in and reference and reference.calls:
            # Such a reference says what to call first, and not what to answer.
            return [earlier[0]]
        last = self._as_argument(completion.reply, completion.prompt)
        # A built-in scorer would take the calls that led to an answer for calls that the reference does not make.
        return [*earlier, *last] if earlier and not self.is_built_in else last

    def _as_reference(self, completion: Completion) -> Any:
        if completion.reference:
            return self._as_argument(completion.reference)
        # TRL has no such keyword, so a function that was written for it means the column.
        return None if self.is_built_in else completion.columns.get("references")

    def _as_argument(self, reply: ParsedReply, prompt: object = None) -> Any:
        """Returns a completion in the form of its prompt. A reference has none, and is text unless it calls tools."""
        is_chat = isinstance(prompt, list) and all(isinstance(each, dict) for each in prompt)
        if self.is_built_in or (reply.calls and (is_chat or prompt is None)):
            return [reply.message]
        if self._reads_reasoning or reply.calls:
            return [{**reply.message, "content": reply.text}] if is_chat else reply.text
        return [reply.message] if is_chat else reply.content

    def _checked(self, scores: Any, completions: Sequence[Completion]) -> list[Score]:
        rule = "It must return a list with a finite number or None for each reply."
        if place := defined_at(self._function):
            rule += f" It is defined{place}."
        if not isinstance(scores, list | tuple):
            raise self.code.error(f"returned a {type(scores).__name__}. {rule}")
        if len(scores) != len(completions):
            raise self.code.error(f"returned a list of {len(scores)} for {len(completions)} completions. {rule}")
        checked: list[Score] = []
        for score, completion in zip(map(_plain, scores), completions, strict=True):
            if not (score is None or self._is_usable(score)):
                raise self.code.error(f"returned {score!r:.60} for this row. {rule}").at(
                    completion.file, completion.line
                )
            checked.append(None if score is None or math.isnan(score) else float(score))
        return checked

    def _is_usable(self, score: Any) -> bool:
        if not isinstance(score, numbers.Real):
            return False
        size: Any = abs(score)
        return size <= _LARGEST_REWARD if self._is_reward else not size > sys.float_info.max


def _by_row(completions: Sequence[Completion]) -> list[list[Completion]]:
    """The replies to one row stay together, since a reward may compare them."""
    return [[*of_row] for _, of_row in groupby(completions, lambda each: (each.file, each.line))]


def _plain(score: Any) -> Any:
    """Returns an array or a tensor that has a single number as that number."""
    return score.item() if hasattr(score, "item") and math.prod(score.shape) == 1 else score
