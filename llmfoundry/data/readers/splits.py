"""Tells training data from validation and test data by its name, with the keywords that `datasets` goes by."""

import re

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
