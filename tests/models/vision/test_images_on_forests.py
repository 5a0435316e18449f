"""Each family's images on a forest, against the stock processor and the stock forward on pixels, one row at a time."""

import copy
import dataclasses
from contextlib import ExitStack
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers
from support.causal import causal_module
from support.configs import LORA, changed
from support.data import write_jsonl
from support.families import tiny_config, usually_only
from support.runs import assert_same_curve, drop_stored_settings, steps_of
from support.vision import (
    FAMILIES,
    VISION_MODELS,
    image_chat,
    make_image_chats,
    save_vision_model,
    stock_batch,
    stock_image_loss,
    stock_processor,
)

import llmfoundry
from llmfoundry.config import load_config
from llmfoundry.data.batch.forest import ForestLayout, build_forest
from llmfoundry.data.batch.steps import Example, TokenSequence, as_tokens
from llmfoundry.data.images.image import read_image
from llmfoundry.distributed.world import World
from llmfoundry.engines import device_check
from llmfoundry.engines.choice import choose_optimizations
from llmfoundry.models import activations, families
from llmfoundry.models.attention import blocks
from llmfoundry.models.attention.choice import FLASH_ATTENTION, FLEX_ATTENTION, KERNELS
from llmfoundry.models.capabilities import FAST_PATH, for_images
from llmfoundry.models.optimize import optimize_for_use
from llmfoundry.models.towers import is_in_a_tower
from llmfoundry.models.vision import features
from llmfoundry.models.vision.features import ImageFeatures, Vision
from llmfoundry.models.vision.forest import ForestImages
from llmfoundry.tasks.causal_lm import CausalLMTask, ExampleParser

MODEL = "model.pretrained_model_name_or_path"
TYPES = [each for each in VISION_MODELS if each != "llava"]
ADAPTER = {"model.peft_config": {**LORA, "trainable_token_indices": [0, 1, 40]}}
ALL_WEIGHTS = {"model.train_vision": True}
LEFT_OUT = {
    "the mask": lambda: mock.patch.object(ForestImages, "two_way_plan", _causal_plan),
    "M-RoPE": lambda: mock.patch.object(ForestImages, "mrope_positions", lambda self: self._forest.depth.repeat(3, 1)),
    "DeepStack": lambda: mock.patch.object(Vision, "features", _first_levels),
}


def _causal_plan(images, plan):
    return KERNELS["SDPA"](images._forest)


def _first_levels(vision, tokens):
    return [ImageFeatures(each.states[:1], each.grid) for each in map(vision.features_of, tokens)]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """To the usual ones it adds one picture twice, and branches before, between and after pictures."""
    rows = make_image_chats(tmp_path_factory.mktemp("pictures"))
    (first,), (second, tall) = rows[0]["images"], rows[4]["images"]
    rows += [image_chat([first, first]), image_chat([second, first])]
    for images in ([tall], [first], []):
        rows.append(row := image_chat(images))
        row["messages"][0]["content"].insert(0, {"type": "text", "text": "a dog sat on the log"})
    return rows


def _task(config, folder, changes=None):
    config = load_config(changed(config, {MODEL: folder, **(changes or {})}))
    architecture = transformers.AutoConfig.from_pretrained(folder)
    return CausalLMTask(config, architecture, transformers.AutoTokenizer.from_pretrained(folder), ExampleParser(config))


def _sequence(task, processor, row):
    """The stock processor's ids, with each picture's own token for its placeholders."""
    inputs, images = stock_batch(processor, row), [*map(read_image, row.get("images", ()))]
    ids = inputs["input_ids"][0].numpy().copy()
    ids[ids == task.processor.token_id] = [
        image.token for image in images for _ in range(task.processor.token_count(image.size))
    ]
    for image in images:
        task.album.add(image)
    return TokenSequence(as_tokens(ids), inputs["labels"][0].numpy() >= 0)


def _gradient(loss, model, names):
    parameters = dict(model.named_parameters())
    found = torch.autograd.grad(loss, [parameters[name] for name in names], materialize_grads=True)
    return torch.cat([each.flatten() for each in found])


def _differences(config, folder, rows, changes, **optimizations):
    """Returns those of the loss, of the gradient's norm and of the whole gradient, as shares of the stock values."""
    task = _task(config, folder, changes)
    processor = stock_processor(folder, **task.config.processor.kwargs)
    module = task.load_module(torch.float32).train()
    trained = {name: each for name, each in module.model.named_parameters() if each.requires_grad}
    stock = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    if task.config.model.peft_config:
        stock = peft.get_peft_model(stock, copy.deepcopy(module.model.peft_config["default"]))
        assert not stock.load_state_dict(trained, strict=False).unexpected_keys
    optimize_for_use(module, dataclasses.replace(choose_optimizations(task, World(), "fp32"), **optimizations))
    sequences = [_sequence(task, processor, row) for row in rows]
    forest = task.layout.collate(sequences)
    assert forest.computed_tokens < 0.85 * build_forest(sequences, shares_prefixes=False).computed_tokens
    loss = module(forest)["loss"] / sum(each.labelled.sum() for each in sequences)
    expected = stock_image_loss(stock, processor, rows)
    gradient, wanted = _gradient(loss, module.model, trained), _gradient(expected, stock, trained)
    shares = loss / expected - 1, gradient.norm() / wanted.norm() - 1, (gradient - wanted).norm() / wanted.norm()
    return [abs(each.item()) for each in shares]


@pytest.mark.parametrize("name", usually_only(FAMILIES, TYPES))
def test_an_adapter_over_a_frozen_tower(config, vision_model, rows, name):
    """It has trained token rows, checkpointing and tiles too."""
    savings = activations.ActivationSavings(99, is_tiled=True)
    with mock.patch.object(activations, "FEWEST_TOKENS_PER_TILE", 100):
        assert max(_differences(config, vision_model(name), rows, ADAPTER, savings=savings)) < 1e-4


@pytest.mark.parametrize("is_fast", [True, False])
def test_without_the_cache_only_the_fast_path_speeds_up_a_frozen_tower(config, vision_model, rows, is_fast):
    task = _task(config, folder := vision_model("idefics3"), {"fast_path": is_fast})
    optimize_for_use(module := task.load_module(torch.float32), choose_optimizations(task, World(), "fp32"))
    token = _sequence(task, stock_processor(folder), rows[0]).ids.min()
    with mock.patch.object(features, "speed_up_tower", wraps=features.speed_up_tower) as speed_up_tower:
        module.vision.features([int(token)] * 2)
    assert speed_up_tower.call_count == is_fast


@pytest.mark.parametrize("name", usually_only({"idefics3", "qwen3_vl"}, TYPES))
def test_all_weights_with_the_tower(config, vision_model, rows, name):
    assert max(_differences(config, vision_model(name), rows, ALL_WEIGHTS)) < 1e-4


@pytest.mark.parametrize("name", usually_only({"mistral3"}, TYPES))
def test_the_first_step_of_a_run(config, vision_model, rows, name, tmp_path):
    """It reads the rows from a file, and the features from the cache."""
    changes = {MODEL: vision_model(name), "train_loader.dataset.path": write_jsonl(tmp_path / "rows.jsonl", rows)}
    config = changed(config, {**changes, "global_train_batch_size": len(rows), "max_duration": "1ba"})
    (step,) = steps_of(llmfoundry.train(config).folder)
    stock = transformers.AutoModelForImageTextToText.from_pretrained(vision_model(name))
    loss = stock_image_loss(stock, stock_processor(vision_model(name)), rows)
    text_weights = [each for each, _ in stock.named_parameters() if not is_in_a_tower(each)]
    assert step["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert step["grad_norm"] == pytest.approx(_gradient(loss, stock, text_weights).norm().item(), rel=1e-4)
    assert step["computed_tokens"] < 0.85 * step["tokens"]


@pytest.mark.parametrize(("kernel", "most_keys"), [(FLASH_ATTENTION, 2048), (FLEX_ATTENTION, 0)])
def test_two_way_attention_across_blocks_whichever_kernel_is_chosen(config, vision_model, rows, kernel, most_keys):
    """The blocks are shorter than a picture. They keep their keys, or gather them again in backward."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(blocks.BLOCK_TOKENS, cpu=7))
        stack.enter_context(mock.patch.multiple(blocks, LONGEST_MASKED_BLOCK=7, MOST_KEPT_MASK_COLUMNS=most_keys))
        stack.enter_context(mock.patch("llmfoundry.models.optimize.first_that_works", return_value=kernel))
        assert max(_differences(config, vision_model("gemma3"), rows[:3], {})) < 1e-4


def test_each_crop_of_a_picture_sees_only_itself_in_both_directions(config, vision_model, rows):
    changes = {"processor.kwargs": {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}}
    assert _task(config, vision_model("gemma3"), changes).processor.token_count((24, 16)) == 3 * 9
    assert max(_differences(config, vision_model("gemma3"), rows[:3], changes)) < 1e-4


def test_deepstack_after_the_last_layer(config, rows, tmp_path):
    folder = save_vision_model(tmp_path / "model", "qwen3_vl", num_hidden_layers=2)
    assert max(_differences(config, folder, rows[:3], {})) < 1e-4


@pytest.mark.parametrize(
    ("name", "part"), [("gemma3", "the mask"), ("gemma4", "the mask"), ("qwen3_5", "M-RoPE"), ("qwen3_vl", "DeepStack")]
)
def test_the_comparison_notices_what_is_left_out(config, vision_model, rows, name, part):
    with LEFT_OUT[part]():
        assert _differences(config, vision_model(name), rows[:3], {})[-1] > 1e-2


@pytest.mark.usefixtures("checked_device")
@pytest.mark.parametrize(("name", "part"), [("gemma3", "the mask"), ("qwen2_5_vl", "M-RoPE")])
def test_the_check_of_the_device_has_an_image(config, vision_model, rows, name, part):
    task = _task(config, vision_model(name))
    task.album.add(read_image(rows[0]["images"][0]))
    with mock.patch.object(device_check.log, "info", side_effect=AssertionError):
        with LEFT_OUT[part]():
            assert "packed sequences" in device_check.check_on_device(copy.copy(task), World(), "fp32")
        assert device_check.check_on_device(task, World(), "fp32", generates=True) is None


def test_noise_is_added_only_to_text(config, vision_model, rows):
    folder = vision_model("idefics3")
    task = _task(config, folder, {"neftune_noise_alpha": 5})
    module, read = task.load_module(torch.float32), []
    optimize_for_use(module, choose_optimizations(task, World(), "fp32"))
    forest = task.layout.collate([_sequence(task, stock_processor(folder), rows[0])])
    with module.forest.decoder.layers[0].register_forward_pre_hook(lambda _, inputs: read.append(inputs[0][0])):
        module.train()(forest)
        module.eval()(forest)
    assert (read[0] == read[1]).all(1).equal(forest.input_ids < 0)


def test_gemma_4_reads_a_sampled_placeholder_as_padding(vision_model):
    model = transformers.AutoModelForImageTextToText.from_pretrained(vision_model("gemma4"))
    ids = torch.tensor([[40, model.config.image_token_id, 41, model.config.audio_token_id, 42]])
    expected = torch.nn.functional.cross_entropy(model(input_ids=ids).logits[0, :-1], ids[0, 1:], reduction="sum")
    loss = causal_module(model)(build_forest([TokenSequence(ids[0].numpy(), np.arange(5) > 0)]))["loss"]
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)


def test_rows_with_and_without_images_share_their_common_text():
    stem = [*range(300, 320)]
    ids = [[*stem, -(2**62) - 5, 7], [400, *stem], [*stem, 8, 7], [*stem, -(2**61) - 5, 7], [*stem, 9, 7]]
    sequences = [TokenSequence(as_tokens(each), np.arange(len(each)) == len(each) - 1) for each in ids]
    _, costs = ForestLayout().arrange([Example("rows", 1, (each,)) for each in sequences])
    assert costs.of_run(0, len(ids)) == build_forest(sequences).computed_tokens == 2 * len(stem) + 4


def test_every_type_that_reads_images_on_a_forest_has_a_case():
    assert {name for name, each in families.FAMILIES.items() if each.images} == set(TYPES) - {"gemma4_causal"}


@pytest.mark.parametrize("model_type", ["llama4", "gemma4_unified"])
def test_untested_images_take_the_padded_path(model_type):
    left = for_images(FAST_PATH, tiny_config(model_type))
    assert (left.packs, left.slices_head) == (False, True)
    assert f"images of {model_type} are not tested" in left.limited_because


@pytest.mark.parametrize(("name", "listed"), [("idefics3", None), ("qwen3_vl", families.Family("Unfused"))])
def test_a_run_that_began_on_a_slower_path_keeps_its_dropout_masks(config, vision_model, name, listed, tmp_path):
    changes = {MODEL: vision_model(name), "model.peft_config": {**LORA, "lora_dropout": 0.3}}
    config = changed(config, {**changes, "scheduler": {"name": "constant_with_warmup", "t_warmup": "0ba"}})
    config |= {"max_duration": "2ba", "save_num_checkpoints_to_keep": 1}
    text_type = transformers.AutoConfig.from_pretrained(vision_model(name)).text_config.model_type
    with mock.patch.dict(families.FAMILIES, {text_type: listed}):
        whole = llmfoundry.train(config | {"save_folder": str(tmp_path / "whole")}).folder
        run = llmfoundry.train(config | {"max_duration": "1ba"}).folder
    drop_stored_settings(run, 1, "keeps_padding", "keeps_stock_layers")
    llmfoundry.train(config | {"autoresume": True})
    assert_same_curve(run, whole)
