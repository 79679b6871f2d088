"""The one training loop."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict

import torch

from atoll.core.errors import AtollError, PeerLost
from atoll.data.order import share
from atoll.net.link import Link
from atoll.sync.exchange import Exchange
from atoll.sync.presets import Choice
from atoll.sync.reports import Request
from atoll.training.island import Island
from atoll.training.job import wanted_sync
from atoll.training.tally import Tally

_CHECKPOINT_EVERY_S = 600.0
_MAX_SKIPS = 5


class Loop:
    """One island's training within one epoch. All islands take the same branches at the same steps."""

    def __init__(self, island: Island, link: Link, wants_pause: Callable[[], bool]) -> None:
        self.island, self.link, self._wants_pause = island, link, wants_pause
        self.exchange = Exchange(link, island.learner.replica, wanted_sync(island.job.config), self._announce)
        self.tally = Tally(island.totals, island.journal, island.job.steps)
        self._heard = Request.NONE
        self._saved_at = time.monotonic()
        self._num_skips = 0

    def run(self) -> None:
        """Train until the end, a pause or `PeerLost`. In each case the last committed step is saved."""
        island, exchange = self.island, self.exchange
        try:
            with self.tally.off_the_clock():
                island.hand_over(exchange)
                if not island.has_history:
                    self._evaluate()
                exchange.start()
            island.journal.event("started", f"Starting at step {island.step + 1} of {island.job.steps}.")
            self._steps()
            self._catch_up()
            if island.step == island.job.steps:
                self._finish()
        except PeerLost:
            exchange.abandon(island.step)
            self._record()
            island.save(exchange, together=False)
            raise
        island.save(exchange)

    def _steps(self) -> None:
        island, job, learner, exchange = self.island, self.island.job, self.island.learner, self.exchange
        config, corpus, commit_s = job.config, job.corpus, 0.0
        while island.step < job.steps and Request.PAUSE not in self._heard:
            start, step = time.perf_counter(), island.step + 1
            rows, lr = job.order.rows(step), job.learning_rate(step)
            # Every scored token weighs the same, whichever island and micro-batch it falls to.
            factor = 1 / int(corpus.scored_counts[rows].sum())
            mine = exchange.my_share(rows, corpus.lengths[rows].tolist())
            loss = learner.learn(step, mine, factor, exchange.gradient_ready)
            compute_s = commit_s + time.perf_counter() - start
            exchange.before_commit(step, loss, int(corpus.lengths[mine].sum()), compute_s, self._requests())

            start = time.perf_counter()
            norm = learner.commit(lr, exchange.gradient_scale)  # The commit.
            island.step, commit_s = step, time.perf_counter() - start

            self.tally.committed(step, int(corpus.lengths[rows].sum()), lr=lr, islands=self.link.size, grad_norm=norm)
            exchange.after_commit(step)
            self._record()
            self._check(norm)
            if step < job.steps and config.eval_every and step % config.eval_every == 0:
                self._evaluate()
            if Request.CHECKPOINT in self._heard or (config.checkpoint_every and step % config.checkpoint_every == 0):
                self._checkpoint()

    def _requests(self) -> Request:
        requests = Request.PAUSE if self._wants_pause() else Request.NONE
        by_clock = self.link.rank == 0 and not self.island.job.config.checkpoint_every
        if by_clock and time.monotonic() - self._saved_at > _CHECKPOINT_EVERY_S:
            self._saved_at = time.monotonic()
            requests |= Request.CHECKPOINT
        return requests

    def _record(self) -> None:
        reports = self.exchange.take_reports()
        self.tally.record(reports, self.link.bytes_sent)
        for report in reports:
            self._heard |= report.requests

    def _catch_up(self) -> None:
        self.exchange.flush()
        self._record()
        self.tally.tick()

    def _check(self, norm: float) -> None:
        self._num_skips = 0 if math.isfinite(norm) else self._num_skips + 1
        if self._num_skips:
            step = self.island.step
            self.island.journal.event("skipped", f"Skipped step {step}: its gradient is NaN or infinite.", step=step)
        if self._num_skips >= _MAX_SKIPS:
            raise AtollError(f"The gradient was NaN or infinite in {_MAX_SKIPS} steps running. Try a lower --lr.")

    def _checkpoint(self) -> None:
        self._catch_up()
        # Otherwise the loop is about to end, and saves then.
        if self.island.step < self.island.job.steps and Request.PAUSE not in self._heard:
            self.island.save(self.exchange)
        self._heard &= ~Request.CHECKPOINT

    def _evaluate(self) -> None:
        island, (corpus, held_out) = self.island, self.island.job.held_out
        if not (rows := list(held_out)):
            return
        # Messages go on travelling meanwhile, but the steps' lines come before this one.
        self.exchange.receive_reports()
        self._record()
        with self.tally.off_the_clock():
            start = time.perf_counter()
            mine = share(rows, corpus.lengths[rows].tolist(), self.link.size)[self.link.rank]
            own = torch.tensor([island.learner.evaluate(corpus, mine)], dtype=torch.float64)
            loss = torch.cat(self.link.all_gather(own).wait()).sum().item() / int(corpus.scored_counts[rows].sum())
            island.journal.metrics({"step": island.step, "eval_loss": loss, "seconds": time.perf_counter() - start})
            island.journal.display.say(f"Held-out loss at step {island.step}: {loss:.4f}")

    def _finish(self) -> None:
        self.exchange.finish(self.island.totals.seconds)
        self._catch_up()
        self.island.journal.display.close()
        self.island.journal.event("finished", f"Finished step {self.island.step}.", **asdict(self.island.totals))
        self._evaluate()
        self.island.finished_at = self.island.step

    def _announce(self, choice: Choice, reason: str) -> None:
        details = {"step": self.island.step, "choice": asdict(choice)}
        self.island.journal.event("sync", f"Exchanging {choice}: {reason}.", **details)
