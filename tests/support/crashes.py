"""Stops a command at each of its writes in turn, and compares what the next start makes of it with an unbroken run.

A process that is killed leaves its storage as it was at that moment. So one run, with a copy of the storage taken
before each write, gives the outcome of a kill at every one of them.
"""

import errno
import functools
import json
import os
import shutil
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

from llmfoundry.utils.exceptions import UserError

_CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.truncate", "os.chmod"}
_watchers = []


def _audit(event, arguments):
    if not _watchers:
        return
    # Lines that are appended to the records are tested in test_run_folder.py.
    is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and arguments[1] != "a"
    if is_write or event in _CHANGES:
        _watchers[0](event, str(arguments[0]))


@functools.cache
def _start_auditing():
    """A hook cannot be removed, and slows the whole process."""
    sys.addaudithook(_audit)


class Disk:
    """The folder `root`, in which the command writes."""

    def __init__(self, root):
        self.root = root
        root.mkdir()

    def read(self):
        """Returns each file's content, and None for each folder."""
        paths = sorted(self.root.rglob("*"))
        return {str(path.relative_to(self.root)): path.read_bytes() if path.is_file() else None for path in paths}

    def reset_to(self, contents):
        shutil.rmtree(self.root)
        self.root.mkdir()
        for name, content in contents.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).mkdir() if content is None else (self.root / name).write_bytes(content)

    @contextmanager
    def before_each_write(self, action):
        turn, fsync = threading.Lock(), os.fsync

        def watch(event, path):
            # rmtree names each file by its folder's descriptor and a relative name.
            if path.startswith(str(self.root)) or (event in _CHANGES and not Path(path).is_absolute()):
                with turn:
                    action(f"{event} {path}")

        def watched_fsync(descriptor):
            watch("os.fsync", str(Path(f"/proc/self/fd/{descriptor}").resolve()))
            fsync(descriptor)

        _start_auditing()
        _watchers.append(watch)
        try:
            with mock.patch("os.fsync", watched_fsync):
                yield
        finally:
            _watchers.clear()


def crash_everywhere(storage, command, exhaustive):
    """Kills `command`, and fails it, at each write or at a sample. Returns the counts of kills and of failures."""
    start, writes, states = storage.read(), [], []

    def note(write):
        writes.append(write)
        if (state := storage.read()) not in (each for _, each in states[-1:]):
            states.append((write, state))

    with storage.before_each_write(note):
        command()
    expected = _outcome(storage)

    def check_next_start(what):
        # A command that had written everything refuses to do it again.
        with suppress(AlreadyWrittenError):
            command()
        outcome = _outcome(storage)
        differing = [name for name in outcome | expected if outcome.get(name) != expected.get(name)]
        assert not differing, (what, differing)

    kills, failures = states, range(len(writes))
    if not exhaustive:
        kills, failures = _sample(kills, 2), _sample(failures, 1)
    for write, state in kills:
        storage.reset_to(state)
        check_next_start(f"killed before {write}")
    for number in failures:
        storage.reset_to(start)
        with storage.before_each_write(_failing_at(number)), suppress(UserError):
            command()
        check_next_start(f"failed at {writes[number]}")
    return len(kills), len(failures)


class AlreadyWrittenError(Exception):
    """A command raises this if it refuses a folder that is not empty."""


def _failing_at(number):
    countdown = iter(range(number, -(10**6), -1))

    def fail(write):
        if next(countdown) == 0:
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    return fail


def _sample(cases, count):
    return [cases[len(cases) * (2 * number + 1) // (2 * count)] for number in range(count)]


def _outcome(storage):
    """Returns the files without the times in them. A hidden leftover counts if it is larger than a lock."""
    outcome = {}
    for name, content in storage.read().items():
        if content is None or name.endswith(("validation.json", "start.json")) or ".lease" in name or ".lock" in name:
            continue
        if name.endswith("metrics.jsonl"):
            content = [json.loads(line) | {"seconds": None} for line in content.splitlines()]
        outcome[name] = json.loads(content)["state"]["clock"] if "train_state" in name else content
    return outcome
