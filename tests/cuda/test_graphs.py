"""CUDA graphs: a replayed run has the plain curve, and a graph that is stale is found before step 1."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from cuda_support import TUNINGS, assert_near, need_precision, need_tuning, plan_of, train
from support.configs import LORA
from support.data import read_jsonl
from support.runs import assert_same_curve

import llmfoundry
from llmfoundry.engines import device_check
from llmfoundry.models import graphs
from llmfoundry.models.attention.flash import FlashAttention
from llmfoundry.models.graphs import GraphPool
from llmfoundry.training import dry_run
from llmfoundry.utils.exceptions import ConfigError

IN_PARTS = {"device_train_microbatch_size": 2, "max_duration": "2ba", "eval_loader": None}
REPLAYED = {**IN_PARTS, "cuda_graphs": True}
SHORT_REPLIES = {"task.max_new_tokens": 5}


@pytest.fixture
def replays(card, checked_device, monkeypatch):
    """The number of replays outside the device's check. The simulated card has FlashAttention meanwhile."""
    from simulated_flash import having_flash_attention

    found, replay, check = [], torch.cuda.CUDAGraph.replay, device_check._faults
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (found.append(None), replay(graph)))
    monkeypatch.setattr(device_check, "_faults", lambda comparison: (check(comparison), found.clear())[0])
    with having_flash_attention() if card.is_simulated else nullcontext():
        yield found


def _faults_of(run):
    report = (run / "run-info/validation.json").read_text()
    return [name for name in device_check.PARTS.values() if f"{name} (" in report]


@pytest.mark.parametrize(("tuning", "precision"), [("full", "fp32"), ("qlora", "amp_fp16")])
def test_a_replayed_run_has_the_plain_curve(replays, causal, tuning, precision, tmp_path):
    need_tuning(tuning)
    need_precision(precision)
    changes = {**TUNINGS[tuning], "precision": precision}
    plain = train(causal, tmp_path / "plain", {**changes, **IN_PARTS})
    assert not replays
    run = train(causal, tmp_path / "run", {**changes, **REPLAYED})
    assert (len(replays) > 8, _faults_of(run)) == (True, [])
    assert_near(run, plain, precision)
    assert plan_of(run)["memory_bytes"] > plan_of(plain)["memory_bytes"]


def test_dropout_draws_in_a_replay_what_it_draws_without_one(replays, causal, tmp_path):
    changes = {**REPLAYED, "model.peft_config": {**LORA, "lora_dropout": 0.5}}
    with mock.patch.object(graphs, "_MOST_SHAPES", 0):
        plain = train(causal, tmp_path / "plain", changes)
    assert not replays
    assert_same_curve(train(causal, tmp_path / "run", changes), plain)
    assert replays


def test_replayed_sampling_and_training_have_the_plain_curve_of_grpo(replays, causal, tmp_path):
    def length(completions, **_):
        return [len(each[0]["content"]) % 7 for each in completions]

    objective = {"name": "grpo", "reward_funcs": [length], "num_generations": 3, "max_completion_length": 8}
    changes = {"objective": objective, "max_duration": "3ba", "eval_loader": None, "global_train_batch_size": 2}
    plain = train(causal, tmp_path / "plain", changes)
    run = train(causal, tmp_path / "run", {**changes, "cuda_graphs": True})
    assert (len(replays) > 16, _faults_of(run)) == (True, [])
    for ours, theirs in zip(*(read_jsonl(each / "metrics.jsonl") for each in (run, plain)), strict=True):
        for key in ("reward", "loss", "grad_norm"):
            assert ours[key] == pytest.approx(theirs[key], rel=1e-3, abs=1e-6)


def test_a_run_that_runs_out_of_memory_gives_up_its_graphs_for_checkpoints(replays, causal, tmp_path, capsys):
    attempt = dry_run._BudgetSearch._try

    def fitting_only_with_checkpoints(search):
        budget = attempt(search)
        if not search._engine.optimizations.savings.checkpointed_layers:
            replays.clear()
            raise torch.OutOfMemoryError("CUDA out of memory")
        return budget

    with mock.patch.object(dry_run._BudgetSearch, "_try", fitting_only_with_checkpoints):
        run = train(causal, tmp_path / "run", REPLAYED)
    assert (replays, "without CUDA graphs" in capsys.readouterr().err) == ([], True)
    assert_same_curve(run, train(causal, tmp_path / "plain", IN_PARTS))


def test_offsets_that_are_baked_into_a_graph_are_found(replays, causal, tmp_path):
    need_precision("amp_bf16")
    with mock.patch.object(FlashAttention, "buffers", []):
        run = train(causal, tmp_path, {**REPLAYED, "precision": "amp_bf16", "max_duration": "1ba"})
    assert (_faults_of(run), replays) == (["CUDA graphs in training"], [])


def test_a_decoding_step_that_is_stale_is_found(replays, causal, tmp_path):
    capture = GraphPool.capture
    stale = mock.patch.object(GraphPool, "capture", lambda pool, step: capture(pool, step().clone))
    with stale, mock.patch.object(graphs, "_MOST_SHAPES", 0):
        run = train(causal, tmp_path, {"cuda_graphs": True, "eval_samples": 2, "max_duration": "1ba", **SHORT_REPLIES})
    assert (_faults_of(run), replays) == (["CUDA graphs in decoding"], [])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"fsdp_config": {}}, "FSDP2"),
        ({"activation_checkpointing": True}, "checkpointing"),
        ({"fast_path": False}, "forest"),
    ],
)
def test_a_run_that_cannot_have_graphs_is_refused(config, changes, reason):
    with pytest.raises(ConfigError, match=f"cuda_graphs.*{reason}"):
        llmfoundry.train({**config, **changes, "cuda_graphs": True})


@pytest.mark.simulated
def test_the_simulated_graph_is_as_strict_as_a_real_one(card):
    pool, values, factor = GraphPool(), torch.ones(3, device="cuda"), [2]
    graph, result = pool.capture(lambda: values.add_(1) * factor[0])
    assert (values.tolist(), bool(result.isnan().all())) == ([1] * 3, True)
    factor[0] = 5
    graph.replay()
    assert result.tolist() == [4] * 3
    values.data = values.clone()
    with pytest.raises(RuntimeError, match="has been freed"):
        graph.replay()
    with pytest.raises(RuntimeError, match="synchronizing"):
        pool.capture(lambda: values.sum().item())
    with pytest.raises(RuntimeError, match="with the host"):
        pool.capture(lambda: torch.ones(2).pin_memory().to("cuda", non_blocking=True))
