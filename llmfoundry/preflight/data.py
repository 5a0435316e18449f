"""Tokenizes each data set, and accounts for every row that will not be trained as it stands."""

from collections.abc import Iterator
from contextlib import contextmanager

from llmfoundry.config import Config
from llmfoundry.config.data import DatasetConfig
from llmfoundry.config.run import HOLDOUT_LABEL
from llmfoundry.data.finetuning.cache import MOST_PROBLEMS_KEPT, Tally, tokenize_once
from llmfoundry.data.finetuning.encoding import RowEncoder
from llmfoundry.data.finetuning.loader import ExampleSet, IndexedLoader
from llmfoundry.data.layout import Layout
from llmfoundry.data.sources import Source
from llmfoundry.distributed.world import World
from llmfoundry.preflight.findings import Findings
from llmfoundry.utils import exceptions as errors

_PLACES_SHOWN = 5


@contextmanager
def located(key: str, findings: Findings) -> Iterator[None]:
    """Mark the errors found in this block with the loader that `key` belongs to."""
    known = len(findings.errors)
    yield
    location = errors.TrainDataLoaderLocation if key.startswith("train") else errors.EvalDataLoaderLocation
    for error in findings.errors[known:]:
        for problem in (error, *error.others):
            problem.location = location


def read_examples(
    dataset: DatasetConfig, source: Source, encoder: RowEncoder, tokenizer_digest: str, findings: Findings
) -> ExampleSet:
    rows = tokenize_once(source, encoder, tokenizer_digest)
    bad = rows.bad_rows
    if bad.count and dataset.on_bad_rows == "stop":
        unlisted = f"{bad.count - MOST_PROBLEMS_KEPT:,} more rows are bad. Set on_bad_rows: skip to leave them all out."
        rest = [errors.InvalidDatasetError(unlisted).at(dataset.source)] * (bad.count > MOST_PROBLEMS_KEPT)
        errors.raise_together([*bad.first, *rest])
    notes = [f"{_rows(tally)} {shortfall} ({_places(tally)})" for shortfall, tally in rows.shortfalls.items()]
    if bad.count:
        bad.first[0].others = bad.first[1:]
        notes.append(f"{_rows(bad)} skipped as bad. {bad.first[0]}")
    if not len(rows.table):
        reason = "; ".join(notes) or "it has no rows"
        raise errors.InvalidDatasetError(f"nothing is left to train or evaluate: {reason}.").at(dataset.source)
    findings.warnings += notes
    return ExampleSet.of_all(rows)


def build_loaders(
    config: Config, sets: dict[str, ExampleSet], layout: Layout, world: World
) -> tuple[IndexedLoader, dict[str, IndexedLoader]]:
    """The training loader, and the evaluation loaders by label."""
    dataset, batch_size = config.train_loader.dataset, config.global_train_batch_size
    train, held_out = sets["train_loader.dataset"], {}
    if dataset.holdout:
        train, held_out[HOLDOUT_LABEL] = train.split_holdout(dataset.holdout)
        if not len(train):
            raise errors.ConfigError("train_loader.dataset.holdout", "it leaves no row to train on.")
    if config.train_loader.drop_last and len(train) < batch_size:
        raise errors.NotEnoughDatasetSamplesError(
            dataset.source, dataset.split, batch_size // world.size, world.size, len(train), batch_size
        )
    held_out |= {loader.label: sets[f"{key}.dataset"] for key, loader in config.eval_loaders.items()}
    loader = IndexedLoader(
        train,
        batch_size,
        layout,
        world,
        shuffle_seed=dataset.shuffle_seed if dataset.shuffle else None,
        drop_last=config.train_loader.drop_last,
        most_steps_per_epoch=config.train_subset_num_batches if config.train_subset_num_batches > 0 else None,
    )
    subset = slice(_evaluation_rows(config, world))
    return loader, {
        label: IndexedLoader(rows.take(subset), batch_size, layout, world) for label, rows in held_out.items()
    }


def data_warnings(config: Config, loader: IndexedLoader) -> Iterator[str]:
    left_out = len(loader.examples) - loader.steps_per_epoch * loader.batch_size
    if left_out > 0:
        key = "train_subset_num_batches" if left_out >= loader.batch_size or not loader.drop_last else "drop_last"
        yield f"{key} leaves {left_out:,} of {len(loader.examples):,} examples out of each epoch."
    for key, dataset in config.datasets.items():
        for setting in ("system_prompt", "apply_chat_template"):
            if getattr(dataset, setting) != getattr(config.train_loader.dataset, setting):
                yield f"{key}.{setting} differs from train_loader's, so evaluation formats rows in another way."


def _evaluation_rows(config: Config, world: World) -> int | None:
    """eval_subset_num_batches counts llm-foundry's evaluation batches, which are per device."""
    if config.eval_subset_num_batches < 0:
        return None
    microbatch = config.device_train_microbatch_size
    per_device = config.device_eval_batch_size or (1 if microbatch == "auto" else microbatch)
    return config.eval_subset_num_batches * per_device * world.size


def _rows(tally: Tally) -> str:
    return "1 row is" if tally.count == 1 else f"{tally.count:,} rows are"


def _places(tally: Tally) -> str:
    return ", ".join(tally.first[:_PLACES_SHOWN]) + (", ..." if tally.count > _PLACES_SHOWN else "")
