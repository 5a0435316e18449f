"""One evaluation during training, with the loss and greedy replies, beside TRL followed by `generate`."""

import os
import shutil
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any
from unittest import mock

import typer

from benchmarks import made_up
from benchmarks.contenders import Job, marked_tokenizer
from benchmarks.measuring import MODEL, Figures, Runs, Table, timed

# The rows, the most tokens in a reply, and the size of TRL's batches. It takes over a second for a row of intents.
_WORKLOADS = {"math": (64, 128, 32), "intents": (8, 24, 4)}
_TRL_LOSS_SIZES = 1, 4
# A few steps teach the model to answer in the manner of the data, and to stop.
_STEPS, _BATCH_SIZE, _RATE = 4, 8, 1e-3


@dataclass(frozen=True)
class Evaluation:
    job: Job
    file: Path
    new_tokens: int
    run: Path


def main(
    data: Annotated[Path | None, typer.Argument(help="Has math.jsonl and intents.jsonl.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="A workload's name.")] = None,
    runs: Runs = 3,
    rows: Annotated[int | None, typer.Option(help="By default 64 of math, and 8 of intents.")] = None,
    trl_size: Annotated[list[int] | None, typer.Option(help="The batch sizes that TRL generates with.")] = None,
    precision: Annotated[str, typer.Option(help="auto, fp32 or amp_bf16.")] = "auto",
) -> None:
    table, notes = Table(f"An evaluation with replies, of rows from {data or 'made-up chats'}", runs), []
    with tempfile.TemporaryDirectory() as folder:
        for name in only or _WORKLOADS:
            (count, new_tokens, size), file = _WORKLOADS[name], made_up.workload(name, data, Path(folder))
            training = Path(folder, f"{name}-train.jsonl")
            training.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[: _STEPS * _BATCH_SIZE]))
            job = Job(training, steps=_STEPS, batch_size=_BATCH_SIZE, precision=precision)
            held_out = made_up.last_rows(file, rows or count, Path(folder))
            evaluation = Evaluation(job, held_out, new_tokens, Path(folder, f"{name}-run"))
            title = f"{name}, {rows or count} rows of up to {new_tokens} tokens"
            notes.append(_race(table, title, evaluation, trl_size or [size]))
    print("", *notes, sep="\n")


def ours(evaluation: Evaluation) -> Figures:
    import llmfoundry
    from llmfoundry.training.evaluate import Evaluator

    config = evaluation.job.config() | {
        "optimizer": {"lr": _RATE},
        "eval_loader": {"dataset": {"path": str(evaluation.file)}},
        "eval_interval": f"{_STEPS}ba",
        "metrics": ["exact_match"],
        "task": {"max_new_tokens": evaluation.new_tokens},
        "save_folder": str(evaluation.run),
    }
    last: Figures = {}

    def timing(evaluator: Evaluator, *arguments: Any, evaluate: Any = Evaluator.evaluate, **others: Any) -> Any:
        started = time.perf_counter()
        figures, predictions = found = evaluate(evaluator, *arguments, **others)
        last.update(seconds=time.perf_counter() - started, loss=[figures["loss"]])
        last.update(replies=[each["prediction"] for each in predictions])
        return found

    shutil.rmtree(evaluation.run, ignore_errors=True)
    # The evaluation's dry run is no part of its time, and generates for as many steps.
    with mock.patch.multiple(Evaluator, evaluate=timing, dry_run=mock.Mock(return_value={"loss": 0.0})):
        llmfoundry.train(config)
    return last


def trl_trainer(evaluation: Evaluation, size: int) -> Figures:
    """Evaluates the adapter that `ours` has trained. `size` is the batch size of the generation."""
    # transformers imports DeepSpeed, which would otherwise print its choice among the tables.
    os.environ["DS_ACCELERATOR"] = "cpu"
    import datasets
    import peft
    import torch
    import transformers
    import trl

    datasets.disable_progress_bars()
    dtype = torch.bfloat16 if evaluation.job.is_bf16 else torch.float32
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, use_kernels=False)
    model = peft.PeftModel.from_pretrained(base, evaluation.run / "final", is_trainable=True)
    tokenizer, rows = marked_tokenizer(), datasets.Dataset.from_json(str(evaluation.file))
    chats = list(rows["messages"])
    replies: dict[int, str] = {}

    def generate() -> None:
        prompts = tokenizer.apply_chat_template([each[:-1] for each in chats], add_generation_prompt=True)["input_ids"]
        order = sorted(range(len(chats)), key=lambda number: len(prompts[number]))
        for numbers in (order[start : start + size] for start in range(0, len(order), size)):
            inputs = tokenizer.pad({"input_ids": [prompts[each] for each in numbers]}, padding_side="left")
            inputs = inputs.convert_to_tensors("pt").to(model.device)
            with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
                written = model.generate(
                    **inputs, max_new_tokens=evaluation.new_tokens, do_sample=False, use_cache=True
                )
            texts = tokenizer.batch_decode(written[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
            replies.update(zip(numbers, texts, strict=True))

    losses: list[tuple[float, int]] = []

    class Trainer(trl.SFTTrainer):
        """TRL logs the mean of its batches' losses. To compare with ours, they are weighted by their labels."""

        def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **others: Any) -> Any:
            labels, found = (
                int((inputs["labels"] >= 0).sum()),
                super().prediction_step(model, inputs, *arguments, **others),
            )
            losses.append((float(found[0]), labels))
            return found

    device = {"use_cpu": not torch.cuda.is_available(), "bf16": dtype == torch.bfloat16}
    options = {"assistant_only_loss": True, "max_length": None, **device}
    settings = trl.SFTConfig(str(evaluation.run / "trl"), disable_tqdm=True, **options)
    by_length = rows.select(sorted(range(len(chats)), key=lambda number: len(str(chats[number]))))
    trainer = Trainer(model, settings, train_dataset=rows, eval_dataset=by_length, processing_class=tokenizer)
    trainer.remove_callback(transformers.PrinterCallback)

    def seconds_of_a_trial(size: int) -> float:
        settings.per_device_eval_batch_size = size
        return timed(lambda: trainer.evaluate(trainer.eval_dataset.take(max(_TRL_LOSS_SIZES))))

    trainer.evaluate(trainer.eval_dataset.take(1))  # This warms it up, as our dry run does.
    settings.per_device_eval_batch_size = min(_TRL_LOSS_SIZES, key=seconds_of_a_trial)
    losses.clear()
    of_loss = trainer.evaluate()["eval_runtime"]
    times = {"seconds": of_loss + timed(generate), "loss_seconds": of_loss}
    return {
        **times,
        "loss": [fmean(*zip(*losses, strict=True))],
        "replies": [replies[each] for each in sorted(replies)],
    }


def _race(table: Table, name: str, evaluation: Evaluation, sizes: list[int]) -> str:
    """Returns a sentence on how far the replies agree."""
    peers = {f"TRL, {size} replies at a time": partial(trl_trainer, evaluation, size) for size in sizes}
    own, peer = table.race(name, partial(ours, evaluation), peers, tolerance=0.02 if evaluation.job.is_bf16 else 1e-3)
    equal = sum(map(str.__eq__, own["replies"], peer["replies"]))
    return f"{name}: {equal} replies are equal. TRL's loss takes {peer['loss_seconds']:.1f} s."


if __name__ == "__main__":
    typer.run(main)
