"""Normalizes names that users may spell in several ways."""

import re

_BETWEEN_WORDS = re.compile(r"[\s_-]+")


def plain_name(name: str) -> str:
    """Returns a name in lower case with underscores, so that `Chat Template` becomes `chat_template`."""
    return _BETWEEN_WORDS.sub("_", name.strip().lower())
