"""The engines that generate rollouts, as the trainer sees them: its own, and those in other processes."""

import asyncio
import itertools
import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from atoll.codecs.dense import DENSE
from atoll.core.errors import AtollError, PeerLost
from atoll.serving.engine import Engine
from atoll.serving.messages import Coding, EngineReport, Request, RequestUpdate, SamplingParams, SetWeights, SwapWeights
from atoll.serving.weight_sync import TrainedWeights, encode_changes
from atoll.serving.workers.channel import Ping, WorkerChannel

_CODINGS: tuple[Coding, ...] = ("fp32", "bf16", "int8", "e3m0", "sign")
"""From the finest to the coarsest."""
_SMALL_BYTES = 4 << 20
"""Weights up to this size go uncompressed over a link whose speed is not known yet."""
_MAX_ERROR_CHARS = 500


class GenerationFailed(AtollError):
    """The engine has failed on a request."""


@dataclass
class GeneratedTurn:
    sampling: SamplingParams
    done: "Future[None]" = field(default_factory=Future)
    ids: list[int] = field(default_factory=list)
    sampled_logprobs: list[float] = field(default_factory=list)
    version: int = 0
    """Of the weights that gave its first token."""
    is_truncated: bool = False


class RolloutWorker:
    """Coroutines ask it for turns, and another thread hands it the engine's reports."""

    def __init__(
        self, name: str, capacity: int, vocab_size: int, send: Callable[[Request], None], wake: Callable[[], None]
    ) -> None:
        """`wake` is called when the worker has new weights, and on its first request after it was idle."""
        self.name = name
        self.capacity = capacity
        """How many rollouts it generates at once."""
        self.load = 0
        """How many rollouts it has been assigned."""
        self.version = -1
        """Of the weights that it uses. It is negative until the first have arrived."""
        self._vocab_size = vocab_size
        self._send = send
        self._wake = wake
        self._counts: Counter[str] = Counter()
        self._request_ids = itertools.count()
        self._turns: dict[int, GeneratedTurn] = {}
        self._lock = threading.Lock()
        self._lost: PeerLost | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._turns)

    async def generate(self, context: list[int], sampling: SamplingParams) -> GeneratedTurn:
        """It raises `PeerLost` or `GenerationFailed`."""
        turn = GeneratedTurn(sampling)
        turn.done.set_running_or_notify_cancel()
        with self._lock:
            if self._lost:
                raise self._lost
            was_idle = not self._turns
            request = Request(next(self._request_ids), context, sampling)
            self._turns[request.id] = turn
        self._send(request)
        if was_idle:
            self._wake()
        await asyncio.wrap_future(turn.done)
        return turn

    def take_counts(self) -> Counter[str]:
        """The engine's counters since the last call."""
        with self._lock:
            counts = self._counts
            self._counts = Counter()
        return counts

    def mark_lost(self, error: PeerLost) -> None:
        """All present and later requests raise `error`."""
        with self._lock:
            self._lost = error
            while self._turns:
                _, turn = self._turns.popitem()
                turn.done.set_exception(error)

    def _on_report(self, report: EngineReport) -> None:
        with self._lock:
            self._counts.update(report.counts)
            for update in report.updates:
                self._advance(update, report.version or 0)
        if report.version is not None and report.version != self.version:
            self.version = report.version
            self._wake()

    def _advance(self, update: RequestUpdate, version: int) -> None:
        turn = self._turns.get(update.id)
        if not (turn and self._is_valid(update, turn)):
            raise PeerLost(f"Lost worker {self.name}: it sent a completion that it was not asked for.")
        if not turn.ids:
            turn.version = version
        turn.is_truncated = update.finish == "length"
        turn.ids += update.tokens
        turn.sampled_logprobs += update.sampled_logprobs
        if update.finish:
            del self._turns[update.id]
            if update.finish == "error":
                turn.done.set_exception(GenerationFailed(update.error[:_MAX_ERROR_CHARS]))
            else:
                turn.done.set_result(None)

    def _is_valid(self, update: RequestUpdate, turn: GeneratedTurn) -> bool:
        return (
            len(update.tokens) == len(update.sampled_logprobs) <= turn.sampling.max_tokens - len(turn.ids)
            and bool(update.tokens or update.finish == "error")
            and all(0 <= token < self._vocab_size for token in update.tokens)
            and all(map(math.isfinite, update.sampled_logprobs))
        )


class InProcessWorker(RolloutWorker):
    """The trainer's own engine. It runs on the trainer's thread, and reads the weights where they lie."""

    def __init__(self, name: str, capacity: int, vocab_size: int, engine: Engine, wake: Callable[[], None]) -> None:
        super().__init__(name, capacity, vocab_size, engine.send, wake)
        self._engine = engine

    def load_weights(self, trained: TrainedWeights, weights: Tensor, version: int) -> None:
        if self.version < version:
            self._engine.send(SetWeights(version, trained.engine_weights(weights)))
            self._engine.run(self._on_report, lambda: self.version == version)

    def run(self, until: Callable[[], bool]) -> None:
        """It also returns when no request is left."""
        self._engine.run(self._on_report, lambda: until() or not self.is_busy)


@dataclass(frozen=True)
class WeightUpdate:
    """The trainer's weights, and how they may travel to a worker."""

    trained: TrainedWeights
    weights: Tensor
    version: int
    coding: Coding | None
    """None asks for the finest that the link carries in `allowed_s`."""
    allowed_s: float
    is_for_evaluation: bool
    heartbeat: Callable[[], None]


class _Transfer(NamedTuple):
    num_bytes: int
    started: float


class RemoteWorker(RolloutWorker):
    """An engine in another process: one that the trainer has started (`is_local`), or a joiner."""

    def __init__(
        self,
        name: str,
        capacity: int,
        vocab_size: int,
        channel: WorkerChannel,
        is_local: bool,
        wake: Callable[[], None],
    ) -> None:
        super().__init__(name, capacity, vocab_size, channel.send, wake)
        self.is_local = is_local
        self.coding: Coding | None = None
        self.transfer_bytes = 0
        self.transfer_s = 0.0
        """These two are of the last weights that have arrived."""
        self._channel = channel
        self._sent_version = -1
        self._mirror: Tensor | None = None
        """The weights as the worker has decoded them."""
        self._transfer: _Transfer | None = None

    @property
    def is_receiving(self) -> bool:
        return self._transfer is not None

    def listen(self) -> None:
        """Take the worker's messages until that raises `PeerLost`."""
        while True:
            message, _ = self._channel.receive()
            match message:
                case EngineReport():
                    self._on_report(message)
                case Ping() if self._transfer:
                    self.transfer_s = time.monotonic() - self._transfer.started
                    self.transfer_bytes = self._transfer.num_bytes
                    self._transfer = None
                case _:
                    raise self._channel.out_of_turn(message)

    def send_weights(self, update: WeightUpdate) -> int:
        """It returns the bytes sent. A worker that is still taking older weights gets these on a later call."""
        if self.version != self._sent_version or self.version >= update.version:
            return 0
        trained = update.trained
        is_first = self.version < 0
        self.coding = update.coding or self._choose_coding(len(update.weights), update.allowed_s)
        if is_first:
            self._channel.send(trained.follow)
            self._mirror = None if self.is_local and self.coding == "fp32" else trained.initial_flat()
        if is_first or update.is_for_evaluation:  # The first change holds all that was learned so far.
            self.coding = min(self.coding, "int8", key=_CODINGS.index)
        started = time.monotonic()
        num_bytes = 0
        for change in encode_changes(update.weights, self._mirror, self.coding):
            if trained.on_disk:
                # A queue of all changes would be one more copy of the weights in memory.
                self._channel.send_and_wait(change)
                update.heartbeat()
            else:
                self._channel.send_behind(change)
            num_bytes += len(change.payload)
        self._sent_version = update.version
        self._transfer = _Transfer(num_bytes, started)
        self._channel.send_behind(SwapWeights(update.version))
        return num_bytes

    def _choose_coding(self, num_values: int, allowed_s: float) -> Coding:
        if self.is_local:
            return "fp32"
        sizes = {coding: DENSE[coding](num_values).num_bytes for coding in _CODINGS}
        if not self.transfer_bytes:
            return "fp32" if sizes["fp32"] <= _SMALL_BYTES else "int8"
        allowed_bytes = allowed_s * self.transfer_bytes / self.transfer_s
        return next((coding for coding in _CODINGS if sizes[coding] <= allowed_bytes), _CODINGS[-1])
