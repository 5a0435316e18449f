"""Ends every rank with the real cause when one raises or dies, and explains a hang. Each rank has a thread for each.

The lifeline: a rank that waits in an NCCL collective notices nothing until the timeout. So a thread reports to rank 0
once a second over its own connection. That carries errors to all nodes, and breaks at once if a process is killed.

The watchdog says which rank is behind or has stopped answering, and keeps each rank's stack. It puts the stack in the
job's key-value store once a second, so the last one is there even if the process is frozen. Each rank watches its own
step and the next rank's entry. The first to see a stall reports it.
"""

from __future__ import annotations

import json
import os
import statistics
import threading
import time
import traceback
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from llmfoundry.distributed.world import World, abort_world_at_exit
from llmfoundry.utils.compat import stack_of
from llmfoundry.utils.exceptions import BaseContextualError, RankFailedError
from llmfoundry.utils.terminal import report_error, show

_BEAT_SECONDS = 1.0
# A rank that hears of another's failure has this long to raise and clean up. Then its process is ended.
_UNWIND_SECONDS = 5.0
_FINISHED = "finished"

# A step has stalled once it has taken both this many seconds and this many times as long as the recent ones.
_LEAST_SECONDS = 60.0
_TIMES_THE_USUAL = 10
_STEPS_REMEMBERED = 20
_RANKS_SHOWN = 8
_FINDING, _STALLED_RANKS = "finding", "stalled ranks"
_PACKAGE = Path(__file__).parent.parent

KeepStacks = Callable[[int, Mapping[int, str]], str]
"""Takes a step and each rank's stack, stores them, and returns where."""


@contextmanager
def failing_together(world: World, watchdog: Watchdog) -> Iterator[None]:
    if world.size == 1:
        yield
        return
    lifeline = _Lifeline(world, watchdog)
    lifeline.start()
    try:
        yield
    except BaseException as error:
        abort_world_at_exit()
        is_typed = isinstance(error, BaseContextualError)
        failure = f"Rank {world.rank} failed: {error!r} {watchdog.finding}".rstrip()
        lifeline.leave(error if is_typed else RankFailedError(failure))
        if lifeline.cause and not is_typed and not lifeline.reported_own_failure:
            # This rank only saw a collective fail, so it raises the real cause instead.
            raise lifeline.cause from None
        raise
    lifeline.leave(_FINISHED)
    if lifeline.cause:
        abort_world_at_exit()
        raise lifeline.cause


class _Lifeline(threading.Thread):
    def __init__(self, world: World, watchdog: Watchdog) -> None:
        super().__init__(name="llmfoundry-lifeline", daemon=True)
        self._world, self._watchdog = world, watchdog
        self._outcome: Any = None
        self._leaving = threading.Event()
        self.cause: BaseContextualError | None = None
        self.reported_own_failure = False

    def leave(self, outcome: Any) -> None:
        self._outcome = outcome
        self._leaving.set()
        self.join()

    def run(self) -> None:
        verdict = None
        while verdict is None:
            self._leaving.wait(_BEAT_SECONDS)
            outcome = self._outcome
            try:
                verdict = self._exchange(outcome)
            except RuntimeError as error:
                verdict = self._explain_loss(error)
            else:
                self.reported_own_failure = isinstance(outcome, BaseException)
        if verdict != _FINISHED:
            self.cause = verdict
            if not self._leaving.wait(_UNWIND_SECONDS):
                os._exit(report_error(verdict))

    def _explain_loss(self, error: RuntimeError) -> RankFailedError:
        detail = str(error).partition("\n")[0].partition(". ")[0]
        if not (finding := self._watchdog.finding):
            return RankFailedError(f"Another rank was killed or its node was lost ({detail}).")
        message = f"The ranks have stopped waiting for each other. {finding}"
        # torchrun will end a frozen rank with SIGKILL. This file tells the launcher that the cause is known.
        if file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
            with suppress(OSError):
                Path(file).write_text(json.dumps({"message": message, "timestamp": int(time.time())}))
        return RankFailedError(message)

    def _exchange(self, outcome: Any) -> Any:
        """Shares each rank's outcome, and returns the first failure, `_FINISHED` once all have finished, or else None.

        All ranks talk to rank 0 directly, so it notices at once when any of them dies.
        """
        world, verdict = self._world, [None]
        outcomes: list[Any] = [None] * world.size
        dist.gather_object(outcome, outcomes if world.is_main else None, dst=0, group=world.lifeline_group)
        failure = next((each for each in outcomes if isinstance(each, BaseException)), None)
        decision = failure or (_FINISHED if all(outcomes) else None)
        dist.scatter_object_list(verdict, [decision] * world.size, src=0, group=world.lifeline_group)
        return verdict[0]


class Watchdog:
    def __init__(self, world: World) -> None:
        self.finding = ""
        """What is known of the current stall, on every rank that still answers. It is empty while there is none."""

        self._world, self._half_timeout = world, world.timeout.total_seconds() / 2
        self._beat_seconds = min(_BEAT_SECONDS, self._half_timeout / 10)
        self._durations: deque[float] = deque(maxlen=_STEPS_REMEMBERED)
        self._step, self._deadline, self._beats = 0, float("inf"), 0
        self._thread_id, self._leaving = threading.get_ident(), threading.Event()

    @contextmanager
    def watching(self, keep_stacks: KeepStacks) -> Iterator[None]:
        """Watches the ranks during the block. All ranks enter it together."""
        store = dist.PrefixStore(self._world.from_main(uuid.uuid4().hex), _connection_to_store(self._world))
        store.set(str(self._world.rank), json.dumps({}))
        store.set(_FINDING, "")
        self._world.barrier()
        self._leaving.clear()
        thread = threading.Thread(None, self._watch, "llmfoundry-watchdog", (store, keep_stacks), daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._leaving.set()
            # The store may be on a rank that is frozen.
            thread.join(5 * self._beat_seconds)

    @contextmanager
    def timing(self, step: int) -> Iterator[None]:
        started = time.monotonic()
        self._step, self._deadline = step, started + self._step_limit()
        yield
        self._deadline = float("inf")
        self._durations.append(time.monotonic() - started)

    def _step_limit(self) -> float:
        """Returns the seconds after which a step counts as stalled. If it can, that is well before the timeout."""
        if not self._durations:
            return self._half_timeout
        usual = statistics.median(self._durations)
        return max(2 * usual, min(max(_LEAST_SECONDS, _TIMES_THE_USUAL * usual), self._half_timeout))

    def _watch(self, store: dist.Store, keep_stacks: KeepStacks) -> None:
        next_rank, last_number, last_heard = (self._world.rank + 1) % self._world.size, 0, time.monotonic()
        was_stalled = False
        # The store ends with the job, whose end the lifeline explains.
        with suppress(RuntimeError):
            while not self._leaving.wait(self._beat_seconds):
                self._beat(store)
                if (number := _heartbeat_of(store, next_rank).number) != last_number:
                    last_number, last_heard = number, time.monotonic()
                must_be_heard_by = last_heard + min(_LEAST_SECONDS, self._half_timeout)
                is_stalled = time.monotonic() > min(self._deadline, must_be_heard_by)
                if is_stalled and not was_stalled and store.add(_STALLED_RANKS, 1) == 1:
                    self._report(store, keep_stacks)
                if was_stalled and not is_stalled and store.add(_STALLED_RANKS, -1) == 0:
                    store.set(_FINDING, "")
                was_stalled, self.finding = is_stalled, store.get(_FINDING).decode()

    def _beat(self, store: dist.Store) -> None:
        self._beats += 1
        heartbeat = _Heartbeat(self._beats, self._step, _collectives_entered(self._world), stack_of(self._thread_id))
        store.set(str(self._world.rank), json.dumps(asdict(heartbeat)))

    def _report(self, store: dist.Store, keep_stacks: KeepStacks) -> None:
        before = [_heartbeat_of(store, rank) for rank in range(self._world.size)]
        time.sleep(3 * self._beat_seconds)
        self._beat(store)
        after = [_heartbeat_of(store, rank) for rank in range(self._world.size)]
        finding = _describe(after, silent=[rank for rank, each in enumerate(after) if each == before[rank]])
        store.set(_FINDING, finding)
        # Only the main rank logs warnings, so this is printed. The disk comes last, as it may be the cause.
        show(f"warning: Step {self._step} is taking far longer than usual. {finding}", "yellow")
        try:
            place = keep_stacks(self._step, {rank: each.stack_text() for rank, each in enumerate(after)})
            show(f"Each rank's stack is in {place}", "yellow")
        except OSError as error:
            show(f"warning: Cannot write the ranks' stacks: {error.strerror}.", "yellow")


@dataclass(frozen=True)
class _Heartbeat:
    number: int = 0
    step: int = 0
    collectives: int = 0
    """How many the rank has entered. A rank that others wait for has entered fewer than they have."""

    stack: Sequence[tuple[str, int, str]] = ()
    """The file, line and function of each frame, the innermost last."""

    @property
    def place(self) -> str:
        """The innermost frame of our own code, outside the collectives that all waiting goes through."""
        for file, line, function in reversed(self.stack):
            if Path(file).is_relative_to(_PACKAGE) and Path(file).parent.name != "distributed":
                return f"in {function} ({Path(file).relative_to(_PACKAGE.parent)}:{line})"
        return "at an unknown place"

    def stack_text(self) -> str:
        frames = traceback.StackSummary.from_list([(*frame, None) for frame in self.stack])
        return f"Step {self.step}, most recent call last:\n{''.join(frames.format())}"


def _describe(heartbeats: Sequence[_Heartbeat], silent: Sequence[int]) -> str:
    progress = [each.collectives for each in heartbeats]
    behind = [rank for rank, count in enumerate(progress) if count == min(progress) < max(progress)]
    cause = ""
    if silent:
        cause = f"{_ranks(silent)} stopped answering. "
    elif behind:
        cause = f"{_ranks(behind)} fell behind. "
    by_place: dict[str, list[int]] = {}
    for rank, each in enumerate(heartbeats):
        by_place.setdefault(f"step {each.step}, {each.place}", []).append(rank)
    return cause + " ".join(f"{_ranks(ranks)}: {place}." for place, ranks in by_place.items())


def _ranks(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - _RANKS_SHOWN} more" if len(ranks) > _RANKS_SHOWN else ""
    return f"{'Rank' if len(ranks) == 1 else 'Ranks'} {', '.join(map(str, ranks[:_RANKS_SHOWN]))}{more}"


def _heartbeat_of(store: dist.Store, rank: int) -> _Heartbeat:
    return _Heartbeat(**json.loads(store.get(str(rank))))


def _connection_to_store(world: World) -> dist.Store:
    """Returns a connection of its own, since one that the training thread waits on would block the heartbeat."""
    if world.size == 1:
        return dist.HashStore()
    return dist.distributed_c10d._get_default_store().clone()  # type: ignore[attr-defined]


def _collectives_entered(world: World) -> int:
    """Counts the collectives of the training thread, the engine's own included. torch has no public name for this."""
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map) if world.size > 1 else []
    return sum(group._get_sequence_number_for_group() for group in groups if group not in world.groups_of_threads)
