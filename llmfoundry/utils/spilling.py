"""Moves tensors to disk, so that a whole model need not fit in memory."""

from pathlib import Path

import torch


def spilled(tensor: torch.Tensor, file: Path) -> torch.Tensor:
    """Writes `tensor` to `file`, and returns a tensor that is memory-mapped from there."""
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return torch.from_file(str(file), shared=False, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
