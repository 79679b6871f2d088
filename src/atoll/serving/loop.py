"""The serving loop."""

import queue
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import Tensor

from atoll.serving.answers import Answers
from atoll.serving.guesses import Guesser
from atoll.serving.messages import Cancel, Order, Report, Request, SetAdapter, SetWeights, Update
from atoll.serving.model.runner import Runner
from atoll.serving.schedule.scheduler import Scheduler
from atoll.serving.schedule.sequence import Piece, Sequence

_IDLE_S = 0.25


@dataclass(frozen=True)
class _Flight:
    pieces: list[Piece]
    logits: Callable[[], Tensor | None]
    began: float


class Engine:
    """One thread runs it. Any may `send`."""

    def __init__(
        self, runner: Runner, scheduler: Scheduler, answers: Answers, guesser: Guesser | None, context: int
    ) -> None:
        self.context = context
        self._runner, self._scheduler, self._answers, self._guesser = runner, scheduler, answers, guesser
        self._orders: queue.SimpleQueue[list[Order] | None] = queue.SimpleQueue()
        self._sequences: dict[int, Sequence] = {}
        self._updates: list[Update] = []
        self._counts, self._lap = scheduler.counts, 0.0
        self._version: int | None = None

    def send(self, *orders: Order) -> None:
        self._orders.put(list(orders))

    def stop(self) -> None:
        self._orders.put(None)

    @torch.no_grad()
    def run(self, tell: Callable[[Report], None], pauses: Callable[[], bool] = lambda: False) -> None:
        """Until `stop`, or until it `pauses` between passes. It raises `PeerLost` if one of the ranks is gone."""
        flights, self._lap = deque[_Flight](), time.monotonic()
        tell(self._report())
        while (flights or not pauses()) and self._take_orders():
            while len(flights) < self._runner.depth and (pieces := self._scheduler.plan(time.monotonic())):
                flights.append(self._start(pieces))
            if flights:
                flight = flights.popleft()
                logits = flight.logits()
                self._end_phase("forward")
                updates = self._answers.read(flight.pieces, logits)
                self._end_phase("sample")
                self._commit(flight, updates)
            tell(self._report())
            self._end_phase("deliver")

    def _start(self, pieces: list[Piece]) -> _Flight:
        began = self._end_phase("schedule")
        if self._guesser:
            self._guesser.guess(pieces)
            self._end_phase("guess")
        flight = _Flight(pieces, self._runner.start(pieces), began)
        self._end_phase("forward")
        return flight

    def _commit(self, flight: _Flight, updates: list[Update | None]) -> None:
        now, counts = time.monotonic(), self._counts
        self._scheduler.timed(flight.pieces, now - flight.began)
        counts["passes"] += 1
        for piece, update in zip(flight.pieces, updates, strict=True):
            sequence, tokens = piece.sequence, update.tokens if update else []
            if update and sequence.first_token is None:
                update.cached_tokens, update.prefill_s = sequence.cached, now - (sequence.scheduled or now)
            self._scheduler.commit(piece, tokens, now)
            counts["computed_tokens"] += len(piece.tokens)
            counts["guessed_tokens"] += len(piece.guesses)
            counts["kept_guesses"] += max(len(tokens) - 1, 0)
            hands_over = bool(update and sequence.request.hands_over and not update.finish)
            if update and not sequence.is_cancelled:
                update.cache = self._runner.cache_of(sequence) if hands_over else b""
                self._updates.append(update)
            if sequence.is_cancelled or hands_over or (update and update.finish):
                self._remove(sequence)

    def _take_orders(self) -> bool:
        """It waits for one if there is nothing else to do."""
        waits = not self._sequences
        while waits or not self._orders.empty():
            try:
                orders = self._orders.get(timeout=_IDLE_S)
            except queue.Empty:
                self._runner.check()
                continue
            if orders is None:
                return False
            if waits:
                self._lap, waits = time.monotonic(), False
            for order in orders:
                self._obey(order)
        return True

    def _obey(self, order: Order) -> None:
        match order:
            case Request():
                self._add(order)
            case Cancel() if sequence := self._sequences.get(order.id):
                sequence.is_cancelled = True
                if not sequence.in_flight:
                    self._remove(sequence)
            case SetAdapter():
                self._runner.set_adapter(order.id, order.lora)
            case SetWeights():
                # Answers under way go on from the keys and values that they have.
                self._runner.set_weights(order.weights)
                self._scheduler.renew()
                self._version = order.version
                self._end_phase("swap")

    def _add(self, request: Request) -> None:
        most = min(request.sampling.max_tokens, self.context - len(request.prompt))
        if most < len(request.output) + bool(request.sampling.max_tokens):  # It has no room for a next token.
            error = f"The replica that was left to answer holds only {self.context} tokens."
            self._updates.append(Update(request.id, finish="error", error=error))
            return
        sequence = Sequence(replace(request, sampling=replace(request.sampling, max_tokens=most)), time.monotonic())
        self._sequences[request.id] = sequence
        self._scheduler.add(sequence)

    def _remove(self, sequence: Sequence) -> None:
        del self._sequences[sequence.request.id]
        self._scheduler.remove(sequence)
        self._runner.forget(sequence)
        self._answers.forget(sequence)

    def _end_phase(self, phase: str) -> float:
        before, self._lap = self._lap, time.monotonic()
        self._counts[f"{phase}_seconds"] += self._lap - before  # type: ignore[assignment]
        return self._lap

    def _report(self) -> Report:
        scheduler, updates, counts = self._scheduler, self._updates, dict[str, float](self._counts)
        self._updates = []
        self._counts.clear()
        levels = {"running": len(scheduler.running), "waiting": len(scheduler.waiting)}
        levels |= {"pages_used": scheduler.pages.num_held, "pages": scheduler.pages.total}
        return Report(updates, levels, counts, self._version)
