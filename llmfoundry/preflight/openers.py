"""How a task and its data are opened: a pretrained model with data sets, or a new translator with parallel corpora.

The commands ask `opener_for(config)`, and so work alike for both.
"""

import datetime
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from llmfoundry.config import Config
from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.config.schema.model import ModelConfig
from llmfoundry.data.encoder import Encoder
from llmfoundry.data.indexed.loader import ExampleSet, IndexedLoader
from llmfoundry.data.readers.reader import ReadOptions
from llmfoundry.data.readers.sources import Files, Source
from llmfoundry.data.translation.corpus import open_corpus
from llmfoundry.data.translation.vocabulary import Vocabularies
from llmfoundry.distributed.world import World
from llmfoundry.preflight import resolve
from llmfoundry.preflight.data import TrainingData
from llmfoundry.preflight.data.loaders import OpenedData, build_loaders, check_rows, open_data, untrained_rows
from llmfoundry.preflight.data.translation import open_translator, prepare_translator
from llmfoundry.preflight.data.untrained_tokens import with_untrained_tokens
from llmfoundry.preflight.findings import Findings
from llmfoundry.preflight.model import check_ort
from llmfoundry.preflight.rl import with_rollouts
from llmfoundry.preflight.task import (
    prepare_frozen_task,
    prepare_parser,
    prepare_task,
    with_objective,
    with_pinned_frozen_model,
)
from llmfoundry.preflight.tools import check_tools
from llmfoundry.preflight.warnings import idle_settings
from llmfoundry.tasks import TASKS
from llmfoundry.tasks.class_labels import LabelParser
from llmfoundry.tasks.task import RowParser, Task
from llmfoundry.tasks.translator import TranslatorTask
from llmfoundry.utils.exceptions import ConfigError, NoModelError

Prepared = tuple[Task, TrainingData | None, dict[str, IndexedLoader]]
"""The task, the training data unless it has errors, and the evaluation loaders by label."""


@dataclass(frozen=True)
class TrainingSource:
    source: Source
    encoder: Encoder
    dataset: FormatConfig


class Opener(ABC):
    HAS_BASE_MODEL: ClassVar[bool]

    def __init__(self, config: Config, findings: Findings) -> None:
        self._config, self._findings = config, findings

    @abstractmethod
    def prepare(self, world: World, today: datetime.date, scans_all: bool) -> Prepared:
        """Checks and tokenizes all the data, for a run."""

    @abstractmethod
    def new_task(self) -> Task:
        """Builds the task of a run that has not started, from as few rows as possible."""

    @abstractmethod
    def stored_task(self, run_info: Path, parser: RowParser | None = None) -> Task:
        """Builds the task of a run that has started. `run_info` has what `Task.store_info` wrote."""

    @abstractmethod
    def with_weights_in(self, final: Path | None) -> Config:
        """Returns the config that loads `final/`. With None, the weights are going to be read from a checkpoint."""

    @abstractmethod
    def sources(self) -> list[Source]:
        """Returns every source whose rows are known by their lines, for training and for evaluation."""

    @abstractmethod
    def training_sources(self, task: Task) -> list[TrainingSource]: ...

    def untrained_rows(self, task: Task, first: int | None) -> Mapping[str, ExampleSet]:
        """Returns those of the first rows that are left out because of other rows, by the reason."""
        return {}


class DataSetOpener(Opener):
    HAS_BASE_MODEL = True

    @cached_property
    def _opened(self) -> OpenedData:
        return open_data(self._config, self._findings)

    def prepare(self, world: World, today: datetime.date, scans_all: bool) -> Prepared:
        opened, findings = self._opened, self._findings
        config = resolve.with_dataset_revisions(self._config, opened.indexed)
        config = with_objective(config, opened.indexed, findings)
        pinned = findings.attempt(with_pinned_frozen_model, config)
        config = pinned or config
        parser = prepare_parser(config, opened.indexed, findings)
        task = prepare_task(config, parser, today, findings, opened.indexed)
        if config.ort:
            findings.attempt(check_ort, task.config if task else config, task and task.architecture, world)
        if not task:
            data, evaluated = check_rows(config, opened, parser, world.data_parallel, findings)
            findings.raise_errors()
            findings.warnings += idle_settings(config, bool(evaluated))
            counts = {label: len(rows) for label, rows in evaluated.items()}
            known = {"examples": data.examples if data else 0, "eval_examples": counts}
            raise NoModelError(known | ({"labels": parser.labels} if parser.labels else {}))
        check_tools(task, findings)
        # A teacher can change the layout, so it comes before the loaders.
        if pinned:
            task.frozen_task = findings.attempt(prepare_frozen_task, task)
        data, eval_loaders = build_loaders(opened, task, world.data_parallel, scans_all, findings)
        if data:
            parts = (part for each in eval_loaders.values() for part in each.examples.parts)
            used = data.used_ids.union(*(part.used_ids for part in parts))
            findings.attempt(_check_vocabulary, max(used), task.architecture.get_text_config().vocab_size)
            task.is_templated = bool(data.templated_rows)
            config = findings.attempt(with_untrained_tokens, config, task, data.used_ids, findings) or task.config
            if isinstance(data.loader, IndexedLoader):
                config = resolve.with_examples_per_step(config, data.loader.batch_size)
            task = task.with_config(config)
            data = with_rollouts(data, task)
        return task, data, eval_loaders

    def new_task(self) -> Task:
        config = with_objective(self._config, self._opened.indexed, self._findings)
        return self._task(config, prepare_parser(config, self._opened.indexed, self._findings), self._opened.indexed)

    def stored_task(self, run_info: Path, parser: RowParser | None = None) -> Task:
        config = self._config
        if not parser:
            needs_labels = issubclass(TASKS[config.task.name].PARSER, LabelParser) and not config.task.labels
            sources = self._opened.indexed if needs_labels else {}
            if config.task.name == "question-answering" and config.task.allow_no_answer is None:
                # The rows still say it, if they are there.
                sources = open_data(config, Findings()).indexed
            parser = prepare_parser(config, sources, self._findings)
        return self._task(config, parser, {})

    def with_weights_in(self, final: Path | None) -> Config:
        config = self._config
        if not final:
            return config
        if config.saves_adapter:
            model = config.model.with_changes({"peft_config": None, "pretrained_lora_id_or_path": str(final)})
        else:
            trusted = config.model.model_dump(include={"trust_remote_code", "use_kernels"})
            model = ModelConfig(pretrained_model_name_or_path=str(final), **trusted)
        return config.with_changes({"model": model, "tokenizer.name": str(final), "optimizer.disable_grad": []})

    def sources(self) -> list[Source]:
        return list(self._opened.indexed.values())

    def training_sources(self, task: Task) -> list[TrainingSource]:
        loader, indexed = task.config.train_loader, self._opened.indexed
        if task.config.is_chunked:
            folders = (Files([chunk.path for chunk in each.chunks], ReadOptions()) for each in self._opened.chunked)
            return [TrainingSource(each, task.record_encoder(loader.dataset), loader.dataset) for each in folders]
        parts = loader.sources("train_loader").items()
        return [TrainingSource(indexed[key], task.encoder(part), part) for key, part in parts if key in indexed]

    def untrained_rows(self, task: Task, first: int | None) -> Mapping[str, ExampleSet]:
        return untrained_rows(self._opened, task, first)

    def _task(self, config: Config, parser: RowParser, sources: Mapping[str, Source]) -> Task:
        task = prepare_task(config, parser, datetime.date.today(), self._findings, sources)
        self._findings.raise_errors()
        assert task
        return task


class CorpusOpener(Opener):
    HAS_BASE_MODEL = False

    def prepare(self, world: World, today: datetime.date, scans_all: bool) -> Prepared:
        # Corpora can take an hour to read, so the problems that are known by now do not wait for theirs.
        self._findings.raise_errors()
        return prepare_translator(self._config, world, self._findings)

    def new_task(self) -> Task:
        task, _ = open_translator(self._config, self._findings)
        self._findings.raise_errors()
        return task

    def stored_task(self, run_info: Path, parser: RowParser | None = None) -> Task:
        return TranslatorTask(self._config, Vocabularies.load(run_info))

    def with_weights_in(self, final: Path | None) -> Config:
        return self._config.with_changes({"translator.weights_folder": final and str(final)})

    def sources(self) -> list[Source]:
        return [open_corpus(corpus) for corpus in TranslatorTask.settings_in(self._config).all_corpora]

    def training_sources(self, task: Task) -> list[TrainingSource]:
        assert isinstance(task, TranslatorTask)
        dataset = task.config.first_dataset
        return [TrainingSource(open_corpus(each), task.corpus_encoder(each), dataset) for each in task.settings.corpora]


def opener_for(config: Config, findings: Findings | None = None) -> Opener:
    kind = CorpusOpener if config.loader_kind == "pairs" else DataSetOpener
    return kind(config, Findings() if findings is None else findings)


def _check_vocabulary(largest_id: int, size: int) -> None:
    if largest_id >= size:
        reason = f"it gives the id {largest_id}, and the model has {size} embeddings."
        raise ConfigError("tokenizer", f"{reason} Use the model's own tokenizer, or model.allow_embedding_resizing.")
