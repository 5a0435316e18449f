"""TensorBoard, MLflow and Weights & Biases. Each has a thread, so that a slow or failing one never holds up a run."""

import itertools
import json
import os
import queue
import re
import textwrap
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, ClassVar

from llmfoundry.config import Config
from llmfoundry.config.callback import RunView
from llmfoundry.config.schema.run import UserConfig
from llmfoundry.storage import folders
from llmfoundry.training.callbacks.listener import Listener
from llmfoundry.utils.exceptions import RunFolderError, check_format_version
from llmfoundry.utils.terminal import log

_ID_FORMAT_VERSION = 1
_SECONDS_TO_FINISH = 60
_MOST_FAILURES_IN_A_ROW = 10
_NOT_IN_MLFLOW_NAMES = re.compile(r"[^\w./ -]")
_AS_IN_LLM_FOUNDRY = {
    "loss": "LanguageCrossEntropy",
    "perplexity": "LanguagePerplexity",
    "token_accuracy": "TokenAccuracy",
}
_PRIVATE_SETTINGS: dict[str, Any] = {
    "loggers": True,
    "tokenizer": {"kwargs"},
    **dict.fromkeys(("train_loader", "eval_loader", "test_loader"), True),
}
_SAMPLE_COLUMNS = "prompt", "reference", "prediction"
_DESCRIBING_A_WANDB_RUN = "config", "notes", "tags"
# By itself W&B sends the command line, Slurm's variables, the host, the git remote and diff, the code and the output.
_DISCREET_WANDB = {
    "console": "off",
    "host": "",
    "x_disable_meta": True,
    "x_save_requirements": False,
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
}


class Tracker(Listener, ABC):
    """Sends the metrics and the samples from the main rank. Only its thread calls the tracker's library."""

    name: ClassVar[str]

    def __init__(self, config: Config, folder: Path) -> None:
        self._lines: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        super().__init__(self._lines.put)
        self._config, self._folder = config, folder
        self._settings: Any = getattr(config.loggers, self.name)

    def on_start(self, run: RunView) -> None:
        if run.is_main:
            arguments = run, run.step + 1
            self._thread = threading.Thread(None, self._work, f"llmfoundry-{self.name}", arguments, daemon=True)
            self._thread.start()

    def add_samples(self, lines: Sequence[Mapping[str, Any]]) -> None:
        self._lines.put({"step": lines[0]["step"], "samples": [*map(_sample_of, lines)]})

    def on_end(self, run: RunView) -> None:
        if run.is_main:
            self._lines.put(None)
            self._thread.join(_SECONDS_TO_FINISH)
            if self._thread.is_alive():
                log.warning(f"{self.name} is not answering, and may lack the last steps. metrics.jsonl has them all.")

    @abstractmethod
    def _session(self, run: RunView, first_step: int) -> AbstractContextManager[None]:
        """Returns the block within which the tracker is open."""

    @abstractmethod
    def _send_values(self, values: dict[str, float], step: int) -> None: ...

    @abstractmethod
    def _send_samples(self, samples: list[dict[str, str]], step: int) -> None: ...

    def _work(self, run: RunView, first_step: int) -> None:
        try:
            with self._session(run, first_step):
                self._send_all()
        except Exception as error:
            log.warning(f"{self.name} has failed, and the run goes on without it: {type(error).__name__}: {error}")

    def _send_all(self) -> None:
        failures = 0
        while line := self._lines.get():
            try:
                if isinstance(samples := line.get("samples"), list):
                    self._send_samples(samples, line["step"])
                else:
                    self._send_values(tracked_values(line), line["step"])
                failures = 0
            except Exception as error:
                if (failures := failures + 1) == _MOST_FAILURES_IN_A_ROW:
                    raise
                if failures == 1:
                    log.warning(f"{self.name} did not take step {line['step']}: {error!r}")

    def _identity(self, make: Callable[[], str]) -> str:
        """Returns the tracker's id for this run. It is stored, so that a resumed run logs to the same place."""
        file = self._folder / f"{self.name}.json"
        if not file.exists():
            folders.write_whole(file, json.dumps({"format_version": _ID_FORMAT_VERSION, "id": make()}).encode())
        stored = json.loads(file.read_text())
        check_format_version(stored["format_version"], _ID_FORMAT_VERSION, RunFolderError, file)
        return stored["id"]

    def _run_settings(self) -> dict[str, Any]:
        """Returns the run's settings, without those of the data and the trackers, and redacted."""
        if stored := self._config.origin.stored_file:
            return self._config.origin.redacted(stored.shareable)
        public = set(UserConfig.model_fields)
        settings = self._config.model_dump(mode="json", include=public, exclude_none=True, exclude=_PRIVATE_SETTINGS)
        return self._config.origin.redacted(settings)

    def _redacted(self, **settings: Any) -> dict[str, Any]:
        """Redacts some of a tracker's own settings: those that it shows, as opposed to those that say where it logs."""
        return self._config.origin.redacted({"loggers": {self.name: settings}})["loggers"][self.name]


class TensorBoard(Tracker):
    name = "tensorboard"

    @contextmanager
    def _session(self, run: RunView, first_step: int) -> Iterator[None]:
        from torch.utils.tensorboard import SummaryWriter

        root, name = Path(self._settings.log_dir).expanduser(), str(self._config.run_name)
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        unused = (each for each in names if not any((root / each).glob("events.out.tfevents.*")))
        folder = root / self._identity(lambda: next(unused))
        # purge_step hides the steps that an earlier start logged after the checkpoint that this one resumes from.
        with SummaryWriter(str(folder), purge_step=first_step, flush_secs=5) as self._writer:
            yield

    def _send_values(self, values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def _send_samples(self, samples: list[dict[str, str]], step: int) -> None:
        text = "\n\n".join("\n".join(f"{name}: {value}" for name, value in sample.items()) for sample in samples)
        # TensorBoard renders Markdown, in which indented lines stay as they are.
        self._writer.add_text("samples", textwrap.indent(text, "    "), step)


class Mlflow(Tracker):
    name = "mlflow"

    @contextmanager
    def _session(self, run: RunView, first_step: int) -> Iterator[None]:
        import mlflow

        self._client, self._entities = mlflow.MlflowClient(self._settings.tracking_uri), mlflow.entities
        self._run_id = self._identity(self._create_run)
        self._client.update_run(self._run_id, status="RUNNING")
        yield
        self._client.update_run(self._run_id, status="FAILED" if run.error else "FINISHED")

    def _create_run(self) -> str:
        client, settings = self._client, self._settings
        name = settings.experiment_name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        tags = self._redacted(tags=settings.tags)["tags"]
        new = client.create_run(experiment, tags=tags, run_name=settings.run_name or self._config.run_name)
        parameters = [self._entities.Param(key, str(value)[:500]) for key, value in self._run_settings().items()]
        client.log_batch(new.info.run_id, params=parameters)
        return new.info.run_id

    def _send_values(self, values: dict[str, float], step: int) -> None:
        now = int(1000 * time.time())
        named = {_NOT_IN_MLFLOW_NAMES.sub("_", name): value for name, value in values.items()}
        metrics = [self._entities.Metric(name, value, now, step) for name, value in named.items()]
        self._client.log_batch(self._run_id, metrics)

    def _send_samples(self, samples: list[dict[str, str]], step: int) -> None:
        self._client.log_dict(self._run_id, {"samples": samples}, f"samples/{step}.json")


class Wandb(Tracker):
    name = "wandb"

    @contextmanager
    def _session(self, run: RunView, first_step: int) -> Iterator[None]:
        import wandb

        kwargs = self._settings.init_kwargs
        described = {name: kwargs[name] for name in _DESCRIBING_A_WANDB_RUN if name in kwargs}
        shown = self._redacted(tags=self._settings.tags, init_kwargs=described)
        arguments = {
            "id": self._identity(lambda: uuid.uuid4().hex[:12]),
            "resume": "allow",
            "name": self._config.run_name,
            "config": self._run_settings(),
            **self._settings.model_dump(exclude={"init_kwargs"}, exclude_none=True),
            "tags": shown["tags"],
            **kwargs,
            **shown["init_kwargs"],
            "settings": {**_DISCREET_WANDB, **(kwargs.get("settings") or {})},
        }
        self._tracked = wandb.init(**arguments)
        # W&B's own step counter cannot go back to a checkpoint, so ours is logged as a metric.
        self._tracked.define_metric("*", step_metric="step")
        yield
        self._tracked.finish(exit_code=1 if run.error else 0)

    def _send_values(self, values: dict[str, float], step: int) -> None:
        self._tracked.log({**values, "step": step})

    def _send_samples(self, samples: list[dict[str, str]], step: int) -> None:
        import wandb

        table = wandb.Table(list(_SAMPLE_COLUMNS), [list(sample.values()) for sample in samples])
        self._tracked.log({"samples": table, "step": step})


def trackers_for(config: Config, folder: Path) -> list[Tracker]:
    """Returns those that `loggers` asks for. Each keeps its id in `folder`."""
    return [kind(config, folder) for kind in (TensorBoard, Mlflow, Wandb) if getattr(config.loggers, kind.name, None)]


def tracked_values(line: Mapping[str, Any]) -> dict[str, float]:
    """Returns the values of a line of metrics.jsonl, under llm-foundry's names where it has them."""
    values = {name: value for name, value in line.items() if name not in ("step", "eval")}
    if label := line.get("eval"):
        prefix = "metrics/eval" if label == "eval" else f"metrics/eval/{label}"
        return {f"{prefix}/{_AS_IN_LLM_FOUNDRY.get(name, name)}": value for name, value in values.items()}
    speeds = {"samples": line["examples"], "tokens": line["tokens"], "batches": 1}
    return {
        "loss/train/total": values.pop("loss"),
        **{f"throughput/{name}_per_sec": count / line["seconds"] for name, count in speeds.items()},
        **{f"train/{name}": value for name, value in values.items()},
    }


def _sample_of(line: Mapping[str, Any]) -> dict[str, str]:
    """The prompt starts with the names of its images. Their folders stay private."""
    prompt = "\n".join([*(Path(each).name for each in line.get("images", ())), str(line["prompt"])])
    return {name: str(line[name]) for name in _SAMPLE_COLUMNS} | {"prompt": prompt}
