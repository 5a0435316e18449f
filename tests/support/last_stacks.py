"""Puts the stacks of a worker that hung or crashed in its test's failure, short enough for the end of a log.

pytest would print them whole at that moment, and a log that is cut off then keeps only the innards of pytest.
"""

import os
import re
import tempfile
from pathlib import Path

import pytest
from _pytest.faulthandler import fault_handler_stderr_fd_key

_OUR_FRAME = re.compile(r'File ".*/(llmfoundry|tests)/(?!.*site-packages)')
_INNERMOST_FRAMES, _OUR_FRAMES = 2, 3


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    folder = tempfile.TemporaryDirectory()
    node.config.add_cleanup(folder.cleanup)
    node.workerinput["stacks"] = f"{folder.name}/stacks.txt"
    Path(node.workerinput["stacks"]).touch()


def pytest_sessionstart(session):
    if given := getattr(session.config, "workerinput", None):
        with Path(given["stacks"]).open("w") as file:
            os.dup2(file.fileno(), session.config.stash[fault_handler_stderr_fd_key])


@pytest.hookimpl(optionalhook=True)
def pytest_handlecrashitem(report):
    threads = Path(report.node.workerinput["stacks"]).read_text().split("\n\n")
    report.longrepr = "\n".join([report.longrepr, *(line for thread in threads for line in _shortened(thread))])


def _shortened(thread):
    headings = re.findall(r"^(?!Extension modules)\S.*", thread, re.MULTILINE)
    frames = re.findall(r"^  .*", thread, re.MULTILINE)
    ours = [*filter(_OUR_FRAME.search, frames[_INNERMOST_FRAMES:])]
    return [*headings, *frames[:_INNERMOST_FRAMES], *ours[:_OUR_FRAMES]]
