"""The training benchmark on one GPU, with random weights in the shapes of real models. It needs no network."""

import gc
import importlib
import importlib.util
import multiprocessing
import tempfile
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from sys import stderr
from typing import Any

import torch
import transformers

from benchmarks import made_up
from benchmarks.contenders import FOR_A_CPU, OPTIMIZATIONS, Job, ours, trl_trainer
from benchmarks.measuring import Figures
from benchmarks.tables import measure_flops, print_comparison, print_optimizations

_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES: dict[str, dict[str, Any]] = {
    # The shapes of Llama 3.2 1B and Qwen3-8B, and a tiny one for testing the benchmark itself.
    "1b": {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    | {**_HEADS, "vocab_size": 128256, "tie_word_embeddings": True},
    "8b": {"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
    | {**_HEADS, "vocab_size": 151936},
    "tiny": {"model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    | {"num_attention_heads": 1, "vocab_size": 49152},
}
_BATCH_SIZES = {"1b": 64, "8b": 32, "tiny": 4}
_COMPILED, _UNCOMPILED = "llmfoundry", "llmfoundry, compile: false"
_RECIPE = Path(__file__).parent.parent / "yamls/8b-qlora.yaml"
# On a 24 GB card, the CUDA context takes most of the last gigabyte.
_BYTES_OF_A_SMALL_CARD = 23e9


def compare_all(data: Path | None, only: list[str] | None, shape: str, tokenizer: str) -> None:
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        # Liger patches transformers permanently, so each trainer gets a process of its own.
        own, plain, patched = (start_process(stack, each) for each in ("llmfoundry.training.job", *["trl"] * 2))
        jobs = _jobs(data, Path(scratch), shape, tokenizer)
        on_gpu, size = torch.cuda.is_available(), 256 if shape == "tiny" else 8192
        flops = measure_flops(torch.randn(size, size, dtype=torch.bfloat16, device="cuda" if on_gpu else "cpu"))
        torch.cuda.empty_cache()
        print(f"Shape {shape}, {flops / 1e12:,.0f} TFLOP/s in bf16 matrix products. Data: {data or 'made up'}.")
        for job in (each for each in jobs if not only or each.name in only):
            results = {_UNCOMPILED: own(ours, job, ["compile"])}
            if shape != "tiny":
                results[_COMPILED] = own(ours, job)
            # TRL's loss has kernels that a simulated device lacks.
            theirs = replace(job, on_gpu=False) if shape == "tiny" else job
            for name, options in _peers(job, shape):
                results[name] = (patched if options.get("use_liger_kernel") else plain)(trl_trainer, theirs, options)
            if finished := [name for name in (_COMPILED, _UNCOMPILED) if "loss" in results.get(name, ())]:
                print_comparison(job, results, finished[0], flops)
            else:
                print(f"\n{job.name}: {results[_UNCOMPILED]['failure']}", flush=True)
        if only and "optimizations" in only:
            names = [name for name in OPTIMIZATIONS if name not in FOR_A_CPU and (name, shape) != ("compile", "tiny")]
            print_optimizations(jobs[0], names, lambda off: own(ours, jobs[0], [*off, *{"compile"}.difference(names)]))
        if shape == "8b" and (not only or "recipe" in only):
            result = own(_qlora_recipe, jobs[0].model, Path(scratch))
            outcome = (
                result.get("failure") or f"{result['reserved_gb']:.1f} GB reserved, {result['speed']:,.0f} tokens/s"
            )
            print(f"\n{_RECIPE.name} on rows of its full length, held to 23 GB: {outcome}", flush=True)


def _jobs(data: Path | None, scratch: Path, shape: str, tokenizer: str) -> list[Job]:
    """Returns the jobs for a model shape, the most informative first."""
    orders, math, intents = (made_up.workload(name, data, scratch) for name in made_up.WORKLOADS)
    steps, warm_up_steps = {"1b": (8, 3), "8b": (6, 2), "tiny": (2, 1)}[shape]
    job = partial(
        Job,
        steps=steps,
        warm_up_steps=warm_up_steps,
        batch_size=_BATCH_SIZES[shape],
        model=random_model(scratch / shape, shape, tokenizer),
        on_gpu=torch.cuda.is_available(),
    )
    if shape == "1b":
        texts = partial(made_up.documents, fewest_characters=2000, most=4000)
        documents = made_up.write_once(scratch / "documents.jsonl", texts, count=512)
        return [job(math), job(intents), job(math, is_full=True), job(orders), job(documents, is_full=True)]
    quantized = [job(math, is_quantized=True), job(intents, is_quantized=True)]
    return quantized if shape == "8b" else [job(math), job(math, is_full=True), quantized[1]]


def random_model(folder: Path, shape: str, tokenizer: str) -> str:
    config = transformers.AutoConfig.for_model(**SHAPES[shape], max_position_embeddings=8192)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    return str(folder)


def _peers(job: Job, shape: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the name and options of each TRL setup to compare with.

    The tuned ones have no activation checkpointing, and the largest micro-batches that fit or half that size.
    """
    is_short = job.file.stem in ("math", "orders")
    if job.name == "math":
        yield "TRL, defaults", {} if shape != "tiny" else {"per_device_train_batch_size": job.batch_size}
    largest = max(1, job.batch_size // (1 if is_short else 2) // (2 if shape == "8b" else 1))
    tuned = {"gradient_checkpointing": False, "per_device_train_batch_size": max(1, largest // 2)}
    if job.file.stem == "math" and shape != "8b":
        yield f"TRL, {largest // 2} padded", tuned
    has_liger = bool(importlib.util.find_spec("liger_kernel"))
    for size in (largest, largest // 2) if shape != "tiny" else ():
        packed = {**tuned, "per_device_train_batch_size": size, "padding_free": True, "use_liger_kernel": has_liger}
        yield f"TRL, {size} packed with Liger" if has_liger else f"TRL, {size} packed", packed


def _qlora_recipe(model: str, scratch: Path) -> Figures:
    from llmfoundry.config import load_config
    from llmfoundry.training.job import run_job

    texts = partial(made_up.documents, fewest_characters=30_000, most=30_001)
    rows = made_up.write_once(scratch / "long.jsonl", texts, count=8)
    overrides = [
        f"model.pretrained_model_name_or_path={model}",
        f"tokenizer.name={model}",
        f"save_folder={scratch}/run",
    ]
    overrides += [f"train_loader.dataset.{each}" for each in (f"path={rows}", "on_too_long=truncate")]
    overrides += ["global_train_batch_size=2", "max_duration=3ba"]
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, _BYTES_OF_A_SMALL_CARD / total))
    try:
        last = run_job(load_config(_RECIPE, overrides)).metrics
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    return {"reserved_gb": torch.cuda.max_memory_reserved() / 1e9, "speed": last["tokens"] / last["seconds"]}


def start_process(stack: ExitStack, library: str) -> Callable[..., Figures]:
    """Starts a process that imports `library`, and returns a function that runs and measures a call in it."""
    pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
    pool.submit(_import, library)
    return lambda *call: pool.submit(_measured, *call).result()


def _import(library: str) -> None:
    with redirect_stdout(stderr):
        importlib.import_module(library)


def _measured(work: Callable[..., Figures], *arguments: Any) -> Figures:
    """Runs `work`, and returns its figures with the peak memory, or its failure. It then frees the GPU's memory."""
    if on_gpu := torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    try:
        with redirect_stdout(stderr):
            figures = {**work(*arguments), "peak_gb": torch.cuda.max_memory_allocated() / 1e9 if on_gpu else ""}
    except Exception as error:
        traceback.print_exc()
        is_memory = isinstance(error, torch.OutOfMemoryError)
        figures = {"failure": "out of memory" if is_memory else f"FAILED: {' '.join(repr(error).split())[:200]}"}
    gc.collect()
    torch.cuda.empty_cache()
    return figures
