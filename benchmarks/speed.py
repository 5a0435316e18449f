"""`make bench`: the time of a supervised step and the peak memory, beside TRL at its best settings."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks import gpu, made_up
from benchmarks.contenders import OPTIMIZATIONS, Job, ours, race_trl
from benchmarks.measuring import MODEL, Runs, Table, measure
from benchmarks.tables import print_optimizations

_STEPS = {"math": 1, "orders": 2, "intents": 1}


def main(
    data: Annotated[Path | None, typer.Argument(help="Has math.jsonl, orders.jsonl and intents.jsonl.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="A workload's name, or 'optimizations'.")] = None,
    runs: Runs = 3,
    shape: Annotated[str, typer.Option(help="The random model on a GPU: 1b, 8b or tiny.")] = "1b",
    tokenizer: Annotated[str, typer.Option(help="A folder with SmolLM2's, for a GPU without a network.")] = MODEL,
) -> None:
    # The tiny shape tests the GPU benchmark on any device.
    if torch.cuda.is_available() or shape == "tiny":
        gpu.compare_all(data, only, shape, tokenizer)
        return
    with tempfile.TemporaryDirectory() as scratch:
        jobs = {name: _job(name, data, Path(scratch)) for name in _STEPS}
        if only == ["optimizations"]:
            names = [name for name in OPTIMIZATIONS if name not in ("FlashAttention", "compile")]
            print_optimizations(jobs["orders"], names, partial(measure, ours, jobs["orders"]))
            return
        by_default = [*jobs.values(), replace(jobs["math"], is_full=True)]
        in_fp32 = [replace(job, precision="fp32") for job in jobs.values() if job.is_bf16]
        table = Table(f"A supervised step of 16 rows from {data or 'made-up chats'}", runs)
        for job in (each for each in by_default + in_fp32 if not only or each.name in only):
            # A row of intents is long enough by itself, and TRL is slower with several at a time.
            sizes = (1,) if job.name == "intents" else (1, 4)
            race_trl(table, f"{job.name}, {'bf16' if job.is_bf16 else 'fp32'}", job, sizes)


def _job(name: str, data: Path | None, scratch: Path) -> Job:
    """The code is profiled on a workload's first rows, and so it is timed on the last."""
    file = made_up.last_rows(made_up.workload(name, data, scratch), _STEPS[name] * Job.batch_size, scratch)
    return Job(file, steps=_STEPS[name], warm_up_steps=0, precision="auto")


if __name__ == "__main__":
    typer.run(main)
