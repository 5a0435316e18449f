"""Each objective takes its own keys, and no others."""

import pytest

from llmfoundry.config import load_config
from llmfoundry.config.schema.objective import OBJECTIVES
from llmfoundry.objectives import build_objective
from llmfoundry.utils.exceptions import UserError


def _settings(objective):
    config = {"model": {"pretrained_model_name_or_path": "a"}, "train_loader": {"dataset": {"path": "b"}}}
    return load_config({**config, "objective": objective}).objective


@pytest.mark.parametrize("name", OBJECTIVES)
def test_the_settings_lead_to_their_objective(name):
    required = {key: "c" for key, field in OBJECTIVES[name].model_fields.items() if field.is_required()}
    settings = _settings({**required, "name": name.upper()})
    assert settings.name == name
    assert build_objective(settings).settings is settings


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("ppo", "objective: expected 'sft', 'dpo', 'simpo', 'orpo', 'kto', 'distill' or 'grpo'; found 'ppo'."),
        ({"name": "ppo"}, "objective.name: expected 'sft', 'dpo',"),
        (["dpo"], "objective: expected a mapping of keys"),
        ({"beta": 1}, "objective: sft takes token_loss, not beta."),
        ({"name": "orpo", "gamma": 1, "alpha": 0}, "objective: orpo takes beta, not alpha, gamma."),
        ({"name": "distill", "teacher": None}, "objective: distill needs teacher."),
        (
            {"name": "distill", "techer": "c"},
            "objective.techer: unknown key. The nearest valid key is objective.teacher.",
        ),
        ({"name": "kto", "beta": 0}, "objective.beta: expected greater than 0"),
        ({"name": "dpo", "loss": "ipo", "label_smoothing": 0.1}, "objective: label_smoothing is for the sigmoid loss"),
    ],
)
def test_a_wrong_or_misplaced_key_is_named(written, message):
    with pytest.raises(UserError) as raised:
        _settings(written)
    assert message in str(raised.value)
