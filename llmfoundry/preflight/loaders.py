"""Opens and checks every data set of a run, and builds its loaders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from llmfoundry.config import Config
from llmfoundry.config.data import FormatConfig
from llmfoundry.data.chunked.chunks import ChunkedSource, find_sources
from llmfoundry.data.finetuning.cache import TokenizedRows
from llmfoundry.data.finetuning.encoding import Encoder
from llmfoundry.data.finetuning.loader import ExampleSet, IndexedLoader
from llmfoundry.data.finetuning.preprocessing import open_examples, run_code_file
from llmfoundry.data.layout import Layout
from llmfoundry.data.padded import PaddedLayout
from llmfoundry.data.readers.rows import ReadOptions
from llmfoundry.data.readers.splits import TEST, TRAIN, VALIDATION
from llmfoundry.data.sources import Files, Source
from llmfoundry.distributed.world import World
from llmfoundry.models.hub import tokenizer_digest
from llmfoundry.preflight import indexed
from llmfoundry.preflight.chunked import chunked_data
from llmfoundry.preflight.data import TrainingData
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
    sources, chunked = {}, None
    for key, dataset in config.datasets.items():
        with findings.located(key):
            if config.is_chunked and dataset is config.train_loader.dataset:
                chunked = findings.attempt(find_sources, config.train_loader.dataset)
            elif source := findings.attempt(open_examples, dataset, _PURPOSES.get(key.split(".")[0], VALIDATION)):
                sources[key] = source
    return OpenedData(sources, chunked or ())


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
    data, evaluated = _read_indexed(config, opened, task.encoder, digest, task.layout, world, findings)
    if opened.chunked:
        with findings.located("train_loader"):
            encoder = task.record_encoder(config.train_loader.dataset)
            data = chunked_data(config, opened.chunked, encoder, world, scans_all, findings)
            evaluated = _validation_sets(config, opened.chunked, task, digest, findings) | evaluated
    loaders = {
        label: indexed.evaluation_loader(config, each, task.layout, world, is_test=label == config.test_label)
        for label, each in sorted(evaluated.items(), key=lambda pair: pair[0] == config.test_label)
    }
    return data, loaders


def _read_indexed(
    config: Config,
    opened: OpenedData,
    encoder_for: Callable[[FormatConfig], Encoder],
    digest: str,
    layout: Layout,
    world: World,
    findings: Findings,
) -> tuple[TrainingData | None, dict[str, ExampleSet]]:
    rows = {}
    for key, source in opened.indexed.items():
        dataset = config.datasets[key]
        with findings.located(key):
            rows[key] = findings.attempt(indexed.read_rows, dataset, source, encoder_for(dataset), digest, findings)
    sets = {key: _joined([rows.get(name) for name in loader.sources(key)]) for key, loader in config.loaders.items()}
    evaluated = {
        loader.label: indexed.within_max_rows(config, key, found)
        for key, loader in config.eval_loaders.items()
        if (found := sets[key])
    }
    with findings.located("train_loader"):
        if not ((whole := sets["train_loader"]) and (split := findings.attempt(indexed.set_aside, config, whole))):
            return None, evaluated
        train, evaluated = indexed.within_max_rows(config, "train_loader", split[0]), split[1] | evaluated
        findings.warnings += indexed.leaks(train, evaluated)
        return findings.attempt(indexed.indexed_data, config, train, layout, world, findings), evaluated


def _joined(parts: Sequence[TokenizedRows | None]) -> ExampleSet | None:
    read = [part for part in parts if part]
    return ExampleSet.of_all(read) if len(read) == len(parts) else None


def _validation_sets(
    config: Config, sources: Sequence[ChunkedSource], task: Task, digest: str, findings: Findings
) -> dict[str, ExampleSet]:
    """Tokenizes each source's validation files, so that a bad line is found now and not at the first evaluation."""
    dataset, sets = config.train_loader.dataset, {}
    for source in (each for each in sources if each.validation_files):
        files, encoder = Files(source.validation_files, ReadOptions()), task.record_encoder(dataset)
        if rows := findings.attempt(indexed.read_rows, dataset, files, encoder, digest, findings):
            sets[f"{source.name}.val"] = ExampleSet.of_all([rows])
    return sets
