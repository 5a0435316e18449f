"""SQuAD's two measures of an answer."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from statistics import mean

_PUNCTUATION = str.maketrans("", "", string.punctuation)


def exact_and_f1(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """Each from 0 to 100. A prediction is held against the best of its references."""
    exact, f1 = [], []
    for prediction, answers in zip(predictions, references, strict=True):
        found, wanted = _words(prediction), [*map(_words, answers or [""])]
        exact.append(found in wanted)
        f1.append(max(_f1(found, each) for each in wanted))
    return {"exact": 100 * mean(exact), "f1": 100 * mean(f1)}


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split()


def _f1(found: list[str], wanted: list[str]) -> float:
    return 2 * (Counter(found) & Counter(wanted)).total() / (len(found) + len(wanted)) if found or wanted else 1.0
