"""On-policy distillation, against a plain computation on the replies that it has sampled."""

import pytest
import torch
import transformers
from support.commands import invoke
from support.configs import LORA, changed
from support.data import write_jsonl
from support.models import make_model
from support.rl import grpo_config
from support.runs import assert_same_curve, evaluations_of, steps_of

import llmfoundry
from llmfoundry.objectives.rl.rollouts import SamplingObjective
from llmfoundry.utils.exceptions import ConfigError


@pytest.fixture(scope="module")
def settings(base_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("distill")
    teacher = make_model(folder / "teacher", hidden_size=32, initializer_range=0.2)
    objective = {"name": "distill", "on_policy": True, "teacher": teacher, "max_completion_length": 5}
    return grpo_config(base_config, folder) | {"objective": objective | {"num_generations": 3}}


def _train(config, folder, **changes):
    return llmfoundry.train(changed(config, {**changes, "save_folder": str(folder)})).folder


def _kl(p, q):
    return (p * (p / q).log()).sum(-1)


@pytest.mark.parametrize(
    ("changes", "divergence"),
    [
        ({}, _kl),
        ({"objective.divergence": "forward_kl", "fast_path": False}, lambda student, teacher: _kl(teacher, student)),
        ({"objective.divergence": "jensen_shannon"}, lambda p, q: (_kl(p, (p + q) / 2) + _kl(q, (p + q) / 2)) / 2),
    ],
)
def test_a_step_is_that_of_stock_models(settings, llama, tmp_path, monkeypatch, changes, divergence):
    sequences, sample = [], SamplingObjective.sample

    def noting(self, step, policy):
        groups = sample(self, step, policy)
        sequences.extend(each.sequence for each in self.rollouts)
        return groups

    monkeypatch.setattr(SamplingObjective, "sample", noting)
    (line,) = steps_of(_train(settings, tmp_path, max_duration="1ba", **changes, **{"objective.temperature": 2}))
    student, teacher = map(transformers.AutoModelForCausalLM.from_pretrained, (llama, settings["objective"]["teacher"]))
    of_tokens = []
    for each in sequences:
        ids = torch.tensor(each.ids[None, :-1]).long()
        ours, theirs = ((model(ids).logits[0, each.labelled[1:]] / 2).softmax(-1) for model in (student, teacher))
        of_tokens.append(divergence(ours, theirs.detach()))
    loss = 4 * torch.cat(of_tokens).mean()
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, [*student.parameters()]))
    assert (len(sequences), line["examples"]) == (6, 2)
    expected = loss.item(), loss.item() / 4, norm.item()
    assert (line["loss"], line["kl_divergence"], line["grad_norm"]) == pytest.approx(expected, rel=1e-4)


def test_the_divergence_falls_and_a_resume_repeats_the_run(settings, tmp_path):
    config = changed(settings, {"model.peft_config": LORA, "optimizer.lr": 0.02, "max_duration": "12ba"})
    config["train_loader"] = {"dataset": {**settings["train_loader"]["dataset"], "holdout": 0.4}}
    config |= {"eval_first": True, "eval_interval": "6ba", "best_metric": "kl_divergence"}
    run = _train(config, tmp_path / "whole")
    first, *_, last = evaluations_of(run)
    assert last["kl_divergence"] < 0.9 * first["kl_divergence"]

    _train(config, tmp_path / "parts", max_duration="6ba")
    assert_same_curve(_train(config, tmp_path / "parts", autoresume=True), run)
    (found,) = llmfoundry.evaluate(run)
    for name, line in (("base", first), ("tuned", last)):
        assert found[name]["kl_divergence"] == pytest.approx(line["kl_divergence"], rel=1e-4)


def test_several_models_are_scored_by_one_teacher_on_rows_without_replies(settings, llama, tmp_path):
    run = _train(settings, tmp_path / "run", max_duration="1ba")
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Hello"}])
    (alone,), (beside,) = (llmfoundry.evaluate(each, data=rows) for each in (run, [llama, run]))
    for name, model in (("base", llama), ("tuned", run)):
        assert beside["models"][str(model)]["figures"]["loss"] == pytest.approx(alone[name]["loss"], rel=1e-4)
    assert "divergence from the teacher of" in " ".join(invoke("eval", llama, run, "--data", rows).stdout.split())


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"objective.alpha": 0.5}, "Remove alpha"), ({"objective.on_policy": False}, "nothing is sampled")],
)
def test_keys_without_an_effect_are_refused(settings, tmp_path, changes, words):
    with pytest.raises(ConfigError, match=words):
        _train(settings, tmp_path, **changes)
