"""Runs the user's plain and async functions on threads that can be given up on, and that never delay the exit."""

import asyncio
import ctypes
import functools
import inspect
import threading
import time
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

# An event loop that cannot start a coroutine within this time is taken to be blocked for good.
_SECONDS_TO_ANSWER = 2

_loop_lock = threading.Lock()


def awaited(result: Any) -> Any:
    """Returns what a plain or an async function has come to, given what calling it has returned."""
    return _event_loop().submit(result).result() if inspect.isawaitable(result) else result


def outcome_within(function: Callable[[], Any], seconds: float) -> Future[Any] | None:
    """Calls a plain or an async function. Returns its finished future, or None if it had to be given up on."""
    deadline, thread = time.monotonic() + seconds, _Daemon(function)
    if not wait([thread.future], seconds).done:
        thread.interrupt()
        return None
    if thread.future.exception() or not inspect.isawaitable(result := thread.future.result()):
        return thread.future
    loop = _event_loop()
    if wait([future := loop.submit(result)], deadline - time.monotonic()).done:
        return future
    future.cancel()
    loop.end_if_blocked()
    return None


class _Daemon(threading.Thread):
    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__(name="user code", daemon=True)
        self._function, self.future = function, Future[Any]()
        self.future.set_running_or_notify_cancel()
        self.start()

    def run(self) -> None:
        try:
            self.future.set_result(self._function())
        except BaseException as error:
            self.future.set_exception(error)

    def interrupt(self) -> None:
        """Ends the thread at its next line of Python. An endless loop would otherwise slow every other thread."""
        if self.ident and self.is_alive():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident), ctypes.py_object(KeyboardInterrupt))


class _DaemonExecutor(ThreadPoolExecutor):
    """Serves `asyncio.to_thread`. At exit, Python would wait for the threads of the usual executor."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        return _Daemon(functools.partial(function, *arguments, **keywords)).future


class _EventLoop:
    """One loop serves all calls, since the user's client stays bound to it. A notebook's thread has its own."""

    current: "_EventLoop | None" = None

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_DaemonExecutor())
        self._thread, self._futures = _Daemon(self._loop.run_forever), weakref.WeakSet[Future[Any]]()

    def submit(self, awaitable: Awaitable[Any]) -> Future[Any]:
        with _loop_lock:
            self._futures.add(future := asyncio.run_coroutine_threadsafe(_without_exit(awaitable), self._loop))
        return future

    def end_if_blocked(self) -> None:
        """A coroutine that never yields cannot be cancelled, so later calls get a new loop."""
        if wait([self.submit(asyncio.sleep(0))], _SECONDS_TO_ANSWER).done:
            return
        with _loop_lock:
            if _EventLoop.current is self:
                _EventLoop.current = None
                self._thread.interrupt()
            for future in self._futures:
                future.cancel()


def _event_loop() -> _EventLoop:
    with _loop_lock:
        _EventLoop.current = _EventLoop.current or _EventLoop()
        return _EventLoop.current


async def _without_exit(awaitable: Awaitable[Any]) -> Any:
    """`sys.exit` in a coroutine would end the loop, and with it all other calls."""
    try:
        return await awaitable
    except SystemExit as error:
        raise RuntimeError(repr(error)) from error
