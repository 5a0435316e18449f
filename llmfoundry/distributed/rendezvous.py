"""The store in which ranks exchange their addresses."""

import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from llmfoundry.utils.exceptions import LaunchError

_CALLERS = "llmfoundry/callers"
_POLL_SECONDS = 0.05


def fresh_store(timeout: timedelta) -> dist.Store:
    """Returns torch's own store, under a prefix that no earlier attempt has used.

    torchrun keeps its store over a restart, with the dead ranks' addresses in it, and its count of restarts differs
    between nodes. So rank 0 makes up the prefix, and gives it to each rank under a key that this rank made up.
    """
    own = uuid.uuid4().hex
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        store.append(_CALLERS, f"{own} ")
        if rank == 0:
            _answer_callers(store, own, size, timeout)
        prefix = store.get(f"{own}/prefix").decode()
        store.add(f"{prefix}/answered", 1)
    except (dist.DistStoreError, dist.DistNetworkError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise LaunchError(
            f"The ranks did not meet: {reason}. Check that every node was started, and can reach MASTER_ADDR."
        ) from None
    return dist.PrefixStore(prefix, store)


def _answer_callers(store: dist.Store, prefix: str, size: int, timeout: timedelta) -> None:
    deadline, told = time.monotonic() + timeout.total_seconds(), set[str]()
    while (present := 1 + store.add(f"{prefix}/answered", 0)) < size:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"{present} of {size} came within dist_timeout")
        for caller in set(store.get(_CALLERS).decode().split()) - told:
            store.set(f"{caller}/prefix", prefix)
            told.add(caller)
        time.sleep(_POLL_SECONDS)
