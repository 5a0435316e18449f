"""Model types that are not in the table get a sliced head, and a step on a small copy before their weights load."""

import pytest
import transformers
from safetensors.torch import save_file
from support.configs import LORA, changed
from support.families import save_tiny_model
from support.models import make_model
from support.runs import assert_same_curve

import llmfoundry
from llmfoundry.config import load_config
from llmfoundry.models import capabilities, families
from llmfoundry.models.fused import head
from llmfoundry.models.lora import targets
from llmfoundry.utils.exceptions import ConfigError

MODEL = "model.pretrained_model_name_or_path"
WIDTH = {"hidden_size": 32, "intermediate_size": 40}


def test_a_type_with_scaled_logits_gets_the_sliced_head(config, tmp_path, capsys):
    model = make_model(tmp_path / "model", "cohere2", logit_scale=0.6, sliding_window=7, **WIDTH)
    config = changed(config, {MODEL: model, "model.peft_config": LORA, "max_duration": "2ba"})
    sliced = llmfoundry.train(config).folder
    assert "stock path with a sliced head (cohere2 is not among the tested types)" in capsys.readouterr().err
    plain = llmfoundry.train({**config, "fast_path": False, "save_folder": str(tmp_path / "plain")}).folder
    assert_same_curve(sliced, plain)


def test_a_head_whose_logits_change_in_an_unknown_way_is_not_sliced(config, monkeypatch):
    spec, architecture = (
        load_config(config).model_spec,
        transformers.AutoConfig.for_model("gemma2", num_hidden_layers=2),
    )
    assert capabilities.has_sliceable_head(spec, architecture)
    monkeypatch.setattr(head, "_CAPS", ())
    assert not capabilities.has_sliceable_head(spec, architecture)


def test_an_adapter_that_would_crash_is_refused_before_the_weights_load(config, tmp_path, monkeypatch):
    """Llama 4 as if we knew nothing of it. Its router is a `Linear` that returns two tensors."""
    monkeypatch.delitem(families.FAMILIES, "llama4")
    monkeypatch.setattr(targets, "_is_special_linear", lambda layer: False)
    folder = save_tiny_model(tmp_path / "model", "llama4")
    save_file({}, tmp_path / "model/model.safetensors")
    config = changed(config, {MODEL: folder, "model.peft_config": {"target_modules": ["q_proj", "router"]}})
    with pytest.raises(ConfigError, match=r"a small copy of this llama4 .* fails with this one .*'tuple' object"):
        llmfoundry.train(config)
    assert llmfoundry.validate(changed(config, {"model.peft_config.target_modules": ["q_proj"]}))["status"] == "passed"


def test_a_copy_that_does_not_run_is_only_a_warning(config, tmp_path, monkeypatch):
    monkeypatch.setattr(capabilities, "MOST_PARAMETERS", 1)
    report = llmfoundry.validate(changed(config, {MODEL: make_model(tmp_path, "cohere2", **WIDTH)}))
    assert report["status"] == "passed"
    assert "untested_model" in [each["type"] for each in report["warnings"]]
