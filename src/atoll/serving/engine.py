"""The serving loop."""

import queue
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import Tensor

from atoll.core.errors import PeerLost, describe_failure
from atoll.serving.messages import Cancel, EngineReport, Order, Request, RequestUpdate, SetAdapter, SetWeights
from atoll.serving.output_processor import OutputProcessor
from atoll.serving.runner.base import Runner
from atoll.serving.sampling.grammar_process import MatcherState
from atoll.serving.scheduler.base import Scheduler
from atoll.serving.scheduler.sequence import ScheduledChunk, Sequence
from atoll.serving.spec_decode import Proposer

_IDLE_S = 0.25
_MASK_WAIT_S = 0.005
_MASK_WAIT_SHARE = 0.25
"""The engine waits for token masks for that time, or this share of the pass. A later one misses the next pass."""


@dataclass(frozen=True)
class _Flight:
    pieces: list[ScheduledChunk]
    logits: Callable[[], Tensor | None]
    began: float
    failure: str | None = None


@dataclass(frozen=True)
class _AwaitedMask:
    """A piece whose commit waits for its grammar. Its sequence stays in flight, so other sequences go on without it."""

    piece: ScheduledChunk
    update: RequestUpdate
    mask: Future[MatcherState]


class Engine:
    """One thread runs it. Any may `send`."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        answers: OutputProcessor,
        guesser: Proposer | None,
        context: int,
        has_ranks: bool,
        say: Callable[[str], None],
    ) -> None:
        """`has_ranks` says that the runner's passes span several processes."""
        self.context = context
        self._runner = runner
        self._scheduler = scheduler
        self._answers = answers
        self._guesser = guesser
        self._has_ranks = has_ranks
        self._say = say
        self._orders: queue.SimpleQueue[list[Order] | None] = queue.SimpleQueue()
        self._sequences: dict[int, Sequence] = {}
        self._compiling: dict[Sequence, Future[MatcherState] | None] = {}
        """Sequences that the scheduler gets once their grammar's first mask is there."""
        self._awaited: list[_AwaitedMask] = []
        self._updates: list[RequestUpdate] = []
        self._counts = scheduler.counts
        self._lap = 0.0
        self._version: int | None = None

    def send(self, *orders: Order) -> None:
        self._orders.put(list(orders))

    def stop(self) -> None:
        self._orders.put(None)

    @torch.no_grad()
    def run(self, tell: Callable[[EngineReport], None], pauses: Callable[[], bool] = lambda: False) -> None:
        """Until `stop`, or until it `pauses` between passes. It raises `PeerLost` if one of the ranks is gone."""
        flights = deque[_Flight]()
        self._lap = time.monotonic()
        tell(self._report())
        is_blocked = False
        while (flights or not pauses()) and self._take_orders(is_blocked):
            self._admit_compiled()
            self._commit_masked()
            while len(flights) < self._runner.depth and (pieces := self._scheduler.plan(time.monotonic())):
                flights.append(self._start(pieces))
            is_blocked = not flights and bool(self._compiling or self._awaited)
            if flights:
                flight = flights.popleft()
                if self._finish(flight) is not None:
                    self._retry_singly(flight.pieces)
            tell(self._report())
            self._end_phase("deliver")

    def _start(self, pieces: list[ScheduledChunk]) -> _Flight:
        began = self._end_phase("schedule")
        try:
            if self._guesser:
                self._guesser.guess(pieces)
                self._end_phase("guess")
            flight = _Flight(pieces, self._runner.start(pieces), began)
        except Exception as error:
            flight = _Flight(pieces, lambda: None, began, self._describe(error))
        self._end_phase("forward")
        return flight

    def _finish(self, flight: _Flight) -> str | None:
        """Samples and commits a pass. If the pass fails, it commits nothing and returns the cause."""
        if flight.failure is not None:
            return flight.failure
        try:
            logits = flight.logits()
            self._end_phase("forward")
            updates = self._answers.read(flight.pieces, logits)
        except Exception as error:
            return self._describe(error)
        now = self._end_phase("sample")
        self._scheduler.timed(flight.pieces, now - flight.began)
        self._counts["passes"] += 1
        masks = []
        for piece, update in zip(flight.pieces, updates, strict=True):
            mask = self._answers.next_mask(piece.sequence, update)
            if update and mask:
                masks.append(mask)
                self._awaited.append(_AwaitedMask(piece, update, mask))
            else:
                self._commit(piece, update, now)
        if masks:
            for late in wait(masks, max(_MASK_WAIT_S, _MASK_WAIT_SHARE * (now - flight.began))).not_done:
                late.add_done_callback(self._wake)
            self._commit_masked()
            self._end_phase("sample")
        return None

    def _describe(self, error: Exception) -> str:
        """It raises if the pass cannot be tried again."""
        if isinstance(error, PeerLost):
            raise error
        if self._has_ranks:
            # The other ranks are left in the middle of the pass, so all of them must start afresh.
            raise PeerLost(f"A forward pass failed: {describe_failure(error)}.") from error
        return describe_failure(error)

    def _retry_singly(self, pieces: list[ScheduledChunk]) -> None:
        """After a failed pass, only the requests that also fail alone get an error.

        The order is kept, since a piece may read pages that an earlier one writes.
        """
        for piece in pieces:
            if piece.sequence not in self._scheduler.running:
                continue  # It shared pages with one that failed, and is prefilled again.
            piece.guesses = []
            failure = self._finish(self._start([piece]))
            if failure is not None:
                self._say(f"The model failed on a request of {piece.stop:,} tokens: {failure}.")
                self._scheduler.abort(piece)
                error = f"The model failed on this request: {failure}."
                self._updates.append(RequestUpdate(piece.sequence.request.id, finish="error", error=error))
                self._remove(piece.sequence)

    def _commit(self, piece: ScheduledChunk, update: RequestUpdate | None, now: float) -> None:
        sequence = piece.sequence
        tokens = update.tokens if update else []
        if update and sequence.first_token is None:
            update.cached_tokens = sequence.cached
            update.prefill_s = now - (sequence.scheduled or now)
        self._scheduler.commit(piece, tokens, now)
        self._counts["computed_tokens"] += len(piece.tokens)
        self._counts["guessed_tokens"] += len(piece.guesses)
        self._counts["kept_guesses"] += max(len(tokens) - 1, 0)
        hands_over = bool(update and sequence.request.hands_over and not update.finish)
        if update and not sequence.is_cancelled:
            update.cache = self._runner.cache_of(sequence) if hands_over else b""
            self._updates.append(update)
        if sequence.is_cancelled or hands_over or (update and update.finish):
            self._remove(sequence)

    def _commit_masked(self) -> None:
        awaited = self._awaited
        self._awaited = []
        for each in awaited:
            if each.mask.done():
                self._answers.apply_grammar(each.update, each.mask.result())
                self._commit(each.piece, each.update, time.monotonic())
            else:
                self._awaited.append(each)

    def _admit_compiled(self) -> None:
        for sequence, mask in list(self._compiling.items()):
            if mask is None and (mask := self._answers.first_mask(sequence)):
                self._compiling[sequence] = mask
                mask.add_done_callback(self._wake)
            if not (mask and mask.done()):
                continue
            del self._compiling[sequence]
            update = RequestUpdate(sequence.request.id)
            self._answers.apply_grammar(update, mask.result())
            if update.finish:
                self._updates.append(update)
                self._remove(sequence)
            else:
                self._scheduler.add(sequence)

    def _wake(self, _: Future[MatcherState]) -> None:
        self.send()

    def _take_orders(self, is_blocked: bool) -> bool:
        """It waits for one if there is nothing else to do. `is_blocked` says that all work waits for grammars."""
        waits = is_blocked or not self._sequences
        while waits or not self._orders.empty():
            try:
                orders = self._orders.get(timeout=_IDLE_S)
            except queue.Empty:
                if self._sequences:
                    return True
                self._runner.check()
                continue
            if orders is None:
                return False
            if waits:
                self._lap = time.monotonic()
                waits = False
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
            self._updates.append(RequestUpdate(request.id, finish="error", error=error))
            return
        sequence = Sequence(replace(request, sampling=replace(request.sampling, max_tokens=most)), time.monotonic())
        self._sequences[request.id] = sequence
        if request.sampling.grammar:
            self._compiling[sequence] = None
        else:
            self._scheduler.add(sequence)

    def _remove(self, sequence: Sequence) -> None:
        del self._sequences[sequence.request.id]
        self._compiling.pop(sequence, None)
        self._scheduler.remove(sequence)
        self._runner.forget(sequence)
        self._answers.forget(sequence)

    def _end_phase(self, phase: str) -> float:
        before = self._lap
        self._lap = time.monotonic()
        self._counts[f"{phase}_seconds"] += self._lap - before  # type: ignore[assignment]
        return self._lap

    def _report(self) -> EngineReport:
        scheduler = self._scheduler
        updates = self._updates
        counts = dict[str, float](self._counts)
        self._updates = []
        self._counts.clear()
        levels = {"running": len(scheduler.running), "waiting": len(scheduler.waiting) + len(self._compiling)}
        levels |= {"pages_used": scheduler.pages.num_held, "pages": scheduler.pages.total}
        return EngineReport(updates, levels, counts, self._version)
