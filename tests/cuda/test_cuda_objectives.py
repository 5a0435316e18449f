"""Preferences, distillation, GRPO, row weights and the user's losses on the device, against the CPU's plain path."""

import pytest
from cuda_support import TOLERANCES, TUNINGS, assert_near, make_causal_model, need_tuning, train
from support.configs import changed
from support.data import make_chats, write_jsonl
from support.losses import Scaled, assert_same_losses, focal, plain, weighted_and_copied
from support.preferences import make_pairs, make_rated
from support.rl import assert_same_rl_curve, grpo_config
from support.runs import steps_of


@pytest.mark.parametrize(
    ("objective", "tuning", "precision"),
    [("dpo", "lora", "amp_fp16"), ("dpo", "qlora", "fp32"), ("kto", "full", "fp32"), ("distill", "lora", "amp_fp16")],
)
def test_an_objective_has_the_plain_curve(causal, reference, objective, tuning, precision, tmp_path):
    need_tuning(tuning)
    changes = {**TUNINGS[tuning], "objective": {"name": objective}, "max_duration": "1ep", "optimizer.lr": 1e-4}
    if objective == "distill":
        changes["objective"]["teacher"] = make_causal_model(tmp_path / "teacher", intermediate_size=128)
    else:
        rows = write_jsonl(tmp_path / "rows.jsonl", (make_rated if objective == "kto" else make_pairs)(11))
        changes |= {"train_loader.dataset.path": rows, "eval_loader.dataset.path": rows}
    config = changed(causal, changes)
    assert_near(train(config, tmp_path / "run", {"precision": precision}), reference(config), precision)


@pytest.mark.parametrize(
    ("objective", "twin", "tuning", "precision"),
    [
        ({"token_loss": plain}, "sft", "full", "fp32"),
        ({"token_loss": focal}, {"token_loss": "support.losses:focal"}, "full", "amp_fp16"),
        (Scaled, "sft", "lora", "fp32"),
    ],
)
def test_weights_and_a_users_loss_have_the_curve_of_copies(
    causal, reference, objective, twin, tuning, precision, tmp_path
):
    weighted, copied = weighted_and_copied(tmp_path, make_chats(7))
    whole = {"global_train_batch_size": 16, "max_duration": "2ba", "eval_loader": None, "optimizer.lr": 1e-4}
    config = changed(causal, {**TUNINGS[tuning], **whole})
    own = {"objective": objective, "train_loader.dataset": weighted, "precision": precision}
    plain_run = reference(changed(config, {"objective": twin, "train_loader.dataset": copied}))
    assert_same_losses(
        train(config, tmp_path / "run", own), plain_run, rel=1e-4 if precision == "fp32" else TOLERANCES[precision][1]
    )


@pytest.mark.parametrize(("tuning", "precision"), [("full", "fp32"), ("qlora", "amp_fp16")])
def test_grpo_starts_at_its_reference_and_has_the_plain_curve(causal, reference, tuning, precision, tmp_path):
    need_tuning(tuning)
    config = grpo_config(causal, tmp_path, beta=0.1, num_iterations=2, temperature=0.8)
    changes = {"objective.reward_funcs": ["support.rl:even_ids"], "max_duration": "4ba", "eval_loader": None}
    config = changed(config, {**TUNINGS[tuning], **changes})
    run = train(config, tmp_path / "run", {"precision": precision})
    divergences = [line["kl"] for line in steps_of(run)]
    assert divergences[0] < 1e-5 < divergences[-1]
    # In 16 bits, rounding soon changes a sampled token.
    if precision == "fp32":
        assert_same_rl_curve(run, reference(config))


def test_on_policy_distillation_has_the_plain_curve(causal, reference, tmp_path):
    teacher = make_causal_model(tmp_path / "teacher", intermediate_size=128)
    objective = {"name": "distill", "on_policy": True, "teacher": teacher, "max_completion_length": 5}
    config = changed(causal, {"objective": objective, "max_duration": "2ba", "optimizer.lr": 1e-4})
    assert_near(train(config, tmp_path / "run", {"precision": "fp32"}), reference(config), "fp32")
