"""Corpora too large to index: jsonl chunks that each rank streams its own part of."""

from typing import Any

__all__ = ["ChunkedDataset"]


def __getattr__(name: str) -> Any:
    # `llmfoundry chunk` lives in this package too, and needs no torch.
    if name != "ChunkedDataset":
        raise AttributeError(name)
    from llmfoundry.data.chunked.dataset import ChunkedDataset

    return ChunkedDataset
