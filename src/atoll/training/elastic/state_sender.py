"""The donor's side of catching up: a snapshot for each follower, then every change, sent while training goes on."""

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
from atoll.net.messages import Refusal
from atoll.net.transport.channel import Channel
from atoll.sync.presets import SyncSettings
from atoll.training.parts import training_parts
from atoll.training.state import TrainState
from atoll.training.telemetry.logger import Line
from atoll.training.telemetry.throughput import Totals

_MIN_BACKLOG_BYTES = 128 << 20
_BACKLOG_GRADIENTS = 12
_NOTHING = torch.empty(0, dtype=torch.uint8)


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
    lines: list[Line]


Record = StateFile | MergeUpdate | ProgressUpdate


def changes_go_to_disk(island: TrainState) -> bool:
    """Each takes a file of its own, and small ones could pile up until there are too many."""
    gradients = island.learner.replica.gradients
    return mapped.is_mapped(gradients) and gradients.nbytes > mapped.CHUNK_BYTES


class _Feed:
    def __init__(self, follower: str, sender: StreamSender) -> None:
        self.follower = follower
        self.sender = sender
        self.capture: AsyncCapture | None = None
        self.step = self.mark = 0
        """Of the snapshot, and of the last line of the log that is on its way."""
        self.backlog: deque[tuple[Record, Tensor]] = deque()
        self.ended: str | None = None
        self.changed = threading.Condition()
        self._began = 0.0
        self._bytes_put = 0
        self._usual_bytes = 0
        self._max_bytes = 0
        self._max_disk_bytes = 0

    def begin(self, island: TrainState) -> None:
        """Changes pile up while the snapshot travels and is loaded. A fast enough link works them off afterwards."""
        self._usual_bytes = max(_MIN_BACKLOG_BYTES, _BACKLOG_GRADIENTS * island.learner.replica.gradients.nbytes)
        self._began = time.monotonic()
        self._max_bytes = island.spare_bytes // 2
        self._max_disk_bytes = shutil.disk_usage(island.folder.path).free // 3
        with self.changed:
            self.step = island.step
            self.mark = island.logger.mark
            snapshot = island.for_others(island.snapshot(for_follower=True))
            replay = training_parts(island.job.config).replay(island)
            snapshot = replay.for_follower(snapshot, self.sender.bytes_per_s)
            room = math.inf if island.sizing.ceiling_bytes is None else self._max_bytes
            self.capture = AsyncCapture(snapshot, 0.0, room, island.folder.path)
            self.changed.notify()

    def put(self, record: Record, data: Tensor) -> None:
        with self.changed:
            self.backlog.append((record, data))
            self.changed.notify()
            self._bytes_put += len(data)
            waiting_bytes = len(self.backlog) * len(data)
            too_slow = self._bytes_put > self.sender.bytes_per_s * (time.monotonic() - self._began)
            if too_slow and waiting_bytes > self._usual_bytes:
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
            for name, piece in self.capture or ():
                self.sender.send(msgspec.msgpack.encode(StateFile(self.step, name)), piece)
        while True:
            with self.changed:
                self._wait(lambda: self.backlog)
                if self.ended:
                    break
                record, data = self.backlog.popleft()
            parts = (chunk.numpy().data for (chunk,) in mapped.chunks(data))
            self.sender.send_parts(msgspec.msgpack.encode(record), len(data), parts)
        self.sender.connection.send(Refusal(self.ended))

    def _wait(self, ready: Callable[[], object]) -> None:
        with self.changed:
            while not self.changed.wait_for(lambda: self.ended or ready(), 0.05):
                if self.sender.connection.stream.wait_readable(0):
                    raise ConnectionError("the follower has hung up")


class StateSender:
    def __init__(self, island: TrainState, pulse: Callable[[], None]) -> None:
        self._island = island
        self._pulse = pulse
        self._feeds: list[_Feed] = []
        self._gradient = _NOTHING
        island.on_gradient = self._keep_gradient
        island.on_progress = self._tell_progress
        island.in_flight.on_merge = self._tell_merge
        island.in_flight.on_jump = self._start_over
        island.fences.append(self._fence)

    def __len__(self) -> int:
        return len(self._feeds)

    @property
    def slowest_rate(self) -> float:
        return min((feed.sender.bytes_per_s for feed in list(self._feeds)), default=math.inf)

    def attend(self, connection: Channel, follower: str) -> None:
        """On the connection's thread, for as long as the follower needs it."""
        with suppress(OSError, ProtocolError):
            self._feeds.append(feed := _Feed(follower, StreamSender(connection)))
            try:
                feed.run()
            finally:
                feed.end("the connection broke")
                self._feeds.remove(feed)
        connection.close()

    def begin(self, suits: Callable[[float], bool] = lambda _: True) -> None:
        """Between steps: take a snapshot for each new follower whose rate `suits`."""
        for feed in list(self._feeds):
            if not (feed.capture or feed.ended) and suits(feed.sender.bytes_per_s):
                feed.begin(self._island)
                self._tell_progress()

    def end(self, reason: str, followers: Sequence[str] | None = None) -> None:
        for feed in list(self._feeds):
            if followers is None or feed.follower in followers:
                feed.end(reason)

    @property
    def _begun(self) -> list[_Feed]:
        return [feed for feed in list(self._feeds) if feed.capture and not feed.ended]

    def _fence(self) -> None:
        for feed in list(self._feeds):
            if feed.capture:
                feed.capture.fence(self._pulse)

    def _start_over(self) -> None:
        self._gradient = _NOTHING
        self.end("its state was replaced", [feed.follower for feed in self._begun])

    def _keep_gradient(self, gradient: Tensor) -> None:
        self._gradient = _NOTHING
        if self._begun and changes_go_to_disk(self._island):
            try:
                self._gradient = mapped.MmapAllocator(self._island.folder.path).put(gradient).view(torch.uint8)
            except OSError as error:
                self.end(f"it cannot keep its steps on disk: {describe(error)}", [f.follower for f in self._begun])
        elif self._begun:
            self._gradient = gradient.to("cpu", copy=True).view(torch.uint8)

    def _tell_progress(self) -> None:
        island = self._island
        gradient = self._gradient
        self._gradient = _NOTHING
        for feed in self._begun:
            lines = island.logger.since(feed.mark)
            feed.mark = island.logger.mark
            totals = Totals(**vars(island.totals))
            progress = ProgressUpdate(
                island.step, island.history, island.in_flight.choice, totals, island.finished_at, lines
            )
            feed.put(progress, gradient)

    def _tell_merge(self, choice: SyncSettings, step: int, payloads: Sequence[Tensor]) -> None:
        if feeds := self._begun:
            data = torch.cat(list(payloads)).cpu()
            for feed in feeds:
                feed.put(MergeUpdate(choice, step, len(payloads)), data)
