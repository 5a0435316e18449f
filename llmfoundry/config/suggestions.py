"""Finds the name that a misspelt one was meant to be."""

import difflib
from collections.abc import Iterable

LEAST_LIKENESS = 0.75
"""Two names that are less alike than this are different words, and suggesting one for the other would mislead."""


def nearest_name(written: str, names: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(written, list(names), 1, LEAST_LIKENESS)), None)
