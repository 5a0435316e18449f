"""Divides the rows into those that are trained and those that are evaluated, so that no prompt or image is in both."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from llmfoundry.config import Config
from llmfoundry.config.schema.data import HOLDOUT_LABEL, LoaderConfig
from llmfoundry.data.digests import CONTENT_HASHES
from llmfoundry.data.indexed.loader import ExampleSet
from llmfoundry.preflight.data.row_problems import notices_about
from llmfoundry.preflight.findings import Notice
from llmfoundry.utils.exceptions import ConfigError
from llmfoundry.utils.key_names import user_key

_Hashes = NDArray[np.int64]


_DATASET = "train_loader.dataset"
_MOST_EVALUATED_ANSWERS = 5
# A chat's opening is taken for a greeting if it goes on in more ways than this.
_MOST_FOLLOW_UPS = 16
# A prompt with more rows than both of these is a standing instruction, such as "Write a poem."
_MOST_ANSWERS, _LARGEST_SHARE = 100, 0.1


@dataclass(frozen=True)
class Split:
    train: ExampleSet
    evaluated: dict[str, ExampleSet]
    """All evaluation sets by label. Those that `holdout` and `carve` took come first."""

    overlap: ExampleSet
    """The rows that are left out of training because another file's evaluation rows have their prompts."""

    warnings: list[Notice]

    @property
    def digest(self) -> str:
        """Changes with the training data's tokens, and with the rows that evaluation files take from them."""
        digests = [part.digest for part in self.train.parts]
        if self.overlap:
            digests.append(hashlib.sha256(self.overlap.indices.astype("<i8").tobytes()).hexdigest())
        return " ".join(digests)


def split_rows(config: Config, rows: ExampleSet, of_loaders: Mapping[str, ExampleSet]) -> Split:
    """`rows` is all of `train_loader`'s data, and `of_loaders` holds the sets of the evaluation loaders by label."""
    train, set_aside = _set_aside(config, rows)
    is_overlap, warnings = np.zeros(len(train), bool), list[Notice]()
    for label, evaluated in of_loaders.items() if config.train_loader.dataset.on_overlap == "drop" else ():
        is_evaluated = _is_evaluated(config, rows, label, evaluated)[train.indices]
        what = f"left out of training, because {label!r} has the same prompt"
        warnings += notices_about(train, is_evaluated, "evaluation_overlap", what)
        is_overlap |= is_evaluated
    if is_overlap.all():
        raise _nothing_to_train("evaluation data")
    kept, all_sets = within_max_rows(config, "train_loader", train.take(~is_overlap)), {**set_aside, **of_loaders}
    warnings += (notice for label, each in all_sets.items() for notice in _leaks(kept, label, each))
    return Split(kept, all_sets, train.take(is_overlap), warnings)


def within_max_rows(config: Config, key: str, rows: ExampleSet) -> ExampleSet:
    """Applies `max_rows` to the rows of the loader that has this key in the config."""
    loader = config.loaders[key]
    return rows.limited([part.max_rows for part in loader.sources(key).values()], seed_of_subsets(config, loader))


def seed_of_subsets(config: Config, loader: LoaderConfig) -> int:
    return config.seed if loader.dataset.shuffle_seed is None else loader.dataset.shuffle_seed


def unseen(rows: ExampleSet, trained: ExampleSet) -> ExampleSet:
    """Returns those of `rows` whose prompts are not among the trained ones."""
    ours, theirs = _groups(rows, trained)
    return rows.take(~np.isin(ours, theirs))


def has_trained_image(rows: ExampleSet, trained: ExampleSet) -> NDArray[np.bool_]:
    """Returns which of `rows` have an image that a trained row is about."""
    positions, images = rows.images()
    return np.isin(np.arange(len(rows)), positions[np.isin(images, trained.subjects()[1])])


def evaluated_hashes(sets: Iterable[ExampleSet]) -> set[int]:
    """Returns the hashes by which chunks leave lines out: of each evaluation row's content, and of its prompt.

    Chunks are not read ahead, so only the evaluation rows can show that a prompt is a standing instruction.
    """
    hashes: set[int] = set()
    for rows in sets:
        prompts, counts = np.unique(rows.column("follow_up_hash"), return_counts=True)
        hashes.update(rows.column("content_hash").tolist(), prompts[counts <= _MOST_EVALUATED_ANSWERS].tolist())
    return hashes


def _set_aside(config: Config, rows: ExampleSet) -> tuple[ExampleSet, dict[str, ExampleSet]]:
    """Returns the training rows, and the evaluation sets that `holdout` and `carve` take from them, by label."""
    dataset, taken = config.train_loader.dataset, {}
    if not (dataset.holdout or dataset.carve):
        return rows, {}
    by_prompt = dataset.split_by == "prompt"
    groups = _joined_by_line(rows, _groups(rows)[0]) if by_prompt else rows.column("holdout_hash")
    if has_images := rows.column("images").any():
        groups = joined_by_image(rows, groups)
    if dataset.holdout:
        rows, taken[HOLDOUT_LABEL] = rows.split_holdout(dataset.holdout, groups)
    if dataset.carve and rows:
        shares = dict(sorted(dataset.carve.items(), reverse=True))
        counts = [int(share) if share >= 1 else max(1, round(share * rows.row_count)) for share in shares.values()]
        *carved, rows = rows.split_off(counts, config.seed, groups[rows.indices] if by_prompt or has_images else None)
        taken |= zip(shares, carved, strict=True)
    if not rows:
        reason = "the rows that are set aside for evaluation leave none to train on."
        if by_prompt:
            reason += " A document is set aside as a whole, and so are all rows that have one prompt."
        if has_images:
            reason += " The rows about one image are set aside together."
        raise ConfigError(f"{_DATASET}.{'carve' if dataset.carve else 'holdout'}", reason)
    return rows, taken


def _is_evaluated(config: Config, rows: ExampleSet, label: str, evaluated: ExampleSet) -> NDArray[np.bool_]:
    """Returns which training rows to leave out for the sake of one evaluation set."""
    by_prompt = config.train_loader.dataset.split_by == "prompt"
    ours, theirs = (
        _groups(rows, evaluated) if by_prompt else (each.column("content_hash") for each in (rows, evaluated))
    )
    is_evaluated = np.isin(ours, theirs)
    if not is_evaluated.all():
        return is_evaluated
    if label == config.test_label or not np.isin(theirs, ours).all():
        raise _nothing_to_train(repr(label))
    # Whoever validates on the training data itself wants to see how well it is learned.
    return ~is_evaluated


def _nothing_to_train(evaluated: str) -> ConfigError:
    reason = f"{evaluated} has the prompt of every training row, so its scores would show only what was memorized."
    advice = f"Evaluate other rows, as dataset.holdout does, or set {user_key(f'{_DATASET}.on_overlap')}: keep."
    return ConfigError(_DATASET, f"{reason} {advice}")


def _leaks(train: ExampleSet, label: str, rows: ExampleSet) -> Iterator[Notice]:
    is_leaked = np.isin(rows.column("content_hash"), train.column("content_hash"))
    yield from notices_about(rows, is_leaked, "evaluation_overlap", f"in both the training data and {label!r}")
    evaluated, trained = _prompts(rows, train)
    shares_prompt = np.isin(evaluated, trained) & ~is_leaked
    what = f"in {label!r} with a prompt that is also trained"
    yield from notices_about(rows, shares_prompt, "evaluation_overlap", what)
    shares_image = has_trained_image(rows, train) & ~shares_prompt & ~is_leaked
    what = f"in {label!r} with an image that is also trained"
    yield from notices_about(rows, shares_image, "evaluation_overlap", what)


def _prompts(*sets: ExampleSet) -> list[_Hashes]:
    return _by_set(_without_greetings(_column(sets, "prompt_hash"), _column(sets, "follow_up_hash")), sets)


def _groups(*sets: ExampleSet) -> list[_Hashes]:
    """Returns a hash for each row of each set. Rows with equal hashes belong on the same side of a split."""
    return _by_set(_without_instructions(np.concatenate(_prompts(*sets)), _column(sets, "content_hash")), sets)


def _joined_by_line(rows: ExampleSet, groups: _Hashes) -> _Hashes:
    """Joins the groups of the rows that `preprocessing_fn` has made of one line, since each gives the others away.

    Groups stay apart if that would join too many rows to hold out.
    """
    if not rows.column("item").any():
        return groups
    places = np.stack([rows.locate()[0], rows.column("file"), rows.column("line")], axis=1)
    everyone = np.arange(len(rows))
    return _without_instructions(groups[_first_tied(len(rows), (everyone, places), (everyone, groups))], groups)


def joined_by_image(rows: ExampleSet, groups: _Hashes) -> _Hashes:
    """Joins the groups of the rows that are about one image, whose hash then decides their side.

    If images that overlap tie most rows together, only the rows with the very same images stay joined.
    """
    positions, images = rows.subjects()
    members, starts = np.unique(positions, return_index=True)
    hashes, of_sets = groups.copy(), groups.copy()
    hashes[members], of_sets[members] = images[starts] % CONTENT_HASHES, rows.sum_by_row(positions, images)[members]
    firsts = _first_tied(len(rows), (positions, images), (np.arange(len(rows)), groups))
    return np.where(np.bincount(firsts)[firsts] > len(rows) / 2, of_sets, hashes[firsts])


def _first_tied(count: int, *ties: tuple[NDArray[np.int64], _Hashes]) -> NDArray[np.int64]:
    """Returns the first row that each is tied to, through any number of others. A tie gives some rows a key each."""
    numbered = [(positions, np.unique(keys, axis=0, return_inverse=True)[1].ravel()) for positions, keys in ties]
    firsts, before = np.arange(count), np.arange(0)
    while not np.array_equal(firsts, before):
        before = firsts.copy()
        for positions, numbers in numbered:
            lowest = np.full(len(numbers), count)
            np.minimum.at(lowest, numbers, firsts[positions])
            np.minimum.at(firsts, firsts[positions], lowest[numbers])
            firsts = firsts[firsts]
    return firsts


def _without_greetings(prompts: _Hashes, follow_ups: _Hashes) -> _Hashes:
    """Returns each row's prompt, or its follow-up if the prompt is an opening that tells no chats apart."""
    distinct = np.unique(follow_ups, return_index=True)[1]
    openings, ways = np.unique(prompts[distinct], return_counts=True)
    is_greeting = (ways > _MOST_FOLLOW_UPS) | (len(openings) == 1)
    return np.where(np.isin(prompts, openings[is_greeting]), follow_ups, prompts)


def _without_instructions(prompts: _Hashes, contents: _Hashes) -> _Hashes:
    """Returns each row's prompt, or its whole content if so many rows have that prompt that it cannot be held out."""
    distinct, rows = np.unique(prompts, return_counts=True)
    is_common = (rows > max(_MOST_ANSWERS, _LARGEST_SHARE * len(prompts))) | (len(distinct) == 1)
    return np.where(np.isin(prompts, distinct[is_common]), contents, prompts)


def _column(sets: tuple[ExampleSet, ...], name: str) -> _Hashes:
    return np.concatenate([each.column(name) for each in sets])


def _by_set(hashes: _Hashes, sets: tuple[ExampleSet, ...]) -> list[_Hashes]:
    return np.split(hashes, np.cumsum([len(each) for each in sets[:-1]], dtype=int))
