"""An island whose ranks atoll starts itself, on this machine. They rendezvous in a file, and listen on loopback alone.

This module is also the program of each rank after the first.
"""

import os
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from atoll.config.layout import Degrees
from atoll.config.options import make
from atoll.config.train import TrainConfig
from atoll.core import imports, python_objects
from atoll.core.device import free_memory, make_current, num_accelerators, pick_device, use_threads
from atoll.core.errors import ProcessLost, UserError
from atoll.core.output import best_effort
from atoll.core.signals import ignore_signals
from atoll.runtime.oom import PROCESS_BYTES
from atoll.runtime.parent_pipe import ParentPipe
from atoll.runtime.supervisor import POLL_S, ChildExit, Supervisor
from atoll.training.executors.sharded.devices import abort_nccl_groups, prepare_devices
from atoll.training.executors.sharded.rank_info import RankInfo
from atoll.training.executors.sharded.watchdog import read_failure, record_failure
from atoll.training.executors.sharded.worker import run_worker
from atoll.training.executors.sharded.world import World

_FORKED_PROCESS_BYTES = 100 * 2**20
"""The private memory of a forked rank before it holds any of the model."""
_EXIT_NOTICE_S = 1.0
"""How long a rank's exit may take to show after it has broken a connection."""


@contextmanager
def local_world(config: TrainConfig, degrees: Degrees, island_index: int) -> Iterator[World]:
    """Start the other ranks, with this process as rank 0. Call it before torch has computed, or used a device."""
    prepare_devices(config)
    _check_ranks_fit(config, degrees)
    with ExitStack() as stack:
        store_path = stack.enter_context(tempfile.TemporaryDirectory(prefix="atoll-")) + "/store"
        loopback = socket.if_indextoname(1)
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            stack.enter_context(_environment_variable(name, loopback))

        ranks = _ChildRanks(frozen_timeout_s=10 * config.failure_timeout)
        stack.callback(ranks.close)
        ranks.start(config, island_index, degrees.size, store_path)
        store = dist.FileStore(store_path, -1)
        while store.add("arrived", 0) < degrees.size - 1:
            ranks.raise_if_lost(store)
            time.sleep(0.01)

        device = pick_device(config.device, island_index * degrees.size)
        rank_info = RankInfo(rank=0, size=degrees.size, local_rank=0)
        world = World(rank_info, store, device, is_local=True, meet=partial(ranks.form_groups, store, device))
        world.raise_if_rank_lost = partial(ranks.raise_if_lost, store)
        stack.callback(world.close)
        stack.callback(ranks.close)  # Before the groups are destroyed, which the other ranks would take for a failure.
        yield world


@contextmanager
def _environment_variable(name: str, value: str) -> Iterator[None]:
    previous = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if previous is None:
            del os.environ[name]
        else:
            os.environ[name] = previous


def _can_fork() -> bool:
    return imports.owns_process and sys.platform == "linux"


def _check_ranks_fit(config: TrainConfig, degrees: Degrees) -> None:
    num_devices = num_accelerators(config.device)
    process_bytes = _FORKED_PROCESS_BYTES if _can_fork() else PROCESS_BYTES
    max_processes = num_devices or free_memory(torch.device("cpu")) // process_bytes
    max_ranks = max_processes // config.islands
    if degrees.size <= max_ranks:
        return
    limit = f"has GPUs for only {max_ranks}" if num_devices else f"has memory for only {max_ranks}"
    advice = f"The nearest here is --layout {degrees.others(max_ranks)[0]}." if max_ranks else "Start fewer islands."
    raise UserError(
        f"--layout {degrees} needs {degrees.size} processes for each island, and this machine {limit}. "
        f"{advice} For several machines, use torchrun."
    )


class _ChildRanks:
    """The ranks after the first. If one dies or freezes, all are killed, and any collective of rank 0 is ended."""

    def __init__(self, frozen_timeout_s: float) -> None:
        self._supervisor = Supervisor[int](frozen_timeout_s=frozen_timeout_s)
        self._fatal_exit: ChildExit[int] | None = None
        self._closed = threading.Event()

    def start(self, config: TrainConfig, island_index: int, world_size: int, store_path: str) -> None:
        for rank in range(1, world_size):
            arguments: dict[str, Any] = {"island_index": island_index, "rank": rank, "store_path": store_path}
            if _can_fork():
                self._supervisor.fork(rank, partial(_run_rank, config, **arguments))
            else:
                objects = python_objects.for_child(config.objective)
                start_message = {"config": asdict(config), "objects": objects, "arguments": arguments}
                self._supervisor.start(rank, __name__, start_message)
        threading.Thread(target=self._watch, daemon=True).start()

    def form_groups(self, store: dist.Store, device: torch.device, form: Callable[[], Any]) -> Any:
        """Call `form` on another thread, since nothing ends torch's rendezvous with a process that has died."""
        formed: Future[Any] = Future()

        def run() -> None:
            try:
                make_current(device)
                formed.set_result(form())
            except Exception as error:
                formed.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        while not wait([formed], POLL_S).done:
            self.raise_if_lost(store)
        error = formed.exception()
        if isinstance(error, RuntimeError):
            self.raise_if_lost(store, error)
        return formed.result()

    def raise_if_lost(self, store: dist.Store, error: RuntimeError | None = None) -> None:
        """Raise `ProcessLost` if a rank has gone. `error` is a failure of rank 0 that this might explain."""
        if error:
            self._closed.wait(_EXIT_NOTICE_S)
        lost = self._fatal_exit
        if lost is None:
            return
        cause = f"Rank {lost.key} {lost.description}"
        if lost.frozen_s is not None:
            cause = f"Rank {lost.key} was frozen for {lost.frozen_s:.0f} s"
        elif lost.status >= 0:
            cause = read_failure(store) or cause
        raise ProcessLost(cause) from error

    def close(self) -> None:
        self._supervisor.close()
        self._closed.set()

    def _watch(self) -> None:
        # One loss makes other ranks fail too, and their exits may show first. So collect exits until a poll is quiet.
        exits: list[ChildExit[int]] = []
        while not self._supervisor.is_closed:
            event = self._supervisor.poll()
            if isinstance(event, ChildExit):
                exits.append(event)
            elif exits:
                killed = [child_exit for child_exit in exits if child_exit.status < 0]
                self._fatal_exit = (killed or exits)[0]
                self.close()
                abort_nccl_groups()  # Unlike gloo, NCCL does not notice that a rank on this machine has died.


def _run_rank(config: TrainConfig, island_index: int, rank: int, store_path: str) -> NoReturn:
    try:
        ignore_signals()  # Rank 0 handles them, and needs the other ranks to save the run.
        sys.stderr = best_effort(sys.stderr)
        world_size = Degrees.parse(config.layout).size
        store = dist.FileStore(store_path, -1)
        use_threads(config.threads, config.islands * world_size)
        try:
            device = pick_device(config.device, island_index * world_size + rank)
            store.add("arrived", 1)
            run_worker(World(RankInfo(rank, world_size, local_rank=rank), store, device, is_local=True), config)
        except Exception as error:
            record_failure(store, rank, error)
    finally:
        os._exit(1)


def main() -> None:
    start_message = ParentPipe().start_message
    python_objects.receive(start_message["objects"])
    _run_rank(make(TrainConfig, start_message["config"]), **start_message["arguments"])


if __name__ == "__main__":
    main()
