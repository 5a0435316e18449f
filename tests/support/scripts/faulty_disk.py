"""Under a launcher: train each `[fault, rank, config]` of a JSON list, with that fault in that rank's file system.

Each rank writes how each of its runs ended to `outcomes-RANK.json`, beside the list.
"""

import errno
import io
import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import llmfoundry
from llmfoundry.checkpoints.store import Checkpoints
from llmfoundry.tasks.task import Task
from llmfoundry.utils.exceptions import UserError


def failing_to_open(part_of_path, number=errno.EIO):
    """Patches what `Path.open` calls."""
    real_open = io.open

    def failing(file, *arguments, **options):
        if part_of_path in str(file):
            raise OSError(number, os.strerror(number), str(file))
        return real_open(file, *arguments, **options)

    return mock.patch("io.open", failing)


def failing_second_load():
    """A sharded engine opens the base model at the start, and again for each model that it writes."""
    load, calls = Task.load_module, iter(range(100))

    def failing(task, *arguments):
        if task.config.model.pretrained and next(calls) == 1:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return load(task, *arguments)

    return mock.patch.object(Task, "load_module", failing)


FAULTS = {
    "scratch is full": lambda: failing_to_open(".ba2.partial.rank0.scratch", errno.ENOSPC),
    "base model is unreadable": failing_second_load,
    "newest is unreadable": lambda: failing_to_open("step-6"),
    "newest is not listed": lambda: mock.patch.object(Checkpoints, "steps", return_value=[1, 2, 3, 4, 5]),
}

if __name__ == "__main__":
    jobs, own_rank, outcomes = Path(sys.argv[1]), int(os.environ["RANK"]), []
    for fault, rank, config in json.loads(jobs.read_text()):
        with FAULTS[fault]() if rank == own_rank else nullcontext():
            try:
                outcomes.append(f"finished at step {llmfoundry.train(config).metrics['step']}")
            except UserError as error:
                outcomes.append(str(error))
        jobs.with_name(f"outcomes-{own_rank}.json").write_text(json.dumps(outcomes))
