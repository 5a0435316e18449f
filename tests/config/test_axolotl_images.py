"""axolotl's multimodal files run, and train what they would train there."""

from pathlib import Path

import pytest
import yaml
from support.data import write_jsonl
from support.vision import save_picture

import llmfoundry
from llmfoundry.config import load_config

TEXT_LAYERS = r"model.language_model.layers.[\d]+.(mlp|cross_attn|self_attn).(up|down|gate|q|k|v|o)_proj"
MESSAGES = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat"}]


@pytest.fixture
def file(vision_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    names = [Path(save_picture(tmp_path, seed, size)).name for seed, size in enumerate([(64, 16), (24, 40)])]
    rows = [{"messages": MESSAGES, "images": names[:1]}, {"messages": MESSAGES, "image": names[1]}]
    return {
        "base_model": vision_model("qwen2_5_vl"),
        "processor_type": "AutoProcessor",
        "skip_prepare_dataset": True,
        "remove_unused_columns": False,
        "sample_packing": False,
        "chat_template": "qwen2_vl",
        "datasets": [{"path": write_jsonl(Path("data/rows.jsonl"), rows), "type": "chat_template"}],
        "sequence_len": 8,
        "learning_rate": 1e-3,
        "output_dir": "run",
    }


def test_the_usual_file_resizes_its_images_and_drops_no_row(file):
    file |= {"adapter": "lora", "lora_target_modules": TEXT_LAYERS, "image_resize_algorithm": "bicubic"}
    as_they_are, limited, by_area = (
        [len(row["input_ids"]) for row in llmfoundry.preview(file | {"image_size": size})]
        for size in (None, 16, [8, 32])
    )
    assert len(limited) == 2
    assert max(limited) < max(as_they_are)
    assert by_area == limited
    llmfoundry.train(file | {"image_size": 32})
    assert load_config("run/config.yaml").model.train_vision is False


def test_the_tower_is_trained_only_if_the_rows_have_images(file):
    llmfoundry.train(file)
    assert yaml.safe_load(Path("run/config.yaml").read_text())["model"]["train_vision"] is True
    write_jsonl(Path("data/rows.jsonl"), [{"messages": MESSAGES}])
    assert llmfoundry.validate(file | {"output_dir": "text", "sequence_len": 64})["errors"] == []


@pytest.mark.parametrize(
    ("keys", "trained"),
    [
        ({"freeze_mm_modules": True}, False),
        ({"unfrozen_parameters": ["model.language_model.*"]}, False),
        ({"unfrozen_parameters": ["model.visual.merger.*"]}, "projector"),
        ({"adapter": "lora", "lora_target_linear": True}, True),
        ({"adapter": "lora", "lora_target_modules": "^(?!.*visual).*q_proj"}, False),
        ({"adapter": "lora", "lora_target_modules": "model.visual.blocks.*.qkv"}, True),
        ({"model": {"train_vision": "projector"}}, None),
    ],
)
def test_the_file_says_what_is_trained_of_the_vision_part(keys, trained, file):
    assert load_config(file | keys).origin.for_images.get("model.train_vision") == trained
