"""Errors, seeds and file handling that every other part uses."""

from llmfoundry.utils.lazy import lazy_names

__getattr__ = lazy_names(__name__, build_tokenizer="builders")
