"""Plans a run that samples its replies, and tries its rewards on made-up replies before the weights load."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from itertools import chain, cycle, islice

from transformers import TrainerState

from llmfoundry.config.user_code import UserCode
from llmfoundry.data.indexed.loader import ExampleSet, IndexedLoader
from llmfoundry.data.indexed.prompts import PromptLoader
from llmfoundry.data.rows.examples import Chat, as_chat
from llmfoundry.models.generation.generator import Reply, Request
from llmfoundry.objectives.rl.grpo import GRPO
from llmfoundry.objectives.rl.rewards import REWARD
from llmfoundry.objectives.rl.rollouts import SamplingObjective, reference_of, rollout_of
from llmfoundry.objectives.rl.turns import Conversation
from llmfoundry.preflight.data import TrainingData
from llmfoundry.preflight.findings import Findings, Notice
from llmfoundry.preflight.scorers import NEEDS, unknown_best_metric
from llmfoundry.scoring.built_in import BUILT_IN
from llmfoundry.scoring.completion import Completion
from llmfoundry.scoring.scorer import Logged, Scorer
from llmfoundry.tasks.causal_lm import CausalLMTask
from llmfoundry.tasks.task import Task
from llmfoundry.utils.exceptions import ConfigError, UserCodeError
from llmfoundry.utils.key_names import user_key
from llmfoundry.utils.words import counted

_ROWS_TRIED = 2
_BATCHES_PLANNED = 2
# An untrained model often writes nothing that a reward function looks for.
_MADE_UP_REPLIES = "The answer is 42.", "I do not know"
_FIRST_STEP = TrainerState(max_steps=1, epoch=0)


def with_rollouts(data: TrainingData, task: Task) -> TrainingData:
    """Returns the data as the plan must count it, in which each prompt stands for its longest possible replies."""
    objective, loader = task.objective, data.loader
    if not (isinstance(objective, SamplingObjective) and isinstance(loader, IndexedLoader)):
        return data
    settings = objective.settings
    updates, replies = getattr(settings, "num_iterations", 1), settings.num_generations
    own = {each.name: getattr(loader, each.name) for each in fields(loader)}
    return replace(
        data,
        loader=PromptLoader(**own, updates=updates, replies=replies, reply_tokens=settings.max_completion_length),
        step_size=f"{counted(loader.batch_size, 'prompt')} x {replies:,} sampled",
        longest=objective.planned(data.longest)[0],
        first_batches=[[*chain(*map(objective.planned, each))] for each in data.first_batches[:_BATCHES_PLANNED]],
        figures={name: value for name, value in data.figures.items() if name != "labelled_tokens_per_epoch"},
    )


def check_rewards(task: Task, data: TrainingData, evaluated: Mapping[str, IndexedLoader], findings: Findings) -> None:
    """Also tries the user's `metrics`, for which rows without a reply have no right answer to be tried on."""
    if not (isinstance(task, CausalLMTask) and isinstance(task.objective, GRPO)):
        return
    assert isinstance(data.loader, IndexedLoader)
    config, rewards, logged, errors_before = task.config, task.objective.rewards.scorers, Logged(), len(findings.errors)
    sets = {"the training data": data.loader.examples} | {label: each.examples for label, each in evaluated.items()}
    for scorer in rewards.values():
        if scorer.is_built_in:
            findings.attempt(_check_references, task, scorer.code, sets)
        elif scorer.code.is_users:
            findings.attempt(_try_reward, task, scorer, sets, logged, findings)
    for code in (each for each in config.metrics if each.is_users and not errors_before):
        for loader in evaluated.values():
            findings.attempt(_try, task, Scorer(code), loader.examples, 1, logged)
    known = [REWARD, *rewards, *(each.name for each in config.metrics), *logged.metrics, "cut_off"]
    if config.judged_by not in known and len(findings.errors) == errors_before:
        findings.errors.append(unknown_best_metric(config.judged_by, known))


def _try(task: CausalLMTask, scorer: Scorer, rows: ExampleSet, replies: int, logged: Logged, advice: str = "") -> None:
    """Calls a function with this many replies to each of a few rows."""
    scorer.check_columns(rows.column_names())
    completions = [*_made_up(task, rows, [*islice(cycle(_MADE_UP_REPLIES), replies)])]
    try:
        scorer(completions, _FIRST_STEP, logged)
    except UserCodeError as error:
        forms = {"text" if isinstance(each.prompt, str) else "a list of messages" for each in completions}
        error.error += (
            f" It was tried on made-up replies, such as {completions[-1].reply.text!r}. A completion has the form of "
            f"its prompt, which here is {' or '.join(sorted(forms))}.{advice}"
        )
        raise


def _try_reward(
    task: CausalLMTask, scorer: Scorer, sets: Mapping[str, ExampleSet], logged: Logged, findings: Findings
) -> None:
    """The first set is the training data."""
    assert isinstance(task.objective, GRPO)
    (trained, *evaluated), replies = sets.values(), task.objective.settings.num_generations
    _try(task, scorer, trained, replies, logged)
    for rows in evaluated:
        _try(task, scorer, rows, 1, logged, advice=" An evaluation has only one reply to each prompt.")
    try:
        scorer([*_made_up(task, trained, [""] * replies)], _FIRST_STEP)
    except UserCodeError as error:
        findings.warnings.append(Notice("empty_reply", f"An empty reply would stop the run: {error.error}"))


def _made_up(task: CausalLMTask, rows: ExampleSet, texts: Sequence[str]) -> Iterator[Completion]:
    """Yields these replies to the first rows whose prompts are text, and to the first chats."""
    tokenizer = task.tokenizer
    chats = (each for each in rows if isinstance(rows.row_of(each), Chat))
    others = (each for each in rows if not isinstance(rows.row_of(each), Chat))
    for example in chain(islice(others, _ROWS_TRIED), islice(chats, _ROWS_TRIED)):
        row = rows.source_of(example)
        for text in texts:
            reply = Reply([*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id], has_ended=True)
            conversation = Conversation(as_chat(row.example), Request(example.sequences[0].ids, len(reply.ids)), task)
            conversation.add_reply(reply)
            yield rollout_of(example, row, conversation, task).completion


def _check_references(task: CausalLMTask, code: UserCode, sets: Mapping[str, ExampleSet]) -> None:
    for label, rows in sets.items():
        references = (reference_of(as_chat(row), task) for row in rows.parsed())
        if all(BUILT_IN[code]([[each.message]], [[each.message]]) == [None] for each in references if each):
            reason = f"no row of {label} has a reply that {NEEDS.get(code, 'could be compared')}"
            advice = f"Name the column of the right reply in {user_key('dataset.columns')}"
            example = "{prompt: question, response: answer}"
            raise ConfigError(code.key, f"{code} would score nothing, for {reason}. {advice}, as in {example}.")
