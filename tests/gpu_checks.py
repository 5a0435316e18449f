"""`make gpu-check`: each precision under each engine, on every GPU of this machine, against the plain path in fp32."""

import pytest
import torch
from support import (
    ENGINES,
    LORA,
    assert_each_example_once_per_epoch,
    assert_same_curve,
    assert_stock_libraries_agree,
    changed,
    make_model,
    train_on_ranks,
)

import llmfoundry

TOLERANCES = {"fp32": 1e-4, "amp_fp16": 0.02, "amp_bf16": 0.05}
TUNINGS = {"full": None, "lora": LORA}
CASES = [(engine, precision, tuning) for engine in ENGINES for precision in TOLERANCES for tuning in TUNINGS]


@pytest.fixture(scope="module")
def configs(base_config, chats, tmp_path_factory):
    """A model with heads of a size that the GPU's attention kernels take."""
    shape = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 512}
    model = make_model(tmp_path_factory.mktemp("model"), initializer_range=0.02, **shape)
    shared = {"model.pretrained_model_name_or_path": model, "eval_loader.dataset.path": chats, "optimizer.lr": 1e-4}
    return {name: changed(base_config, {**shared, "model.peft_config": each}) for name, each in TUNINGS.items()}


@pytest.fixture(scope="module")
def references(configs, tmp_path_factory):
    return {
        name: llmfoundry.train({**each, "fast_path": False, "save_folder": str(tmp_path_factory.mktemp(name))}).folder
        for name, each in configs.items()
    }


@pytest.fixture(scope="module")
def launched(configs, tmp_path_factory):
    root = tmp_path_factory.mktemp("gpus")
    jobs = [
        {
            **configs[tuning],
            **ENGINES[engine],
            "precision": precision,
            "save_folder": root / engine / precision / tuning,
        }
        for engine, precision, tuning in CASES
    ]
    train_on_ranks(max(1, torch.cuda.device_count()), jobs, root)
    return root


@pytest.mark.parametrize(("engine", "precision", "tuning"), CASES)
def test_the_fast_path_has_the_plain_curve(launched, references, chats, engine, precision, tuning):
    run = launched / engine / precision / tuning
    assert_same_curve(run, references[tuning], rel=TOLERANCES[precision])
    assert_each_example_once_per_epoch(run, examples=11, steps_per_epoch=3, epochs=2)
    assert_stock_libraries_agree(run, chats, rel=TOLERANCES[precision])
