"""The rows and rewards that reinforcement learning takes, and what it says about those that it cannot."""

import asyncio
import math
import re

import numpy as np
import pytest
from support.commands import previewed
from support.configs import LORA, changed
from support.data import write_jsonl
from support.models import make_tokenizer
from support.rl import even_ids, grpo_config, make_prompts
from support.runs import steps_of

import llmfoundry
from llmfoundry.config import load_config
from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.data.rows.examples import as_chat
from llmfoundry.objectives.rl.prompts import read_prompt
from llmfoundry.utils.exceptions import (
    CheckpointError,
    ConfigError,
    NoLearningSignalError,
    NonFiniteLossError,
    UserCodeError,
    UserError,
)

ASKED, ANSWERED = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
PATH, REWARDS = "train_loader.dataset.path", "objective.reward_funcs"


@pytest.fixture
def grpo(config, tmp_path):
    return grpo_config(config, tmp_path)


def _by_rank(completion_ids):
    return np.reshape(even_ids(completion_ids), (-1, 3)).argsort().argsort().ravel()


def _problems(config, kind="errors"):
    return " ".join(each["message"] for each in llmfoundry.validate(config)[kind])


@pytest.mark.parametrize(
    ("row", "columns", "texts"),
    [
        ({"prompt": "Q", "answer": "A long sentence of many words", "label": False, "text": "x"}, None, ["Q", ""]),
        ({"prompt": [ASKED], "chosen": "a", "rejected": "b"}, None, ["Q", ""]),
        ({"prompt": "Q", "system": "S", "response": None}, None, ["S", "Q", ""]),
        ({"messages": [ASKED, ANSWERED, ASKED]}, None, ["Q", "A", "Q", ""]),
        ({"messages": [ASKED, ANSWERED], "tests": ["x"]}, None, ["Q", "A"]),
        ({"instruction": "Q", "input": "I"}, None, ["Q\n\nI", ""]),
        ({"question": "Q", "answer": 12}, {"prompt": "question", "response": "answer"}, ["Q", "12"]),
        ({"question": "Q", "answer": 12}, {"prompt": "question"}, ["Q", ""]),
        ({"prompt": [{**ASKED, "content": "Own"}], "messages": [ASKED, ANSWERED]}, None, ["Own", "A"]),
        ({"prompt": "Own", "conversations": [ASKED, ANSWERED]}, None, ["Own", "A"]),
        ({"prompt": "Q", "messages": [ASKED, ANSWERED, ASKED, ANSWERED]}, None, ["Q", "A", "Q", "A"]),
    ],
)
def test_a_row_needs_only_a_prompt(row, columns, texts):
    prompt, left_out = read_prompt(row, FormatConfig(columns=columns))
    assert ([each["content"] for each in as_chat(prompt).messages], left_out) == (texts, [])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Q"}, "dataset.columns"),
        ({"prompt": [ASKED, ANSWERED]}, "apply_chat_template: false"),
        ({"prompt": "Q", "image": "a.png"}, "a.png is missing"),
        ({"prompt": "Q", "split": "test"}, "test data"),
    ],
)
def test_a_row_that_would_be_trained_wrongly_is_refused(row, message):
    with pytest.raises(UserError, match=message):
        read_prompt(row, FormatConfig())


def test_a_prompt_ends_where_the_reply_starts_and_its_reference_needs_no_room(grpo, tmp_path):
    rows = write_jsonl(
        tmp_path / "rows.jsonl", [{"messages": [ASKED, ANSWERED, ASKED, {**ANSWERED, "content": "B" * 600}]}]
    )
    (line,) = previewed(changed(grpo, {PATH: rows}), tmp_path)
    assert (
        line["input_ids"]
        == make_tokenizer().apply_chat_template([ASKED, ANSWERED, ASKED], add_generation_prompt=True)["input_ids"]
    )
    assert set(line["labels"]) == {-100}


def test_a_prompt_needs_room_for_its_replies(grpo):
    assert "max_completion_length" in _problems(changed(grpo, {"objective.max_completion_length": 512}))
    cut = {"objective.max_completion_length": 512, "max_seq_len": 30, "train_loader.dataset.on_too_long": "truncate"}
    steps = steps_of(llmfoundry.train(changed(grpo, {**cut, "max_duration": "1ba"})))
    assert steps[0]["tokens"] <= 6 * 30


def test_the_plan_counts_updates_and_the_references_weights(grpo):
    plans = [
        llmfoundry.validate(changed(grpo, {"objective.num_iterations": 2, "objective.beta": beta}))["plan"]
        for beta in (0, 1)
    ]
    assert (plans[0]["steps"], plans[0]["epochs"], plans[0]["labelled_tokens"]) == (12, 2, 10 * 2 * 3 * 5)
    assert plans[1]["memory_parts"]["weights"] == 2 * plans[0]["memory_parts"]["weights"]


def test_lora_has_a_higher_learning_rate(grpo):
    rates = [
        load_config(changed(grpo, {"optimizer": {}, "model.peft_config": each})).optimizer.lr for each in (None, LORA)
    ]
    assert rates == [1e-6, 5e-5]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective.reward_weights": [1, 2]}, "has 2 for 1"),
        ({"objective.loss_type": "bnpo"}, "dapo"),
        ({"objective.num_generations": 1}, "num_generations"),
        ({"max_duration": "1000tok"}, "known only once"),
        ({"objective": {"name": "distill", "teacher": "t", "top_k": 3}}, "on_policy"),
    ],
)
def test_settings_that_cannot_work(grpo, changes, message):
    with pytest.raises(ConfigError, match=message):
        load_config(changed(grpo, changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({REWARDS: lambda completions, solution: []}, "takes 'solution'"),
        ({REWARDS: lambda completions: 1.0}, "returned a float"),
        ({REWARDS: lambda completions: [*map(float, completions)]}, "made-up replies.* here is text"),
        ({REWARDS: lambda completions: [1e39] * len(completions)}, "returned 1e.39"),
        ({REWARDS: _by_rank, "train_loader.dataset.holdout": 0.3}, "only one reply to each prompt"),
        ({REWARDS: "number_match"}, "would score nothing"),
        ({"best_metric": "loss", "train_loader.dataset.holdout": 0.3}, "It has reward"),
    ],
)
def test_a_reward_is_tried_before_the_weights_load(grpo, changes, message):
    assert re.search(message, _problems(changed(grpo, changes)))


def test_a_reward_that_fails_only_on_an_empty_reply_gets_a_warning(grpo):
    config = changed(grpo, {REWARDS: lambda completions: [1 / len(each) for each in completions]})
    assert "An empty reply" in _problems(config, "warnings")


def test_rewards_are_weighted_logged_and_awaited_together(grpo, tmp_path):
    seen, meeting = {}, asyncio.Barrier(2)

    def reward(prompts, completions, references, trainer_state, log_metric, **others):
        seen.update(others, prompts=prompts, completions=completions, references=references, state=trainer_state)
        log_metric("mine", 7)
        return [None if number == 1 else 2.0 for number in others["number"]]

    async def waiting(completions, trainer_state):
        if trainer_state.max_steps > 1:
            await asyncio.wait_for(meeting.wait(), 30)
        return [1.0] * len(completions)

    rows = [{"messages": [ASKED, {**ANSWERED, "content": "x"}], "number": number} for number in (1, 2)]
    changes = {REWARDS: [reward, waiting, waiting, "exact_match"], "objective.reward_weights": [3, 1, -2, 5]}
    line = steps_of(llmfoundry.train(changed(grpo, {**changes, PATH: write_jsonl(tmp_path / "rows.jsonl", rows)})))[-1]
    wanted = {"reward": 2, "reward_1": 2, "waiting": 1, "waiting_3": 1, "exact_match": 0, "mine": 7}
    assert {key: line[key] for key in wanted} == wanted
    assert (seen["prompts"], seen["references"]) == ([[ASKED]] * 6, ["x"] * 6)
    assert (seen["state"].global_step, seen["completions"][0][0]["role"]) == (1, "assistant")


@pytest.mark.parametrize("fault", [lambda: math.nan, lambda: 1 / 0])
def test_a_failing_reward_names_its_row_after_a_checkpoint(grpo, fault, tmp_path):
    def fragile(completion_ids, number):
        return [fault() if each == 4 else rank for rank, each in zip(_by_rank(completion_ids), number, strict=True)]

    with pytest.raises(UserCodeError, match="Step 1 is saved") as raised:
        llmfoundry.train(changed(grpo, {REWARDS: fragile, "train_loader.dataset.shuffle": False}))
    assert "prompts.jsonl:4" in str(raised.value)
    assert (tmp_path / "run/checkpoints/step-1").exists()


def test_each_call_has_all_columns_and_one_may_be_named_references(grpo, tmp_path):
    seen = []

    def reward(completions, references, **others):
        seen.append((references[0], others["tests"][0]))
        return map(np.atleast_1d, range(len(completions)))

    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a", "tests": 1}, {"prompt": "b", "references": ["x"]}])
    llmfoundry.train(changed(grpo, {REWARDS: reward, PATH: rows, "global_train_batch_size": 1, "max_duration": "1ep"}))
    assert sorted(seen[-2:], key=str) == [(None, 1), (["x"], None)]


def test_beta_may_be_turned_on_and_off_at_a_resume(grpo):
    config = changed(grpo, {REWARDS: even_ids, "autoresume": True})
    for steps, beta in enumerate([0, 0.1, 0], start=1):
        run = llmfoundry.train(changed(config, {"max_duration": f"{steps}ba", "objective.beta": beta}))
    assert [line.get("kl", 0) > 0 for line in steps_of(run)] == [False, True, False]


def test_the_advice_after_a_divergence_passes_over_a_policy_that_has_collapsed(grpo):
    def sparse(completion_ids, trainer_state):
        """The model of step 1 gets some rewards, and that of step 2 no more than the first."""
        return even_ids(completion_ids) if trainer_state.global_step % 2 else [0] * len(completion_ids)

    class Ruin(llmfoundry.Callback):
        def on_save(self, run):
            if run.step == 3:
                next(run.model.parameters()).data.fill_(math.nan)

    changes = {REWARDS: sparse, "save_interval": "1ba", "save_num_checkpoints_to_keep": -1}
    with pytest.raises(NonFiniteLossError, match="goes back to step 1:"):
        llmfoundry.train(changed(grpo, changes), callbacks=[Ruin])


def test_a_run_without_unequal_rewards_stops_after_twenty_steps_also_across_a_resume(grpo, capsys):
    config = changed(grpo, {REWARDS: lambda completions: [0] * len(completions), "objective.max_completion_length": 1})
    llmfoundry.train({**config, "max_duration": "12ba"})
    warnings = capsys.readouterr().err
    assert (warnings.count("had equal rewards"), warnings.count("were cut off")) == (1, 1)
    with pytest.raises(NoLearningSignalError, match=r"cut off .* Raise objective\.max_completion_length"):
        llmfoundry.train({**config, "max_duration": "30ba", "autoresume": True})
    assert len(steps_of(config["save_folder"])) == 20


def test_a_resume_notices_a_change_in_a_column_that_only_rewards_read(grpo):
    config = changed(grpo, {REWARDS: even_ids, "autoresume": True})
    llmfoundry.train({**config, "max_duration": "1ba"})
    write_jsonl(config["train_loader"]["dataset"]["path"], [{**each, "number": 0} for each in make_prompts()])
    with pytest.raises(CheckpointError):
        llmfoundry.train(config)
