"""`make bench`: time per step and peak memory, beside TRL's defaults and its best settings."""

import importlib.util
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Annotated, Any

import torch
import transformers
import typer

from benchmarks import made_up
from benchmarks.contenders import OPTIMIZATIONS, Job, ours, trl_trainer
from benchmarks.measuring import MODEL, Figures, measure, print_table, processor, timed

MADE_UP = {
    "orders": partial(made_up.chats, request=60, reply=100),
    "math": partial(made_up.chats, request=400, reply=600, exchanges=1),
    "intents": partial(made_up.chats, system=1700, request=100, reply=30, exchanges=1),
}
SHAPES = {
    "1b": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
DEFAULTS = "TRL, defaults"


def main(
    data: Annotated[Path | None, typer.Argument(help="Has math.jsonl, orders.jsonl and intents.jsonl.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="A workload's name, or 'optimizations'.")] = None,
    shape: Annotated[str, typer.Option(help="Of the random Llama on a GPU: 1b or 8b.")] = "1b",
    tokenizer: Annotated[str, typer.Option(help="A folder with SmolLM2's, for a GPU without a network.")] = MODEL,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        jobs = _jobs(data, Path(scratch), shape, tokenizer)
        hardware = torch.cuda.get_device_name() if jobs[0].on_gpu else processor()
        rate = _product_rate(jobs[0])
        print(f"{hardware}: {rate / 1e9:,.0f} GFLOP/s in matrix products. Data: {data or 'made up'}.")
        for job in (each for each in jobs if not only or each.name in only):
            _compare(job, rate)
        if not only or "optimizations" in only:
            _add_one_at_a_time(jobs[0])


def _jobs(data: Path | None, scratch: Path, shape: str, tokenizer: str) -> list[Job]:
    on_gpu = torch.cuda.is_available()
    texts = partial(made_up.documents, fewest_characters=7000 if on_gpu else 200, most=7500 if on_gpu else 600)
    orders, math, intents = (
        data / f"{name}.jsonl" if data else made_up.write_once(scratch / f"{name}.jsonl", rows, count=512)
        for name, rows in MADE_UP.items()
    )
    documents = made_up.write_once(scratch / "documents.jsonl", texts, count=512)
    if not on_gpu:
        # A step of TRL's takes minutes on intents.
        return [Job(orders, steps=5), Job(math), Job(intents, steps=2), Job(math, is_full=True), Job(documents)]
    job = partial(Job, steps=7, batch_size=64, model=_random_model(scratch / shape, shape, tokenizer), on_gpu=True)
    return [*map(job, (orders, math, intents, documents)), *[job(math, True), job(documents, True)] * (shape == "1b")]


def _random_model(folder: Path, shape: str, tokenizer: str) -> str:
    shared = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**SHAPES[shape], **shared, max_position_embeddings=8192)
    with torch.device("cuda"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    return str(folder)


def _peers(job: Job) -> Iterator[tuple[str, dict[str, Any]]]:
    if job.file.stem in MADE_UP and not job.is_full:
        yield DEFAULTS, {}
    has_liger = bool(importlib.util.find_spec("liger_kernel"))
    for size in (4, 16, 64) if job.on_gpu else (1, 4):
        tuned = {"gradient_checkpointing": False, "per_device_train_batch_size": size}
        yield f"TRL, {size} at a time", tuned
        if job.on_gpu:
            packed = {**tuned, "padding_free": True, "use_liger_kernel": has_liger}
            yield f"TRL, {size} packed" + " with Liger" * has_liger, packed


def _compare(job: Job, rate: float) -> None:
    own, results = [], {}
    for name, options in _peers(job):
        own.append(measure(ours, job))
        results[name] = measure(trl_trainer, job, options)
    seconds = [mean(of_step) for of_step in zip(*(each["seconds"] for each in own), strict=True)]
    results["llmfoundry"] = mine = {**max(own, key=lambda each: each["peak_gb"]), "seconds": seconds}
    limit, own_time = _operations(job, mine) / rate, _per_step(job, seconds)

    def cells(result: Figures) -> list[object]:
        if "loss" not in result:
            return ["out of memory", *[""] * 4]
        gap = max(abs(theirs / each - 1) for theirs, each in zip(result["loss"], mine["loss"], strict=True))
        agreement = f"{gap:.0e}" + " DIFFERENT" * (gap > (0.02 if job.on_gpu else 1e-3))
        time = _per_step(job, result["seconds"])
        return [time, f"{time / own_time:.1f}x", result["peak_gb"], f"{limit / time:.0%}", agreement]

    tokens, computed = (_per_step(job, mine[key]) for key in ("tokens", "computed_tokens"))
    print_table(
        f"{job.name}: {tokens:,.0f} tokens a step, {computed:,.0f} computed. Their matrix products alone take "
        f"{limit:.2f} s. The plan expects {mine['estimate_gb']:.2f} GB.",
        ["trainer", "s/step", "of ours", "peak (GB)", "of the limit", "losses differ by"],
        ([name, *cells(result)] for name, result in results.items()),
    )


def _add_one_at_a_time(job: Job) -> None:
    names = [name for name in OPTIMIZATIONS if name != ("allocator" if job.on_gpu else "compile")]
    rows = []
    for count, label in enumerate(["the stock path, 4 at a time", *(f"+ {name}" for name in names)]):
        result = measure(ours, job, names[count:])
        rows.append([label, _per_step(job, result["seconds"]), result["peak_gb"], f"{result['loss'][-1]:.5f}"])
    print_table(f"What each optimization buys on {job.name}", ["", "s/step", "peak (GB)", "last loss"], rows)


def _per_step(job: Job, values: list[float]) -> float:
    """The first step warms up, and on a GPU the first three."""
    return mean(values[3 if job.on_gpu else 1 :])


def _operations(job: Job, result: Figures) -> float:
    """Of the base model's linear layers in a step, for the tokens that have to be computed."""
    shape = transformers.AutoConfig.from_pretrained(job.model)
    attention = 2 * shape.head_dim * (shape.num_attention_heads + shape.num_key_value_heads)
    body = shape.num_hidden_layers * (attention + 3 * shape.intermediate_size)
    computed, labelled = (_per_step(job, result[key]) for key in ("computed_tokens", "labelled_tokens"))
    return (6 if job.is_full else 4) * shape.hidden_size * (body * computed + shape.vocab_size * labelled)


def _product_rate(job: Job) -> float:
    size, placing = (8192, {"device": "cuda", "dtype": torch.bfloat16}) if job.on_gpu else (1536, {})
    matrix = torch.randn(size, size, **placing)  # type: ignore[call-overload]
    return 2 * size**3 / min(timed(lambda: (matrix @ matrix)[0, 0].item()) for _ in range(20))


if __name__ == "__main__":
    typer.run(main)
