"""Tokens a second in the setting of Surogate's published figures, with random weights in the shapes of Qwen3.

LoRA of rank 16 adapts all seven projections, and a step has 8 rows of 2,048 tokens. Nothing is shared and every token
has a label, so this measures the kernels alone.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer

from benchmarks import gpu, made_up
from benchmarks.contenders import Job, ours, trl_trainer
from benchmarks.measuring import MODEL, Figures, print_table, relative_gap

# Our target, and what Surogate has published for itself and for Unsloth, all on an H100.
_PUBLISHED: dict[str, dict[str, tuple[int, int, int | None]]] = {
    "0.6b": {"bf16": (100_000, 53_900, 21_300)},
    "1.7b": {"bf16": (55_000, 32_800, 20_800)},
    "8b": {"bf16": (16_000, 10_200, 8_900), "fp8": (20_000, 11_600, None), "4 bits": (14_000, 9_400, 8_200)},
}
_PUBLISHED["tiny"] = _PUBLISHED["8b"]
# TRL keeps all activations, and gets the first of these micro-batch sizes that fits.
_TRL_SIZES = {"0.6b": (8, 4), "1.7b": (8, 4, 2), "8b": (2, 1), "tiny": (2,)}
_COLUMNS = "trainer", "tokens/s", "of the target", "peak (GB)", "loss off by", ""

Process = Callable[..., Figures]


def main(
    shape: Annotated[list[str], typer.Option(help=f"Some of {', '.join(_PUBLISHED)}.")],
    tokenizer: Annotated[str, typer.Option(help="A folder with SmolLM2's, for a GPU without a network.")] = MODEL,
) -> None:
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        own, peer = (gpu.start_process(stack, each) for each in ("llmfoundry.training.job", "trl"))
        for size in shape:
            rows, tokens, steps = (2, 32, 2) if size == "tiny" else (8, 2048, 5)
            texts = partial(_documents, transformers.AutoTokenizer.from_pretrained(tokenizer), tokens)
            file = made_up.write_once(Path(scratch, f"{tokens}.jsonl"), texts, count=rows * steps)
            model = gpu.random_model(Path(scratch, size), size, tokenizer)
            torch.cuda.empty_cache()
            job = Job(file, False, steps, rows, model, torch.cuda.is_available(), warm_up_steps=steps // 2)
            # FP8 is compared with bf16, and 4 bits only with themselves.
            firsts: dict[bool, Figures] = {}
            for kind, (target, surogate, unsloth) in _PUBLISHED[size].items():
                if kind == "fp8" and not gpu.has_fp8():
                    continue
                others = f"Surogate {surogate:,}" + (f", Unsloth {unsloth:,}" if unsloth else "")
                title = f"{size}, {kind}: the target is {target:,} tokens a second on an H100. Published: {others}."
                job = replace(job, is_quantized=kind == "4 bits")
                results = _results(job, size, kind == "fp8", own, peer)
                print_table(title, _COLUMNS, _rows(job, results, firsts, rows * tokens, target))
            shutil.rmtree(model)


def _documents(tokenizer: Any, tokens: int, writer: made_up.Writer) -> Iterator[dict[str, str]]:
    """With the end token that the trainers add, each has this many tokens."""
    for row in made_up.documents(writer, 8 * tokens, 9 * tokens):
        yield {"text": tokenizer.decode(tokenizer.encode(row["text"])[: tokens - 1])}


def _results(job: Job, shape: str, is_fp8: bool, own: Process, peer: Process) -> Iterator[tuple[str, Figures]]:
    is_real = shape != "tiny"
    if is_fp8:
        settings = {"precision": "fp8", "compile": "auto" if is_real else False}
        yield "llmfoundry, precision: fp8", own(ours, replace(job, settings=settings))
        return
    yield gpu.DEFAULT, own(ours, job)
    if is_real:
        yield gpu.COMPILED, own(ours, gpu.compiled(job))
    has_liger = is_real and gpu.has_liger()
    for size in _TRL_SIZES[shape]:
        options = {"gradient_checkpointing": False, "per_device_train_batch_size": size, "use_liger_kernel": has_liger}
        result = peer(trl_trainer, gpu.for_trl(job, shape), options)
        yield f"TRL, {size} at a time" + " with Liger" * has_liger, result
        if result.get("failure") != "out of memory":
            break


def _rows(
    job: Job, results: Iterator[tuple[str, Figures]], firsts: dict[bool, Figures], tokens: int, target: int
) -> Iterator[list[object]]:
    for name, result in results:
        if "failure" in result:
            yield [name, "", "", "", "", result["failure"]]
            continue
        first = firsts.setdefault(job.is_quantized, result)
        assert abs(job.per_step(first.get("computed_tokens", [tokens] * job.steps)) / tokens - 1) < 0.05
        speed, gap = tokens / job.per_step(result["seconds"]), relative_gap(result["loss"], first["loss"])
        agreement = "" if result is first else f"{gap:.0e}" + " DIFFERENT" * (not gap <= 0.02)
        yield [name, f"{speed:,.0f}", f"{speed / target:.0%}", result["peak_gb"], agreement, result["fallback"]]


if __name__ == "__main__":
    typer.run(main)
