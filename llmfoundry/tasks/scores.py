"""Scores predictions, and makes each row's record from those of its turns."""

from collections.abc import Sequence
from typing import Any

from llmfoundry.config.user_code import UserCode
from llmfoundry.scoring.built_in import OF_TEXTS, Score, tool_call_match
from llmfoundry.scoring.completion import Completion
from llmfoundry.scoring.scorer import Logged, Scorer
from llmfoundry.tasks.task import GenerativeTask, Predicted, Prediction, Task


def scorers_of(task: Task, is_validation: bool = False) -> list[Scorer]:
    """Returns the config's scorers and the task's usual ones. A validation of chats has few of those."""
    config = task.config
    usual = task.usual_scorers
    if is_validation and not task.predicts_in_validation:
        judge = "exact_match" if config.judged_by == "exact" else config.judged_by
        usual = [name for name in usual if name not in OF_TEXTS or name == judge]
    # A scorer of the user's takes the place of the built-in one that has its name.
    named = (each for each in config.metrics if each.is_users or isinstance(task, GenerativeTask))
    codes = {each.name: each for each in (*map(UserCode, usual), *named)}
    return [Scorer(code) for code in codes.values() if code not in config.objective.rewards]


def scored(
    rows: Sequence[Sequence[Predicted]], scorers: Sequence[Scorer], trainer_state: Any, logged: Logged
) -> list[Prediction]:
    """Returns a record for each row. Built-in scorers are scaled to percentages."""
    turns = [turn for row in rows for turn in row if turn.completion]
    completions = [turn.completion for turn in turns if turn.completion]
    for scorer in scorers:
        for turn, score in zip(turns, scorer(completions, trainer_state, logged), strict=True):
            turn.record.setdefault("scores", {})[scorer.name] = score and score * (100 if scorer.is_built_in else 1)
    for number, turn in enumerate(turns):
        if extra := logged.extra_of(number):
            turn.record["extra"] = extra
    of_texts = [each.name for each in scorers if each.is_built_in and each.name in OF_TEXTS]
    return [_record_of(row, of_texts) for row in rows]


def _record_of(row: Sequence[Predicted], of_texts: Sequence[str]) -> Prediction:
    """A row's text is judged by its last turn, and counts for nothing after a wrong call, whose turn is then shown."""
    if len(row) == 1:
        return row[0].record
    *earlier, last = records = [turn.record for turn in row]
    wrong = [turn.record for turn in row if _has_wrong_call(turn.completion)]
    if "scores" not in last:
        return {**(wrong or [last])[0], "turns": records}
    for name in of_texts:
        for record in earlier:
            record["scores"][name] = None
        if wrong and last["scores"][name]:
            last["scores"][name] = 0.0
    scores = {name: _mean([each["scores"][name] for each in records]) for name in last["scores"]}
    is_cut_off = any(each["is_cut_off"] for each in records)
    return {**(wrong or [last])[0], "is_cut_off": is_cut_off, "scores": scores, "turns": records}


def _has_wrong_call(completion: Completion | None) -> bool:
    if not (completion and completion.reference):
        return False
    return tool_call_match([[completion.reply.message]], [[completion.reference.message]]) == [0]


def _mean(scores: Sequence[Score]) -> Score:
    known = [each for each in scores if each is not None]
    return sum(known) / len(known) if known else None
