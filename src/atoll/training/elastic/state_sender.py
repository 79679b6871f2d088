"""The donor's side of catching up: a snapshot for each follower, then every update, sent while training goes on."""

import math
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

import msgspec
import torch
from torch import Tensor

from atoll.checkpoint.capture import AsyncCapture
from atoll.core import mapped
from atoll.core.errors import ProtocolError, describe
from atoll.net.files.stream import StreamSender
from atoll.net.messages import Rejection
from atoll.net.transport.channel import Channel
from atoll.sync.presets import SyncSettings
from atoll.training.parts import training_parts
from atoll.training.state import TrainState
from atoll.training.telemetry.logger import LogLine
from atoll.training.telemetry.throughput import Totals

_MIN_BACKLOG_BYTES = 128 << 20
_BACKLOG_GRADIENTS = 12
_NO_DATA = torch.empty(0, dtype=torch.uint8)


class StateFile(msgspec.Struct, tag=True):
    """The next bytes of a file of the snapshot."""

    step: int
    name: str


class MergeUpdate(msgspec.Struct, tag=True):
    """The bytes are `count` payloads."""

    choice: SyncSettings
    step: int
    count: int


class ProgressUpdate(msgspec.Struct, tag=True):
    """The bytes, if there are any, are the fleet's gradient of `step`."""

    step: int
    history: str
    choice: SyncSettings
    totals: Totals
    finished_at: int | None
    lines: list[LogLine]


StateRecord = StateFile | MergeUpdate | ProgressUpdate


def updates_go_to_disk(state: TrainState) -> bool:
    """Each update takes a file of its own, and small ones could pile up until there are too many."""
    gradients = state.learner.replica.gradients
    return mapped.is_mapped(gradients) and gradients.nbytes > mapped.CHUNK_BYTES


class _Transfer:
    """The stream to one follower. The training thread queues updates, and the connection's thread sends them."""

    def __init__(self, follower: str, sender: StreamSender) -> None:
        self.follower = follower
        self.sender = sender
        self.capture: AsyncCapture | None = None
        self.step = 0
        """The snapshot's step."""
        self.mark = 0
        """The position in the log up to which lines have been queued."""
        self.backlog: deque[tuple[StateRecord, Tensor]] = deque()
        self.ended: str | None = None
        self.changed = threading.Condition()
        self._began = 0.0
        self._bytes_put = 0
        self._tolerated_bytes = 0
        self._max_bytes = 0
        self._max_disk_bytes = 0

    def begin(self, state: TrainState, heartbeat: Callable[[], None]) -> None:
        """Updates pile up while the snapshot travels and is loaded. A fast enough link works them off afterwards."""
        self._tolerated_bytes = max(_MIN_BACKLOG_BYTES, _BACKLOG_GRADIENTS * state.learner.replica.gradients.nbytes)
        self._began = time.monotonic()
        self._max_bytes = state.spare_bytes // 2
        self._max_disk_bytes = shutil.disk_usage(state.folder.path).free // 3
        with self.changed:
            self.step = state.step
            self.mark = state.logger.mark
            snapshot = state.for_others(state.snapshot(for_follower=True))
            replay = training_parts(state.job.config).replay(state)
            snapshot = replay.for_follower(snapshot, self.sender.bytes_per_s)
            room = math.inf if state.sizing.ceiling_bytes is None else self._max_bytes
            self.capture = AsyncCapture(snapshot, 0.0, room, state.folder.path)
            self.changed.notify()
        self.capture.copy_if_threadless(heartbeat)

    def put(self, record: StateRecord, data: Tensor) -> None:
        with self.changed:
            self.backlog.append((record, data))
            self.changed.notify()
            self._bytes_put += len(data)
            waiting_bytes = len(self.backlog) * len(data)
            too_slow = self._bytes_put > self.sender.bytes_per_s * (time.monotonic() - self._began)
            if too_slow and waiting_bytes > self._tolerated_bytes:
                self.end("the link cannot keep up with what the run exchanges. Without --sync, a run adapts to it")
            elif waiting_bytes > (self._max_disk_bytes if mapped.is_mapped(data) else self._max_bytes):
                self.end("it has no room left for the steps that this island has yet to take")

    def end(self, reason: str) -> None:
        with self.changed:
            self.ended = self.ended or reason
            self.backlog.clear()
            self.changed.notify()
        if self.capture:
            self.capture.cancel()

    def run(self) -> None:
        with suppress(ConnectionAbortedError):  # The capture was cancelled.
            self._wait(lambda: self.capture)
            for name, chunk in self.capture or ():
                self.sender.send(msgspec.msgpack.encode(StateFile(self.step, name)), chunk)
        while True:
            with self.changed:
                self._wait(lambda: self.backlog)
                if self.ended:
                    break
                record, data = self.backlog.popleft()
            parts = (chunk.numpy().data for (chunk,) in mapped.chunks(data))
            self.sender.send_parts(msgspec.msgpack.encode(record), len(data), parts)
        self.sender.connection.send(Rejection(self.ended))

    def _wait(self, ready: Callable[[], object]) -> None:
        with self.changed:
            while not self.changed.wait_for(lambda: self.ended or ready(), 0.05):
                if self.sender.connection.stream.wait_readable(0):
                    raise ConnectionError("the follower has hung up")


class StateSender:
    """Sends this island's state to followers, which are islands that are joining or have fallen behind."""

    def __init__(self, state: TrainState, pulse: Callable[[], None]) -> None:
        self._state = state
        self._pulse = pulse
        self._transfers: list[_Transfer] = []
        self._gradient = _NO_DATA
        state.on_gradient = self._keep_gradient
        state.on_progress = self._send_progress
        state.in_flight.on_merge = self._send_merge
        state.in_flight.on_discontinuity = self._cancel_active
        state.fences.append(self._fence)

    def __len__(self) -> int:
        return len(self._transfers)

    @property
    def slowest_bytes_per_s(self) -> float:
        return min((transfer.sender.bytes_per_s for transfer in list(self._transfers)), default=math.inf)

    def serve_follower(self, connection: Channel, follower: str) -> None:
        """On the connection's thread, for as long as the follower needs it."""
        with suppress(OSError, ProtocolError):
            transfer = _Transfer(follower, StreamSender(connection))
            self._transfers.append(transfer)
            try:
                transfer.run()
            finally:
                transfer.end("the connection broke")
                self._transfers.remove(transfer)
        connection.close()

    def begin(self, suits: Callable[[float], bool] = lambda _: True) -> None:
        """Between steps: take a snapshot for each new follower whose rate `suits`."""
        for transfer in list(self._transfers):
            if not (transfer.capture or transfer.ended) and suits(transfer.sender.bytes_per_s):
                transfer.begin(self._state, self._pulse)
                self._send_progress()

    def end(self, reason: str, followers: Sequence[str] | None = None) -> None:
        for transfer in list(self._transfers):
            if followers is None or transfer.follower in followers:
                transfer.end(reason)

    @property
    def _active(self) -> list[_Transfer]:
        return [transfer for transfer in list(self._transfers) if transfer.capture and not transfer.ended]

    def _fence(self) -> None:
        for transfer in list(self._transfers):
            if transfer.capture:
                transfer.capture.fence(self._pulse)

    def _cancel_active(self) -> None:
        self._gradient = _NO_DATA
        self.end("its state was replaced", [transfer.follower for transfer in self._active])

    def _keep_gradient(self, gradient: Tensor) -> None:
        self._gradient = _NO_DATA
        if self._active and updates_go_to_disk(self._state):
            try:
                self._gradient = mapped.MmapAllocator(self._state.folder.path).put(gradient).view(torch.uint8)
            except OSError as error:
                self.end(
                    f"it cannot keep its steps on disk: {describe(error)}",
                    [transfer.follower for transfer in self._active],
                )
        elif self._active:
            self._gradient = gradient.to("cpu", copy=True).view(torch.uint8)

    def _send_progress(self) -> None:
        state = self._state
        gradient = self._gradient
        self._gradient = _NO_DATA
        for transfer in self._active:
            lines = state.logger.since(transfer.mark)
            transfer.mark = state.logger.mark
            totals = Totals(**vars(state.totals))
            progress = ProgressUpdate(
                state.step, state.history, state.in_flight.choice, totals, state.finished_at, lines
            )
            transfer.put(progress, gradient)

    def _send_merge(self, choice: SyncSettings, step: int, payloads: Sequence[Tensor]) -> None:
        if transfers := self._active:
            data = torch.cat(list(payloads)).cpu()
            for transfer in transfers:
                transfer.put(MergeUpdate(choice, step, len(payloads)), data)
