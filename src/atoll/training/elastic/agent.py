"""The elastic outer loop: an island waits or catches up, trains for a generation, and repeats until the run ends."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from atoll.core.errors import PeerLost
from atoll.net.collectives.link import Link
from atoll.net.membership import contact
from atoll.net.membership.fleet import Fleet
from atoll.net.membership.state_machine import generation_number, own_history
from atoll.net.messages import Member, Phase, Proposal
from atoll.training.artifacts.checkpoint_manager import CheckpointManager
from atoll.training.elastic.parity_backup import ParityBackup
from atoll.training.elastic.quarantine import Quarantine
from atoll.training.elastic.reconcile import Reconciled, reconcile
from atoll.training.elastic.state_receiver import StateReceiver
from atoll.training.elastic.state_sender import StateSender
from atoll.training.loop import TrainingLoop
from atoll.training.state import TrainState
from atoll.training.stop import StopSignal
from atoll.training.telemetry.telemetry import Telemetry

_LINGER_S = 30.0
_ABANDONED_S = 60.0
_DRAIN_S = 2.0
_POLL_S = 0.05
_FIRST_RETRY_S = 0.1
_LAST_RETRY_S = 120.0


class ElasticAgent:
    """Takes one island through its generations. `TrainingLoop` does the training within each."""

    def __init__(
        self,
        state: TrainState,
        fleet: Fleet,
        checkpoints: CheckpointManager,
        state_sender: StateSender,
        telemetry: Telemetry,
        stop: StopSignal,
        on_training: Callable[[], None],
    ) -> None:
        self._state = state
        self._fleet = fleet
        self._checkpoints = checkpoints
        self._state_sender = state_sender
        self._parity = ParityBackup(state)
        self._telemetry = telemetry
        self._stop = stop
        self._on_training = on_training
        self._make_loop = partial(TrainingLoop, state, fleet, checkpoints, state_sender, self._parity, telemetry, stop)
        self._receiver: StateReceiver | None = None
        self._is_caught_up = False
        self._has_trained = False
        self._retry_at = 0.0
        self._retry_s = _FIRST_RETRY_S
        self._last_donor: tuple[str, bool] | None = None
        self._peers_seen_at = time.monotonic()
        self._quarantine = Quarantine(state, fleet, telemetry, stop)

    def run(self, must_stay: Callable[[], bool]) -> None:
        """A finished island stays for those that lack the result, and for as long as `must_stay` returns true."""
        state = self._state
        self._fleet.announce_state(state.step, state.history, lagging=state.finished)
        try:
            while not state.finished:
                self._stop.check()
                if proposal := self._fleet.proposal:
                    self._train(proposal)
                else:
                    self._catch_up_or_wait()
        except PeerLost:
            self._stop.check()
            raise
        finally:
            self._stop_following()
        self._telemetry.recorder.end("finished")
        self._fleet.finish(state.step, state.history)
        self._checkpoints.save_now()
        deadline = time.monotonic() + _LINGER_S
        while self._stop.signal is None and (must_stay() or self._is_awaited(deadline)):
            self._state_sender.begin()
            self._fleet.wait(_POLL_S)
        self._stop.check()  # The export can wait for the next start.

    def _is_awaited(self, deadline: float) -> bool:
        unfinished = any(status.phase is not Phase.FINISHED for status in self._fleet.statuses.values())
        return unfinished and (time.monotonic() < deadline or len(self._state_sender) > 0)

    def _train(self, proposal: Proposal) -> None:
        state = self._state
        fleet = self._fleet
        checkpoints = self._checkpoints
        failed = False
        stack = ExitStack()
        try:
            self._telemetry.recorder.record_join(proposal, state.device)
            self._apply_last_updates(proposal)
            link = fleet.connect(state.learner.replica.gradients.device)
            checkpoints.covered = _is_covered(fleet.member, proposal)
            reconciled = self._reconcile(link, proposal, stack)
            if reconciled:
                fleet.announce_progress(state.claim, state.history)
                self._state_sender.end("it is a member now", [member.id for member in proposal.members])
                checkpoints.part = reconciled.part
                self._has_trained = True
                self._retry_s = _FIRST_RETRY_S
                self._on_training()
                self._log_generation(proposal)
                self._make_loop(link, proposal, reconciled).run()
            fleet.wind_down()
        except PeerLost as error:
            checkpoints.num_failures += 1
            if checkpoints.part:
                checkpoints.part = (0, 1)
            sequel = "" if self._stop.is_overdue else f" Going on from step {state.step}."
            state.logger.event("interrupted", f"{error}{sequel}", step=state.step)
        except BaseException:
            failed = True
            raise
        finally:
            staying = self._stop.signal is None and not (state.finished or failed or self._telemetry.monitor.aside)
            fleet.end_generation(self._claimed_step(), state.history, staying)
            stack.close()

    def _reconcile(self, link: Link, proposal: Proposal, stack: ExitStack) -> Reconciled | None:
        """`stack` is closed when the generation has ended."""
        return reconcile(self._state, self._parity, link, proposal, self._checkpoints.store_id)

    def _log_generation(self, proposal: Proposal) -> None:
        names = [member.name for member in proposal.members]
        if len(names) > 1 or self._telemetry.clock:
            details = {"epoch": generation_number(proposal.generation), "islands": names, "step": self._state.step}
            self._state.logger.event("epoch", f"Islands: {', '.join(names)}.{_describe_route(proposal)}", **details)

    def _apply_last_updates(self, proposal: Proposal) -> None:
        """The donor's last steps are still on their way. If they do not come, `reconcile` excludes this island."""
        with suppress(PeerLost):
            while self._receiver and self._state.step < proposal.step and self._receiver.apply(_DRAIN_S):
                self._fleet.pulse()
        self._stop_following()

    def _catch_up_or_wait(self) -> None:
        state = self._state
        fleet = self._fleet
        self._state_sender.begin()
        # A quarantined island keeps up with the others, so that it can go on if they die, unless its link is slow.
        in_quarantine = self._quarantine.update()
        try:
            if in_quarantine and self._telemetry.monitor.has_slow_links:
                self._stop_following()
            elif self._receiver:
                self._receiver.apply(_POLL_S)
                donor_status = fleet.statuses.get(self._receiver.donor.id)
                if donor_status and donor_status.history == state.history and donor_status.step <= state.step:
                    self._is_caught_up = True
            else:
                self._start_following()
        except PeerLost as error:
            state.logger.event("interrupted", str(error), step=state.step)
            if self._receiver:
                state.history = own_history()
            self._stop_following()
            self._retry_at = time.monotonic() + self._retry_s
            self._retry_s = min(2 * self._retry_s, _LAST_RETRY_S)
        if not state.finished:
            if in_quarantine:
                self._is_caught_up = False
            is_catching_up = self._receiver is not None and not self._is_caught_up
            fleet.announce_state(self._claimed_step(), state.history, lagging=in_quarantine or is_catching_up)
        if not self._receiver:
            self._give_up_if_alone()
            fleet.wait(_POLL_S)

    def _start_following(self) -> None:
        state = self._state
        donor = self._fleet.donor
        if donor and self._may_request_state(donor) and self._withdraw():
            self._fleet.pulse(state.learner.warming_up)
            state.learner.warm_up()
            self._receiver = StateReceiver(state, self._checkpoints, self._fleet, donor, self._stop.check)

    def _may_request_state(self, donor: Member) -> bool:
        """What failed is tried ever more rarely. Another donor, or one that has finished since, is a fresh chance."""
        status = self._fleet.statuses.get(donor.id)
        before = self._last_donor
        self._last_donor = (donor.id, status is not None and status.phase is Phase.FINISHED)
        return before != self._last_donor or time.monotonic() >= self._retry_at

    def _withdraw(self) -> bool:
        """Stay out of generations while the state is replaced. False means that one has just begun."""
        self._fleet.announce_state(self._claimed_step(), self._state.history, lagging=True)
        if self._fleet.proposal:
            return False
        self._telemetry.clock = None
        self._checkpoints.part = None
        self._parity.clear()
        return True

    def _claimed_step(self) -> int:
        """The step that this island claims to have: 0 if it has diverged, and sees an island that has not."""
        since = self._state.diverged_in
        histories = [
            status.history
            for status in self._fleet.statuses.values()
            if status.history and status.phase not in (Phase.LOADING, Phase.BEHIND)
        ]
        if since and any(generation_number(history) >= since for history in histories):
            return 0
        return self._state.claim

    def _give_up_if_alone(self) -> None:
        if self._fleet.statuses:
            self._peers_seen_at = time.monotonic()
        if self._has_trained or self._fleet.donor or self._fleet.member.founder:
            return
        if self._fleet.run_is_over:
            raise PeerLost("The run finished before this island could take part.")
        alone_s = time.monotonic() - self._peers_seen_at
        if not self._state.history and alone_s > _ABANDONED_S:
            raise PeerLost("The run's islands have gone before its first step. When one is back, run this again.")
        if self._state.history and alone_s > contact.RETRY_S and not self._state.job.config.min_islands:
            self._fleet.allow_training_alone()

    def _stop_following(self) -> None:
        if self._receiver:
            self._receiver.close()
        self._receiver = None
        self._is_caught_up = False


def _is_covered(own: Member, proposal: Proposal) -> bool:
    """Whether another member writes this machine's checkpoints."""
    return own.spare and any(member.machine == own.machine and not member.spare for member in proposal.members)


def _describe_route(proposal: Proposal) -> str:
    names = {member.id: member.name for member in proposal.members}
    text = ""
    if list(names.values()) != sorted(names.values()):
        text += " The ring is in this order to avoid a slow link."
    for one, other, via in proposal.detours:
        text += f" {names[one]} and {names[other]} exchange through {names[via]}."
    return text
