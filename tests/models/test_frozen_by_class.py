"""Weights that a model's class freezes stay frozen, except in a run whose checkpoint has trained them."""

import pytest
import torch
import transformers
from support.configs import changed
from support.data import write_jsonl
from support.runs import assert_same_curve, stored_tensors
from support.tasks import make_pretrained, make_task_rows

import llmfoundry
from llmfoundry.models import load

POSITIONS = "model.encoder.embed_positions.weight"


def _config(folder, kind):
    return {
        "task": "summarization",
        "model": {"pretrained_model_name_or_path": make_pretrained(folder / "model", kind)},
        "train_loader": {"dataset": {"path": write_jsonl(folder / "rows.jsonl", make_task_rows(6))}},
        "global_train_batch_size": 6,
        "optimizer": {"lr": 3e-3},
        "scheduler": {"name": "constant_with_warmup", "t_warmup": "0ba"},
        "precision": "fp32",
    }


def _train(config, folder, steps, **settings):
    return llmfoundry.train(changed(config, {"save_folder": str(folder), "max_duration": f"{steps}ba", **settings}))


def _positions_in(folder):
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).get_parameter(POSITIONS).flatten()


@pytest.mark.parametrize("kind", ["marian", "pegasus"])
def test_sinusoidal_positions_are_not_trained(kind, tmp_path):
    run = _train(_config(tmp_path, kind), tmp_path / "run", 1).folder
    assert f"weight/{POSITIONS}" not in stored_tensors(run, 1)
    assert torch.equal(_positions_in(run / "final"), _positions_in(tmp_path / "model"))


def test_a_stored_run_that_trained_them_opens_whole_and_resumes(tmp_path, monkeypatch):
    config = _config(tmp_path, "marian")
    with monkeypatch.context() as as_released:
        as_released.setattr(load, "_freeze_as_in", lambda *_: None)
        run, whole = (_train(config, tmp_path / str(steps), steps).folder for steps in (1, 3))
    llmfoundry.export(run / "checkpoints/step-1", out=tmp_path / "export", dtype="float32")
    assert torch.equal(_positions_in(tmp_path / "export"), stored_tensors(run, 1)[f"weight/{POSITIONS}"])

    _train(config, run, 3, autoresume=True)
    assert_same_curve(run, whole)
    assert torch.equal(_positions_in(run / "final"), stored_tensors(run, 3)[f"weight/{POSITIONS}"])
    assert not torch.equal(_positions_in(run / "final"), _positions_in(tmp_path / "model"))
