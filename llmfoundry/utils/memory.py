"""How much memory this job may take, on the host and on its device, and what memory the CPU's libraries keep.

Slurm or a container may allow less than the machine has. A setting of glibc or oneDNN applies to the whole process.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from llmfoundry.utils.process_state import end_of_the_call

if TYPE_CHECKING:
    import torch

_OWN_GROUPS, _GROUPS_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the files of the limit and of the usage, and the prefix of the lines in memory.stat.
_NAMES = ("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def total_host_bytes() -> int:
    return min([psutil.virtual_memory().total + psutil.swap_memory().total, *(limit for limit, _ in _limits())])


def available_host_bytes() -> int:
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _limits())])


def free_bytes(device: "torch.device") -> int:
    """Returns how much more memory this process can take on its device."""
    import torch

    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return available_host_bytes() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def control_groups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's control groups, v1 and v2, and of their parents, whose limits apply too."""
    lines = _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            folders = Path(group), *Path(group).parents
            yield from (_GROUPS_ROOT / controllers / each.relative_to("/") for each in folders)


def keep_freed_memory() -> None:
    """For speed. Otherwise each micro-batch would fault in the pages that the one before it has returned."""
    _set_thresholds(trim=-1, mmap=2**25)


def keep_large_blocks() -> None:
    """The same for blocks of over 32 MB, such as an embedding's gradient. Mapping those is a tenth of a small step."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        end_of_the_call().callback(ctypes.CDLL(None).mallopt, _M_MMAP_MAX, 2**16)


def return_freed_memory() -> None:
    """For sharding, whose short-lived buffers would leave holes in the heap that are larger than the shards."""
    _set_thresholds(trim=2**25, mmap=2**19)


def limit_cached_kernels() -> None:
    """oneDNN keeps a megabyte for each of its last 1,024 shapes, and the shapes of a micro-batch seldom come back."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")


def _limits() -> Iterator[tuple[int, int]]:
    """Yields each limit, with the bytes that are in use under it. Cached files give way, so they do not count."""
    for folder in control_groups("memory"):
        for limit, usage, prefix in _NAMES:
            # A group without a limit lacks these files, or has "max" in the first.
            with suppress(OSError, ValueError):
                most, used = (int((folder / name).read_text()) for name in (limit, usage))
                figures = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield most, used - sum(int(figures.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
    # Slurm may enforce its limit without a control group, by polling the size of each process.
    per_node, per_cpu, cpus = (
        int(os.environ.get(f"SLURM_{name}") or 0) for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if megabytes := per_node or per_cpu * cpus:
        yield megabytes * 2**20, psutil.Process().memory_info().rss * int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _set_thresholds(trim: int, mmap: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        _call_mallopt(trim, mmap)
        # The thresholds cannot be read. These are the ones that glibc's own reach in a process with large arrays.
        end_of_the_call().callback(_call_mallopt, trim=2**26, mmap=2**25)


def _call_mallopt(trim: int, mmap: int) -> None:
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, trim)
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, mmap)
