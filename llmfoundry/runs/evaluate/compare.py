"""Compares a run with its base, or several models with each other. All is checked before the first weights load."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir
from dataclasses import dataclass, replace
from itertools import chain, product

import numpy as np
from numpy.typing import NDArray

from llmfoundry.config import Config
from llmfoundry.data.indexed.loader import ExampleSet, IndexedLoader
from llmfoundry.data.readers.sources import errors_for_command
from llmfoundry.models.generation.generator import USUAL_NEW_TOKENS
from llmfoundry.objectives.rl.rewards import REWARD
from llmfoundry.preflight.data.holdout import has_trained_image
from llmfoundry.preflight.data.row_problems import count_rows
from llmfoundry.runs.evaluate import models, rows
from llmfoundry.runs.evaluate.comparison import BASE, TUNED, Comparison
from llmfoundry.runs.evaluate.history import best_validation, differing, settings_of
from llmfoundry.runs.evaluate.models import Candidate, Options, Result, Trial
from llmfoundry.runs.evaluate.rows import OVERLAP, UNSEEN_FILE, Part, RowSet
from llmfoundry.runs.user_files import FILE_FLAGS, UserFile
from llmfoundry.tasks.causal_lm import CausalLMTask
from llmfoundry.tasks.task import GenerativeTask, Task
from llmfoundry.utils.exceptions import BadImageError, ConfigError, UserError
from llmfoundry.utils.key_names import user_key
from llmfoundry.utils.terminal import log
from llmfoundry.utils.words import counted

_FLAGS = {"columns": "--column", "encoding": "--encoding", "sheet": "--sheet", "image_folder": "--image-folder"}
_EXAMPLE_OF_COLUMNS = (
    "--column, as in {prompt: question, response: answer}",
    "--column, as in --column prompt=ask --column response=say",
)
_OF_TOKENS = "loss", "perplexity", "token_accuracy"
# These warnings are about training on the rows.
_NOT_ABOUT_SCORES = OVERLAP, "duplicates"


@dataclass(frozen=True)
class _Round:
    """One set of rows, with each model's trial and its own tokens of them."""

    row_set: RowSet
    trials: list[Trial]
    loaders: list[IndexedLoader]
    is_trained: bool = False

    def keeping(self, is_kept: NDArray[np.bool_]) -> "_Round":
        return replace(self, loaders=[replace(each, examples=each.examples.take(is_kept)) for each in self.loaders])

    @property
    def examples(self) -> ExampleSet:
        return self.loaders[0].examples


def compare(paths: Sequence[str], data: UserFile | None, options: Options, is_brief: bool = False) -> list[Comparison]:
    """Returns a comparison for each data set.

    With `is_brief` there is only the first, by the figure that the runs follow, and no reply is generated for a loss.
    """
    if options.columns and not data:
        raise ConfigError("--column", "it describes a file, and none is named.")
    flags = FILE_FLAGS if data else ()
    with errors_for_command(flags, BadImageError), models.opened_candidates(paths, options) as candidates:
        if len(candidates) == 1 and candidates[0].run:
            return _with_its_base(candidates[0], data, options)
        rounds = [_on_file(data, candidates, options)] if data else _on_held_out(candidates, options)
        rounds = rounds[:1] if is_brief else rounds
        tasks = [_tuned_tasks(candidates, each) for each in rounds]
        return [_with_each_other(candidates, *pair, options, is_brief) for pair in zip(rounds, tasks, strict=True)]


def _with_its_base(candidate: Candidate, data: UserFile | None, options: Options) -> list[Comparison]:
    assert candidate.run
    with chdir(candidate.home):
        if data:
            chosen = _on_file(data, [candidate], options)
            trial, loaders = chosen.trials[0], {chosen.row_set.label: chosen.loaders[0]}
        else:
            trial = models.trial_of(candidate, candidate.config)
            loaders = _own_sets(candidate, trial, options.rows)
        models.check_base(candidate.run, trial)
        task, blocks = (
            models.tuned_task(candidate, trial),
            {k: models.blocks_of(v.examples) for k, v in loaders.items()},
        )
        log.info("Evaluating the base model.")
        policy = models.policy_of(trial, loaders)
        start = models.start_to_improve_on(candidate.config)
        base = models.score(trial, trial.plan.task, start, policy, loaders, blocks)
        log.info("Evaluating the tuned model.")
        tuned = models.score(trial, task, candidate.run, policy, loaders, blocks)
    _warn_of_rows_without_reply(task, tuned)
    name, asked_for = candidate.config.task.name, _asked_for([candidate], options)
    sides = {label: {BASE: base[label], TUNED: tuned[label]} for label in loaders}
    falling = _falling([candidate], next(iter(tuned.values())))
    return [Comparison(label, name, each, asked_for, falling, is_against_base=True) for label, each in sides.items()]


def _asked_for(candidates: Sequence[Candidate], options: Options) -> str | None:
    """Returns the first scorer that the user has added, or else the figure that all runs have followed."""
    if options.metrics:
        return candidates[0].config.metrics[0].name
    followed = {each.run.config().best_metric for each in candidates if each.run}
    return (followed.pop() if len(followed) == 1 else None) or (REWARD if candidates[0].rewarding else None)


def _falling(candidates: Sequence[Candidate], result: Result) -> set[str]:
    configs = [each.model.config() for each in candidates]
    return {name for name in result.figures if not all(each.is_greater_better(name) for each in configs)}


def _own_sets(candidate: Candidate, trial: Trial, most_rows: int | None) -> dict[str, IndexedLoader]:
    if not (whole := rows.held_out(candidate, trial.plan)):
        raise ConfigError("--data", f"the run held no rows out, so {UNSEEN_FILE}")
    for warning in (each for each in trial.warnings if each.type == OVERLAP):
        log.warning(str(warning))
    return {k: replace(v, examples=v.examples.take(rows.sampled(v.examples, most_rows))) for k, v in whole.items()}


def _on_file(data: UserFile, candidates: Sequence[Candidate], options: Options) -> _Round:
    """Leaves out the rows whose prompts were trained, unless the user has asked for nothing but those."""
    try:
        whole = _read(RowSet(data.path.name, [Part(data)]), candidates, options)
    except UserError as error:
        for problem, (key, flag) in product((error, *error.others), _FLAGS.items()):
            problem.error = problem.error.replace(f"eval_loader.dataset.{key}", user_key(flag)).replace(
                *_EXAMPLE_OF_COLUMNS
            )
        raise
    # The rows are read twice, and the second time as evaluation data.
    warnings = {(each.type, each.line): each for trial in whole.trials for each in trial.warnings}
    for warning in warnings.values():
        if warning.file == str(data.path) and warning.type not in _NOT_ABOUT_SCORES:
            log.warning(str(warning))
    if not whole.examples:
        raise ConfigError("--data", f"{data.path} has no row that all the models can take.")
    trained = [*map(rows.trained_rows, candidates)]
    whole = _with_room_to_reason(whole, candidates, trained)
    unseen = _unseen(whole, trained, str(data.path))
    if not unseen.examples:
        log.warning(f"Every prompt of {data.path} was trained, so the scores show only what was memorized.")
    chosen = unseen if unseen.examples else replace(whole, is_trained=True)
    return chosen.keeping(rows.sampled(chosen.examples, options.rows))


def _with_room_to_reason(
    whole: _Round, candidates: Sequence[Candidate], trained: Sequence[ExampleSet | None]
) -> _Round:
    """A test file often has only the answers, and a limit that followed those would cut off every model's reasoning."""
    limit = 0
    for candidate, trial, own in zip(candidates, whole.trials, trained, strict=True):
        are_prompts = any(each.config.objective.samples_replies for each in (candidate, trial))
        if own and not are_prompts and isinstance(task := trial.plan.task, CausalLMTask):
            longest = own.take(own.column("labelled_tokens").argsort()[-1:])
            with chdir(candidate.home):
                (example,) = longest.examples()
                turns = chain(*task.to_predict(example, longest.source_of(example)))
            reasoned = (
                each for each in turns if task.parse_reply(each.prompt.tolist(), each.reference.tolist()).reasoning
            )
            limit = max([limit, *(each.limit for each in reasoned)])
    if limit < max(USUAL_NEW_TOKENS + 1, 1.5 * whole.examples.column("labelled_tokens").max()):
        return whole
    return replace(
        whole, trials=[each.with_reply_limit(each.config.task.max_new_tokens or limit) for each in whole.trials]
    )


def _on_held_out(candidates: Sequence[Candidate], options: Options) -> list[_Round]:
    """Returns what each run has held out and no other has trained. A set that several runs have counts once."""
    owned = [(each.name, own) for each in candidates if each.run for own in rows.copies_of_held_out(each)]
    trained = [*map(rows.trained_rows, candidates)] if owned else []
    rounds: dict[bytes, _Round] = {}
    copies = set()
    for name, row_set in owned:
        if (files := tuple(part.file for part in row_set.parts)) in copies:
            continue
        copies.add(files)
        if any(each.row_set.label == row_set.label for each in rounds.values()):
            row_set = replace(row_set, label=f"{row_set.label} of {name}")
        unseen = _unseen(_read(row_set, candidates, options), trained, row_set.label)
        if unseen.examples:
            content = unseen.examples.column("content_hash").tobytes()
            rounds.setdefault(content, unseen.keeping(rows.sampled(unseen.examples, options.rows)))
    if not rounds:
        reason = "each row that one run held out was trained by another" if owned else "no rows were held out"
        raise ConfigError("--data", f"{reason}, so name a file of rows that no model has trained on.")
    return list(rounds.values())


def _read(row_set: RowSet, candidates: Sequence[Candidate], options: Options) -> _Round:
    trials = []
    for candidate, config in zip(candidates, rows.configs_for(row_set, candidates, options.columns), strict=True):
        try:
            with chdir(candidate.home):
                trials.append(_trial_with_tools_if_possible(candidate, config))
        except UserError as error:
            for problem in (error, *error.others) if candidates[1:] else ():
                problem.prefixed(f"For {candidate.name}: ")
            raise
    loaders = [each.plan.eval_loaders[row_set.label] for each in trials]
    shared = rows.shared_rows([each.examples for each in loaders], row_set.label)
    return _Round(row_set, trials, [replace(each, examples=own) for each, own in zip(loaders, shared, strict=True)])


def _trial_with_tools_if_possible(candidate: Candidate, config: Config) -> Trial:
    """A model is offered the tools of another's run, and its own chat template may have no way to write them."""
    try:
        return models.trial_of(candidate, config)
    except ConfigError as error:
        if error.key != "objective.tools" or candidate.config.objective.samples_replies:
            raise
    log.warning(f"{candidate.name} gets no tools, because its chat template cannot write them.")
    return models.trial_of(candidate, config.with_changes({"objective.tools": []}))


def _unseen(whole: _Round, trained: Sequence[ExampleSet | None], name: str) -> _Round:
    if not whole.examples:
        return whole
    unseen = whole.keeping(rows.untrained([each.examples for each in whole.loaders], trained))
    who = "a run" if trained[1:] else "the run"
    if unseen.examples and (seen := whole.examples.row_count - unseen.examples.row_count):
        log.warning(f"{name}: {count_rows(seen)} left out of the scores, because {who} trained the same prompt.")
    if known := np.count_nonzero(np.any([has_trained_image(unseen.examples, each) for each in trained if each], 0)):
        what = f"about an image that {who} trained with other prompts, so the scores may be higher than on new images"
        log.warning(f"{name}: {count_rows(int(known))} {what}.")
    return unseen


def _tuned_tasks(candidates: Sequence[Candidate], chosen: _Round) -> list[Task]:
    tasks = []
    for candidate, trial in zip(candidates, chosen.trials, strict=True):
        with chdir(candidate.home):
            tasks.append(models.tuned_task(candidate, trial))
    return tasks


def _with_each_other(
    candidates: Sequence[Candidate], chosen: _Round, tasks: Sequence[Task], options: Options, is_brief: bool
) -> Comparison:
    runs = {each.name: each.run for each in candidates if each.run}
    asked_for = _asked_for(candidates, options) or ("loss" if is_brief else None)
    is_generative, label = isinstance(tasks[0], GenerativeTask), chosen.row_set.label
    have_same_tokens = tasks[0].config.objective.samples_replies or _have_same_targets(chosen.loaders, tasks)
    predicts = not (is_brief and is_generative and have_same_tokens and asked_for == "loss")
    blocks, results = {label: models.blocks_of(chosen.examples)}, {}
    for candidate, trial, task, loader in zip(candidates, chosen.trials, tasks, chosen.loaders, strict=True):
        log.info(f"Evaluating {candidate.name} on {label}.")
        with chdir(candidate.home):
            policy = models.policy_of(trial, {label: loader})
            (result,) = models.score(trial, task, candidate.model, policy, {label: loader}, blocks, predicts).values()
        figures = {name: value for name, value in result.figures.items() if have_same_tokens or name not in _OF_TOKENS}
        predictions = [each | chosen.row_set.origin(each) for each in result.predictions]
        results[candidate.name] = Result(figures, predictions, result.replicates)
    return Comparison(
        label,
        candidates[0].config.task.name,
        results,
        asked_for,
        _falling(candidates, result),
        notes=[*_doubts(candidates, chosen, results, have_same_tokens)],
        best_validation={name: best_validation(run) for name, run in runs.items()},
        settings=differing({name: settings_of(run) for name, run in runs.items()}),
    )


def _doubts(
    candidates: Sequence[Candidate], chosen: _Round, results: Mapping[str, Result], have_same_tokens: bool
) -> Iterator[str]:
    """Yields what a reader must know before trusting the comparison."""
    if chosen.is_trained:
        yield "A run has trained each of these rows, so the scores show only what was memorized."
    if unknown := [each.name for each in candidates if not each.run or each.config.is_chunked]:
        yield f"Whether {' or '.join(unknown)} has trained these rows is not known."
    rewarded = [each for each in candidates if each.config.objective.rewards]
    if len({_definition_of_reward(each) for each in rewarded}) > 1 or 0 < len(rewarded) < len(candidates):
        yield f"The reward is that of {rewarded[0].name}, which not all the models were trained for."
    if (objective := chosen.trials[0].config.objective).samples_replies and objective.has_teacher:
        student = next(each.name for each in candidates if each.config.objective.samples_replies)
        yield f"The loss is the divergence from the teacher of {student}, on each model's own replies."
    if not have_same_tokens:
        yield "The loss is left out, because the models do not predict the same tokens."
    # A row of several turns shows the reference of each model's own first error.
    references = ([row["reference"] for row in each.predictions if "turns" not in row] for each in results.values())
    if other := sum(any(each != row[0] for each in row) for row in zip(*references, strict=False)):
        yield f"The runs read {counted(other, 'row')} as asking for different replies. --column can settle that."


def _definition_of_reward(candidate: Candidate) -> tuple[object, ...]:
    objective = candidate.config.objective
    with chdir(candidate.home):
        functions = [code.digest() if code.is_users else code for code in objective.rewards]
    return *functions, *(dict(objective)["reward_weights"] or [1] * len(functions))


def _have_same_targets(loaders: Sequence[IndexedLoader], tasks: Sequence[Task]) -> bool:
    """Whether the models' losses are on the same tokens, or on the same classes."""

    def targets(loader: IndexedLoader, task: Task) -> object:
        if task.config.task.name.endswith("classification"):
            return sorted(task.parser.labels or ()), loader.examples.size.labelled_tokens
        sequences = (each for example in loader.examples for each in example.sequences)
        return [(each.ids[each.labelled].tobytes(), each.targets.tobytes()) for each in sequences]

    first, *others = map(targets, loaders, tasks)
    return all(each == first for each in others)


def _warn_of_rows_without_reply(task: Task, results: Mapping[str, Result]) -> None:
    objective = task.config.objective
    if isinstance(task, GenerativeTask) and not (objective.learns_preferences or objective.samples_replies):
        for result in results.values():
            if blank := sum(not each["reference"] for each in result.predictions):
                log.warning(f"Nothing is generated for {counted(blank, 'row')} without a prompt and a reply.")
