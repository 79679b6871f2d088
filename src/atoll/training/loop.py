"""The one training loop."""

import time
from dataclasses import asdict
from typing import Any

import torch

from atoll.core.errors import AtollError, PeerLost
from atoll.net.collectives.link import Link
from atoll.net.membership.fleet import Fleet
from atoll.net.messages import Proposal
from atoll.sync.presets import SyncSettings
from atoll.sync.reports import FleetRequest
from atoll.training.artifacts.checkpoint_manager import CheckpointManager
from atoll.training.early_stopping import is_out_of_patience
from atoll.training.elastic.best_checkpoint import share_best_checkpoint
from atoll.training.elastic.parity_backup import ParityBackup
from atoll.training.elastic.reconcile import Reconciled
from atoll.training.elastic.state_sender import StateSender
from atoll.training.held_out import evaluate, has_held_out_samples
from atoll.training.learner import SkippedSteps
from atoll.training.state import TrainState
from atoll.training.stop import StopSignal
from atoll.training.sync_options import wanted_sync
from atoll.training.telemetry.telemetry import StepRecorder, Telemetry
from atoll.training.telemetry.throughput import ThroughputMeter
from atoll.training.work import IslandWork

_ENDS_GENERATION = FleetRequest.PAUSE | FleetRequest.REPAIR


class TrainingLoop:
    """One island's training within one generation. All islands take the same branches at the same steps."""

    def __init__(
        self,
        state: TrainState,
        fleet: Fleet,
        checkpoints: CheckpointManager,
        state_sender: StateSender,
        parity: ParityBackup,
        telemetry: Telemetry,
        stop: StopSignal,
        link: Link,
        proposal: Proposal,
        reconciled: Reconciled,
    ) -> None:
        self._state = state
        self._job = state.job
        self._logger = state.logger
        self._fleet = fleet
        self._checkpoints = checkpoints
        self._state_sender = state_sender
        self._parity = parity
        self._telemetry = telemetry
        self._stop = stop
        self._link = link
        self._members = proposal.members
        self._start = reconciled.start
        self._roles = reconciled.roles
        self._work = IslandWork(state, fleet, checkpoints, state_sender, telemetry, stop, reconciled.done, self._roles)
        config = state.job.config
        self._exchange = reconciled.make_exchange(
            self._roles.replica_link,
            state.in_flight,
            self._work,
            wanted_sync(config),
            config.share,
            self._log_sync,
            self._log_takeover,
        )
        self._throughput = ThroughputMeter(state.totals, state.logger, state.job.steps, telemetry.clock)
        self._step_recorder = StepRecorder(telemetry, fleet, link, proposal)
        self._skipped = SkippedSteps(len(state.job.runs))
        self.step = state.step
        """The last step that this island has committed."""
        self._requests = FleetRequest.NONE
        """What any island has asked for in its reports."""
        self._ends_early = False
        """Whether the run ends with `step`, although the job has more."""
        self._step_s = 0.0
        self._all_reduce_s = 0.0

    def run(self) -> None:
        """Train until the end of the run, a pause or `PeerLost`."""
        try:
            self._begin()
            self._train()
            self._end()
        except PeerLost:
            self._exchange.abandon(self.step)
            self._take_reports()
            raise
        finally:
            self._exchange.close()
            self._state.measured = self._exchange.chooser.measured
            self._telemetry.clock = self._throughput.clock

    @property
    def _is_at_end(self) -> bool:
        return self.step == self._job.steps or self._ends_early

    def _train(self) -> None:
        state = self._state
        exchange = self._exchange
        step_timer = self._telemetry.step_timer
        commit_s = 0.0
        while not self._is_at_end and not self._requests & _ENDS_GENERATION:
            step = self.step + 1
            step_started = time.perf_counter()
            with step_timer.time_exchange():
                exchange.gather(step, commit_s, check=step % exchange.check_every == 0 or step == self._job.steps)

            commit_started = time.perf_counter()
            grad_norm = state.commit(step, exchange.gradient_scale)  # The only place where a step takes effect.
            self.step = step
            commit_s = time.perf_counter() - commit_started
            self._step_s = commit_started - step_started
            if state.in_flight.choice.steps_alone:
                state.shares[step] = self._work.share

            self._throughput.committed(step, self._metrics(grad_norm))
            with step_timer.time_exchange():
                exchange.after_commit(step)
            self._take_reports()
            self._step_recorder.record(step, commit_s, self._all_reduce_s, self._work.share.loss, grad_norm)
            self._check_gradient(grad_norm)
            self._between_steps()

    def _begin(self) -> None:
        is_best = self._evaluate_if_due() or self._checkpoints.lacks_best(self.step)
        self._check_patience()
        with self._throughput.paused():
            self._exchange.start(self._start)
        if is_best:
            # The islands have not yet heard whether each other's uploads are done.
            self._checkpoints.save(self._step_s, upload=False, is_best=True)
        if not self._telemetry.clock:
            self._telemetry.step_timer.restart()
        if not self._is_at_end:
            self._logger.event("started", f"Starting at step {self.step + 1} of {self._job.steps}.")

    def _between_steps(self) -> None:
        config = self._job.config
        self._ends_early = self._is_asked_to_finish()
        is_best = self._evaluate_if_due()
        if self._link.size == 1:  # With nobody to tell, the evaluation's callback too takes effect at once.
            self._ends_early = self._is_asked_to_finish()
        if self._logger.has_evaluated(self.step):
            self._check_patience()
        if self._job.is_due(self.step, config.snapshot_every):
            self._back_up_with_parity()
        self._parity.fold()
        is_requested = FleetRequest.CHECKPOINT in self._requests
        if is_best or is_requested or self._job.is_due(self.step, config.checkpoint_every):
            self._save(is_best)
        if not self._is_at_end and FleetRequest.REPAIR not in self._requests:
            self._checkpoints.after_step(self._step_s, may_send=FleetRequest.SKIP_STORE not in self._requests)
        self._state_sender.begin(self._exchange.chooser.suits)

    def _is_asked_to_finish(self) -> bool:
        """The runs of a sweep end with equally many steps."""
        is_asked = FleetRequest.FINISH in self._requests or (self._link.size == 1 and self._stop.wants_finish)
        return is_asked and self.step % len(self._job.runs) == 0

    def _check_patience(self) -> None:
        config = self._job.config
        if not self._is_at_end and is_out_of_patience(config, self._state.folder):
            self._ends_early = True
            message = f"Stopping early: the last {config.patience} of the evaluations brought no gain."
            self._logger.event("stopping", message, step=self.step)

    def _end(self) -> None:
        self._catch_up()
        self._state.fence()
        if self._is_at_end and FleetRequest.REPAIR not in self._requests:
            self._finish_run()
            return
        self._exchange.pause(self._state.totals.seconds)
        if FleetRequest.LEAVE in self._requests:
            self._checkpoints.before_departure()
            if self._back_up_with_parity():
                self._link.all_gather(torch.zeros(1)).wait()  # It arrives after the parity.

    def _finish_run(self) -> None:
        state = self._state
        self._exchange.finish(state.totals.seconds)
        self._catch_up()
        self._logger.display.close()
        self._logger.event("finished", f"Finished step {self.step}.", **asdict(state.totals))
        self._evaluate()
        self._checkpoints.before_finish()
        share_best_checkpoint(state, self._checkpoints, self._link, self._heartbeat)
        state.finished_at = self._job.steps
        state.reach(self.step)

    def _heartbeat(self) -> None:
        self._fleet.pulse(True)  # Reading a checkpoint may take far longer than a step.
        self._stop.check_overdue()

    def _metrics(self, grad_norm: float) -> dict[str, Any]:
        job = self._job
        return {
            "tokens": int(job.corpus.lengths[job.rows(self.step)].sum()),
            "lr": job.learning_rate(self.step),
            "islands": self._link.size,
            "grad_norm": grad_norm,
            **self._state.learner.metrics,
        }

    def _take_reports(self) -> None:
        """Log the steps whose reports have arrived from all islands, and note what those ask for."""
        state = self._state
        reports = self._exchange.take_reports()
        self._throughput.record(reports, self._link.bytes_sent, state.learner.objective.metric_means)
        for report in reports:
            self._requests &= ~FleetRequest.SKIP_STORE  # It holds for one step only.
            self._requests |= report.requests
            self._all_reduce_s = 0.0 if state.in_flight.choice.steps_alone else report.timing.transfer_s
        if reports:
            state.reach(reports[-1].step)
            self._fleet.announce_progress(state.claim, state.history)

    def _catch_up(self) -> None:
        """Wait for all messages and reports that are under way."""
        self._exchange.flush()
        self._take_reports()
        self._throughput.tick()

    def _check_gradient(self, grad_norm: float) -> None:
        run, _ = self._job.place(self.step)
        if 0 < self._skipped.add(grad_norm, run) <= SkippedSteps.LIMIT:
            name = list(self._job.variants)[run]
            which = f"{self.step} ({name})" if name else self.step
            self._logger.event("skipped", f"Skipped step {which}: its gradient is NaN or infinite.", step=self.step)
        if self._skipped.is_hopeless:
            if not self._state.in_flight.choice.steps_alone:
                self._fleet.wind_down()  # So that all end here, and none takes it for a lost island.
            raise AtollError(
                f"The gradient was NaN or infinite in {SkippedSteps.LIMIT} steps running. Try a lower --lr."
            )

    def _save(self, is_best: bool) -> None:
        self._catch_up()
        self._requests &= ~FleetRequest.CHECKPOINT
        self._work.wants_checkpoint = False
        if not self._is_at_end and FleetRequest.REPAIR not in self._requests:
            self._checkpoints.save(self._step_s, upload=FleetRequest.SKIP_STORE not in self._requests, is_best=is_best)

    def _back_up_with_parity(self) -> bool:
        """True if the island has state of its own, and the others now hold its parity."""
        in_flight = self._state.in_flight
        if not self._job.config.snapshot_every or self._link.size == 1 or in_flight.policy.shared is None:
            return False
        self._catch_up()
        in_flight.merge()
        self._parity.keep(self._link, self._members)
        return True

    def _evaluate_if_due(self) -> bool:
        """True if it has evaluated, with the run's best result so far."""
        is_due = self.step == 0 or self._job.is_due(self.step, self._job.config.eval_every)
        # The last evaluation waits for the islands' final average.
        if not is_due or self._ends_early or self._logger.has_evaluated(self.step):
            return False
        self._evaluate()
        return self._checkpoints.is_best(self.step)

    def _evaluate(self) -> None:
        if self._logger.has_evaluated(self.step) or not has_held_out_samples(self._job):
            return
        # Messages go on travelling meanwhile, but the steps' lines come before this one.
        self._exchange.receive_reports()
        self._take_reports()
        with self._throughput.paused():
            evaluate(self._state, self._roles, self.step, self._fleet.pulse, self._stop.check_overdue, self._is_at_end)

    def _log_sync(self, settings: SyncSettings, reason: str) -> None:
        self._logger.event("sync", f"Exchanging {settings}: {reason}.", step=self.step, choice=asdict(settings))

    def _log_takeover(self, step: int, late_ranks: list[int]) -> None:
        for rank in late_ranks:
            name = self._members[rank].name
            message = f"Island {name} has stalled in step {step}. The others take over its samples until it is back."
            self._logger.event("takeover", message, island=name, step=step)
