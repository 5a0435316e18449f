"""Checks an eole recipe's corpora and vocabularies, and builds its task and loaders."""

import itertools
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch

from llmfoundry.config import Config
from llmfoundry.config.eole import VALIDATION, Recipe
from llmfoundry.config.from_eole import weights_folder
from llmfoundry.data.finetuning.loader import ExampleSet, IndexedLoader
from llmfoundry.data.pairs.corpus import open_corpus
from llmfoundry.data.pairs.encoding import pair_sequence
from llmfoundry.data.pairs.learning import make_missing
from llmfoundry.data.pairs.loader import MOST_PAIRS_COUNTED, PairLoader
from llmfoundry.data.pairs.store import PairStore, store_once, width_of
from llmfoundry.data.pairs.vocabulary import (
    SIDES,
    TOKENS_FILE,
    Vocabularies,
    Vocabulary,
    read_model,
    read_tokens,
    sized,
    stored_tokens,
)
from llmfoundry.data.sources import Source
from llmfoundry.data.steps import Example
from llmfoundry.distributed.world import World
from llmfoundry.models.translator_weights import check_weights
from llmfoundry.preflight import indexed
from llmfoundry.preflight.data import TrainingData, account_for
from llmfoundry.preflight.findings import Findings, Notice
from llmfoundry.tasks.task import RUN_INFO
from llmfoundry.tasks.translator import TranslatorTask
from llmfoundry.utils.exceptions import ConfigError, InvalidDatasetError

_PAIRS_SAMPLED = 5000
_BATCHES_SAMPLED = 8
_UNKNOWN_IN_A_MISMATCH, _UNKNOWN_WORTH_A_WARNING = 0.1, 0.01
# A list of whole words may leave many out on purpose.
_UNKNOWN_WORDS_IN_A_MISMATCH = 0.5


def open_translator(config: Config, findings: Findings) -> tuple[TranslatorTask, dict[str, Source]]:
    """The task and each corpus. Nothing can be checked without these, so their errors are raised."""
    recipe, vocabularies = config.recipe, None
    assert recipe
    opened = {name: findings.attempt(open_corpus, corpus) for name, corpus in recipe.data.items()}
    corpora = {name: source for name, source in opened.items() if source}
    if corpora == opened:
        vocabularies = findings.attempt(_vocabularies, recipe, corpora, findings)
    if not vocabularies:
        findings.raise_errors()
    assert vocabularies
    return TranslatorTask(config, vocabularies), corpora


def prepare_translator(
    config: Config, world: World, findings: Findings
) -> tuple[TranslatorTask, TrainingData | None, dict[str, IndexedLoader]]:
    task, corpora = open_translator(config, findings)
    recipe, evaluated = task.recipe, {}
    if folder := weights_folder(recipe):
        findings.attempt(check_weights, task.empty_module().model, folder)
    stores = {name: findings.attempt(_store, task, name, corpora[name], findings) for name in recipe.training_corpora}
    if VALIDATION in corpora:
        dataset, digest = config.train_loader.dataset, task.vocabularies.digest()
        if rows := findings.attempt(
            indexed.read_rows, dataset, corpora[VALIDATION], task.encoder(dataset), digest, findings
        ):
            evaluated[VALIDATION] = indexed.evaluation_loader(
                config, ExampleSet.of_all([rows]), task.layout, world, False
            )
    read = {name: store for name, store in stores.items() if store}
    return task, _training_data(task, read, world) if read == stores else None, evaluated


def check_gpus(recipe: Recipe) -> None:
    wanted, found = len(recipe.training.gpu_ranks), torch.cuda.device_count()
    if wanted > found:
        overrides = f"'training.gpu_ranks={list(range(found))}'".replace(" ", "")
        overrides += f" training.world_size={found or 1}" * (recipe.training.world_size > 1)
        overrides += " training.compute_dtype=fp32" * (not found and recipe.training.compute_dtype != "fp32")
        reason = f"it asks for {wanted} GPU{'s' * (wanted > 1)}, and this machine has {found or 'none'}"
        raise ConfigError("training.gpu_ranks", f"{reason}. To train here, pass: {overrides}")


def _vocabularies(recipe: Recipe, corpora: Mapping[str, Source], findings: Findings) -> Vocabularies:
    """A model that is trained further keeps the tokens that it has."""
    start = Path(recipe.training.train_from or "")
    homes = start, start / RUN_INFO, start.parent.parent / RUN_INFO
    home = next((each for each in homes if recipe.training.train_from and (each / TOKENS_FILE).exists()), None)
    if home and (home / "src.spm.model").exists():
        inherited = Vocabularies.load(home)
        for side, vocabulary in zip(SIDES, inherited, strict=True):
            findings.attempt(_check_coverage, recipe, corpora, side, vocabulary, vocabulary, findings)
        return inherited
    if not home:
        make_missing(recipe, [corpora[name] for name in recipe.training_corpora])
    sides = []
    for number, side in enumerate(SIDES):
        file, model, most = recipe.vocabulary_of(side)
        tokens = stored_tokens(home)[number] if home else read_tokens(str(file))
        whole = Vocabulary(tokens, read_model(Path(model)) if model else None)
        sides.append(whole if home else Vocabulary(sized(tokens, most, recipe.vocab_size_multiple), whole.model))
        findings.attempt(_check_coverage, recipe, corpora, side, whole, sides[-1], findings)
    return Vocabularies(*sides)


def _check_coverage(
    recipe: Recipe, corpora: Mapping[str, Source], side: str, whole: Vocabulary, cut: Vocabulary, findings: Findings
) -> None:
    pieces: Counter[str] = Counter()
    for name, corpus in recipe.training_corpora.items():
        rows = itertools.islice(corpora[name].rows(), _PAIRS_SAMPLED)
        texts = [row[Vocabularies._fields[SIDES.index(side)]] for *_, row in rows if isinstance(row, dict)]
        pieces.update(itertools.chain(*whole.split(texts, not recipe.applies("sentencepiece", corpus))))
    in_file, in_model = (
        sum(count for piece, count in pieces.items() if piece not in each.ids) / (pieces.total() or 1)
        for each in (whole, cut)
    )
    file, model, _ = recipe.vocabulary_of(side)
    if start := recipe.training.train_from:
        file, model = f"the vocabulary of {start}", model and "the subword model"
    if not model and in_file > _UNKNOWN_WORDS_IN_A_MISMATCH:
        reason = f"{in_file:.0%} of the corpus's words are unknown to {file}"
        raise ConfigError(f"{side}_vocab", f"{reason}. If it lists pieces, add sentencepiece to transforms.")
    if model and in_file > _UNKNOWN_IN_A_MISMATCH:
        reason = f"{in_file:.0%} of the pieces that {model} makes of the corpus are unknown to {file}"
        raise ConfigError(f"{side}_vocab", f"{reason}. They do not match each other, or the corpus's language.")
    if in_model > _UNKNOWN_WORTH_A_WARNING:
        advice = f"Raise {side}_vocab_size." if in_model > in_file else f"{file} lacks them."
        message = f"{in_model:.1%} of a sample of the {side} pieces are unknown, and are trained as <unk>. {advice}"
        findings.warnings.append(Notice("unknown_tokens", message))


def _store(task: TranslatorTask, name: str, source: Source, findings: Findings) -> PairStore:
    store = store_once(source, task.corpus_encoder(task.recipe.data[name]))
    notes = account_for(
        store.census, source.files, task.config.first_dataset, findings, store.census.errors(source.files)
    )
    if not store.count:
        raise InvalidDatasetError(f"nothing is left to train: {' '.join(notes) or 'it has no lines.'}").at(store.file)
    return store


def _training_data(task: TranslatorTask, stores: Mapping[str, PairStore], world: World) -> TrainingData:
    recipe, training = task.recipe, task.recipe.training
    weighted = [(store, recipe.data[name].weight) for name, store in stores.items()]
    loader = PairLoader(weighted, training, task.config.seed, world)
    counts = "/".join(str(training.world_size * count) for count in training.accum_count)
    dropped = sum(
        (Counter({k.lower(): v.count for k, v in each.census.shortfalls.items()}) for each in stores.values()),
        Counter[str](),
    )
    return TrainingData(
        loader,
        identity={"tokens": " ".join([task.vocabularies.digest(), *(store.digest for store in stores.values())])},
        examples=sum(store.count for store in stores.values()),
        step_size=f"{counts} x {training.batch_size:,} {'tokens' if training.batch_type == 'tokens' else 'pairs'}",
        lengths=sum((store.lengths for store in stores.values()), Counter()),
        longest=max((_fullest_batch(store, recipe) for store in stores.values()), key=lambda each: each.tokens),
        # Each rank takes whole batches.
        first_batches=[batch * world.size for batch in loader.first_batches(_BATCHES_SAMPLED)],
        is_estimate=loader.clock_after(task.config.max_duration).examples > MOST_PAIRS_COUNTED,
        details=[f"{name}: {store.count:,} pairs, weight {recipe.data[name].weight}" for name, store in stores.items()]
        * (len(stores) > 1),
        figures={"dropped": dict(dropped), "vocabulary_sizes": [len(each.tokens) for each in task.vocabularies]},
    )


def _fullest_batch(store: PairStore, recipe: Recipe) -> Example:
    """The widest pair, as often as a batch has room for."""
    pairs, training = store.pairs(store.widest, store.widest + 1), recipe.training
    room = training.batch_size // (int(width_of(pairs)[0]) if training.batch_type == "tokens" else 1)
    count = min(max(room, training.batch_size_multiple), training.bucket_size, store.count * len(recipe.data))
    return Example(store.file, int(pairs["line"][0]), (pair_sequence(store.ids(pairs), pairs["source"][0]),) * count)
