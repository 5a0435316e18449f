"""Times us beside a peer, each in a process of its own, and prints tables."""

import multiprocessing
import os
import platform
import re
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import redirect_stdout, suppress
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import psutil
import typer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"

Figures = dict[str, Any]
Contender = Callable[[], Figures]
"""Returns its `seconds`, and the `loss` of each step if those can be compared. It is sent to another process."""

Runs = Annotated[int, typer.Option(help="How often each contender runs. The median counts.")]

# Every contender starts from one process that has imported these, which saves each some seconds.
LIBRARIES = ["torch", "peft", "transformers.models.llama.modeling_llama"]
_COLUMNS = "", "ours (s)", "peer (s)", "ratio", "range", "our peak (GB)", "peer's peak", "loss off by", "peer"


class Table:
    """Our time beside the best peer's, with a row for each workload. It is printed as it is measured."""

    def __init__(self, title: str, runs: int) -> None:
        self._runs = runs
        print_table(f"{title}, on {processor()}. Each time is the median of {runs}.", _COLUMNS, [], end="")

    def race(
        self, name: str, ours: Contender, peers: Mapping[str, Contender], tolerance: float = 1e-3
    ) -> tuple[Figures, Figures]:
        """The contenders take turns, and only the fastest peer goes on after its first run.

        Returns the figures of our first run and of that peer's. The losses may differ by the share `tolerance`.
        """
        own = [measure(ours)]
        trials = {label: measure(peer) for label, peer in peers.items()}
        best = min(trials, key=lambda label: trials[label]["seconds"])
        theirs = [trials[best]]
        for _ in range(self._runs - 1):
            own.append(measure(ours))
            theirs.append(measure(peers[best]))

        own_time, their_time = (median(run["seconds"] for run in runs) for runs in (own, theirs))
        ratios = [peer["seconds"] / run["seconds"] for run, peer in zip(own, theirs, strict=True)]
        speeds = own_time, their_time, f"{their_time / own_time:.2f}x", f"{min(ratios):.2f} to {max(ratios):.2f}"
        peaks = (max(run["peak_gb"] for run in runs) for runs in (own, theirs))
        agreement = ""
        if "loss" in own[0]:
            gap = relative_gap(theirs[0]["loss"], own[0]["loss"])
            agreement = f"{gap:.0e}" + " DIFFERENT" * (not gap <= tolerance)
        _print_row([name, *speeds, *peaks, agreement, best])
        return own[0], theirs[0]


def measure(work: Callable[..., Figures], *arguments: Any) -> Figures:
    """Runs `work` in a new process, and adds `peak_gb`: the most memory that it and its workers held at once."""
    multiprocessing.set_forkserver_preload(LIBRARIES)
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        worker = psutil.Process(pool.submit(os.getpid).result())
        future, peak = pool.submit(_with_own_peak, work, *arguments), 0
        while wait([future], timeout=0.25).not_done:
            peak = max(peak, _memory_with_children(worker))
        figures, own_peak = future.result()
    return {"peak_gb": max(peak, own_peak) / 1e9, **figures}


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def relative_gap(theirs: Sequence[float], ours: Sequence[float]) -> float:
    """Returns the largest relative difference over the steps that both have taken."""
    return max(abs(value / own - 1) for value, own in zip(theirs, ours, strict=False))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]], end: str = "\n") -> None:
    """Prints a table as Markdown."""
    print(f"\n{title}\n")
    for row in chain([header, ["---"] * len(header)], rows):
        _print_row(row)
    print(end=end, flush=True)


def processor() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{psutil.cpu_count()} cores of {name[1] if name else platform.machine()}"


def peak_resident_bytes() -> int:
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def _print_row(row: Iterable[object]) -> None:
    print("|", " | ".join(f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in row), "|", flush=True)


def _with_own_peak(work: Callable[..., Figures], *arguments: Any) -> tuple[Figures, int]:
    with redirect_stdout(sys.stderr):
        return work(*arguments), peak_resident_bytes()


def _memory_with_children(process: psutil.Process) -> int:
    """Returns the memory of a process and its children, counting shared pages once.

    Reading that is slow, so it returns 0 for a process without children, which reports its own peak.
    """
    with suppress(psutil.Error):
        if children := process.children(recursive=True):
            return sum(each.memory_full_info().pss for each in (process, *children))
    return 0
