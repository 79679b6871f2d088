"""Carries out a `SyncPolicy` over a `Link`: has a step's samples computed, and produces the gradient to commit."""

import copy
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from atoll.data.order import split_by_cost
from atoll.net.collectives.link import Link, Pending
from atoll.sync import reports
from atoll.sync.auto import SyncMeasurements
from atoll.sync.buckets import GradientBuckets
from atoll.sync.chooser import SyncChooser
from atoll.sync.in_flight import InFlightMessages, SyncMessage
from atoll.sync.load_balance import LoadBalancer
from atoll.sync.presets import EXACT, SyncSettings
from atoll.sync.reports import FleetRequest, StepReport, StepTiming
from atoll.sync.rounds.messages import RoundMessages
from atoll.sync.rounds.scheduler import RoundContext
from atoll.sync.rounds.stall_guard import StallGuard
from atoll.sync.rounds.takeover import Takeover
from atoll.sync.rounds.worker import RoundWorker
from atoll.sync.work import Interrupted, StepWork

Sharing = Literal["takeover", "speed", "equal"]

_CHECK_EVERY = 20
_MAX_LAG = 256
_ROUNDING = 2.0**-22
# Samples are moved for a smaller gain where that changes only the rounding.
_MIN_GAIN_EXACT = 0.02
_MIN_GAIN_OTHERWISE = 0.15


@dataclass(frozen=True)
class GenerationStart:
    """What all members know as a generation begins."""

    measured: SyncMeasurements | None = None
    """From an earlier generation. They are not repeated, so that a fault costs no more than it must."""
    partial_until: int = 0
    """The steps up to this one only make up for a lost island's samples, so nothing follows from their time."""
    same: bool = True
    """Whether they hold the local states of the previous generation's members."""
    spare_bytes: int = 0
    """The memory that each can give to results that wait for it."""
    importance: Sequence[float] = ()
    """The weight of each member's data, in a federated run."""
    is_tight: bool = False
    """Whether a member has no memory for the copies of the weights that any exchange but the exact one needs."""


class Exchange:
    """One island's side of one generation. Every island makes the same calls in the same order.

    Any call may raise `PeerLost`. The weights are then those of the last commit, and `abandon` comes next.
    """

    def __init__(
        self,
        link: Link,
        in_flight: InFlightMessages,
        work: StepWork,
        wanted: SyncSettings | None,
        sharing: Sharing,
        announce: Callable[[SyncSettings, str], None],
        on_stall: Callable[[int, list[int]], None],
    ) -> None:
        """`on_stall` hears of each step that is taken over, and of the ranks that were late."""
        self.link = link
        self.in_flight = in_flight
        self.replica = in_flight.replica
        self._work = work
        self.chooser = SyncChooser(link, in_flight, wanted, announce)
        self._wanted = wanted
        self._sharing = sharing
        self._on_stall = on_stall
        self._balancer = LoadBalancer(link.size)
        self._generation = GenerationStart()
        self._buckets = GradientBuckets(
            link, self.replica.gradient_layout, self.replica.gradients, work.before_all_reduce
        )
        self._messages = RoundMessages(link)
        self._is_scheduled = wanted is not None and wanted.method.has_scheduler(link.size)
        result_settings = wanted if wanted and self._is_scheduled else EXACT
        self._codec = result_settings.make_codec(self.replica.gradient_layout, self.replica.gradients.device)
        """For the results of a scheduler's tasks."""
        self._worker = RoundWorker(self._messages, work, self._codec)
        self._guard = StallGuard(self._messages, self._take_over)
        self._reports: deque[tuple[int, Pending[list[Tensor]] | StepReport]] = deque()
        self._due_reports: list[StepReport] = []
        self._report = torch.empty(0)
        self._first_ready: float | None = None
        self._transfer_s = 0.0

    def start(self, generation: GenerationStart) -> None:
        link = self.link
        in_flight = self.in_flight
        self._generation = generation
        in_flight.rank_and_size = (link.rank, link.size)
        in_flight.last_gradient = None
        in_flight.policy.begin_generation(link.rank, link.size, generation.same)
        self.chooser.start(generation.measured, generation.partial_until, generation.is_tight)
        may_be_exact = self._wanted is None or self._wanted.kind == "exact"
        if self._is_scheduled or (may_be_exact and self._may_take_over):
            self._messages.open(self._codec.num_bytes)
        if self._is_scheduled:
            self._worker.coordinator_rank = 0
            if link.rank == 0:
                context = self._round_context(self._work.steps.start)
                self._worker.start_coordinator(in_flight.choice.method.make_scheduler(context))

    def close(self) -> None:
        self._worker.stop()

    def gather(self, step: int, commit_s: float, check: bool) -> None:
        """Leave the gradient to commit in the replica. With `check`, the islands also compare their state."""
        fingerprint = self.in_flight.fingerprint if check and self.link.size > 1 else list
        if self._worker.coordinator_rank is None:
            self.in_flight.last_gradient = None
            self._prepare(step, commit_s, fingerprint)
            if self.agree(step):
                return
            self.in_flight.prepared = None
            self.replica.renew_gradients()
            self._worker.coordinator_rank, late = self._guard.take_void(step)
            self._on_stall(step, late)
        outcome = self._worker.gather(step, fingerprint())
        self._work.fence()
        outcome.write_gradient(self.replica.gradients)
        self.in_flight.last_gradient = step, outcome.write_gradient
        self._reports.append((step, outcome.report))

    def agree(self, step: int) -> bool:
        """Report the prepared step. Unless islands step on their own, the report is a vote, and this waits for all.

        So if one island commits the step, all hold its gradient, and can commit it whatever happens next. False means
        that none commits this gradient.
        """
        if not self._guard.vote(step):
            reports.add_request(self._report, FleetRequest.VOID)
        arrival = self.link.all_gather(self._report)
        if not self.in_flight.choice.steps_alone:
            if not self._guard.await_votes(step, arrival):
                return False
            if FleetRequest.VOID in self._decode(step, arrival).requests:
                return False
        self._reports.append((step, arrival))
        return True

    @property
    def check_every(self) -> int:
        """Steps between comparisons of fingerprints. Islands that step alone share less, and hear of it later."""
        return _CHECK_EVERY // 2 if self.in_flight.choice.steps_alone else _CHECK_EVERY

    @property
    def gradient_scale(self) -> float:
        """An island that steps alone lets its share of the samples stand for all."""
        return self.link.size if self.in_flight.choice.steps_alone else 1.0

    def after_commit(self, step: int) -> None:
        """Merge and send what is due."""
        in_flight = self.in_flight
        policy = self.in_flight.policy
        choice = self.in_flight.choice
        if choice.steps_alone:
            in_flight.merge(until=step - policy.delay)
            self._send_weight_changes(step)
            in_flight.merge(until=step - policy.delay)
        self.receive_reports(until=step - choice.report_lag)
        in_flight.transfer_s = {
            sent: seconds for sent, seconds in in_flight.transfer_s.items() if sent > step - choice.report_lag
        }
        self.chooser.reconsider()
        if in_flight.choice != choice:
            self._transfer_s = 0.0
            if choice == EXACT:
                self._worker.stop()

    def receive_reports(self, until: float = math.inf) -> None:
        while self._reports and self._reports[0][0] <= until:
            step, arrival = self._reports[0]
            report = self._decode(step, arrival)
            self._due_reports.append(report)
            self._reports.popleft()
            self.in_flight.forget_before(step)
            self.chooser.observe(report)
            if isinstance(arrival, Pending):
                if step in self.in_flight.transfer_s:
                    # Both waited as long for the island that came last.
                    self._transfer_s = max(self.in_flight.transfer_s[step] - arrival.seconds, 1e-6)
                self._guard.observe(report.compute_s)
            with self._messages.changed:
                self._balancer.observe(report.compute_s, report.tokens, self.in_flight.choice.report_lag)

    def take_reports(self) -> list[StepReport]:
        """The reports that have become due, in order. They are `SyncSettings.report_lag` steps late."""
        taken = self._due_reports
        self._due_reports = []
        return taken

    def flush(self) -> None:
        """Wait for all that is in flight. Messages are still merged when they are due, so the run is not changed."""
        for message in self.in_flight.pending:
            message.wait()
        self.receive_reports()

    def abandon(self, committed: int) -> None:
        """After `PeerLost`: make the reports due that did arrive."""
        for step, arrival in self._reports:
            if step > committed or (isinstance(arrival, Pending) and not arrival.succeeded):
                break
            self._due_reports.append(self._decode(step, arrival))

    def pause(self, run_s: float) -> None:
        """The generation ends in order, before the run does. Messages in flight carry over to the next."""

    def finish(self, run_s: float) -> None:
        """Leave every island with the same weights: their mean, as nearly as one more message can tell it."""
        in_flight = self.in_flight
        in_flight.merge()
        shared = in_flight.policy.shared
        if shared is None:
            return
        weights = in_flight.policy.weights_for_final_average(self.replica.weights)
        if self.link.size == 1:
            # Alone, nothing has to be lost to compression.
            shared.copy_(weights)
            in_flight.adopt_shared_weights()
            in_flight.on_discontinuity()
            return
        last = self.chooser.for_last_merge(run_s)
        change = torch.sub(weights, shared, out=self.replica.gradients)
        # A round may have ended with the last step.
        has_changed = change.abs().max()[None] > _ROUNDING * shared.abs().max()
        if not any(self.link.all_gather(has_changed).wait()):
            in_flight.adopt_shared_weights()
            return
        payload = last.make_codec(self.replica.layout, shared.device).encode(change)
        in_flight.merge_last(last, self.link.all_gather(payload).wait())

    def _prepare(self, step: int, commit_s: float, fingerprint: Callable[[], list[float]]) -> None:
        """Compute this island's samples and its report, and exchange the gradients if the policy is synchronous."""
        loss, tokens, timing = self._compute(step, commit_s)
        self._work.fence()
        self._guard.computed_step = step
        encode_report = partial(
            reports.encode,
            loss,
            tokens,
            self._work.requests(),
            timing,
            self._work.follower_rate,
            metric_sums=self._work.metric_sums,
        )
        if self.chooser.needs_timing(step):
            # The first step is timed before anything is chosen, and counts like any other.
            self.chooser.observe(self._decode(step, self.link.all_gather(encode_report([]))))
            self.chooser.choose()
        collectives = [] if self.in_flight.choice.steps_alone else self._send_gradients(step)
        self._report = encode_report(fingerprint())
        if collectives:
            self._await_gradients(step, collectives)

    def _compute(self, step: int, commit_s: float) -> tuple[float, int, StepTiming]:
        """Forward and backward on this island's samples. Returns their loss, their token count and the timing."""
        start = time.perf_counter()
        samples = self._own_samples(step)
        check = partial(self._guard.check, step)
        loss = 0.0
        tokens = 0
        with suppress(Interrupted):
            start += self._sum_step_totals(step, samples, check)
            loss, tokens = self._work.learn(step, samples, self._on_ready, check)
        now = time.perf_counter()
        timing = StepTiming(commit_s + now - start, now - (self._first_ready or now), self._transfer_s)
        self._first_ready = None
        self._transfer_s = 0.0
        return loss, tokens, timing

    def _await_gradients(self, step: int, collectives: Sequence[Pending[Any]]) -> None:
        start = time.perf_counter()
        if not self._guard.await_sums(step, collectives, self._may_give_up):
            return
        results = [pending.wait() for pending in collectives]
        if message := self.in_flight.coded:
            # An all-gather gives every island's payload, and an all-reduce gives their sum as the only one.
            payloads = results[0] if isinstance(results[0], list) else [results[0].view(torch.uint8)]
            message.payloads = dict(enumerate(payloads))
            message.own_index = min(message.own_index, len(payloads) - 1)
        self.in_flight.prepared = step
        self._transfer_s = time.perf_counter() - start

    def _sum_step_totals(self, step: int, samples: Sequence[int], check: Callable[[], None]) -> float:
        """All-reduce what the loss needs of the whole step before backward, if anything. Returns the wait."""
        try:
            own = self._work.step_totals(step, samples, check)
        except Interrupted:
            # The sum of a step that is given up is never used, but the collectives must keep their order.
            own = self._work.step_totals(step, [], lambda: None)
        if own is None:
            return 0.0
        start = time.perf_counter()
        total = self.link.all_reduce(own)
        if not self._guard.await_step_totals(step, total, self._may_give_up):
            raise Interrupted
        self._work.set_step_totals(step, total.wait())
        return time.perf_counter() - start

    def _send_weight_changes(self, step: int) -> None:
        policy = self.in_flight.policy
        payload = policy.send(step, self.in_flight.unmerged)
        if payload is None:
            return
        ranks = policy.partners(step) if policy.pairs else range(self.link.size)
        own_index = ranks.index(self.link.rank)
        arrival = self.link.all_gather(payload, ranks)
        self.in_flight.pending.append(SyncMessage(step, own_index, {own_index: payload}, arrival))

    def _send_gradients(self, step: int) -> Sequence[Pending[Any]]:
        policy = self.in_flight.policy
        link = self.link
        self.in_flight.coded = None
        payload = policy.send(step, [])
        if payload is None:
            return self._buckets.send_rest()
        self.in_flight.coded = SyncMessage(step, link.rank, {})
        # Between two islands, a ring sends as much and waits twice.
        if policy.sums and link.size > 2:
            return [link.all_reduce(payload.view(torch.float32))]
        return [link.all_gather(payload)]

    def _own_samples(self, step: int) -> list[int]:
        samples, costs = self._work.remaining_samples(step)
        choice = self.in_flight.choice
        if self._sharing == "equal" or self.link.size == 1:
            parts = split_by_cost(samples, costs, self.link.size)
        elif choice.steps_alone and not self._wanted:
            parts = self._balancer.share(samples, costs, keep_all_busy=True)
        else:
            gain = _MIN_GAIN_EXACT if choice == EXACT else _MIN_GAIN_OTHERWISE
            parts = self._balancer.share_if_worth(samples, costs, gain, keep_all_busy=choice.steps_alone)
        return parts[self.link.rank]

    def _on_ready(self, name: str) -> None:
        """Called during backward, when a tensor's gradient is complete."""
        self._first_ready = self._first_ready or time.perf_counter()
        if self.chooser.has_chosen and self.in_flight.choice == EXACT:
            self._buckets.ready(name)

    def _decode(self, step: int, arrival: Pending[list[Tensor]] | StepReport) -> StepReport:
        if isinstance(arrival, StepReport):
            return arrival
        is_summed = not self.in_flight.choice.steps_alone
        return reports.decode(step, arrival.wait(), is_summed, len(self._work.metric_sums))

    @property
    def _max_lag(self) -> int:
        return min(self._generation.spare_bytes // (self.link.size * self._codec.num_bytes) - 1, _MAX_LAG)

    @property
    def _may_take_over(self) -> bool:
        return self._sharing == "takeover" and self.link.size > 1 and self._max_lag > 0

    @property
    def _may_give_up(self) -> bool:
        """Whether a stalled all-reduce may be given up for a takeover."""
        return self.in_flight.choice == EXACT and self._may_take_over

    def _round_context(self, step: int) -> RoundContext:
        steps = range(step, self._work.steps.stop)
        return RoundContext(
            self.link.size, steps, max(self._max_lag, 1), self._work.remaining_samples, self._generation.importance
        )

    def _take_over(self, step: int, late: list[int]) -> None:
        self._worker.start_coordinator(Takeover(self._round_context(step), copy.deepcopy(self._balancer), late))
