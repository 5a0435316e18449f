"""Tells training data from validation and test data by its name, with the keywords that `datasets` goes by."""

import re
from collections.abc import Sequence

TRAIN, VALIDATION, TEST = "train", "validation", "test"

_KEYWORDS = {
    TRAIN: ("train", "training"),
    VALIDATION: ("validation", "valid", "dev", "val"),
    TEST: ("test", "testing", "eval", "evaluation"),
}
_BETWEEN_WORDS = re.compile(r"[-._ 0-9/\\]+")


def split_named_in(name: str) -> str | None:
    """Returns the split whose keyword is a word of `name`, as `test` is of `chats_test-01.jsonl`."""
    words = _BETWEEN_WORDS.split(name.lower())
    return next((split for split, keywords in _KEYWORDS.items() if any(word in keywords for word in words)), None)


def choose_split(names: Sequence[str], split: str | None, purpose: str) -> list[str]:
    """Returns those of a folder's entries that a loader is to read.

    `split` is the user's choice, and without one the loader's `purpose` decides. Training then takes all that is not
    named as validation or test data. Evaluation takes its own split, or else the other one, or else everything.
    """
    named = {name: split_named_in(name) for name in names}
    if split:
        chosen = [
            name for name in names if name == split or re.search(rf"(?<![^\W_]){re.escape(split)}(?![a-z])", name)
        ]
        return chosen or [name for name in names if named[name] == split]
    if len(set(named.values())) == 1:
        return list(names)
    if purpose == TRAIN:
        return [name for name in names if named[name] in (TRAIN, None)]
    wanted = next((each for each in (purpose, VALIDATION, TEST) if each in named.values()), None)
    return [name for name in names if not wanted or named[name] == wanted]
