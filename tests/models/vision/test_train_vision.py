"""`model.train_vision`, and the tower on the padded path, against the stock libraries."""

import json
import math
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.configs import LORA, changed
from support.data import write_jsonl
from support.families import usually_only
from support.runs import evaluations_of, steps_of
from support.vision import VISION_MODELS, image_chat, make_image_chats, stock_image_loss, stock_processor
from torch.utils.flop_counter import FlopCounterMode

import llmfoundry
from llmfoundry.models.quantization import bits_of
from llmfoundry.training.callbacks.utilization import operation_counter, tower_operations
from llmfoundry.utils.exceptions import RunFolderError

MODEL, TRAINED = "model.pretrained_model_name_or_path", "model.train_vision"
TARGETS = "model.peft_config.target_modules"
PROJECTORS = "connector", "projector", "merger", "embed_vision"
TOWERS = "vision_model", "vision_tower", "visual"


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return make_image_chats(tmp_path_factory.mktemp("pictures"))


@pytest.fixture
def config_for(config, vision_model, rows, tmp_path):
    """One step on all rows."""
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    usual = {"train_loader.dataset.path": path, "global_train_batch_size": len(rows), "max_duration": "1ba"}
    return lambda name, changes: changed(config, {**usual, MODEL: vision_model(name), **changes})


def stock_model(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def assert_first_step_is_stock(config, rows):
    folder, setting = config["model"]["pretrained_model_name_or_path"], config["model"].get("train_vision", False)
    model = stock_model(folder)
    for name, weight in model.named_parameters():
        if any(each in name for each in PROJECTORS):
            weight.requires_grad_(bool(setting))
        elif any(each in name for each in TOWERS):
            weight.requires_grad_(setting is True)
    (loss := stock_image_loss(model, stock_processor(folder), rows)).backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters() if each.grad is not None])
    (step,) = steps_of(llmfoundry.train(config))
    assert (step["loss"], step["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


def errors_of(config):
    return " ".join(each["message"] for each in llmfoundry.validate(config)["errors"])


@pytest.mark.parametrize("name", usually_only(["qwen3_vl"], VISION_MODELS))
def test_a_trained_tower_has_the_stock_gradient(config_for, rows, name):
    assert_first_step_is_stock(config_for(name, {TRAINED: True, "activation_checkpointing": True}), rows)


@pytest.mark.parametrize("name", usually_only(["gemma3"], VISION_MODELS))
def test_a_trained_projector_has_the_stock_gradient(config_for, rows, name):
    assert_first_step_is_stock(config_for(name, {TRAINED: "projector"}), rows)


@pytest.mark.parametrize("name", usually_only(["qwen2_5_vl"], VISION_MODELS))
def test_the_padded_path_reads_pixels(config_for, rows, name):
    assert_first_step_is_stock(config_for(name, {"fast_path": False}), rows)


@pytest.mark.parametrize("name", usually_only(["qwen3_vl"], VISION_MODELS))
def test_the_adapter_and_the_export_hold_what_was_trained(config_for, vision_model, rows, tmp_path, name):
    held_out = [image_chat(rows[0]["images"], "a red log"), image_chat(rows[3]["images"], "a dog")]
    path = write_jsonl(tmp_path / "eval.jsonl", held_out)
    settings = {TRAINED: True, "model.peft_config": {"r": 4}, "eval_loader.dataset.path": path, "optimizer.lr": 0.02}
    run = llmfoundry.train(config_for(name, settings | {"max_duration": "2ba"}))
    final, loss = run.folder / "final", evaluations_of(run)[-1]["loss"]
    stored = load_file(final / "adapter_model.safetensors")
    assert any(each.any() for key, each in stored.items() if "lora_B" in key and any(part in key for part in TOWERS))
    assert any("lora" not in key and any(part in key for part in PROJECTORS) for key in stored)

    merged = llmfoundry.export(run, out=tmp_path / "merged", dtype="float32")
    for model in peft.PeftModel.from_pretrained(stock_model(vision_model(name)), final), stock_model(merged):
        assert stock_image_loss(model, stock_processor(merged), held_out).item() == pytest.approx(loss, rel=1e-4)

    # A run that goes on with a frozen tower must read the pictures with the one that was trained.
    continued = {"model.pretrained_lora_id_or_path": str(final), "train_loader.dataset.path": path}
    again = llmfoundry.train(config_for(name, continued | {"save_folder": str(tmp_path / "again")}))
    assert steps_of(again)[0]["loss"] == pytest.approx(loss, rel=1e-4)


def spoil_tower(file):
    weights = {name: each + any(part in name for part in TOWERS) for name, each in load_file(file).items()}
    save_file(weights, file, {"format": "pt"})


@pytest.mark.parametrize("source", ["model", "adapter"])
def test_a_checkpoint_is_not_used_with_another_frozen_tower(config_for, vision_model, tmp_path, source):
    if source == "model":
        file = shutil.copytree(vision_model("idefics3"), tmp_path / source) / "model.safetensors"
        config = config_for("idefics3", {MODEL: str(file.parent)})
    else:
        adapted = peft.get_peft_model(stock_model(vision_model("idefics3")), peft.LoraConfig(target_modules=["q_proj"]))
        adapted.save_pretrained(tmp_path / source)
        file = tmp_path / source / "adapter_model.safetensors"
        config = config_for("idefics3", {"model.pretrained_lora_id_or_path": str(file.parent)})
    checkpoint = llmfoundry.train(config).folder / "checkpoints/step-1"
    further = config | {"load_path": str(checkpoint), "save_folder": str(tmp_path / "next"), "max_duration": "2ba"}
    anew = further | {"load_weights_only": True}
    assert not errors_of(anew)
    assert "export that run and train the result" in errors_of(changed(anew, {TRAINED: True}))

    spoil_tower(file)
    assert "have changed. Undo that" in errors_of(further)
    assert "have changed. Put those back" in errors_of(anew)
    with pytest.raises(RunFolderError, match="that the run started from"):
        llmfoundry.export(checkpoint, out=tmp_path / "merged")


def test_dpo_compares_with_the_starting_tower_after_a_resume(config_for, rows, tmp_path):
    """Only the tower and the projector are trained, so a reference that moved with them would keep the loss at ln 2."""
    worse = [{"role": "assistant", "content": "a bird"}]
    pairs = [
        {"prompt": row["messages"][:1], "chosen": row["messages"][1:], "rejected": worse, "images": row["images"]}
        for row in rows[:2]
    ]
    settings = {TRAINED: True, "model.peft_config": {"target_modules": ["fc1"]}, "max_duration": "2ba"}
    settings |= {"train_loader.dataset.path": write_jsonl(tmp_path / "pairs.jsonl", pairs), "save_interval": "1ba"}
    config = config_for("idefics3", settings | {"save_num_checkpoints_to_keep": 2, "global_train_batch_size": 2})
    first, second = steps_of(run := llmfoundry.train(config))
    assert first["loss"] == pytest.approx(math.log(2), rel=1e-5)
    assert second["loss"] < first["loss"] - 1e-4
    resumed = config | {"save_folder": str(tmp_path / "resumed"), "load_path": str(run.folder / "checkpoints/step-1")}
    assert steps_of(llmfoundry.train(resumed))[-1]["loss"] == pytest.approx(second["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({TARGETS: ["q_proj", "fc1"]}, "Set model.train_vision: true"),
        ({TARGETS: ".*vision_model.*q_proj|.*up_proj", TRAINED: "projector"}, "Set model.train_vision: true"),
        ({"model.peft_config.modules_to_save": ["connector"]}, "Set model.train_vision: projector"),
    ],
)
def test_a_frozen_layer_that_is_named_is_refused(config_for, changes, words):
    config = config_for("idefics3", changes)
    assert words in errors_of(config)
    report = llmfoundry.validate(changed(config, {TRAINED: words.endswith("true") or "projector"}))
    assert not report["errors"]
    assert "tower_adapter" in [each["type"] for each in report["warnings"]]


def test_there_must_be_a_tower_and_a_picture_to_train_it(config_for, llama, chats, rows, tmp_path):
    on_text = {TRAINED: True, "train_loader.dataset.path": chats}
    assert "has no vision tower to train" in errors_of(config_for("idefics3", on_text | {MODEL: llama}))
    evaluated = {"eval_loader.dataset.path": write_jsonl(tmp_path / "eval.jsonl", rows)}
    assert "no training row has an image" in errors_of(config_for("idefics3", on_text | evaluated))


def test_a_teacher_must_read_the_pictures_alike(config_for, vision_model, tmp_path):
    teacher = tmp_path / "teacher"
    shutil.copytree(vision_model("idefics3"), teacher)
    config = config_for("idefics3", {"objective": {"name": "distill", "teacher": str(teacher), "alpha": 1}})
    assert steps_of(llmfoundry.train(config))[0]["loss"] == pytest.approx(0, abs=1e-5)
    settings = teacher / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"do_image_splitting": False}))
    assert "other tokens than the run's model" in errors_of(config | {"save_folder": str(tmp_path / "other")})


def test_a_model_in_its_text_class_is_refused(config_for, vision_model, tmp_path):
    text_model = transformers.AutoModelForCausalLM.from_pretrained(vision_model("qwen3_5"))
    peft.get_peft_model(text_model, peft.LoraConfig(target_modules=["up_proj"])).save_pretrained(tmp_path / "adapter")
    config = config_for("qwen3_5", {"model.pretrained_lora_id_or_path": str(tmp_path / "adapter")})
    assert "text-only class" in errors_of(config)


def test_qlora_leaves_the_tower_as_it_is(config_for):
    pytest.importorskip("bitsandbytes")
    layers = {}

    class Spy(llmfoundry.Callback):
        def on_start(self, run):
            layers.update({name: bits_of(each) for name, each in run.model.named_modules() if bits_of(each)})

    config = config_for("idefics3", {TRAINED: True, "model.peft_config": LORA, "model.load_in_4bit": True})
    llmfoundry.train(config, callbacks=[Spy()])
    assert layers
    assert all("text_model" in name for name in layers)


def test_the_estimate_and_mfu_count_a_tower_only_where_it_runs(config_for, vision_model):
    ways = {}, {"fast_path": False}, {TRAINED: "projector"}, {TRAINED: True}
    cached, padded, projector, whole = (
        llmfoundry.validate(config_for("idefics3", each))["plan"]["memory_parts"] for each in ways
    )
    model = stock_model(vision_model("idefics3"))
    tower = 4 * sum(
        each.numel() for name, each in model.named_parameters() if "text_model" not in name and "lm_head" not in name
    )
    assert padded["weights"] == projector["weights"] == whole["weights"] == cached["weights"] + tower
    assert cached["activations"] < projector["activations"] < whole["activations"]

    with FlopCounterMode(display=False) as counter:
        (features,) = model.model.get_image_features(torch.rand(1, 1, 3, 16, 16)).pooler_output
        features.sum().backward()
    # The first layer's input gets no gradient, and attention's scores do not count.
    assert tower_operations(model) * len(features) == pytest.approx(counter.get_total_flops(), rel=0.25)
    with_tower = operation_counter(model, True)(1, 1)
    del model.model.vision_model, model.model.connector
    assert operation_counter(model, True)(1, 1) == with_tower


def test_mfu_counts_each_picture_of_a_step_once(config_for, vision_model, monkeypatch):
    monkeypatch.setattr("llmfoundry.training.callbacks.utilization.peak_flops", lambda device: 1.0)
    (step,) = steps_of(llmfoundry.train(config_for("gemma3", {TRAINED: True, "precision": "amp_bf16"})))
    model = stock_model(vision_model("gemma3"))
    of_text = operation_counter(model, True)(step["computed_tokens"], step["labelled_tokens"])
    # The rows have three distinct pictures, of nine tokens each.
    assert step["mfu"] * step["seconds"] == pytest.approx(of_text + 3 * 9 * tower_operations(model))
