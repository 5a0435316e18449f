"""A tiny run of reinforcement learning, and rewards that a random model's replies differ in."""

from pathlib import Path

import pytest

from support.configs import changed
from support.data import read_jsonl, write_jsonl
from support.models import make_model

PROMPTS = 5


def even_ids(completion_ids):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def even_ids_of_some(completion_ids, number):
    """The groups of every other row have equal rewards."""
    return [score if each % 2 else 1.0 for score, each in zip(even_ids(completion_ids), number, strict=True)]


def make_prompts(count=PROMPTS):
    return [{"prompt": f"What is {number} + {'1' * number}?", "number": number} for number in range(1, count + 1)]


def grpo_config(base_config, folder, **objective):
    """Two epochs of three steps, the last of which has one prompt."""
    settings = {"reward_funcs": ["support.rl:even_ids_of_some"], "num_generations": 3, "max_completion_length": 5}
    changes = {
        "objective": {"name": "grpo", **settings, **objective},
        "train_loader.dataset.path": write_jsonl(Path(folder) / "prompts.jsonl", make_prompts()),
        "global_train_batch_size": 2,
        "scheduler": {"name": "constant_with_warmup", "t_warmup": "0ba"},
    }
    return changed(base_config, changes)


def make_terse_model(folder):
    """A quarter of its tokens end a reply, so its replies differ in length."""
    return make_model(folder, eos_token_id=list(range(0, 300, 4)))


def assert_same_rl_curve(run, reference, rel=2e-3):
    assert _replies_of(run) == _replies_of(reference)
    lines = [read_jsonl(Path(each) / "metrics.jsonl") for each in (run, reference)]
    for ours, theirs in zip(*lines, strict=True):
        for key in {"step", "examples", "tokens", "labelled_tokens", "lr", "reward", "reward_std"} & theirs.keys():
            assert ours[key] == pytest.approx(theirs[key], rel=1e-9), (key, ours, theirs)
        for key in {"loss", "grad_norm", "kl"} & theirs.keys():
            assert ours[key] == pytest.approx(theirs[key], rel=rel, abs=1e-5), (key, ours, theirs)


def _replies_of(run):
    groups = read_jsonl(Path(run) / "rollouts.jsonl")
    return [(each["step"], each["group"], each["line"], [r["prediction"] for r in each["replies"]]) for each in groups]
