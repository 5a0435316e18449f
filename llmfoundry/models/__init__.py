"""Tokenizers, models and adapters, and the parts of the fast path that run inside a model."""
