"""An export measures how much of the training it keeps, and that chooses its type."""

import json
import re
import shutil
from pathlib import Path

import gguf
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.commands import invoke
from support.configs import LORA, changed
from support.data import write_jsonl
from support.families import save_tiny_model
from support.models import make_model
from support.preferences import make_pairs
from support.runs import evaluations_of, stock_loss
from support.tasks import make_pretrained, make_task_rows

import llmfoundry
from llmfoundry.runs.generate import GenerationOptions, TextGenerator
from llmfoundry.runs.run import opened_run
from llmfoundry.utils.exceptions import UserError

MODEL = "model.pretrained_model_name_or_path"
IDS = torch.tensor([[2, *range(258, 290), 3]])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("bf16"), dtype=torch.bfloat16, hidden_size=64, intermediate_size=64)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", make_pairs(10))


def _train(config, base, lr, **changes):
    settings = {MODEL: str(base), "optimizer.lr": lr, "max_duration": "2ba"}
    return llmfoundry.train(changed(config, settings | changes)).folder


@torch.no_grad()
def _logits(folder):
    is_adapter = (Path(folder) / "adapter_config.json").exists()
    loader = peft.AutoPeftModelForCausalLM if is_adapter else transformers.AutoModelForCausalLM
    return loader.from_pretrained(folder, dtype=torch.float32)(IDS).logits


def _kept(start, trained, written):
    """The share of the change that stock libraries find, on other tokens than the export's own check uses."""
    wanted, got = (_logits(each) - _logits(start) for each in (trained, written))
    return float((got * wanted).sum() / wanted.square().sum())


def _export(run, out, *options):
    """Returns the type, the share that the export says it keeps, and all that it said."""
    said = invoke("export", run, "--out", out, *options).stderr
    kind, kept = re.search(r"In (\w+), the export keeps (-?[\d.]+)%", said).groups()
    assert f"Serve it in {kind}" in (out / "README.md").read_text()
    return kind, float(kept) / 100, said


def _edit_weights(folder, edit):
    weights = load_file(f"{folder}/model.safetensors")
    edit(weights)
    save_file({name: each.clone() for name, each in weights.items()}, f"{folder}/model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("lora", "lr", "expected"),
    [({}, 1e-2, "bfloat16"), ({}, 2e-4, "float16"), ({}, 2e-6, "float32"), (None, 2e-6, "float32")],
)
def test_the_default_is_the_narrowest_type_that_keeps_the_training(config, base, pairs, lora, lr, expected, tmp_path):
    run = _train(config, base, lr, **{"model.peft_config": lora, "train_loader.dataset.path": pairs})
    kind, kept, said = _export(run, out := tmp_path / "out")
    assert (kind, json.loads((out / "config.json").read_text())["dtype"]) == (expected, expected)
    assert {each.dtype for each in load_file(out / "model.safetensors").values()} == {getattr(torch, expected)}
    assert min(kept, _kept(base, run / "final", out)) >= 0.95
    assert "warning" not in said
    if expected != "bfloat16":
        _, kept, said = _export(run, narrow := tmp_path / "narrow", "--dtype", "bfloat16")
        assert kept == pytest.approx(_kept(base, run / "final", narrow), abs=0.1)
        assert kept < 0.95
        assert "warning: In bfloat16" in said


def test_saving_does_not_import_deepspeed_to_unwrap_a_plain_model(config, base, monkeypatch):
    monkeypatch.setattr(transformers.modeling_utils, "extract_model_from_parallel", None)
    assert (_train(config, base, 1e-3) / "final/model.safetensors").exists()


def test_a_gguf_is_read_back_and_widened_like_a_merged_model(config, base, tmp_path):
    run = _train(config, base, 2e-6, **{"model.peft_config": {}, "run_name": "from-Phi-3"})
    assert _export(run, tmp_path / "out", "--format", "gguf")[:2] == ("f32", 1.0)
    file = gguf.GGUFReader(tmp_path / "out/model.gguf")
    assert {each.tensor_type.name for each in file.tensors} == {"F32"}
    assert file.fields["general.name"].contents() == "from-Phi_3"
    assert "warning: In q8_0" in _export(run, tmp_path / "q8", "--format", "gguf", "--quantize", "q8_0")[2]


@pytest.mark.parametrize("is_too_large", [False, True])
def test_without_rows_or_for_a_large_model_weights_are_compared(
    config, base, chats, is_too_large, tmp_path, monkeypatch
):
    rows = shutil.copy(chats, tmp_path / "rows.jsonl")
    run = _train(config, base, 2e-6, **{"model.peft_config": {}, "train_loader.dataset.path": str(rows)})
    if is_too_large:
        monkeypatch.setattr("llmfoundry.runs.export.check._MOST_PARAMETERS_RUN", 1000)
    else:
        rows.unlink()
    kind, _, said = _export(run, tmp_path / "out")
    assert (kind, "to the weights" in said, "to the logits" in said) == ("float32", True, False)


def test_a_full_run_whose_base_is_gone_is_exported_unrounded(config, base, tmp_path):
    run = _train(config, moved := shutil.copytree(base, tmp_path / "base"), 1e-2)
    shutil.rmtree(moved)
    assert "cannot be compared" in invoke("export", run, "--out", tmp_path / "out").stderr
    assert torch.equal(_logits(tmp_path / "out"), _logits(run / "final"))


@pytest.mark.parametrize("key", ["model.pretrained_lora_id_or_path", "load_path"])
def test_a_second_stage_is_measured_from_the_end_of_the_first(config, base, key, tmp_path):
    lora = changed(config, {"model.peft_config": {}})
    first = _train(lora | {"save_folder": str(tmp_path / "first")}, base, 1e-2)
    start = {key: str(first), "load_weights_only": True} if key == "load_path" else {key: str(first / "final")}
    run = _train(lora, base, 1e-6, **start)
    assert _export(run, tmp_path / "out")[0] == "float32"
    assert _kept(first / "final", run / "final", tmp_path / "out") >= 0.95


def test_an_adapters_random_start_does_not_count_as_training(config, base, tmp_path):
    assert _export(_train(config, base, 2e-6, **{"model.peft_config": LORA}), tmp_path / "out")[0] == "float32"


def test_modules_that_are_trained_whole_are_not_rounded_on_the_way(config, base, tmp_path):
    lora = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm"]}
    run = _train(config, base, 1e-5, **{"model.peft_config": lora})
    _export(run, tmp_path / "out")
    assert _kept(base, run / "final", tmp_path / "out") >= 0.95


def test_float16_is_passed_over_where_it_would_overflow(config, base, tmp_path):
    def enlarge(weights):
        weights["model.layers.1.mlp.up_proj.weight"] *= 2**17
        weights["model.layers.1.mlp.down_proj.weight"] /= 2**8

    _edit_weights(large := shutil.copytree(base, tmp_path / "base"), enlarge)
    run = _train(config, large, 2e-4, **{"model.peft_config": {"target_modules": ["q_proj", "v_proj"]}})
    kind, _, said = _export(run, tmp_path / "out")
    assert (kind, "may overflow" in said) == ("float32", True)
    assert "may overflow" in _export(run, tmp_path / "asked", "--dtype", "float16")[2]
    assert not transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "asked")(IDS).logits.isfinite().all()


def test_weights_beyond_float16_are_refused(config, base, tmp_path):
    _edit_weights(large := shutil.copytree(base, tmp_path / "base"), lambda each: each["lm_head.weight"].mul_(2**20))
    with pytest.raises(UserError, match=r"lm_head\.weight has values that are too large"):
        llmfoundry.export(_train(config, large, 1e-3), out=tmp_path / "out", dtype="float16")


@pytest.mark.parametrize(("model_type", "lora"), [("llama", {"use_dora": True}), ("gpt2", {})])
def test_qlora_exports_the_model_that_was_evaluated(config, chats, model_type, lora, tmp_path):
    base = make_model(tmp_path / "base", model_type, hidden_size=64, intermediate_size=64)
    settings = {"model.peft_config": lora, "model.load_in_4bit": True, "eval_loader.dataset.path": chats}
    run = _train(config, base, 1e-3, **settings)
    out = tmp_path / "out"
    assert _export(run, out)[1] == 1.0
    loss = stock_loss(transformers.AutoModelForCausalLM.from_pretrained(out), out, chats).item()
    assert loss == pytest.approx(evaluations_of(run)[-1]["loss"], rel=1e-4)


@pytest.mark.parametrize("size", ["model.load_in_4bit", "model.load_in_8bit"])
def test_generate_has_the_exported_weights_after_qlora_in_16_bits(config, base, size, tmp_path):
    run = _train(config, base, 1e-3, **{"model.peft_config": {}, size: True, "precision": "amp_bf16"})
    out = llmfoundry.export(run, out=tmp_path / "out", dtype="float32")
    with opened_run(run) as opened, torch.no_grad():
        model = TextGenerator(opened, GenerationOptions(beams=2)).generator.runner.model
        torch.testing.assert_close(model(IDS).logits, _logits(out), rtol=0, atol=1e-4)


def test_what_transformers_keeps_in_fp32_stays_so(config, tmp_path):
    base = save_tiny_model(tmp_path / "base", "glm4_moe")
    _export(_train(config, base, 1e-3, **{"model.peft_config": {}}), tmp_path / "out", "--dtype", "bfloat16")
    transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(tmp_path / "stock")
    ours, stock = (
        {name: each.dtype for name, each in load_file(tmp_path / folder / "model.safetensors").items()}
        for folder in ("out", "stock")
    )
    assert ours == stock
    assert set(ours.values()) == {torch.bfloat16, torch.float32}


def test_a_classifiers_export_is_checked_and_has_no_local_paths(config, tmp_path):
    rows = write_jsonl(
        tmp_path / "rows.jsonl", [{key: row[key] for key in ("text", "label")} for row in make_task_rows(6)]
    )
    settings = {"model.peft_config": LORA, "task.name": "text-classification", "train_loader.dataset.path": rows}
    run = _train(config, make_pretrained(tmp_path / "base"), 1e-3, **settings)
    _, kept, said = _export(run / "checkpoints/step-2", tmp_path / "out")
    assert (kept, "to the logits" in said) == (1.0, True)
    assert not [each for each in (tmp_path / "out").iterdir() if str(tmp_path).encode() in each.read_bytes()]


@pytest.mark.parametrize(("lora", "is_lost"), [(None, True), ({}, False)])
def test_hf_checkpointer_says_what_its_precision_keeps(config, base, lora, is_lost, tmp_path, capsys):
    saver = {"save_folder": str(tmp_path / "models"), "save_interval": "2ba", "precision": "bfloat16"}
    _train(config, base, 1e-5 if is_lost else 1e-2, **{"callbacks.hf_checkpointer": saver, "model.peft_config": lora})
    said = capsys.readouterr().err
    assert "hf_checkpointer's model keeps" in said
    assert ("precision: float32" in said) == is_lost


def test_ollamas_context_follows_the_rows_and_not_the_model(config, tmp_path):
    run = _train(config, make_model(tmp_path / "base", max_position_embeddings=2**20), 1e-3)
    assert "num_ctx" not in (llmfoundry.export(run, format="gguf", out=tmp_path / "out") / "Modelfile").read_text()
