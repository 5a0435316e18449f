"""No picture is both trained and evaluated, unless it is a logo."""

from pathlib import Path

import pytest
from support.configs import changed
from support.data import write_jsonl
from support.vision import image_chat, save_picture

import llmfoundry
from llmfoundry.config import load_config
from llmfoundry.distributed.world import World
from llmfoundry.preflight.checks import make_plan
from llmfoundry.preflight.findings import Findings

DATASET = "train_loader.dataset"
COUNT = 24
LOGO, OTHER_LOGO = 2 * COUNT, 2 * COUNT + 1

# Each gives the pictures of the k-th of three questions about the n-th subject.
SHOWN = {
    "one picture": lambda n, k: [n],
    "tied through a pair": lambda n, k: [[n], [n + COUNT], [n + COUNT, n]][k],
    "after a logo": lambda n, k: [LOGO, n],
    "after one of two examples": lambda n, k: [(LOGO, OTHER_LOGO)[n % 2], n],
    "in a chain of pairs": lambda n, k: [n, n + 1],
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    return [save_picture(folder, seed) for seed in range(OTHER_LOGO + 1)]


@pytest.fixture
def with_rows(config, vision_model, tmp_path):
    def write(settings, **rows_by_loader):
        paths = {
            f"{name}_loader.dataset.path": write_jsonl(tmp_path / f"{name}.jsonl", rows)
            for name, rows in rows_by_loader.items()
        }
        model = {"model.pretrained_model_name_or_path": vision_model("qwen2_5_vl"), "max_seq_len": None}
        return changed(config, model | paths | settings)

    return write


def _lines(config):
    """The numbers of the rows in each set of a run, with the training rows first."""
    plan = make_plan(load_config(config), World(), None, findings := Findings())
    findings.raise_errors()
    return [
        set((each.examples.column("line") - 1).tolist()) for each in (plan.data.loader, *plan.eval_loaders.values())
    ]


@pytest.mark.parametrize("split_by", ["prompt", "row"])
@pytest.mark.parametrize("kind", SHOWN)
def test_the_questions_about_a_picture_stay_on_one_side(kind, split_by, with_rows, files):
    rows = [image_chat([files[each] for each in SHOWN[kind](n, k)], f"cat {k}") for n in range(COUNT) for k in range(3)]
    settings = {f"{DATASET}.holdout": 0.25, f"{DATASET}.carve": {"test": 9}, f"{DATASET}.split_by": split_by}
    trained, held_out, carved = sets = _lines(with_rows(settings, train=rows))
    assert sum(len({row // 3 for row in each}) for each in sets) == COUNT
    assert len(carved) == 9
    assert 6 <= len(held_out) < len(trained)


def test_a_picture_keeps_its_side_as_questions_are_added(with_rows, files):
    def held_out(questions):
        rows = [image_chat([file], question) for question in questions for file in files[:COUNT]]
        return {row % COUNT for row in _lines(with_rows({f"{DATASET}.holdout": 0.3}, train=rows))[1]}

    assert held_out(["cat"]) == held_out(["dog", "cat"])


def test_rows_that_have_only_a_logo_are_split_by_their_text(with_rows, files):
    rows = [image_chat([files[LOGO]], f"cat {n}", reply) for n in range(COUNT) for reply in ("sat", "ran")]
    trained, held_out = _lines(with_rows({f"{DATASET}.holdout": 0.25}, train=rows))
    assert 4 <= len(held_out) < len(trained)
    assert {row // 2 for row in held_out}.isdisjoint(row // 2 for row in trained)


def test_an_evaluation_file_does_not_read_the_trained_images_of_the_same_names(with_rows, files):
    folder, names = str(Path(files[0]).parent), [Path(file).name for file in files]
    rows = [image_chat([name]) for name in names[:4]]
    config = with_rows({f"{DATASET}.image_folder": folder}, train=rows[1:], eval=rows[:1])
    assert "set eval_loader.dataset.image_folder." in llmfoundry.validate(config)["errors"][0]["message"]
    assert _lines(changed(config, {"eval_loader.dataset.image_folder": folder})) == [{0, 1, 2}, {0}]


def test_an_evaluation_file_takes_only_the_same_question_about_the_same_picture(with_rows, files):
    evaluated = [image_chat([files[0]], answer="log"), image_chat([files[9]]), image_chat([files[1]], "a dog")]
    config = with_rows({}, train=[image_chat([file]) for file in files[:4]], eval=evaluated)
    assert _lines(config)[0] == {1, 2, 3}
    warnings = llmfoundry.validate(config)["warnings"]
    assert [each["line"] for each in warnings if "an image that is also trained" in each["message"]] == [3]
