"""How much more memory this process can take. Under Slurm or in a container, a control group may allow less."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_OWN_GROUPS, _GROUPS_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroup v2 and v1, by their controller: the files of the limit and the usage, and the line of reclaimable memory.
_NAMES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def available_host_bytes() -> int:
    return min([psutil.virtual_memory().available, *_room_in_control_groups()])


def _room_in_control_groups() -> Iterator[int]:
    lines = _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []
    for _, controller, group in (line.split(":", 2) for line in lines):
        for each in (Path(group), *Path(group).parents) if controller in _NAMES else ():
            folder, (limit, usage, reclaimable) = _GROUPS_ROOT / controller / each.relative_to("/"), _NAMES[controller]
            # A group without a limit lacks these files, or has "max" in the first.
            with suppress(OSError, ValueError, KeyError):
                figures = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage).read_text()) - int(figures[reclaimable])
                yield int((folder / limit).read_text()) - used
