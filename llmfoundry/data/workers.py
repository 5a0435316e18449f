"""Background work: an ordered map over worker processes or threads, and a thread that prefetches one item."""

import gc
import math
import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice, product
from typing import Any, TypeVar

from llmfoundry.utils.memory import control_groups

In = TypeVar("In")
Out = TypeVar("Out")

_MOST_WORKERS = 16
# For cgroup v2 and v1, the files of the quota and of its period.
_QUOTA_FILES = ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")
_work: Callable[[Any], Any]


def map_in_workers(work: Callable[[In], Out], items: Iterable[In]) -> Iterator[Out]:
    """Yields `work(item)` for each item, in order, with only a few in flight. A single item runs in this process."""
    stream = iter(items)
    head = list(islice(stream, 2))
    workers = min(usable_cores(), _MOST_WORKERS)
    if len(head) < 2 or workers == 1:
        yield from map(work, chain(head, stream))
        return
    with ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(work,)) as pool:
        yield from _in_order(pool, _do_work, chain(head, stream), 2 * workers)


def map_in_threads(work: Callable[[In], Out], items: Iterable[In]) -> Iterator[Out]:
    """The same in threads, for work that releases the interpreter's lock. The node's ranks share its cores."""
    threads = min(math.ceil(usable_cores() / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))), _MOST_WORKERS)
    with ThreadPoolExecutor(threads, thread_name_prefix="llmfoundry-data") as pool:
        yield from _in_order(pool, work, items, threads)


def _in_order(pool: Executor, work: Callable[[In], Out], items: Iterable[In], ahead: int) -> Iterator[Out]:
    pending: deque[Future[Out]] = deque()
    for item in items:
        pending.append(pool.submit(work, item))
        if len(pending) > ahead:
            yield pending.popleft().result()
    for future in pending:
        yield future.result()


def batched(items: Iterable[In], most_items: int, most_size: int, size_of: Callable[[In], int]) -> Iterator[list[In]]:
    batch: list[In] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if len(batch) == most_items or size >= most_size:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def prefetch_one(endless: Iterator[Out]) -> Generator[Out]:
    """Prefetches the next item in a thread while the current one is in use."""
    with ThreadPoolExecutor(1, thread_name_prefix="llmfoundry-data") as pool:
        coming = pool.submit(next, endless)
        while True:
            item, coming = coming.result(), pool.submit(next, endless)
            yield item


def usable_cores() -> int:
    """Returns how many cores this process may keep busy. Slurm or a container may allow fewer than it can see."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    counts = [visible, int(os.environ.get("SLURM_CPUS_ON_NODE") or visible)]
    for folder, names in product(control_groups("cpu"), _QUOTA_FILES):
        # A group without a quota lacks these files, or has "max" or -1 for it.
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
            counts.append(math.ceil(quota / period))
    return min(count for count in counts if count > 0)


def _start_worker(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    # The workers are the parallelism; the tokenizer's own threads do not survive a fork.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # Otherwise the garbage collector touches, and so copies, every memory page that the fork inherited.
    gc.freeze()
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    # An orphaned worker would keep holding the locks that it inherited.
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _do_work(item: Any) -> Any:
    return _work(item)
