"""How much of the host's memory this process may still take."""

from contextlib import suppress
from pathlib import Path

import psutil

# The limit, the usage, and the part of the usage that is only cached files, in cgroup v2 and v1.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def _room_in(folder: Path, limit: str, usage: str, cached: str) -> int:
    counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    used = int((folder / usage).read_text()) - int(counts[cached])
    return int((folder / limit).read_text()) - used


def available_bytes() -> int:
    """psutil sees the whole machine, but a container or a Slurm job has a limit of its own."""
    rooms = [psutil.virtual_memory().available]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                with suppress(OSError, ValueError, KeyError):  # not memory's, or without a limit
                    root = Path("/sys/fs/cgroup", controller)
                    rooms.append(_room_in(root / folder, *_CGROUP_FILES[controller]))
    return max(0, min(rooms))
