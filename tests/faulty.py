"""`faulty.py FAULT RANK STEP CONFIG [key=value ...]` is train.py, with FAULT striking one rank as STEP begins."""

import os
import signal
import sys

from llmfoundry.cli.main import train_script
from llmfoundry.training.stepper import Stepper

FAULTS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
}

fault, rank, step = sys.argv[1:4]
del sys.argv[1:4]
train = Stepper.train


def train_after_the_fault(self, *arguments):
    if (os.environ.get("RANK", "0"), self._state.clock.steps + 1) == (rank, int(step)):
        FAULTS[fault]()
    return train(self, *arguments)


Stepper.train = train_after_the_fault
train_script()
