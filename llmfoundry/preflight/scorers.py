"""Checks `metrics` and `best_metric` before the weights load. Each scorer is tried on a few rows of each set."""

from collections.abc import Iterator, Mapping
from itertools import chain, islice

from transformers import TrainerState

from llmfoundry.config import Config
from llmfoundry.data.batch.steps import BatchSize
from llmfoundry.data.indexed.loader import IndexedLoader
from llmfoundry.preflight.findings import Findings
from llmfoundry.scoring.built_in import BUILT_IN
from llmfoundry.scoring.scorer import Logged, Scorer
from llmfoundry.tasks.scores import scored, scorers_of
from llmfoundry.tasks.task import GenerativeTask, Predicted, Task
from llmfoundry.utils.exceptions import ConfigError
from llmfoundry.utils.words import nearest_name

_ROWS_TRIED = 4
_OF_EVERY_LINE = "step", "eval", "examples", "loss", "cut_off"
_OF_REWARDS = "loss", "reward_chosen", "reward_rejected", "reward_margin", "reward_accuracy"
_OF_OBJECTIVES = {
    "sft": ("loss", "perplexity", "token_accuracy"),
    "distill": ("loss", "cross_entropy", "kl_divergence", "token_accuracy"),
    "kto": _OF_REWARDS,
    **dict.fromkeys(("dpo", "simpo", "orpo"), (*_OF_REWARDS, "preference_accuracy")),
}
NEEDS = {
    "json_match": "is a JSON object or list",
    "number_match": "ends in a number",
    "tool_call_match": "calls a tool",
    "tool_call_parsed": "calls a tool",
}


def with_scored_columns(config: Config, findings: Findings) -> Config:
    """Loads the scorers, and returns the config in which the columns that they take by name count as used."""
    scorers = [findings.attempt(Scorer, code) for code in (*config.metrics, *config.objective.rewards)]
    if not all(scorers):
        # Without its scorer, each such column would be reported as well.
        findings.raise_errors()
    columns = [name for scorer in scorers if scorer for name in scorer.columns]
    for key, dataset in config.datasets.items() if columns else ():
        config = config.with_changes({f"{key}.scored_columns": sorted({*columns, *(dataset.scored_columns or ())})})
    return config


def check_scorers(task: Task, loaders: Mapping[str, IndexedLoader], findings: Findings) -> None:
    config, errors_before = task.config, len(findings.errors)
    if not (config.metrics or config.best_metric) or not loaders:
        return
    first_rows = {label: [*islice(_as_if_right(task, each), _ROWS_TRIED)] for label, each in loaders.items()}
    own = _own_figures(task, next(iter(first_rows.values())))
    logged, taken = Logged(), [*_OF_EVERY_LINE, *own]
    for code in dict.fromkeys(config.metrics):
        scorer = Scorer(code)
        if scorer.is_built_in:
            findings.attempt(_check_built_in, task, code, code.key, loaders, own)
        elif code.name in taken:
            findings.errors.append(ConfigError(code.key, f"another figure is named {code.name}. Rename this one."))
        elif code.model and not isinstance(task, GenerativeTask):
            findings.errors.append(ConfigError(code.key, "a classifier scores generated text, and this task has none."))
        elif not code.model:
            findings.attempt(_try, scorer, loaders, first_rows, logged)
        taken.append(code.name)
    if config.best_metric and not config.objective.rewards and len(findings.errors) == errors_before:
        names = [*own, *(each.name for each in config.metrics), *logged.metrics]
        findings.attempt(_check_best_metric, task, dict(islice(loaders.items(), 1)), names)


def _as_if_right(task: Task, loader: IndexedLoader) -> Iterator[list[Predicted]]:
    """Yields each row's turns as a model would give them that always writes the reference."""
    for example in loader.examples:
        yield task.predicted_if_right(example, loader.examples.source_of(example))


def _own_figures(task: Task, rows: list[list[Predicted]]) -> list[str]:
    """Returns the names of the figures that the task and its objective have without scorers."""
    if task.config.objective.has_teacher and task.config.objective.samples_replies:
        return ["loss", "kl_divergence", "teacher_agreement"]
    if task.objective:
        has_token_loss = getattr(task.config.objective, "token_loss", None)
        return [*_OF_OBJECTIVES.get(task.config.objective.name, ["loss"]), *["cross_entropy"] * bool(has_token_loss)]
    of_sums = task.metrics({"loss": 1, "correct": 1}, BatchSize(1, 1, 1))
    figures = task.figures([turn.record for row in rows for turn in row])
    return [name for name in of_sums | figures if name != "correct"]


def _try(
    scorer: Scorer, loaders: Mapping[str, IndexedLoader], rows: Mapping[str, list[list[Predicted]]], logged: Logged
) -> None:
    for label, loader in loaders.items():
        scorer.check_columns(loader.examples.column_names())
        scored(rows[label], [scorer], TrainerState(max_steps=1, epoch=0), logged)


def _check_built_in(task: Task, name: str, key: str, loaders: Mapping[str, IndexedLoader], own: list[str]) -> None:
    if not isinstance(task, GenerativeTask):
        if name in own:
            return
        raise ConfigError(key, f"{name} scores generated text. This task always reports {', '.join(own)}.")
    rows = chain.from_iterable(_as_if_right(task, each) for each in loaders.values())
    references = (turn.completion.reference for row in rows for turn in row if turn.completion)
    # An exact match tells as well as the slower measures whether there is a reference at all.
    scorer = BUILT_IN[name if name in NEEDS else "exact_match"]
    if all(scorer([[each.message]], [[each.message]]) == [None] for each in references if each):
        need = NEEDS.get(name, "could be compared")
        raise ConfigError(
            key, f"{name} would score nothing, for no row of {' or '.join(loaders)} has a reply that {need}."
        )


def _check_best_metric(task: Task, first: Mapping[str, IndexedLoader], names: list[str]) -> None:
    name = task.config.judged_by
    usual = [each.name for each in scorers_of(task) if each.is_built_in]
    if name in usual:
        _check_built_in(task, name, "best_metric", first, names)
    known = [*dict.fromkeys([*names, *usual, *(["exact", "cut_off"] if isinstance(task, GenerativeTask) else [])])]
    # The figures of the user's own objective are known only once it has run.
    if name not in known and task.config.objective.name in _OF_OBJECTIVES:
        raise unknown_best_metric(name, known)


def unknown_best_metric(name: str, known: list[str]) -> ConfigError:
    hint = f" The nearest is {nearest}." if (nearest := nearest_name(name, known)) else ""
    return ConfigError("best_metric", f"an evaluation has no figure {name!r}.{hint} It has {', '.join(known)}.")
