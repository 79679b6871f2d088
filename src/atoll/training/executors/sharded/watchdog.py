"""How an island's processes learn of each other's end, through the store in which they met."""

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

POLL_S = 0.1
_BEAT_S = 0.5


def is_lost_peer(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error).lower())


def confess(store: dist.Store, rank: int, error: Exception) -> None:
    """Leave the cause for the others, unless this process only fell with one of them."""
    if is_lost_peer(error):
        return
    words = f"Process {rank} failed: {describe_failure(error)}"
    if classify(words).kind == "out_of_memory":
        words = f"Process {rank} ran out of memory. Try a lower --micro-tokens, --recompute all or more processes"
    elif not isinstance(error, AtollError):
        traceback.print_exception(error)
    with suppress(RuntimeError):
        store.compare_set("cause", "", words)


def blame(store: dist.Store) -> str | None:
    with suppress(RuntimeError):
        return store.get("cause").decode(errors="replace") if store.check(["cause"]) else None
    return None


class Watchdog:
    """Heartbeats between the first process and those of other machines, and a signal's way to the first.

    A machine that vanishes breaks no connection, and a wait for it cannot be ended. So a process that hears nothing
    for too long exits. Time counts in beats, so that a pause of the whole job is no loss.
    """

    def __init__(self, store: dist.Store, seat: RankInfo, patience_s: float, stop: StopSignal) -> None:
        self._seat = seat
        self._patience_s = patience_s
        self._stop = stop
        self._ended = threading.Event()
        self._silent_s = dict.fromkeys([0] if seat.rank else range(1, seat.size), 0.0)
        # The store's calls block for ever if its machine has vanished, so another thread counts.
        threading.Thread(target=self._beat, args=(store,), daemon=True).start()
        threading.Thread(target=self._count, daemon=True).start()

    def end(self) -> None:
        self._ended.set()

    def _beat(self, store: dist.Store) -> None:
        heard = dict.fromkeys(self._silent_s, 0)
        rank = self._seat.rank
        with suppress(RuntimeError):
            while not self._ended.wait(_BEAT_S):
                store.add(f"beats/{rank}", 1)
                for other in heard:
                    if (count := store.add(f"beats/{other}", 0)) > heard[other]:
                        heard[other] = count
                        self._silent_s[other] = 0.0
                if rank and self._stop.signal:
                    store.set("signal", str(self._stop.signal))
                elif not (rank or self._stop.signal) and store.check(["signal"]):
                    self._stop.pass_on(int(store.get("signal")))

    def _count(self) -> None:
        while not self._ended.wait(_BEAT_S):
            for other in self._silent_s:
                self._silent_s[other] += _BEAT_S
                if self._silent_s[other] > self._patience_s + 2 * _BEAT_S:
                    error = ProcessLost(f"Process {other} has been silent for {self._patience_s:.0f} s")
                    print(f"atoll: {error}", file=sys.stderr, flush=True)
                    os._exit(error.exit_code)
