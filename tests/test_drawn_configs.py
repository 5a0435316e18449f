"""A config drawn from the schema is refused by key, or it trains.

One test gives a single key an odd value, and takes a step. The other draws sensible values for many keys from a seed,
and trains, resumes and exports with the stock path's loss. `--exhaustive` tries every odd value for every key, and many
more seeds. `-k "[17]"` runs one seed.
"""

import random
import re
import typing
import zlib

import huggingface_hub.constants
import peft
import pytest
import torch
import transformers
from support.commands import train_on_ranks
from support.configs import ENGINES, changed
from support.data import make_chats, write_jsonl
from support.models import make_model, make_tokenizer
from support.preferences import make_pairs, make_rated
from support.runs import assert_same_curve, evaluations_of, stock_loss

import llmfoundry
from llmfoundry.config import load_config
from llmfoundry.config.callback import Callback, check_given_callbacks
from llmfoundry.config.errors import _schema_keys
from llmfoundry.config.schema.model import LoraConfig
from llmfoundry.config.schema.objective import OBJECTIVES
from llmfoundry.config.schema.optimization import OptimizerConfig
from llmfoundry.config.schema.run import UserConfig
from llmfoundry.preflight.checks import validate
from llmfoundry.training.job import run_job
from llmfoundry.utils.exceptions import ConfigError, UserError
from llmfoundry.utils.process_state import restoring_the_process

SEEDS, EXHAUSTIVE_SEEDS = 8, 400
TOKENS = len(make_tokenizer())
SHAPE = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": TOKENS}
# A padding token's row is zero. Only the model with `eos_token_id=3` has learned to end a turn.
BASES = {
    "untied": ("llama", {"attention_bias": True}),
    "tied": ("llama", {"tie_word_embeddings": True, "pad_token_id": 9}),
    "chat": ("qwen3", {"tie_word_embeddings": True, "eos_token_id": 3, "head_dim": 16}),
    "scaled": ("gemma3_text", {"head_dim": 16, "pad_token_id": 2}),
    "experts": ("mixtral", {"num_local_experts": 3}),
}

# The values of the keys whose type does not list them. Some are meant to be refused.
VALUES = {
    "task_type": ["CAUSAL_LM"],
    "r": [1, 5],
    "lora_alpha": [3, 20.5],
    "lora_dropout": [0.2],
    "target_modules": [
        ["q_proj", "down_proj"],
        ["v_proj", "lm_head"],
        ["embed_tokens", "o_proj"],
        ["all-linear", "embed_tokens", "lm_head"],
        r".*\.[qk]_proj",
        "*proj",
    ],
    "target_parameters": [["experts.down_proj"], ["k_proj.weight"], []],
    "exclude_modules": [["k_proj"], r".*\.0\.self_attn.*", ["kproj"]],
    "modules_to_save": [["lm_head"], ["embed_tokens"], ["embed_tokens", "lm_head"], ["norm"], ["mlp"], ["layers.1"]],
    "trainable_token_indices": [[], [3, 3], [*range(14)], {"lm_head": [3]}, {"embed_tokens": [2], "lm_head": [3, 9]}],
    "layers_to_transform": [1, [0], [0, 7]],
    "layers_pattern": ["layers"],
    "rank_pattern": [{"q_proj": 2}, {"(o|v)_proj": 7}],
    "alpha_pattern": [{"q_proj": 5}],
    "token_loss": ["support.losses:focal"],
    "beta": [0.02, 3.0],
    "label_smoothing": [0.2],
    "sft_weight": [0.5],
    "gamma": [0.0, 2.0],
    "desirable_weight": [2.0],
    "undesirable_weight": [0.3],
    "alpha": [0.0, 1.0],
    "temperature": [0.5, 4.0, 1e200],
    "reward_funcs": [["support.rl:even_ids"]],
    "reward_weights": [[-2.0], [1.0, 1.0]],
    "num_generations": [1, 3],
    "max_completion_length": [1, 6],
    "top_p": [0.8],
    "top_k": [20],
    "min_p": [0.3],
    "epsilon": [0.01],
    "epsilon_high": [0.3, 2.0],
    "num_iterations": [2],
    "tools": [[]],
    "max_turns": [1],
    "tool_timeout": [1.0],
    "tool_concurrency": [1],
    "max_rollouts_mb": [0.0],
    "sampler": [None],
    "lr": [1e-3],
    "betas": [[0.5, 0.9]],
    "momentum": [0.0],
    "eps": [1e-4],
    "weight_decay": [0.01],
    "loraplus_lr_ratio": [4.0],
    "disable_grad": ["layers.0.", "embed_tokens"],
    "param_groups": [[{"param_str_match": "layers.1.", "lr": 3e-4}]],
}
# Other settings, each with how often it is drawn.
EXTRAS = [
    (0.3, {"tokenizer.kwargs.extra_special_tokens": ["<|bell|>"], "model.allow_embedding_resizing": True}),
    (0.2, {"model.load_in_4bit": True}),
    (0.15, {"model.config_overrides": {"rope_scaling": {"type": "linear", "factor": 4.0}}}),
    (0.2, {"activation_checkpointing": True}),
    (0.2, {"device_train_microbatch_size": 1}),
    (0.1, {"neftune_noise_alpha": 5}),
    (0.05, {"ort": True}),
]
ON_TWO_RANKS = [*ENGINES.values(), {"context_parallel_size": 2}]
UNDRAWN = {"scheduler", "train_loader", "eval_loader", "save_folder"}
STOCK_PATH = {"fast_path": False, "ort": False, "activation_checkpointing": False}

# A name that is no folder would be looked for on the hub, and the other loaders have the keys of train_loader.
UNTRIED = re.compile(
    r".*(_or_path|config_path|tokenizer\.name|hf_name|reference|teacher|use_kernels)|"
    r".*(eval_loader\.dataset|streams)\..*"
)
KEYS = sorted(key for key in _schema_keys(UserConfig) if not UNTRIED.fullmatch(key))
EXTREME_VALUES = [0, 1, 10**30, 1e-300, "1e99tok", "x", ["x"], {"x": 1}]
ODD_VALUES = [*EXTREME_VALUES, None, True, -1, 0.5, float("inf"), "", "auto", "0ba", "${seed}", [], {}, [[1]], [{}]]
# Trackers would connect to their servers, and compiling takes a minute.
NOT_TRAINED = "loggers", "compile"


def listed_values(annotation):
    """The values that a type allows, if it lists them."""
    if annotation is bool:
        return [False, True]
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [value for inner in typing.get_args(annotation) for value in listed_values(inner)]


def values_of(section, key):
    return VALUES.get(key) or listed_values(section.model_fields[key].annotation)


def draw_section(rng, section, share, **given):
    """Sets each key with the probability `share`, apart from those that only another `name` takes."""
    drawn = {"name": rng.choice(values_of(section, "name"))} if "name" in section.model_fields else {}
    by_name = getattr(section, "KEYS", {})
    foreign = {key for keys in by_name.values() for key in keys}.difference(by_name.get(drawn.get("name"), ()))
    for key in (key for key in section.model_fields if key not in {*foreign, "name"}):
        # The keys that change which layers are trained are those that conflict most.
        is_common = key in (
            "target_modules",
            "modules_to_save",
            "trainable_token_indices",
            "use_dora",
            "init_lora_weights",
        )
        if key in ("teacher", "reward_funcs") or rng.random() < (0.4 if is_common else share):
            drawn[key] = given.get(key) or rng.choice(values_of(section, key))
    return drawn


def samples(objective):
    return objective["name"] == "grpo" or objective.get("on_policy")


def draw(seed, files, folder):
    """Returns a config of three steps, and the settings of its engine if it runs on two ranks."""
    rng = random.Random(seed)
    base = files[rng.choice([*BASES])]
    frozen = {"teacher": files["teacher"], "reference": base}
    objective = {"name": "sft"}
    if rng.random() < 0.5:
        objective = draw_section(rng, rng.choice([*OBJECTIVES.values()]), 0.25, **frozen)
    if samples(objective):
        objective = {"max_completion_length": 4} | objective
    optimizer = draw_section(rng, OptimizerConfig, 0.15) if rng.random() < 0.4 else {"eps": 1e-5}
    data = {"sft": "chats", "distill": "chats", "grpo": "chats", "kto": "rated"}.get(objective["name"], "pairs")
    config = {
        "model": {"pretrained_model_name_or_path": base},
        "objective": objective,
        "optimizer": {"lr": 2e-3, **optimizer},
        "scheduler": {"name": "constant_with_warmup", "t_warmup": "0ba"},
        "train_loader": {"dataset": {"path": files[data]}},
        "eval_loader": {"dataset": {"path": files[f"other {data}"]}},
        "global_train_batch_size": 2,
        "max_duration": "3ba",
        "eval_interval": "1ba",
        "precision": "fp32",
        "autoresume": True,
        "save_folder": str(folder / f"run-{seed}"),
    }
    if rng.random() < 0.85:
        config["model"]["peft_config"] = draw_section(rng, LoraConfig, 0.1)
    for share, settings in EXTRAS:
        config = changed(config, settings if rng.random() < share else {})
    return config, rng.choice(ON_TWO_RANKS) if rng.random() < 0.35 else None


def pytest_generate_tests(metafunc):
    is_exhaustive = metafunc.config.getoption("exhaustive")
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(EXHAUSTIVE_SEEDS if is_exhaustive else SEEDS))
    if "key" in metafunc.fixturenames:
        # A third of the keys, chosen by name so that a new key leaves the others' cases alone.
        metafunc.parametrize("key", [key for key in KEYS if is_exhaustive or zlib.crc32(key.encode()) % 3 == 0])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drawn")
    files = {name: make_model(folder / name, kind, **SHAPE, **more) for name, (kind, more) in BASES.items()}
    # A teacher that equals its student would give a loss and a gradient of nothing but rounding.
    files["teacher"] = make_model(folder / "teacher", **SHAPE, initializer_range=0.12)
    for name, make in {"chats": make_chats, "pairs": make_pairs, "rated": make_rated}.items():
        for key, rows in {name: make(6), f"other {name}": make(2, seed=1)}.items():
            for row in rows:
                reply = row["messages"][-1] if "messages" in row else row
                reply[next(each for each in ("content", "chosen", "completion") if each in reply)] += "<|bell|>"
            files[key] = write_jsonl(folder / f"{key}.jsonl", rows)
    return files


def errors_of(config, ranks=None):
    try:
        error = validate(load_config(config), ranks)[1]
    except UserError as refusal:
        error = refusal
    return [error, *error.others] if error else []


def has_dropout(config):
    return bool(config["model"].get("peft_config", {}).get("lora_dropout"))


def jobs_of(config):
    """The run in two parts. Dropout's masks depend on the path, so such a run is compared with itself, unbroken."""
    unbroken = [config | {"save_folder": config["save_folder"] + "-reference"}] if has_dropout(config) else []
    return [config | {"max_duration": "2ba"}, config, *unbroken]


@pytest.fixture(scope="module")
def cases(files, request, tmp_path_factory):
    """Each selected seed's config, engine and errors. Those that pass on two ranks are trained here, in one launch."""
    folder, cases, jobs = tmp_path_factory.mktemp("runs"), {}, []
    own = (item for item in request.session.items if item.module is request.module and "seed" in item.fixturenames)
    for seed in (item.callspec.params["seed"] for item in own):
        config, engine = draw(seed, files, folder)
        errors = errors_of(config) if engine is None else errors_of(config | engine, ranks=2)
        cases[seed] = config, engine, errors
        jobs += jobs_of(config | engine) if engine is not None and not errors else []
    for start in range(0, len(jobs), 60):
        train_on_ranks(2, jobs[start : start + 60], folder)
    return cases


class FirstStep(Callback):
    is_taken = False

    def on_step_end(self, run):
        self.is_taken = True
        run.stop()


def with_key(config, key, value):
    """Sets the key, and those that its section requires."""
    required = {
        "deepspeed_config": {"zero_optimization": {"stage": 3 if re.search("stage3|sub_group|_param", key) else 2}},
        "callbacks.hf_checkpointer": {"save_folder": "models", "save_interval": "1ba"},
        "eval_loader": config["train_loader"],
    }
    return changed(config, {name: keys for name, keys in required.items() if key.startswith(f"{name}.")} | {key: value})


def names(error, key, value):
    """Whether the error is about the key's section, mentions the key, or is about the file that the value names."""
    if isinstance(error, ConfigError) and error.key.split(".")[0] == key.split(".")[0]:
        return True
    return key.rpartition(".")[2] in re.findall(r"\w+", error.error) or (error.file and error.file in str(value))


def errors_of_a_step(config):
    step = FirstStep()
    try:
        with restoring_the_process():
            run_job(load_config(config), callbacks=check_given_callbacks([step]))
    except UserError as error:
        return [error, *error.others]
    assert step.is_taken
    return []


def test_an_odd_value_is_refused_by_its_key_or_trains_a_step(key, base_config, exhaustive, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for number, value in enumerate(ODD_VALUES if exhaustive else [random.Random(key).choice(EXTREME_VALUES)]):
        (folder := tmp_path / str(number)).mkdir()
        monkeypatch.chdir(folder)
        config = with_key(base_config | {"save_folder": "run"}, key, value)
        errors = errors_of(config) if key.startswith(NOT_TRAINED) else errors_of_a_step(config)
        assert not errors or any(names(each, key, value) for each in errors), (value, errors)


def test_every_key_has_values_to_draw():
    for section in LoraConfig, *OBJECTIVES.values(), OptimizerConfig:
        assert all(values_of(section, key) for key in section.model_fields.keys() - {"teacher", "reference"})


@pytest.mark.launches
def test_it_is_refused_by_key_or_it_trains_resumes_and_exports(seed, cases, files, tmp_path):
    config, engine, errors = cases[seed]
    print(engine, {key: config[key] for key in config if key not in UNDRAWN})
    if errors:
        keys = [each.key if isinstance(each, ConfigError) else "" for each in errors]
        assert {key.split(".")[0] for key in keys} <= {*config, *(engine or ())}, errors
        return
    run, reference = config["save_folder"], config["save_folder"] + "-reference"
    for job in jobs_of(config) if engine is None else ():
        llmfoundry.train(job)
    if not has_dropout(config):
        llmfoundry.train(config | STOCK_PATH | {"save_folder": reference})
    assert_same_curve(run, reference, rel=1e-3)

    figure = "reward" if config["objective"]["name"] == "grpo" else "loss"
    last = pytest.approx(evaluations_of(run)[-1][figure], rel=1e-4)
    is_supervised, is_in_4_bits = config["objective"]["name"] == "sft", config["model"].get("load_in_4bit", False)
    # Only a supervised loss can be compared with the run's own. Any other export is compared with stock peft, which
    # gets the unquantized base.
    llmfoundry.export(run, out=tmp_path / "merged", dtype="float32", original_base=is_in_4_bits and not is_supervised)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    with torch.no_grad():
        of_export = stock_loss(merged, tmp_path / "merged", files["other chats"]).item()
        of_final = stock_loss(load_final(config, merged.config), f"{run}/final", files["other chats"]).item()
    assert (is_supervised and is_in_4_bits) or of_export == pytest.approx(of_final, rel=1e-4)
    limit = None if samples(config["objective"]) else 1
    assert (of_export if is_supervised else llmfoundry.evaluate(run, max_new_tokens=limit)[0]["tuned"][figure]) == last


def load_final(config, exported):
    """With stock libraries alone. peft knows nothing of overrides, so the base gets the exported model's RoPE."""
    final, auto = config["save_folder"] + "/final", transformers.AutoModelForCausalLM
    if "peft_config" not in config["model"]:
        return auto.from_pretrained(final)
    base = auto.from_pretrained(
        config["model"]["pretrained_model_name_or_path"], rope_parameters=exported.rope_parameters
    )
    base.resize_token_embeddings(exported.vocab_size, mean_resizing=False)
    return peft.PeftModel.from_pretrained(base, final)
