"""Steady steps of an eole recipe, here and in eole, on Multi30k.

The recipe is yamls/eole/en-fa.yaml cut down for a CPU: half as wide, with smaller batches and vocabularies, and in
fp32. For the losses, both then start from the weights that eole has saved, and train on one batch without dropout.
"""

import math
import re
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from benchmarks.measuring import Figures, Runs, Table, measure, relative_gap

_WARM_UP, _COMPARED_STEPS, _COMPARED_PAIRS, _TOKENS_TIMED = 1, 3, 8, 10_000
_REPORT = re.compile(r"ppl: *([\d.]+);.*bsz: *\d+/ *(\d+)/.*/ *(\d+) tok/s")

Recipe = dict[str, Any]


def ours(recipe: Recipe) -> Figures:
    import llmfoundry

    lines: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as scratch:
        llmfoundry.train(_with_training(recipe, model_path=scratch), callback=lines.append)
    return _figures([(line["loss"], line["labelled_tokens"], line["seconds"]) for line in lines])


def theirs(recipe: Recipe, eole: Path, folder: Path) -> Figures:
    """The times are those that eole reports. It reads its data in the first step, and not beside the others."""
    shutil.rmtree(folder, ignore_errors=True)
    (file := folder.with_suffix(".yaml")).write_text(
        yaml.safe_dump(_with_training(recipe, model_path=str(folder), num_workers=0))
    )
    done = subprocess.run([eole, "train", "-config", file], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    steps = ([*map(float, each)] for each in _REPORT.findall(done.stdout + done.stderr))
    return _figures([(math.log(perplexity), tokens, tokens / speed) for perplexity, tokens, speed in steps])


def _figures(steps: list[tuple[float, float, float]]) -> Figures:
    """The two draw other batches, so the time is that of a fixed number of target tokens."""
    losses, tokens, seconds = zip(*steps, strict=True)
    return {"seconds": _TOKENS_TIMED * sum(seconds[_WARM_UP:]) / sum(tokens[_WARM_UP:]), "losses": losses}


def _recipe(corpus: Path, scratch: Path, steps: int) -> Recipe:
    recipe = yaml.safe_load((Path(__file__).parents[1] / "yamls/eole/en-fa.yaml").read_bytes())
    recipe |= {"data": _data(corpus), "report_every": 1, "valid_metrics": [], "tensorboard": False}
    del recipe["autoresume"]
    for side in ("src", "tgt"):
        recipe |= {f"{side}_vocab": str(scratch / f"{side}.vocab"), f"{side}_vocab_size": 8000}
        recipe["transforms_configs"]["sentencepiece"][f"{side}_subword_model"] = str(scratch / f"{side}.model")
    recipe["model"] |= {"architecture": "transformer", "hidden_size": 512, "transformer_ff": 2048}
    recipe["model"]["embeddings"] = {"word_vec_size": 512, "position_encoding_type": "SinusoidalInterleaved"}
    on_a_cpu = {"gpu_ranks": [], "compute_dtype": "fp32", "batch_size": 2000, "accum_count": [1], "bucket_size": 29_000}
    return _with_training(recipe, train_steps=_WARM_UP + steps, **on_a_cpu)


def _on_one_batch(recipe: Recipe, corpus: Path, scratch: Path) -> Recipe:
    for name in ("train.en", "train.de"):
        (scratch / name).write_text("".join((corpus / name).read_text().splitlines(True)[:_COMPARED_PAIRS]))
    settings = {"train_from": str(scratch / "timed"), "reset_optim": "all", "train_steps": _COMPARED_STEPS}
    settings |= {"batch_type": "sents", "batch_size": _COMPARED_PAIRS, "bucket_size": _COMPARED_PAIRS}
    settings |= {"dropout": [0.0], "attention_dropout": [0.0], "decay_method": "none", "learning_rate": 1e-4}
    return _with_training(recipe | {"data": _data(scratch)}, **settings)


def _data(folder: Path) -> dict[str, Any]:
    return {"pairs": {"path_src": str(folder / "train.en"), "path_tgt": str(folder / "train.de")}}


def _with_training(recipe: Recipe, **settings: Any) -> Recipe:
    return recipe | {"training": recipe["training"] | settings}


def main(
    data: Path,
    eole: Annotated[Path, typer.Argument(help="The eole command of its own environment.")],
    steps: int = 5,
    runs: Runs = 3,
) -> None:
    """DATA has the folder multi30k. Our first run makes the vocabularies, which eole then reads."""
    with tempfile.TemporaryDirectory() as name:
        corpus, scratch = data.resolve() / "multi30k", Path(name)
        recipe = _recipe(corpus, scratch, steps)
        peers = {"eole": partial(theirs, recipe, eole, scratch / "timed")}
        Table(f"{_TOKENS_TIMED:,} target tokens in fp32", runs).race("multi30k", partial(ours, recipe), peers)
        recipe = _on_one_batch(recipe, corpus, scratch)
        gap = relative_gap(theirs(recipe, eole, scratch / "compared")["losses"], measure(ours, recipe)["losses"])
        print(f"\nThe losses differ by {gap:.0e}." + " DIFFERENT" * (not gap <= 1e-3))


if __name__ == "__main__":
    typer.run(main)
