"""The engines that write answers, as the trainer sees them: its own, and those in other processes."""

import asyncio
import itertools
import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from torch import Tensor

from atoll.codecs.dense import DENSE
from atoll.core.errors import AtollError, PeerLost
from atoll.serving.engine import Engine
from atoll.serving.messages import Coding, EngineReport, Request, RequestUpdate, SamplingParams, SetWeights, SwapWeights
from atoll.serving.weight_sync import TrainedWeights, changes
from atoll.serving.workers.channel import Ping, WorkerChannel

_CODINGS: tuple[Coding, ...] = ("fp32", "bf16", "int8", "e3m0", "sign")
_SMALL_BYTES = 4 << 20


class GenerationFailed(AtollError):
    """The engine has failed on a request."""


@dataclass
class GeneratedTurn:
    asked: SamplingParams
    done: "Future[None]" = field(default_factory=Future)
    ids: list[int] = field(default_factory=list)
    sampled_logprobs: list[float] = field(default_factory=list)
    version: int = 0
    is_cut: bool = False


class RolloutWorker:
    """Coroutines ask it for turns, and some other thread hands it the engine's reports."""

    def __init__(
        self, name: str, room: int, vocabulary: int, send: Callable[[Request], None], on_news: Callable[[], None]
    ) -> None:
        """`on_news` is called when it has new weights, or its first request after a rest."""
        self.name = name
        self.room = room
        self._vocabulary = vocabulary
        self._send = send
        self._on_news = on_news
        self.version, self.load = -1, 0
        """Of the weights that it uses, and how many answers it has been given."""
        self.counts: Counter[str] = Counter()
        self._ids = itertools.count()
        self._turns = dict[int, GeneratedTurn]()
        self._lock = threading.Lock()
        self._lost: PeerLost | None = None

    @property
    def is_asked(self) -> bool:
        return bool(self._turns)

    async def write(self, prompt: list[int], sampling: SamplingParams) -> GeneratedTurn:
        """It raises `PeerLost` or `GenerationFailed`."""
        with self._lock:
            if self._lost:
                raise self._lost
            is_news = not self._turns
            request = Request(next(self._ids), prompt, sampling)
            turn = self._turns[request.id] = GeneratedTurn(sampling)
            turn.done.set_running_or_notify_cancel()
        self._send(request)
        if is_news:
            self._on_news()
        await asyncio.wrap_future(turn.done)
        return turn

    def hear(self, report: EngineReport) -> None:
        with self._lock:
            self.counts.update(report.counts)
            for update in report.updates:
                self._advance(update, report.version or 0)
        if report.version is not None and report.version != self.version:
            self.version = report.version
            self._on_news()

    def take_counts(self) -> Counter[str]:
        with self._lock:
            counts = self.counts
            self.counts = Counter()
        return counts

    def lose(self, error: PeerLost) -> None:
        with self._lock:
            self._lost = error
            while self._turns:
                self._turns.popitem()[1].done.set_exception(error)

    def _advance(self, update: RequestUpdate, version: int) -> None:
        if not ((turn := self._turns.get(update.id)) and self._is_possible(update, turn)):
            raise PeerLost(f"Lost worker {self.name}: it sent an answer that it was not asked for.")
        turn.version = turn.version if turn.ids else version
        turn.is_cut = update.finish == "length"
        turn.ids += update.tokens
        turn.sampled_logprobs += update.sampled_logprobs
        if update.finish:
            del self._turns[update.id]
            if update.finish == "error":
                turn.done.set_exception(GenerationFailed(update.error[:500]))
            else:
                turn.done.set_result(None)

    def _is_possible(self, update: RequestUpdate, turn: GeneratedTurn) -> bool:
        return (
            len(update.tokens) == len(update.sampled_logprobs) <= turn.asked.max_tokens - len(turn.ids)
            and bool(update.tokens or update.finish == "error")
            and all(0 <= token < self._vocabulary for token in update.tokens)
            and all(map(math.isfinite, update.sampled_logprobs))
        )


class InProcessWorker(RolloutWorker):
    """It computes on the trainer's thread, and takes the weights where they lie."""

    def __init__(self, name: str, room: int, vocabulary: int, engine: Engine, on_news: Callable[[], None]) -> None:
        super().__init__(name, room, vocabulary, engine.send, on_news)
        self._engine = engine

    def bring(self, trained: TrainedWeights, weights: Tensor, version: int) -> None:
        if self.version < version:
            self._engine.send(SetWeights(version, trained.stock(weights)))
            self._engine.run(self.hear, lambda: self.version == version)

    def work(self, pauses: Callable[[], bool]) -> None:
        self._engine.run(self.hear, lambda: pauses() or not self.is_asked)


class RemoteWorker(RolloutWorker):
    def __init__(
        self, name: str, room: int, vocabulary: int, channel: WorkerChannel, is_local: bool, on_news: Callable[[], None]
    ) -> None:
        super().__init__(name, room, vocabulary, channel.send, on_news)
        self.is_local = is_local
        self._channel = channel
        self.coding: Coding | None = None
        self.num_bytes, self.transfer_s = 0, 0.0
        """Of the last transfer that has arrived."""
        self._sent_version = -1
        self._mirror: Tensor | None = None
        self._sending: tuple[int, float] | None = None

    @property
    def is_receiving(self) -> bool:
        return self._sending is not None

    def listen(self) -> None:
        """Until it raises `PeerLost`."""
        while True:
            match self._channel.receive()[0]:
                case EngineReport() as report:
                    self.hear(report)
                case Ping() if self._sending:
                    self.num_bytes, self.transfer_s = self._sending[0], time.monotonic() - self._sending[1]
                    self._sending = None
                case other:
                    raise self._channel.out_of_turn(other)

    def bring(
        self,
        trained: TrainedWeights,
        weights: Tensor,
        version: int,
        wanted: Coding | None,
        allowed_s: float,
        is_fine: bool,
    ) -> int:
        """The bytes that it has set on their way. A worker that is still taking older weights gets these later."""
        if self.version != self._sent_version or self.version >= version:
            return 0
        is_first = self.version < 0
        num_bytes = 0
        self.coding = wanted or self._choose(len(weights), allowed_s)
        if is_first:
            self._channel.send(trained.follow)
            self._mirror = None if self.is_local and self.coding == "fp32" else trained.origin()
        if is_first or is_fine:  # At first, all that was learned so far goes at once.
            self.coding = min(self.coding, "int8", key=_CODINGS.index)
        start = time.monotonic()
        for change in changes(weights, self._mirror, self.coding):
            self._channel.send_behind(change)
            num_bytes += len(change.payload)
        self._sent_version = version
        self._sending = (num_bytes, start)
        self._channel.send_behind(SwapWeights(version))
        return num_bytes

    def _choose(self, size: int, allowed_s: float) -> Coding:
        sizes = {coding: DENSE[coding](size).num_bytes for coding in _CODINGS}
        if self.is_local or not self.num_bytes:
            return "fp32" if self.is_local or sizes["fp32"] <= _SMALL_BYTES else "int8"
        allowed_bytes = allowed_s * self.num_bytes / self.transfer_s
        return next((coding for coding in _CODINGS if sizes[coding] <= allowed_bytes), _CODINGS[-1])
