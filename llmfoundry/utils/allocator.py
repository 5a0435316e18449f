"""Tells glibc's allocator what to do with freed tensors on a CPU. Each setting applies to the whole process."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """For speed. Otherwise each micro-batch would fault in the pages that the one before it has returned."""
    _set_thresholds(trim=-1, mmap=2**25)


def return_freed_memory() -> None:
    """For sharding, whose short-lived buffers would leave holes in the heap that are larger than the shards."""
    _set_thresholds(trim=2**25, mmap=2**19)


def _set_thresholds(trim: int, mmap: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, trim)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, mmap)
