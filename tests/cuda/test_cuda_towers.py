"""A vision tower that runs in the pass: its curve, its memory and its share of MFU."""

import pytest
from cuda_support import assert_near, need_precision, need_tuning, plan_of, train
from support.configs import LORA, changed
from support.data import write_jsonl
from support.vision import image_chat, save_picture, save_vision_model

WAYS = {
    "padded": {"fast_path": False, "model.peft_config": LORA},
    "whole": {"model.train_vision": True},
    "qlora": {"model.train_vision": True, "model.peft_config": LORA, "model.load_in_4bit": True},
}


@pytest.fixture
def config(config, tmp_path):
    """The images have so many patches that a trained tower's activations outweigh all else."""
    rows = [image_chat([save_picture(tmp_path, seed, (96, 96))] if seed else []) for seed in range(6)]
    model = save_vision_model(tmp_path / "model", "qwen3_vl")
    settings = {"model.pretrained_model_name_or_path": model, "max_duration": "2ba", "optimizer.lr": 1e-4}
    return changed(config, settings | {"train_loader.dataset.path": write_jsonl(tmp_path / "rows.jsonl", rows)})


@pytest.mark.parametrize("way", WAYS)
def test_it_has_the_curve_of_the_stock_path_in_the_planned_memory(card, config, reference, way, tmp_path):
    need_precision("amp_bf16")
    need_tuning("qlora" if way == "qlora" else "lora")
    config = changed(config, WAYS[way])
    card.clear()
    before = card.live()
    run = train(config, tmp_path / "bf16", {"precision": "amp_bf16"})
    plan, peak = plan_of(run), card.peak() - before
    assert plan["memory_bytes"] - plan["memory_parts"]["runtime"] == pytest.approx(peak, rel=0.15)
    assert_near(run, reference(config), "amp_bf16")
