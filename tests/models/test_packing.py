"""Layers without padding give the losses, gradients and predictions of the padded ones."""

import copy
import datetime

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.configs import LORA, changed
from support.data import read_jsonl, write_jsonl
from support.runs import assert_same_curve, drop_stored_settings, steps_of
from support.tasks import make_pretrained, make_task_rows

import llmfoundry
from llmfoundry.config import load_config
from llmfoundry.distributed.world import World
from llmfoundry.engines.choice import choose_optimizations
from llmfoundry.engines.device_check import check_on_device
from llmfoundry.models.attention import packed
from llmfoundry.models.attention.packed import PackedAttention, PackedRows
from llmfoundry.models.capabilities import Capabilities
from llmfoundry.models.optimize import optimize_for_use
from llmfoundry.models.packing import ENCODER_DECODERS, TYPES_WITH_HEADS
from llmfoundry.preflight.checks import make_plan
from llmfoundry.preflight.findings import Findings

CASES = [
    *(("text-classification", kind, {}) for kind in TYPES_WITH_HEADS),
    *(("summarization", kind, {}) for kind in ENCODER_DECODERS),
    ("text-classification", "modernbert", {"classifier_pooling": "mean"}),
    ("text-classification", "mistral", {"sliding_window": 3}),
    ("token-classification", "distilbert", {}),
    ("token-classification", "roberta", {}),
    ("question-answering", "bert", {}),
    ("summarization", "bart", {"encoder_layerdrop": 1.0}),
]


@pytest.fixture(autouse=True)
def _small_groups(monkeypatch):
    monkeypatch.setitem(packed._SCORES_PER_GROUP, "cpu", 100)


def _config(folder, task, kind, **settings):
    model = make_pretrained(folder / "model", kind, **settings)
    weights = load_file(file := f"{model}/model.safetensors")
    if "final_logits_bias" in weights:
        weights["final_logits_bias"].normal_()
        save_file(weights, file, {"format": "pt"})
    rows = [
        row | {"summary": " ".join(row["tokens"][: 6 - n]), "w": 1 + n % 2} for n, row in enumerate(make_task_rows(6))
    ]
    dataset = {"path": write_jsonl(folder / "rows.jsonl", rows), "weight_column": "w"}
    return {
        "task": task,
        "model": {"pretrained_model_name_or_path": model},
        "train_loader": {"dataset": dataset},
        "global_train_batch_size": 6,
        "max_duration": "2ba",
        "optimizer": {"lr": 3e-3, "eps": 1e-4},
        "precision": "fp32",
        "save_num_checkpoints_to_keep": 0,
    }


def _train(config, folder, **settings):
    return llmfoundry.train(changed(config, {"save_folder": str(folder), **settings})).folder


def _plan(config):
    return make_plan(load_config(config), World(), datetime.date.today(), Findings())


def _loss_and_gradients(task, sequences):
    module = task.load_module(torch.float32).train()
    optimize_for_use(module, choose_optimizations(task, World(), "fp32"))
    batch = task.layout.collate(sequences)
    torch.manual_seed(0)
    (loss := module(batch)["loss"]).backward()
    return batch.computed_tokens, loss, {name: each.grad for name, each in module.named_parameters()}


@pytest.mark.parametrize(("task", "kind", "settings"), CASES, ids=str)
def test_the_loss_and_each_gradient_are_the_stock_paths(task, kind, settings, tmp_path):
    lora = LORA | {"target_modules": "all-linear"}
    plan = _plan(changed(_config(tmp_path, task, kind, **settings), {"model.peft_config": lora}))
    sequences = [each for example in plan.data.loader.examples.examples() for each in example.sequences]
    for tuned in (plan.task.with_config(plan.config.with_changes({"model.peft_config": None})), plan.task):
        computed, *fast = _loss_and_gradients(tuned, sequences)
        tuned.set_capabilities(Capabilities())
        with_padding, *stock = _loss_and_gradients(tuned, sequences)
        assert computed == sum(len(each.ids) for each in sequences) < with_padding
        torch.testing.assert_close(fast, stock, rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize(("task", "kind"), [("token-classification", "bert"), ("summarization", "t5")])
def test_a_run_has_the_curve_and_the_predictions_of_the_stock_path(task, kind, tmp_path):
    config = _config(tmp_path, task, kind) | {"activation_checkpointing": True}
    config["task"] = {"name": task, "max_new_tokens": 3} if kind == "t5" else task
    config["test_loader"] = {"dataset": {"path": write_jsonl(tmp_path / "test.jsonl", make_task_rows(3, seed=1))}}
    fast, stock = (_train(config, tmp_path / str(is_fast), fast_path=is_fast) for is_fast in (True, False))
    assert_same_curve(fast, stock)
    assert read_jsonl(fast / "predictions.jsonl") == read_jsonl(stock / "predictions.jsonl")
    assert steps_of(fast)[0]["tokens"] == steps_of(fast)[0]["computed_tokens"] < steps_of(stock)[0]["computed_tokens"]


@pytest.mark.parametrize(("task", "kind"), [("question-answering", "distilbert"), ("summarization", "t5")])
def test_the_devices_check_finds_a_fault_in_the_masks(task, kind, tmp_path, monkeypatch):
    plan = _plan(_config(tmp_path, task, kind, vocab_size=200))
    with monkeypatch.context() as patch:
        patch.setattr(PackedAttention, "_mask", lambda *_: torch.zeros(1, 1))
        broken = copy.copy(plan.task)
        assert "layers without padding" in check_on_device(broken, World(), "amp_bf16")
    assert not broken.layout.unpads
    assert check_on_device(plan.task, World(), "amp_bf16") is None


@pytest.mark.parametrize(("kind", "settings"), [("bert", {"is_decoder": True}), ("llama", {"is_causal": False})])
def test_an_untested_model_keeps_its_padding(kind, settings, tmp_path):
    first, _ = steps_of(_train(_config(tmp_path, "text-classification", kind, **settings), tmp_path / "run"))
    assert first["computed_tokens"] > first["tokens"]


@pytest.mark.parametrize("began_padded", [True, False])
def test_a_resumed_run_keeps_its_dropout_masks(began_padded, tmp_path):
    config = _config(tmp_path, "text-classification", "distilbert", dropout=0.3, attention_dropout=0.3)
    config |= {"scheduler": {"name": "constant_with_warmup", "t_warmup": "0ba"}, "save_num_checkpoints_to_keep": 1}
    run = _train(config, tmp_path / "run", max_duration="1ba", fast_path=not began_padded)
    if began_padded:
        drop_stored_settings(run, 1, "keeps_padding")
    for steps in ("2ba", "3ba"):
        _train(config, run, max_duration=steps, autoresume=True, activation_checkpointing=True)
    assert_same_curve(run, _train(config, tmp_path / "whole", max_duration="3ba", fast_path=not began_padded))


def test_attention_with_dropout_has_the_mean_of_that_without():
    torch.manual_seed(0)
    rows = PackedRows(np.arange(12) < np.array([[1], [2], [2], [12]]), torch.device("cpu"))
    attend, tensors = PackedAttention(rows, rows), torch.randn(3, 1, 1, 17, 4)
    options = {"is_causal": True, "scale": 0.7, "bias": torch.randn(1, 1, 12, 12)}
    dropped = attend(*tensors.expand(-1, -1, 4000, -1, -1), 0.25, **options)
    assert dropped.std(2).min() > 0
    torch.testing.assert_close(dropped.mean(2, keepdim=True), attend(*tensors, 0.0, **options), atol=0.06, rtol=0)
