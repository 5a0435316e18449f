"""Every tool's way to write a row with images gives the same chat, and a row of text stays what it was."""

import base64
import io
import json
import pickle

import datasets
import pandas as pd
import pytest
from support.configs import changed
from support.data import write_jsonl
from support.vision import picture

import llmfoundry
from llmfoundry.config.schema.data import DatasetConfig, FormatConfig, SourceConfig
from llmfoundry.data.chat.replies import ParsedReply
from llmfoundry.data.images.image import as_parts, images_of, read_image, shown
from llmfoundry.data.readers.in_memory import store_rows
from llmfoundry.data.readers.reader import parsed
from llmfoundry.data.rows.examples import PromptResponse, as_chat
from llmfoundry.data.rows.formats import parse_request, parse_row, read_row
from llmfoundry.data.rows.images import image_columns
from llmfoundry.data.rows.preferences import read_pair, read_rated
from llmfoundry.data.rows.preprocessing import open_examples
from llmfoundry.objectives.rl.prompts import read_prompt
from llmfoundry.scoring.completion import Completion
from llmfoundry.storage.location import Url
from llmfoundry.utils.exceptions import UserError


def _png(seed):
    picture(seed).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


A, B = read_image(_png(0)), read_image(_png(1))
BASE64 = base64.b64encode(_png(0)).decode()
BARE, ASKED, REPLY = {"type": "image"}, {"type": "text", "text": "what"}, {"role": "assistant", "content": "cat"}
TEXTS = {"prompt": "what", "completion": "cat"}


def _user(content, **keys):
    return {"role": "user", "content": content, **keys}


def _chat(content, **keys):
    return {"messages": [_user(content), REPLY], **keys}


def _sharegpt(request):
    return [{"from": "human", "value": request}, {"from": "gpt", "value": "cat"}]


def _seen(example):
    return [shown(each) for each in as_chat(example).messages], images_of(example)


ONE = ["<image>what", "cat"], [A]
TEXT = ["what", "cat"], []


def _read(path, read=parse_row, **settings):
    """Rows travel to the workers as pickles."""
    config = SourceConfig(path=str(path), **settings)
    return [read(parsed(pickle.loads(pickle.dumps(row))), config) for *_, row in open_examples(config).rows()]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for seed, name in enumerate(["a.png", "b.png"]):
        (folder / name).write_bytes(_png(seed))
    return folder


@pytest.fixture
def read(folder):
    return lambda row, *arguments, **keys: _read(write_jsonl(folder / "rows.jsonl", [row]), *arguments, **keys)[0]


SHAPES = [
    _chat([BARE, ASKED], images=["a.png"]),
    _chat("what", images="a.png"),
    _chat([BARE | {"text": None, "image": ""}, ASKED], image={"bytes": None, "path": "a.png"}),
    TEXTS | {"image": BASE64},
    {"prompt": [_user([BARE, ASKED])], "completion": [REPLY], "Image": "a.png"},
    *(_chat([BARE | {key: "a.png"}, ASKED]) for key in ("path", "url", "image")),
    _chat([BARE | {"base64": BASE64}, ASKED]),
    _chat([BARE | {"image": "a.png"}, ASKED], images=["a.png"]),
    _chat([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BASE64}", "detail": "low"}}, ASKED]),
    _chat([BARE | {"source": {"type": "base64", "media_type": "image/png", "data": BASE64}}, ASKED]),
    {"contents": [{"parts": [{"inlineData": {"mimeType": "image/png", "data": BASE64}}, {"text": "what"}]}, REPLY]},
    {"messages": [_user("what", images=[BASE64]), REPLY]},
    [_user([BARE | {"path": "a.png"}, ASKED]), REPLY],
    {"conversations": _sharegpt("<image>what"), "image": "a.png"},
    {"instruction": "<image>what", "input": "", "output": "cat", "images": ["a.png"]},
    {"Image Path": "a.png", "Question": "what", "Answer": "cat"},
]


@pytest.mark.parametrize("row", SHAPES)
def test_each_shape_gives_the_same_chat_request_and_prompt(row, read):
    example, left_out = read(row, read_row)
    assert (_seen(example), left_out) == (ONE, [])
    assert _seen(read(row, parse_request)) == (["<image>what"], [A])
    assert _seen(read(row, read_prompt)[0]) == ONE


def test_several_images_keep_their_order_and_places(read):
    turns = [*_sharegpt("<image> or <image>"), *_sharegpt("and <image>")]
    turns[1]["value"] = "<image> is a tag"
    chat = read({"conversations": turns, "images": ["b.png", "a.png", "b.png"]})
    assert [each.get("images") for each in chat.messages] == [(B, A), None, (B,), None]
    assert as_parts(chat.messages[0]) == [BARE, {"type": "text", "text": " or "}, BARE]
    assert images_of(read(_chat([BARE | {"path": "b.png"}, ASKED, BARE], image="a.png"))) == [B, A]
    with_system = read(TEXTS | {"system": "red", "images": ["a.png", "b.png"]})
    assert _seen(with_system) == (["red", "<image><image>what", "cat"], [A, B])


def test_a_tool_may_return_an_image(read):
    call, shot = REPLY | {"tool_calls": [{"name": "look", "arguments": {}}]}, [BARE | {"path": "a.png"}]
    for result in ({"role": "tool", "content": shot}, _user([{"type": "tool_result", "content": shot}])):
        returned = read({"messages": [_user("what"), call, result, REPLY]}).messages[2]
        assert (returned["role"], shown(returned), returned["images"]) == ("tool", "<image>", (A,))


def test_columns_pick_images_or_leave_them_to_be_found(read):
    row, columns = {"q": "what", "a": "cat"}, {"prompt": "q", "response": "a"}
    assert _seen(read(row | {"image": "a.png"}, columns=columns)) == ONE
    assert _seen(read(row | {"photo": "a.png"}, columns=columns | {"image": "photo"})) == ONE
    assert _seen(read(row, columns=columns | {"image": "photo"})) == TEXT
    caption = {"image": "photo", "response": "a"}
    assert _seen(read(row | {"photo": "a.png"}, columns=caption)) == (["<image>", "cat"], [A])
    assert _seen(read({"photo": "a.png"}, parse_request, columns=caption)) == (["<image>"], [A])
    two = row | {"x": "b.png", "y": None, "z": "a.png"}
    assert images_of(read(two, columns=columns | {"images": ["x", "y", "z"]})) == [B, A]
    with pytest.raises(UserError, match="no 'foto'"):
        read(row | {"photo": "a.png"}, columns=columns | {"image": "foto"})


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "what", "chosen": "cat", "rejected": "dog", "image": "a.png"},
        {
            "prompt": [_user([BARE, ASKED])],
            "chosen": [REPLY],
            "rejected": [REPLY | {"content": "dog"}],
            "image": "a.png",
        },
        {"conversations": _sharegpt("<image>what")[:1], "chosen": "cat", "rejected": "dog", "images": ["a.png"]},
        _chat("<image>what", rejected_response="dog", images=["a.png"]),
        _chat([BARE | {"path": "a.png"}, ASKED], rejected_response="dog"),
        _chat("what", rejected_messages=[_user("what"), REPLY | {"content": "dog"}], image="a.png"),
    ],
)
def test_both_sides_of_a_pair_have_the_image(row, read):
    pair, _ = read(row, read_pair)
    assert (pair.prompt, _seen(pair.chosen), _seen(pair.rejected)) == (ONE[0][0], ONE, (["<image>what", "dog"], [A]))


def test_rated_rows_and_prompts_without_a_reply_have_the_image(read):
    assert _seen(read(TEXTS | {"label": False, "image": "a.png"}, read_rated)[0].reply) == ONE
    for prompt in ("what", [_user([BARE, ASKED])]):
        row = {"prompt": prompt, "image": "a.png", "solution": "4"}
        for settings in ({}, {"scored_columns": ["image"]}, {"columns": {"prompt": "prompt"}}):
            example, left_out = read(row, read_prompt, **settings)
            assert (_seen(example), left_out) == ((["<image>what", ""], [A]), [])


def test_a_scorer_gets_each_image_in_its_own_column(read):
    row, columns = {"new": "b.png", "none": None, "old": "a.png", **TEXTS}, {"prompt": "prompt"}
    config = FormatConfig(columns=columns | {"images": ["old", "none", "new"]})
    asked = read(row, parse_request, columns=config.columns).messages
    completion = Completion(asked, ParsedReply("", ""), None, columns=row, image_columns=image_columns(row, config))
    assert completion.for_a_function(lambda image: image).columns == row | {"old": A, "new": B}


def test_rows_of_text_stay_as_they_were(read):
    tagged = {"prompt": "<image> is a tag", "response": "cat"}
    for keys in ({}, {"image": None}, {"image": ""}, {"images": []}, {"images": [None]}, {"image": "N/A"}):
        assert read(tagged | keys) == PromptResponse(**tagged)
    assert read(tagged | {"image": "gone.png"}, ignore_keys=["image"]) == PromptResponse(**tagged)
    picked = {"columns": {"prompt": "prompt", "response": "response"}, "ignore_keys": ["*"]}
    assert read(tagged | {"image": "gone.png"}, **picked) == PromptResponse(**tagged)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (_chat([BARE, BARE, ASKED], images=["a.png"]), "1 image for 2 image parts"),
        (_chat([BARE, ASKED]), "0 images for 1 image part"),
        (_chat("<image>what", images=["a.png", "b.png"]), "2 images for 1 <image> placeholder"),
        (_chat([BARE | {"path": "a.png"}], image="b.png"), "both in its messages and beside them"),
        ({"prompt": "what", "response": "<image>", "image": "a.png"}, "is from the assistant"),
        ({"messages": [_user("what"), REPLY | {"content": [BARE | {"path": "a.png"}]}]}, "is from the assistant"),
        (_chat("\ufdef", image="a.png"), r"U\+FDEF"),
        (_chat("what", image="a.png", image_url="b.png"), "'image_url' holds images that would not be seen"),
        ({"text": "a cat", "image": "a.png"}, "'image' holds images that would not be seen"),
        (_chat([{"type": "video", "path": "a.mp4"}]), "not offered"),
        (TEXTS | {"img": "a.png"}, "the images in 'img'"),
        (_chat("what", image=7), "must be a path"),
    ],
)
def test_a_row_whose_images_have_no_clear_place_is_refused(row, words, read):
    with pytest.raises(UserError, match=words):
        read(row)


def test_chunks_refuse_images():
    with pytest.raises(UserError, match="chunked loader"):
        parse_row(TEXTS | {"image": BASE64}, DatasetConfig(root_dir="chunks"))


def test_a_path_starts_at_its_own_file_or_at_image_folder(folder, tmp_path, monkeypatch):
    (folder / "more").mkdir()
    (folder / "more/a.png").write_bytes(_png(1))
    for each in (folder, folder / "more"):
        write_jsonl(each / "rows.jsonl", [TEXTS | {"image": "a.png"}])
    assert [*map(images_of, _read(f"{folder}/**/rows.jsonl"))] == [[B], [A]]
    with pytest.raises(UserError, match="is both in"):
        _read(folder / "more", image_folder=str(folder))
    assert [*map(images_of, _read(folder / "more", image_folder=str(folder / "more")))] == [[B]]
    (folder / "more/a.png").unlink()
    assert [*map(images_of, _read(folder / "more", image_folder=str(folder)))] == [[A]]
    monkeypatch.setenv("HOME", str(folder))
    (folder / "\xe9.png").write_bytes(_png(0))
    names = "~/a.png", (folder / "\xe9.png").as_uri(), "data/more/../a.png", "data\\a.png", "data/e\u0301.png"
    rows = [TEXTS | {"image": name} for name in names]
    assert [*map(_seen, _read(write_jsonl(tmp_path / "other.jsonl", rows)))] == [ONE] * 5


def test_file_name_is_the_image_in_the_metadata_of_an_image_folder(folder):
    rows = [TEXTS | {"file_name": "a.png"}, TEXTS | {"file_names": ["a.png"]}, TEXTS | {"file_name": "a.txt"}]
    write_jsonl(folder / "metadata.jsonl", rows)
    assert [*map(_seen, _read(folder))] == [ONE, ONE, TEXT]
    assert _seen(_read(write_jsonl(folder / "scans.jsonl", rows[:1]))[0]) == TEXT
    pd.DataFrame([{"file_name": "a.png", "text": "cat"}]).to_csv(table := folder / "metadata.csv", index=False)
    with pytest.raises(UserError, match='"image": "image", "response": "text"'):
        _read(table)
    for name in ("image", "file_name"):
        assert _seen(*_read(table, columns={"image": name, "response": "text"})) == (["<image>", "cat"], [A])


def test_a_path_starts_at_its_file_in_an_object_store(bucket):
    folder = Url(bucket.root)
    (folder / "pictures/a.png").write_bytes(_png(0))
    (folder / "data/rows.jsonl").write_bytes(json.dumps(TEXTS | {"image": "../../pictures/a.png"}).encode())
    (example,) = _read(folder / "data/rows.jsonl")
    assert _seen(example) == ONE
    assert images_of(example)[0].open().tobytes() == picture(0).tobytes()


def test_tables_and_datasets_give_the_same_rows(folder, monkeypatch):
    table = pd.DataFrame({"images": [["a.png"], None], "question": "what", "answer": "cat"})
    table.to_csv(folder / "rows.csv", index=False)
    table.to_parquet(folder / "paths.parquet")
    rows = [TEXTS | {"images": [picture(0)]}, TEXTS | {"images": []}]
    dataset = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    dataset.to_parquet(folder / "embedded.parquet")
    dataset.save_to_disk(folder / "saved")
    monkeypatch.chdir(folder)
    in_parts = [_chat([BARE | {"image": picture(0)}, ASKED]), _chat("what")]
    stored = [*map(store_rows, (table, rows, dataset, in_parts, [TEXTS | {"image": _png(0)}, TEXTS]))]
    monkeypatch.chdir(folder.parent)
    for path in [*stored, *(folder / name for name in ("rows.csv", "paths.parquet", "embedded.parquet", "saved"))]:
        assert [*map(_seen, _read(path))] == [ONE, TEXT], path
        again = store_rows([parsed(row) for *_, row in open_examples(SourceConfig(path=str(path))).rows()])
        assert [*map(_seen, _read(again))] == [ONE, TEXT], path
    assert dataset[0]["images"][0].size == A.size


def test_a_run_on_rows_from_python_is_evaluated_from_its_folder(config, vision_model, tmp_path):
    rows = [{"image": picture(seed), "question": "the cat", "answer": "sat"} for seed in range(6)]
    changes = {"model.pretrained_model_name_or_path": vision_model("idefics3"), "max_duration": "1ba"}
    config = changed(config, changes | {"train_loader.dataset.carve": {"validation": 2}, "task": {"max_new_tokens": 2}})
    llmfoundry.train(config, data=datasets.Dataset.from_list(rows))
    assert llmfoundry.evaluate(config["save_folder"])


def test_a_function_gets_and_may_return_pillow_images(folder):
    (folder / "code.py").write_text(
        "def ask(row):\n"
        "    both = [row['photo'], row['photo'].rotate(180), 'b.png']\n"
        "    return {'prompt': 'what', 'response': 'cat', 'images': both}\n"
    )
    datasets.Dataset.from_list([{"photo": picture(0)}]).to_parquet(file := folder / "rows.parquet")
    settings = {"preprocessing_fn": f"{folder}/code.py:ask"}
    for path in (file, store_rows([{"photo": picture(0)}])):
        (example,) = _read(path, **settings, image_folder=None if path == file else str(folder))
        assert images_of(example) == [A, read_image(picture(0).rotate(180)), B]
    source = open_examples(SourceConfig(path=str(file), **settings))
    assert source.fingerprint() == source.fingerprint()
