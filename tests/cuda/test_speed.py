"""Fused layers launch fewer kernels, generation on the device agrees with the CPU's, and a known GPU shows its MFU."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from cuda_support import TUNINGS, make_causal_model, need_precision, on_the_cpu, train
from support.runs import steps_of

import llmfoundry
from llmfoundry.models.generation import cache
from llmfoundry.runs.report import write_page
from llmfoundry.training.callbacks import utilization

ONLY_STEPS = {"eval_loader": None, "max_duration": "2ba", "precision": "amp_bf16"}


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_fused_layers_launch_a_third_fewer_kernels(card, causal, tuning, tmp_path):
    need_precision("amp_bf16")
    if not card.is_simulated:
        pytest.skip("Only the simulated device counts kernels.")
    model = make_causal_model(tmp_path / "model", num_hidden_layers=6)
    changes = {**ONLY_STEPS, **TUNINGS[tuning], "model.pretrained_model_name_or_path": model}

    def kernels(name):
        ends = []
        with card.counting() as counts:
            train(causal, tmp_path / name, changes, callback=lambda line: ends.append(counts.kernels))
        return ends[1] - ends[0]

    with mock.patch("llmfoundry.models.optimize.fuse_layers", return_value=False):
        stock = kernels("stock")
    assert kernels("fused") < 0.7 * stock


def test_a_prefix_that_is_cached_once_gives_the_cpus_replies(card, causal, tmp_path):
    changes = {**ONLY_STEPS, "precision": "fp32", "train_loader.dataset.system_prompt": "red blue " * 20}
    train(causal, tmp_path / "run", changes)
    prompts = ["red", "blue world", "hello"]
    with on_the_cpu():
        expected = llmfoundry.generate(tmp_path / "run", prompts, max_new_tokens=6)
    with (
        mock.patch.object(cache, "_SHORTEST_STORED_ONCE", 4),
        mock.patch.object(cache._Level, "product", autospec=True, side_effect=cache._Level.product) as product,
    ):
        assert llmfoundry.generate(tmp_path / "run", prompts, max_new_tokens=6) == expected
    assert product.call_args.args[1].is_cuda


def test_the_mfu_is_in_the_metrics_the_progress_line_and_the_report(card, causal, tmp_path, capsys):
    need_precision("amp_bf16")
    with mock.patch.object(torch.cuda, "get_device_name", return_value="NVIDIA A100-SXM4-80GB"):
        train(causal, tmp_path / "run", {**ONLY_STEPS, **TUNINGS["lora"]})
    shape = json.loads(Path(causal["model"]["pretrained_model_name_or_path"], "config.json").read_text())
    heads = 2 * shape["head_dim"] * (shape["num_attention_heads"] + shape["num_key_value_heads"])
    per_token = shape["num_hidden_layers"] * (heads + 3 * shape["intermediate_size"])
    for line in steps_of(tmp_path / "run"):
        weights = shape["hidden_size"] * (
            per_token * line["computed_tokens"] + shape["vocab_size"] * line["labelled_tokens"]
        )
        assert line["mfu"] == pytest.approx(4 * weights / line["seconds"] / 312e12, abs=0)
    assert "  MFU 0%  " in capsys.readouterr().err
    assert "MFU (%)" in write_page([tmp_path / "run"], None).read_text()


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA L40S", 362),
        ("Tesla V100-PCIE-16GB", 112),
        ("Tesla V100-SXM2-16GB", 125),
        ("NVIDIA GeForce RTX 4090", 165),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 0),
        ("NVIDIA GeForce RTX 3090 Ti", 0),
        ("NVIDIA A10-4Q", 0),
        ("GRID A100-2-10C", 0),
        ("NVIDIA A10G", 0),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 0),
    ],
)
def test_only_a_listed_gpu_has_a_peak(card, name, peak):
    with mock.patch.object(torch.cuda, "get_device_name", return_value=name):
        assert utilization.peak_flops(card.device) == peak * 1e12
