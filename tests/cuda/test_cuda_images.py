"""Whole runs on pictures, on the device, against the stock path on the CPU."""

import pytest
import transformers
from cuda_support import assert_near, need_precision, on_the_cpu, train, using_the_device
from support.configs import changed
from support.data import read_jsonl, write_jsonl
from support.runs import steps_of
from support.vision import make_image_chats, save_vision_model, stock_image_loss, stock_processor

import llmfoundry

# The sections of M-RoPE add up to half of a head.
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [12, 10, 10], "mrope_interleaved": True}
TEXT_MODELS = {"gemma3": {"query_pre_attn_scalar": 64}, "qwen3_vl": {"rope_parameters": MROPE}}


@pytest.fixture(params=TEXT_MODELS)
def config(request, base_config, tmp_path):
    """Three steps of two micro-batches or more. The heads are those that FlashAttention takes."""
    text = {"head_dim": 64, **TEXT_MODELS[request.param]}
    model = save_vision_model(tmp_path / "model", request.param, **text)
    rows = write_jsonl(tmp_path / "rows.jsonl", make_image_chats(tmp_path))
    changes = {
        "model.pretrained_model_name_or_path": model,
        "model.peft_config": {"r": 4, "trainable_token_indices": []},
        "max_duration": "3ba",
    }
    sizes = {"global_train_batch_size": 6, "device_train_microbatch_size": 3, "save_interval": "1dur"}
    return changed(base_config, {**changes, **sizes, "train_loader.dataset.path": rows})


def test_it_has_the_curve_of_the_stock_path_and_waits_once_in_a_step(card, config, reference, tmp_path):
    need_precision("amp_bf16")
    run, folder = train(config, tmp_path / "fp32", {"precision": "fp32"}), tmp_path / "model"
    assert_near(run, reference(config))
    stock = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    expected = stock_image_loss(stock, stock_processor(folder), read_jsonl(tmp_path / "rows.jsonl"))
    assert steps_of(run)[0]["loss"] == pytest.approx(expected.item(), rel=2e-4)
    waits = []
    with card.counting() as counts:
        run = train(config, tmp_path / "bf16", {"precision": "amp_bf16"}, lambda line: waits.append(counts.waits))
    assert_near(run, reference(config), "amp_bf16")
    assert len(counts.places[waits[-2] : waits[-1]]) == 1, counts.places[waits[-2] :]


def test_replies_about_images_are_those_of_the_cpu(config, tmp_path):
    run = train(config, tmp_path / "run", {"precision": "fp32", "max_duration": "1ba"})
    with on_the_cpu():
        expected = llmfoundry.generate(run, file=tmp_path / "rows.jsonl", max_new_tokens=4)
    with using_the_device():
        assert llmfoundry.generate(run, file=tmp_path / "rows.jsonl", max_new_tokens=4) == expected
    assert len(set(expected)) > 1
