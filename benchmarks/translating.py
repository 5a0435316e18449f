"""Trains an eole YAML here and in eole by turns, with the same vocabularies. Run it in the corpus's folder."""

import re
import subprocess
import tempfile
from pathlib import Path
from statistics import mean
from typing import Annotated, Any

import typer
import yaml

from benchmarks.measuring import Figures, measure, print_table, processor

_WARM_UP = 10


def ours(recipe: dict[str, Any]) -> Figures:
    import llmfoundry

    lines: list[dict[str, Any]] = []
    llmfoundry.train(recipe, callback=lines.append)
    steps = [line for line in lines if "eval" not in line][_WARM_UP:]
    return {"speed": sum(line["labelled_tokens"] for line in steps) / sum(line["seconds"] for line in steps)}


def theirs(recipe: dict[str, Any], eole: Path, scratch: Path) -> float:
    """Trains with eole, and returns the target tokens per second that eole itself reports."""
    (scratch / "eole.yaml").write_text(yaml.safe_dump(recipe))
    done = subprocess.run([eole, "train", "-config", scratch / "eole.yaml"], capture_output=True, text=True, check=True)
    return mean(map(float, re.findall(r"/\s*(\d+) tok/s", done.stdout + done.stderr)[1:]))


def main(
    config: Path,
    eole: Annotated[Path, typer.Argument(help="The eole command of its own environment.")],
    steps: int = 60,
    rounds: int = 2,
) -> None:
    rows = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as scratch:
            recipe = yaml.safe_load(config.read_bytes()) | {"report_every": _WARM_UP, "valid_metrics": []}
            recipe["training"] |= {"train_steps": steps, "model_path": f"{scratch}/ours"}
            own = measure(ours, recipe)["speed"]
            recipe["training"]["model_path"] = f"{scratch}/theirs"
            other = theirs(recipe, eole, Path(scratch))
        rows.append([round(own), round(other), own / other])
    print_table(f"Target tokens a second, on {processor()}", ["llmfoundry", "eole", "ratio"], rows)


if __name__ == "__main__":
    typer.run(main)
