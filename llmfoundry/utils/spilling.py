"""Moves tensors to disk, so that a whole model need not fit in memory."""

import gc
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch


def spilled(tensor: torch.Tensor, file: Path) -> torch.Tensor:
    """Writes `tensor` to `file`, and returns a tensor that is memory-mapped from there."""
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return torch.from_file(str(file), shared=False, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)


@contextmanager
def scratch_beside(folder: Path, purpose: str) -> Iterator[Path]:
    """Yields a folder for `spilled`, and removes it afterwards. The block should drop its tensors before it ends.

    NFS cannot remove a file that is still mapped. So the scratch files lie outside the `folder` that is being written,
    where a failure to remove them cannot spoil it.
    """
    scratch = folder.with_name(f"{folder.name}.{purpose}.scratch")
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        yield scratch
    finally:
        if scratch.exists():
            # A model's modules refer to each other, so only the collector frees them.
            gc.collect()
            shutil.rmtree(scratch, ignore_errors=True)
