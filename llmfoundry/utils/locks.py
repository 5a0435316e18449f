"""Locks between processes, which end with the process that holds them."""

import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llmfoundry.utils.leases import Lease, LockedError
from llmfoundry.utils.object_store import Location, Url

# Lustre that is mounted without `flock` gives the first, and NFS without its lock service the second.
_WITHOUT_FLOCK = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP


@contextmanager
def locked(file: Location, waits: bool = False) -> Iterator[Callable[[], None]]:
    """Holds the lock that is named `file`. Unless it `waits`, it raises `LockedError` if another process has it.

    In an object store, or where the file system has no locks, this takes a lease, which can be lost. So it yields a
    function that raises `LockedError` unless the lock is still held. A thread that outlives the block needs that too.
    """
    if isinstance(file, Url) or (descriptor := _flock(file, waits)) is None:
        with Lease(file.with_name(f"{file.name}.lease")).held(waits) as lease:
            yield lease.check
        return
    is_held = True

    def check() -> None:
        if not is_held:
            raise LockedError

    try:
        yield check
    finally:
        is_held = False
        with suppress(OSError):
            file.unlink()
        # A forked worker may still have the descriptor, so closing it would not be enough.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _flock(file: Path, waits: bool) -> int | None:
    """Returns the descriptor of the locked file, or None if the file system cannot lock."""
    file.parent.mkdir(parents=True, exist_ok=True)
    while True:
        descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
            # The last holder removes the file, and a lock on a removed file keeps nobody out.
            if os.path.samestat(os.fstat(descriptor), file.stat()):
                return descriptor
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                os.close(descriptor)
                if error.errno in _WITHOUT_FLOCK:
                    file.unlink(missing_ok=True)
                    return None
                raise LockedError if error.errno in (errno.EAGAIN, errno.EACCES) else error from None
        os.close(descriptor)
