"""Opens and checks every data set of a run, and builds its loaders."""

from collections.abc import Sequence
from dataclasses import dataclass

from llmfoundry.config import Config
from llmfoundry.config.run import HOLDOUT_LABEL
from llmfoundry.data.chunked.chunks import ChunkedSource, find_sources
from llmfoundry.data.finetuning.cache import TokenizedRows
from llmfoundry.data.finetuning.encoding import RowChecker
from llmfoundry.data.finetuning.loader import ExampleSet, IndexedLoader
from llmfoundry.data.finetuning.preprocessing import open_examples, run_code_file
from llmfoundry.data.readers.rows import ReadOptions
from llmfoundry.data.sources import Files, Source
from llmfoundry.distributed.world import World
from llmfoundry.models.hub import tokenizer_digest
from llmfoundry.preflight import indexed
from llmfoundry.preflight.chunked import chunked_data
from llmfoundry.preflight.data import TrainingData
from llmfoundry.preflight.findings import Findings
from llmfoundry.tasks.causal_lm import CausalLMTask


@dataclass(frozen=True)
class OpenedData:
    indexed: dict[str, Source]
    """By their keys in the config. One that cannot be opened is missing."""

    chunked: Sequence[ChunkedSource]


def open_data(config: Config, findings: Findings) -> OpenedData:
    for path in config.code_paths:
        findings.attempt(run_code_file, path)
    sources, chunked = {}, None
    for key, dataset in config.datasets.items():
        with findings.located(key):
            if config.is_chunked and dataset is config.train_loader.dataset:
                chunked = findings.attempt(find_sources, config.train_loader.dataset)
            elif source := findings.attempt(open_examples, dataset):
                sources[key] = source
    return OpenedData(sources, chunked or ())


def check_rows(config: Config, opened: OpenedData, findings: Findings) -> None:
    """As far as that can be done without a tokenizer."""
    for key, source in opened.indexed.items():
        dataset = config.datasets[key]
        with findings.located(key):
            findings.attempt(indexed.read_rows, dataset, source, RowChecker(dataset), "", findings)


def build_loaders(
    config: Config, opened: OpenedData, task: CausalLMTask, world: World, scans_all: bool, findings: Findings
) -> tuple[TrainingData | None, dict[str, IndexedLoader]]:
    """The training data unless it has errors, and the evaluation loaders by label."""
    digest, rows = tokenizer_digest(task.tokenizer), {}
    for key, source in opened.indexed.items():
        dataset = config.datasets[key]
        with findings.located(key):
            rows[key] = findings.attempt(indexed.read_rows, dataset, source, task.encoder(dataset), digest, findings)
    sets = {key: _joined([rows.get(name) for name in loader.sources(key)]) for key, loader in config.loaders.items()}
    evaluated = {loader.label: found for key, loader in config.eval_loaders.items() if (found := sets[key])}

    data = None
    with findings.located("train_loader"):
        if opened.chunked:
            encoder = task.record_encoder(config.train_loader.dataset)
            data = chunked_data(config, opened.chunked, encoder, digest, world, scans_all, findings)
            evaluated = _validation_sets(config, opened.chunked, task, digest, findings) | evaluated
        elif (whole := sets["train_loader"]) and (split := findings.attempt(indexed.split_off_holdout, config, whole)):
            train, held_out = split
            findings.warnings += indexed.leaks(train, evaluated)
            data = findings.attempt(indexed.indexed_data, config, train, task.layout, world, findings)
            evaluated = ({HOLDOUT_LABEL: held_out} if held_out else {}) | evaluated
    return data, {
        label: indexed.evaluation_loader(config, each, task.layout, world) for label, each in evaluated.items()
    }


def _joined(parts: Sequence[TokenizedRows | None]) -> ExampleSet | None:
    read = [part for part in parts if part]
    return ExampleSet.of_all(read) if len(read) == len(parts) else None


def _validation_sets(
    config: Config, sources: Sequence[ChunkedSource], task: CausalLMTask, digest: str, findings: Findings
) -> dict[str, ExampleSet]:
    """These are indexed, so that a bad line in them is found now and not at the first evaluation."""
    dataset, sets = config.train_loader.dataset, {}
    for source in (each for each in sources if each.validation_files):
        files, encoder = Files(source.validation_files, ReadOptions()), task.record_encoder(dataset)
        if rows := findings.attempt(indexed.read_rows, dataset, files, encoder, digest, findings):
            sets[f"{source.name}.val"] = ExampleSet.of_all([rows])
    return sets
