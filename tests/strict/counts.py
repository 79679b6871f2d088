"""Counts of what a GPU's speed depends on: kernel launches, host syncs and bytes copied."""

import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

_OWN_FOLDER = str(Path(__file__).parent)
_active = []


@dataclass(eq=False)
class Counts:
    launches: int = 0
    syncs: int = 0
    graph_launches: int = 0
    host_to_device_bytes: int = 0
    device_to_host_bytes: int = 0
    kernels: Counter = field(default_factory=Counter)
    """Calls by the name of the aten op or Triton kernel. One call can be several launches."""
    sync_sites: Counter = field(default_factory=Counter)
    """Syncs by their cause and the line that made them."""


@contextmanager
def counting():
    """Count the work of all threads of this process."""
    counts = Counts()
    _active.append(counts)
    try:
        yield counts
    finally:
        _active.remove(counts)


def count_launch(name, num_launches=1):
    for counts in _active:
        counts.launches += num_launches
        counts.kernels[name] += 1


def count_graph_launch():
    for counts in _active:
        counts.graph_launches += 1


def count_upload(num_bytes):
    for counts in _active:
        counts.host_to_device_bytes += num_bytes


def count_download(num_bytes):
    for counts in _active:
        counts.device_to_host_bytes += num_bytes


def count_sync(cause):
    for counts in _active:
        counts.syncs += 1
        counts.sync_sites[f"{cause} {_call_site()}"] += 1


def _call_site():
    """The innermost line of atoll, or else the innermost outside torch and this package."""
    site = None
    frame = sys._getframe(1)
    while frame:
        path = frame.f_code.co_filename
        if "/src/atoll/" in path:
            return f"{path.rpartition('/src/')[2]}:{frame.f_lineno}"
        if site is None and "/torch/" not in path and not path.startswith(_OWN_FOLDER):
            site = f"{Path(path).name}:{frame.f_lineno}"
        frame = frame.f_back
    return site or "backward"
