"""How much memory a piece of work takes at its peak, counting the pages of files that it touches."""

import re
from pathlib import Path

import pytest

import atoll.cli
from atoll.core import containers
from atoll.core.device import release_memory

MB = 1 << 20
needs_proc = pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's count of peak memory")


def _peak():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def growth(work):
    release_memory()
    Path("/proc/self/clear_refs").write_text("5")
    before = _peak()
    work()
    return _peak() - before


def note_peak(path):
    """For a `Process` to `prepare`, as is the next."""
    run = atoll.cli.run
    atoll.cli.run = lambda arguments: (run(arguments), path.write_text(str(_peak())))[0]


def in_container(room_bytes):
    containers.rooms = lambda: [room_bytes]
