"""The comparison of the fast path with the stock path before step 1. Each part is broken in turn."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from support.commands import train_on_ranks
from support.configs import ENGINES, LORA, changed
from support.families import tiny_config
from support.models import make_tokenizer
from support.runs import assert_same_curve, evaluations_of, steps_of

import llmfoundry
from llmfoundry.config import load_config
from llmfoundry.data.batch import forest
from llmfoundry.distributed.world import World
from llmfoundry.engines import choice, device_check
from llmfoundry.models import stand_in
from llmfoundry.models.attention import blocks, products
from llmfoundry.models.attention.choice import FLASH_ATTENTION, SDPA
from llmfoundry.models.capabilities import PARTS
from llmfoundry.models.fused import head, layers, lora, matmul
from llmfoundry.models.generation import cache, projections
from llmfoundry.models.generation.forest import ForestDecoder
from llmfoundry.models.hybrid.recurrences import DeltaRule, SelectiveScan
from llmfoundry.tasks.causal_lm import CausalLMTask, ExampleParser

pytestmark = pytest.mark.usefixtures("checked_device")


def _changing(owner, name, change):
    """A context in which the results of a function are changed."""
    function = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *arguments, **named: change(function(*arguments, **named)))


def _broken_attention():
    return _changing(blocks.BlockAttention, "__call__", lambda output: output.roll(1, 1))


FAULTS = {
    "fuses_head": lambda: _changing(head, "linear", lambda product: 1.3 * product),
    "packs": _broken_attention,
    "shares_prefixes": lambda: _changing(forest, "shared_length", lambda length: length and length + 1),
    # A CPU has no such kernel, so it raises.
    "uses_flash": lambda: mock.patch.object(choice, "suitable_kernels", return_value=(FLASH_ATTENTION, SDPA)),
    "fuses_lora": lambda: _changing(lora, "scaled_linear", torch.zeros_like),
    "fuses_layers": lambda: _changing(layers._SwiGLU, "backward", lambda found: (found[1], found[0], None)),
    "decodes_on_forests": lambda: _changing(ForestDecoder, "extend", lambda logits: logits.roll(1, 0)),
}


def _parts_turned_off(config, model_type, precision):
    config = load_config(config)
    task = CausalLMTask(config, tiny_config(model_type), make_tokenizer(), ExampleParser(config))
    before = task.capabilities
    with mock.patch.object(device_check.log, "info", side_effect=AssertionError):
        warning = device_check.check_on_device(task, World(), precision, generates=True)
    parts = [part for part in PARTS if getattr(before, part) != getattr(task.capabilities, part)]
    assert [part for part in PARTS if PARTS[part] in (warning or "")] == parts
    return parts


@pytest.mark.parametrize("part", FAULTS)
def test_only_the_broken_part_is_turned_off_even_in_bf16(config, part):
    with FAULTS[part]():
        assert _parts_turned_off(changed(config, {"model.peft_config": LORA}), "llama", "amp_bf16") == [part]


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("qwen3_moe", {}), ("qwen3_5_text", {}), ("qwen3", {"model.peft_config": LORA, "model.load_in_4bit": True})],
)
def test_rounding_is_no_fault(config, model_type, changes):
    assert _parts_turned_off(changed(config, changes), model_type, "amp_bf16") == []


@pytest.mark.parametrize(("model_type", "rule"), [("qwen3_next", DeltaRule), ("granitemoehybrid", SelectiveScan)])
def test_a_recurrence_that_ignores_its_initial_state_is_noticed(config, model_type, rule):
    scan = rule.scan
    with mock.patch.object(rule, "scan", lambda self, state, *inputs: scan(self, None, *inputs)):
        assert _parts_turned_off(config, model_type, "amp_bf16") == ["packs"]


@pytest.mark.parametrize(
    ("owner", "name", "part"),
    [(projections._Packed, "__call__", "decodes_on_forests"), (products, "_shares", "packs")],
)
def test_the_routes_of_some_processors_are_checked(config, owner, name, part, monkeypatch):
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: True)
    monkeypatch.setattr(products, "FEWEST_MULTIPLICATIONS", 0)
    with _changing(owner, name, lambda output: output.roll(1, 1)):
        assert _parts_turned_off(config, "llama", "amp_bf16") == [part]


@pytest.mark.parametrize("has_a_prefix", [True, False])
def test_decoding_is_checked_with_a_common_prefix_and_without(config, has_a_prefix):
    attend = cache.KeyValueCache.attend

    def broken(self, *arguments):
        return attend(self, *arguments).roll(int(bool(self._levels) == has_a_prefix), 1)

    with mock.patch.object(cache.KeyValueCache, "attend", broken):
        assert _parts_turned_off(config, "llama", "fp32") == ["decodes_on_forests"]


def test_a_full_device_is_no_fault(config):
    config = load_config(config)
    task = CausalLMTask(config, tiny_config("llama"), make_tokenizer(), ExampleParser(config))
    with mock.patch.object(blocks.BlockAttention, "__call__", side_effect=torch.OutOfMemoryError):
        assert device_check.check_on_device(task, World(), "fp32") is None


@pytest.mark.parametrize(("width", "heads", "size"), [(5120, 24, 256), (2880, 64, 64)])
def test_a_width_that_the_heads_do_not_divide_well_is_shrunk_too(width, heads, size):
    architecture = transformers.Qwen3Config(hidden_size=width, num_attention_heads=heads, head_dim=size)
    small = stand_in.small_architecture(architecture, keeps_all_layers=False)
    assert (small.hidden_size, small.head_dim, architecture.hidden_size) == (2 * size, size, width)


def test_a_run_that_falls_back_has_the_curve_and_the_plan_of_the_stock_path(config, tmp_path):
    stock = llmfoundry.train({**config, "fast_path": False, "save_folder": str(tmp_path / "stock")}).folder
    with _broken_attention():
        run = llmfoundry.train(config).folder
    assert_same_curve(run, stock)
    report = json.loads((Path(run) / "run-info/validation.json").read_text())
    assert (report["plan"]["fast_path"], report["plan"]["skipped_share"]) == (False, 0)
    assert [each["type"] for each in report["warnings"] if "packed sequences" in each["message"]] == ["fast_path"]
    with FAULTS["decodes_on_forests"]():
        prompts = ["Hello world", "the cat", "a red bird flew"]
        assert llmfoundry.generate(run, prompts, max_new_tokens=5) == llmfoundry.generate(
            stock, prompts, max_new_tokens=5
        )


def test_eval_falls_back_together_with_the_teacher(config, chats, gpt2):
    changes = {"objective": {"name": "distill", "teacher": gpt2}, "eval_loader": {"dataset": {"path": chats}}}
    run = llmfoundry.train(changed(config, {**changes, "max_duration": "1ba", "task.max_new_tokens": 2})).folder
    device_check._passed.clear()
    with _broken_attention():
        (found,) = llmfoundry.evaluate(run)
    assert found["tuned"]["loss"] == pytest.approx(evaluations_of(run)[-1]["loss"], rel=1e-4)


def test_the_check_changes_no_curve_and_runs_once_in_a_process(config, tmp_path):
    config = changed(config, {"model.peft_config": {**LORA, "lora_dropout": 0.3}, "max_duration": "2ba"})
    checked = llmfoundry.train(config).folder
    with mock.patch.object(device_check._Comparison, "run_the_stock_path", side_effect=AssertionError):
        unchecked = llmfoundry.train({**config, "save_folder": str(tmp_path / "again")}).folder
    assert [each["grad_norm"] for each in steps_of(checked)] == [each["grad_norm"] for each in steps_of(unchecked)]


@pytest.mark.launches
def test_all_ranks_fall_back_for_a_fault_on_one(config, tmp_path):
    config = {**config, "max_duration": "2ba"}
    runs = [changed(config, {**ENGINES[name], "save_folder": str(tmp_path / name)}) for name in ("ddp", "fsdp")]
    done = train_on_ranks(2, runs, tmp_path, "train_with_a_faulty_device.py")
    assert done.stderr.count("rank 1.") == len(runs)
    alone = llmfoundry.train(config).folder
    for run in runs:
        assert_same_curve(run["save_folder"], alone)
