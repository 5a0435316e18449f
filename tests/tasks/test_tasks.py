"""Each task learns, is the same on two ranks, and leaves a model that stock transformers loads."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.commands import previewed, train_on_ranks
from support.configs import ENGINES, LORA, changed
from support.data import read_jsonl, write_jsonl
from support.models import make_model
from support.runs import assert_same_curve, evaluations_of, ledger_of, steps_of
from support.tasks import ANIMALS, make_pretrained, make_task_rows

import llmfoundry
from llmfoundry.config.schema.task import TaskConfig
from llmfoundry.tasks.entities import entities_in
from llmfoundry.tasks.metrics import exact_and_f1
from llmfoundry.tasks.seq2seq import _set_languages
from llmfoundry.utils.exceptions import ConfigError

MODEL, DATASET = "model.pretrained_model_name_or_path", "train_loader.dataset"
# The model, the metric, and its best value.
TASKS = {
    "text-classification": ("bert", "accuracy", 1),
    "multi-label-classification": ("bert", "f1_micro", 1),
    "token-classification": ("bert", "f1", 1),
    "question-answering": ("bert", "exact", 100),
    "summarization": ("t5", "rougeL", 100),
    "translation": ("t5", "bleu", 100),
    "text-generation": ("llama", "exact", 100),
}
ON_TWO_RANKS = [
    *((task, "ddp", None) for task in ("multi-label-classification", "token-classification", "translation")),
    *((task, "zero3", None) for task in ("text-classification", "text-generation")),
    *((task, "fsdp", None) for task in ("translation", "text-generation")),
    *(("question-answering", engine, LORA) for engine in ("zero2", "fsdp")),
    ("summarization", "zero3", LORA),
    *((model, "zero3", None) for model in ("distilbert", "bart")),
    *((model, "fsdp", None) for model in ("modernbert", "marian")),
]
OTHER_MODELS = {
    "distilbert": "token-classification",
    "modernbert": "text-classification",
    "bart": "summarization",
    "marian": "summarization",
}


@pytest.fixture(scope="module")
def configs(llama, tmp_path_factory):
    """Nine rows are evaluated and five tested, which divides among neither ranks nor batches."""
    folder = tmp_path_factory.mktemp("tasks")
    models = {"bert": make_pretrained(folder / "bert"), "t5": make_pretrained(folder / "t5", "t5"), "llama": llama}
    sizes = {"train_loader": 241, "eval_loader": 9, "test_loader": 5}
    files = {key: write_jsonl(folder / f"{key}.jsonl", make_task_rows(n, seed=n)) for key, n in sizes.items()}
    configs = {}
    for task, (model, *_) in TASKS.items():
        dataset = {"columns": {"prompt": "text", "response": "label"}} if model == "llama" else {}
        options = {"prefix": ""} if model == "t5" else {}
        configs[task] = {
            "task": {"name": task, **options, **({} if model == "bert" else {"max_new_tokens": 9})},
            "model": {"pretrained_model_name_or_path": models[model]},
            **{key: {"dataset": {"path": file, **dataset}} for key, file in files.items()},
            # Contexts are then read in windows.
            "max_seq_len": 16 if task == "question-answering" else None,
            "global_train_batch_size": 8,
            "max_duration": "3ba",
            "optimizer": {"lr": 3e-3},
            "precision": "fp32",
            "ledger": True,
        }
    for model, task in OTHER_MODELS.items():
        configs[model] = changed(configs[task], {MODEL: make_pretrained(folder / model, model)})
    return configs


def _train(config, folder, **settings):
    return llmfoundry.train(changed(config, {"save_folder": str(folder), **settings}))


@pytest.fixture(scope="module")
def learned(configs, tmp_path_factory):
    settings = {"max_duration": "5ep", "eval_interval": "1dur"}
    return {task: _train(each, tmp_path_factory.mktemp("run"), **settings) for task, each in configs.items()}


@pytest.mark.parametrize("task", TASKS)
def test_it_learns_and_predicts_each_test_row(learned, task):
    (_, metric, best), run = TASKS[task], learned[task]
    assert run.metrics[f"test/{metric}"] >= 0.79 * best
    assert [(each["eval"], each["examples"]) for each in evaluations_of(run.folder)] == [("eval", 9), ("test", 5)]
    assert (metric in evaluations_of(run.folder)[0]) == (task != "text-generation")
    assert [each["line"] for each in read_jsonl(run.folder / "predictions.jsonl")] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("task", TASKS)
def test_micro_batches_and_a_resume_leave_the_curve_alone(configs, task, tmp_path):
    constant = {"scheduler": {"name": "constant_with_warmup", "t_warmup": "0ba"}, "test_loader": None}
    config = {**configs[task], **constant, "eval_interval": "2ba", "autoresume": True}
    _train(config, tmp_path / "cut", max_duration="2ba", device_train_microbatch_size=1)
    resumed = _train(config, tmp_path / "cut", device_train_microbatch_size=3, activation_checkpointing=True)
    assert_same_curve(resumed.folder, _train(config, tmp_path / "whole").folder)


def _brief(configs, task, lora):
    """Each generated token is a round of collectives."""
    few_tokens = {"task.max_new_tokens": 3} if "max_new_tokens" in configs[task]["task"] else {}
    # With the usual eps, Adam turns the rounding error of a gradient that should be zero into a full step.
    settings = {"model.peft_config": lora, "max_duration": "2ba", "optimizer.eps": 1e-4}
    return changed(configs[task], settings | few_tokens)


@pytest.fixture(scope="module")
def launched(configs, tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    jobs = [
        {**_brief(configs, task, lora), **ENGINES[engine], "save_folder": root / task / engine}
        for task, engine, lora in ON_TWO_RANKS
    ]
    train_on_ranks(2, jobs, root)
    return root


@pytest.mark.launches
@pytest.mark.parametrize(("task", "engine", "lora"), ON_TWO_RANKS)
def test_two_ranks_give_the_loss_metrics_and_model_of_one(launched, configs, task, engine, lora, tmp_path):
    run, alone = launched / task / engine, _train(_brief(configs, task, lora), tmp_path).folder
    assert_same_curve(run, alone)
    for ours, theirs in zip(evaluations_of(run), evaluations_of(alone), strict=True):
        assert ours.pop("eval") == theirs.pop("eval")
        assert ours == pytest.approx(theirs, rel=1e-4)
    ours, theirs = ([each["prediction"] for each in read_jsonl(f / "predictions.jsonl")] for f in (run, alone))
    assert ours == theirs
    ours, theirs = (sorted(file for file in (each / "final").rglob("*") if file.is_file()) for each in (run, alone))
    assert [file.relative_to(run) for file in ours] == [file.relative_to(alone) for file in theirs]
    for our_file, their_file in zip(ours, theirs, strict=True):
        if our_file.suffix == ".safetensors":
            # A step moves a weight by up to 3e-3.
            torch.testing.assert_close(load_file(our_file), load_file(their_file), atol=2e-5, rtol=0)
        elif our_file.name != "adapter_config.json":  # peft writes its target modules in no fixed order
            assert our_file.read_bytes() == their_file.read_bytes(), our_file.name


@pytest.mark.parametrize("lora", [None, {**LORA, "target_modules": "usual"}])
@pytest.mark.parametrize("model", ["bert", "distilbert", "gpt_bigcode", "olmo"])
def test_stock_transformers_gives_the_predictions_with_their_names(configs, model, lora, tmp_path):
    """The last is a decoder that peft's table does not have."""
    assert "olmo" not in peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    folder = (make_pretrained if "bert" in model else make_model)(tmp_path / "model", model)
    config = changed(configs["text-classification"], {MODEL: folder, "model.peft_config": lora})
    run = _train(config, tmp_path / "run").folder
    classify = transformers.pipeline("text-classification", str(run / "final"), device="cpu")
    assert tuple(classify.model.config.id2label.values()) == tuple(sorted(ANIMALS))
    for row, ours in zip(make_task_rows(5, seed=5), read_jsonl(run / "predictions.jsonl"), strict=True):
        assert classify(row["text"]) == [
            {"label": ours["prediction"], "score": pytest.approx(ours["probability"], abs=1e-5)}
        ]


def test_stock_transformers_has_the_losses_of_the_other_tasks(learned):
    rows = make_task_rows(5, seed=5)

    def loaded(task, kind):
        final = learned[task].folder / "final"
        model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(final)
        return model, transformers.AutoTokenizer.from_pretrained(final), learned[task].metrics["test/loss"]

    model, tokenizer, ours = loaded("translation", "Seq2SeqLM")
    texts = {"text": [row["source"] for row in rows], "text_target": [row["target"] for row in rows]}
    assert model(**tokenizer(**texts, padding=True, return_tensors="pt")).loss.item() == pytest.approx(ours, rel=1e-3)
    model, tokenizer, ours = loaded("multi-label-classification", "SequenceClassification")
    wanted = torch.tensor([[float(name in row["labels"]) for name in model.config.label2id] for row in rows])
    inputs = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    assert model(**inputs, labels=wanted).loss.item() == pytest.approx(ours, rel=1e-3)
    assert set(loaded("token-classification", "TokenClassification")[0].config.label2id) == {"O", "B-pet", "I-pet"}


@pytest.mark.parametrize("task", ["token-classification", "multi-label-classification"])
def test_the_curve_is_that_of_a_plain_loop_over_the_stock_loss(configs, task, tmp_path):
    start = str(_train(configs[task], tmp_path / "start").folder / "final")
    constant = {"name": "constant_with_warmup", "t_warmup": "0ba"}
    config = changed(configs[task], {MODEL: start, "scheduler": constant, f"{DATASET}.shuffle": False})
    rows = [{key: row[key] for key in ("input_ids", "labels")} for row in previewed(config, tmp_path)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(start)
    if task == "token-classification":
        model = transformers.AutoModelForTokenClassification.from_pretrained(start)
        collate = transformers.DataCollatorForTokenClassification(tokenizer)
    else:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(start)
        collate = transformers.DataCollatorWithPadding(tokenizer)
        rows = [row | {"labels": [float(n in row["labels"]) for n in range(model.num_labels)]} for row in rows]
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0)
    steps = steps_of(_train(config, tmp_path / "run", max_duration="6ba").folder)
    for first, step in zip(range(0, 48, 8), steps, strict=True):
        (loss := model(**collate(rows[first : first + 8])).loss).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert (step["loss"], step["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-3)
        optimizer.step()
        optimizer.zero_grad()


def test_a_tag_is_learned_on_a_words_first_token_and_an_answer_in_the_windows_that_hold_it(configs, tmp_path):
    text = "the mat " * 6 + "dogs sat"
    answers = {"text": ["dogs"], "answer_start": [48]}
    row = {"tokens": ["dogs", "sat"], "tags": ["B-pet", "O"], "question": "the", "context": text, "answers": answers}
    settings = {f"{DATASET}.path": write_jsonl(tmp_path / "a.jsonl", [row]), "eval_loader": None, "test_loader": None}
    (tagged,) = previewed(changed(configs["token-classification"], settings), tmp_path)
    assert tagged["labels"] == [-100, 0, -100, 1, -100]
    first, second = previewed(changed(configs["question-answering"], settings), tmp_path)
    start, end = second["labels"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        configs["question-answering"]["model"]["pretrained_model_name_or_path"]
    )
    assert (first["labels"], tokenizer.decode(second["input_ids"][start : end + 1])) == ([0, 0], "dogs")


def test_windows_cover_a_long_context_whatever_head_the_model_had(configs, tmp_path):
    context = "the mat " * 300 + "dog"
    row = {"question": "the", "context": context, "answers": {"text": ["dog"], "answer_start": [2400]}}
    model = make_pretrained(tmp_path / "model", "bert", transformers.AutoModelForSequenceClassification, num_labels=5)
    settings = {MODEL: model, f"{DATASET}.path": write_jsonl(tmp_path / "a.jsonl", [row]), "max_seq_len": 64}
    config = changed(configs["question-answering"], {**settings, "max_duration": "1ba"})
    # 601 tokens, 60 to a window, and each window 30 after the last.
    assert [each["labels"] for each in previewed(config, tmp_path)] == [[0, 0]] * 19 + [[33, 33]]
    assert "test/f1" in _train(config, tmp_path / "run").metrics


def test_a_decoder_with_another_padding_id_reads_its_own_last_token(configs, tmp_path):
    config = changed(configs["text-classification"], {MODEL: make_model(tmp_path / "model", pad_token_id=9)})
    alone = _train(config, tmp_path / "alone", device_train_microbatch_size=1)
    assert_same_curve(_train(config, tmp_path / "padded").folder, alone.folder)


def test_a_t5_with_its_own_head_is_sharded_and_layer_drop_is_refused_there(configs, tmp_path):
    folder = make_pretrained(tmp_path / "t5", "t5", tie_word_embeddings=False)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.save_pretrained(folder)
    config = changed(_brief(configs, "translation", None), {MODEL: folder})
    sharded = _train({**config, **ENGINES["fsdp"]}, tmp_path / "sharded")
    assert_same_curve(sharded.folder, _train(config, tmp_path / "whole").folder)
    settings = json.loads((tmp_path / "t5/config.json").read_text())
    (tmp_path / "t5/config.json").write_text(json.dumps({**settings, "encoder_layerdrop": 0.1}))
    (error,) = llmfoundry.validate({**config, **ENGINES["fsdp"]})["errors"]
    assert "Set encoder_layerdrop to 0" in error["message"]


def test_nothing_is_generated_for_a_text_that_is_trained_whole(configs, learned, tmp_path):
    """Of the two rows that have a reply, the model knows one. The text counts as neither right nor wrong."""
    trained = learned["text-generation"].folder
    known = next(each for each in read_jsonl(trained / "predictions.jsonl") if each["prediction"] == each["reference"])
    rows = [
        {"text": "the cat"},
        {"prompt": make_task_rows(5, seed=5)[known["line"] - 1]["text"], "response": known["reference"]},
        # With its new tokens, this prompt would pass the end of the model's context.
        {"prompt": "the " * 400, "response": "Hello world"},
    ]
    settings = {
        MODEL: str(trained / "final"),
        "test_loader": {"dataset": {"path": write_jsonl(tmp_path / "a.jsonl", rows)}},
        "task": {"max_new_tokens": 120},
        "optimizer.lr": 1e-9,
    }
    run = _train(configs["text-generation"], tmp_path / "run", **settings)
    whole, right, wrong = read_jsonl(run.folder / "predictions.jsonl")
    assert (whole["prediction"], whole["reference"]) == ("", "")
    assert (right["prediction"], wrong["reference"]) == (known["reference"], "Hello world")
    assert run.metrics["test/exact"] == 50


def test_carved_splits_are_a_seeded_shuffle_and_share_no_row(configs, tmp_path):
    settings = {f"{DATASET}.carve": {"validation": 0.1, "test": 0.1}, "eval_loader": None, "test_loader": None}
    run = _train(configs["text-classification"], tmp_path, **settings, max_duration="1ep").folder
    trained, tested = (
        {each["line"] for each in rows} for rows in (ledger_of(run), read_jsonl(run / "predictions.jsonl"))
    )
    assert [(each["eval"], each["examples"]) for each in evaluations_of(run)] == [("validation", 24), ("test", 24)]
    assert (len(trained), trained & tested, min(tested) < 60, max(tested) > 180) == (193, set(), True, True)


def test_half_precision_stays_near_fp32(configs, tmp_path):
    for task in ("question-answering", "translation"):
        runs = [_train(configs[task], tmp_path / task / each, precision=each).folder for each in ("32", "16", "bf16")]
        whole, *halves = ([step["loss"] for step in steps_of(run)] for run in runs)
        assert halves == [pytest.approx(whole, rel=0.03)] * 2


def test_a_multilingual_model_gets_its_language_codes():
    vocabulary = [(piece, 0.0) for piece in ("<s>", "<pad>", "</s>", "<unk>", "▁", "a")]
    languages = TaskConfig(name="translation", source_lang="en_XX", target_lang="de_DE")
    for kind, setting in (("MBart50", "forced_bos_token_id"), ("MBart", "decoder_start_token_id")):
        tokenizer = getattr(transformers, f"{kind}Tokenizer")(vocab=vocabulary)
        assert _set_languages(languages, tokenizer) == {setting: tokenizer.convert_tokens_to_ids("de_DE")}
        assert "en_XX" in tokenizer.convert_ids_to_tokens(tokenizer("a")["input_ids"])
        with pytest.raises(ConfigError, match="language codes"):
            _set_languages(languages.model_copy(update={"target_lang": "de"}), tokenizer)


def test_the_metrics_on_worked_examples():
    tags = ["B-a", "I-a", "B-a", "O", "I-a", "I-b", "I-b"]
    assert entities_in(tags) == [("a", 0, 1), ("a", 2, 2), ("a", 4, 4), ("b", 5, 6)]
    scores = exact_and_f1(["The Cat!", "red dog", ""], [["dog", "cat"], ["a dog"], []])
    assert scores == pytest.approx({"exact": 100 * 2 / 3, "f1": 100 * (1 + 2 / 3 + 1) / 3})
