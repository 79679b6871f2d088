"""NCCL groups that can be given up: while they connect, and while their collectives wait for a peer that has died."""

import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from atoll.core.device import device_kind, device_module, make_current
from atoll.net.waiting import POLL_S, Check, result, start

T = TypeVar("T")

ABORT_S = 30.0
"""How long to wait for an abort, which can hang too."""
_CONNECT_S = 120
_CALL_S = 1.0
"""A call into NCCL that takes longer waits for the device, and only an abort will end it."""
_SETTINGS = {
    # By default, torch's watchdog ends the process on any NCCL error. With 2, it only aborts the communicator.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",
    # After an error, the watchdog would block new collectives for a minute, to leave time for debug dumps.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
    # torch holds the communicator's lock while it connects, so an abort has to wait for this timeout.
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": str(_CONNECT_S),
    # Or the first collective of each algorithm would block its thread until all members had called it.
    "NCCL_RUNTIME_CONNECT": "0",
}


def gpu_id(device: torch.device) -> str | None:
    """Equal in two processes that NCCL would refuse as duplicates. None if NCCL cannot serve the device.

    Device numbers differ from one process to the next, with `CUDA_VISIBLE_DEVICES`. NCCL takes processes with
    different values of `NCCL_HOSTID` to be on different machines.
    """
    if device_kind(device) != "cuda" or not dist.is_nccl_available():
        return None
    uuid = device_module(device).get_device_properties(device).uuid
    return f"{uuid}{os.environ.get('NCCL_HOSTID', '')}"


def nccl_group(store: dist.Store, rank: int, size: int, device: torch.device, check: Check) -> Any:
    """A connected group of processes on this machine. Raises `RuntimeError` if NCCL fails, or what `check` raises."""
    os.environ.update(_SETTINGS)
    # NCCL has no authentication, and a cluster may have set these for jobs across machines.
    os.environ["NCCL_SOCKET_IFNAME"] = socket.if_indextoname(1)
    os.environ.pop("NCCL_COMM_ID", None)
    abandoned = threading.Event()
    connecting = start(partial(_connect, store, rank, size, device, abandoned))
    try:
        return result(connecting, check)
    except BaseException:
        abandoned.set()
        connecting.add_done_callback(_abort_result)
        raise


def _connect(store: dist.Store, rank: int, size: int, device: torch.device, abandoned: threading.Event) -> Any:
    make_current(device)
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timedelta(days=365)  # The caller notices a lost member.
    options.config.blocking = 0
    group = nccl(dist.PrefixStore("nccl", store), rank, size, options)
    try:
        work = group.allreduce([torch.zeros(1, device=device)])
        deadline = time.monotonic() + _CONNECT_S
        while not _has_succeeded(work):
            if abandoned.wait(POLL_S) or time.monotonic() > deadline:
                raise RuntimeError("NCCL's first all-reduce did not complete")
    except RuntimeError:
        group.abort()
        raise
    return group


def _abort_result(connecting: "Future[Any]") -> None:
    if not connecting.exception():
        start(connecting.result().abort)


def _has_succeeded(work: Any) -> bool:
    """The work's future is no use here: it completes as soon as the work is queued."""
    if not work.is_completed():
        return False
    work.wait()  # Work that has failed counts as completed too, and this raises its error.
    return True


class AbortableGroup:
    """A group from `nccl_group`, for use by several threads. NCCL allows only one call at a time."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._lock = threading.Lock()
        self._is_aborted = False

    def call(self, function: Callable[[Any], T]) -> T:
        """Return `function(group)`. Raises `RuntimeError` after an abort."""
        with self._lock:
            if self._is_aborted:
                raise RuntimeError("The NCCL group has been aborted.")
            return function(self._group)

    def launch(self, collective: Callable[[Any], Any]) -> Callable[[], bool]:
        """Queue `collective(group)`, for which no stream waits. Returns a function that says if it has completed.

        Both raise `RuntimeError` after an NCCL error or an abort.
        """
        work = self.call(collective)
        return partial(self.call, lambda _: _has_succeeded(work))

    def abort(self) -> None:
        """End the queued collectives, which leaves garbage in their outputs. It can block for ever."""
        self._is_aborted = True
        if self._lock.acquire(timeout=_CALL_S):
            self._lock.release()
        self._group.abort()
