"""A whole GRPO step with LoRA, sampling included, and the peak memory, beside TRL's `GRPOTrainer` at its best.

On both sides every reply has the full length, and the rewards differ within every group, so that none is skipped. The
two draw different samples, so their losses cannot be compared here. The tests compare them on the same replies.
"""

import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import torch
import transformers
import typer

from benchmarks import gpu, made_up
from benchmarks.baselines import varied_reward
from benchmarks.contenders import Job, ours, train_in_trl, trl_model
from benchmarks.measuring import MODEL, Figures, Runs, Table, print_table

_WORKLOADS, _REPLIES = ("math", "intents"), 8
_LENGTHS = 32, 256
# A row of intents is long enough by itself, and TRL is slower with several at a time.
_TRL_SIZES = {"math, 32": [2, 4, 8], "math, 256": [1, 2], "intents, 32": [1], "intents, 256": [1]}


@dataclass(frozen=True)
class SamplingJob(Job):
    objective: str = "grpo"
    precision: str = "auto"
    new_tokens: int = 32
    uses_graphs: bool = False

    @property
    def name(self) -> str:
        return f"{self.file.stem}, {self.new_tokens}"

    def config(self) -> dict[str, Any]:
        keys = {"reward_funcs": [varied_reward], "num_generations": _REPLIES, "max_completion_length": self.new_tokens}
        graphs = {"cuda_graphs": True} if self.uses_graphs else {}
        return super().config() | {"objective": {"name": "grpo", **keys}, **graphs}


def main(
    data: Annotated[Path | None, typer.Argument(help="Has math.jsonl and intents.jsonl.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="A row's name, such as 'math, 32'.")] = None,
    runs: Runs = 3,
    trl_size: Annotated[list[int] | None, typer.Option(help="The micro-batch sizes that TRL tries.")] = None,
    shape: Annotated[str, typer.Option(help="The random model on a GPU: 1b or tiny.")] = "1b",
    tokenizer: Annotated[str, typer.Option(help="A folder with SmolLM2's, for a GPU without a network.")] = MODEL,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        jobs_like = partial(_jobs, data, Path(folder), only)
        # The tiny shape tests the GPU benchmark on any device.
        if torch.cuda.is_available() or shape == "tiny":
            model, is_tiny = gpu.random_model(Path(folder, shape), shape, tokenizer), shape == "tiny"
            pattern = SamplingJob(Path(), steps=2 if is_tiny else 3, batch_size=1 if is_tiny else 8, model=model)
            jobs = [*jobs_like(replace(pattern, on_gpu=torch.cuda.is_available()), [4] if is_tiny else _LENGTHS)]
            _compare_on_a_gpu(jobs, trl_size or ([8] if is_tiny else [16, 32]), is_tiny)
            return
        table = Table(f"A GRPO step of 2 prompts from {data or 'made-up chats'}, with {_REPLIES} replies each", runs)
        for job in jobs_like(SamplingJob(Path(), steps=1, warm_up_steps=0, batch_size=2), _LENGTHS):
            sizes = trl_size or _TRL_SIZES[job.name]
            peers = {f"TRL, {size} at a time": partial(trl_step, job, size) for size in sizes}
            table.race(f"{job.name} tokens", partial(our_step, job), peers)


def our_step(job: SamplingJob) -> Figures:
    from llmfoundry.models.generation.generator import Generator

    with mock.patch.object(Generator, "_ends", frozenset()):
        figures = ours(job, without=["compile"])
    assert (set(figures["completion_length"]), set(figures["equal_rewards_share"])) == ({job.new_tokens}, {0})
    return {name: job.per_step(figures[name]) for name in ("seconds", "sampling_seconds")}


def trl_step(job: SamplingJob, size: int) -> Figures:
    model, ids = trl_model(job), torch.arange(16)[None]
    if not job.warm_up_steps:
        # This warms it up, as our dry run does.
        model.generate(input_ids=ids, max_new_tokens=2)
        model(input_ids=ids, labels=ids).loss.backward()
        model.zero_grad()
    options: dict[str, Any] = {"num_generations": _REPLIES, "max_completion_length": job.new_tokens}
    options |= {"generation_kwargs": {"min_new_tokens": job.new_tokens}, "gradient_checkpointing": False}
    options |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": job.batch_size * _REPLIES // size}
    options["shuffle_dataset"] = False
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    figures = train_in_trl(job, model, tokenizer, options, reward_funcs=varied_reward)
    assert set(figures["completions/mean_length"]) == {job.new_tokens}
    return {"seconds": job.per_step(figures["seconds"])}


def _jobs(
    data: Path | None, scratch: Path, only: list[str] | None, pattern: SamplingJob, lengths: Sequence[int]
) -> Iterator[SamplingJob]:
    """The prompts are those of a workload's last rows, on which the code is not profiled."""
    for name in _WORKLOADS:
        count = pattern.steps * pattern.batch_size
        chats = made_up.last_rows(made_up.workload(name, data, scratch), count, scratch)
        prompts = made_up.write_once(scratch / "prompts" / chats.name, partial(_prompts, chats), count)
        jobs = (replace(pattern, file=prompts, new_tokens=each) for each in lengths)
        yield from (job for job in jobs if not only or job.name in only)


def _prompts(chats: Path, _: made_up.Writer) -> Iterator[dict[str, Any]]:
    return ({"prompt": row["messages"][:-1]} for row in map(json.loads, chats.read_bytes().splitlines()))


def _compare_on_a_gpu(jobs: Sequence[SamplingJob], sizes: Sequence[int], is_tiny: bool) -> None:
    def row(name: str, run: Callable[..., Figures], *call: Any) -> list[object]:
        figures = run(*call)
        seconds = figures.get("failure") or f"{figures['seconds']:.3f}"
        return [name, seconds, figures.get("sampling_seconds", ""), figures.get("peak_gb", "")]

    with ExitStack() as stack:
        own, peer = (gpu.start_process(stack, each) for each in ("llmfoundry.training.job", "trl"))
        for job in jobs:
            rows = [row("llmfoundry", own, our_step, job)]
            if job.on_gpu:
                rows.append(row("llmfoundry, cuda_graphs: true", own, our_step, replace(job, uses_graphs=True)))
            # TRL's loss has kernels that a simulated device lacks.
            theirs = replace(job, on_gpu=False) if is_tiny else job
            rows += [row(f"TRL without vLLM, {size} at a time", peer, trl_step, theirs, size) for size in sizes]
            title = f"A GRPO step on {job.name} tokens: {job.batch_size} x {_REPLIES} replies"
            print_table(title, ("", "seconds", "of which sampling", "peak (GB)"), rows)


if __name__ == "__main__":
    typer.run(main)
