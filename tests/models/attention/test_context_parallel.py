"""Two ranks that split each micro-batch's tokens. test_engines.py has the other sizes and engines, and resuming."""

import pytest
from safetensors.torch import save_file
from support.commands import invoke, train_on_ranks
from support.configs import LORA, changed
from support.data import read_jsonl, write_jsonl
from support.families import save_tiny_model
from support.models import make_model
from support.preferences import make_pairs, make_rated
from support.runs import assert_same_curve
from support.scripts.train_counting_activations import train_counting_activations
from support.vision import make_image_chats, save_vision_model

import llmfoundry
from llmfoundry.tasks import task
from llmfoundry.utils.exceptions import ConfigError

MODEL, PATH = "model.pretrained_model_name_or_path", "train_loader.dataset.path"
SPLIT = {"context_parallel_size": 2}
# Latent attention, a soft-cap and a window, shared keys, sinks and experts, rotary frequencies that follow the length.
TYPES = ["deepseek_v3", "gemma2", "gemma4", "gpt_oss", "phi3"]
RECIPES = ["sft", "dpo", "kto", "distill", "neftune"]
# With images: two-way attention, and M-RoPE and DeepStack under a tower that is trained.
IMAGES = {"gemma3": {}, "qwen3_vl": {"model.train_vision": True}}


@pytest.fixture(scope="module")
def runs(base_config, chats, tmp_path_factory):
    """Each case has the folders `alone` and `split`."""
    root, lora = tmp_path_factory.mktemp("split"), {"model.peft_config": LORA}
    evaluated = {"eval_loader.dataset.path": chats}
    cases = {
        "sft": {
            **evaluated,
            MODEL: make_model(root / "heads", hidden_size=32, num_attention_heads=4, num_key_value_heads=2),
        },
        "dpo": {"objective": "dpo", PATH: write_jsonl(root / "pairs.jsonl", make_pairs(8))},
        "kto": {"objective": "kto", PATH: write_jsonl(root / "rated.jsonl", make_rated(8)), **lora},
        "distill": {"objective": {"name": "distill", "teacher": make_model(root / "teacher", hidden_size=32)}},
        "neftune": {"neftune_noise_alpha": 5, **evaluated, "eval_samples": 2, "task.max_new_tokens": 3},
        **{each: {MODEL: save_tiny_model(root / "models" / each, each), **lora} for each in TYPES},
    }
    pictured = write_jsonl(root / "pictured.jsonl", make_image_chats(root))
    for name, changes in IMAGES.items():
        cases[name] = {MODEL: save_vision_model(root / "models" / name, name), PATH: pictured, **changes}
    jobs = []
    for name, changes in cases.items():
        config = changed(base_config, {**changes, "max_duration": "2ba"})
        train_counting_activations({**config, "save_folder": str(root / name / "alone")})
        jobs.append({**config, **SPLIT, "save_folder": root / name / "split"})
    train_on_ranks(2, jobs, root, "train_counting_activations.py")
    return root


@pytest.mark.parametrize("case", [*RECIPES, *TYPES, *IMAGES])
@pytest.mark.launches
def test_the_curve_is_that_of_one_process(runs, case):
    assert_same_curve(runs / case / "split", runs / case / "alone")


@pytest.mark.launches
def test_a_rank_keeps_little_more_than_half_of_the_activations(runs):
    """In a model this narrow, attention's masks and its one key head weigh much, and every rank has them whole."""
    whole = int((runs / "sft/alone/kept-0").read_text())
    assert [int((runs / f"sft/split/kept-{rank}").read_text()) <= 0.65 * whole for rank in (0, 1)] == [True, True]


@pytest.mark.launches
def test_prefixes_are_still_shared_and_counted_once(runs):
    alone, split = (read_jsonl(runs / "sft" / each / "metrics.jsonl")[0] for each in ("alone", "split"))
    assert split["computed_tokens"] == alone["computed_tokens"] < alone["tokens"]


@pytest.mark.launches
def test_samples_are_answered_once(runs):
    assert read_jsonl(runs / "neftune/split/samples.jsonl") == read_jsonl(runs / "neftune/alone/samples.jsonl")


@pytest.mark.launches
def test_the_run_is_used_and_continued_by_one_process(runs, base_config, tmp_path):
    run = runs / "sft/split"
    assert llmfoundry.evaluate(run)
    assert len(llmfoundry.generate(run, ["Hello"], max_new_tokens=2)) == 1
    invoke("export", run, "--out", tmp_path / "exported")
    invoke("train", run / "config.yaml", "context_parallel_size=1", "autoresume=true", "max_duration=3ba")
    assert read_jsonl(run / "metrics.jsonl")[-1]["step"] == 3


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("llama", {"fast_path": False}, "does not run on a forest"),
        ("qwen3_next", {}, "mixes tokens outside attention"),
        ("llama4_text", {}, "by their place in the row"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused_without_its_weights(config, model_type, changes, reason, tmp_path):
    model = save_tiny_model(tmp_path / "model", model_type)
    save_file({}, tmp_path / "model/model.safetensors")
    messages = [
        each["message"] for each in llmfoundry.validate(changed(config, {MODEL: model, **SPLIT, **changes}))["errors"]
    ]
    assert any(reason in each for each in messages), messages


def test_too_few_ranks_are_refused(config, monkeypatch):
    monkeypatch.delattr(task, "load_model")
    with pytest.raises(ConfigError, match="composer -n 2"):
        llmfoundry.train(config | SPLIT)
    assert llmfoundry.validate(config | SPLIT)["plan"]["ranks"] == 2
