"""Each kind of layer that runs without padding has, on the device, the curve of the CPU's padded path."""

import pytest
from cuda_support import assert_near, need_precision, plan_of, train
from support.configs import changed
from support.tasks import make_pretrained


@pytest.mark.parametrize(
    ("model_type", "task"),
    [("modernbert", "token-classification"), ("qwen3", "token-classification"), ("bart", "text-to-text")],
)
def test_it_has_the_padded_curve(checked_device, task_configs, reference, model_type, task, tmp_path):
    """BERT and T5 are the models of all other checks of these tasks."""
    need_precision("amp_bf16")
    model = make_pretrained(tmp_path / "model", model_type, classifier_dropout=0.0)
    changes = {"model.pretrained_model_name_or_path": model, "eval_loader": None, "test_loader": None}
    config = changed(task_configs[task], changes)
    run = train(config, tmp_path / "run", {"precision": "amp_bf16"})
    assert plan_of(run)["fast_path"]
    assert_near(run, reference(config), "amp_bf16")
