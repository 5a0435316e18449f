"""An ordered map over worker processes that holds only a few batches at a time."""

import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import chain, islice
from typing import Any, TypeVar

In = TypeVar("In")
Out = TypeVar("Out")

_MOST_WORKERS = 16
_work: Callable[[Any], Any]


def map_batches(work: Callable[[list[In]], Out], items: Iterable[In], batch_size: int) -> Iterator[Out]:
    """`work` on each batch of `items`, in order. A single batch is not worth a process."""
    stream = iter(items)
    batches = iter(lambda: list(islice(stream, batch_size)), [])
    head = list(islice(batches, 2))
    workers = min(_usable_cores(), _MOST_WORKERS)
    if len(head) < 2 or workers == 1:
        yield from map(work, chain(head, batches))
        return
    # The workers are the parallelism; the tokenizer's own threads do not survive a fork.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    with ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(work,)) as pool:
        pending: deque[Future[Out]] = deque()
        for batch in chain(head, batches):
            pending.append(pool.submit(_do_work, batch))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _start_worker(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    # An orphan would keep the locks that it inherited.
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _do_work(batch: list[Any]) -> Any:
    return _work(batch)
