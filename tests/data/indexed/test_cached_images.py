"""An image is known by its content: in the token cache, in a resume, and in the order of an epoch."""

import os
import shutil
import tracemalloc
from collections import Counter
from dataclasses import replace
from pathlib import Path

import PIL.Image
import pytest
from support.configs import changed
from support.data import write_jsonl
from support.runs import assert_same_curve
from support.vision import image_chat, picture, save_picture

import llmfoundry
from llmfoundry.config import load_config
from llmfoundry.data.batch.layout import MicroBatchLimit, assign_to_ranks, split_into_microbatches
from llmfoundry.data.images.image import images_of, read_image
from llmfoundry.data.indexed import store
from llmfoundry.data.readers.in_memory import store_rows
from llmfoundry.distributed.world import World
from llmfoundry.preflight.checks import make_plan
from llmfoundry.preflight.findings import Findings
from llmfoundry.utils.exceptions import CheckpointError, UserError

DATASET = "train_loader.dataset"


@pytest.fixture
def with_rows(config, vision_model, tmp_path):
    def write(rows, settings=None, folder=tmp_path):
        own = {"model.pretrained_model_name_or_path": vision_model("idefics3"), "max_seq_len": None}
        return changed(config, own | {f"{DATASET}.path": write_jsonl(folder / "rows.jsonl", rows)} | (settings or {}))

    return write


def _pictures(folder, seeds):
    """Saves them under names that do not tell their seeds, and returns a row for each."""
    folder.mkdir(exist_ok=True)
    for number, seed in enumerate(seeds):
        picture(seed).save(folder / f"{number}.bmp")
    return [image_chat([f"{number}.bmp"]) for number in range(len(seeds))]


def _plan(config):
    plan = make_plan(load_config(config), World(), None, findings := Findings())
    findings.raise_errors()
    return plan


def _seen(config):
    """The digest of each row's picture, as the album opens it."""
    plan = _plan(config)
    tokens = (int(each.sequences[0].ids.min()) for each in plan.data.loader.examples.examples())
    return [read_image(plan.task.album[token].open()).digest for token in tokens]


def _digests(*seeds):
    return [read_image(picture(seed)).digest for seed in seeds]


def test_the_cache_follows_the_files_of_the_pictures(with_rows, tmp_path, monkeypatch):
    config, file = with_rows(_pictures(tmp_path, [0, 1])), tmp_path / "1.bmp"
    assert _seen(config) == _digests(0, 1)
    with monkeypatch.context() as patched:
        patched.setattr(store, "_encode_batch", None)
        assert _seen(config) == _digests(0, 1)

    before = file.stat()
    picture(2).save(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert _seen(config) == _digests(0, 2)
    file.unlink()
    with pytest.raises(UserError, match=r"rows.jsonl:2.*1.bmp is missing"):
        _plan(config)
    picture(3).save(file)
    assert _seen(config) == _digests(0, 3)

    other = tmp_path / "other"
    assert _seen(with_rows(_pictures(other, [4, 5]), folder=other)) == _digests(4, 5)


def test_a_row_that_is_read_again_keeps_its_image_or_is_refused(with_rows, tmp_path):
    # The last file is a copy of the first, so the cache does not know its path.
    rows = _plan(with_rows(_pictures(tmp_path, [0, 1, 0]))).data.loader.examples
    (tmp_path / "1.bmp").write_bytes(b"It is not decoded again.")
    _pictures(tmp_path / "other", [2])
    shutil.copy(tmp_path / "other/0.bmp", tmp_path / "2.bmp")
    first, second = (image for row in rows.take(slice(2)).parsed() for image in images_of(row))
    assert [first.digest, second.digest] == _digests(0, 1)
    with pytest.raises(UserError, match=r"1\.bmp"):
        second.open()
    with pytest.raises(UserError, match=r"rows.jsonl:3.*An image of this row has changed"):
        rows.parsed()


def test_a_dropped_row_comes_back_once_its_picture_is_smaller(with_rows, tmp_path):
    settings = {"max_seq_len": 40, f"{DATASET}.on_too_long": "drop"}
    config = with_rows([image_chat([]), image_chat(["a.png"])], settings)
    for size, examples in (((32, 32), 1), ((32, 8), 2)):
        picture(0, size).save(tmp_path / "a.png")
        assert _plan(config).data.examples == examples


def test_many_batches_store_each_embedded_picture_once(with_rows, config, monkeypatch):
    monkeypatch.setattr(store, "_ROWS_WITH_IMAGES_PER_BATCH", 2)
    seeds = [0, 1, 1, 2, 0, 3, 2]
    rows = [image_chat([picture(seed)], f"cat {number}") for number, seed in enumerate(seeds)]
    config = with_rows([], {f"{DATASET}.path": store_rows(rows)})
    assert _seen(config) == _digests(*seeds)
    assert len(_plan(config).data.loader.examples.parts[0].images.tokens) == 4


def test_rows_that_are_read_again_do_not_keep_their_embedded_pictures_in_memory(with_rows):
    pictures = [PIL.Image.effect_noise((400, 400), 64) for _ in range(10)]
    rows = _plan(with_rows([], {f"{DATASET}.path": store_rows([image_chat([each]) for each in pictures])}))
    rows = rows.data.loader.examples
    tracemalloc.start()
    names, kept = rows.column_names(), tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    example, columns, _ = rows.source_of(rows.examples()[3])
    (image,) = images_of(example)
    assert names == ["messages", "images"]
    assert read_image(image.open()) == read_image(columns["images"][0]) == read_image(pictures[3])
    assert kept < 2 * len(image.source)


def test_a_moved_folder_resumes_and_a_changed_picture_does_not(with_rows, tmp_path):
    first, moved = tmp_path / "first", tmp_path / "moved"
    rows, settings = (
        _pictures(first, range(4)),
        {"global_train_batch_size": 2, "max_duration": "2ba", "save_interval": "1ba"},
    )
    config = with_rows(rows, settings, first)
    llmfoundry.train(config)
    unbroken = shutil.copytree(run := Path(config["save_folder"]), tmp_path / "unbroken")
    for later in ("final", "checkpoints/step-2"):
        shutil.rmtree(run / later)

    config = with_rows(rows, settings | {"autoresume": True}, first.rename(moved))
    _pictures(moved, [9])
    with pytest.raises(CheckpointError, match=r"the training data's images .* have changed"):
        llmfoundry.train(config)
    _pictures(moved, [0])
    llmfoundry.train(config)
    assert_same_curve(run, unbroken)


def test_the_plan_counts_the_images_and_takes_no_two_for_duplicates(with_rows, tmp_path):
    wide, other, tall = save_picture(tmp_path, 0), save_picture(tmp_path, 1), save_picture(tmp_path, 2, (16, 40))
    copy = shutil.copy(wide, tmp_path / "copy.png")
    config = with_rows([image_chat(each) for each in ([wide], [other], [str(copy)], [tall, other], [])])
    report, costs = llmfoundry.validate(config), [each["tokens"] for each in llmfoundry.preview(config)[3]["images"]]
    assert (report["plan"]["images"], report["plan"]["distinct_images"]) == (5, 3)
    assert report["plan"]["tokens_per_image"] == {"median": costs[1], "largest": max(costs)}
    assert [each["line"] for each in report["warnings"] if each["type"] == "duplicates"] == [3]


@pytest.mark.parametrize("has_logo", [False, True])
def test_the_questions_about_a_picture_share_a_step_a_rank_and_a_microbatch(has_logo, with_rows, tmp_path):
    files, logo = [save_picture(tmp_path, seed) for seed in range(10)], [save_picture(tmp_path, 99)] * has_logo
    rows = [
        image_chat([*logo, file], f"cat {k}", "sat " * (1 + n % 3)) for k in range(3) for n, file in enumerate(files)
    ]
    config = with_rows(rows, {"global_train_batch_size": 15})
    loader = _plan(config).data.loader

    def assert_whole(sequences):
        assert set(Counter(int(each.ids[each.ids < 0][-1]) for each in sequences).values()) == {3}

    steps = [step.examples for step in loader.one_epoch()]
    assert sorted(each.line for step in steps for each in step) == [*range(1, 31)]
    assert [step.global_batch[0].line for step in replace(loader, world=World(size=2)).one_epoch()] == [
        step[0].line for step in steps
    ]
    for step in steps:
        for share in assign_to_ranks(step, loader.layout, 2):
            assert_whole(each.sequences[0] for each in share)
        for tokens in range(130, 260, 10):
            for microbatch in split_into_microbatches(step, loader.layout, MicroBatchLimit(tokens)):
                assert_whole(microbatch)

    for setting in ("shuffle", "keep_images_together"):
        assert not _plan(changed(config, {f"{DATASET}.{setting}": False})).data.loader.groups
