"""A cable between two network namespaces that delays every packet, for kernels without `netem`."""

import ctypes
import fcntl
import os
import select
import struct
import subprocess
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x1, 0x1000


def enter(name):
    """Move this thread into a network namespace."""
    with Path("/run/netns", name).open("rb") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def _plug(name):
    enter(name)
    descriptor = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH22x", b"eth0", _IFF_TUN | _IFF_NO_PI))
    return descriptor


def _carry(ends, delay_s, unplugged):
    under_way = deque()
    while not unplugged.is_set():
        wait_s = max(under_way[0][0] - time.monotonic(), 0) if under_way else 0.1
        for end in select.select(ends, [], [], wait_s)[0]:
            with suppress(BlockingIOError):
                while True:
                    under_way.append((time.monotonic() + delay_s, ends[end == ends[0]], os.read(end, 65536)))
        while under_way and under_way[0][0] <= time.monotonic():
            with suppress(OSError):  # That end is down.
                os.write(*under_way.popleft()[1:])


@contextmanager
def delay_line(names, delay_s, mtu):
    """Each namespace gets its end as `eth0`."""
    with ThreadPoolExecutor(1) as pool:
        ends = list(pool.map(_plug, names))
    carrier = threading.Thread(target=_carry, args=(ends, delay_s, unplugged := threading.Event()))
    carrier.start()
    try:
        for name in names:
            subprocess.run(["ip", "-n", name, "link", "set", "eth0", "mtu", str(mtu)], check=True)
        yield
    finally:
        unplugged.set()
        carrier.join()
        for end in ends:
            os.close(end)
