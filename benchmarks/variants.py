"""Checks and times all that is off under `auto`, or that a GPU has yet to run, beside the defaults and the stock path.

A variant that fails, hangs or falls back says so in its row, and the others go on.
"""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import torch
import transformers
import typer

from benchmarks import gpu, made_up, rl
from benchmarks.contenders import Job, ours
from benchmarks.measuring import MODEL, Figures, print_table, relative_gap

_STOCK, _DEFAULTS = "the stock path", "defaults"
_GRAPHS, _POINTWISE, _FP8 = {"cuda_graphs": True}, {"compile": "pointwise"}, {"precision": "fp8"}
_VARIANTS: dict[str, dict[str, Any]] = {
    _STOCK: {"fast_path": False},
    _DEFAULTS: {},
    "graphs": _GRAPHS,
    "pointwise": _POINTWISE,
    "graphs, pointwise": _GRAPHS | _POINTWISE,
    "fp8": _FP8,
    "fp8, graphs": _FP8 | _GRAPHS,
}
_OF_DECODING = _STOCK, _DEFAULTS, "graphs"
# How far any step's loss and gradient norm may be from the stock path's.
_TOLERANCES, _TOLERANCES_IN_FP8 = (0.01, 0.05), (0.02, 0.1)
_TOP_K = 5
# In standard deviations of the logits. A token that was chosen at random would be short by about 4.
_MOST_SHORTFALL = 0.25

Run = Callable[[], Figures]


def main(
    data: Annotated[Path | None, typer.Argument(help="Has math.jsonl and intents.jsonl.")] = None,
    shape: Annotated[str, typer.Option(help="The random model: 1b or tiny.")] = "1b",
    tokenizer: Annotated[str, typer.Option(help="A folder with SmolLM2's, for a GPU without a network.")] = MODEL,
) -> None:
    is_tiny, on_gpu = shape == "tiny", torch.cuda.is_available()
    variants = _variants_here(is_tiny)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        own, scratch = gpu.start_process(stack, "llmfoundry.training.job"), Path(folder)
        model = gpu.random_model(scratch / shape, shape, tokenizer)
        # A graph is captured when its shape comes again. So the steps of a third epoch are the ones that are timed.
        size, steps = (2, 1) if is_tiny else (64, 5)
        math, intents = (
            made_up.last_rows(made_up.workload(name, data, scratch), size * steps, scratch)
            for name in ("math", "intents")
        )
        job = Job(math, steps=3 * steps, warm_up_steps=2 * steps, batch_size=size, model=model, on_gpu=on_gpu)

        def train(job: Job) -> None:
            runs = {name: partial(own, ours, replace(job, settings=each)) for name, each in variants.items()}
            _print_training(job.name, job, runs)

        train(job)
        # A supervised row serves as a prompt too.
        sampling = rl.SamplingJob(math, steps=2, batch_size=min(size, 8), model=model, on_gpu=on_gpu)
        sampling = replace(sampling, new_tokens=4 if is_tiny else 64)
        runs = {name: replace(sampling, settings=variants[name]) for name in _OF_DECODING if name in variants}
        _print_decoding(sampling, {name: partial(own, _decode, each) for name, each in runs.items()})
        if not is_tiny:
            train(replace(job, file=intents))
            train(replace(job, is_full=True))
        experts = gpu.random_model(scratch / "experts", "tiny-experts" if is_tiny else "experts", tokenizer)
        # Outside bf16, torch loops over the experts on every GPU. A simulated one cannot route in fp16.
        precision = "fp32" if is_tiny else "amp_fp16"
        job = replace(job, model=experts, steps=3, warm_up_steps=1, batch_size=min(size, 16))
        job = replace(job, settings={"precision": precision})
        _print_training(
            f"math, with adapters on experts in {precision}",
            job,
            {
                _STOCK: partial(own, ours, replace(job, settings=job.settings | _VARIANTS[_STOCK])),
                _DEFAULTS: partial(own, ours, job),
                "grouped products for the adapters": partial(own, _with_grouped_adapters, job),
            },
        )


def _variants_here(is_tiny: bool) -> dict[str, dict[str, Any]]:
    """A rehearsal compiles nothing."""
    has = {"cuda_graphs": torch.cuda.is_available(), "precision": gpu.has_fp8(), "compile": not is_tiny}
    usable = {name: each for name, each in _VARIANTS.items() if all(has.get(key, True) for key in each)}
    return {name: each | {"compile": False} if is_tiny and "fp8" in name else each for name, each in usable.items()}


def _with_grouped_adapters(job: Job) -> Figures:
    with mock.patch("llmfoundry.models.fused.experts.waits_for_groups", return_value=False):
        return ours(job)


def _print_training(title: str, job: Job, runs: Mapping[str, Run]) -> None:
    def cells(name: str, result: Figures, stock: Figures | None) -> Sequence[object]:
        if not stock:
            return job.per_step(result["seconds"]), result["ended"][0], "FAILED: no stock path to compare with"
        gaps = [relative_gap(result[key], stock[key]) for key in ("loss", "grad_norm")]
        tolerances = _TOLERANCES_IN_FP8 if "fp8" in name else _TOLERANCES
        agrees = all(gap <= most for gap, most in zip(gaps, tolerances, strict=True))
        return (
            job.per_step(result["seconds"]),
            result["ended"][0],
            "{:.0e}, {:.0e}".format(*gaps) + " DIFFERENT" * (not agrees),
        )

    _print(f"Training on {title}", ("s/step", "start (s)", "loss, norm off by"), runs, cells)


def _print_decoding(job: rl.SamplingJob, runs: Mapping[str, Run]) -> None:
    def cells(name: str, result: Figures, stock: Figures | None) -> Sequence[object]:
        agreement = f"{result['shortfall']:.3f}" + " DIFFERENT" * (not result["shortfall"] <= _MOST_SHORTFALL)
        return result["sampling_seconds"], result["seconds"], agreement

    title = f"Decoding {job.new_tokens} tokens in a GRPO step, each drawn from the likeliest {_TOP_K}"
    _print(title, ("sampling (s)", "whole step (s)", f"worst token below the stock path's top {_TOP_K}"), runs, cells)


def _print(title: str, columns: Sequence[str], runs: Mapping[str, Run], cells: Callable[..., Sequence[Any]]) -> None:
    """The first of a row's three `cells` is its time."""

    def rows() -> Iterator[list[object]]:
        stock = by_default = None
        for name, run in runs.items():
            if "failure" in (result := run()):
                yield [name, *[""] * 5, result["failure"]]
                continue
            stock = result if name == _STOCK else stock
            seconds, *others = cells(name, result, stock)
            by_default = seconds if name == _DEFAULTS else by_default
            gain = f"{by_default / seconds:.2f}x" if by_default else ""
            yield [name, f"{seconds:.3f}", gain, *others, result["peak_gb"], result["fallback"]]

    print_table(title, ("variant", columns[0], "speed over defaults", *columns[1:], "peak (GB)", ""), rows())


def _decode(job: rl.SamplingJob) -> Figures:
    """Rounding soon changes a sample, so replies cannot be compared. The stock model judges the last step's instead."""
    from llmfoundry.models.generation.generator import Generator

    written: list[tuple[list[int], list[int]]] = []

    def noting(generator: Any, requests: Any, *others: Any, generate: Any = Generator.generate) -> Any:
        replies = generate(generator, requests, *others)
        written[:] = [([*request.prompt], reply.ids) for request, reply in zip(requests, replies, strict=True)]
        return replies

    # At this rate the adapter stays as good as zero.
    settings = {"objective": job.config()["objective"] | {"top_k": _TOP_K}, "optimizer": {"lr": 1e-12}}
    with mock.patch.object(Generator, "generate", noting):
        figures = rl.our_step(replace(job, settings=job.settings | settings))
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model).to("cuda" if job.on_gpu else "cpu")
    return figures | {"shortfall": float(torch.stack([_shortfall(model, *each) for each in written]).max())}


@torch.no_grad()
def _shortfall(model: Any, prompt: list[int], reply: list[int]) -> torch.Tensor:
    ids = torch.tensor([prompt + reply], device=model.device)
    logits = model(ids).logits[0, len(prompt) - 1 : -1].float()
    chosen = logits.gather(1, ids[0, len(prompt) :, None])[:, 0]
    return ((logits.topk(_TOP_K).values[:, -1] - chosen) / logits.std(1)).max().clamp(min=0)


if __name__ == "__main__":
    typer.run(main)
