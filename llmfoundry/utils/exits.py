"""How a failure ends a process: one message for each node, and an exit status."""

import os
import time

from llmfoundry.utils.exceptions import BaseContextualError, TrainingInterruptedError, UserError
from llmfoundry.utils.terminal import show

_WAIT_FOR_PRINT_SECONDS = 2
_WAIT_FOR_LAUNCHER_SECONDS = 12


def report(error: BaseContextualError) -> int:
    """Print `error` and return the exit status that goes with it."""
    # torchrun ends all ranks when the first exits, which must be the one that has printed.
    is_follower = os.environ.get("LOCAL_RANK", "0") != "0" and "TORCHELASTIC_RUN_ID" in os.environ
    if isinstance(error, TrainingInterruptedError):
        if is_follower:
            time.sleep(_WAIT_FOR_PRINT_SECONDS)
        else:
            show(str(error), "yellow")
        return 128 + error.signal_number
    if is_follower:
        # If torchrun has not ended this rank after the wait, no other rank had the error, so it is printed here.
        time.sleep(_WAIT_FOR_LAUNCHER_SECONDS)
    show(f"error: {error}", "red")
    return 2 if isinstance(error, UserError) else 1
