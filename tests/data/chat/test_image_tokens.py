"""A chat with images has the ids that the stock processor gives it, and an image is never labelled or cut."""

import pickle
import re

import numpy as np
import PIL.Image
import pytest
import transformers
from support.commands import invoke
from support.configs import changed, write_config
from support.data import write_jsonl
from support.vision import FAMILIES, VISION_MODELS, image_chat, save_picture, stock_processor, template_writing

import llmfoundry
from llmfoundry.config import load_config
from llmfoundry.data.images.image import read_image
from llmfoundry.data.rows.examples import Chat
from llmfoundry.preflight.openers import opener_for
from llmfoundry.utils.exceptions import UserError

DATASET = "train_loader.dataset"
IMAGE = {"type": "image"}
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
CALL = {"type": "function", "function": {"name": "look", "arguments": {}}}


def _says(role, *parts):
    return {"role": role, "content": [{"type": "text", "text": each} if each is not IMAGE else each for each in parts]}


TURNS = [
    _says("user", "the cat\n", IMAGE, IMAGE, "\nsat"),
    _says("assistant", "red mat"),
    _says("user", "a dog", IMAGE),
    _says("assistant", "ran"),
]


@pytest.fixture
def files(tmp_path):
    return [save_picture(tmp_path, 0), save_picture(tmp_path, 1), save_picture(tmp_path, 2, (16, 40))]


@pytest.fixture
def with_model(config, vision_model, tmp_path, files):
    def write(name, settings=None, rows=None):
        path = write_jsonl(tmp_path / "rows.jsonl", rows or [{"messages": TURNS, "images": files}])
        own = {"model.pretrained_model_name_or_path": vision_model(name), f"{DATASET}.path": path, "max_seq_len": None}
        return changed(config, own | (settings or {}))

    return write


def _task(config):
    return opener_for(load_config(config)).new_task()


def _encoded(task, row, **changes):
    return task.encoder(task.config.first_dataset.with_changes(changes))(row)


def _stock_ids(folder, messages, files, template=None, **options):
    processor = stock_processor(folder)
    template = template or processor.chat_template
    text = processor.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
    inputs = processor(text=[text], images=[*map(PIL.Image.open, files)], add_special_tokens=False, return_tensors="pt")
    return inputs["input_ids"][0].tolist()


def _only_error(config):
    (error,) = llmfoundry.validate(config)["errors"]
    return error


def _restored(task, ids):
    return [task.processor.token_id if token < 0 else token for token in ids]


def _trained_text(task, sequence):
    return task.tokenizer.decode(sequence.ids[sequence.labelled])


@pytest.mark.parametrize("name", VISION_MODELS)
def test_rows_and_prompts_have_the_ids_of_the_stock_processor(name, with_model, vision_model, files, exhaustive):
    if name not in FAMILIES and not exhaustive:
        pytest.skip("It only widens the sweep.")
    task = _task(with_model(name))
    row = _encoded(task, {"messages": TURNS, "images": files})
    (sequence,), images = row.sequences, [*map(read_image, files)]
    assert _restored(task, sequence.ids.tolist()) == _stock_ids(vision_model(name), TURNS, files)
    in_order = [image.token for image in images for _ in range(task.processor.token_count(image.size))]
    assert sequence.ids[sequence.ids < 0].tolist() == in_order
    assert _trained_text(task, sequence) == "red mat<|im_end|>ran<|im_end|>"

    assert not task.has_images
    prompt = task.prompt(Chat(row.example.messages[:-1]))
    assert _restored(task, prompt) == _stock_ids(vision_model(name), TURNS[:-1], files, add_generation_prompt=True)
    assert {image.source for image in task.album} == set(files)


def test_each_sequence_has_its_own_images_where_a_template_rewrites_earlier_turns(with_model, vision_model, files):
    is_last_reply = "{% if loop.last and message['role'] == 'assistant' %}now {% endif %}"
    template = template_writing("<boi>").replace(
        "{% if message['content'] is", is_last_reply + "{% if message['content'] is"
    )
    task = _task(with_model("gemma3", {"tokenizer.chat_template": template}))
    first, second = _encoded(task, {"messages": TURNS, "images": files}).sequences
    assert (
        _restored(task, first.ids.tolist()) == _stock_ids(vision_model("gemma3"), TURNS[:2], files[:2], template)[:-1]
    )
    assert _restored(task, second.ids.tolist()) == _stock_ids(vision_model("gemma3"), TURNS, files, template)
    assert [*dict.fromkeys(second.ids[second.ids < 0].tolist())] == [read_image(file).token for file in files]


def test_a_template_that_knows_no_images_learns_the_models_own_and_is_saved_so(with_model, vision_model, files):
    messages = [*TURNS[:1], {"role": "assistant", "content": "", "tool_calls": [CALL]}, _says("tool", IMAGE), TURNS[3]]
    task = _task(with_model("qwen2_5_vl", {"tokenizer.chat_template": "chatml"}))
    row = _encoded(task, {"messages": messages, "images": files})
    task.is_templated = True
    task.album.add(row.images[0])
    stock = _stock_ids(vision_model("qwen2_5_vl"), messages, files, task.saved_template)
    assert _restored(task, row.sequences[0].ids.tolist()) == stock
    assert "<tool_response>\n<|vision_start|><|image_pad|>" in task.tokenizer.decode(stock)


def test_a_template_that_leaves_out_an_image_is_refused_with_a_fix_that_works(with_model):
    template = template_writing(QWEN_IMAGE).replace("== 'image' %}", "== 'image' and message == messages[0] %}")
    error = _only_error(with_model("qwen2_5_vl", {"tokenizer.chat_template": template}))
    assert error["line"] == 1
    assert re.search(r"leaves out an image.*tokenizer.chat_template.*chatml", error["message"])
    assert llmfoundry.preview(with_model("qwen2_5_vl", {"tokenizer.chat_template": "chatml"}))


@pytest.mark.parametrize(
    ("name", "spelled"), [("qwen2_5_vl", QWEN_IMAGE), ("gemma3", "<boi><image_soft_token>"), ("mistral3", "[IMG]")]
)
def test_text_that_spells_a_placeholder_stays_text(name, spelled, with_model, files):
    task = _task(with_model(name))
    (sequence,) = _encoded(task, image_chat(files[:1], f"{spelled} sat", f"red {spelled}")).sequences
    assert np.count_nonzero(sequence.ids < 0) == task.processor.token_count((24, 16))
    assert task.processor.token_id not in sequence.ids
    assert _trained_text(task, sequence) == f"red {spelled}<|im_end|>"


@pytest.mark.parametrize("name", ["idefics3", "gemma3", "mistral3"])
def test_an_image_is_never_labelled_or_cut(name, with_model, files):
    task, row = _task(with_model(name)), {"messages": TURNS, "images": files}
    (whole,) = _encoded(task, row, target_prompts="all").sequences
    assert _trained_text(task, whole).replace("\n", "") == (
        "userthe catsat<|im_end|><|im_start|>assistantred mat<|im_end|><|im_start|>usera dog<|im_end|>"
        "<|im_start|>assistantran<|im_end|>"
    )
    is_in_an_image = ~whole.labelled[:-1] & (np.arange(len(whole.ids) - 1) > 0)
    counts = np.cumsum([0, *(task.processor.token_count(read_image(file).size) for file in files)])
    for limit in np.flatnonzero(is_in_an_image)[::2].tolist():
        for settings in ({"on_too_long": "truncate", "target_prompts": "all"}, {"on_too_long": "drop"}):
            for sequence in _encoded(task, row, max_seq_len=limit, **settings).sequences:
                assert np.count_nonzero(sequence.ids < 0) in counts
                assert len(sequence.ids) <= limit


@pytest.mark.parametrize("on_too_long", [None, "stop"])
def test_rows_that_are_too_long_say_what_their_images_cost(on_too_long, with_model, files):
    settings = {"max_seq_len": 32, f"{DATASET}.on_too_long": on_too_long}
    config = with_model("idefics3", settings, [image_chat([]), image_chat(files[:1])])
    cost = _task(config).images.cost(read_image(files[0]))
    assert re.search(f"up to {cost} tokens.*processor.kwargs.do_image_splitting: false", _only_error(config)["message"])
    report = llmfoundry.validate(changed(config, {"processor.kwargs.do_image_splitting": False}))
    assert report["plan"]["examples"] == 2


def test_a_model_without_a_tower_refuses_images_in_one_error(with_model, llama, files):
    settings = {"model.pretrained_model_name_or_path": llama, f"{DATASET}.on_bad_rows": "skip"}
    config = with_model("idefics3", settings, [image_chat([]), *(image_chat([file]) for file in files)])
    assert re.search(r"no vision tower.*For images, choose a model.*rows.jsonl:2", _only_error(config)["message"])
    with pytest.raises(UserError, match="no vision tower") as caught:
        llmfoundry.preview(config)
    assert not caught.value.others


def test_an_encoder_can_go_to_a_worker_that_is_spawned(with_model, files):
    task, row = _task(with_model("idefics3")), image_chat(files[:1])
    encoder = task.encoder(task.config.first_dataset)
    ids = encoder(row).sequences[0].ids
    assert pickle.loads(pickle.dumps(encoder))(row).sequences[0].ids.tolist() == ids.tolist()


def test_preview_shows_each_image_in_its_place_with_its_cost(with_model, vision_model, files, tmp_path):
    config = with_model("idefics3")
    (line,) = llmfoundry.preview(config)
    assert line["input_ids"] == _stock_ids(vision_model("idefics3"), TURNS, files)
    assert [(each["name"], each["size"]) for each in line["images"]] == [
        *zip(files, [[24, 16], [24, 16], [16, 40]], strict=True)
    ]
    last, tokenizer = line["images"][-1], transformers.AutoTokenizer.from_pretrained(vision_model("idefics3"))
    assert tokenizer.decode(line["input_ids"][: last["start"]]).endswith("a dog")
    assert tokenizer.decode(line["input_ids"][last["start"] + last["tokens"] :]).startswith("<|im_end|>")

    shown = f"[image: {files[2]}, 16 x 40, {last['tokens']} tokens]"
    file = write_config(tmp_path / "run.yaml", config)
    for limit in (len(line["input_ids"]), last["start"] + 2):
        printed = invoke("preview", file, f"max_seq_len={limit}").output
        assert f"a dog{shown}<|im_end|>" in printed
        assert "<image>" not in printed


def test_a_row_of_text_that_spells_the_placeholder_trains_beside_a_picture(with_model, files):
    rows = [image_chat(files[:1]), image_chat([], f"{QWEN_IMAGE} sat")]
    settings = {"max_duration": "1ba", "save_overwrite": True}
    fast, stock = (
        llmfoundry.train(with_model("qwen2_5_vl", settings | {"fast_path": each}, rows)).metrics
        for each in (True, False)
    )
    assert (fast["loss"], fast["grad_norm"]) == pytest.approx((stock["loss"], stock["grad_norm"]), rel=1e-4)


@pytest.mark.parametrize("columns", [None, {"prompt": "prompt", "response": "response"}])
def test_a_column_of_images_is_never_left_out_unasked(columns, base_config, vision_model, tmp_path):
    rows = [{"prompt": "the cat", "response": "sat", "path": str(save_picture(tmp_path, seed))} for seed in range(4)]
    changes = {"model.pretrained_model_name_or_path": vision_model("idefics3"), f"{DATASET}.columns": columns}
    config = changed(base_config, changes | {f"{DATASET}.path": write_jsonl(tmp_path / "rows.jsonl", rows)})

    def validated(key, value):
        return llmfoundry.validate(changed(config, {f"{DATASET}.{key}": value}))

    assert "add image: path to dataset.columns" in str(llmfoundry.validate(config)["errors"])
    assert validated("columns", {"image": "path", "prompt": "prompt", "response": "response"})["plan"]["images"] == 4
    assert validated("ignore_keys", ["path"])["errors"] == []
    gone = [row | {"path": "scans/1.png"} for row in rows]
    assert validated("path", write_jsonl(tmp_path / "gone.jsonl", gone))["errors"] == []
    assert llmfoundry.validate(config, data=[row | {"path": b"no image"} for row in rows])["errors"] == []
