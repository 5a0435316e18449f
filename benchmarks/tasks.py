"""Steady steps of the tasks with heads and of translation, beside transformers' Trainer at its best settings.

The Trainer has fused AdamW, our precision, and batches that its own sampler has grouped by length over the whole data
set. We get the same rows in random batches. Both then take a few steps on one batch without dropout, for the losses.
"""

import csv
import json
import tempfile
import time
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.measuring import Figures, Runs, Table

BATCH_SIZE, LR, WARM_UP, COMPARED_STEPS = 16, 1e-4, 2, 3
_ENCODER = "distilbert/distilbert-base-uncased"
_DROPOUTS = "dropout", "attention_dropout", "seq_classif_dropout", "dropout_rate"

Row = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    task: dict[str, Any]
    model: str
    auto_class: str
    collator: str
    steps: int


WORKLOADS = {
    "banking77": Workload({"name": "text-classification"}, _ENCODER, "SequenceClassification", "WithPadding", 16),
    "wnut17": Workload({"name": "token-classification"}, _ENCODER, "TokenClassification", "ForTokenClassification", 12),
    "multi30k": Workload(
        {"name": "translation", "source_lang": "en", "target_lang": "de"},
        "google-t5/t5-small",
        "Seq2SeqLM",
        "ForSeq2Seq",
        10,
    ),
}


@dataclass(frozen=True)
class Job:
    workload: Workload
    folder: Path
    """Holds the model with its head, so that all contenders start from the same weights."""

    rows: list[Row]
    features: list[Row]
    """The same rows as the Trainer takes them."""

    precision: str
    no_dropout: dict[str, float]


def ours(job: Job, **settings: Any) -> Figures:
    import llmfoundry

    def train(rows: list[Row], steps: int, overrides: dict[str, float]) -> list[Row]:
        lines: list[Row] = []
        with tempfile.TemporaryDirectory() as scratch:
            (file := Path(scratch, "rows.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in rows))
            config = {
                "task": job.workload.task,
                "model": {"pretrained_model_name_or_path": str(job.folder), "config_overrides": overrides},
                "train_loader": {"dataset": {"path": str(file)}},
                "max_duration": f"{steps}ba",
                "global_train_batch_size": BATCH_SIZE,
                "precision": job.precision,
                "optimizer": {"lr": LR},
                "scheduler": {"name": "constant_with_warmup", "t_warmup": "0ba"},
                "save_folder": f"{scratch}/run",
                "save_num_checkpoints_to_keep": 0,
            }
            llmfoundry.train(config | settings, callback=lines.append)
        return lines

    timed = train(job.rows, WARM_UP + job.workload.steps, {})[WARM_UP:]
    compared = train(job.rows[-BATCH_SIZE:], COMPARED_STEPS, job.no_dropout)
    return {"seconds": sum(line["seconds"] for line in timed), "loss": [line["loss"] for line in compared]}


def trainer(job: Job) -> Figures:
    import transformers

    ends: list[float] = []

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    def train(features: list[Row], overrides: dict[str, float], **settings: Any) -> list[Row]:
        model = _auto_class(job.workload).from_pretrained(job.folder, **overrides)
        tokenizer = transformers.AutoTokenizer.from_pretrained(job.folder)
        collator = getattr(transformers, f"DataCollator{job.workload.collator}")(tokenizer)
        arguments = transformers.TrainingArguments(
            str(job.folder / "trainer"),
            num_train_epochs=1,
            per_device_train_batch_size=BATCH_SIZE,
            train_sampling_strategy="sequential",
            optim="adamw_torch_fused",
            learning_rate=LR,
            lr_scheduler_type="constant",
            bf16=job.precision == "amp_bf16",
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
            **settings,
        )
        (peer := transformers.Trainer(model, arguments, collator, features, callbacks=[Timer()])).train()
        return peer.state.log_history

    train(job.features[: WARM_UP * BATCH_SIZE] + job.features, {})
    seconds = ends[-1] - ends[WARM_UP - 1]
    compared = train(job.features[-BATCH_SIZE:] * COMPARED_STEPS, job.no_dropout, logging_steps=1)
    return {"seconds": seconds, "loss": [line["loss"] for line in compared if "loss" in line]}


def prepare(data: Path, name: str, folder: Path, precision: str) -> Job:
    import torch
    import transformers
    from transformers.trainer_pt_utils import get_length_grouped_indices

    from llmfoundry.engines.precision import choose_precision

    workload, rows = WORKLOADS[name], _rows(data / name)
    labels = sorted({label for row in rows for label in row.get("tags", [row.get("label")]) if label})
    head = {"id2label": dict(enumerate(labels))} if labels else {}
    transformers.set_seed(0)
    model = _auto_class(workload).from_pretrained(workload.model, **head)
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model)
    for part in (model, tokenizer):
        part.save_pretrained(folder)

    lengths = [*map(len, _tokenized(tokenizer, rows)["input_ids"])]
    order = get_length_grouped_indices(lengths, BATCH_SIZE)
    batches = [order[start:stop] for start, stop in pairwise(range(0, len(order), BATCH_SIZE))]
    # The batches are taken evenly from all lengths, and the longest comes first, as it does in the Trainer.
    batches.sort(key=lambda batch: -max(lengths[each] for each in batch))
    middles = ((2 * step + 1) * len(batches) // (2 * workload.steps) for step in range(workload.steps))
    rows = [rows[each] for middle in middles for each in batches[middle]]
    return Job(
        replace(workload, task=workload.task | {"labels": labels}) if labels else workload,
        folder,
        rows,
        [_features(tokenizer, row, labels) for row in rows],
        choose_precision(precision, torch.device("cpu")),
        {key: 0.0 for key in _DROPOUTS if hasattr(model.config, key)},
    )


def _auto_class(workload: Workload) -> Any:
    import transformers

    return getattr(transformers, f"AutoModelFor{workload.auto_class}")


def _rows(folder: Path) -> list[Row]:
    if folder.name == "banking77":
        with (folder / "train.csv").open(newline="") as file:
            return [{"text": row["text"], "label": row["category"].lower()} for row in csv.DictReader(file)]
    if folder.name == "wnut17":
        rows = map(json.loads, (folder / "train.jsonl").read_text().splitlines())
        return [{"tokens": row["tokens"], "tags": row["ner_tags"]} for row in rows]
    sides = ((folder / f"train.{language}").read_text().splitlines() for language in ("en", "de"))
    return [{"en": english, "de": german} for english, german in zip(*sides, strict=True)]


def _tokenized(tokenizer: Any, rows: list[Row]) -> Any:
    if "en" in rows[0]:
        return tokenizer([f"translate English to German: {row['en']}" for row in rows])
    return tokenizer([row.get("tokens") or row["text"] for row in rows], is_split_into_words="tokens" in rows[0])


def _features(tokenizer: Any, row: Row, labels: list[str]) -> Row:
    encoded = _tokenized(tokenizer, [row])
    if "de" in row:
        wanted = tokenizer(text_target=row["de"])["input_ids"]
    elif "tags" in row:
        words = pairwise([None, *encoded.word_ids()])
        wanted = [-100 if word in (None, before) else labels.index(row["tags"][word]) for before, word in words]
    else:
        wanted = labels.index(row["label"])
    return {"input_ids": encoded["input_ids"][0], "labels": wanted}


def main(
    data: Path,
    only: Annotated[list[str] | None, typer.Option(help="A data set's name, or ort.")] = None,
    precision: str = "auto",
    runs: Runs = 3,
) -> None:
    """DATA has a folder for each data set. `--only ort` times ONNX Runtime as the peer, on Banking77 in fp32."""
    table = Table(f"Steps of {BATCH_SIZE} rows", runs)
    for name in only or WORKLOADS:
        with tempfile.TemporaryDirectory() as scratch:
            if name == "ort":
                job = prepare(data, "banking77", Path(scratch), "fp32")
                peers = {"ONNX Runtime": partial(ours, job, ort=True)}
            else:
                job = prepare(data, name, Path(scratch), precision)
                peers = {"Trainer": partial(trainer, job)}
            title = f"{name}, {job.workload.steps} steps in {job.precision}"
            table.race(title, partial(ours, job), peers, tolerance=1e-3 if job.precision == "fp32" else 2e-2)


if __name__ == "__main__":
    typer.run(main)
