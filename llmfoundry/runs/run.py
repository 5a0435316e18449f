"""A run folder as it is read afterwards, with `final/` or one of its checkpoints for the weights."""

from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from llmfoundry.checkpoints import upgrade
from llmfoundry.checkpoints.records import METRICS, read_records
from llmfoundry.checkpoints.run_folder import FINAL, RECORD, REPORT, check_final, final_step, is_finished, kept_start
from llmfoundry.checkpoints.store import CHECKPOINTS, Checkpoint, find_checkpoint
from llmfoundry.checkpoints.stored_config import CONFIG, check_run_folder_version, is_own_run
from llmfoundry.config import Config, load_config
from llmfoundry.config.user_code import UserCode, with_each_code
from llmfoundry.data.readers.reader import parsed
from llmfoundry.data.rows.examples import Chat
from llmfoundry.data.rows.formats import parse_row
from llmfoundry.distributed.world import settle_deepspeed_device
from llmfoundry.engines.engine import WEIGHT, TensorShard, trained_parameters
from llmfoundry.engines.precision import COMPUTE_DTYPES
from llmfoundry.models.generation.generator import USUAL_NEW_TOKENS
from llmfoundry.models.identity import TOWER, tower_digests
from llmfoundry.preflight.data.loaders import open_data
from llmfoundry.preflight.findings import Findings
from llmfoundry.preflight.openers import opener_for
from llmfoundry.preflight.plan import Plan
from llmfoundry.storage import folders
from llmfoundry.storage.location import Location, Url, locate
from llmfoundry.storage.spill import spilled
from llmfoundry.tasks.task import RUN_INFO, RowParser, Task, TaskModule
from llmfoundry.utils.exceptions import RunFolderError, UserError
from llmfoundry.utils.reports import read_report
from llmfoundry.utils.secrets import with_variables
from llmfoundry.utils.terminal import log

_ROWS_SAMPLED = 100


@dataclass(frozen=True)
class Run:
    location: Location
    folder: Path
    """The run folder on this machine. For a run in an object store, it has a copy of the small files."""

    named: Location
    """The path that the user gave: the run folder itself, its `final/`, or a checkpoint."""

    trust_code: bool = False
    """Whether the code that the config names may run, even if the run is not the user's own."""

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        """The checkpoint to take the weights from, or None if they come from `final/`."""
        if self.named in (self.location, self.location / FINAL) and self.is_finished:
            return None
        if not (found := find_checkpoint(self.named)):
            raise RunFolderError("It has no final/ and no checkpoint yet.").at(str(self.named))
        if self.named == self.location:
            log.warning(f"The run has not finished, so this uses {found.folder}.")
        return found

    @cached_property
    def is_finished(self) -> bool:
        with reading(self.location):
            return is_finished(self.location)

    @cached_property
    def step(self) -> int:
        """The step whose weights the run stands for. Under `keep_best`, that of `final/` need not be the last."""
        if self.checkpoint:
            return self.checkpoint.state.clock.steps
        return final_step(self.folder) or upgrade.final_step(self.config(), self.location, self.metrics)

    @cached_property
    def final(self) -> Path:
        """The model's folder. From an object store, it is downloaded when it is first needed."""
        if isinstance(self.location, Url):
            with reading(self.location):
                (self.location / FINAL).download_folder(self.folder / FINAL)
        check_final(self.folder / FINAL)
        return self.folder / FINAL

    @cached_property
    def report(self) -> dict[str, Any]:
        """The validation report of the run's last start. It is empty if the folder has none."""
        file = self.folder / REPORT
        return {"warnings": [], "plan": {}, **(read_report(file) if file.exists() else {})}

    @property
    def has_images(self) -> bool:
        return bool(self.report["plan"].get("has_images"))

    @property
    def longest_sequence(self) -> int:
        """The number of tokens in the longest sequence of the training data, or 0 if the run has no report."""
        return max((each["up_to"] for each in self.report["plan"].get("length_histogram", ())), default=0)

    @property
    def longest_reply(self) -> int:
        """The most tokens that a reply gets by default. It may be as long as anything that was trained."""
        return self.config().task.max_new_tokens or max(USUAL_NEW_TOKENS, self.longest_sequence)

    @property
    def training_dtype(self) -> torch.dtype:
        """The type that the run computed in. Quantized weights were made from it, and dequantized to it."""
        return COMPUTE_DTYPES[self.report["plan"].get("precision", "fp32")]

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl, without the figures that were no finite number."""
        lines = read_records(self.folder / METRICS)
        return [{name: value for name, value in line.items() if value is not None} for line in lines]

    def config(self) -> Config:
        """Returns the run's config, adjusted for one process on this machine."""
        config = upgrade.of_run(load_config(self.folder / CONFIG, is_for_training=False))
        text, home = (self.folder / CONFIG).read_bytes(), self.report.get("working_directory", "")
        if not (self.trust_code or is_own_run(self.location, text, home)):
            config = with_each_code(config, lambda key, code: UserCode.of(code, key, is_trusted=False))
            models = "model", *config.objective.frozen_models
            config = config.with_changes({f"{key}.trust_remote_code": False for key in models})
        if start := self.report.get("starting_checkpoint"):
            config = config.with_changes({"starting_checkpoint": kept_start(self.location) or with_variables(start)})
        if not config.task.labels and (labels := self.report["plan"].get("labels")):
            # The model has these labels, whatever its data would give now.
            config = config.with_changes({"task.labels": labels})
        precision = "fp32" if config.precision == "fp32" else "auto"
        alone = {"fsdp_config": None, "deepspeed_config": None, "context_parallel_size": 1, "ort": False}
        return config.with_changes({**alone, "precision": precision})

    def has_its_base(self, task: Task) -> bool:
        return self._is_as_stored(task.config, task.base_digests())

    def has_its_data(self, plan: Plan) -> bool:
        return self._is_as_stored(plan.config, plan.digests, "tokens")

    def has_its_reference(self, plan: Plan) -> bool:
        """Returns whether the teacher or the reference, if the run has one, is as it was in training."""
        return not plan.reference_digest or self._is_as_stored(plan.config, plan.digests, "reference")

    def task(self, config: Config, parser: RowParser | None = None) -> Task:
        return opener_for(config).stored_task(self.folder / RUN_INFO, parser)

    def tuned_task(self, config: Config) -> Task:
        """Returns the task whose `load_module`, followed by `restore`, gives the trained model."""
        if self.checkpoint:
            config = upgrade.with_model_of(upgrade.of_checkpoint(self.checkpoint, config), config)
        task = self.task(opener_for(config).with_weights_in(None if self.checkpoint else self.final))
        config = task.config
        if self._builds_on_its_base(config) and not self.has_its_base(task):
            reason = "These are no longer the weights and the config.json that the run started from."
            advice = "Put those back, since the run holds only what it trained."
            raise RunFolderError(f"{reason} {advice}").at(config.model.pretrained_model_name_or_path)
        tower = self.report.get("digests", {}).get(TOWER)
        if self.checkpoint and tower and tower != tower_digests(config.model).get(TOWER):
            reason = "It is no longer the adapter that the run started from, whose vision tower is in no checkpoint."
            raise RunFolderError(f"{reason} Put that back.").at(str(config.model.pretrained_lora_id_or_path))
        counted = self.report["plan"].get("templated_examples")
        task.is_templated = _starts_with_chats(config) if counted is None and task.template else bool(counted)
        task.tools, task.had_images = self.report["plan"].get("tools"), self.has_images
        return task

    def restore(self, module: TaskModule) -> TaskModule:
        if self.checkpoint:
            trained = trained_parameters(module)
            for parameter in trained.values():
                parameter.data = parameter.data.contiguous()
            self.checkpoint.read_weights(
                TensorShard(name, WEIGHT, tuple(each.shape), 0, each.detach().view(-1))
                for name, each in trained.items()
            )
        return module

    def load_mapped(self, config: Config, scratch: Path) -> tuple[Task, TaskModule]:
        """Returns the trained module, whose weights stay on the disk as stored. A checkpoint's go to `scratch`."""
        task = self.tuned_task(config.with_changes({"fast_path": False}))
        module = task.load_module(None)
        trained = trained_parameters(module)
        shapes = {name: tuple(parameter.shape) for name, parameter in trained.items()}
        for name, weight in self.checkpoint.whole_weights(shapes) if self.checkpoint else ():
            trained[name].data = spilled(weight, scratch / name)
        return task, module.eval()

    def _builds_on_its_base(self, config: Config) -> bool:
        figures = self.report["plan"]
        is_partial = figures.get("trained_parameters") != figures.get("parameters")
        # These figures leave out a frozen tower.
        is_partial |= self.has_images and not config.model.train_vision
        return is_partial and config.model.pretrained_model_name_or_path != str(self.folder / FINAL)

    def _is_as_stored(self, config: Config, now: Mapping[str, str], *names: str) -> bool:
        """Whether the named digests, or else all of `now`, are the run's. One that the run did not store passes."""
        stored = upgrade.digests(self.report.get("digests", {}), config, now)
        return all(stored.get(name, now[name]) == now[name] for name in names or now)


def _starts_with_chats(config: Config) -> bool:
    dataset = config.first_dataset
    if dataset.apply_chat_template or config.is_chunked or not config.task.is_causal:
        return bool(dataset.apply_chat_template)
    with suppress(UserError):
        for source in open_data(config, Findings()).indexed.values():
            rows = (row for *_, row in islice(source.rows(), _ROWS_SAMPLED) if isinstance(row, str | dict))
            return any(isinstance(parse_row(parsed(row), dataset), Chat) for row in rows)
    return False


@contextmanager
def opened_run(path: str | Path, trust_code: bool = False) -> Iterator[Run]:
    """In this block the working directory is the run's own, where its relative paths start."""
    named = locate(path).resolve()
    location = named.parent.parent if named.parent.name == CHECKPOINTS else named
    with reading(named):
        if named.name == FINAL and not (named / CONFIG).exists():
            location = named.parent
        if not ((location / CONFIG).exists() and named.exists()):
            reason = "It is not a run's save_folder, nor its final/ or one of its checkpoints."
            raise RunFolderError(reason).at(str(path))
    check_run_folder_version(location)
    settle_deepspeed_device()
    with _on_this_machine(location) as folder:
        run = Run(location, folder, named, trust_code)
        home = Path(run.report.get("working_directory", "."))
        with chdir(home if home.is_dir() else Path()):
            yield run


@contextmanager
def _on_this_machine(location: Location) -> Iterator[Path]:
    if isinstance(location, Path):
        yield location
        return
    with TemporaryDirectory(dir=folders.cache_folder().resolve(), ignore_cleanup_errors=True) as folder:
        with reading(location):
            location.download_folder(Path(folder), lambda name: name == CONFIG or RECORD.fullmatch(name))
        yield Path(folder)


@contextmanager
def reading(location: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunFolderError(f"Cannot read it: {error.strerror}.").at(str(location)) from None
