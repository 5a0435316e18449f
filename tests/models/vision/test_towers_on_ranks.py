"""Two ranks have the curve of one process, although they run the tower different numbers of times, or not at all."""

import json
import shutil
from functools import cache
from itertools import product

import pytest
import transformers
from support.commands import train_on_ranks
from support.configs import ENGINES, LORA, changed
from support.data import write_jsonl
from support.runs import assert_same_curve, evaluations_of, ledger_of
from support.vision import VISION_MODELS, image_chat, make_image_chats

import llmfoundry

pytestmark = pytest.mark.launches

WAYS = {
    "frozen": {"model.peft_config": LORA},
    "text model": {},
    "whole": {"model.train_vision": True},
    "adapted": {"model.train_vision": True, "model.peft_config": LORA, "activation_checkpointing": True},
    "padded": {"model.train_vision": True, "fast_path": False},
    "qlora": {"model.train_vision": True, "model.peft_config": LORA, "model.load_in_4bit": True},
    "projector": {"model.train_vision": "projector"},
}
# Without prefetching, a rank that merely looks at a weight gathers it, and the other rank does not join in.
NO_PREFETCH = changed(ENGINES["zero3"], {"deepspeed_config.zero_optimization.stage3_prefetch_bucket_size": 0})
ALL_ENGINES = {
    "zero3_late": NO_PREFETCH,
    **ENGINES,
    "zero1": {"deepspeed_config": {"zero_optimization": {"stage": 1}}},
    "split": {"context_parallel_size": 2},
}
USUAL = [
    ("idefics3", "frozen", "fsdp"),
    ("idefics3", "frozen", "zero3"),
    ("idefics3", "adapted", "fsdp"),
    ("idefics3", "adapted", "zero3"),
    ("llava", "frozen", "fsdp"),
    ("llava", "frozen", "zero3_late"),
    ("llava", "whole", "zero3"),
]
OTHERS = [
    *product(["qwen3_vl", "llava"], ["frozen", "whole", "adapted", "projector"], [*ENGINES, "zero1"]),
    *product(VISION_MODELS, ["whole"], ["zero3_late"]),
    *product(["llava_next"], ["text model"], ["fsdp", "zero2", "zero3"]),
    *product(["gemma4"], ["padded"], ["fsdp", "zero3_late"]),
    ("qwen3_vl", "qlora", "fsdp"),
    ("qwen3_vl", "whole", "split"),
]


def save_llava_next(folder, llava):
    """It learns a newline between the rows of a picture, which belongs to no tower."""
    shutil.copytree(llava, folder)
    grid, old = {"image_grid_pinpoints": [[8, 16], [16, 8]]}, transformers.AutoConfig.from_pretrained(llava).to_dict()
    kept = {key: old[key] for key in ("text_config", "vision_config", "image_token_index", "vision_feature_layer")}
    model = transformers.LlavaNextForConditionalGeneration(transformers.LlavaNextConfig(**kept, **grid))
    model.save_pretrained(folder)
    for name, changes in {"processor": {}, "preprocessor": grid}.items():
        file = folder / f"{name}_config.json"
        text = file.read_text().replace("LlavaP", "LlavaNextP").replace("CLIP", "LlavaNext")
        file.write_text(json.dumps(json.loads(text) | changes))
    return str(folder)


@pytest.fixture(scope="module")
def cases(pytestconfig):
    return [*dict.fromkeys(USUAL + OTHERS)] if pytestconfig.getoption("exhaustive") else USUAL


@pytest.fixture(scope="module")
def runs(base_config, vision_model, cases, tmp_path_factory):
    """The first step has one picture, so that a rank has none. The second has none at all, and the third has four."""
    root, jobs = tmp_path_factory.mktemp("towers"), []
    first, second, _, tall, both, text = make_image_chats(root)
    texts = [image_chat([], question) for question in ("a dog", "the mat", "a log", "the bird", "a cat", "the dog")]
    settings = {
        "train_loader.dataset.path": write_jsonl(root / "rows.jsonl", [first, *texts, text, both, second, tall]),
        "train_loader.dataset.shuffle": False,
        "eval_loader.dataset.path": write_jsonl(
            root / "eval.jsonl", [image_chat(first["images"], "a"), image_chat([])]
        ),
        "metrics": ["exact_match"],
        "task.max_new_tokens": 2,
        "global_train_batch_size": 4,
        "device_train_microbatch_size": 1,
        "max_duration": "1ep",
    }
    llava_next = cache(lambda: save_llava_next(root / "next", vision_model("llava")))
    for name, way, engine in cases:
        model = {"model.pretrained_model_name_or_path": llava_next() if name == "llava_next" else vision_model(name)}
        config, single = changed(base_config, settings | model | WAYS[way]), root / name / way / "single"
        if not single.exists():
            llmfoundry.train({**config, "save_folder": str(single)})
        jobs.append({**config, **ALL_ENGINES[engine], "save_folder": single.with_name(engine)})
    train_on_ranks(2, jobs, root)
    return root


def test_each_engine_has_the_curve_of_one_process(runs, cases, subtests):
    for name, way, engine in cases:
        with subtests.test(f"{name}, {way}, {engine}"):
            run, single = (runs / name / way / each for each in (engine, "single"))
            assert {each["line"] for each in ledger_of(run) if each["step"] == 2} == {5, 6, 7, 8}, "it has no picture"
            assert_same_curve(run, single)
            assert "exact_match" in evaluations_of(run)[-1]
