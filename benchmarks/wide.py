"""Every objective, task and command at its defaults, on a small input and on one ten times as large.

A command is timed from the start of its process to the end, and a call from Python once torch, transformers and peft
are imported. The baseline, a script of benchmarks/baselines.py, is timed in both ways. Our cache starts out empty.
"""

import importlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import typer

import llmfoundry
from benchmarks import made_up
from benchmarks.measuring import LIBRARIES, MODEL, VISION_MODEL, Figures, Runs, measure, print_table, processor, timed

_ENCODER, _T5, _TEACHER = (
    "distilbert/distilbert-base-uncased",
    "google-t5/t5-small",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
)
_OBJECTIVES: dict[str, dict[str, Any]] = {name: {} for name in ("sft", "dpo", "simpo", "orpo", "kto")} | {
    "distill": {"teacher": _TEACHER},
    "grpo": {"reward_funcs": ["benchmarks.baselines:varied_reward"], "max_completion_length": 16},
}
_BATCH_SIZE, _NEW_TOKENS = 8, 24
_COLUMNS = "", "input", "command (s)", "baseline", "ratio", "from Python (s)", "baseline", "ratio"


@dataclass(frozen=True)
class Case:
    command: Sequence[object]
    call: Callable[[], object] | None
    baseline: str
    """The name of a function in benchmarks/baselines.py."""

    arguments: Sequence[object]


@dataclass
class Cases:
    """Each method returns the case of one size. `out` is a folder that is empty whenever a contender starts."""

    data: Path | None
    scratch: Path
    _runs: dict[str, Path] = field(default_factory=dict)

    @property
    def out(self) -> Path:
        return self.scratch / "out"

    def objective(self, name: str, rows: int) -> Case:
        objective, file = {"name": name, **_OBJECTIVES[name]}, self._file(name, rows)
        # TRL's GRPO drops a batch that is not full.
        size = 1 if name == "grpo" else _BATCH_SIZE
        config = self._config(MODEL, file, objective=objective, global_train_batch_size=size)
        return self._training(config, "train_with_trl", MODEL, objective, file, size, self.out)

    def task(self, name: str, rows: int) -> Case:
        config = self._task_config(name, rows)
        model, file = config["model"]["pretrained_model_name_or_path"], self._file(name, rows)
        return self._training(config, "train_with_trainer", model, name, file, _BATCH_SIZE, self.out)

    def checking(self, name: str, rows: int) -> Case:
        file = self._file("sft", rows)
        yaml, shown = self._yaml(self._config(MODEL, file)), 5 if name == "preview" else None
        return Case([name, yaml], partial(getattr(llmfoundry, name), yaml), "tokenize", [MODEL, file, shown])

    def init(self, rows: int) -> Case:
        file = self._file("text-classification", rows)
        return Case(["init", file], None, "read", [file])

    def chunk(self, rows: int) -> Case:
        file = self._file("documents", rows)
        return Case(["chunk", file, "--out", self.out, "--name", "text"], None, "shuffle_into_files", [file, self.out])

    def eval(self, rows: int) -> Case:
        run, file = self._adapter(MODEL), self._file("sft", rows)
        call = partial(llmfoundry.evaluate, run, data=file, max_new_tokens=_NEW_TOKENS)
        command = ["eval", run, "--data", file, "--max-new-tokens", _NEW_TOKENS]
        return Case(command, call, "evaluate", [MODEL, run, file, _NEW_TOKENS])

    def generate(self, rows: int) -> Case:
        run, file = self._adapter(MODEL), self._file("sft", rows)
        call = partial(llmfoundry.generate, run, file=file, max_new_tokens=_NEW_TOKENS)
        command = ["generate", run, "--file", file, "--max-new-tokens", _NEW_TOKENS]
        return Case(command, call, "generate", [MODEL, run, file, _NEW_TOKENS])

    def predict(self, rows: int) -> Case:
        run, file = self._trained(self._task_config("text-classification", 8)), self._file("text-classification", rows)
        return Case(
            ["predict", run, "--file", file], partial(llmfoundry.predict, run, file=file), "predict", [run, file]
        )

    def translate(self, rows: int) -> Case:
        run, file = self._trained(self._task_config("translation", 8)), self.scratch / "source.txt"
        file.write_text("".join(row["en"] + "\n" for row in islice(self._rows("translation"), rows)))
        return Case(["translate", run, "--src", file], None, "translate", [run, file])

    def export(self, kind: Any, layers: int) -> Case:
        model = self._first_layers(layers)
        run, command = self._adapter(model), ["export", "--out", self.out, "--format", kind]
        call = partial(llmfoundry.export, run, out=self.out, format=kind)
        return Case([*command, run], call, "merge", [model, run, self.out])

    def report(self, steps: int) -> Case:
        run, page = self._adapter(self._first_layers(1), steps), self.out / "report.html"
        call = partial(llmfoundry.report, run, out=page)
        return Case(["report", run, "--out", page], call, "read", [run / "metrics.jsonl"])

    def on_images(self, name: str, images: int) -> Case:
        """Each image has two questions, and is one tile."""
        config = self._image_config(images)
        file = Path(config["train_loader"]["dataset"]["path"])
        if name == "sft":
            return self._training(config, "train_on_images", VISION_MODEL, file, _BATCH_SIZE, self.out)
        run = self._trained(self._image_config(1, seed=1))
        function, key = ("evaluate", "data") if name == "eval" else ("generate", "file")
        call = partial(getattr(llmfoundry, function), run, **{key: file}, max_new_tokens=_NEW_TOKENS)
        command = [name, run, f"--{key}", file, "--max-new-tokens", _NEW_TOKENS]
        return Case(command, call, f"{function}_on_images", [VISION_MODEL, run, file, _NEW_TOKENS])

    def _training(self, config: dict[str, Any], baseline: str, *arguments: object) -> Case:
        return Case(["train", self._yaml(config)], partial(llmfoundry.train, config), baseline, arguments)

    def _config(self, model: str, file: Path, **others: Any) -> dict[str, Any]:
        return {
            "model": {"pretrained_model_name_or_path": model, "peft_config": None if "task" in others else {}},
            "train_loader": {"dataset": {"path": str(file)}},
            "global_train_batch_size": _BATCH_SIZE,
            "max_duration": "1ep",
            "save_folder": str(self.out),
        } | others

    def _task_config(self, name: str, rows: int) -> dict[str, Any]:
        task = {"name": name} | ({"source_lang": "en", "target_lang": "de"} if name == "translation" else {})
        model = _T5 if name in ("translation", "summarization") else _ENCODER
        return self._config(model, self._file(name, rows), task=task)

    def _image_config(self, images: int, seed: int = 0) -> dict[str, Any]:
        (folder := self.scratch / f"images-{seed}").mkdir(exist_ok=True)
        file = made_up.write_images(folder / f"{images}.jsonl", images, questions=2, seed=seed)
        return self._config(VISION_MODEL, file, processor={"kwargs": {"do_image_splitting": False}})

    def _adapter(self, model: str, steps: int = 2) -> Path:
        others = {"max_duration": f"{steps}ba", "global_train_batch_size": 1, "optimizer": {"lr": 1e-4}}
        rows = made_up.write_once(
            self.scratch / "trained.jsonl", partial(made_up.chats, request=20, reply=20), count=steps
        )
        return self._trained(self._config(model, rows, **others))

    def _trained(self, config: dict[str, Any]) -> Path:
        if (key := repr(config)) not in self._runs:
            self._runs[key] = self.scratch / f"run-{len(self._runs)}"
            measure(_time, partial(llmfoundry.train, config | {"save_folder": str(self._runs[key])}), self.out)
        return self._runs[key]

    def _first_layers(self, count: int) -> str:
        if not (folder := self.scratch / f"layers-{count}").exists():
            measure(_save_first_layers, count, folder)
        return str(folder)

    def _yaml(self, config: dict[str, Any]) -> Path:
        (file := self.scratch / "run.yaml").write_text(json.dumps(config))
        return file

    def _file(self, kind: str, count: int) -> Path:
        return made_up.write_once(self.scratch / f"{kind}-{count}.jsonl", lambda _: self._rows(kind), count)

    def _rows(self, kind: str) -> Iterator[dict[str, Any]]:
        return made_up.rows_for(kind, made_up.workload("orders", self.data, self.scratch))


def main(
    data: Annotated[Path | None, typer.Argument(help="Has orders.jsonl. Else the rows are made up.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="A row's name.")] = None,
    runs: Runs = 1,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        cases = Cases(data and data.resolve(), Path(scratch))
        small: dict[str, tuple[Callable[[int], Case], int, str]] = {
            **{name: (partial(cases.objective, name), 2, "rows") for name in _OBJECTIVES},
            "grpo": (partial(cases.objective, "grpo"), 1, "prompts"),
            **{name: (partial(cases.task, name), 8, "rows") for name in made_up.TASKS},
            **{name: (partial(cases.checking, name), 2000, "rows") for name in ("validate", "preview")},
            "init": (cases.init, 10_000, "rows"),
            "chunk": (cases.chunk, 10_000, "rows"),
            "eval": (cases.eval, 3, "rows"),
            "generate": (cases.generate, 4, "rows"),
            "predict": (cases.predict, 100, "rows"),
            "translate": (cases.translate, 4, "rows"),
            **{f"export {kind}": (partial(cases.export, kind), 3, "layers") for kind in ("merged", "gguf")},
            "report": (cases.report, 20, "steps"),
            **{
                f"{name} on images": (partial(cases.on_images, name), 1, "images")
                for name in ("sft", "eval", "generate")
            },
        }
        rows = (
            [name, f"{size:,} {unit}", *_cells(make(size), cases.out, runs)]
            for name, (make, smallest, unit) in small.items()
            if not only or name in only
            for size in (smallest, 10 * smallest)
        )
        print_table(f"On {processor()}. Each time is the median of {runs}.", _COLUMNS, rows)


def _cells(case: Case, out: Path, runs: int) -> list[object]:
    def once() -> tuple[float, float, float, float]:
        command = _time(partial(_run_command, case.command, out), out)["seconds"]
        call = measure(_time, case.call, out)["seconds"] if case.call else 0.0
        started = time.perf_counter()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            after_imports = pool.submit(_run_baseline, case.baseline, case.arguments, out).result()
            return command, time.perf_counter() - started, call, after_imports

    command, script, call, after_imports = map(median, zip(*(once() for _ in range(runs)), strict=True))
    from_python = [call, after_imports, f"{after_imports / call:.1f}x"] if call else [""] * 3
    return [command, script, f"{script / command:.1f}x", *from_python]


def _time(work: Callable[[], object], out: Path) -> Figures:
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory(dir=out.parent) as old:
        if out.exists():
            out.rename(Path(old, "out"))
        out.mkdir()
        os.environ["LLMFOUNDRY_CACHE"] = cache
        return {"seconds": timed(work)}


def _run_command(arguments: Sequence[object], folder: Path) -> None:
    command, path = [sys.executable, "-m", "llmfoundry", *map(str, arguments)], str(Path(__file__).parent.parent)
    folder = folder if arguments[0] == "init" else Path()
    subprocess.run(command, check=True, stdout=sys.stderr, cwd=folder, env=os.environ | {"PYTHONPATH": path})


def _run_baseline(name: str, arguments: Sequence[object], out: Path) -> float:
    with redirect_stdout(sys.stderr):
        *_, baselines = map(importlib.import_module, [*LIBRARIES, "benchmarks.baselines"])
        return _time(partial(getattr(baselines, name), *arguments), out)["seconds"]


def _save_first_layers(count: int, folder: Path) -> Figures:
    import transformers

    transformers.AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=count).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return {}


if __name__ == "__main__":
    typer.run(main)
