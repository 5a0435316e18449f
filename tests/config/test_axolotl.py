"""axolotl's YAML, against the same runs written in our own keys."""

import json
from pathlib import Path

import pytest
import transformers
import yaml
from support.commands import invoke, previewed, train_on_ranks
from support.configs import changed, write_config
from support.data import make_chats, make_documents, read_jsonl, write_jsonl
from support.models import make_model
from support.runs import assert_same_curve, steps_of

import llmfoundry
from llmfoundry.config import load_config
from llmfoundry.config.front_ends.axolotl_schema import AxolotlFile
from llmfoundry.distributed.world import World
from llmfoundry.optim.optimizers import parameter_groups
from llmfoundry.preflight.checks import make_plan
from llmfoundry.preflight.findings import Findings
from llmfoundry.utils.exceptions import ConfigError

COMMON = """
model_type: LlamaForCausalLM
load_in_8bit: false
strict: false
plugins:
  - axolotl.integrations.liger.LigerPlugin
liger_rope: true
dataset_prepared_path:
lora_model_dir:
wandb_project:
wandb_watch:
special_tokens:
a_key_of_another_version:
sequence_len: 128
micro_batch_size: 2
gradient_accumulation_steps: 2
num_epochs: 2
optimizer: adamw_bnb_8bit
lr_scheduler: cosine
learning_rate: 0.003
warmup_steps: 2
bf16: false
tf32: true
flash_attention: true
"""
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_dropout": 0.1, "lora_target_linear": True}
OUR_LORA = {"model.peft_config": {"r": 4, "lora_alpha": 8, "lora_dropout": 0.1, "trainable_token_indices": []}}
ALPACA = [{"instruction": f"the cat {n}", "input": "a dog" * (n % 2), "output": "sat", "id": n} for n in range(9)]


@pytest.fixture
def theirs(llama, chats, tmp_path):
    datasets = [{"path": chats, "type": "chat_template"}]
    return yaml.safe_load(COMMON) | {"base_model": llama, "datasets": datasets, "output_dir": str(tmp_path / "theirs")}


@pytest.fixture
def ours(llama, chats, tmp_path):
    return {
        "model": {"pretrained_model_name_or_path": llama},
        "train_loader": {"dataset": {"path": chats}},
        "max_seq_len": 128,
        "global_train_batch_size": 4,
        "max_duration": "2ep",
        "optimizer": {"name": "adamw_8bit", "lr": 3e-3},
        "scheduler": {"name": "cosine_with_warmup", "t_warmup": "2ba"},
        "precision": "fp32",
        "seed": 42,
        "save_folder": str(tmp_path / "ours"),
    }


def _alpaca_pair(row):
    context = ", paired with an input that provides further context" if row["input"] else ""
    given = f"### Input:\n{row['input']}\n\n" if row["input"] else ""
    prompt = (
        f"Below is an instruction that describes a task{context}. Write a response that appropriately completes the "
        f"request.\n\n### Instruction:\n{row['instruction']}\n\n{given}### Response:\n"
    )
    return {"prompt": prompt, "response": row["output"]}


def _styles(folder):
    """For each style, the keys of axolotl's file and the changes to ours."""
    alpaca, documents = write_jsonl(folder / "a.jsonl", ALPACA), write_jsonl(folder / "d.jsonl", make_documents(9))
    written_out = {"path": write_jsonl(folder / "w.jsonl", map(_alpaca_pair, ALPACA)), "apply_chat_template": False}
    rows = [{"question": f"the cat {n}", "chosen": "sat on a mat", "rejected": "flew"} for n in range(7)]
    pairs = write_jsonl(folder / "p.jsonl", rows)
    return {
        "lora": (
            LORA | {"val_set_size": 0.2, "evals_per_epoch": 1, "neftune_noise_alpha": 5, "loraplus_lr_ratio": 4},
            OUR_LORA
            | {"train_loader.dataset.holdout": 0.2, "eval_first": True}
            | {"neftune_noise_alpha": 5, "optimizer.loraplus_lr_ratio": 4},
        ),
        "qlora": (
            LORA
            | {"adapter": "qlora", "load_in_4bit": True, "gradient_checkpointing": True, "sequence_len": 300}
            | {"datasets": [{"path": alpaca, "type": "alpaca"}]},
            OUR_LORA | {"model.load_in_4bit": True, "train_loader.dataset": written_out, "max_seq_len": 300},
        ),
        "int8": (LORA | {"load_in_8bit": True}, OUR_LORA | {"model.load_in_8bit": True}),
        "dpo": (
            {"rl": "dpo", "rl_beta": 0.3, "datasets": [{"path": pairs, "type": "chatml.intel", "split": "train"}]},
            {"objective": {"name": "dpo", "beta": 0.3}, "train_loader.dataset.path": pairs},
        ),
        "pretraining": (
            {"datasets": [{"path": documents, "type": "completion"}], "sequence_len": 32, "max_steps": 4}
            | {"weight_decay": 0.5},
            {"train_loader.dataset": {"path": documents, "on_too_long": "split"}, "max_seq_len": 32}
            | {"max_duration": "4ba", "optimizer.weight_decay": 0.5}
            | {"optimizer.param_groups": [{"param_str_match": "norm", "weight_decay": 0}]},
        ),
    }


@pytest.mark.parametrize("style", ["lora", "qlora", "int8", "dpo", "pretraining"])
def test_a_file_trains_with_the_curve_of_its_native_twin(style, theirs, ours, tmp_path):
    keys, changes = _styles(tmp_path)[style]
    if style == "qlora":
        # bitsandbytes would compile a kernel for each odd shape.
        model = make_model(tmp_path / "model", hidden_size=64, intermediate_size=128)
        theirs["base_model"] = ours["model"]["pretrained_model_name_or_path"] = model
    run = llmfoundry.train(theirs | keys).folder
    assert_same_curve(run, llmfoundry.train(changed(ours, changes)).folder, rel=1e-6)


@pytest.mark.launches
def test_sharded_files_on_two_ranks_train_with_the_curve_of_one_process(theirs, ours, tmp_path):
    engines = {
        "fsdp": {"fsdp": ["full_shard", "auto_wrap"], "fsdp_config": {"fsdp_state_dict_type": "FULL_STATE_DICT"}},
        "zero3": {"deepspeed": "deepspeed_configs/zero3.json"},
    }
    noise = {"neftune_noise_alpha": 5}
    theirs |= {"val_set_size": 0.3, "eval_table_size": 1, "eval_max_new_tokens": 3}
    theirs["optimizer"] = "adamw_torch"
    del ours["optimizer"]["name"]
    ours = changed(ours, {"train_loader.dataset.holdout": 0.3, "eval_samples": 1, "task.max_new_tokens": 3})
    train_on_ranks(
        2, [theirs | noise | keys | {"output_dir": tmp_path / name} for name, keys in engines.items()], tmp_path
    )
    reference = llmfoundry.train(ours | noise | {"global_train_batch_size": 8, "eval_interval": "1dur"}).folder
    for name, engine in {"fsdp": "FSDP2", "zero3": "DeepSpeed ZeRO-3"}.items():
        assert_same_curve(tmp_path / name, reference)
        assert read_jsonl(tmp_path / name / "samples.jsonl") == read_jsonl(reference / "samples.jsonl")
        assert json.loads((tmp_path / name / "run-info/validation.json").read_text())["plan"]["engine"] == engine


def test_packing_gives_a_step_about_as_many_tokens_and_the_printed_config_repeats_it(theirs, tmp_path):
    rows = write_jsonl(tmp_path / "chats.jsonl", make_chats(40))
    theirs |= {"sample_packing": True, "num_epochs": 1, "datasets": [{"path": rows, "type": "chat_template"}]}
    file = write_config(tmp_path / "packed.yml", theirs)
    said = invoke("train", file).stderr
    assert "axolotl's step has up to 4 x 128 tokens" in said
    assert said.count("liger_rope") == 1
    assert "load_in_8bit" not in said
    assert all(430 < line["tokens"] < 600 for line in steps_of(theirs["output_dir"])[:-1])

    (printed := tmp_path / "printed.yaml").write_text(invoke("train", file, "--print-config").stdout)
    invoke("train", printed, f"save_folder={tmp_path / 'printed'}")
    assert_same_curve(tmp_path / "printed", theirs["output_dir"])
    invoke("train", file, "num_epochs=2", "auto_resume_from_checkpoints=true")
    assert sum(line["examples"] for line in steps_of(theirs["output_dir"])) == 80


@pytest.mark.parametrize(("changes", "examples"), [({}, 16), ({"context_parallel_size": 2}, 8)])
def test_the_batch_counts_for_each_rank(changes, examples, theirs, tmp_path):
    said = invoke("validate", write_config(tmp_path / "run.yml", theirs | changes), "--ranks", 4).stderr
    assert f" of {examples} examples" in said


def _shown(theirs, dataset, rows, folder, **keys):
    """Each sequence as text, with its trained parts in brackets."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(theirs["base_model"])
    config = theirs | keys | {"datasets": [{"path": write_jsonl(folder / "rows.jsonl", rows), **dataset}]}
    return [
        "".join(
            tokenizer.decode(token) if label == -100 else f"[{tokenizer.decode(token)}]"
            for token, label in zip(line["input_ids"], line["labels"], strict=True)
        ).replace("][", "")
        for line in previewed(config, folder)
    ]


def _turn(role, text):
    return (
        f"<|im_start|>{role}\n[{text}<|im_end|>]\n"
        if role == "assistant"
        else f"<|im_start|>{role}\n{text}<|im_end|>\n"
    )


def _said(*turns, role="role", content="content"):
    return [{role: speaker, content: text} for speaker, text in turns]


ASKED, GOOD, BAD = _turn("user", "cat"), _turn("assistant", "sat"), _turn("assistant", "ran")
CUSTOM = {"field_instruction": "q", "field_output": "a", "format": "{instruction}|{input}>", "system_prompt": "S{{"}
OWN_NAMES = {
    "type": "chat_template",
    "field_messages": "talk",
    "message_property_mappings": {"role": "who", "content": "body"},
    "roles": {"user": ["customer"], "assistant": ["agent"]},
    "roles_to_train": ["agent"],
    "drop_system_message": True,
}
TALK = _said(("system", "red"), ("customer", "cat"), ("agent", "sat"), role="who", content="body")
SEGMENTS = [{"label": False, "text": "<bos>cat"}, {"label": True, "text": " sat<eos>"}, {"label": False, "text": "a"}]
SIDES = {
    "chosen": _said(("user", "cat"), ("assistant", "sat")),
    "rejected": _said(("user", "cat"), ("assistant", "ran")),
}


@pytest.mark.parametrize(
    ("dataset", "rows", "rl", "expected"),
    [
        (OWN_NAMES, [{"talk": TALK, "other": "a b c d e"}], None, [ASKED + GOOD]),
        (
            {"type": "chat_template", "field_messages": "conversations", "split": "train[1:]"},
            [
                {"conversations": _said(("human", "cat"), ("gpt", each), role="from", content="value")}
                for each in ("sat", "ran")
            ],
            None,
            [ASKED + BAD],
        ),
        ({"type": "input_output"}, [{"segments": SEGMENTS}], None, ["<bos>cat[ sat<eos>]a"]),
        ({"type": "completion", "field": "body"}, [{"body": "the cat"}], None, ["the[ cat<eos>]"]),
        (
            {"type": CUSTOM | {"no_input_format": "{{{instruction}}}\n"}},
            [{"q": "cat", "a": "sat"}, {"q": "{{ 1 }}", "input": "dog", "system": "T", "a": "ran"}],
            None,
            ["S{{{cat}\n[sat<eos>]", "T{{ 1 }}|dog>[ran<eos>]"],
        ),
        (
            {"type": "chat_template.default", "field_messages": "talk", "field_chosen": "good"},
            [{"talk": _said(("user", "cat")), "good": SIDES["chosen"][1], "rejected": SIDES["rejected"][1]}],
            "dpo",
            [ASKED + GOOD, ASKED + BAD],
        ),
        ({"type": "chat_template.argilla"}, [SIDES | {"prompt": "cat"}], "orpo", [ASKED + GOOD, ASKED + BAD]),
        (
            {"type": {"field_prompt": "q", "prompt_format": "Q: {prompt} A:"}},
            [{"q": "cat", "chosen": " sat", "rejected": " ran"}],
            "simpo",
            ["Q: cat A:[ sat<eos>]", "Q: cat A:[ ran<eos>]"],
        ),
        ({"type": "llama3.ultra"}, [{"prompt": "cat", "completion": "sat", "label": True}], "kto", [ASKED + GOOD]),
    ],
)
def test_each_type_of_data_set_trains_the_right_tokens(dataset, rows, rl, expected, theirs, tmp_path):
    assert _shown(theirs, dataset, rows, tmp_path, rl=rl) == expected


def test_generate_writes_its_prompts_as_training_did(theirs, tmp_path, monkeypatch):
    theirs |= {"datasets": [{"path": (rows := write_jsonl(tmp_path / "a.jsonl", ALPACA[:2])), "type": "alpaca"}]}
    run, prompts = llmfoundry.train(theirs | {"sequence_len": 300, "max_steps": 1}).folder, []
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "final")

    def generate(self, batch, *_):
        prompts.extend(tokenizer.decode(each.prompt) for each in batch)
        return [""] * len(batch)

    monkeypatch.setattr("llmfoundry.runs.generate.TextGenerator._generate", generate)
    invoke("generate", run, "--prompt", ALPACA[0]["instruction"])
    invoke("generate", run, "--file", rows)
    assert sorted(prompts) == sorted(_alpaca_pair(ALPACA[number])["prompt"] for number in (0, 0, 1))


def test_embeddings_grow_only_for_new_special_tokens(theirs, tmp_path):
    rows = json.loads(Path(theirs["base_model"], "config.json").read_text())["vocab_size"]
    for name, tokens in {"known": [], "new": [f"<new{n}>" for n in range(9)]}.items():
        keys = {"special_tokens": {"pad_token": "<bos>"}, "tokens": tokens, "max_steps": 1}
        run = llmfoundry.train(theirs | keys | {"output_dir": str(tmp_path / name)}).folder
        tokenizer = transformers.AutoTokenizer.from_pretrained(run / "final")
        assert tokenizer.pad_token == "<bos>"
        assert load_config(run / "config.yaml").model.allow_embedding_resizing is bool(tokens)
        assert json.loads((run / "final/config.json").read_text())["vocab_size"] == max(rows, len(tokenizer))


def test_tokens_are_added_as_ordinary_ones(theirs, tmp_path):
    tokens = [f"<new{n}>" for n in range(9)]
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"messages": _said(("user", "cat"), ("assistant", tokens[-1]))}])
    keys = {"tokens": tokens, "datasets": [{"path": rows, "type": "chat_template"}], "max_steps": 1}
    saved = transformers.AutoTokenizer.from_pretrained(llmfoundry.train(theirs | keys).folder / "final")
    assert saved.decode(len(saved) - 1, skip_special_tokens=True) == tokens[-1]


def test_a_default_system_message_changes_no_row(theirs, tmp_path):
    rows, keys = [{"messages": SIDES["chosen"]}], {"default_system_message": "red"}
    assert _shown(theirs, {"type": "chat_template"}, rows, tmp_path, **keys) == [ASKED + GOOD]
    assert "default_system_message" in " ".join(load_config(theirs | keys).idle_keys)


def test_rows_that_our_own_defaults_would_refuse_or_leave_out_are_read_as_in_axolotl(theirs, tmp_path):
    rows = [
        {"messages": _said(("user", text), ("assistant", "sat")), "split": "test"} for text in ("a", "b", "c " * 99)
    ]
    trained, tested = (
        [{"path": write_jsonl(tmp_path / f"{len(each)}.jsonl", each), "type": "chat_template"}]
        for each in (rows, rows[:1])
    )
    assert llmfoundry.validate(theirs | {"datasets": trained, "test_datasets": tested})["plan"]["examples"] == 2


@pytest.mark.parametrize(
    ("named", "added"),
    [(None, set()), (["q_proj"], set()), (["down_proj"], {"experts.down_proj"}), ("embed_tokens", {"embed_tokens"})],
)
def test_lora_target_linear_adapts_linear_layers_and_what_is_named(named, added, theirs, tmp_path):
    model = make_model(tmp_path / "model", "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8)
    keys = LORA | {"base_model": model, "lora_dropout": 0, "lora_target_modules": named}
    adapted = llmfoundry.validate(theirs | keys)["plan"]["adapted"]
    assert set(adapted) == {"q_proj", "k_proj", "v_proj", "o_proj", *added}


def test_the_embeddings_group_holds_what_axolotls_does(theirs):
    keys = LORA | {"embedding_lr": 0.5, "embedding_lr_scale": 0.1, "weight_decay": 0.1}
    assert "no embedding is trained" in str(llmfoundry.validate(theirs | keys)["warnings"])
    config = load_config(theirs | keys | {"lora_modules_to_save": ["lm_head", "norm"]})
    plan = make_plan(config, World(), None, Findings())
    adapters, own = parameter_groups(config.optimizer, plan.trained)
    assert (adapters["weight_decay"], own["weight_decay"], own["lr"]) == (0.1, 0, pytest.approx(3e-4))
    assert len(own["params"]) == sum("modules_to_save" in name for name in plan.trained) > 1


def test_simpo_adds_the_supervised_loss(theirs, tmp_path):
    rows = write_jsonl(tmp_path / "pairs.jsonl", [SIDES])
    theirs |= {"max_steps": 1, "save_overwrite": True}
    pairs = {"rl": "simpo", "datasets": [{"path": rows, "type": "chat_template.argilla"}]}
    chosen = {"datasets": [{"path": rows, "type": "chat_template", "field_messages": "chosen"}]}
    both, alone, supervised = (
        llmfoundry.train(theirs | keys).metrics["loss"] for keys in (pairs, pairs | {"cpo_alpha": 0}, chosen)
    )
    assert both == pytest.approx(alone + supervised)


def test_rows_and_parameters_are_counted_as_in_axolotl(theirs, chats):
    keys = {
        "val_set_size": 3,
        "num_epochs": 1.5,
        "unfrozen_parameters": ["^lm_head.weight$", "model.layers.[0-9]+.input"],
    }
    plan = llmfoundry.validate(theirs | keys)["plan"]
    assert (plan["examples"], plan["eval_examples"]) == (12, {"validation": 3})
    assert plan["trained_parameters"] == 28 * (
        transformers.AutoConfig.from_pretrained(theirs["base_model"]).vocab_size + 2
    )

    report = llmfoundry.validate(theirs | {"min_sample_len": 40})
    assert 0 < report["plan"]["examples"] < len(read_jsonl(chats))
    assert any("shorter than min_sample_len" in each["message"] for each in report["warnings"])


@pytest.mark.parametrize(
    ("keys", "ours", "expected"),
    [
        ({"bf16": True}, "precision", "amp_bf16"),
        ({"bf16": "auto"}, "precision", "auto"),
        ({"rl": "ipo"}, "objective.loss", "ipo"),
        ({"rl": "orpo", "orpo_alpha": 0.2}, "objective.beta", 0.2),
        ({"rl": "kto", "kto_desirable_weight": 0.2}, "objective.desirable_weight", 0.2),
        ({"warmup_steps": 0.1}, "scheduler.t_warmup", "0.1dur"),
        ({"lr_scheduler": "constant"}, "scheduler.t_warmup", "0ba"),
        ({"saves_per_epoch": 2}, "save_interval", "0.25dur"),
        ({"save_strategy": False}, "save_num_checkpoints_to_keep", 0),
        (LORA, "model.peft_config.trainable_token_indices", []),
        (LORA | {"fix_untrained_tokens": True}, "model.peft_config.trainable_token_indices", None),
        ({}, "save_num_checkpoints_to_keep", 4),
        ({"max_grad_norm": 0}, "algorithms.gradient_clipping", None),
        ({"wandb_project": "p"}, "loggers.wandb.project", "p"),
        ({"fsdp_config": {"reshard_after_forward": False}}, "fsdp_config.sharding_strategy", "SHARD_GRAD_OP"),
        ({"adapter": "qlora", "fsdp": "full_shard"}, "fsdp_config.sharding_strategy", "FULL_SHARD"),
        (
            {"deepspeed": "zero3_bf16_cpuoffload_params.json"},
            "deepspeed_config.zero_optimization.offload_param.device",
            "cpu",
        ),
        ({"model_config": {"rms_norm_eps": 0.1}}, "model.config_overrides.rms_norm_eps", 0.1),
        ({"global_train_batch_size": 7, "sample_packing": True}, "global_train_batch_size", 7),
        ({"train_loader": {"dataset": {"on_bad_rows": "skip"}}}, "train_loader.dataset.on_bad_rows", "skip"),
    ],
)
def test_a_setting_becomes_ours(keys, ours, expected, theirs):
    value = load_config(theirs | {"datasets": [{"path": "owner/name"}]} | keys).model_dump(mode="json")
    for name in ours.split("."):
        value = value[name]
    assert value == expected


def test_an_override_reaches_one_of_several_data_sets(theirs):
    config = load_config(
        theirs | {"datasets": theirs["datasets"] * 2}, ["train_loader.dataset.parts.1.on_bad_rows=skip"]
    )
    assert [part.on_bad_rows for part in config.train_loader.dataset.parts] == ["stop", "skip"]


def test_qlora_in_8_bits_is_refused_with_the_way_out(theirs):
    with pytest.raises(ConfigError, match=r"^load_in_8bit: .* use adapter: lora"):
        load_config(theirs | LORA | {"adapter": "qlora", "load_in_8bit": True})
    assert load_config(theirs | LORA | {"adapter": "lora", "load_in_8bit": True}).model.load_in_8bit


def test_what_is_not_offered_is_refused_by_its_own_name_and_line(theirs, tmp_path):
    refused = {"qat": {"weight_dtype": "int4"}, "rl": "ebft", "tensor_parallel_size": 2, "optimizer": "sgd"}
    refused |= {"gptq": True, "plugins": ["a.KDPlugin"], "learning_rat": 1, "quite_another_thing": 1}
    (file := tmp_path / "run.yml").write_text(yaml.safe_dump(theirs | refused))
    with pytest.raises(ConfigError) as problem:
        load_config(file)
    found = {each.key.removesuffix(".0"): each for each in (problem.value, *problem.value.others)}
    assert found.keys() == refused.keys()
    assert all(file.read_text().splitlines()[each.line - 1].startswith(key) for key, each in found.items())
    assert [key for key, each in found.items() if "nearest" in each.reason] == ["learning_rat"]


def test_unfrozen_parameters_that_would_change_what_an_adapter_trains_are_refused(theirs):
    with pytest.raises(ConfigError, match="lora_modules_to_save") as problem:
        load_config(theirs | LORA | {"unfrozen_parameters": ["layers.1.*"]})
    assert problem.value.key == "unfrozen_parameters"
    report = llmfoundry.validate(theirs | LORA | {"unfrozen_parameters": ["^model.language_model.*"]})
    assert any("unfrozen_parameters" in each["message"] for each in report["warnings"])


@pytest.mark.parametrize(
    ("dataset", "key"),
    [
        ({"type": "sharegpt"}, "type"),
        ({"type": "chat_template", "train_on_eos": "none"}, "train_on_eos"),
        ({"type": "chat_template", "roles_to_train": ["user"]}, "roles_to_train"),
        ({"type": {"format": "{question}"}}, "type.format"),
    ],
)
def test_a_data_set_that_cannot_be_read_as_asked_is_refused(dataset, key, theirs):
    with pytest.raises(ConfigError) as problem:
        load_config(theirs | {"datasets": [{"path": "rows.jsonl", **dataset}]})
    assert [each.key for each in (problem.value, *problem.value.others)] == [f"datasets.0.{key}"]


def test_no_key_has_two_verdicts():
    verdicts = [*AxolotlFile.model_fields, *AxolotlFile.NO_EFFECT, *AxolotlFile.REFUSED]
    assert len(verdicts) == len(set(verdicts))
