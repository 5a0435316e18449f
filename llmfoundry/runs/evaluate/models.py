"""Opens the models that are compared, and runs each on its rows."""

import datetime
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils.memory import clear_device_cache
from numpy.typing import NDArray

from llmfoundry.checkpoints.store import Checkpoint, find_checkpoint
from llmfoundry.config import Config
from llmfoundry.config.schema.objective import CustomConfig, ObjectiveConfig
from llmfoundry.config.schema.task import TEXT_GENERATION, TEXT_TO_TEXT
from llmfoundry.config.user_code import BUILT_IN_SCORERS, UserCode, with_each_code
from llmfoundry.data.indexed.loader import ExampleSet, IndexedLoader
from llmfoundry.data.readers.sources import for_command
from llmfoundry.distributed.world import planned_world
from llmfoundry.engines.choice import ONE_PROCESS, build_for_evaluation
from llmfoundry.engines.device_check import fall_back_on_faults
from llmfoundry.engines.precision import precision_for_use
from llmfoundry.engines.replicated import SingleEngine
from llmfoundry.engines.spread import SpreadEngine, is_too_large
from llmfoundry.models.attention.forest import without_cudnn_attention
from llmfoundry.objectives import build_objective
from llmfoundry.objectives.custom import loaded
from llmfoundry.preflight.checks import make_plan
from llmfoundry.preflight.data.holdout import joined_by_image
from llmfoundry.preflight.findings import Findings, Notice
from llmfoundry.preflight.memory.estimate import memory_of_model
from llmfoundry.preflight.openers import opener_for
from llmfoundry.preflight.plan import Plan, ample_budget
from llmfoundry.preflight.scorers import with_scored_columns
from llmfoundry.preflight.task import share_layout_with_teacher
from llmfoundry.runs.pretrained import Model, Pretrained, opened_model
from llmfoundry.runs.run import Run
from llmfoundry.scoring.scorer import Scorer
from llmfoundry.storage.location import locate
from llmfoundry.tasks import TASKS
from llmfoundry.tasks.task import Prediction, Task
from llmfoundry.training.evaluate import Evaluator
from llmfoundry.training.features import filled_cache
from llmfoundry.training.policy import EnginePolicy
from llmfoundry.utils.exceptions import (
    BadImageError,
    ConfigError,
    EvalDataLoaderLocation,
    RunFolderError,
    UserError,
    raise_together,
)
from llmfoundry.utils.terminal import log

MOST_BLOCKS = 30
_METRIC_FLAG = "--metric"
_NOT_TRAINING = {
    **dict.fromkeys(("best_metric", "greater_is_better", "early_stopping_patience", "callbacks")),
    "keep_best": False,
    "eval_subset_num_batches": -1,
}

Figures = dict[str, float]


@dataclass(frozen=True)
class Options:
    rows: int | None = None
    max_new_tokens: int | None = None
    metrics: Sequence[Any] = ()
    """Scorers to add: their names, or the functions."""

    columns: Mapping[str, str] | None = None
    trust_code: bool = False


@dataclass(frozen=True)
class Candidate:
    name: str
    model: Model
    config: Config
    home: Path
    """The directory in which its relative paths start."""

    reply_limit: int | None = None
    """The limit that the user has asked for."""

    rewarding: ObjectiveConfig | None = None
    """The objective that gives it a reward, if any of the compared runs has learned from rewards."""

    @property
    def run(self) -> Run | None:
        return self.model if isinstance(self.model, Run) else None


@dataclass(frozen=True)
class Trial:
    """A model that is ready to be scored: all is checked, and no weights are loaded."""

    config: Config
    plan: Plan
    """Its task is that of the base model."""

    warnings: list[Notice]
    engine_type: type[SingleEngine]

    def with_reply_limit(self, limit: int) -> "Trial":
        """The rows stay as they were planned."""
        is_sampled = self.config.objective.samples_replies
        change = {"objective.max_completion_length" if is_sampled else "task.max_new_tokens": limit}
        task = self.plan.task.with_config(self.plan.task.config.with_changes(change))
        if is_sampled and task.objective:
            task.objective = build_objective(task.config.objective, task.objective.max_seq_len)
        return replace(self, config=self.config.with_changes(change), plan=replace(self.plan, task=task))


@dataclass(frozen=True)
class Result:
    """How one model did on one data set."""

    figures: Figures
    predictions: list[Prediction]
    replicates: list[Figures]
    """The figures without each block of rows in turn."""


@contextmanager
def opened_candidates(paths: Sequence[str], options: Options) -> Iterator[list[Candidate]]:
    if twice := [path for path, count in Counter(paths).items() if count > 1]:
        raise ConfigError("", f"{twice[0]} is named twice.")
    here, candidates = Path.cwd(), []
    with ExitStack() as stack:
        for path in paths:
            model = stack.enter_context(opened_model(path, options.trust_code))
            candidates.append(Candidate(path, model, model.config(), Path.cwd(), options.max_new_tokens))
            stack.enter_context(chdir(here))
        shared: dict[str, Any] = {"metrics": _metrics_of_all(candidates, [*map(_added_scorer, options.metrics)])}
        # Otherwise rounding would set an export apart from its run.
        if any(map(_computes_in_fp32, candidates)):
            shared["precision"] = "fp32"
        yield _with_rewards(
            [_for_evaluation(each, shared, options, len(paths) == 1) for each in _of_one_task(candidates)]
        )


def _with_rewards(candidates: list[Candidate]) -> list[Candidate]:
    """All models get the rewards of the first run that has any, and the most room. A run keeps its own tools."""
    if not (rewarded := [each for each in candidates if each.config.objective.rewards]):
        return candidates
    with chdir(rewarded[0].home):
        first = with_each_code(rewarded[0].config.objective, lambda _, code: _anchored(code))
    room = max(dict(each.config.objective)["max_completion_length"] for each in rewarded)

    def rewarding(candidate: Candidate) -> ObjectiveConfig:
        if not candidate.config.task.is_causal:
            reason = f"{rewarded[0].name} is scored by its rewards, which need a causal model, and {candidate.name}"
            raise ConfigError("", f"{reason} is none.")
        own = dict(candidate.config.objective if candidate.config.objective.samples_replies else first)
        return first.with_changes({"max_completion_length": room, **{key: own[key] for key in ("tools", "max_turns")}})

    return [replace(each, rewarding=rewarding(each)) for each in candidates]


def _computes_in_fp32(candidate: Candidate) -> bool:
    if candidate.run:
        return candidate.config.precision == "fp32"
    return candidate.model.training_dtype == torch.float32 and planned_world(1).device.type == "cpu"


def _of_one_task(candidates: list[Candidate]) -> Iterator[Candidate]:
    """A plain model that has the right class takes the task of the first run, as a T5 does that of a summarizer."""
    first = next((each for each in candidates if each.run), candidates[0])
    for each in candidates:
        ours, theirs = each.config.task.name, first.config.task.name
        if ours == theirs or {ours, theirs} == {TEXT_GENERATION, TEXT_TO_TEXT}:
            yield each
        elif isinstance(each.model, Pretrained) and ours == TEXT_TO_TEXT and TASKS[ours].KIND == TASKS[theirs].KIND:
            yield replace(each, config=each.model.with_model(first.config))
        else:
            raise ConfigError("", f"{first.name} is for {theirs} and {each.name} for {ours}, so they share no figure.")


def _added_scorer(named: Any) -> UserCode:
    """Loads a scorer of the user's here, since its name is relative to this directory and not to a run's."""
    scorer = UserCode.of(named, _METRIC_FLAG)
    Scorer(scorer)
    return _anchored(scorer)


def _anchored(code: UserCode) -> UserCode:
    """Returns a name that means the same in any directory."""
    is_local = code.path or (code.model and Path(code.model).is_dir())
    return UserCode.of(str(Path(code).absolute()), code.key, code.is_trusted) if is_local else code


def _metrics_of_all(candidates: Sequence[Candidate], added: Sequence[UserCode]) -> list[UserCode]:
    """Returns the scorers that the user adds and those of all runs, one of each name."""
    by_name = {each.name: each for each in added}
    rewards = {code.name for code in next(filter(None, (each.config.objective.rewards for each in candidates)), [])}
    for candidate in candidates:
        with chdir(candidate.home):
            # The built-in scorers are shown anyway, wherever they apply.
            own_rewards = (each for each in candidate.config.objective.rewards if each not in BUILT_IN_SCORERS)
            for scorer in (*candidate.config.metrics, *own_rewards):
                if scorer.name in (*by_name, *rewards):
                    continue
                if scorer in BUILT_IN_SCORERS or scorer.model or scorer.is_trusted:
                    by_name[scorer.name] = UserCode.of(_anchored(scorer), f"metrics.{len(by_name)}")
                else:
                    reason = "because it is code that a run names. Add --trust-code to run it."
                    log.warning(f"{scorer.name} is left out, {reason}")
    return list(by_name.values())


def _for_evaluation(candidate: Candidate, shared: Mapping[str, Any], options: Options, is_alone: bool) -> Candidate:
    config = candidate.config.with_changes({**shared, **_NOT_TRAINING})
    if not opener_for(config).HAS_BASE_MODEL:
        raise ConfigError("", f"{candidate.name} was trained from nothing. Score it with `llmfoundry translate --ref`.")
    if config.task.num_beams and options.max_new_tokens:
        config = config.with_changes({"task.max_new_tokens": options.max_new_tokens})
    if config.objective.samples_replies:
        config = config.with_changes({"objective.sampler": None})
    if config.objective.rewards:
        # No loss is computed, so no reference is needed.
        config = config.with_changes({"objective.beta": 0.0})
    with chdir(candidate.home):
        # Beside other models, a run is not scored by its own objective.
        if isinstance(config.objective, CustomConfig) and (is_alone or config.objective.name.is_trusted):
            config = config.with_changes({"objective": loaded(config.objective)})
        return replace(candidate, config=with_scored_columns(config, Findings()))


def plan_of(config: Config) -> tuple[Plan, list[Notice]]:
    findings = Findings()
    try:
        plan = make_plan(config, planned_world(1), datetime.date.today(), findings)
        findings.raise_errors()
    except UserError as error:
        for problem in (each for each in (error, *error.others) if isinstance(each, BadImageError)):
            if problem.location != EvalDataLoaderLocation:
                advice = "A run's own data tells which rows it has trained, so put the image back."
                problem.error = f"{for_command(problem.error, ())} {advice}"
        # Rows that also stand in for the training data would have each of their faults told twice.
        raise_together([each for each in (error, *error.others) if each.location == EvalDataLoaderLocation])
        raise
    return plan, findings.warnings


def _with_fitting_scorers(config: Config) -> Config:
    """Leaves out those of the runs' own scorers that cannot score these rows, such as one that needs a column."""
    inherited = {each.key for each in config.metrics} - {_METRIC_FLAG}
    try:
        if inherited:
            plan_of(config)
    except ConfigError as error:
        problems = (each for each in (error, *error.others) if isinstance(each, ConfigError))
        unfitting = {each.key: each for each in problems if each.key in inherited}
        for each in unfitting.values():
            log.warning(f"A scorer is left out. {each.error}")
        return config.with_changes({"metrics": [each for each in config.metrics if each.key not in unfitting]})
    return config


def trial_of(candidate: Candidate, config: Config) -> Trial:
    """Plans in the precision that the model needs, and on as many GPUs."""
    is_new_adapter = config.model.peft_config and not config.model.pretrained_lora_id_or_path
    # With this initialization a new adapter changes nothing. Some bases are exactly what the run began as.
    keeps_start = candidate.config.objective.improves_on_its_start or not is_new_adapter
    as_base = {} if keeps_start else {"model.peft_config.init_lora_weights": True}
    # The loss is that of the replies. With `carve`, this change could also change which rows are held out.
    if not config.train_loader.dataset.carve:
        config = config.with_changes({f"{key}.target_prompts": "none" for key in config.datasets})
    config, engine_type = _with_fitting_scorers(config), SingleEngine
    plan, warnings = plan_of(config.with_changes(as_base))
    if (precision := precision_for_use(config.precision, plan.world.device, plan.task.architecture)) != plan.precision:
        config = config.with_changes({"precision": precision})
        plan, warnings = plan_of(config.with_changes(as_base))
    if not config.model.quantization and is_too_large(memory_of_model(plan).weights, plan.world.device):
        config, engine_type = config.with_changes({"fast_path": False}), SpreadEngine
        plan, warnings = plan_of(config.with_changes(as_base))
    trial, limit = Trial(config, plan, warnings, engine_type), candidate.reply_limit
    return trial.with_reply_limit(limit) if limit and config.objective.samples_replies else trial


def tuned_task(candidate: Candidate, trial: Trial) -> Task:
    task = candidate.model.tuned_task(trial.config)
    task.album = trial.plan.task.album
    share_layout_with_teacher(task, trial.plan.task.frozen_task)
    if trial.config.objective.samples_replies:
        # The policy has the plan's objective sample, and the evaluator asks this task's for the rollouts.
        task.objective = trial.plan.task.objective
    return task


def check_base(run: Run, trial: Trial) -> None:
    if not run.has_its_base(trial.plan.task):
        name = "base model"
    elif not run.has_its_reference(trial.plan):
        name = "teacher" if trial.config.objective.has_teacher else "reference"
    else:
        return
    reason = f"The {name} no longer has the weights and the config that it had in training, so its figures would be"
    raise RunFolderError(f"{reason} another model's. Put those back.").at(str(run.location))


def start_to_improve_on(config: Config) -> Checkpoint | None:
    """Returns the checkpoint that a run on preferences or on its own samples went on from, if it did."""
    if not (config.objective.improves_on_its_start and (path := config.starting_checkpoint)):
        return None
    if not (checkpoint := find_checkpoint(locate(path))):
        log.warning(f"The run started from {path}, which is gone, so the base is the model before that.")
    return checkpoint


def policy_of(trial: Trial, loaders: Mapping[str, IndexedLoader]) -> EnginePolicy:
    """It loads the teacher or the reference, so the device's check has to settle their path before."""
    plan = trial.plan
    if frozen_task := plan.task.frozen_task:
        for task in (plan.task, frozen_task):
            fall_back_on_faults(task, plan.world, plan.precision)
        share_layout_with_teacher(plan.task, frozen_task)
    return EnginePolicy(plan, None, loaders, None)


def score(
    trial: Trial,
    task: Task,
    weights: Model | Checkpoint | None,
    policy: EnginePolicy,
    loaders: Mapping[str, IndexedLoader],
    blocks: Mapping[str, NDArray[np.int64]],
    predicts: bool = True,
) -> dict[str, Result]:
    """Loads the task's model with these weights, and scores it on each set. `blocks` has the block of each row."""
    clear_device_cache(garbage_collection=True)
    plan = trial.plan
    fall_back_on_faults(task, plan.world, plan.precision, generates=predicts)
    share_layout_with_teacher(task, plan.task.frozen_task)
    with without_cudnn_attention():
        features = filled_cache(plan, task, None, loaders.values())
    engine = build_for_evaluation(task, plan.world, plan.precision, replace(ONE_PROCESS, build=trial.engine_type))
    engine.module.read_features_from(features)
    if isinstance(weights, Checkpoint):
        weights.restore_weights(engine)
    elif weights:
        weights.restore(engine.module)
    evaluator = Evaluator(engine, ample_budget(plan.world, 0), policy)
    with without_cudnn_attention(), policy.evaluating(engine):
        return {label: _result(each, blocks[label], evaluator, task, predicts) for label, each in loaders.items()}


def blocks_of(rows: ExampleSet) -> NDArray[np.int64]:
    """Returns each row's block. Rows that have one prompt or one image are not independent, so they share one."""
    groups = rows.column("follow_up_hash")
    if (counts := rows.column("images")).any():
        # In a small set one image may have most rows, and would pass for a logo, which ties nothing.
        groups = joined_by_image(rows, np.where(counts, rows.sum_by_row(*rows.images()), groups))
    return np.unique(groups, return_inverse=True)[1] % MOST_BLOCKS


def _result(
    loader: IndexedLoader, blocks: NDArray[np.int64], evaluator: Evaluator, task: Task, predicts: bool
) -> Result:
    rows, numbers = loader.examples, range(blocks.max() + 1)
    figures, predictions = evaluator.evaluate(loader, predicts=True) if predicts else ({}, [])
    # A run on rewards has no loss to evaluate, and its replies would only be generated again.
    summed = () if task.config.objective.rewards else numbers
    sums = [evaluator.sums_of(replace(loader, examples=rows.take(blocks == each))) for each in summed]

    def without(block: int | None) -> Figures:
        total = {name: sum(sums[each][name] for each in numbers if each != block) for name in next(iter(sums), ())}
        kept = [each for each, own in zip(predictions, blocks.tolist(), strict=False) if own != block]
        return task.metrics(total, rows.take(blocks != block).size) | (task.figures(kept) if kept else {})

    replicates = [*map(without, numbers)] if blocks.any() else []
    return Result(figures or {"examples": len(rows), **without(None)}, predictions, replicates)
