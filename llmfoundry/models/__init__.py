"""Tokenizers, models and adapters, and the two pieces of the fast path that run inside a model."""
