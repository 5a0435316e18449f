"""Runs on rows with pictures, through the public interface: each objective, a resume, `eval`, `generate`, `report`."""

import base64
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from support.commands import invoke
from support.configs import LORA, changed
from support.data import read_jsonl, write_jsonl
from support.families import usually_only
from support.rl import assert_same_rl_curve
from support.runs import assert_same_curve, steps_of
from support.tasks import make_pretrained
from support.vision import picture, save_picture

import llmfoundry
from llmfoundry.config.schema.objective import KTOConfig
from llmfoundry.data.batch.steps import Example, Step, TokenSequence
from llmfoundry.data.chat.replies import ReplyParser
from llmfoundry.data.images.image import IMAGE_MARK, Image
from llmfoundry.models.generation.sampler import Sampler
from llmfoundry.objectives.kto import KTO
from llmfoundry.runs import report
from llmfoundry.runs.evaluate import tables
from llmfoundry.runs.evaluate.compare import compare
from llmfoundry.runs.evaluate.comparison import Comparison
from llmfoundry.runs.evaluate.history import differing
from llmfoundry.runs.evaluate.models import Options, Result
from llmfoundry.runs.user_files import UserFile
from llmfoundry.training.callbacks import trackers
from llmfoundry.utils.exceptions import ConfigError, UserError

END_OF_TURN = 3
QUESTION, ANSWERS = "the cat sat", ["red mat", "a dog ran", "the log", "a bird flew", "Hello world", "red log"]
WEIGHTS = {
    "full": {},
    "lora": {"model.peft_config": LORA},
    "qlora": {"model.peft_config": LORA, "model.load_in_4bit": True},
}
GRPO = {"name": "grpo", "num_generations": 3, "max_completion_length": 4, "num_iterations": 2, "beta": 0.1}
TOOLS = {"tools": ["support.tool_use:fail"], "max_turns": 2, "max_completion_length": 120}
SEEN = []


def by_picture(prompts, completion_ids, image):
    """It differs between the replies to a row, and between the pictures."""
    SEEN.append((prompts, image))
    shades = [each.getpixel((0, 0))[0] if each else 0 for each in image]
    return [(shade + sum(ids)) % 7 for shade, ids in zip(shades, completion_ids, strict=True)]


def width(image, **others):
    return [each.width if each else 0 for each in image]


def halved(log_probs):
    return -log_probs / 2


def _rows(folder, objective):
    """Five pictures of one size with one question, and a row without any."""
    cells_of = {
        "dpo": lambda number: {"chosen": ANSWERS[number], "rejected": ANSWERS[number - 1]},
        "kto": lambda number: {"completion": ANSWERS[number], "label": number % 2 == 0},
        "grpo": lambda number: {},
    }.get({"simpo": "dpo", "orpo": "dpo"}.get(objective, objective), lambda number: {"completion": ANSWERS[number]})
    images = [*(Path(save_picture(folder, seed)).name for seed in range(5)), None]
    return [{"image": image, "prompt": QUESTION, **cells_of(number)} for number, image in enumerate(images)]


def _config(model, folder, objective, **changes):
    folder.mkdir(exist_ok=True)
    name = objective if isinstance(objective, str) else objective["name"]
    config = {
        "model": {"pretrained_model_name_or_path": model},
        "train_loader": {"dataset": {"path": write_jsonl(folder / "rows.jsonl", _rows(folder, name))}},
        "objective": objective,
        "global_train_batch_size": 3,
        "max_duration": "3ba",
        "save_interval": "1ba",
        "save_num_checkpoints_to_keep": -1,
        "optimizer": {"lr": 3e-3},
        "precision": "fp32",
        "autoresume": True,
        "save_folder": str(folder / "run"),
    }
    return changed(config, changes)


def _objective(name, model):
    return {
        "grpo": GRPO | {"reward_funcs": [f"{__name__}:by_picture"]},
        "tools": GRPO | {"reward_funcs": [f"{__name__}:by_picture"], **TOOLS},
        "distill": {"name": "distill", "teacher": model},
        "on_policy": {"name": "distill", "teacher": model, "on_policy": True, "max_completion_length": 4},
        "token_loss": {"name": "sft", "token_loss": f"{__name__}:halved"},
    }.get(name, name)


def _stored_text(run):
    return "".join(file.read_text() for file in Path(run).glob("*.jsonl")).replace(
        json.dumps(IMAGE_MARK)[1:-1], IMAGE_MARK
    )


def _let_some_replies_call(monkeypatch):
    """Each reply ends after two tokens, and is read as a call if the first is odd."""
    choose, parse = Sampler.choose, ReplyParser.parse

    def ending(self, logits, seeds, position):
        tokens = choose(self, logits, seeds, position)
        return tokens.fill_(END_OF_TURN) if position == 2 else tokens

    def calling(self, prompt, reply, *others):
        parsed = parse(self, prompt, reply, *others)
        return (
            replace(parsed, calls=[{"name": "fail", "arguments": {}}]) if len(reply) == 3 and reply[0] % 2 else parsed
        )

    monkeypatch.setattr(Sampler, "choose", ending)
    monkeypatch.setattr(ReplyParser, "parse", calling)


_CASES = [f"{name}-{weights}" for name in ("sft", "dpo", "grpo") for weights in WEIGHTS]
_CASES += [f"{name}-lora" for name in ("tools", "kto", "simpo", "orpo", "distill", "on_policy", "token_loss")]


@pytest.mark.parametrize("case", usually_only({"sft-qlora", "dpo-full", "grpo-lora"}, _CASES))
def test_the_curve_is_that_of_the_stock_path_and_a_resume_repeats_it(vision_model, tmp_path, monkeypatch, case):
    (name, weights), model = case.split("-"), vision_model("idefics3")
    placeholder, choose = json.loads(Path(model, "config.json").read_text())["image_token_id"], Sampler.choose

    def with_a_placeholder(self, logits, seeds, position):
        tokens = choose(self, logits, seeds, position)
        return tokens.masked_fill(tokens % 2 == position, placeholder)

    monkeypatch.setattr(Sampler, "choose", with_a_placeholder)
    config = _config(model, tmp_path / "data", _objective(name, model), **WEIGHTS[weights])
    if name == "tools":
        config["tokenizer"] = {"chat_template": "chatml"}
        _let_some_replies_call(monkeypatch)
    run, stock, resumed = config["save_folder"], tmp_path / "stock", tmp_path / "resumed"
    llmfoundry.train(config)
    llmfoundry.train(config | {"save_folder": str(stock), "fast_path": False})
    assert all(line["grad_norm"] > 0 and line.get("tool_calls", 1) > 0 for line in steps_of(run))
    assert_same = assert_same_rl_curve if name in ("grpo", "tools", "on_policy") else assert_same_curve
    assert_same(run, stock, rel=1e-3)

    # The data has moved, and GRPO is between two updates of a batch.
    shutil.copytree(run, resumed)
    for part in ("final", "checkpoints/step-2", "checkpoints/step-3"):
        shutil.rmtree(resumed / part)
    moved = shutil.copytree(tmp_path / "data", tmp_path / "moved", ignore=shutil.ignore_patterns("run"))
    llmfoundry.train(changed(config, {"save_folder": str(resumed), "train_loader.dataset.path": f"{moved}/rows.jsonl"}))
    assert_same(resumed, run, rel=1e-6)

    if name == "grpo":
        groups = [each for each in read_jsonl(f"{run}/rollouts.jsonl") if "images" in each]
        assert {each["prompt"] for each in groups} == {f"<image>{QUESTION}"}
        assert all(each["images"] == [save_picture(tmp_path / "data", each["line"] - 1)] for each in groups)
        assert IMAGE_MARK not in _stored_text(run)
        prompt, image = next(pair for each in SEEN for pair in zip(*each, strict=True) if pair[1])
        parts = [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]
        assert prompt == [{"role": "user", "content": parts}]


def test_a_mismatched_pair_of_kto_ends_before_an_image_that_it_would_cut():
    def row(ids, labelled):
        return Example("rows", 1, (TokenSequence(np.array(ids), np.isin(np.arange(len(ids)), labelled)),))

    rows = [row([1, 2, 3, 4, 5], [4]), row([1, 6, 7, -9, -9, -9, 8], [1, 6])]
    step = Step(examples=rows, global_batch=rows, state={}, done=1, per_epoch=1)
    mismatched = KTO(KTOConfig(name="kto"), max_seq_len=7).reference_examples(step, is_training=True)[2]
    assert mismatched.sequences[0].ids.tolist() == [1, 2, 3, 4, 6]


def test_a_vllm_sampler_is_refused_before_it_is_asked(vision_model, tmp_path, monkeypatch):
    monkeypatch.setattr("llmfoundry.preflight.sampler.server_for", None)
    served = _objective("grpo", None) | {"sampler": {"url": "http://sampler.invalid"}}
    config = _config(vision_model("idefics3"), tmp_path, served, **WEIGHTS["lora"])
    (error,) = llmfoundry.validate(config)["errors"]
    assert "objective.sampler: the server is sent token ids" in error["message"]
    del served["sampler"]
    assert llmfoundry.validate(config | {"objective": served})["status"] == "passed"


@pytest.fixture(scope="module")
def run(vision_model, tmp_path_factory):
    """It has held two rows out, and its pictures are not split into tiles."""
    changes = {"processor.kwargs.do_image_splitting": False, "train_loader.dataset.holdout": 0.34, "eval_samples": 2}
    changes |= {"task.max_new_tokens": 4, "max_duration": "1ba", **WEIGHTS["lora"]}
    config = _config(vision_model("idefics3"), tmp_path_factory.mktemp("pictures"), "sft", **changes)
    llmfoundry.train(config)
    return Path(config["save_folder"])


def test_eval_scores_the_held_out_pictures_as_the_run_did_and_names_them(run, monkeypatch):
    (found,) = llmfoundry.evaluate(run)
    logged = [line for line in read_jsonl(run / "metrics.jsonl") if "eval" in line]
    assert found["tuned"]["loss"] == pytest.approx(logged[-1]["loss"], rel=1e-4)
    assert found["base"]["loss"] != pytest.approx(found["tuned"]["loss"], rel=1e-4)
    named = [name for row in found["rows"] for name in row.get("images", ())]
    assert named
    page = Path(llmfoundry.report(run)).read_text()
    assert all(name in page for name in named)
    assert IMAGE_MARK not in page + _stored_text(run)

    # The pictures' features are in the cache by now, and the scorer reads no pixel.
    monkeypatch.setattr(Image, "open", None)
    shown = invoke("eval", run, "--metric", f"{__name__}:width", "--metric", "exact_match").stdout
    assert "width" in shown


def test_a_report_tells_processors_apart_and_quotes_no_picture(tmp_path):
    key = "processor.kwargs.do_image_splitting"
    assert differing({"a": {key: False}, "b": {}}) == {key: {"a": False, "b": None}}
    content = Path(save_picture(tmp_path, 0)).read_bytes()
    text = base64.encodebytes(content).decode()
    row = {"images": [{"bytes": content}, text, f"data:image/png;base64,{text}", "a.png"], "prompt": "x" * 40}
    shown = {"images": [{"bytes": "<image>"}, "<image>", "<image>", "a.png"], "prompt": "x" * 40}
    assert json.loads(report._without_images(row)) == shown


def test_eval_leaves_out_a_trained_picture_and_not_a_new_one_with_the_same_question(run):
    rows = [{"image": picture(seed), "prompt": QUESTION, "completion": "red mat"} for seed in range(7)]
    (found,) = llmfoundry.evaluate(run, data=rows)
    held_out = {line["line"] for line in read_jsonl(run / "samples.jsonl") if "images" in line}
    assert {row["line"] for row in found["rows"]} == {*held_out, 6, 7}
    assert all(row["images"][0].startswith("embedded image") for row in found["rows"])


def test_eval_counts_the_questions_about_an_image_as_one_and_warns_of_trained_images(run, tmp_path):
    asked = [(seed, question) for seed in range(7) for question in ANSWERS[:2]]
    rows = [{"image": save_picture(tmp_path, seed), "prompt": each, "completion": "red"} for seed, each in asked]
    file = write_jsonl(tmp_path / "test.jsonl", rows)
    (found,) = compare([str(run)], UserFile(Path(file), None, None), Options())
    assert (found.row_count, len(found.results["tuned"].replicates)) == (14, 7)

    trained = 5 - len({line["line"] for line in read_jsonl(run / "samples.jsonl") if "images" in line})
    assert f"{2 * trained} rows are about an image that the run trained" in invoke("eval", run, "--data", file).stderr


@pytest.mark.parametrize(("seeds", "blocks"), [([7, 7], 0), ([7, 7, 7, 8], 2)])
def test_eval_counts_an_image_as_one_even_if_it_has_most_rows(run, tmp_path, seeds, blocks):
    asked = zip(seeds, ANSWERS, strict=False)
    rows = [{"image": save_picture(tmp_path, seed), "prompt": each, "completion": "red"} for seed, each in asked]
    (found,) = compare([str(run)], UserFile(Path(write_jsonl(tmp_path / "test.jsonl", rows)), None, None), Options())
    assert len(found.results["tuned"].replicates) == blocks
    assert ("gives no interval" in [*tables.scores(found)][-1]) == (not blocks)


def test_eval_gives_advice_that_it_can_follow_if_an_image_is_gone(run, tmp_path):
    file = write_jsonl(tmp_path / "test.jsonl", [{"image": "gone.png", "prompt": "a", "completion": "red"}])
    assert invoke("eval", run, "--data", file, status=2).stderr.endswith("set --image-folder.\n")
    own = Path(save_picture(run.parent, 0))
    aside = own.rename(tmp_path / "gone.png")
    try:
        messages = invoke("eval", run, status=2).stderr, invoke("eval", run, "--data", file).stderr
    finally:
        aside.rename(own)
    assert all(f"{own} is missing. A run's own data tells" in each and "dataset." not in each for each in messages)
    assert "may have trained some of these rows" in messages[1]


def test_a_runs_image_folder_serves_its_own_rows_and_no_other_file(vision_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    changes = {"path": "rows.jsonl", "image_folder": "pictures", "holdout": 0.34}
    changes = {f"train_loader.dataset.{key}": value for key, value in changes.items()}
    config = _config(model := vision_model("idefics3"), tmp_path / "pictures", "sft", max_duration="1ba", **changes)
    shutil.move("pictures/rows.jsonl", ".")
    run = llmfoundry.train(config | {"task": {"max_new_tokens": 2}}).folder
    (other := tmp_path / "other").mkdir()
    monkeypatch.chdir(other)

    def images_of(*models, **options):
        (found,) = llmfoundry.evaluate([*models], max_new_tokens=1, **options)
        return {Path(name).parent.name for row in found["rows"] for name in row.get("images", ())}

    assert images_of(model, run) == {"pictures"}
    for command, flag in ("eval", "--data"), ("generate", "--file"):
        assert "another folder, set --image-folder." in invoke(command, run, flag, "../rows.jsonl", status=2).stderr
        invoke(command, run, flag, "../rows.jsonl", "--image-folder", "../pictures", "--max-new-tokens", 1)
    with pytest.raises(UserError, match=r"set image_folder\."):
        llmfoundry.generate(run, file="../rows.jsonl")
    picture(9).save(name := Path(save_picture(other, 0)).name)
    file = write_jsonl(other / "test.jsonl", [{"image": name, "prompt": QUESTION, "completion": "red"}])
    assert images_of(run, data=file) == {"other"}
    assert llmfoundry.generate(run, file=file) == llmfoundry.generate(run, QUESTION, image=picture(9))
    file = shutil.move(file, tmp_path)
    assert images_of(model, run, data=file, image_folder=".") == {"other"}
    assert llmfoundry.generate(run, file=file, image_folder=".") == llmfoundry.generate(run, QUESTION, image=name)


def test_eval_counts_the_replies_that_differ_only_in_case_or_punctuation():
    def result(*replies):
        rows = [
            {"prediction": each, "reference": "red", "scores": {"exact_match": 100 * (each == "red")}}
            for each in replies
        ]
        return Result({"examples": len(rows), "exact_match": 0}, rows, [])

    results = {"base": result("Red.", "RED", "blue"), "tuned": result("red", "red", "blue")}
    *_, notes = tables.scores(Comparison("holdout", "text-generation", results, None, (), is_against_base=True))
    assert notes.endswith("differ only in case or punctuation: 2 of the base model.")


def test_the_space_that_a_template_writes_before_a_reply_is_no_part_of_it(vision_model, tmp_path, monkeypatch):
    model = vision_model("idefics3")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    said = [*tokenizer.encode(" red", add_special_tokens=False), END_OF_TURN]
    monkeypatch.setattr(
        Sampler,
        "choose",
        lambda self, logits, seeds, position: torch.full((len(logits),), said[min(position, len(said) - 1)]),
    )
    spaced = tokenizer.chat_template.replace("['role'] + '\\n'", "['role'] + ': '").replace(
        "assistant\\n", "assistant:"
    )
    changes = {"tokenizer.chat_template": spaced, "max_duration": "1ba", "train_loader.dataset.holdout": 0.34}
    run = llmfoundry.train(_config(model, tmp_path, "sft", eval_samples=1, **changes)).folder
    (sample,) = read_jsonl(run / "samples.jsonl")
    assert (sample["prediction"], sample["reference"]) == ("red", ANSWERS[sample["line"] - 1])
    assert llmfoundry.generate(run, QUESTION, image=picture(0)) == ["red"]


def test_a_tracker_gets_the_names_of_images_without_their_folders():
    line = {"prompt": "<image>a", "images": ["s3://private/a.png", "/home/b.png"], "reference": "b", "prediction": "c"}
    assert trackers._sample_of(line) == {"prompt": "a.png\nb.png\n<image>a", "reference": "b", "prediction": "c"}


def test_generate_takes_a_picture_in_every_form_and_answers_as_the_evaluation_did(run, monkeypatch):
    sample = next(line for line in reversed(read_jsonl(run / "samples.jsonl")) if "images" in line)
    file, reply = Path(sample["images"][0]), sample["prediction"]
    monkeypatch.chdir(file.parent)
    assert invoke("generate", run, "--image", file.name, "--prompt", QUESTION).stdout == f"{reply}\n"
    assert invoke("generate", run / "final", "--image", file.name, input=f"<image>{QUESTION}\nand\n").stdout.startswith(
        reply
    )
    lines = invoke("generate", run, "--file", "rows.jsonl").stdout.splitlines()
    assert json.loads(lines[sample["line"] - 1])["reply"] == reply
    own, other, _ = llmfoundry.generate(run, [QUESTION] * 3, images=iter([PIL.Image.open(file), picture(9), None]))
    assert own == reply != other
    chats = [
        [{"role": "user", "content": [part, {"type": "text", "text": QUESTION}]}]
        for part in ({"type": "image"}, {"type": "image", "path": file.name})
    ]
    assert llmfoundry.generate(run, chats, images=[file.name, None]) == [reply, reply]


def test_generate_refuses_what_it_cannot_answer_before_the_weights_load(run, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("llmfoundry.runs.generate.load_for_use", None)
    good, damaged = save_picture(tmp_path, 0), tmp_path / "damaged.png"
    damaged.write_bytes(Path(good).read_bytes()[:60])
    for model, arguments, message in [
        (run, ["--image", "missing.png", "--prompt", "a"], "missing.png is missing.\n"),
        (run, ["--image", damaged, "--prompt", "a"], "damaged.png"),
        (run, ["--image", good, "--prompt", "<image><image>"], "--image"),
        (run, ["--image", good, "--prompt", ""], 'give "<image>"'),
        (llama, ["--image", good, "--prompt", "a"], "no vision tower"),
        (llama, ["--image", good], "no vision tower"),
        (make_pretrained(tmp_path / "t5", "t5"), ["--image", good, "--prompt", "a"], "reads no images"),
    ]:
        assert message in invoke("generate", model, *arguments, status=2).stderr
    with pytest.raises(ConfigError, match="found 3 for 2 prompts"):
        llmfoundry.generate(run, ["a", "b"], images=[good] * 3)
