"""Scorers are called as TRL calls its reward functions, and what they return is checked."""

import asyncio
import functools
import math

import numpy as np
import pytest

from llmfoundry.config.user_code import BUILT_IN_SCORERS, UserCode
from llmfoundry.data.chat.replies import ParsedReply
from llmfoundry.scoring.built_in import BUILT_IN
from llmfoundry.scoring.completion import Completion
from llmfoundry.scoring.scorer import Logged, Scorer
from llmfoundry.utils.exceptions import UserCodeError

CHAT = [{"role": "user", "content": "2 + 2?"}]
THOUGHT, PLAIN = ParsedReply("<think>Hmm.</think>4", "4", "Hmm."), ParsedReply("5", "5")
COMPLETIONS = [
    Completion(CHAT, THOUGHT, ParsedReply("4", "4"), [1, 2, 3], {"solution": "4"}, "rows.jsonl", 1),
    Completion(CHAT, PLAIN, None, [1], {}, "rows.jsonl", 2),
]


def score(function, completions=COMPLETIONS, **options):
    return Scorer(UserCode.of(function, "metrics.0"))(completions, **options)


def calling(*arguments):
    return ParsedReply("", "", calls=[{"name": "add", "arguments": each} for each in arguments])


def test_trls_rewards_run_unchanged():
    from trl import rewards

    assert score(rewards.think_format_reward) == [1, 0]
    assert score(rewards.get_soft_overlong_punishment(max_completion_len=4, soft_punish_cache=2)) == [-0.5, 0]


def test_a_scorer_gets_the_keywords_that_it_takes():
    seen = {}

    def everything(**keywords):
        seen.update(keywords)
        keywords["log_metric"]("length", 3)
        keywords["prompts"][0].clear()
        return np.array([True, False])

    logged = Logged()
    assert score(everything, trainer_state="state", logged=logged) == [1, 0]
    assert seen["completions"][0] == [{"role": "assistant", "content": "4", "reasoning_content": "Hmm."}]
    assert [seen[name] for name in ("references", "solution", "trainer_state")] == [["4", None], ["4", None], "state"]
    assert (logged.metrics, len(CHAT)) == ({"length": [3]}, 1)

    def few(completions, solution, weight=1):
        return [weight * (ours == theirs) for ours, theirs in zip(completions, solution, strict=True)]

    as_text = [Completion("2 + 2?", THOUGHT, None, columns={"solution": "4", "weight": 7})]
    assert score(functools.partial(few, weight=2), as_text) == [2]


def test_an_async_scorer_runs_where_a_loop_is_running_already():
    async def slow(completions):
        await asyncio.sleep(0)
        return [0.5, math.nan]

    async def in_a_notebook():
        return score(slow)

    assert asyncio.run(in_a_notebook()) == [0.5, None]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions: 1.0, "returned a float"),
        (lambda completions: [1.0], "a list of 1 for 2"),
        (lambda completions: [1.0, "good"], r"rows.jsonl:2.*returned 'good'"),
        (lambda completions: [math.inf, 1], r"rows.jsonl:1.*returned inf"),
        (lambda solution: [int(each) for each in solution], r"rows.jsonl:2.*TypeError.*test_scorer.py:\d+"),
    ],
)
def test_a_fault_names_the_key_and_the_row(function, message):
    with pytest.raises(UserCodeError, match=message) as raised:
        score(function)
    assert "metrics.0" in str(raised.value)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (calling({"b": [2]}, {"c": "x", "a": 1.0}), (1, 1, 1)),
        (calling({"a": True, "c": "x"}, {"b": [2]}), (0, 1, 0)),
        (calling({"a": "1", "c": "x"}, {"b": [2]}), (0, 1, 0)),
        (calling({"b": [2]}), (0, 1, 0)),
        (calling({"a": 1, "c": "x"}, {"b": [2]}, {"b": [2]}), (0, 1, 0)),
        (calling(), (0, 0, 0)),
    ],
)
def test_calls_match_by_their_values_in_any_order(reply, expected):
    completions = [Completion(CHAT, reply, calling({"a": 1, "c": "x"}, {"b": [2]}))]
    assert tuple(score(name, completions)[0] for name in ("tool_call_match", "tool_call_parsed", "f1")) == expected


def test_the_built_in_scorers_go_from_0_to_1():
    assert tuple(BUILT_IN) == BUILT_IN_SCORERS
    assert [score(name) for name in BUILT_IN] == [[each, None] for each in (1, 1, 1, None, 1, None, None)]


def _is_closed(text):
    return "</think>" in text


def test_a_reward_gets_the_reasoning_and_so_does_a_metric_whose_helper_looks_for_it():
    def length(completions):
        return [len(each[0]["content"]) for each in completions]

    assert score(length) == [1, 1]
    assert Scorer(UserCode.of(length), is_reward=True)(COMPLETIONS) == [len(THOUGHT.text), 1]
    assert score(lambda completions: [_is_closed(each[0]["content"]) for each in completions]) == [1, 0]
