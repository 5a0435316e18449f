"""Chooses the rows that models are scored on. Each model reads them as it was trained to, and none has trained them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, suppress
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import and_
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from llmfoundry.config import Config
from llmfoundry.config.errors import explain
from llmfoundry.config.schema.data import DatasetConfig, EvalLoaderConfig, FormatConfig, SourceConfig
from llmfoundry.config.schema.objective import ObjectiveConfig
from llmfoundry.data.indexed.loader import ExampleSet, IndexedLoader
from llmfoundry.data.readers.in_memory import store_rows
from llmfoundry.data.readers.reader import parsed
from llmfoundry.data.readers.sources import good_rows
from llmfoundry.data.rows.examples import Text
from llmfoundry.data.rows.preprocessing import Preprocessed, open_examples
from llmfoundry.preflight.data.holdout import unseen
from llmfoundry.preflight.data.row_problems import count_rows
from llmfoundry.preflight.plan import Plan
from llmfoundry.runs.evaluate.models import Candidate, plan_of
from llmfoundry.runs.evaluate.replies import PAIRS, WANTED_REPLIES
from llmfoundry.runs.user_files import UserFile, like_training, user_file
from llmfoundry.scoring.built_in import BUILT_IN
from llmfoundry.tasks import TASKS
from llmfoundry.utils.exceptions import ConfigError, UserError
from llmfoundry.utils.secrets import redact
from llmfoundry.utils.terminal import log

OVERLAP = "evaluation_overlap"
UNSEEN_FILE = "name a file of rows that it has not trained on."

_ROWS_TRIED = 10
# The same for all runs, so that each is scored on the same sample of a file.
_SAMPLE_SEED = 0
_SHAPE = "columns", "preprocessing_fn", "preprocessing_setup", "message_keys", "roles"
_USUAL_COLUMNS = (
    ("question", "answer"), ("problem", "solution"), ("problem", "answer"), ("input", "output"), ("input", "target"),
    ("query", "response"), ("question", "response"), ("prompt", "answer"), ("prompt", "reference"),
    ("prompt", "response"), ("prompt", "completion"),
)  # fmt: skip


@dataclass(frozen=True)
class Part:
    file: UserFile
    formats: Mapping[str, DatasetConfig] = field(default_factory=dict)
    """How the run that held these rows out reads them, by its name."""

    origins: Sequence[dict[str, Any]] = ()
    """Where each line of the file comes from, if that is a copy."""


@dataclass(frozen=True)
class RowSet:
    label: str
    parts: list[Part]

    def origin(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the file and line that the user knows a row by."""
        origins = self.parts[row.get("part", 0)].origins
        return origins[row["line"] - 1] if origins else {}


def held_out(candidate: Candidate, plan: Plan) -> Mapping[str, IndexedLoader]:
    """Returns the sets that a run has evaluated. `plan` is of its own data."""
    assert candidate.run
    dataset = plan.config.train_loader.dataset
    sets_rows_aside = dataset.holdout or dataset.carve or plan.data.figures.get("left_out_as_evaluated")
    has_its_data = candidate.run.has_its_data
    if sets_rows_aside and not (has_its_data(plan) or has_its_data(_as_trained(candidate.config))):
        reason = "the training data has changed, or an evaluation file has, so the held-out rows may have been trained."
        raise ConfigError("--data", f"{reason} Put that data back, or {UNSEEN_FILE}").at(candidate.name)
    return plan.eval_loaders


def copies_of_held_out(candidate: Candidate) -> Iterator[RowSet]:
    """Yields a run's held-out sets as files of their own, so that other models can read them without all the rest."""
    with chdir(candidate.home):
        plan = _as_trained(candidate.config)
        loaders = {each.label: each for each in plan.config.eval_loaders.values()}
        sets = []
        for label, loader in held_out(candidate, plan).items():
            dataset = loaders.get(label, plan.config.train_loader).dataset
            rows = ((each, loader.examples.of_part(number)) for number, each in enumerate(dataset.parts or [dataset]))
            sets.append(RowSet(label, [_copy(candidate, *pair) for pair in rows if pair[1]]))
    yield from sets


def _copy(candidate: Candidate, dataset: SourceConfig, rows: ExampleSet) -> Part:
    source = rows.parts[rows.locate()[0][0]].source
    source = source.source if isinstance(source, Preprocessed) else source
    wanted = set(zip(rows.column("file").tolist(), rows.column("line").tolist(), strict=True))
    found = [each for each in source.rows() if each[:2] in wanted and isinstance(each[2], str | dict)]
    file = user_file(store_rows([parsed(row) for *_, row in found]), None, None, dataset.image_folder)
    assert file
    own = like_training(candidate.config.with_changes({"train_loader.dataset.parts": [dataset]}), file)
    return Part(file, {candidate.name: own}, [{"file": redact(source.files[n]), "line": line} for n, line, _ in found])


def trained_rows(candidate: Candidate) -> ExampleSet | None:
    """Returns the rows that a run has trained, or None where they cannot be listed."""
    if not (run := candidate.run) or candidate.config.is_chunked:
        return None
    with chdir(candidate.home):
        plan = None
        if run.report["plan"].get("left_out_as_evaluated"):
            # The run's own evaluation files have kept some prompts out of training, and may be gone by now.
            with suppress(UserError):
                plan = _as_trained(candidate.config)
        if not (plan and run.has_its_data(plan)):
            doubt = "so it may have trained some of these rows."
            try:
                plan = _as_trained(candidate.config.with_changes({"eval_loader": None, "test_loader": None}))
            except UserError as error:
                log.warning(f"The data of {candidate.name} cannot be read, {doubt} {error}")
                return None
            if not run.has_its_data(plan):
                log.warning(f"The data of {candidate.name} has changed, {doubt}")
    assert isinstance(plan.data.loader, IndexedLoader)
    return plan.data.loader.examples


def _as_trained(config: Config) -> Plan:
    # The rows do not depend on a teacher or a reference, which may be gone by now.
    without = dict.fromkeys([*config.objective.frozen_models, "starting_checkpoint"])
    return plan_of(config.with_changes({"metrics": [], **without}))[0]


def configs_for(rows: RowSet, candidates: Sequence[Candidate], columns: Mapping[str, str] | None) -> list[Config]:
    """Returns for each model the config that evaluates these rows and reads no others."""
    by_part = [_datasets_for(part, candidates, columns) for part in rows.parts]
    configs = []
    for candidate, parts in zip(candidates, zip(*by_part, strict=True), strict=True):
        loader = EvalLoaderConfig(label=rows.label, dataset=DatasetConfig(parts=[*parts]) if parts[1:] else parts[0])
        # A plan needs training data. These rows stand in for it, and are tokenized once for both.
        training = loader.with_changes({"dataset.on_overlap": "keep"})
        config = candidate.config.with_changes({"train_loader": training, "eval_loader": loader, "test_loader": None})
        with chdir(candidate.home):
            objective = candidate.rewarding or _fitting_objective(config, candidates)
        configs.append(config.with_changes({"objective": objective}))
    return configs


def _datasets_for(
    part: Part, candidates: Sequence[Candidate], columns: Mapping[str, str] | None
) -> list[DatasetConfig]:
    """Each model writes its prompts as in training. The rows have its own keys if they fit, and else another's."""
    own = {}
    for each in candidates:
        with chdir(each.home):
            own[each.name] = part.formats.get(each.name) or like_training(each.config, part.file)
    known = [*part.formats.values(), *own.values()]
    shapes = [{key: getattr(each, key) for key in _SHAPE} for each in known]
    may_fetch = any(each.fetch_images for each in known)
    datasets = []
    for each in candidates:
        config, dataset = each.config, own[each.name]
        # The command has no option for rows that are too long. A warning counts those that are cut.
        cutting = dataset.on_too_long or ("split" if config.task.is_causal and not each.rewarding else "truncate")
        dataset = dataset.with_changes({"on_too_long": cutting, "fetch_images": may_fetch}).as_evaluated()
        choices = [_named(config, columns)] if columns else [{}, *shapes, *_plain_shapes(config)]
        with chdir(each.home):
            datasets.append(max(map(dataset.with_changes, choices), key=partial(_fit_of_shape, each)))
    return datasets


def _plain_shapes(config: Config) -> Iterator[dict[str, Any]]:
    """Naming even our own keys lets a row have others beside them, which a warning then lists."""
    yield dict.fromkeys(_SHAPE) | {"columns": config.task.default_columns or None}
    if not config.task.default_columns:
        yield from (_named(config, {"prompt": prompt, "response": response}) for prompt, response in _USUAL_COLUMNS)
        yield _named(config, {"messages": "messages", "tools": "tools"})


def _named(config: Config, columns: Mapping[str, str]) -> dict[str, Any]:
    settings = {"columns": {**config.task.default_columns, **columns}}
    try:
        FormatConfig.model_validate(settings)
    except ValidationError as error:
        raise ConfigError("--column", explain(error, settings, FormatConfig)[0].error) from None
    return dict.fromkeys(_SHAPE) | settings


def _fit_of_shape(candidate: Candidate, dataset: SourceConfig) -> list[tuple[int, int]]:
    """Only the built-in rewards need a row to have a reply."""
    rewarding = candidate.rewarding
    needs_replies = not rewarding or any(each in BUILT_IN for each in rewarding.rewards)
    objectives = [WANTED_REPLIES if needs_replies else None, rewarding]
    return [_fit(candidate.config, dataset, each) for each in objectives if each]


def _fit(config: Config, dataset: SourceConfig, objective: ObjectiveConfig) -> tuple[int, int]:
    """Returns how many of the first rows are examples with a prompt, and how many are examples at all."""
    parser = TASKS[config.task.name].PARSER(config.with_changes({"objective": objective}))
    try:
        found = list(good_rows(open_examples(dataset), parser.parse, dataset, _ROWS_TRIED))
    except UserError:
        found = []
    return sum(not isinstance(each, Text) for each in found), len(found)


def _fitting_objective(config: Config, candidates: Sequence[Candidate]) -> ObjectiveConfig:
    """A run that is compared with its base keeps its objective, if that can read the rows. Others share one."""
    if not config.task.is_causal:
        return config.objective
    own = [config.objective] if len(candidates) == 1 and candidates[0].run else []
    # Rows without replies can still be scored by the teacher of a run that samples its own.
    sampling = [each.config.objective for each in candidates if each.config.objective.samples_replies]
    choices = [*own, PAIRS, WANTED_REPLIES, *sampling[:1]]
    parts = config.train_loader.sources("").values()
    counts = [sum(_fit(config, part, each)[1] for part in parts) for each in choices]
    return choices[np.argmax(counts)] if any(counts) else WANTED_REPLIES


def shared_rows(sets: Sequence[ExampleSet], label: str) -> list[ExampleSet]:
    """Returns the rows that every model could read, as each of them reads them."""
    places = [_places(each) for each in sets]
    # A row may be several examples, such as the windows of a document, and must be as many for all models.
    shared = dict(reduce(and_, (Counter(each).items() for each in places)))
    if lost := len({place for each in places for place in each} - shared.keys()):
        log.warning(f"{label}: {count_rows(lost)} left out of the scores, because not all models take them alike.")
    return [rows.take(np.array([place in shared for place in own])) for rows, own in zip(sets, places, strict=True)]


def untrained(sets: Sequence[ExampleSet], trained: Sequence[ExampleSet | None]) -> NDArray[np.bool_]:
    """Returns which of the shared rows have a prompt that no run has trained. Each set is as that run reads it."""
    is_unseen = np.ones(len(sets[0]), bool)
    for rows, own in zip(sets, trained, strict=True):
        if own is not None:
            is_unseen &= np.isin(rows.indices, unseen(rows, own).indices)
    return is_unseen


def sampled(rows: ExampleSet, count: int | None) -> NDArray[np.bool_]:
    """Returns which rows are in a random sample of this size. It is the same sample each time."""
    return np.isin(rows.indices, rows.split_off([count], _SAMPLE_SEED)[0].indices if count else rows.indices)


def _places(rows: ExampleSet) -> list[tuple[int, int, int]]:
    return list(zip(rows.locate()[0].tolist(), rows.column("file").tolist(), rows.column("line").tolist(), strict=True))
