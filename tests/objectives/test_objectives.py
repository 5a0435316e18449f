"""Preference training and distillation: their formulas, their references, and the same curve everywhere."""

import datetime
import gc
import json
import math
import shutil
import weakref
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from support import sampling
from support.commands import invoke, train_on_ranks
from support.configs import ENGINES, LORA, changed
from support.data import make_documents, read_jsonl, write_chunks, write_jsonl
from support.families import save_tiny_model
from support.models import make_model, make_tokenizer
from support.preferences import make_pairs, make_rated, stock_dpo_loss, stock_log_ratio, stock_logits
from support.runs import assert_each_example_once_per_epoch, assert_same_curve, evaluations_of, steps_of

import llmfoundry
from llmfoundry.checkpoints.reference_scores import ReferenceScores
from llmfoundry.config import load_config
from llmfoundry.config.schema.objective import SFTConfig, read_objective
from llmfoundry.distributed.world import planned_world
from llmfoundry.engines.engine import Engine
from llmfoundry.models.dropout import disable_dropout
from llmfoundry.objectives import build_objective
from llmfoundry.preflight.checks import make_plan
from llmfoundry.preflight.findings import Findings
from llmfoundry.preflight.memory import remedies
from llmfoundry.preflight.memory.estimate import estimate_memory
from llmfoundry.preflight.task import reference_digest
from llmfoundry.runs.export.publish import model_card
from llmfoundry.runs.report import find_spikes
from llmfoundry.runs.run import opened_run
from llmfoundry.training import job, out_of_memory
from llmfoundry.training.loop import Loop
from llmfoundry.utils.exceptions import CheckpointError, ConfigError, OutOfMemoryError

MODEL, PATH = "model.pretrained_model_name_or_path", "train_loader.dataset.path"
CONSTANT = {"name": "constant_with_warmup", "t_warmup": "0ba"}
load = transformers.AutoModelForCausalLM.from_pretrained


def _loss(settings, log_probs, **extras):
    scores = SimpleNamespace(log_probs=lambda: torch.tensor(log_probs), weights=lambda: torch.ones(len(log_probs)))
    batch = SimpleNamespace(extras={name: torch.tensor(values) for name, values in extras.items()})
    return build_objective(read_objective(settings)).loss(scores, batch)["loss"].item()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("dpo", 0.598139),
        ({"name": "dpo", "label_smoothing": 0.1}, 0.618139),
        ({"name": "dpo", "loss": "ipo"}, 21.006944),
        ({"name": "dpo", "sft_weight": 0.5}, 1.098139),
        ("simpo", 0.474077),
        ({"name": "simpo", "beta": 0.1}, 0.943249),
        ("orpo", 1.040114),
    ],
)
def test_the_loss_of_a_pair(settings, expected):
    assert _loss(settings, [-4.0, -9.0], reference=[-5.0, -8.0], length=[4.0, 6.0]) == pytest.approx(expected, rel=2e-6)


def test_the_loss_of_a_rated_reply():
    good, bad = {"reference": [-5.0], "is_good": [1.0]}, {"reference": [-8.0], "is_good": [0.0]}
    assert _loss("kto", [-4.0], baseline=[0.5], **good) == pytest.approx(0.487503, abs=1e-6)
    weighted = {"name": "kto", "undesirable_weight": 2}
    assert _loss(weighted, [-9.0], baseline=[0.5], **bad) == pytest.approx(2 * 0.462570, abs=2e-6)


def test_orpo_is_finite_for_a_reply_that_is_certain():
    assert math.isfinite(_loss("orpo", [0.0, -9.0], reference=[0.0, 0.0], length=[4.0, 6.0]))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("preferences")
    return {
        "pairs": write_jsonl(folder / "pairs.jsonl", make_pairs(11)),
        "rated": write_jsonl(folder / "rated.jsonl", make_rated(11)),
        # It is wider than the student, and pads its vocabulary.
        "teacher": make_model(folder / "teacher", hidden_size=36, vocab_size=400),
    }


@pytest.fixture(scope="module")
def configs(base_config, files, chats, tmp_path_factory):
    def on(path, objective, **changes):
        data = {PATH: path, "eval_loader.dataset.path": path}
        return changed(base_config, {**data, "objective": objective, "scheduler": CONSTANT, **changes})

    lora, pairs, rated = {"model.peft_config": LORA}, files["pairs"], files["rated"]
    teacher = {"name": "distill", "teacher": files["teacher"], "temperature": 2}
    return {
        "dpo-lora": on(pairs, "dpo", **lora),
        "dpo-full": on(pairs, {"name": "dpo", "sft_weight": 0.1}),
        "dpo-named": on(pairs, {"name": "dpo", "reference": files["teacher"]}, **lora),
        "simpo": on(pairs, "simpo"),
        "orpo": on(pairs, "orpo", **lora),
        "kto-lora": on(rated, "kto", **lora),
        "kto-full": on(rated, "kto"),
        "distill": on(chats, teacher),
        "sampled": sampling.sampling_config(base_config, tmp_path_factory.mktemp("prompts")),
    }


@pytest.fixture(scope="module")
def plain(configs, tmp_path_factory):
    """Gives the folder of a case's run on the stock path, in one process."""
    runs = {}

    def run_of(case):
        if case not in runs:
            runs[case] = _train(configs[case], tmp_path_factory.mktemp(case), fast_path=False)
        return runs[case]

    return run_of


def _train(config, folder, **changes):
    return llmfoundry.train(changed(config, {"save_folder": str(folder), **changes})).folder


def _assert_same_run(run, reference):
    assert_same_curve(run, reference, rel=2e-3)
    for ours, theirs in zip(*(read_jsonl(each / "metrics.jsonl") for each in (run, reference)), strict=True):
        for key in {"reward_chosen", "reward_rejected", "kl_divergence"} & theirs.keys():
            assert ours[key] == pytest.approx(theirs[key], rel=2e-3, abs=1e-4)


CASES = "dpo-lora", "dpo-full", "dpo-named", "simpo", "orpo", "kto-lora", "kto-full", "distill"


@pytest.mark.parametrize("case", CASES)
def test_the_fast_path_has_the_plain_curve_across_a_resume_and_another_micro_batch_size(configs, plain, case, tmp_path):
    _train(configs[case], tmp_path, max_duration="1ep", device_train_microbatch_size=2)
    run = _train(configs[case], tmp_path, autoresume=True)
    _assert_same_run(run, plain(case))
    assert_each_example_once_per_epoch(run, examples=11, steps_per_epoch=3, epochs=2)
    assert all(line["computed_tokens"] < line["tokens"] for line in steps_of(run))
    assert evaluations_of(run)[-1]["loss"] < evaluations_of(run)[0]["loss"]


@pytest.mark.parametrize(
    ("case", "model_type"),
    [
        ("dpo-lora", "qwen3_5_moe"),
        pytest.param("kto-lora", "glm_moe_dsa", marks=pytest.mark.all_models),
        ("distill", "granitemoehybrid"),
        pytest.param("dpo-named", "gemma4", marks=pytest.mark.all_models),
    ],
)
def test_experts_hybrids_and_towers_have_the_plain_curve(configs, case, model_type, tmp_path):
    changes = {MODEL: save_tiny_model(tmp_path / "model", model_type), "max_duration": "2ba", "eval_loader": None}
    if case in ("distill", "dpo-named"):
        role = "teacher" if case == "distill" else "reference"
        changes[f"objective.{role}"] = save_tiny_model(tmp_path / role, "qwen3_5_moe")
    fast = _train(configs[case], tmp_path / "fast", **changes)
    _assert_same_run(fast, _train(configs[case], tmp_path / "plain", **changes, fast_path=False))


@pytest.mark.launches
def test_each_engine_has_the_curve_of_one_process(configs, plain, request, tmp_path, monkeypatch):
    # The first three compare the reference under each engine that has its own way to write a starting adapter.
    cases = [("dpo-lora", "zero2"), ("sampled", "fsdp"), ("sampled", "zero3")]
    cases += [("kto-full", "ddp"), ("distill", "fsdp"), ("distill", "zero3"), ("dpo-named", "fsdp")]
    if request.config.getoption("--exhaustive"):
        cases += [("dpo-lora", "ddp"), ("dpo-lora", "fsdp"), ("dpo-lora", "zero3")]
        cases += [("kto-full", "zero3"), ("kto-lora", "fsdp"), ("dpo-full", "zero2")]
    monkeypatch.setattr(SFTConfig, "CODE", sampling.CODE)
    folders = {each: tmp_path / "-".join(each) for each in cases}
    first_epoch = {"max_duration": "1ep", "device_train_microbatch_size": 2}
    jobs = [
        {**configs[case], **ENGINES[name], **first_epoch, "save_folder": folders[case, name]} for case, name in cases
    ]
    train_on_ranks(2, jobs, tmp_path, script="train_on_own_samples.py")
    for (case, _), folder in folders.items():
        _assert_same_run(_train(configs[case], folder, autoresume=True), plain(case))


@pytest.mark.parametrize("case", ["dpo-lora", "kto-full", "distill"])
def test_fp16_is_near_fp32(configs, plain, case, tmp_path):
    run = _train(configs[case], tmp_path, precision="amp_fp16", max_duration="2ba")
    for ours, theirs in zip(steps_of(run), steps_of(plain(case)), strict=False):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=0.02)


def test_dpo_agrees_with_stock_models(configs, plain, files, llama):
    run = plain("dpo-full")
    config = changed(configs["dpo-full"], {"objective": {"name": "dpo", "reference": llama}, MODEL: str(run / "final")})
    first = evaluations_of(_train(config, run.with_name("again"), eval_first=True, max_duration="1ba"))[0]
    assert first["loss"] == pytest.approx(
        stock_dpo_loss(load(run / "final"), load(llama), llama, files["pairs"]), rel=1e-4
    )
    assert first["reward_accuracy"] > 0.7


def test_ktos_baseline_is_that_of_the_global_batch(configs, files, llama, tmp_path):
    changes = {"objective": {"name": "kto", "reference": files["teacher"]}, "train_loader.dataset.shuffle": False}
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(llama), make_rated(11)[:5]
    baselines = []
    # The baseline is floored at 0, so it is tried with the two models in both roles.
    for policy, reference in ((llama, files["teacher"]), (files["teacher"], llama)):
        changes |= {MODEL: policy, "objective.reference": reference, "device_train_microbatch_size": 2}
        run = _train(configs["kto-full"], tmp_path / str(len(baselines)), **changes, max_duration="1ba")
        models = load(policy), load(reference), tokenizer
        crossed = [stock_log_ratio(*models, row["prompt"], rows[n - 1]["completion"]) for n, row in enumerate(rows)]
        baselines.append(max(0, sum(crossed) / 5))
        gaps = [stock_log_ratio(*models, row["prompt"], row["completion"]) - baselines[-1] for row in rows]
        losses = [1 - (0.1 * (gap if row["label"] else -gap)).sigmoid() for gap, row in zip(gaps, rows, strict=True)]
        assert steps_of(run)[0]["loss"] == pytest.approx(sum(losses).item() / 5, rel=1e-4)
    assert max(baselines) > 0.1


def test_distillation_agrees_with_stock_models(configs, files, llama, tmp_path):
    rows = [{"prompt": pair["prompt"], "response": pair["chosen"]} for pair in make_pairs(5)]
    changes = {PATH: write_jsonl(tmp_path / "rows.jsonl", rows), "objective.alpha": 0.7, "max_duration": "1ba"}
    (line,) = steps_of(_train(configs["distill"], tmp_path / "run", **changes))
    tokenizer, student, teacher, losses = make_tokenizer(), load(llama), load(files["teacher"]), []
    for row in rows:
        (ours, ids), (theirs, _) = (stock_logits(each, tokenizer, *row.values()) for each in (student, teacher))
        wanted, found = (theirs[:, : ours.shape[1]] / 2).softmax(1), (ours / 2).softmax(1)
        divergences = (wanted * (wanted / found).log()).sum(1)
        losses += 0.3 * torch.nn.functional.cross_entropy(ours, ids, reduction="none") + 0.7 * 4 * divergences
    assert line["loss"] == pytest.approx(sum(losses).item() / len(losses), rel=1e-5)
    assert line["reference_tokens"] == line["computed_tokens"]


def test_a_plan_does_not_keep_the_student_in_memory(configs, tmp_path, monkeypatch):
    """After a damaged checkpoint, a run loads its model again."""
    kept = []
    monkeypatch.setattr(Loop, "run", lambda loop, *_: kept.extend([loop._plan, weakref.ref(loop._engine)]))
    monkeypatch.setattr(job, "summary", lambda *_: "")
    _train(configs["distill"], tmp_path, eval_loader=None)
    gc.collect()
    assert kept[1]() is None


def test_distillation_reads_chunks_with_a_teacher_that_cannot_pack(configs, tmp_path):
    write_chunks(tmp_path / "chunks/a", make_documents(20), [1, 1])
    loader = {"name": "chunked", "dataset": {"root_dir": str(tmp_path / "chunks"), "sources": {"a": 1}}}
    teacher = make_model(tmp_path / "teacher", "gpt_neo", attention_types=[[["global"], 2]])
    changes = {"train_loader": loader, "max_seq_len": 64, "max_duration": "2ba", "objective.teacher": teacher}
    runs = [_train(configs["distill"], tmp_path / str(fast), **changes, fast_path=fast) for fast in (True, False)]
    _assert_same_run(*runs)


def test_a_4_bit_model_learns_preferences_and_teaches(configs, tmp_path):
    pytest.importorskip("bitsandbytes")
    model = make_model(tmp_path / "model", hidden_size=64, intermediate_size=64)
    steps = steps_of(_train(configs["dpo-lora"], tmp_path / "qlora", **{MODEL: model, "model.load_in_4bit": True}))
    assert steps[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert steps[-1]["loss"] < 0.65
    teacher = {"pretrained_model_name_or_path": model, "load_in_4bit": True}
    run = _train(
        configs["distill"], tmp_path / "student", **{MODEL: model, "objective.teacher": teacher}, max_duration="1ba"
    )
    assert 1e-6 < steps_of(run)[0]["kl_divergence"] < 0.05


@pytest.mark.parametrize("way", ["adapter", "checkpoint"])
def test_the_reference_is_the_adapter_that_the_run_started_from(configs, config, files, llama, way, tmp_path):
    supervised = _train(config, tmp_path / "sft", **{"model.peft_config": LORA})
    start = {"load_path": str(supervised), "load_weights_only": True}
    if way == "adapter":
        start = {"model.pretrained_lora_id_or_path": str(supervised / "final"), "model.peft_config": None}
    _train(configs["dpo-lora"], tmp_path / "run", **start, max_duration="1ep")
    run = _train(configs["dpo-lora"], tmp_path / "run", **start, autoresume=True)
    assert steps_of(run)[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    policy, reference = (peft.AutoPeftModelForCausalLM.from_pretrained(each / "final") for each in (run, supervised))
    expected = stock_dpo_loss(policy, reference, llama, files["pairs"])
    assert evaluations_of(run)[-1]["loss"] == pytest.approx(expected, rel=1e-4)

    compared = json.loads(invoke("eval", run, "--json", "--max-new-tokens", 2).stdout)
    assert (compared["base"]["loss"], compared["tuned"]["loss"]) == pytest.approx((math.log(2), expected), rel=1e-4)
    assert compared["tuned"]["preference_accuracy"] >= compared["base"]["preference_accuracy"]
    assert compared["rows"][0]["reference"] == make_pairs(11)[0]["chosen"]

    _train(config, supervised, **{"model.peft_config": LORA}, seed=3, save_overwrite=True)
    shutil.rmtree(run / "starting-checkpoint", ignore_errors=True)
    with pytest.raises(CheckpointError, match="the teacher or the reference"):
        _train(configs["dpo-lora"], run, **start, autoresume=True, max_duration="3ep")
    refusal = "no longer has the weights" if way == "adapter" else "reference model is the checkpoint at"
    assert refusal in invoke("eval", run, "--max-new-tokens", 1, status=2).stderr


def test_a_run_without_a_reference_keeps_its_start_as_the_base_of_eval(configs, config, tmp_path):
    supervised = _train(config, tmp_path / "sft")
    run = _train(configs["simpo"], tmp_path / "run", load_path=str(supervised), load_weights_only=True)
    before = llmfoundry.evaluate(run, max_new_tokens=1)[0]["base"]["loss"]
    shutil.rmtree(supervised)
    assert llmfoundry.evaluate(run, max_new_tokens=1)[0]["base"]["loss"] == before


def test_dropout_is_off(configs, tmp_path, capsys):
    model = make_model(tmp_path / "model", "gpt2", attn_pdrop=0.3, embd_pdrop=0.3, resid_pdrop=0.3)
    run = _train(configs["dpo-lora"], tmp_path / "run", **{MODEL: model, "model.peft_config.lora_dropout": 0.3})
    assert steps_of(run)[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert "lora_dropout has no effect" in capsys.readouterr().err


def test_a_full_runs_reference_scores_are_computed_once_and_survive_a_kill(configs, plain, tmp_path, monkeypatch):
    add, calls = ReferenceScores.add, []

    def killed_at_the_second_step(*arguments):
        calls.append(len(calls))
        if len(calls) == 2:
            raise KeyboardInterrupt
        add(*arguments)

    monkeypatch.setattr(ReferenceScores, "add", killed_at_the_second_step)
    with pytest.raises(KeyboardInterrupt):
        _train(configs["dpo-full"], tmp_path)
    (file,) = (tmp_path / "reference-scores").iterdir()
    file.write_bytes(file.read_bytes() + b"torn")
    run = _train(configs["dpo-full"], tmp_path)
    _assert_same_run(run, plain("dpo-full"))
    assert [line["reference_tokens"] > 0 for line in steps_of(run)] == [False, True, True, False, False, False]


@pytest.mark.parametrize("change", ["model", "template"])
def test_stored_scores_do_not_outlive_a_change(configs, plain, files, change, tmp_path):
    run = shutil.copytree(plain("dpo-full"), tmp_path / "run")
    changes = {MODEL: files["teacher"]} if change == "model" else {"train_loader.dataset.system_prompt": "the cat"}
    _train(configs["dpo-full"], run, **changes, objective="dpo", save_overwrite=True, max_duration="1ba")
    assert steps_of(run)[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_a_teacher_that_cannot_teach_is_refused_before_the_weights_load(configs, tmp_path):
    tokenizer = make_tokenizer()
    other = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.train_new_from_iterator(["a b"], 300).backend_tokenizer, eos_token="<eos>"
    )
    teachers = {
        "its tokenizer is not the run's": make_model(tmp_path / "other", tokenizer=other),
        "Set max_seq_len": make_model(tmp_path / "short", max_position_embeddings=64),
    }
    for words, teacher in teachers.items():
        (tmp_path / teacher / "model.safetensors").write_bytes(b"")
        with pytest.raises(ConfigError, match=words):
            _train(configs["distill"], tmp_path / "run", max_seq_len=128, **{"objective.teacher": teacher})


@pytest.mark.parametrize("case", ["kto-lora", "distill"])
def test_a_run_can_be_used(plain, case, tmp_path):
    run = plain(case)
    compared = json.loads(invoke("eval", run, "--json", "--max-new-tokens", 2).stdout)
    assert compared["tuned"]["loss"] == pytest.approx(evaluations_of(run)[-1]["loss"], rel=1e-4)
    invoke("generate", run, "--prompt", "the cat", "--max-new-tokens", 2)
    invoke("export", run, "--format", "merged", "--out", tmp_path / "merged")
    assert type(load(tmp_path / "merged")) is transformers.LlamaForCausalLM
    invoke("report", run, "--out", tmp_path / "report.html")
    assert ("Reward margin" in (tmp_path / "report.html").read_text()) == (case == "kto-lora")


def _plan(config, **changes):
    return make_plan(load_config(changed(config, changes)), planned_world(1), datetime.date.today(), Findings())


def test_a_run_is_reported_and_described_after_its_teacher_has_moved(configs, files, tmp_path):
    teacher = shutil.copytree(files["teacher"], tmp_path / "large-model")
    folder = _train(configs["distill"], tmp_path / "run", **{"objective.teacher": str(teacher)}, max_duration="4ba")
    shutil.rmtree(teacher)
    with opened_run(folder) as run:
        *usual, last = steps_of(folder)
        (spike,) = find_spikes(run, [*usual, {**last, "loss": 1000.0}], with_text=True)
        card = model_card(run, "")
    assert {text[:12] for _, text in spike.examples} == {'{"messages":'}
    assert [each in card for each in ("name: distill", "teacher: large-model", str(tmp_path))] == [True, True, False]
    invoke("export", folder, "--format", "merged", "--out", tmp_path / "merged")


def test_an_adapter_from_the_hub_is_part_of_the_references_digest(configs, plain, monkeypatch):
    task, digests = _plan(configs["dpo-lora"]).task, set()
    task.config = task.config.with_changes({"model.pretrained_lora_id_or_path": "someone/adapter"})
    for file in [plain(case) / "final/adapter_model.safetensors" for case in ("dpo-lora", "orpo")]:
        monkeypatch.setattr(transformers.utils.hub, "cached_file", lambda *_, file=file: str(file))
        digests.add(reference_digest(task))
    assert len(digests) == 2


@pytest.mark.parametrize(
    ("kind", "rates"),
    [
        ("opt", {"layerdrop": 0.9, "ffn_dim": 16, "word_embed_proj_dim": 16}),
        ("falcon", {"hidden_dropout": 0.5, "attention_dropout": 0.5, "parallel_attn": False}),
        ("mixtral", {"router_jitter_noise": 0.5, "intermediate_size": 16, "num_key_value_heads": 2}),
    ],
)
def test_no_other_noise_tells_a_training_pass_from_the_references(kind, rates):
    shape = {"vocab_size": 16, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **shape, **rates))
    ids = torch.arange(2, 10)[None]
    expected = model.eval()(ids).logits
    disable_dropout(model)
    torch.testing.assert_close(model.train()(ids).logits, expected)
    assert rates.items() <= model.config.to_dict().items()


@pytest.mark.parametrize("case", ["dpo-lora", "dpo-named"])
def test_a_references_pass_that_runs_out_of_memory_is_repeated_in_smaller_parts(
    configs, plain, case, tmp_path, monkeypatch
):
    reference, evaluate, most_sequences = plain(case), Engine.evaluate, 2

    def short_of_memory(engine, batch, sequences):
        if len(batch.labels.counts) > most_sequences:
            raise torch.OutOfMemoryError
        return evaluate(engine, batch, sequences)

    monkeypatch.setattr(Engine, "evaluate", short_of_memory)
    # Collecting the garbage of a whole test session is slow.
    monkeypatch.setattr(out_of_memory, "clear_device_cache", lambda **_: None)
    _assert_same_run(_train(configs[case], tmp_path / "fits"), reference)
    most_sequences = 1
    with pytest.raises(OutOfMemoryError, match="Lower max_seq_len"):
        _train(configs[case], tmp_path / "does-not")


def test_the_dry_run_tries_the_pair_that_computes_the_most(configs, tmp_path):
    rows = [
        {"prompt": "cat " * 32, "chosen": "red", "rejected": "blue"},
        {"prompt": "cat", "chosen": "red " * 25, "rejected": "blue " * 25},
    ]
    plan = _plan(configs["simpo"], **{PATH: write_jsonl(tmp_path / "rows.jsonl", rows)})
    assert plan.data.longest.line == 2


def test_the_advice_on_memory_counts_the_teacher_and_the_named_reference(configs, monkeypatch):
    def advice(plan, capacity):
        monkeypatch.setattr(remedies, "device_capacity", lambda device: capacity)
        with pytest.raises(OutOfMemoryError) as caught:
            remedies.check_memory(plan)
        return str(caught.value)

    plan = _plan(configs["distill"])
    assert "objective.teacher.load_in_4bit" in advice(plan, estimate_memory(plan).model - 1)
    assert "peft_config" not in advice(plan, plan.frozen_bytes + 1)
    plan = _plan(configs["dpo-named"])
    assert "objective.reference" in advice(plan, plan.frozen_bytes - 1)
