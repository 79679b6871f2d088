"""The one training loop."""

import math
import time
from collections import Counter
from dataclasses import asdict

import torch

from atoll.core.errors import AtollError, PeerLost
from atoll.data.order import share
from atoll.net.link import Link
from atoll.net.messages import Plan
from atoll.sync.exchange import CHECK_EVERY, Exchange
from atoll.sync.presets import Choice
from atoll.sync.reports import Request
from atoll.training.island import Share
from atoll.training.job import wanted_sync
from atoll.training.settle import Settled
from atoll.training.station import Station
from atoll.training.tally import Tally

_MAX_SKIPS = 5
_ENDS_EPOCH = Request.PAUSE | Request.REPAIR


class Loop:
    """One island's training within one epoch. All islands take the same branches at the same steps."""

    def __init__(self, station: Station, link: Link, plan: Plan, settled: Settled) -> None:
        self.station, self.island, self.link, self._plan, self._settled = station, station.island, link, plan, settled
        self.exchange = Exchange(link, self.island.ledger, wanted_sync(self.island.job.config), self._announce)
        self.tally = Tally(self.island.totals, self.island.journal, self.island.job.steps, station.clock)
        self.step = self.island.step
        """The last one that this island has committed."""
        self._heard = Request.NONE
        self._compute_s = 0.0
        self._num_skips = 0

    def run(self) -> None:
        """Train until the end, a pause or `PeerLost`."""
        island, exchange = self.island, self.exchange
        try:
            self._evaluate_if_due()
            with self.tally.off_the_clock():
                exchange.start(self._settled.measured, partial_until=max(self._settled.done, default=0))
            island.journal.event("started", f"Starting at step {self.step + 1} of {island.job.steps}.")
            self._steps()
            self._catch_up()
            island.fence()
            if self.step == island.job.steps and Request.REPAIR not in self._heard:
                self._finish()
            elif Request.LEAVE in self._heard and self._snapshot():
                self.link.all_gather(torch.zeros(1)).wait()  # It arrives after the parity.
        except PeerLost:
            exchange.abandon(self.step)
            self._record()
            raise
        finally:
            island.measured, self.station.clock = exchange.measured, self.tally.clock

    def _steps(self) -> None:
        island, job, learner, exchange = self.island, self.island.job, self.island.learner, self.exchange
        corpus, commit_s = job.corpus, 0.0
        while self.step < job.steps and not self._heard & _ENDS_EPOCH:
            self.station.fleet.pulse(learner.warming_up)
            start, step = time.perf_counter(), self.step + 1
            rows, before = job.order.rows(step), island.shares.get(step, Share())
            # Every scored token weighs the same, whichever island and micro-batch it falls to.
            factor = 1 / int(corpus.scored_counts[rows].sum())
            left = list((Counter(rows) - self._settled.done.get(step, Counter())).elements())
            mine = exchange.my_share(left, corpus.lengths[left].tolist())
            loss = before.loss + learner.learn(step, mine, factor, exchange.gradient_ready)
            self._compute_s = commit_s + time.perf_counter() - start
            island.fence()
            check = step % CHECK_EVERY == 0 or step == job.steps
            if exchange.prepare(step, loss, int(corpus.lengths[mine].sum()), self._compute_s, self._requests(), check):
                island.prepared = step
            exchange.agree(step)

            start = time.perf_counter()
            norm = island.commit(step, exchange.gradient_scale)  # The commit.
            self.step, island.shares[step] = step, Share([*before.rows, *mine], loss)
            commit_s = time.perf_counter() - start

            details = {"lr": job.learning_rate(step), "islands": self.link.size, "grad_norm": norm}
            self.tally.committed(step, int(corpus.lengths[rows].sum()), **details)
            exchange.after_commit(step)
            self._record()
            self._check(norm)
            self._between_steps()

    def _requests(self) -> Request:
        station = self.station
        self.exchange.follower_rate = station.feeds.slowest_rate
        requests = Request.PAUSE if station.fleet.wants_pause else Request.NONE
        if station.stop.signal is not None:
            requests |= Request.PAUSE | Request.LEAVE
        if not self.island.job.config.checkpoint_every and station.keeper.is_due():
            requests |= Request.CHECKPOINT
        if station.keeper.cannot_upload:
            requests |= Request.SKIP_STORE
        return requests

    def _between_steps(self) -> None:
        config = self.island.job.config
        self._evaluate_if_due()
        if self._is_due(config.snapshot_every):
            self._snapshot()
        self.station.memory.fold()
        if Request.CHECKPOINT in self._heard or self._is_due(config.checkpoint_every):
            self._catch_up()
            self._heard &= ~Request.CHECKPOINT
            if self.step < self.island.job.steps and Request.REPAIR not in self._heard:
                self.station.keeper.save(self._compute_s, upload=Request.SKIP_STORE not in self._heard)
        self.station.feeds.begin(self.exchange.suits)

    def _is_due(self, every: int | None) -> bool:
        return every is not None and self.step % every == 0 and self.step < self.island.job.steps

    def _record(self) -> None:
        reports, island = self.exchange.take_reports(), self.island
        self.tally.record(reports, self.link.bytes_sent)
        for report in reports:
            self._heard = self._heard & ~Request.SKIP_STORE | report.requests
        if reports:
            island.reach(reports[-1].step)
            self.station.fleet.reached(island.claim, island.history)

    def _catch_up(self) -> None:
        self.exchange.flush()
        self._record()
        self.tally.tick()

    def _check(self, norm: float) -> None:
        self._num_skips = 0 if math.isfinite(norm) else self._num_skips + 1
        if self._num_skips:
            message = f"Skipped step {self.step}: its gradient is NaN or infinite."
            self.island.journal.event("skipped", message, step=self.step)
        if self._num_skips >= _MAX_SKIPS:
            if self.island.ledger.policy.shares_gradients:
                self.station.fleet.wind_down()  # So that all end here, and none takes it for a lost island.
            raise AtollError(f"The gradient was NaN or infinite in {_MAX_SKIPS} steps running. Try a lower --lr.")

    def _snapshot(self) -> bool:
        if not self.island.job.config.snapshot_every or self.link.size == 1 or self.island.ledger.policy.shared is None:
            return False
        self._catch_up()
        self.island.ledger.merge()
        self.station.memory.keep(self.link, self._plan.members)
        return True

    def _evaluate_if_due(self) -> None:
        if self.step == 0 or self._is_due(self.island.job.config.eval_every):
            self._evaluate()

    def _evaluate(self) -> None:
        island, (corpus, held_out) = self.island, self.island.job.held_out
        if island.journal.has_evaluated(self.step) or not (rows := list(held_out)):
            return
        # Messages go on travelling meanwhile, but the steps' lines come before this one.
        self.exchange.receive_reports()
        self._record()
        with self.tally.off_the_clock():
            start, total, few = time.perf_counter(), 0.0, island.job.config.batch
            mine = share(rows, corpus.lengths[rows].tolist(), self.link.size)[self.link.rank]
            for first in range(0, len(mine), few):
                self.station.fleet.pulse(island.learner.warming_up)
                total += island.learner.evaluate(corpus, mine[first : first + few])
            totals = torch.cat(self.link.all_gather(torch.tensor([total], dtype=torch.float64)).wait())
            loss = totals.sum().item() / int(corpus.scored_counts[rows].sum())
            island.journal.metrics({"step": self.step, "eval_loss": loss, "seconds": time.perf_counter() - start})
            island.journal.display.say(f"Held-out loss at step {self.step}: {loss:.4f}")

    def _finish(self) -> None:
        island = self.island
        self.exchange.finish(island.totals.seconds)
        self._catch_up()
        island.journal.display.close()
        island.journal.event("finished", f"Finished step {self.step}.", **asdict(island.totals))
        self._evaluate()
        island.finished_at = self.step
        island.reach(self.step)

    def _announce(self, choice: Choice, reason: str) -> None:
        details = {"step": self.step, "choice": asdict(choice)}
        self.island.journal.event("sync", f"Exchanging {choice}: {reason}.", **details)
