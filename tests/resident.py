"""How much memory a piece of work takes at its peak, counting the pages of files that it touches."""

import re
from pathlib import Path

import pytest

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
