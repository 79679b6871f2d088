"""Carries out a `SyncPolicy` over a `Link`. All the waiting and all the clocks of syncing are here."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from atoll.data.order import share
from atoll.net.link import Link, Pending
from atoll.sync import reports
from atoll.sync.auto import ALONE, Auto, Measured, Timing
from atoll.sync.buckets import Buckets
from atoll.sync.ledger import Ledger, Message
from atoll.sync.measure import measure_codecs, measure_link
from atoll.sync.pace import Pace
from atoll.sync.presets import EXACT, Choice
from atoll.sync.reports import Report, Request

CHECK_EVERY = 20
"""Steps between comparisons of the islands' fingerprints."""


class Exchange:
    """One island's side of one epoch. Every island makes the same calls in the same order.

    Any call may raise `PeerLost`. The weights are then those of the last commit, and `abandon` comes next.
    """

    def __init__(
        self, link: Link, ledger: Ledger, wanted: Choice | None, announce: Callable[[Choice, str], None]
    ) -> None:
        """With nothing `wanted`, the choice follows from measurements."""
        self.link, self.ledger, self.replica, self._wanted, self._announce = (
            link,
            ledger,
            ledger.replica,
            wanted,
            announce,
        )
        self.follower_rate = math.inf
        """Set it to the bytes a second that reach this island's slowest follower."""
        self._auto: Auto | None = None
        self._chosen, self._partial_until = False, 0
        self._heard_rate = math.inf
        self._pace = Pace(link.size)
        self._buckets = Buckets(link, self.replica.layout, self.replica.gradients)
        self._reports: deque[tuple[int, Pending[list[Tensor]]]] = deque()
        self._due_reports: list[Report] = []
        self._report = torch.empty(0)
        self._first_ready: float | None = None
        self._transfer_s = 0.0

    def start(self, measured: Measured | None = None, partial_until: int = 0) -> None:
        """What an earlier epoch has `measured` is not measured again, so that a fault costs no more than it must.

        The steps up to `partial_until` only make up for a lost island's rows, so no choice follows from their time.
        """
        self._partial_until = partial_until
        if self._wanted:
            self._adopt(self._wanted, "as asked")
        elif self.link.size > 1:
            measured = measured or Measured(measure_link(self.link), measure_codecs(self.link, self.replica))
            self._auto = Auto(self.replica.layout, self.link.size, measured.costs, measured.link)

    @property
    def measured(self) -> Measured | None:
        return Measured(self._auto.link, self._auto.costs) if self._auto else None

    def suits(self, follower_rate: float) -> bool:
        """Whether the choice has been made with such a follower in mind."""
        return self._wanted is not None or (self._chosen and self._heard_rate <= follower_rate)

    def my_share(self, rows: Sequence[int], costs: Sequence[int]) -> list[int]:
        """Shares follow the clock only where the exchange does: a named preset gives the same run every time."""
        if self._auto and not self.ledger.policy.shares_gradients:
            return self._pace.share(rows, costs)[self.link.rank]
        return share(rows, costs, self.link.size)[self.link.rank]

    def gradient_ready(self, name: str) -> None:
        """Called during backward, when a tensor's gradient is complete."""
        self._first_ready = self._first_ready or time.perf_counter()
        if self._chosen and self.ledger.policy.shares_gradients:
            self._buckets.ready(name)

    def prepare(self, step: int, loss: float, tokens: int, compute_s: float, requests: Request, check: bool) -> bool:
        """Make the gradients those to commit, and say whether they are the whole fleet's.

        `loss` and `tokens` are this island's part. With `check`, the islands also compare their state.
        """
        now = time.perf_counter()
        timing = Timing(compute_s, now - (self._first_ready or now), self._transfer_s)
        self._first_ready, self._transfer_s = None, 0.0
        facts = loss, tokens, requests, timing, self.follower_rate
        if not self._chosen and step > self._partial_until:
            # The first step is timed before anything is chosen, and counts like any other.
            self._observe(reports.decode(step, self.link.all_gather(reports.encode(*facts, [])).wait()))
            self._choose()
        sums = self._buckets.send_rest() if self.ledger.policy.shares_gradients else []
        self._report = reports.encode(*facts, self.ledger.fingerprint() if check and self.link.size > 1 else [])
        if sums:
            now = time.perf_counter()
            for pending in sums:
                pending.wait()
            self._transfer_s = time.perf_counter() - now
        return bool(sums)

    def agree(self, step: int) -> None:
        """Report the prepared step. With shared gradients the report is a vote, and this waits for everybody's.

        So if one island commits the step, all hold its gradient, and can commit it whatever happens next.
        """
        self._reports.append((step, arrival := self.link.all_gather(self._report)))
        if self.ledger.policy.shares_gradients:
            arrival.wait()

    @property
    def gradient_scale(self) -> float:
        """An island that steps alone lets its share of the rows stand for all."""
        return 1.0 if self.ledger.policy.shares_gradients else self.link.size

    def after_commit(self, step: int) -> None:
        """Merge and send what is due."""
        ledger, due = self.ledger, step - self.ledger.policy.delay
        ledger.merge(until=due)
        if (payload := ledger.policy.send(step, ledger.unmerged)) is not None:
            ledger.pending.append(
                Message(step, self.link.rank, {self.link.rank: payload}, self.link.all_gather(payload))
            )
        ledger.merge(until=due)
        if not ledger.policy.shares_gradients:
            self._transfer_s, ledger.transfer_s = ledger.transfer_s, 0.0
        self.receive_reports(until=due)
        if self._auto and self.link.size > 1 and self._auto.wants_probe():
            ledger.merge()
            self._auto.set_link(measure_link(self.link))
            self._choose()
        elif self._auto and self._auto.wants_choice():
            self._choose()

    def receive_reports(self, until: float = math.inf) -> None:
        while self._reports and self._reports[0][0] <= until:
            step, arrival = self._reports[0]
            self._due_reports.append(report := reports.decode(step, arrival.wait()))
            self._reports.popleft()
            self.ledger.heard_of(step)
            self._observe(report)
            self._pace.observe(report.compute_s, report.tokens, self.ledger.policy.delay)

    def take_reports(self) -> list[Report]:
        """Those that have become due, in order. They lag by the policy's delay."""
        taken, self._due_reports = self._due_reports, []
        return taken

    def flush(self) -> None:
        """Wait for all that is under way. Messages are still merged when they are due, so the run is not changed."""
        for message in self.ledger.pending:
            message.wait()
        self.receive_reports()

    def abandon(self, committed: int) -> None:
        """After `PeerLost`: make the reports due that did arrive."""
        while self._reports and self._reports[0][0] <= committed and self._reports[0][1].succeeded:
            step, arrival = self._reports.popleft()
            self._due_reports.append(reports.decode(step, arrival.wait()))

    def finish(self, run_s: float) -> None:
        """Leave every island with the same weights: their mean, as nearly as one more message can tell it."""
        ledger = self.ledger
        ledger.merge()
        if (shared := ledger.policy.shared) is None:
            return
        if self.link.size == 1:
            # Alone, nothing has to be lost in coding.
            shared.copy_(self.replica.weights)
            return ledger.on_jump()
        if self._auto and self._chosen:
            run_s = torch.cat(self.link.all_gather(torch.tensor([run_s])).wait()).max().item()
            last = self._auto.for_last_merge(run_s)
        else:
            last = Choice("delta", "e3m0" if ledger.choice.codec == "lowrank" else ledger.choice.codec)
        change = torch.sub(self.replica.weights, shared, out=self.replica.gradients)
        payload = last.make_codec(self.replica.layout, shared.device).encode(change)
        ledger.merge_last(last, self.link.all_gather(payload).wait())

    def _observe(self, report: Report) -> None:
        if report.step <= self._partial_until:
            return
        if not self._wanted and not self._auto and report.follower_rate < math.inf:
            # Followers replay what is exchanged, so an island that is alone exchanges for their sake.
            self._auto = Auto(self.replica.layout, 1, measure_codecs(self.link, self.replica), ALONE)
        self._heard_rate = report.follower_rate
        if self._auto:
            self._auto.observe(report.timing, report.follower_rate)

    def _choose(self) -> None:
        if self._auto and (self.link.size > 1 or self._heard_rate < math.inf):
            self._adopt(*self._auto.choose())
        else:
            self._auto = None
            self._adopt(EXACT, "this island is alone")

    def _adopt(self, choice: Choice, reason: str) -> None:
        changed = choice != self.ledger.choice
        if changed:
            self.ledger.merge()
            if choice == EXACT:
                self._average([self.replica.weights, *self.replica.optimizer.values()])
            self.ledger.switch(choice)
            self._transfer_s = 0.0
        if (self.link.size > 1 and not self._chosen) or (changed and (self.link.size > 1 or not self._wanted)):
            self._announce(choice, reason)
        self._chosen = True

    def _average(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            # Through a copy, which a lost peer can spoil at no cost.
            tensor.copy_(self.link.all_reduce(tensor / self.link.size).wait())
