"""Runs a function in a process of its own, and prints tables."""

import multiprocessing
import platform
import re
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Figures = dict[str, Any]


def measure(work: Callable[..., Figures], *arguments: Any) -> Figures:
    """Runs `work` in a new process, and adds `peak_gb`: the most memory that it and its workers held at once."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        future, peak = pool.submit(_with_own_peak, work, *arguments), 0
        while wait([future], timeout=0.25).not_done:
            peak = max(peak, _memory_of_workers())
        figures, own_peak = future.result()
    return {"peak_gb": max(peak, own_peak) / 1e9, **figures}


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table as Markdown."""
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in row) + " |")
    print(flush=True)


def processor() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{psutil.cpu_count()} cores of {name[1] if name else platform.machine()}"


def peak_resident_bytes() -> int:
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def _with_own_peak(work: Callable[..., Figures], *arguments: Any) -> tuple[Figures, int]:
    return work(*arguments), peak_resident_bytes()


def _memory_of_workers() -> int:
    """Returns the memory of the measured process and its workers, counting shared pages once.

    Reading that is slow, so it returns 0 for a process without workers, which reports its own peak.
    """
    with suppress(psutil.Error):
        for child in psutil.Process().children():
            if workers := child.children(recursive=True):
                return sum(each.memory_full_info().pss for each in (child, *workers))
    return 0
