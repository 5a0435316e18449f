"""Trains the example of `llmfoundry init --objective grpo` with several seeds, and scores it on held-out sums.

python -m benchmarks.learning
"""

import json
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer
import yaml
from scipy import stats

import llmfoundry
from benchmarks.measuring import MODEL, Figures, print_table, processor

_COLUMNS = "seed", "held-out rows", "before (%)", "after (%)", "difference", "steps", "CPU seconds of training"


def main(seeds: Annotated[int, typer.Option(help="How many runs, each with a seed of its own.")] = 3) -> None:
    with TemporaryDirectory() as folder, chdir(folder):
        subprocess.run([sys.executable, "-m", "llmfoundry", "init", "--objective", "grpo"], check=True)
        assert not _pairs_in("sums.jsonl") & _pairs_in("held-out-sums.jsonl")
        results = [learn("run.yaml", seed) for seed in range(1, seeds + 1)]
    print_learning("Sums that are right and end within 14 tokens", "reward", results)


def learn(config: str | Path, seed: int, held_out: str | None = None) -> Figures:
    """Trains one run, and returns what `eval` finds on a file of held-out rows, or on its own."""
    started = time.process_time()
    run = llmfoundry.train(
        yaml.safe_load(Path(config).read_text()) | {"seed": seed, "save_folder": f"runs/seed-{seed}"}
    )
    seconds = time.process_time() - started
    return {
        "seed": seed,
        "steps": run.metrics["step"],
        "seconds": seconds,
        **llmfoundry.evaluate(run, data=held_out)[0],
    }


def print_learning(title: str, figure: str, results: Sequence[Figures], model: str = MODEL) -> None:
    """`figure` is a score that each greedy reply gets or misses."""
    heading = f"{title}, by {model} on {processor()}. The intervals are Wilson's and paired, at 95%."
    print_table(heading, _COLUMNS, [_row(each, figure) for each in results])


def _row(found: Mapping[str, Any], figure: str) -> list[object]:
    before, after = (
        [bool(row["details"][name]["scores"][figure]) for row in found["rows"]] for name in ("base", "tuned")
    )
    low, high = stats.ttest_rel([*map(int, after)], [*map(int, before)]).confidence_interval()
    gain = f"{100 * (sum(after) - sum(before)) / len(after):+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
    return [found["seed"], len(after), share(before), share(after), gain, found["steps"], round(found["seconds"])]


def share(are_right: Sequence[bool]) -> str:
    test = stats.binomtest(sum(are_right), len(are_right))
    low, high = test.proportion_ci(method="wilson")
    return f"{100 * test.statistic:.1f} ({100 * low:.1f} to {100 * high:.1f})"


def _pairs_in(file: str) -> set[frozenset[str]]:
    return {frozenset(re.findall(r"\d+", json.loads(line)["prompt"])) for line in Path(file).read_text().splitlines()}


if __name__ == "__main__":
    typer.run(main)
