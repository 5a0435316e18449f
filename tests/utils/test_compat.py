"""What `utils/compat.py` promises holds in real processes. The other suites cover it at both ends of the versions."""

import signal
from textwrap import dedent

import pytest
from support.commands import finish, start, start_composer

pytestmark = pytest.mark.launches

UNUSED_PARAMETERS = """
    import copy
    import torch
    from torch.distributed.fsdp import fully_shard
    from llmfoundry.distributed.world import join_world
    from llmfoundry.utils.compat import reduce_unused_parameters

    class Experts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3, bias=False)

        def forward(self, values, rank):
            return (self.second if rank else self.first)(values)

    class Model(Experts):
        def __init__(self):
            super().__init__()
            self.block = Experts()

        def forward(self, rank):
            return self.block(super().forward(torch.ones(3), rank), rank).square().sum()

    world = join_world(60)
    torch.manual_seed(0)
    model = Model()
    whole = copy.deepcopy(model)
    fully_shard(model.block)
    reduce_unused_parameters(fully_shard(model))
    for _ in range(2):
        model(world.rank).backward()
        ((whole(0) + whole(1)) / 2).backward()
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)
"""
SLOW_SAVE = """
    import os, signal, time

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    os.write(1, b"ready\\n")
    signal.sigwait([signal.SIGTERM])
    os.write(1, b"saving\\n")
    time.sleep(20)
    os.write(1, b"saved\\n")
"""
GARBAGE_AT_EACH_MOMENT = """
    import gc, threading
    from llmfoundry.utils.compat import stack_of

    for allocations in range(1, 20):
        gc.set_threshold(allocations)
        gc.collect()
        # Freeing this takes the lock that the interpreter holds while it lists the threads' frames.
        garbage = [threading.local()]
        garbage.append(garbage)
        del garbage
        stack = stack_of(threading.get_ident())
    print([function for *_, function in stack], gc.isenabled())
    gc.disable()
    stack_of(threading.get_ident())
    print(gc.isenabled())
"""


def _start(source, folder, **options):
    (folder / "script.py").write_text(dedent(source))
    return start_composer("-n", 2, folder / "script.py", **options)


def test_fsdp_averages_parameters_that_only_one_rank_used(tmp_path):
    done = finish(_start(UNUSED_PARAMETERS, tmp_path))
    assert done.returncode == 0, done.stderr


def test_the_shutdown_timeout_replaces_torchruns_30_seconds(tmp_path):
    process = _start(SLOW_SAVE, tmp_path, env={"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1"}, is_cold=True)
    assert [process.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
    process.terminate()
    done = finish(process)
    assert (done.returncode, done.stdout) == (128 + signal.SIGTERM, "saving\n" * 2)


def test_reading_a_stack_does_not_freeze_the_process_whenever_garbage_is_due():
    done = finish(start("-c", dedent(GARBAGE_AT_EACH_MOMENT), is_cold=True), timeout=60)
    assert done.stdout == "['<module>', 'stack_of'] True\nFalse\n", done.stderr
