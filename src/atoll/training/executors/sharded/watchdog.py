"""How an island's ranks learn of each other's failures, through their rendezvous store."""

import os
import sys
import threading
import traceback
from contextlib import suppress

import torch.distributed as dist

from atoll.core.errors import AtollError, ProcessLost, describe_failure
from atoll.diagnose.failure_classes import classify
from atoll.training.executors.sharded.rank_info import RankInfo
from atoll.training.stop import StopSignal

_HEARTBEAT_S = 0.5


def is_lost_peer(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error).lower())


def record_failure(store: dist.Store, rank: int, error: Exception) -> None:
    """Leave the cause of this rank's failure for the others, unless it only lost one of them. The first cause stays."""
    if is_lost_peer(error):
        return
    cause = f"Rank {rank} failed: {describe_failure(error)}"
    if classify(cause).kind == "out_of_memory":
        cause = f"Rank {rank} ran out of memory. Try a lower --micro-tokens, --recompute all or more processes"
    elif not isinstance(error, AtollError):
        traceback.print_exception(error)
    with suppress(RuntimeError):
        store.compare_set("cause", "", cause)


def read_failure(store: dist.Store) -> str | None:
    """The cause that a rank has recorded, if there is one and the store can still be reached."""
    with suppress(RuntimeError):
        if store.check(["cause"]):
            return store.get("cause").decode(errors="replace")
    return None


class Watchdog:
    """Exchanges heartbeats between rank 0 and the other ranks, and forwards their stop signals to rank 0.

    A machine that vanishes breaks no connection, and a wait for it cannot be ended. So a rank that hears nothing for
    too long exits. Time is counted in heartbeats, so that a pause of the whole job is no loss.
    """

    def __init__(self, store: dist.Store, rank_info: RankInfo, timeout_s: float, stop: StopSignal) -> None:
        self._store = store
        self._rank = rank_info.rank
        self._timeout_s = timeout_s
        self._stop = stop
        self._closed = threading.Event()
        watched_ranks = range(1, rank_info.size) if self._rank == 0 else [0]
        self._silent_s = dict.fromkeys(watched_ranks, 0.0)
        # The store's calls block forever if its machine has vanished, so another thread counts the silence.
        threading.Thread(target=self._exchange_heartbeats, daemon=True).start()
        threading.Thread(target=self._exit_on_silence, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _exchange_heartbeats(self) -> None:
        last_counts = dict.fromkeys(self._silent_s, 0)
        with suppress(RuntimeError):
            while not self._closed.wait(_HEARTBEAT_S):
                self._store.add(f"beats/{self._rank}", 1)
                for other in last_counts:
                    count = self._store.add(f"beats/{other}", 0)
                    if count > last_counts[other]:
                        last_counts[other] = count
                        self._silent_s[other] = 0.0
                self._forward_stop_signal()

    def _forward_stop_signal(self) -> None:
        if self._rank > 0:
            if self._stop.signal:
                self._store.set("signal", str(self._stop.signal))
        elif not self._stop.signal and self._store.check(["signal"]):
            self._stop.pass_on(int(self._store.get("signal")))

    def _exit_on_silence(self) -> None:
        while not self._closed.wait(_HEARTBEAT_S):
            for other in self._silent_s:
                self._silent_s[other] += _HEARTBEAT_S
                if self._silent_s[other] > self._timeout_s + 2 * _HEARTBEAT_S:
                    error = ProcessLost(f"Rank {other} has been silent for {self._timeout_s:.0f} s")
                    print(f"atoll: {error}", file=sys.stderr, flush=True)
                    os._exit(error.exit_code)
