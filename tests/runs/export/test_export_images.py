"""What a run on images saves and exports gives its logits on pictures, in stock transformers."""

import json
import shutil
import textwrap
from contextlib import chdir
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers
from support.configs import LORA, changed
from support.data import write_jsonl
from support.models import CHATML
from support.runs import assert_same_curve, evaluations_of
from support.vision import make_image_chats, picture, stock_image_loss, stock_processor

import llmfoundry
from llmfoundry.models import optimize
from llmfoundry.runs.export import check
from llmfoundry.runs.run import opened_run
from llmfoundry.utils.exceptions import ConfigError, UserError

MODEL = "model.pretrained_model_name_or_path"
CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return make_image_chats(tmp_path_factory.mktemp("pictures"))


@pytest.fixture
def train(config, rows, tmp_path):
    file = write_jsonl(tmp_path / "rows.jsonl", rows)

    def trained(base, name="run", **changes):
        data = {"train_loader.dataset.path": file, "eval_loader": {"dataset": {"path": file}}}
        settings = {MODEL: str(base), "max_duration": "2ba", "save_folder": str(tmp_path / name)}
        return Path(llmfoundry.train(changed(config, data | settings | changes)).folder)

    return trained


@torch.no_grad()
def _assert_has_last_loss(folder, run, rows, base=None):
    is_adapter = (folder / "adapter_config.json").exists()
    model = transformers.AutoModelForImageTextToText.from_pretrained(base if is_adapter else folder)
    model = peft.PeftModel.from_pretrained(model, folder) if is_adapter else model
    loss = stock_image_loss(model, stock_processor(folder), rows).item()
    assert loss == pytest.approx(evaluations_of(run)[-1]["loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "kwargs", "changes"),
    [
        ("qwen3_vl", {"max_pixels": 256}, {"model.peft_config": LORA, "model.train_vision": "projector"}),
        pytest.param("gemma3", CROPS, {"model.train_vision": True}, marks=pytest.mark.all_models),
        *(
            pytest.param(
                name, {}, {"model.peft_config": LORA, "model.train_vision": True}, marks=pytest.mark.all_models
            )
            for name in ("smolvlm", "qwen2_5_vl", "qwen3_5_moe", "gemma4", "mistral3", "llava")
        ),
    ],
)
def test_every_saved_model_has_the_runs_loss(name, kwargs, changes, train, rows, vision_model, tmp_path):
    base, hub_folder = vision_model(name), tmp_path / "hf"
    saving = {"callbacks": {"hf_checkpointer": {"save_folder": str(hub_folder), "save_interval": "2ba"}}}
    run = train(base, **{"processor.kwargs": kwargs}, **changes, **saving)
    (for_the_hub,) = {each.parent for each in hub_folder.rglob("tokenizer.json")}
    merged = llmfoundry.export(run, out=tmp_path / "merged")
    from_checkpoint = llmfoundry.export(max((run / "checkpoints").iterdir()), out=tmp_path / "from-checkpoint")
    for folder in (run / "final", for_the_hub, merged, from_checkpoint):
        _assert_has_last_loss(folder, run, rows, base)
    assert "keeps 100.0% of the change that training made to the logits" in (merged / "README.md").read_text()


def test_the_check_of_an_export_looks_at_images(train, vision_model, tmp_path, monkeypatch):
    """Only the projector is trained, so text alone would show no change that a wrong export could lose."""
    base = vision_model("idefics3")
    run = train(base, **{"model.train_vision": "projector", "optimizer.disable_grad": ["text_model", "lm_head"]})
    untrained = check.LazyModel(transformers.AutoModelForImageTextToText.from_pretrained(base))
    monkeypatch.setattr("llmfoundry.runs.export.formats._read_back", lambda *_: untrained)
    card = (llmfoundry.export(run, out=tmp_path / "merged") / "README.md").read_text()
    assert "0.0% of the change that training made to the logits, with an error of 100.0%" in card


def test_the_check_of_an_export_runs_a_frozen_tower_once(train, vision_model, tmp_path):
    run, inner = train(vision_model("qwen3_vl"), **{"model.peft_config": LORA}), transformers.Qwen3VLModel
    with mock.patch.object(inner, "get_image_features", autospec=True, side_effect=inner.get_image_features) as tower:
        card = (llmfoundry.export(run, out=tmp_path / "merged") / "README.md").read_text()
    assert tower.call_count == 1
    assert "keeps 100.0% of the change that training made to the logits" in card


def test_one_late_image_gives_all_rows_the_processors_template(config, rows, vision_model, tmp_path):
    base = Path(shutil.copytree(vision_model("idefics3"), tmp_path / "base"))
    own = (base / "chat_template.jinja").read_text()
    (base / "chat_template.jinja").unlink()
    (base / "chat_template.json").write_text(json.dumps({"chat_template": "{{ 'zebra' }}" + own}))
    settings = json.loads((base / "tokenizer_config.json").read_text())
    (base / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": own}))
    file = write_jsonl(tmp_path / "late.jsonl", [*[rows[-1]] * 1001, rows[0]])
    first = llmfoundry.preview(changed(config, {MODEL: str(base), "train_loader.dataset.path": file}))[0]
    assert transformers.AutoTokenizer.from_pretrained(base).decode(first["input_ids"]).startswith("zebra")


def test_qwen_without_a_template_gets_its_markers(train, vision_model, tmp_path):
    base = Path(shutil.copytree(vision_model("qwen3_vl"), tmp_path / "base"))
    (base / "chat_template.jinja").unlink()
    template = (train(base) / "final/chat_template.jinja").read_text()
    assert "<|vision_start|><|image_pad|><|vision_end|>" in template


def test_an_earlier_transformers_refuses_images(train, vision_model, monkeypatch):
    base = vision_model("qwen3_vl")
    monkeypatch.setattr("transformers.__version__", "5.17.0")
    with pytest.raises(UserError, match=r"need transformers 5.27 or later, and this is 5.17.0"):
        train(base)


def test_compiling_leaves_the_layers_beside_a_tower_fused(train, vision_model):
    base, lora = vision_model("qwen3_vl"), {"model.peft_config": LORA}
    plain = train(base, "plain", **lora, fast_path=False)
    fusing = mock.patch.object(optimize, "fuse_layers", wraps=optimize.fuse_layers)
    with torch.compiler.set_stance("force_eager"), fusing as fused:
        assert_same_curve(train(base, **lora, compile=True), plain)
    assert fused.called


def test_a_template_beside_the_tokenizer_is_for_runs_on_images(train, rows, chats, vision_model, tmp_path):
    base = Path(shutil.copytree(vision_model("idefics3"), tmp_path / "base"))
    template = "{{ 'the log' }}" + (base / "chat_template.jinja").read_text()
    (base / "chat_template.jinja").unlink()
    (base / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    run = train(base, **{"model.peft_config": LORA, "processor.kwargs": {"do_image_splitting": False}})
    rows_trained = json.loads((run / "final/adapter_config.json").read_text())["trainable_token_indices"]
    marker = transformers.AutoTokenizer.from_pretrained(base).convert_tokens_to_ids("<global-img>")
    assert str(marker) not in str(rows_trained)
    merged = llmfoundry.export(run, out=tmp_path / "merged")
    assert stock_processor(merged).chat_template == template
    _assert_has_last_loss(merged, run, rows)

    card = (merged / "README.md").read_text()
    assert "pipeline_tag: image-text-to-text" in card
    assert "do_image_splitting: false" in card
    picture(0).save(merged / "image.png")
    usage = card[card.index("    from transformers") : card.index("## Figures")]
    with chdir(merged):
        exec(textwrap.dedent(usage).replace("=200", "=2"), found := {})
    assert (found["inputs"]["input_ids"] == found["model"].config.image_token_id).sum() == 4

    for kind, advice in (("gguf", "--mmproj"), ("mlflow", "Export merged")):
        with pytest.raises(ConfigError, match=f"trained on images.*{advice}"):
            llmfoundry.export(run, out=tmp_path / kind, format=kind)
        assert not (tmp_path / kind).exists()

    further = train(base, "further", **{"model.pretrained_lora_id_or_path": str(run / "final")})
    assert not stock_processor(further / "final").image_processor.do_image_splitting
    _assert_has_last_loss(further / "final", further, rows, base)

    on_text = train(base, "text", **{"train_loader.dataset.path": chats, "eval_loader": None})
    assert "the log" not in (on_text / "final/chat_template.jinja").read_text()
    assert (on_text / "final/preprocessor_config.json").read_text() == (base / "preprocessor_config.json").read_text()


@pytest.mark.parametrize("prompt_template", ["the log {{ prompt }} sat", "the <image> {{ prompt }}"])
def test_a_server_writes_a_request_with_an_image_as_training_did(prompt_template, train, rows, vision_model, tmp_path):
    """The run's template takes no parts and knows no images."""
    row = {"image": rows[0]["images"][0], "prompt": "a dog", "response": "ran"}
    dataset = {"path": write_jsonl(tmp_path / "one.jsonl", [row]), "prompt_template": prompt_template}
    changes = {"train_loader.dataset": {**dataset, "system_prompt": "blue"}, "eval_loader": None, "max_duration": "1ba"}
    run = train(vision_model("qwen3_vl"), **changes, **{"tokenizer.chat_template": CHATML})
    with opened_run(run) as opened:
        (trained,) = check.first_sequences(task := opened.tuned_task(opened.config()))
    wanted = task.processor.token_id
    chat = [{"role": "user", "content": [{"type": "image", "path": row["image"]}, {"type": "text", "text": "a dog"}]}]
    (served,) = stock_processor(run / "final").apply_chat_template(chat, add_generation_prompt=True, tokenize=True)
    assert served == [wanted if each < 0 else each for each in trained.ids[: trained.labelled.argmax()]]


def test_settings_are_checked_and_saved_in_a_run_on_text(config, vision_model):
    config = changed(config, {MODEL: vision_model("qwen3_vl"), "max_duration": "1ba"})
    (error,) = llmfoundry.validate(changed(config, {"processor.kwargs.max_pixel": 512}))["errors"]
    assert "Did you mean max_pixels?" in error["message"]
    final = Path(llmfoundry.train(changed(config, {"processor.kwargs.max_pixels": 512})).folder) / "final"
    assert stock_processor(final).image_processor.size.longest_edge == 512
