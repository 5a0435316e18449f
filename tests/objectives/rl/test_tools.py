"""Running calls: whatever goes wrong in one becomes its result, and leaves the others alone."""

import asyncio
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.tool_use import add, fail

from llmfoundry.config.schema.sampling import SamplingKeys
from llmfoundry.config.user_code import UserCode
from llmfoundry.objectives.rl.tools import TOO_LONG, Toolbox
from llmfoundry.utils import threads


def _results(tools, *calls, **settings):
    toolbox = Toolbox(SamplingKeys(tools=[*map(UserCode.of, tools)], **settings))
    return [each.text for each in toolbox.run([{"name": name, "arguments": given} for name, given in calls])]


async def leave():
    """Exits."""
    sys.exit(3)


def flood():
    """Returns much."""
    return "x" * 10**6


@pytest.mark.parametrize(
    ("name", "arguments", "result"),
    [
        ("add", {"a": 2, "b": 3}, "5"),
        ("add", {"a": "2", "b": 0.5}, "2.5"),
        ("add", {"a": "two"}, "{'error': 'Wrong arguments: a: Input should be a valid integer"),
        ("add", {"b": 1}, "{'error': \"Wrong arguments: missing a required argument: 'a'"),
        ("add", {"a": 1, "c": 1}, "{'error': \"Wrong arguments: got an unexpected keyword argument 'c'"),
        ("sum", {}, "{'error': \"There is no tool 'sum'. There are: add, fail, leave, flood."),
        ("fail", {}, "{'error': \"KeyError: 'gone'"),
        ("leave", {}, "{'error': 'RuntimeError: SystemExit(3)"),
        ("flood", {}, TOO_LONG.text),
    ],
)
def test_each_call_gets_a_result(name, arguments, result):
    own, other = _results([add, fail, leave, flood], (name, arguments), ("add", {"a": 1}))
    assert (own if own.isdigit() else own[: len(result)], other) == (result, "2")


def test_calls_run_at_the_same_time_and_keep_their_order():
    barrier = threading.Barrier(4)

    def meet(a: int):
        """Waits for the others.

        Args:
            a: A number.
        """
        barrier.wait(20)
        return a

    async def join():
        """Waits for the others."""
        await asyncio.to_thread(barrier.wait, 20)

    calls = ("meet", {"a": 1}), ("join", {}), ("meet", {"a": 2}), ("join", {})
    assert _results([meet, join], *calls) == ["1", "None", "2", "None"]


def test_the_limit_on_calls_holds_for_two_batches_at_once():
    barrier = threading.Barrier(2)

    def meet():
        """Waits for another call."""
        barrier.wait(0.3)

    toolbox = Toolbox(SamplingKeys(tools=[UserCode.of(meet, "tools")], tool_concurrency=1))
    with ThreadPoolExecutor(2) as pool:
        assert all(each.has_failed for (each,) in pool.map(toolbox.run, [[{"name": "meet", "arguments": {}}]] * 2))


def test_tools_that_hang_are_given_up_on_and_hold_up_neither_later_calls_nor_the_exit(monkeypatch):
    monkeypatch.setattr(threads, "_SECONDS_TO_ANSWER", 0.2)
    release, spinning, before = threading.Event(), [], {*threading.enumerate()}

    def wait():
        """Hangs."""
        release.wait()

    def spin():
        """Hangs."""
        spinning.append(threading.current_thread())
        for _ in itertools.count():
            release.is_set()

    async def wait_in_a_thread():
        """Hangs."""
        await asyncio.to_thread(release.wait)

    async def block_the_loop():
        """Hangs."""
        release.wait()

    try:
        tools = wait, spin, wait_in_a_thread, block_the_loop
        results = _results(tools, *((each.__name__, {}) for each in tools), tool_timeout=0.2, tool_concurrency=1)
        assert results == ["{'error': 'Timed out after 0.2 seconds.'}"] * 4
        assert "gone" in _results([fail], ("fail", {}))[0]
        spinning[0].join(20)
        assert not spinning[0].is_alive()
        assert all(each.daemon for each in {*threading.enumerate()} - before)
    finally:
        release.set()
