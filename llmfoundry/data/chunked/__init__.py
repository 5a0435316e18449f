"""Corpora too large to index: jsonl chunks that each rank streams its own part of."""

from llmfoundry.utils.lazy import lazy_names

__all__ = ["ChunkedDataset"]

# `llmfoundry chunk` lives in this package too, and needs no torch.
__getattr__ = lazy_names(__name__, ChunkedDataset="dataset")
