"""GRPO's runs: the same curve as TRL's, on each path and engine, and across a resume."""

import shutil
from statistics import fmean

import pytest
import transformers
from support.commands import train_on_ranks
from support.configs import ENGINES, LORA, changed
from support.data import write_jsonl
from support.families import save_tiny_model
from support.rl import (
    PROMPTS,
    assert_same_rl_curve,
    even_ids,
    even_ids_of_some,
    grpo_config,
    make_prompts,
    make_terse_model,
)
from support.runs import assert_each_example_once_per_epoch, evaluations_of, ledger_of, steps_of

import llmfoundry

MODEL = "model.pretrained_model_name_or_path"
CASES = {
    "lora": {"model.peft_config": LORA, "objective.temperature": 0.8, "objective.scale_rewards": "batch"},
    "full": {
        "objective.beta": 0.1,
        "objective.num_iterations": 2,
        "objective.loss_type": "grpo",
        "objective.importance_sampling_level": "sequence",
        "max_duration": "1ep",
    },
}


class KilledError(Exception):
    pass


@pytest.fixture(scope="module")
def terse(base_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpo")
    return changed(grpo_config(base_config, folder), {MODEL: make_terse_model(folder / "model")})


@pytest.fixture(scope="module")
def configs(terse):
    evaluated = {"eval_loader.dataset.path": terse["train_loader"]["dataset"]["path"], "eval_interval": "3ba"}
    return {name: changed(terse, evaluated | changes) for name, changes in CASES.items()}


@pytest.fixture(scope="module")
def plain(configs, tmp_path_factory):
    return {name: _train(each, tmp_path_factory.mktemp(name), fast_path=False) for name, each in configs.items()}


@pytest.fixture(scope="module")
def killed(configs, tmp_path_factory):
    """Runs whose last checkpoint is that of step 3, which for `full` is between the two updates of a batch."""

    def kill(line):
        if line["step"] == 4:
            raise KilledError

    folders = {name: tmp_path_factory.mktemp(name) for name in configs}
    for name, folder in folders.items():
        changes = {"save_folder": str(folder), "save_interval": "3ba", "device_train_microbatch_size": 2}
        with pytest.raises(KilledError):
            llmfoundry.train(changed(configs[name], changes), callback=kill)
    return folders


def _train(config, folder, **changes):
    return llmfoundry.train(changed(config, {"save_folder": str(folder), **changes})).folder


@pytest.mark.parametrize("case", CASES)
def test_the_fast_path_has_the_plain_curve_across_a_kill_and_another_micro_batch_size(
    configs, plain, killed, case, tmp_path
):
    run = _train(configs[case], shutil.copytree(killed[case], tmp_path / "run"), autoresume=True)
    assert_same_rl_curve(run, plain[case])
    steps_per_epoch, epochs = (6, 1) if case == "full" else (3, 2)
    assert_each_example_once_per_epoch(run, PROMPTS, steps_per_epoch, epochs)
    assert sum(line["examples"] for line in steps_of(run)) == len(ledger_of(run))
    assert [line["step"] for line in evaluations_of(run) if "reward" in line] == [3, 6]
    assert case == "lora" or all(steps_of(run)[3][key] > 0 for key in ("kl", "grad_norm"))


@pytest.mark.parametrize("model_type", ["lfm2", "qwen3_moe"])
def test_a_hybrid_and_a_mixture_of_experts_have_the_plain_curve(terse, model_type, tmp_path):
    changes = {MODEL: save_tiny_model(tmp_path / "model", model_type), "objective.beta": 0.1, "max_duration": "2ba"}
    runs = (_train(terse, tmp_path / str(is_fast), fast_path=is_fast, **changes) for is_fast in (True, False))
    assert_same_rl_curve(*runs)


@pytest.mark.parametrize("loss_type", ["dapo", "grpo"])
def test_a_weight_counts_in_the_loss_and_in_its_divisor(terse, loss_type, tmp_path):
    """The second row has equal rewards, so it adds only to the divisor. All replies have one token."""

    def gradient_norm(weight):
        rows = [{**row, "weight": each} for row, each in zip(make_prompts(2), (weight, 1), strict=True)]
        dataset = {"path": write_jsonl(tmp_path / f"{weight}.jsonl", rows), "weight_column": "weight"}
        keys = {"objective.loss_type": loss_type, "objective.max_completion_length": 1, "objective.num_generations": 8}
        config = changed(terse, {"train_loader.dataset": dataset, "max_duration": "1ba", **keys})
        return steps_of(_train(config, tmp_path / str(weight)))[0]["grad_norm"]

    assert gradient_norm(3) / gradient_norm(1) == pytest.approx((3 / 4) / (1 / 2))


@pytest.mark.launches
def test_two_ranks_have_the_curve_of_one_process(configs, plain, killed, exhaustive, tmp_path):
    """The last batch has one prompt, so a rank is idle. A `full` run resumes between a batch's updates."""
    layouts = {**ENGINES, "context": {"context_parallel_size": 2}}
    cases = [("lora", "fsdp"), ("full", "zero3"), ("full", "context")]
    if exhaustive:
        cases = [(case, layout) for case in CASES for layout in layouts]
    jobs = {}
    for case, layout in cases:
        folder = tmp_path / f"{case}-{layout}"
        if case == "full":
            shutil.copytree(killed[case], folder)
        jobs[case, folder] = changed(configs[case], {**layouts[layout], "save_folder": str(folder), "autoresume": True})
    train_on_ranks(2, jobs.values(), tmp_path)
    for case, folder in jobs:
        assert_same_rl_curve(folder, plain[case])


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"beta": 0.1},
        {"beta": 0.1, "num_iterations": 2, "temperature": 0.8, "mask_truncated_completions": True},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "num_iterations": 2},
        {"loss_type": "dr_grpo", "scale_rewards": "none"},
        {"loss_type": "cispo", "epsilon_high": 1.1, "scale_rewards": "batch", "num_iterations": 2},
    ],
    ids=str,
)
def test_five_updates_agree_with_trl_given_the_same_replies(terse, keys, tmp_path):
    import datasets
    import trl

    replies = []

    def noting(completion_ids, number, trainer_state):
        if trainer_state.max_steps == 5:
            replies.append(completion_ids)
        return even_ids_of_some(completion_ids, number)

    changes = {
        "objective": {**terse["objective"], **keys, "reward_funcs": [noting]},
        "train_loader.dataset": {"shuffle": False, "apply_chat_template": False},
        "max_duration": "5ba",
        "save_folder": str(tmp_path / "ours"),
    }
    ours = steps_of(llmfoundry.train(changed(terse, changes), data=make_prompts(10)))

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, *arguments):
            return replies.pop(0), None, None

    settings = trl.GRPOConfig(
        str(tmp_path / "theirs"),
        **{"num_generations": 3, "max_completion_length": 5, "per_device_train_batch_size": 6, "max_steps": 5},
        **{"learning_rate": 3e-3, "lr_scheduler_type": "constant", "shuffle_dataset": False, "logging_steps": 1},
        **{"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "report_to": []},
        **keys,
    )
    trainer = Replaying(
        terse["model"]["pretrained_model_name_or_path"],
        lambda completion_ids, number, **_: even_ids_of_some(completion_ids, number),
        settings,
        datasets.Dataset.from_list(make_prompts(10)),
        processing_class=transformers.AutoTokenizer.from_pretrained(terse["model"]["pretrained_model_name_or_path"]),
    )
    trainer.train()
    assert any(abs(line["loss"]) > 1e-3 for line in ours)
    for line, theirs in zip(ours, trainer.state.log_history[:5], strict=True):
        for key in ("loss", "grad_norm"):
            assert line[key] == pytest.approx(theirs[key], rel=1e-3, abs=1e-6), (key, line, theirs)


def test_the_reward_rises_and_the_best_weights_are_those_of_the_highest(terse, tmp_path):
    changes = {"objective.reward_funcs": [even_ids], "objective.num_generations": 8, "optimizer.lr": 1e-2}
    changes |= {"eval_loader.dataset.path": terse["train_loader"]["dataset"]["path"], "eval_interval": "2ba"}
    result = llmfoundry.train(
        changed(terse, {**changes, "keep_best": True, "max_duration": "10ba", "save_folder": str(tmp_path)})
    )
    rewards = [line["reward"] for line in steps_of(result)]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.1
    assert result.metrics["eval/reward"] == max(line["reward"] for line in evaluations_of(result))


def test_a_group_of_equal_rewards_is_counted_and_not_computed(plain):
    steps = steps_of(plain["lora"])
    without_a_gradient = [line for line in steps if line["equal_rewards_share"] == 1]
    assert without_a_gradient
    assert all(line["grad_norm"] == 0 and line["computed_tokens"] == 2 < line["tokens"] for line in without_a_gradient)
    assert all(line["computed_tokens"] < 0.7 * line["tokens"] for line in steps if line["equal_rewards_share"] == 0.5)
