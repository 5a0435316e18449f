"""Tokenizes each indexed data set, and builds its loader."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from llmfoundry.config import Config
from llmfoundry.config.schema.data import DatasetConfig, FormatConfig
from llmfoundry.data.batch.layout import Layout
from llmfoundry.data.batch.steps import Example, TokenSequence
from llmfoundry.data.chat.images import ImageEncoder
from llmfoundry.data.digests import content_hash
from llmfoundry.data.encoder import EncodedRow, Encoder
from llmfoundry.data.indexed.loader import ExampleSet, IndexedLoader
from llmfoundry.data.indexed.order import Mix, PrefixGroups, repeats_of
from llmfoundry.data.indexed.store import TokenizedRows, tokenize_once
from llmfoundry.data.readers.sources import Source
from llmfoundry.data.weights import weight_of, with_weight
from llmfoundry.distributed.world import World
from llmfoundry.preflight.data import TrainingData
from llmfoundry.preflight.data.holdout import Split, seed_of_subsets
from llmfoundry.preflight.data.row_problems import about_duplicates, report_row_problems
from llmfoundry.preflight.findings import Findings, Notice
from llmfoundry.tasks.task import RowParser
from llmfoundry.utils import exceptions as errors
from llmfoundry.utils.key_names import user_key
from llmfoundry.utils.secrets import redact
from llmfoundry.utils.words import counted

_BATCHES_SAMPLED = 8
_ROWS_EVALUATED_AT_ONCE = 256


@dataclass(frozen=True)
class RowChecker:
    """An encoder for when there is no tokenizer. It finds the faults that need none, and gives each row one token."""

    parser: RowParser
    config: FormatConfig

    def identity(self) -> list[Any]:
        return [*self.parser.identity(), self.config.model_dump()]

    def parse(self, row: object) -> Any:
        return self.parser.parse(row, self.config)

    def __call__(self, row: object) -> EncodedRow:
        example, sequence = self.parse(row), TokenSequence(np.zeros(1, np.int32), np.ones(1, bool))
        return with_weight(EncodedRow([sequence], content_hash(example), example=example), weight_of(row, self.config))


def read_rows(
    config: FormatConfig,
    source: Source,
    encoder: Encoder,
    tokenizer_digest: str,
    findings: Findings,
    images: ImageEncoder | None = None,
) -> TokenizedRows:
    rows = tokenize_once(source, encoder, tokenizer_digest, config, images)
    notes = report_row_problems(rows.census, rows.files, config, findings)
    if not len(rows.table):
        reason = f"nothing is left to train or evaluate: {notes or 'it has no rows.'}"
        raise errors.InvalidDatasetError(reason).at(", ".join(rows.files[:3]))
    return rows


def indexed_data(config: Config, split: Split, layout: Layout, world: World, findings: Findings) -> TrainingData:
    rows, dataset, batch_size = split.train, config.train_loader.dataset, config.global_train_batch_size
    parts = config.train_loader.sources("train_loader").values()
    sizes = np.bincount(rows.locate()[0], minlength=len(parts)).tolist()
    mix = Mix(sizes, repeats_of(list(parts), sizes), seed_of_subsets(config, config.train_loader))
    first_epoch = rows.take(mix.epoch(0)[0])
    if tokens := config.global_train_batch_tokens:
        batch_size = max(1, round(tokens / first_epoch.column("tokens").mean()))
    if config.train_loader.drop_last and len(first_epoch) < batch_size:
        raise errors.NotEnoughDatasetSamplesError(
            dataset.source, dataset.split, batch_size // world.size, world.size, len(first_epoch), batch_size
        )
    loader = IndexedLoader(
        rows,
        batch_size,
        layout,
        world,
        shuffle_seed=dataset.shuffle_seed if dataset.shuffle else None,
        drop_last=config.train_loader.drop_last,
        most_steps_per_epoch=config.train_subset_num_batches if config.train_subset_num_batches > 0 else None,
        mix=mix,
        groups=_groups(dataset, rows, batch_size),
        is_weighted=True,
    )
    findings.warnings += _warnings(loader)
    lengths, counts = np.unique(rows.column("longest"), return_counts=True)
    figures: dict[str, Any] = {
        f"{name}_per_epoch": int(first_epoch.column(name).sum()) for name in ("tokens", "labelled_tokens")
    }
    if split.overlap:
        figures["left_out_as_evaluated"] = split.overlap.row_count
    if len(parts) > 1 or dataset.repeat or dataset.choose or dataset.max_rows:
        figures["parts"] = [_part_figures(number, part.source, rows, first_epoch) for number, part in enumerate(parts)]
    details, identity = [*map(_describe_part, figures.get("parts", ()))], {"tokens": split.digest}
    if of_images := "".join(part.digest_of_images for part in rows.parts):
        identity["images"] = of_images
    if images := _image_figures(rows):
        figures |= images
        details.append(_describe_images(images))
    return TrainingData(
        loader,
        identity=identity,
        examples=len(first_epoch),
        step_size=counted(batch_size, "example"),
        lengths=Counter(dict(zip(lengths.tolist(), counts.tolist(), strict=True))),
        longest=_costliest(config, rows, layout),
        first_batches=list(itertools.islice(loader.global_batches(), min(_BATCHES_SAMPLED, loader.steps_per_epoch))),
        used_ids=set().union(*(part.used_ids for part in rows.parts)),
        templated_rows=int(rows.column("is_templated").sum()),
        untemplated_pairs=int(rows.column("is_untemplated_pair").sum()),
        details=details,
        figures=figures,
    )


def _groups(dataset: DatasetConfig, rows: ExampleSet, batch_size: int) -> PrefixGroups | None:
    """An image is a long prefix too. Rows that are not shuffled keep their order, unless `keep_together` asks."""
    if dataset.keep_together:
        return rows.prefix_groups(batch_size)
    return (
        PrefixGroups.by_image(len(rows), *rows.subjects()) if dataset.keep_images_together and dataset.shuffle else None
    )


def _image_figures(rows: ExampleSet) -> dict[str, Any]:
    """Counts the images of the training rows. The tokens of an image include its markers."""
    if not len(tokens := rows.images()[1]):
        return {}
    known, costs = (np.concatenate([part.images.records[name] for part in rows.parts]) for name in ("token", "cost"))
    distinct, firsts = np.unique(known, return_index=True)
    costs = np.sort(costs[firsts[np.isin(distinct, tokens)]])
    per_image = {"median": int(costs[len(costs) // 2]), "largest": int(costs[-1])}
    return {"images": len(tokens), "distinct_images": len(costs), "tokens_per_image": per_image}


def _describe_images(figures: dict[str, Any]) -> str:
    median, largest = figures["tokens_per_image"].values()
    return (
        f"{counted(figures['images'], 'image')}, {figures['distinct_images']:,} of them distinct; "
        f"typically {median:,} tokens each, and at most {largest:,}"
    )


def _costliest(config: Config, rows: ExampleSet, layout: Layout) -> Example:
    """Returns the example that needs the most memory in a micro-batch of its own."""
    longest, tokens = rows.column("longest"), rows.column("tokens")
    measures = [longest if config.device_train_microbatch_size == "auto" else tokens]
    if layout.keeps_examples_whole:
        # A padded pair, a packed one and one that shares its prompt each have a different measure of cost.
        measures = [longest, tokens, tokens + rows.column("labelled_tokens")]
    candidates = rows.take(np.argmax(measures, axis=1)).examples()
    return max(candidates, key=lambda each: layout.arrange([each])[1].of_run(0, 1))


def _part_figures(number: int, source: str, rows: ExampleSet, epoch: ExampleSet) -> dict[str, Any]:
    """Returns the plan's figures for one part of a mixed data set, counted over one epoch."""
    own = epoch.of_part(number)
    labelled = int(own.column("labelled_tokens").sum())
    return {
        "source": redact(source),
        "rows": rows.of_part(number).row_count,
        "examples": len(own),
        "labelled_tokens": labelled,
        "share_of_examples": len(own) / len(epoch),
        "share_of_labelled_tokens": labelled / max(1, int(epoch.column("labelled_tokens").sum())),
    }


def _describe_part(part: dict[str, Any]) -> str:
    return (
        f"{part['source']}: {part['examples']:,} from {counted(part['rows'], 'row')}, "
        f"{part['share_of_examples']:.1%} of the examples and "
        f"{part['share_of_labelled_tokens']:.1%} of the labelled tokens"
    )


def evaluation_loader(config: Config, rows: ExampleSet, layout: Layout, world: World, is_test: bool) -> IndexedLoader:
    if config.eval_subset_num_batches > 0 and not is_test:
        # This setting counts llm-foundry's evaluation batches, which are per device.
        microbatch = config.device_train_microbatch_size
        per_device = config.device_eval_batch_size or (1 if microbatch == "auto" else microbatch)
        rows = rows.take(slice(config.eval_subset_num_batches * per_device * world.size))
    return IndexedLoader(rows, (config.device_eval_batch_size or _ROWS_EVALUATED_AT_ONCE) * world.size, layout, world)


def _warnings(loader: IndexedLoader) -> Iterator[Notice]:
    rows, count = loader.examples, loader.examples_per_epoch
    if loader.batch_size > count:
        size = f"{user_key('global_train_batch_size')} makes a step of {loader.batch_size:,} rows"
        fewer = "is only 1. Each step trains it" if count == 1 else f"are only {count:,}. Each step trains them all"
        yield Notice("large_batch", f"{size}, and there {fewer}.")
    if (idle := loader.world.size - min(loader.batch_size, count)) > 0:
        yield Notice("idle_ranks", f"A step has fewer rows than there are ranks, so {idle:,} of those will be idle.")
    left_out = count - loader.steps_per_epoch * loader.batch_size
    if left_out > 0:
        key = "train_subset_num_batches" if left_out >= loader.batch_size or not loader.drop_last else "drop_last"
        yield Notice("left_out", f"{key} leaves {left_out:,} of {count:,} examples out of each epoch.")
    yield from about_duplicates(rows)
