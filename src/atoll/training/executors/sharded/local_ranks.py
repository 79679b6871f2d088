"""An island whose processes start by themselves, on this machine. They meet in a file, and listen on loopback alone."""

import dataclasses
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

import psutil
import torch
import torch.distributed as dist

from atoll.config.layout import Degrees
from atoll.config.options import make
from atoll.config.train import TrainConfig
from atoll.core import imports
from atoll.core.device import free_memory, pick_device, use_threads
from atoll.core.errors import ProcessLost, UserError
from atoll.core.oom import PROCESS_BYTES, OomKills
from atoll.core.output import best_effort
from atoll.core.signals import ignore_signals
from atoll.training.executors.sharded.rank_info import RankInfo
from atoll.training.executors.sharded.watchdog import POLL_S, blame, confess
from atoll.training.executors.sharded.worker import serve
from atoll.training.executors.sharded.world import World

# What a forked process takes for itself before it holds any of the model.
_LEAST_BYTES = 100 * 2**20


@contextmanager
def local_world(config: TrainConfig, degrees: Degrees, index: int) -> Iterator[World]:
    """For this machine's island number `index`. Call it before torch has computed, or used a device."""
    _check_room(config, degrees)
    with ExitStack() as stack:
        path = stack.enter_context(tempfile.TemporaryDirectory(prefix="atoll-")) + "/store"
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            stack.enter_context(_setting(name, socket.if_indextoname(1)))
        stack.callback((crew := _Crew(10 * config.failure_timeout)).end)
        for rank in range(1, degrees.size):
            crew.start(config, index, rank, path)
        threading.Thread(target=crew.watch, daemon=True).start()
        store = dist.FileStore(path, -1)
        while store.add("arrived", 0) < degrees.size - 1:
            crew.explain(store, None)
            time.sleep(0.01)
        seat = RankInfo(0, degrees.size, 0)
        device = pick_device(index * degrees.size)
        world = World(seat, store, device, is_local=True, meet=partial(crew.meet, store, device))
        world.explain = partial(crew.explain, store)
        stack.callback(world.close)
        stack.callback(crew.end)
        yield world


@contextmanager
def _setting(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name) if before is None else os.environ.update({name: before})


def _forks() -> bool:
    return imports.owns_process and sys.platform == "linux"


def _check_room(config: TrainConfig, degrees: Degrees) -> None:
    # Counted in this way, the devices stay untouched until after the fork.
    num_devices = torch.cuda.device_count()
    process_bytes = _LEAST_BYTES if _forks() else PROCESS_BYTES
    most = (num_devices or free_memory(torch.device("cpu")) // process_bytes) // config.islands
    if degrees.size > most:
        lacking = f"has only {num_devices} devices" if num_devices else f"has memory for only {most}"
        nearest = f"The nearest here is --layout {degrees.others(most)[0]}." if most else "Start fewer islands."
        raise UserError(
            f"--layout {degrees} needs {degrees.size} processes for each island, and this machine {lacking}. "
            f"{nearest} For several machines, use torchrun."
        )


class _Crew:
    def __init__(self, patience_s: float) -> None:
        self._patience_s = patience_s
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._running: dict[int, psutil.Process] = {}
        self._fate: str | None = None
        self._is_certain = False
        self._oom_kills = OomKills()

    def start(self, config: TrainConfig, index: int, rank: int, path: str) -> None:
        arguments = index, rank, path, os.getpid()
        if _forks():
            # The processes then share the libraries' memory, and start at once.
            self._running[rank] = psutil.Process(os.fork() or _work(config, *arguments))
        else:
            command = [sys.executable, "-P", "-m", __name__, json.dumps([dataclasses.asdict(config), *arguments])]
            self._running[rank] = psutil.Popen(command, stdin=subprocess.DEVNULL)

    def watch(self) -> None:
        """One that dies or freezes takes all with it, which ends any wait of the first."""
        frozen_s = dict.fromkeys(self._running, 0.0)
        while not self._ended.wait(POLL_S):
            with self._lock:
                self._reap()
                for rank, process in self._running.items():
                    frozen_s[rank] = (frozen_s[rank] + POLL_S) * (process.status() == psutil.STATUS_STOPPED)
                    if frozen_s[rank] > self._patience_s:
                        self._fate = f"Process {rank} was frozen for {frozen_s[rank]:.0f} s"
                        self._is_certain = True
            if self._fate:
                return self.end()

    def meet(self, store: dist.Store, device: torch.device, form: Callable[[], Any]) -> Any:
        """A `RunPairTest`. Nothing ends torch's wait for a process that has died, so that is left to another thread."""
        formed: Future[Any] = Future()

        def run() -> None:
            try:
                if device.type != "cpu":
                    torch.accelerator.set_device_index(device)
                formed.set_result(form())
            except Exception as error:
                formed.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        while not wait([formed], POLL_S).done:
            self.explain(store, None)
        if isinstance(error := formed.exception(), RuntimeError):
            self.explain(store, error)
        return formed.result()

    def explain(self, store: dist.Store, error: RuntimeError | None) -> None:
        """A broken connection may be felt before the death that broke it can be seen."""
        if error:
            self._ended.wait(10 * POLL_S)
        with self._lock:
            if self._fate:
                raise ProcessLost(self._fate if self._is_certain else blame(store) or self._fate) from error

    def end(self) -> None:
        with self._lock:
            for process in self._running.values():
                process.kill()
                process.wait()
            self._running.clear()
            self._ended.set()

    def _reap(self) -> None:
        for rank, process in list(self._running.items()):
            with suppress(psutil.TimeoutExpired):
                status = process.wait(0)
                del self._running[rank]
                if status and status < 0 and not self._is_certain:
                    self._fate = f"Process {rank} {self._oom_kills.describe_exit(status)}"
                    self._is_certain = True
                self._fate = self._fate or f"Process {rank} exited with status {status}"


def _work(config: TrainConfig, index: int, rank: int, path: str, parent: int) -> NoReturn:
    """Signals are the first process's business: it needs the others to save the run."""
    try:
        ignore_signals()
        sys.stderr = best_effort(sys.stderr)
        threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
        size = Degrees.parse(config.layout).size
        store = dist.FileStore(path, -1)
        use_threads(config.threads, config.islands * size)
        try:
            device = pick_device(index * size + rank)
            store.add("arrived", 1)
            serve(World(RankInfo(rank, size, rank), store, device, is_local=True), config)
        except Exception as error:
            confess(store, rank, error)
    finally:
        os._exit(1)


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(POLL_S)
    os._exit(1)


if __name__ == "__main__":
    options, *place = json.loads(sys.argv[1])
    _work(make(TrainConfig, options), *place)
