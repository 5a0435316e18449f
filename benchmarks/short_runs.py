"""Whole short runs on a GPU, from the start of the process to the saved model, beside TRL. No cache is warm."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Annotated
from unittest import mock

import torch
import typer

from benchmarks import gpu, made_up
from benchmarks.contenders import Job, trl_trainer
from benchmarks.measuring import MODEL, Figures, print_table, relative_gap

_CACHES = "LLMFOUNDRY_CACHE", "HF_DATASETS_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"


def main(
    data: Annotated[Path | None, typer.Argument(help="Has math.jsonl and intents.jsonl.")] = None,
    shape: Annotated[str, typer.Option(help="The random model: 1b or tiny.")] = "1b",
    tokenizer: Annotated[str, typer.Option(help="A folder with SmolLM2's, for a GPU without a network.")] = MODEL,
) -> None:
    names, size, most_steps = (["math"], 4, 2) if shape == "tiny" else (["math", "intents"], 64, 32)
    with tempfile.TemporaryDirectory() as scratch:
        model = gpu.random_model(Path(scratch, shape), shape, tokenizer)
        torch.cuda.empty_cache()
        for name in names:
            file = (data or Path(scratch)) / f"{name}.jsonl"
            if not data:
                made_up.write_once(file, made_up.WORKLOADS[name], count=size * most_steps)
            steps = min(most_steps, len(file.read_bytes().splitlines()) // size)
            file = made_up.last_rows(file, size * steps, Path(scratch))
            job = Job(file, steps=steps, batch_size=size, model=model, on_gpu=torch.cuda.is_available())
            title = f"{name}: an epoch of {steps} steps of {size} rows with LoRA, from the command to the saved model"
            print_table(title, ("trainer", "seconds", "of ours", "loss off by"), _rows(job, shape))


def _rows(job: Job, shape: str) -> Iterator[list[object]]:
    runs = {gpu.DEFAULT: partial(_our_command, job)}
    if shape != "tiny":
        runs["llmfoundry, cuda_graphs: true"] = partial(_our_command, replace(job, settings={"cuda_graphs": True}))
    saving = {"save_strategy": "steps", "save_steps": job.steps, "save_only_model": True}
    for name, options in gpu.peers(job, shape):
        runs[name] = partial(_trl_script, gpu.for_trl(job, shape), options | saving)
    own: Figures = {}
    for name, run in runs.items():
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, dict.fromkeys(_CACHES, folder)):
            started = perf_counter()
            result: Figures = run(Path(folder)) | {"whole": perf_counter() - started}
        if "failure" in result:
            yield [name, result["failure"], "", ""]
            continue
        own = own or result
        gap = relative_gap(result["loss"], own["loss"])
        yield [
            name,
            result["whole"],
            f"{result['whole'] / own['whole']:.2f}x",
            f"{gap:.0e}" + " DIFFERENT" * (not gap <= 0.02),
        ]


def _our_command(job: Job, folder: Path) -> Figures:
    config = job.config() | job.settings | {"save_folder": str(folder / "run")}
    del config["save_num_checkpoints_to_keep"]
    (folder / "run.yaml").write_text(json.dumps(config))
    if subprocess.run([sys.executable, "-m", "llmfoundry", "train", folder / "run.yaml"], stdout=sys.stderr).returncode:
        return {"failure": "FAILED"}
    assert (folder / "run/final").is_dir()
    return {"loss": [json.loads(line)["loss"] for line in (folder / "run/metrics.jsonl").read_text().splitlines()]}


def _trl_script(job: Job, options: Figures, folder: Path) -> Figures:
    with ExitStack() as stack:
        return gpu.start_process(stack, "trl")(trl_trainer, job, options)


if __name__ == "__main__":
    typer.run(main)
