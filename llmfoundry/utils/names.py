"""Names as people type them."""

import re

_BETWEEN_WORDS = re.compile(r"[\s_-]+")


def plain_name(name: str) -> str:
    """The same for `Chat Template` and `chat_template`."""
    return _BETWEEN_WORDS.sub("_", name.strip().lower())
