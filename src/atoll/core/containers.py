"""The memory limits of the control groups that this process is in, as a container or a batch job sets them."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_OWN, _ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_VERSIONS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
"""By controller: the file of the limit, and the count of what the system cannot take back."""


def rooms(own: Path = _OWN, root: Path = _ROOT) -> Iterator[int]:
    """The bytes that are left under each limit, from the process's own group up."""
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _VERSIONS:
            continue
        (limit, used), group = _VERSIONS[controller], Path(path.lstrip("/"))
        for folder in (root / controller / each for each in (group, *group.parents)):
            with suppress(OSError, ValueError):  # A container does not see the groups above it, and "max" is no limit.
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / limit).read_text()) - int(counts.get(used, 0))
