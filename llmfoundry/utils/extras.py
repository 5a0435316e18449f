"""Libraries that are installed only on request."""

import importlib.util

from llmfoundry.utils.exceptions import ConfigError


def require(module: str, key: str) -> None:
    """`key` is the setting that asks for it."""
    if not importlib.util.find_spec(module):
        raise ConfigError(key, f"{module} is not installed. Run: pip install {module}")
