"""The one training loop."""

import math
import time
from dataclasses import asdict
from typing import Any

import torch

from atoll.core.errors import AtollError, PeerLost
from atoll.diagnose.entries import Flow, StepEntry
from atoll.net.collectives.link import Link
from atoll.net.collectives.ring_order import detours_of
from atoll.net.messages import Proposal
from atoll.sync.exchange import Exchange
from atoll.sync.presets import SyncSettings
from atoll.sync.reports import FleetRequest
from atoll.training.elastic.reconcile import Reconciled
from atoll.training.held_out import evaluate
from atoll.training.learner import MAX_SKIPS
from atoll.training.station import Station
from atoll.training.sync_options import wanted_sync
from atoll.training.telemetry.throughput import ThroughputMeter
from atoll.training.work import IslandWork

_ENDS_EPOCH = FleetRequest.PAUSE | FleetRequest.REPAIR


class TrainingLoop:
    """One island's training within one epoch. All islands take the same branches at the same steps."""

    def __init__(self, station: Station, link: Link, plan: Proposal, settled: Reconciled) -> None:
        self.station, self.island, self.link, self._plan, self._settled = station, station.island, link, plan, settled
        self._work, config = IslandWork(station, settled.done, link.size), self.island.job.config
        self.exchange = Exchange(
            link, self.island.in_flight, self._work, wanted_sync(config), config.share, self._announce, self._tell_stall
        )
        self.tally = ThroughputMeter(self.island.totals, self.island.logger, self.island.job.steps, station.clock)
        self.step = self.island.step
        """The last one that this island has committed."""
        self._heard = FleetRequest.NONE
        """What any island has asked for in its reports."""
        self._step_s = self._all_reduce_s = 0.0
        """Of the last step."""
        self._detours = detours_of(plan, station.fleet.member)
        self._num_skips = [0] * len(self.island.job.variants)

    def run(self) -> None:
        """Train until the end, a pause or `PeerLost`."""
        island, exchange = self.island, self.exchange
        try:
            is_best = self._evaluate_if_due()
            with self.tally.off_the_clock():
                exchange.start(self._settled.footing)
            if is_best:
                # The islands have not yet heard whether each other's uploads are done.
                self.station.keeper.save(self._step_s, upload=False, is_best=True)
            if not self.station.clock:
                self.station.step_timer.restart()
            island.logger.event("started", f"Starting at step {self.step + 1} of {island.job.steps}.")
            self._steps()
            self._catch_up()
            island.fence()
            if self.step == island.job.steps and FleetRequest.REPAIR not in self._heard:
                self._finish()
            elif FleetRequest.LEAVE in self._heard and self._snapshot():
                self.link.all_gather(torch.zeros(1)).wait()  # It arrives after the parity.
        except PeerLost:
            exchange.abandon(self.step)
            self._record()
            raise
        finally:
            exchange.close()
            island.measured, self.station.clock = exchange.chooser.measured, self.tally.clock

    def _steps(self) -> None:
        island, job, exchange, commit_s = self.island, self.island.job, self.exchange, 0.0
        step_timer = self.station.step_timer
        while self.step < job.steps and not self._heard & _ENDS_EPOCH:
            began, step = time.perf_counter(), self.step + 1
            with step_timer.exchanging():
                exchange.gather(step, commit_s, check=step % exchange.check_every == 0 or step == job.steps)

            start = time.perf_counter()
            norm = island.commit(step, exchange.gradient_scale)  # The commit.
            self.step, commit_s, self._step_s = step, time.perf_counter() - start, start - began
            if island.in_flight.choice.steps_alone:
                island.shares[step] = self._work.share

            self.tally.committed(step, self._details(norm))
            with step_timer.exchanging():
                exchange.after_commit(step)
            self._record()
            self._post_timing(commit_s, norm)
            self._check(norm)
            self._between_steps()

    def _details(self, norm: float) -> dict[str, Any]:
        job = self.island.job
        tokens = None if job.is_federated else int(job.corpus.lengths[job.rows(self.step)].sum())
        details = {"tokens": tokens, "lr": job.learning_rate(self.step), "islands": self.link.size, "grad_norm": norm}
        details |= self.island.learner.facts
        return details | ({"run": list(job.variants)[job.place(self.step)[0]]} if job.config.sweep else {})

    def _between_steps(self) -> None:
        config = self.island.job.config
        is_best = self._evaluate_if_due()
        if self._is_due(config.snapshot_every):
            self._snapshot()
        self.station.memory.fold()
        if is_best or FleetRequest.CHECKPOINT in self._heard or self._is_due(config.checkpoint_every):
            self._catch_up()
            self._heard, self._work.wants_checkpoint = self._heard & ~FleetRequest.CHECKPOINT, False
            if self.step < self.island.job.steps and FleetRequest.REPAIR not in self._heard:
                self.station.keeper.save(
                    self._step_s, upload=FleetRequest.SKIP_STORE not in self._heard, is_best=is_best
                )
        self.station.feeds.begin(self.exchange.chooser.suits)

    def _is_due(self, every: int | None) -> bool:
        job = self.island.job
        return every is not None and self.step % (every * len(job.variants)) == 0 and self.step < job.steps

    def _record(self) -> None:
        reports, island = self.exchange.take_reports(), self.island
        self.tally.record(reports, self.link.bytes_sent)
        for report in reports:
            self._heard = (self._heard & ~FleetRequest.SKIP_STORE) | report.requests  # That one holds for a step only.
            self._all_reduce_s = 0.0 if island.in_flight.choice.steps_alone else report.timing.transfer_s
        if reports:
            island.reach(reports[-1].step)
            self.station.fleet.reached(island.claim, island.history)

    def _post_timing(self, commit_s: float, norm: float) -> None:
        recorder, link, telemetry_sender = self.station.recorder, self.link, self.station.fleet.telemetry_sender
        step = StepEntry(recorder.name, self._plan.epoch, self.step, link.size, round(time.time(), 4), 0.0)
        flows = [
            Flow(self._plan.members[rank].name, num_bytes, round(seconds, 6), path or self._detours.get(rank, ""))
            for rank, path, num_bytes, seconds in link.take_traffic()
        ]
        if timed := telemetry_sender.take_round_trips():
            step.round_trips_s = {m.name: round(timed[m.id], 4) for m in self._plan.members if m.id in timed}
        recorder.post_step(
            self.station.step_timer.lap(step, flows, commit_s, self._all_reduce_s, self._work.share.loss, norm)
        )

    def _catch_up(self) -> None:
        self.exchange.flush()
        self._record()
        self.tally.tick()

    def _check(self, norm: float) -> None:
        """A sweep goes on for as long as one of its runs does."""
        skips, run = self._num_skips, self.island.job.place(self.step)[0]
        skips[run] = 0 if math.isfinite(norm) else skips[run] + 1
        if 0 < skips[run] <= MAX_SKIPS:
            name = list(self.island.job.variants)[run]
            message = f"Skipped step {self.step}{f' ({name})' if name else ''}: its gradient is NaN or infinite."
            self.island.logger.event("skipped", message, step=self.step)
        if min(skips) >= MAX_SKIPS:
            if not self.island.in_flight.choice.steps_alone:
                self.station.fleet.wind_down()  # So that all end here, and none takes it for a lost island.
            raise AtollError(f"The gradient was NaN or infinite in {MAX_SKIPS} steps running. Try a lower --lr.")

    def _snapshot(self) -> bool:
        if (
            not self.island.job.config.snapshot_every
            or self.link.size == 1
            or self.island.in_flight.policy.shared is None
        ):
            return False
        self._catch_up()
        self.island.in_flight.merge()
        self.station.memory.keep(self.link, self._plan.members)
        return True

    def _evaluate_if_due(self) -> bool:
        """True if it has evaluated, with the run's best result so far."""
        is_due = self.step == 0 or self._is_due(self.island.job.config.eval_every)
        if not is_due or self.island.logger.has_evaluated(self.step):
            return False
        self._evaluate()
        return self.station.keeper.is_best(self.step)

    def _evaluate(self) -> None:
        job = self.island.job
        # Other sites may hold rows out although this one does not.
        if self.island.logger.has_evaluated(self.step) or not (job.held_out[1] or job.is_federated):
            return
        # Messages go on travelling meanwhile, but the steps' lines come before this one.
        self.exchange.receive_reports()
        self._record()
        with self.tally.off_the_clock():
            evaluate(self.station, self.link, self.step)

    def _finish(self) -> None:
        island = self.island
        self.exchange.finish(island.totals.seconds)
        self._catch_up()
        island.logger.display.close()
        island.logger.event("finished", f"Finished step {self.step}.", **asdict(island.totals))
        self._evaluate()
        island.finished_at = self.step
        island.reach(self.step)

    def _announce(self, choice: SyncSettings, reason: str) -> None:
        details = {"step": self.step, "choice": asdict(choice)}
        self.island.logger.event("sync", f"Exchanging {choice}: {reason}.", **details)

    def _tell_stall(self, step: int, late: list[int]) -> None:
        for name in (self._plan.members[rank].name for rank in late):
            message = f"Island {name} has stalled in step {step}. The others take over its rows until it is back."
            self.island.logger.event("takeover", message, island=name, step=step)
