"""Kills a run at random moments, and checks that each one resumes to the unbroken run's records and weights.

    python scripts/kill_and_resume.py CONFIG --kills 30 --ranks 2

The run saves at every step, so that many kills land inside a save. Use a config that trains in a few seconds.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import typer

from llmfoundry.config import load_config


def start(config: Path, ranks: int, run: Path) -> psutil.Popen:
    """Starts a run, and returns its process once the run has made its first change to the folder."""
    every_step = "training.save_checkpoint_steps=1" if load_config(config).translator else "save_interval=1ba"
    settings = f"save_folder={run}", every_step, "autoresume=true", "ledger=true"
    command = [Path(sys.executable).with_name("composer"), "-n", ranks, "-m", "llmfoundry", "train", config, *settings]
    with run.with_suffix(".log").open("a") as log:
        process = psutil.Popen([str(part) for part in command], stderr=log, stdout=subprocess.DEVNULL)
    while not (run / "config.yaml").exists() and process.poll() is None:
        time.sleep(0.001)
    return process


def finish(process: psutil.Popen, run: Path) -> dict[str, Any]:
    """Waits for the run, and returns its metrics, ledger and weights, without the wall-clock times."""
    if process.wait():
        sys.exit(run.with_suffix(".log").read_text())
    lines = [json.loads(line) | {"seconds": None} for line in (run / "metrics.jsonl").read_text().splitlines()]
    files = *run.glob("ledger/*.jsonl"), *run.glob("final/*.safetensors")
    return {"metrics.jsonl": lines} | {str(file.relative_to(run)): file.read_bytes() for file in files}


def kill(process: psutil.Popen) -> None:
    family = [*process.children(recursive=True), process]
    for each in family:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    psutil.wait_procs(family, timeout=10)


def main(config: Path, kills: int = 30, ranks: int = 1, seed: int = 0) -> None:
    moments, inside_saves, failures = random.Random(seed), 0, 0
    with tempfile.TemporaryDirectory() as root:
        run = Path(root, "unbroken")
        expected = finish(start(config, ranks, run), run)
        seconds = (run / "final").stat().st_ctime - (run / "config.yaml").stat().st_mtime
        for trial in range(1, kills + 1):
            run, moment = Path(root, str(trial)), moments.uniform(0, seconds)
            process = start(config, ranks, run)
            time.sleep(moment)
            kill(process)
            unfinished = [path.name for path in run.rglob(".*") if path.suffix in (".partial", ".removed")]
            result = finish(start(config, ranks, run), run)
            differing = [name for name in expected | result if result.get(name) != expected.get(name)]
            inside_saves, failures = inside_saves + bool(unfinished), failures + bool(differing)
            print(f"{trial}: killed at {moment:.2f} s, leaving {unfinished}; differs in {differing}", flush=True)
    print(f"{kills - failures} of {kills} resumed to the unbroken result; {inside_saves} were killed inside a save.")
    raise typer.Exit(bool(failures))


if __name__ == "__main__":
    typer.run(main)
