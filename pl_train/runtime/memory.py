"""How much main memory this process can still take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MEMBERSHIP, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controllers' entry in MEMBERSHIP, which is empty in cgroup v2: the limits, the usage, and its page cache.
FILES = {
    "": (("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def available_memory() -> int:
    """In bytes. A container or a SLURM job has a limit of its own, of which the system's figure knows nothing."""
    return max(0, min([psutil.virtual_memory().available, *_left_in_cgroups()]))


def _left_in_cgroups() -> Iterator[int]:
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers not in FILES:
            continue
        limits, usage, cache = FILES[controllers]
        group = Path(path.lstrip("/"))
        for folder in (MOUNT / controllers / each for each in (group, *group.parents)):
            for limit in limits:
                with suppress(OSError, ValueError):  # a container sees only its own group, and "max" is no limit
                    left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                    counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield left + sum(int(counts.get(name, 0)) for name in cache)
