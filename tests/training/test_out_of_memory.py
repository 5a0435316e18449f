"""What a single process does when memory runs out, and where it stops."""

from unittest import mock

import pytest
import torch
from support.configs import LORA, changed
from support.runs import assert_each_example_once_per_epoch, assert_same_curve, read_state
from torch.multiprocessing.reductions import StorageWeakRef

import llmfoundry
from llmfoundry.engines.engine import Engine
from llmfoundry.models import activations
from llmfoundry.preflight.memory import ladder
from llmfoundry.training import dry_run
from llmfoundry.training.out_of_memory import is_out_of_memory
from llmfoundry.utils.exceptions import OutOfMemoryError


@pytest.fixture(scope="module")
def reference(base_config, tmp_path_factory):
    return llmfoundry.train({**base_config, "save_folder": str(tmp_path_factory.mktemp("reference"))}).folder


def _run_out_of_memory(monkeypatch, is_too_large):
    """After the gradient has been added, so that a careless second attempt would count it twice."""
    backward = Engine.backward

    def limited(self, batch, *arguments, **options):
        loss = backward(self, batch, *arguments, **options)
        if is_too_large(batch):
            raise torch.OutOfMemoryError("out of memory")
        return loss

    monkeypatch.setattr(Engine, "backward", limited)


def test_out_of_memory_halves_the_budget_and_redoes_the_step(config, reference, monkeypatch, capsys):
    _run_out_of_memory(monkeypatch, lambda batch: batch.computed_tokens > 80)
    run = llmfoundry.train(config).folder
    assert "ran out of memory at step 1. Repeating it" in capsys.readouterr().err
    assert read_state(run, 6)["microbatch_tokens"] <= 80
    assert_same_curve(run, reference)
    assert_each_example_once_per_epoch(run, examples=11, steps_per_epoch=3, epochs=2)


def test_an_example_that_cannot_fit_is_named_before_step_1(config, monkeypatch, tmp_path):
    _run_out_of_memory(monkeypatch, lambda batch: batch.computed_tokens > 30)
    with pytest.raises(OutOfMemoryError, match=r"chats.jsonl:\d+: The model, its optimizer and this example"):
        llmfoundry.train(config)
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_little_memory_turns_on_activation_checkpointing(config, reference, monkeypatch, capsys):
    monkeypatch.setattr(dry_run, "free_bytes", lambda device: 300_000)
    run = llmfoundry.train(config).folder
    assert "Activation checkpointing is on" in capsys.readouterr().err
    assert read_state(run, 6)["microbatch_tokens"] < read_state(reference, 6)["microbatch_tokens"]
    assert_same_curve(run, reference)


def test_a_cpu_with_memory_to_spare_gets_the_same_budget_without_probes(config, reference, monkeypatch, tmp_path):
    monkeypatch.setattr(dry_run, "_kept_bytes", probe := mock.Mock(wraps=dry_run._kept_bytes))
    llmfoundry.train(changed(config, {"max_duration": "1ba", "save_folder": str(tmp_path / "spare")}))
    assert not probe.called
    monkeypatch.setattr(dry_run, "_AMPLE_MARGIN", 1e12)
    run = llmfoundry.train(config).folder
    assert probe.called
    assert read_state(run, 6)["microbatch_tokens"] == read_state(reference, 6)["microbatch_tokens"]
    assert_same_curve(run, reference)


def test_the_ladder_is_climbed_when_the_estimate_was_too_low(config, reference, monkeypatch):
    tried, optimize = [], Engine.optimize

    def watched(self, stage, **changes):
        optimize(self, stage, **changes)
        tried.extend([changes["savings"]] if "savings" in changes else [])

    monkeypatch.setattr(Engine, "optimize", watched)
    _run_out_of_memory(monkeypatch, lambda batch: batch.computed_tokens > 30 and not tried[-1].is_tiled)
    assert_same_curve(llmfoundry.train(config).folder, reference)
    assert [*map(str, tried)] == [
        "0 of 2 layers",
        "1 of 2 layers",
        "all layers",
        "all layers, with MLPs and norms in tiles",
    ]


def test_an_evaluation_that_cannot_fit_fails_before_step_1(config, chats, monkeypatch, tmp_path):
    monkeypatch.setattr(Engine, "evaluate", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(OutOfMemoryError, match="Lower the evaluation data's max_seq_len"):
        llmfoundry.train(changed(config, {"eval_loader.dataset.path": chats}))
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("message", "is_memory"),
    [
        ("CUDA error: out of memory\nCUDA kernel errors might be reported later", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("NCCL error: unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'", True),
        ("NCCL error: unhandled cuda error\nLast error:\nFailed to CUDA calloc 10485760 bytes", True),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 10 bytes", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_out_of_memory_is_known_in_each_library_s_words(message, is_memory):
    assert is_out_of_memory(RuntimeError(message)) == is_memory


def test_a_run_that_cannot_repeat_a_step_names_a_micro_batch_that_fits(config, reference, monkeypatch):
    config, limit = config | {"device_train_microbatch_size": 5, "save_interval": "1ba"}, [10**6]
    _run_out_of_memory(monkeypatch, lambda batch: batch.computed_tokens > limit[-1])
    with pytest.raises(OutOfMemoryError, match="Lower device_train_microbatch_size to 2, and set autoresume"):
        llmfoundry.train(config, callback=lambda line: limit.append(100))
    assert_same_curve(
        llmfoundry.train(config | {"device_train_microbatch_size": 2, "autoresume": True}).folder, reference
    )


@pytest.mark.parametrize(("targets", "is_tiled"), [(["q_proj"], True), (["up_proj"], False)])
def test_the_last_rung_has_the_plain_gradient_under_dropout(config, targets, is_tiled, monkeypatch, tmp_path):
    config = changed(config, {"model.peft_config": {**LORA, "lora_dropout": 0.3, "target_modules": targets}})
    plain = llmfoundry.train(config | {"max_duration": "1ba", "save_folder": str(tmp_path / "plain")}).folder
    monkeypatch.setattr(activations, "FEWEST_TOKENS_PER_TILE", 8)
    monkeypatch.setattr(ladder, "rungs", lambda plan, rungs=ladder.rungs: rungs(plan)[-1:])
    assert llmfoundry.validate(config)["plan"]["activation_savings"]["is_tiled"] == is_tiled
    assert_same_curve(llmfoundry.train(config | {"max_duration": "1ba"}).folder, plain)


def test_the_dry_run_s_probe_lets_an_engine_release_a_gathered_weight():
    weight, engine = torch.nn.Parameter(torch.ones(1000)), mock.Mock()

    def backward(*arguments, **options):
        loss, gathered = (torch.ones(1000, requires_grad=True) * weight).sum(), StorageWeakRef(weight.untyped_storage())
        # This is how ZeRO-3 releases it after a module's forward.
        weight.data = torch.empty(0)
        assert loss.grad_fn
        assert gathered.expired()

    engine.backward.side_effect = backward
    assert dry_run._kept_bytes(engine, None) == 4000
