"""The training benchmark on one GPU, with random weights in the shapes of real models. It needs no network."""

import gc
import importlib
import importlib.util
import logging
import multiprocessing
import os
import re
import signal
import tempfile
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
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
from llmfoundry.models.fused import fp8
from llmfoundry.models.quantization import import_without_hub_kernel

_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}
_SMALL_QWEN = {"model_type": "qwen3", "num_hidden_layers": 28, "vocab_size": 151936, "tie_word_embeddings": True}
_SMALL_QWEN |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
_TINY = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
_TINY |= {"vocab_size": 49152}
SHAPES: dict[str, dict[str, Any]] = {
    # The shapes of Llama 3.2 1B, of three sizes of Qwen3 and of four layers of Qwen3-30B-A3B. The tiny ones are for
    # testing the benchmark itself.
    "1b": {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    | {**_HEADS, "vocab_size": 128256, "tie_word_embeddings": True},
    "8b": {"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
    | {**_HEADS, "vocab_size": 151936},
    "0.6b": {**_SMALL_QWEN, "hidden_size": 1024, "intermediate_size": 3072},
    "1.7b": {**_SMALL_QWEN, "hidden_size": 2048, "intermediate_size": 6144},
    "experts": {"model_type": "qwen3_moe", "num_hidden_layers": 4, "head_dim": 128},
    "tiny": {"model_type": "llama", "intermediate_size": 64, **_TINY},
    "tiny-experts": {"model_type": "qwen3_moe", "moe_intermediate_size": 16, "num_experts": 16, **_TINY},
}
_BATCH_SIZES = {"1b": 64, "8b": 32, "tiny": 4}
DEFAULT, COMPILED = "llmfoundry, defaults", "llmfoundry, compile: true (the default for long runs)"
_SECONDS_PER_CALL = 200
_FALLBACK = re.compile("The fast path disagrees|Nothing is compiled|without CUDA graphs|WON'T CONVERT")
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
            results = {DEFAULT: own(ours, job)}
            if shape != "tiny":
                results[COMPILED] = own(ours, compiled(job))
            theirs = for_trl(job, shape)
            for name, options in peers(job, shape):
                results[name] = (patched if options.get("use_liger_kernel") else plain)(trl_trainer, theirs, options)
            if finished := [name for name in (DEFAULT, COMPILED) if "loss" in results.get(name, ())]:
                print_comparison(job, results, finished[0], flops)
            else:
                print(f"\n{job.name}: {results[DEFAULT]['failure']}", flush=True)
            for name in (name for name, result in results.items() if result.get("fallback")):
                print(f"{name} {results[name]['fallback']}", flush=True)
        if only and "optimizations" in only:
            names = [name for name in OPTIMIZATIONS if name not in FOR_A_CPU and (name, shape) != ("compile", "tiny")]
            print_optimizations(jobs[0], names, partial(own, ours, jobs[0] if shape == "tiny" else compiled(jobs[0])))
        if shape == "8b" and (not only or "recipe" in only):
            result = own(_qlora_recipe, jobs[0].model, Path(scratch))
            outcome = (
                result.get("failure") or f"{result['reserved_gb']:.1f} GB reserved, {result['speed']:,.0f} tokens/s"
            )
            print(f"\n{_RECIPE.name} on rows of its full length, held to 23 GB: {outcome}", flush=True)


def compiled(job: Job) -> Job:
    return replace(job, settings=job.settings | {"compile": True})


def for_trl(job: Job, shape: str) -> Job:
    """TRL's loss has kernels that a simulated device lacks."""
    return replace(job, on_gpu=False) if shape == "tiny" else job


def has_fp8() -> bool:
    return torch.cuda.is_available() and fp8.has_fp8(torch.device("cuda"))


def has_liger() -> bool:
    return bool(importlib.util.find_spec("liger_kernel"))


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


def peers(job: Job, shape: str) -> Iterator[tuple[str, dict[str, Any]]]:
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
    for size in (largest, largest // 2) if shape != "tiny" else ():
        packed = {**tuned, "per_device_train_batch_size": size, "padding_free": True, "use_liger_kernel": has_liger()}
        yield f"TRL, {size} packed with Liger" if has_liger() else f"TRL, {size} packed", packed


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
    return stack.enter_context(closing(_Worker(library)))


class _Worker:
    """A call that fails may leave the GPU's context broken, or hang. The next call then gets a new process."""

    def __init__(self, library: str) -> None:
        self._library = library
        self._start()

    def __call__(self, *call: Any) -> Figures:
        try:
            figures = self._pool.submit(_measured, *call).result(_SECONDS_PER_CALL)
        except (BrokenProcessPool, TimeoutError) as error:
            figures = {"failure": f"FAILED: {type(error).__name__}"}
        if "FAILED" in figures.get("failure", ""):
            with suppress(ProcessLookupError):
                os.kill(self._process.result(), signal.SIGKILL)
            self.close()
            self._start()
        return figures

    def close(self) -> None:
        self._pool.shutdown()

    def _start(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process = self._pool.submit(os.getpid)
        self._pool.submit(_import, self._library)


def _import(library: str) -> None:
    with redirect_stdout(stderr):
        # Under TRL, peft would otherwise have bitsandbytes ask the hub for a kernel.
        import_without_hub_kernel()
        importlib.import_module(library)


def _measured(work: Callable[..., Figures], *arguments: Any) -> Figures:
    """Runs `work`, and returns its figures with the peak memory, or its failure. It then frees the GPU's memory."""
    if on_gpu := torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    try:
        with redirect_stdout(stderr), _noting_fallbacks() as fallbacks:
            figures = {**work(*arguments), "peak_gb": torch.cuda.max_memory_allocated() / 1e9 if on_gpu else ""}
        figures["fallback"] = f"FAILED to run as set up: {fallbacks[0]}" if fallbacks else ""
    except Exception as error:
        traceback.print_exc()
        is_memory = isinstance(error, torch.OutOfMemoryError)
        figures = {"failure": "out of memory" if is_memory else f"FAILED: {' '.join(repr(error).split())[:200]}"}
    # Code that was compiled for earlier calls would count against the compiler's limit.
    torch.compiler.reset()
    gc.collect()
    with suppress(RuntimeError):
        torch.cuda.empty_cache()
    return figures


@contextmanager
def _noting_fallbacks() -> Iterator[list[str]]:
    """A run goes on without a part that does not work, and its time would then pass for that part's."""
    found = []

    def note(record: logging.LogRecord) -> bool:
        if _FALLBACK.search(message := record.getMessage()):
            found.append(" ".join(message.split())[:400])
        return True

    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("llmfoundry", "torch._dynamo.convert_frame")):
            logger.addFilter(note)
            stack.callback(logger.removeFilter, note)
        yield found
