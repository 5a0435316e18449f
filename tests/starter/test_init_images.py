"""What `init` writes for a table with images."""

import base64
import csv
from pathlib import Path

import datasets
import pytest
from support.commands import invoke
from support.data import write_jsonl
from support.headers import ASK, SAID, rows_like
from support.vision import image_chat, picture

from llmfoundry.config import load_config

FILE, ANSWER = "photos/{n}.png", "At noon on day {n}."
ASKED = {"prompt": "question", "response": "answer"}


@pytest.fixture(autouse=True)
def _beside_photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data/photos").mkdir(parents=True)
    for number in range(10, 50):
        picture(number, (8, 8)).save(f"data/photos/{number}.png")


def _as_csv(row):
    rows = rows_like(row, 40)
    with Path("data/rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(each.values() for each in rows)])
    return "data/rows.csv"


def _written(file, *flags):
    invoke("init", file, *flags)
    config = load_config("run.yaml")
    assert config.first_dataset.on_bad_rows == "stop"
    return config


@pytest.mark.parametrize(
    ("row", "objective", "columns"),
    [
        ({"image": FILE, "question": ASK, "answer": ANSWER}, "sft", None),
        ({"Photo": FILE, "question": ASK, "answer": ANSWER}, "sft", {"image": "Photo", **ASKED}),
        ({"file_name": FILE, "question": ASK, "answer": ANSWER}, "sft", {"image": "file_name", **ASKED}),
        ({"old": FILE, "new": FILE, "question": ASK, "answer": ANSWER}, "sft", {"images": ["old", "new"], **ASKED}),
        ({"id": range, "path": FILE, "caption": SAID}, "sft", {"image": "path", "response": "caption"}),
        ({"image": FILE, "text": SAID}, "sft", {"image": "image", "response": "text"}),
        ({"image": FILE, "label": ("cat", "dog")}, "sft", {"image": "image", "response": "label"}),
        (
            {"image": FILE, "question": ASK, "label": ("cat", "dog")},
            "sft",
            {"image": "image", "prompt": "question", "response": "label"},
        ),
        ({"image": FILE, "prompt": ASK, "chosen": ANSWER, "rejected": SAID}, "dpo", None),
    ],
)
def test_a_column_of_paths_is_shown_to_a_vision_model(row, objective, columns, vision_model):
    config = _written(_as_csv(row))
    assert "SmolVLM" in config.model.pretrained_model_name_or_path
    assert (config.objective.name, config.first_dataset.columns) == (objective, columns)
    invoke("validate", "run.yaml", f"model.pretrained_model_name_or_path={vision_model('idefics3')}")


def test_names_of_files_that_are_not_there_are_only_where_a_text_came_from():
    config = _written(_as_csv({"file_name": "scans/{n}.png", "question": ASK, "answer": ANSWER}))
    assert config.first_dataset.columns == ASKED
    assert "SmolLM2" in config.model.pretrained_model_name_or_path


def test_base64_under_any_name_is_an_image():
    photo = base64.b64encode(Path("data/photos/10.png").read_bytes()).decode()
    config = _written(_as_csv({"shot": photo, "question": ASK, "answer": ANSWER}))
    assert config.first_dataset.columns == {"image": "shot", **ASKED}


def test_images_in_chats_get_a_vision_model():
    rows = [image_chat([f"photos/{number}.png"], "What is this?", f"Number {number}.") for number in range(10, 22)]
    assert "SmolVLM" in _written(write_jsonl("data/rows.jsonl", rows)).model.pretrained_model_name_or_path


def test_the_classes_of_a_data_set_are_its_replies_by_name(vision_model):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"]))
    rows = [{"image": picture(number, (8, 8)), "label": number % 2} for number in range(10, 22)]
    datasets.Dataset.from_list(rows, features).to_parquet("rows.parquet")
    _written("rows.parquet", "--model", vision_model("idefics3"))
    assert "dog" in invoke("preview", "run.yaml").stdout
