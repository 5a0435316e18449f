"""The recipes in yamls/models/ against their models' real shapes, and the manual's table of models."""

import runpy

import pytest
import transformers
from safetensors.torch import save_file
from support import ROOT
from support.models import make_tokenizer
from support.vision import save_vision_model

from llmfoundry.config import load_config
from llmfoundry.preflight.checks import validate

MINISTRAL = {"model_type": "ministral3", "num_hidden_layers": 34, "hidden_size": 4096, "intermediate_size": 14336}
# Each has its type, what differs from transformers' defaults, billions of parameters without towers, and its GPU's GB.
RECIPES = {
    "dense": ("mistral3", {"text_config": MINISTRAL, "tie_word_embeddings": False}, 8.5, 40),
    "hybrid": ("qwen3_5", {}, 9.0, 40),
    "moe": (
        "gpt_oss",
        {"num_hidden_layers": 24, "num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}},
        20.9,
        80,
    ),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_validates_and_fits_its_gpu(name, tmp_path):
    model_type, shape, billions, gigabytes = RECIPES[name]
    transformers.AutoConfig.for_model(model_type, **shape).save_pretrained(model := tmp_path / "model")
    make_tokenizer().save_pretrained(model)
    save_file({}, model / "model.safetensors")
    changes = {"model.pretrained_model_name_or_path": str(model), "save_folder": str(tmp_path / "run")}
    config = load_config(ROOT / f"yamls/models/{name}.yaml").with_changes({**changes, "precision": "amp_bf16"})
    report, error = validate(config)
    assert error is None
    plan = report["plan"]
    assert plan["fast_path"]
    assert (plan["parameters"] - plan["trained_parameters"]) / 1e9 == pytest.approx(billions, abs=0.1)
    assert plan["memory_bytes"] < 0.85e9 * gigabytes


def test_the_recipe_for_images_validates(tmp_path):
    model = save_vision_model(tmp_path / "model", "qwen3_5", max_position_embeddings=4096)
    changes = {"model.pretrained_model_name_or_path": model, "save_folder": str(tmp_path / "run")}
    report, error = validate(load_config(ROOT / "yamls/images.yaml").with_changes(changes))
    assert error is None
    assert report["plan"]["fast_path"]


def test_the_table_of_models_is_that_of_the_code():
    table = runpy.run_path(str(ROOT / "scripts/model_table.py"))["table"]()
    assert f"\n\n{table}\n\n" in (ROOT / "docs/models.md").read_text()
