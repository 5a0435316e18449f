"""Times whole commands, from the start of Python to its end: `validate`, and `eval` and `generate` on both paths."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import made_up
from benchmarks.contenders import Job
from benchmarks.measuring import print_table, processor

_NEW_TOKENS = {"intents": 8, "math": 64}
_ROWS, _REPEATS = 15, 3
_IMPORTS = "import gc, os; gc.disable(); import peft; from transformers import LlamaForCausalLM; os._exit(0)"


def main(data: Annotated[Path | None, typer.Argument(help="Has math.jsonl and intents.jsonl.")] = None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch, rows = Path(folder), []
        for name, new_tokens in _NEW_TOKENS.items():
            rows += _generating(made_up.workload(name, data, scratch).resolve(), new_tokens, scratch)
        header = "command", "workload", "new tokens", "ours (s)", "fast_path: false (s)", "ratio", "same replies"
        print_table(f"{_ROWS} rows on {processor()}", header, rows)
        config = _write_config(Job(made_up.workload("math", data, scratch).resolve()), scratch / "unused")
        commands: dict[str, list[object]] = {
            "validate": ["-m", "llmfoundry", "validate", config],
            "its imports alone": ["-c", _IMPORTS],
        }
        fastest = [[name, min(_run(*each)[0] for _ in range(_REPEATS))] for name, each in commands.items()]
        print_table(f"The fastest of {_REPEATS} starts", ["", "seconds"], fastest)


def _generating(file: Path, new_tokens: int, scratch: Path) -> list[list[object]]:
    asked, folder = scratch / "asked.jsonl", scratch / file.stem
    asked.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[-_ROWS:]))
    _run("-m", "llmfoundry", "train", _write_config(Job(file, steps=2), folder), "optimizer.lr=1e-3")
    commands = {"eval": ["--json", "--data", asked], "generate": ["--file", asked]}

    def outcomes() -> list[tuple[float, str]]:
        return [
            _run("-m", "llmfoundry", name, folder, *options, "--max-new-tokens", new_tokens)
            for name, options in commands.items()
        ]

    ours = outcomes()
    stored = folder / "config.yaml"
    stored.write_text(stored.read_text().replace("fast_path: true\n", "") + "fast_path: false\n")
    return [
        [name, file.stem, new_tokens, own, stock, f"{stock / own:.1f}x", _replies(output) == _replies(stock_output)]
        for name, (own, output), (stock, stock_output) in zip(commands, ours, outcomes(), strict=True)
    ]


def _replies(output: str) -> list[object]:
    return [each.get("rows", each) for each in map(json.loads, output.splitlines())]


def _write_config(job: Job, folder: Path) -> Path:
    file = folder.with_suffix(".yaml")
    file.write_text(json.dumps({**job.config(), "save_folder": str(folder)}))
    return file


def _run(*arguments: object) -> tuple[float, str]:
    started = time.perf_counter()
    output = subprocess.run(
        [sys.executable, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    return time.perf_counter() - started, output


if __name__ == "__main__":
    typer.run(main)
