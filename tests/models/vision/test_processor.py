"""The processor gives the text and the pixels that transformers' own does, with the run's settings."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support.families import save_tiny_model
from support.vision import VISION_MODELS, picture, stock_processor

from llmfoundry.config.schema.model import ModelConfig, ProcessorConfig, TokenizerConfig
from llmfoundry.models import hub
from llmfoundry.models.save import model_files, save_tokenizer
from llmfoundry.models.vision.processor import load_processor
from llmfoundry.utils.exceptions import ConfigError, UserError

SIZES = [(1, 1), (3, 2000), (900, 3), (24, 16), (17, 33), (64, 64), (101, 37), (33, 32)]
CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}
SETTINGS = [
    ("idefics3", {"do_image_splitting": False}),
    ("idefics3", {"size": {"longest_edge": 37}}),
    ("smolvlm", {"do_resize": False}),
    ("idefics3", {"max_image_size": {"longest_edge": 8}, "image_seq_len": 1}),
    ("qwen2_5_vl", {"max_pixels": 512}),
    ("qwen3_vl", {"min_pixels": 1024, "max_pixels": 2048}),
    ("qwen3_5", {"size": {"shortest_edge": 64, "longest_edge": 256}}),
    ("gemma3", CROPS),
    ("gemma4", {"max_soft_tokens": 140}),
    ("mistral3", {"size": {"longest_edge": 40}}),
    ("llava", {"image_mean": [0.1, 0.2, 0.3]}),
]


def _load(folder, image_size=None, **kwargs):
    model = ModelConfig(pretrained_model_name_or_path=str(folder))
    settings = ProcessorConfig(kwargs=kwargs, image_size=image_size)
    return load_processor(model, settings, hub.load_architecture(model), hub.load_tokenizer(TokenizerConfig(), model))


def _edited(source, folder, file="preprocessor_config.json", **settings):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | settings))
    return folder


def _saved(processor, source, folder):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*processor_config.json"))
    save_tokenizer(transformers.AutoTokenizer.from_pretrained(source), folder)
    processor.save(folder)
    return folder


def _assert_agrees(ours, stock, sizes, **per_call):
    """On each size alone, and on all that it takes in one row."""

    def theirs(images):
        text = [f"a{ours.placeholder * len(images)}b"]
        return dict(stock(text=text, images=images, add_special_tokens=False, return_tensors="pt", **per_call))

    taken = []
    for image in (picture(seed, size) for seed, size in enumerate(sizes)):
        try:
            theirs([image])
            taken.append(image)
        except ValueError:
            with pytest.raises(UserError, match=f"cannot take an image of {image.width} x {image.height} pixels"):
                ours.expansion(image.size)
    wanted = theirs(taken)
    ids, _ = wanted.pop("input_ids"), wanted.pop("attention_mask")
    text = "".join(ours.expansion(each.size) for each in taken)
    assert stock.tokenizer.encode(f"a{text}b", add_special_tokens=False) == ids[0].tolist()
    assert sum(ours.token_count(each.size) for each in taken) == (ids == ours.token_id).sum()
    found = ours.inputs(taken) | ours.token_types(ids.masked_fill(ids == ours.token_id, -7))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("name", [each for each in VISION_MODELS if not each.endswith(("_moe", "_causal"))])
def test_text_and_pixels_are_those_of_transformers(name, vision_model, exhaustive):
    drawn = np.random.default_rng(0).integers(1, 200, (100 if exhaustive else 0, 2)).tolist()
    limit = {"size": {"longest_edge": 1024}} if name == "mistral3" else {}
    stock = stock_processor(vision_model(name), **limit)
    _assert_agrees(_load(vision_model(name)), stock, [*SIZES, *map(tuple, drawn)])


@pytest.mark.parametrize(("name", "kwargs"), SETTINGS)
def test_settings_take_effect_and_are_saved(name, kwargs, vision_model, tmp_path):
    base, sizes = vision_model(name), SIZES[3:]
    ours, usual, images = _load(base, **kwargs), _load(base), [picture(0, (101, 37))]
    assert not ours.inputs(images)["pixel_values"].equal(usual.inputs(images)["pixel_values"])
    assert ours.identity() != usual.identity()
    # Gemma 3's processor heeds its crops only in a call.
    _assert_agrees(ours, stock_processor(base, **kwargs), sizes, **kwargs if kwargs is CROPS else {})

    saved = _saved(ours, base, tmp_path / "saved")
    _assert_agrees(ours, stock_processor(saved), sizes)
    assert json.dumps(_load(saved).identity()) == json.dumps(ours.identity())
    assert set(model_files(saved)) == set(saved.iterdir())


@pytest.mark.parametrize(
    ("name", "usual", "larger", "raised"),
    [
        ("qwen2_5_vl", 128 * 128, {"max_pixels": 2**22}, 256 * 256),
        ("qwen2_5_vl", 128 * 128, {"size": {"longest_edge": 2**22}}, 256 * 256),
        ("qwen3_vl", 128 * 128, {"min_pixels": 1056**2}, 132 * 132),
        ("mistral3", 128 * 128, {"size": {"longest_edge": 1200}}, 150 * 150),
    ],
)
def test_the_default_limit_gives_way_to_the_users_for_good(name, usual, larger, raised, vision_model, tmp_path):
    base, size = vision_model(name), (4096, 4096)
    assert _load(base).token_count(size) == usual
    limited = stock_processor(_saved(_load(base), base, tmp_path / "limited"))
    assert limited.image_processor.size.longest_edge == (1024 if name == "mistral3" else 1024**2)
    assert _load(_saved(_load(base, **larger), base, tmp_path / "raised")).token_count(size) == raised


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("idefics3", {"do_image_spliting": False}, "kwargs.do_image_spliting: .* Did you mean do_image_splitting"),
        ("idefics3", {"max_pixels": 512}, "no such setting. It has .*do_image_splitting"),
        ("gemma4", {"size": {"height": 8, "width": 8}}, "no such setting"),
        ("idefics3", {"do_image_splitting": "no"}, "kwargs.do_image_splitting: the processor cannot take 'no'"),
        ("idefics3", {"size": {"shortest_edge": 8}}, "kwargs: the processor fails"),
        ("idefics3", {"max_image_size": {"longest_edge": 12}}, "multiple of 8"),
        ("idefics3", {"image_seq_len": 9}, "a tile of 16 pixels gives 4 tokens"),
        ("qwen3_vl", {"size": {"height": 8, "width": 8}}, "Limit its area with max_pixels"),
        ("qwen3_vl", {"max_pixels": -1}, "the processor fails"),
        ("qwen3_vl", {"patch_size": 8}, "tower is made for 4"),
        ("gemma3", {"size": {"height": 8, "width": 8}}, "tower is made for"),
        ("gemma4", {"max_soft_tokens": 100}, r"one of \(70, 140"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(name, kwargs, message, vision_model):
    with pytest.raises(ConfigError, match=message):
        _load(vision_model(name), **kwargs)


@pytest.mark.parametrize(("name", "tokens"), [("qwen3_vl", 1), ("mistral3", 1), ("idefics3", 4), ("gemma3", 9)])
def test_image_size_is_a_limit_that_transformers_repeats(name, tokens, vision_model, tmp_path):
    ours = _load(base := vision_model(name), image_size=8)
    assert ours.token_count((64, 64)) == ours.token_count((4, 4)) == tokens
    _assert_agrees(ours, stock_processor(_saved(ours, base, tmp_path / "saved")), SIZES[3:])


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "gemma4"])
def test_the_files_may_name_an_unknown_subclass_and_no_tokens(name, vision_model, tmp_path):
    folder = Path(shutil.copytree(base := vision_model(name), tmp_path / "model"))
    for file in (*folder.glob("*processor_config.json"), folder / "tokenizer_config.json"):
        kept = {key: value for key, value in json.loads(file.read_text()).items() if "special" not in key}
        unnamed = {key: value for key, value in kept.items() if not re.match("(image|[be]o[ia])_token", key)}
        file.write_text(json.dumps(unnamed | {"processor_class": "WithoutVideo"}))
    assert not hasattr(transformers.AutoTokenizer.from_pretrained(folder), "image_token")
    _assert_agrees(ours := _load(folder), stock_processor(base), SIZES[3:5])
    assert (
        type(stock_processor(_saved(ours, base, tmp_path / "saved"))).__name__ == type(stock_processor(base)).__name__
    )


def test_a_model_that_cannot_take_images_says_why(llama, vision_model, tmp_path):
    bare = Path(shutil.copytree(vision_model("qwen3_vl"), tmp_path / "bare"))
    (bare / "preprocessor_config.json").unlink()
    other_token = _edited(vision_model("qwen3_vl"), tmp_path / "other", "config.json", image_token_id=7)
    cases = {
        llama: "no vision tower in this llama",
        bare: "it has no preprocessor_config.json",
        other_token: "lacks the model's image token",
        save_tiny_model(tmp_path / "llama4", "llama4"): "none for it that works with Pillow",
    }
    for folder, message in cases.items():
        with pytest.raises(ConfigError, match=message):
            _load(folder)


@pytest.mark.parametrize("name", ["idefics3", "qwen3_5", "gemma3", "gemma4", "mistral3", "llava"])
def test_the_image_processor_and_the_tokenizer_alone_are_enough(name, vision_model, tmp_path):
    base = vision_model(name)
    folder = Path(shutil.copytree(base, tmp_path / "model", ignore=shutil.ignore_patterns("*processor_config.json")))
    stock_processor(base).image_processor.save_pretrained(folder)
    _assert_agrees(_load(folder), stock_processor(base), SIZES[3:5])


def test_the_runs_tokenizer_stays_as_it_is_and_no_code_of_the_folder_runs(vision_model, tmp_path):
    remote = {"AutoImageProcessor": "custom.Custom", "AutoProcessor": "custom.Custom"}
    folder = _edited(vision_model("idefics3"), tmp_path / "model", auto_map=remote)
    (folder / "custom.py").write_text("raise SystemExit")
    model = ModelConfig(pretrained_model_name_or_path=str(folder))
    tokenizer = hub.load_tokenizer(TokenizerConfig(added_tokens=["zebra"]), model)
    before = hub.tokenizer_digest(tokenizer)
    load_processor(model, ProcessorConfig(), hub.load_architecture(model), tokenizer)
    assert hub.tokenizer_digest(tokenizer) == before
