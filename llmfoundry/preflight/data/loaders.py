"""Opens and checks every data set of a run, and builds its loaders."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from llmfoundry.config import Config
from llmfoundry.config.schema.data import FormatConfig
from llmfoundry.data.batch.layout import Layout
from llmfoundry.data.batch.padded import PaddedLayout
from llmfoundry.data.chat.images import ImageEncoder
from llmfoundry.data.chunked.chunks import ChunkedSource, find_sources
from llmfoundry.data.encoder import Encoder
from llmfoundry.data.indexed.loader import ExampleSet, IndexedLoader
from llmfoundry.data.indexed.store import TokenizedRows, tokenize_once
from llmfoundry.data.readers.files import TEST, TRAIN, VALIDATION
from llmfoundry.data.readers.reader import ReadOptions
from llmfoundry.data.readers.sources import Files, FirstRows, Source
from llmfoundry.data.rows.preprocessing import open_examples, run_code_file
from llmfoundry.distributed.world import World
from llmfoundry.models.hub import tokenizer_digest
from llmfoundry.preflight.data import TrainingData, indexed
from llmfoundry.preflight.data.chunked import chunked_data
from llmfoundry.preflight.data.holdout import evaluated_hashes, split_rows, within_max_rows
from llmfoundry.preflight.data.row_problems import lost_rows_error
from llmfoundry.preflight.findings import Findings
from llmfoundry.tasks.task import RowParser, Task

_PURPOSES = {"train_loader": TRAIN, "test_loader": TEST}


@dataclass(frozen=True)
class OpenedData:
    indexed: dict[str, Source]
    """The indexed data sets by their keys in the config. One that could not be opened is left out."""

    chunked: Sequence[ChunkedSource]


def open_data(config: Config, findings: Findings) -> OpenedData:
    for path in config.code_paths:
        findings.attempt(run_code_file, path)
    sources: dict[str, Source] = {}
    evaluated: list[str] = []
    chunked, train = None, config.train_loader.dataset
    # Evaluation data comes first, so that a folder or a pattern of training files can leave its files out.
    for key, dataset in sorted(config.datasets.items(), key=lambda pair: pair[0].startswith("train_loader")):
        purpose = _PURPOSES.get(key.split(".")[0], VALIDATION)
        with findings.located(key):
            if config.is_chunked and dataset is train:
                chunked = findings.attempt(find_sources, train)
            elif source := findings.attempt(open_examples, dataset, purpose, evaluated if purpose == TRAIN else ()):
                sources[key] = source
                evaluated += source.files if purpose != TRAIN and train.on_overlap == "drop" else ()
    return OpenedData({key: sources[key] for key in config.datasets if key in sources}, chunked or ())


def check_rows(
    config: Config, opened: OpenedData, parser: RowParser, world: World, findings: Findings
) -> tuple[TrainingData | None, dict[str, ExampleSet]]:
    """Checks the rows as far as that can be done without a tokenizer."""
    return _read_indexed(config, opened, partial(indexed.RowChecker, parser), "", PaddedLayout(), world, findings)


def build_loaders(
    opened: OpenedData, task: Task, world: World, scans_all: bool, findings: Findings
) -> tuple[TrainingData | None, dict[str, IndexedLoader]]:
    """Returns the training data unless it has errors, and the evaluation loaders by label."""
    config, digest = task.config, tokenizer_digest(task.tokenizer)
    data, evaluated = _read_indexed(config, opened, task.encoder, digest, task.layout, world, findings, task.images)
    if opened.chunked:
        with findings.located("train_loader"):
            evaluated = _validation_sets(config, opened.chunked, task, digest, findings) | evaluated
            encoder = task.record_encoder(config.train_loader.dataset)
            if config.train_loader.dataset.on_overlap == "drop":
                encoder.evaluated = evaluated_hashes(evaluated.values())
            data = chunked_data(config, opened.chunked, encoder, world, scans_all, findings)
    loaders = {
        label: indexed.evaluation_loader(config, each, task.layout, world, is_test=label == config.test_label)
        for label, each in sorted(evaluated.items(), key=lambda pair: pair[0] == config.test_label)
    }
    return data, loaders


def untrained_rows(opened: OpenedData, task: Task, first: int | None = None) -> dict[str, ExampleSet]:
    """Returns the rows of `train_loader` that a run does not train, by the reason.

    With `first`, only so many rows of each training data set are split, unless a subset is drawn from all of them.
    """
    config, digest = task.config, tokenizer_digest(task.tokenizer)
    dataset = config.train_loader.dataset
    draws_from_all = dataset.carve or any(part.max_rows for part in dataset.parts or [dataset])
    drops_overlap = config.eval_loaders and dataset.on_overlap == "drop"
    if opened.chunked or not (draws_from_all or dataset.holdout or drops_overlap):
        return {}
    sources = dict(opened.indexed)
    if first and not draws_from_all:
        sources |= {key: FirstRows(sources[key], first) for key in config.train_loader.sources("train_loader")}
    datasets = config.datasets
    rows = {
        key: tokenize_once(each, task.encoder(datasets[key]), digest, datasets[key], task.images)
        for key, each in sources.items()
    }
    whole, evaluated = _of_loaders(config, rows)
    if not whole:
        return {}
    split = split_rows(config, whole, evaluated)
    set_aside = (each for label, each in split.evaluated.items() if label not in evaluated)
    is_held_out = np.isin(whole.indices, np.concatenate([each.indices for each in (split.overlap, *set_aside)]))
    is_unused = ~is_held_out & ~np.isin(whole.indices, split.train.indices)
    return {"held out for evaluation": whole.take(is_held_out), "left out by max_rows": whole.take(is_unused)}


def _read_indexed(
    config: Config,
    opened: OpenedData,
    encoder_for: Callable[[FormatConfig], Encoder],
    digest: str,
    layout: Layout,
    world: World,
    findings: Findings,
    images: ImageEncoder | None = None,
) -> tuple[TrainingData | None, dict[str, ExampleSet]]:
    rows = {}
    for key, source in opened.indexed.items():
        with findings.located(key):
            rows[key] = _read(config, key, source, encoder_for(config.datasets[key]), digest, findings, images)
    whole, evaluated = _of_loaders(config, rows)
    with findings.located("train_loader"):
        if not (whole and (split := findings.attempt(split_rows, config, whole, evaluated))):
            return None, evaluated
        findings.warnings += split.warnings
        return findings.attempt(indexed.indexed_data, config, split, layout, world, findings), split.evaluated


def _read(
    config: Config,
    key: str,
    source: Source,
    encoder: Encoder,
    digest: str,
    findings: Findings,
    images: ImageEncoder | None = None,
) -> TokenizedRows | None:
    rows = findings.attempt(indexed.read_rows, config.datasets[key], source, encoder, digest, findings, images)
    if rows and (error := lost_rows_error(config, key, rows.census, rows.files)):
        findings.errors.append(error)
    return rows


def _of_loaders(
    config: Config, rows: Mapping[str, TokenizedRows | None]
) -> tuple[ExampleSet | None, dict[str, ExampleSet]]:
    """Returns all rows of `train_loader`, and those of each evaluation loader by label. `rows` are by data set."""
    sets = {key: _joined([rows.get(name) for name in loader.sources(key)]) for key, loader in config.loaders.items()}
    return sets["train_loader"], {
        loader.label: within_max_rows(config, key, found)
        for key, loader in config.eval_loaders.items()
        if (found := sets[key])
    }


def _joined(parts: Sequence[TokenizedRows | None]) -> ExampleSet | None:
    read = [part for part in parts if part]
    return ExampleSet.of_all(read) if len(read) == len(parts) else None


def _validation_sets(
    config: Config, sources: Sequence[ChunkedSource], task: Task, digest: str, findings: Findings
) -> dict[str, ExampleSet]:
    """Tokenizes each source's validation files, so that a bad line is found now and not at the first evaluation."""
    dataset, sets = config.train_loader.dataset.as_evaluated(), {}
    for source in (each for each in sources if each.validation_files):
        files, encoder = Files(source.validation_files, ReadOptions()), task.record_encoder(dataset)
        if rows := _read(config, "train_loader.dataset", files, encoder, digest, findings):
            sets[f"{source.name}.val"] = ExampleSet.of_all([rows])
    return sets
