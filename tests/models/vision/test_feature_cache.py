"""The cache of a frozen tower's features, in whole runs that count the tower's calls."""

import datetime
import errno
import json
import os
import shutil
import threading
from collections import namedtuple
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.commands import invoke, train_on_ranks
from support.configs import LORA, changed
from support.crashes import Disk
from support.data import write_jsonl
from support.runs import assert_same_curve, evaluations_of, steps_of
from support.vision import FAMILIES, image_chat, picture, save_picture

import llmfoundry
from llmfoundry.config import load_config
from llmfoundry.data.images.image import read_image
from llmfoundry.models.attention import products
from llmfoundry.models.vision import cache, features
from llmfoundry.preflight.findings import Findings
from llmfoundry.preflight.task import prepare_parser, prepare_task
from llmfoundry.training import features as filling
from llmfoundry.utils.exceptions import UserError

PICTURES, HELD_OUT = 6, 2
ALL = PICTURES + HELD_OUT
CPU = torch.device("cpu")

Outcome = namedtuple("Outcome", "folder curve calls loads")


@pytest.fixture(scope="module")
def pictured(vision_model, tmp_path_factory):
    """Two epochs of three steps, with two questions about each picture."""
    folder = tmp_path_factory.mktemp("pictures")
    rows = [image_chat([save_picture(folder, seed)], text) for seed in range(ALL) for text in ("the cat", "a dog")]
    return {
        "model": {"pretrained_model_name_or_path": vision_model("idefics3"), "peft_config": LORA},
        "train_loader": {"dataset": {"path": write_jsonl(folder / "train.jsonl", rows[: 2 * PICTURES])}},
        "eval_loader": {"dataset": {"path": write_jsonl(folder / "eval.jsonl", rows[2 * PICTURES :])}},
        "global_train_batch_size": 4,
        "max_duration": "2ep",
        "optimizer": {"lr": 3e-3},
        "precision": "fp32",
    }


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMFOUNDRY_CACHE", str(tmp_path / "cache"))
    return cache.cache_root()


@pytest.fixture(scope="module")
def cold(pictured, tmp_path_factory):
    """The run from an empty cache. Its cache is beside its folder."""
    folder = tmp_path_factory.mktemp("cold")
    with mock.patch.dict("os.environ", LLMFOUNDRY_CACHE=str(folder / "cache")):
        return _train(pictured, folder / "run")


@pytest.fixture
def warm(cold, root):
    """Fills this test's cache, and returns the files of the features."""
    shutil.copytree(cold.folder.parent / "cache", root.parent, dirs_exist_ok=True)
    return _files(root)


def _counting(work):
    """Returns the result, how many pictures went through a tower, and how often one was loaded."""
    compute, load = mock.Mock(wraps=features.image_features), mock.Mock(wraps=features.load_tower)
    spies = {"image_features": compute, "load_tower": load}
    with mock.patch.multiple(cache, **spies), mock.patch.multiple(features, **spies):
        return work(), compute.call_count, load.call_count


def _train(config, folder, changes=None, **options):
    config = changed(config, {"save_folder": str(folder), **(changes or {})})
    _, calls, loads = _counting(lambda: llmfoundry.train(config, **options))
    curve = [(line["loss"], line.get("grad_norm")) for line in (*steps_of(folder), *evaluations_of(folder))]
    return Outcome(folder, curve, calls, loads)


def _files(root):
    return sorted(root.glob("*/[!.]*"))


def _cache_of(config, changes=None, dtype=torch.float32, seeds=range(2)):
    """Returns a cache outside any run, with its task and the tokens of a few pictures."""
    config, findings = load_config(changed(config, changes or {})), Findings()
    task = prepare_task(config, prepare_parser(config, {}, findings), datetime.date.today(), findings)
    images = [read_image(picture(seed)) for seed in seeds]
    for image in images:
        task.album.add(image)
    tokens = np.array([image.token for image in images])
    return cache.FeatureCache(task, dtype, CPU, tokens), task, tokens


def test_each_picture_is_computed_once_and_a_warm_cache_loads_no_tower(pictured, cold, warm, tmp_path):
    assert (cold.calls, cold.loads, len(warm)) == (ALL, 1, ALL)
    again = _train(pictured, tmp_path / "run")
    assert (again.curve, again.calls, again.loads) == (cold.curve, 0, 0)


def test_the_files_are_private_as_large_as_planned_and_known_to_the_cache_command(cold, warm, root):
    assert not any(path.stat().st_mode & 0o077 for path in (root, warm[0].parent, *warm))
    planned = json.loads((cold.folder / "run-info/validation.json").read_text())["plan"]["features"]
    assert (planned["images"], planned["cached_images"]) == (ALL, ALL)
    assert 0.95 * planned["bytes"] < cache.held_bytes() <= planned["bytes"]
    assert f"{cache.held_bytes() / 1e6:.2f} MB  what vision towers" in invoke("cache").stdout
    invoke("cache", "--clear")
    assert not _files(root)


def test_only_the_pictures_of_the_remaining_steps_are_computed(pictured, root, tmp_path):
    short = {"eval_loader": None, "train_loader.dataset.shuffle": False, "max_duration": "2ba", "autoresume": True}
    assert _train(pictured, tmp_path / "run", short).calls == 4
    shutil.rmtree(root)
    assert _train(pictured, tmp_path / "run", short | {"max_duration": "3ba"}).calls == 2


def test_damaged_files_are_computed_again_before_the_run_and_removed_ones_during_it(pictured, cold, warm, tmp_path):
    flipped, cut, swapped, other, *_ = warm
    flipped.write_bytes(flipped.read_bytes()[:-1] + bytes([flipped.read_bytes()[-1] ^ 1]))
    cut.write_bytes(cut.read_bytes()[:100])
    shutil.copy(other, swapped)

    def clear_after_step_3(line):
        if line["step"] == 3 and "eval" not in line:
            assert [*map(Path.read_bytes, warm)] == [
                *map(Path.read_bytes, _files(cold.folder.parent / "cache/features"))
            ]
            invoke("cache", "--clear")

    run = _train(pictured, tmp_path / "run", callback=clear_after_step_3)
    assert (run.curve, run.loads) == (cold.curve, 2)
    assert 3 + HELD_OUT < run.calls <= 3 + ALL


def test_pictures_that_do_not_fit_are_computed_at_each_use_and_the_plan_says_so(pictured, cold, warm, tmp_path, capsys):
    limit = 3.5 * warm[0].stat().st_size
    run = _train(pictured, tmp_path / "run", {"max_feature_cache_gb": limit / 1e9})
    assert (run.curve, run.loads) == (cold.curve, 1)
    assert run.calls >= 2 * (ALL - 3)
    assert 0.8 * limit < cache.held_bytes() <= limit
    assert "only 3 are kept; the tower stays on the device" in capsys.readouterr().err


def test_the_cache_leaves_half_of_the_free_disk(pictured, warm, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: mock.Mock(free=10**7))
    plan = llmfoundry.validate(pictured | {"save_folder": str(tmp_path / "run")})["plan"]
    assert plan["features"]["capacity"] == (10**7 + cache.held_bytes() - plan["disk_bytes"]) // 2


def test_a_full_disk_changes_nothing_but_the_speed(pictured, cold, root, tmp_path, monkeypatch, capsys):
    write = Path.write_bytes

    def write_little(file, content):
        if file.is_relative_to(root) and len(_files(root)) == 2:
            write(file, content[:50])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(file, content)

    monkeypatch.setattr(Path, "write_bytes", write_little)
    run = _train(pictured, tmp_path / "run")
    assert (run.curve, run.loads, len([*root.glob("*/*")])) == (cold.curve, 1, 2)
    assert "No space left on device. So the tower runs at each step." in capsys.readouterr().err


def test_the_files_that_were_used_longest_ago_make_room(pictured, root):
    old, _, tokens = _cache_of(pictured, seeds=range(4))
    old.fill(tokens, lambda: None)
    files = [old.folder / f"{-token:016x}" for token in tokens]
    for age, file in enumerate(files):
        os.utime(file, (1000 - age, 1000 - age))
    (stranger := root / "notes" / "mine.txt").parent.mkdir()
    stranger.write_text("not ours")
    os.utime(stranger, (0, 0))
    new, task, tokens = _cache_of(pictured, seeds=[3, 9])
    sizes = cache.file_sizes(task, tokens, torch.float32)
    new.make_room(sizes, 3 * sizes[0])
    assert [each.exists() for each in (*files, stranger)] == [True, False, False, True, True]


def test_a_kill_at_any_write_leaves_nothing_that_is_read_wrongly(pictured, root, tmp_path, monkeypatch):
    disk, states = Disk(tmp_path / "disk"), []
    monkeypatch.setenv("LLMFOUNDRY_CACHE", str(disk.root))
    first, task, tokens = _cache_of(pictured)
    with disk.before_each_write(lambda write: states.append(disk.read())):
        first.fill(tokens, lambda: None)
    expected = [each.states for each in first.features(tokens)]
    monkeypatch.setattr(cache, "load_tower", lambda *_: first.tower())
    assert any(name.endswith(".partial") for state in states for name in state)
    for state in states:
        disk.reset_to(state)
        again = cache.FeatureCache(task, torch.float32, CPU, tokens)
        again.fill(tokens, lambda: None)
        found, calls, _ = _counting(lambda again=again: again.features(tokens))
        assert not calls
        assert all(map(torch.equal, (each.states for each in found), expected))


def test_the_folder_follows_what_decides_the_features_and_nothing_else(pictured, tmp_path):
    def folder_with(changes=None, dtype=torch.float32):
        return _cache_of(pictured, changes, dtype)[0].folder

    def with_another(part):
        model = shutil.copytree(
            pictured["model"]["pretrained_model_name_or_path"], tmp_path / "model", dirs_exist_ok=True
        )
        weights = load_file(model / "model.safetensors")
        weights[next(name for name in weights if part in name)] += 1
        save_file(weights, model / "model.safetensors", {"format": "pt"})
        return folder_with({"model.pretrained_model_name_or_path": str(model)})

    assert folder_with() == folder_with({"model.peft_config.r": 2, "seed": 1}) == with_another("text_model")
    others = [
        with_another("vision_model"),
        with_another("connector"),
        folder_with(dtype=torch.bfloat16),
        folder_with({"processor.kwargs": {"image_mean": [0.1, 0.2, 0.3]}}),
        folder_with({"model.config_overrides": {"vision_config": {"layer_norm_eps": 0.1}}}),
    ]
    assert len({folder_with(), *others}) == 1 + len(others)


def test_a_tower_that_is_replaced_during_a_run_gives_it_no_features(pictured, tmp_path):
    model = shutil.copytree(pictured["model"]["pretrained_model_name_or_path"], tmp_path / "model")
    stored, _, tokens = _cache_of(pictured, {"model.pretrained_model_name_or_path": str(model)})
    stored.release_tower()
    weights = {name: each + 1 for name, each in load_file(model / "model.safetensors").items()}
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match="have changed during the run"):
        stored.features(tokens)


def test_an_adapter_of_the_tower_gets_features_of_its_own(pictured, warm, tmp_path):
    tuned = _train(pictured, tmp_path / "tuned", {"model.train_vision": True, "max_duration": "1ba"})
    further = {"model.pretrained_lora_id_or_path": str(tuned.folder / "final"), "max_duration": "1ba"}
    run = _train(pictured, tmp_path / "run", further | {"eval_first": True})
    assert run.calls
    weights_only = {"load_path": str(tuned.folder / "checkpoints/step-1"), "load_weights_only": True}
    assert llmfoundry.validate(changed(pictured, weights_only | {"save_folder": str(tmp_path / "next")}))["errors"]
    assert evaluations_of(run.folder)[0]["loss"] == pytest.approx(evaluations_of(tuned.folder)[-1]["loss"], rel=1e-5)


def test_eval_computes_each_picture_once_for_the_base_and_the_run(cold):
    _, calls, loads = _counting(lambda: llmfoundry.evaluate(cold.folder, max_new_tokens=2))
    assert calls == HELD_OUT
    assert loads <= 2


def test_a_teacher_with_the_same_tower_shares_the_features(pictured, tmp_path):
    teacher = {"pretrained_model_name_or_path": pictured["model"]["pretrained_model_name_or_path"]}
    changes = {"objective": {"name": "distill", "teacher": teacher}, "max_duration": "1ep"}
    assert _train(pictured, tmp_path / "run", changes)[2:] == (ALL, 1)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_reads_back_what_its_stock_tower_gives(pictured, vision_model, name, monkeypatch):
    monkeypatch.setattr(features, "prefers_onednn", lambda: True)
    monkeypatch.setattr(products, "FEWEST_MULTIPLICATIONS", 0)
    monkeypatch.setattr(products, "_MOST_SCORES", 100)
    own, task, tokens = _cache_of(pictured, {"model.pretrained_model_name_or_path": vision_model(name)})
    own.fill(tokens, lambda: None)
    stock = features.load_tower(task.config.model_spec, task.architecture, torch.float32, CPU)
    found, calls, _ = _counting(lambda: own.features(tokens))
    assert not calls
    for token, each in zip(tokens, found, strict=True):
        expected = features.image_features(stock, task.processor.inputs([task.album[token].open()]))
        torch.testing.assert_close(each.states, expected.states, rtol=1e-4, atol=1e-4)
        assert each.grid == expected.grid
    assert 0 <= cache.file_sizes(task, tokens, torch.float32).sum() - cache.held_bytes() < 100


def test_a_step_reads_nothing_from_the_disk_in_the_thread_that_trains(pictured, warm, tmp_path, monkeypatch, capsys):
    read, readers = cache._read_checked, []
    monkeypatch.setattr(cache, "_read_checked", lambda file: readers.append(threading.current_thread()) or read(file))
    monkeypatch.setattr(filling, "_IMAGES_PER_ROUND", 2)
    warm[0].unlink(), warm[-1].unlink()
    counts = []
    changes = {"eval_interval": "1dur", "max_duration": "1ep"}
    _train(
        pictured, tmp_path / "run", changes, callback=lambda line: counts.append(readers.count(threading.main_thread()))
    )
    assert counts[0] == counts[2]
    assert f"Computing the features of images: 4 of {ALL}." in capsys.readouterr().err


@pytest.mark.launches
def test_ranks_share_the_pictures_and_nodes_without_a_shared_disk_compute_their_own(pictured, cold, tmp_path):
    runs = {"shared": {"fsdp_config": {}}, "apart": {}, "failing": {}}
    jobs = [{**pictured, **changes, "save_folder": str(tmp_path / name)} for name, changes in runs.items()]
    train_on_ranks(2, jobs, tmp_path, "train_noting_pictures.py")
    found = {name: [json.loads((tmp_path / f"{name}-{rank}.json").read_text()) for rank in (0, 1)] for name in runs}
    assert found["shared"] == [{"calls": ALL // 2}] * 2
    assert found["apart"] == [{"calls": ALL}] * 2
    assert all("It has changed." in each["error"] for each in found["failing"])
    for name in ("shared", "apart"):
        assert_same_curve(tmp_path / name, cold.folder)
