"""An island from its first epoch to its last: wait or catch up, train, and again, until the run is finished."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from atoll.core.errors import PeerLost
from atoll.net.membership import contact
from atoll.net.membership.fleet import Fleet
from atoll.net.membership.state_machine import epoch_number, own_history
from atoll.net.messages import Member, Phase, Proposal
from atoll.training.artifacts.checkpoint_manager import CheckpointManager
from atoll.training.elastic.parity_backup import ParityBackup
from atoll.training.elastic.quarantine import Quarantine
from atoll.training.elastic.reconcile import reconcile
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
        self.island = state
        self.fleet = fleet
        self._checkpoints = checkpoints
        self._state_sender = state_sender
        self._parity = ParityBackup(state)
        self._telemetry = telemetry
        self._stop = stop
        self._on_training = on_training
        self._make_loop = partial(TrainingLoop, state, fleet, checkpoints, state_sender, self._parity, telemetry, stop)
        self._follower: StateReceiver | None = None
        self._level = self._has_trained = False
        self._retry_at = 0.0
        self._retry_s = _FIRST_RETRY_S
        self._asked: tuple[str, bool] | None = None
        self._in_company_at = time.monotonic()
        self._aside = Quarantine(state, fleet, telemetry, stop)

    def run(self, needed: Callable[[], bool]) -> None:
        """A finished island stays for those that lack the result, and for as long as it is `needed`."""
        island = self.island
        self.fleet.rest(island.step, island.history, lagging=island.finished)
        try:
            while not island.finished:
                self._stop.check()
                if plan := self.fleet.plan:
                    self._train(plan)
                else:
                    self._rest()
        except PeerLost:
            self._stop.check()
            raise
        finally:
            self._stop_following()
        self._telemetry.recorder.end("finished")
        self.fleet.finish(island.step, island.history)
        self._checkpoints.save_now()
        deadline = time.monotonic() + _LINGER_S
        while self._stop.signal is None and (needed() or self._is_awaited(deadline)):
            self._state_sender.begin()
            self.fleet.wait(_POLL_S)
        self._stop.check()  # The export can wait for the next start.

    def _is_awaited(self, deadline: float) -> bool:
        unfinished = any(status.phase is not Phase.FINISHED for status in self.fleet.statuses.values())
        return unfinished and (time.monotonic() < deadline or len(self._state_sender) > 0)

    def _train(self, plan: Proposal) -> None:
        island = self.island
        fleet = self.fleet
        own = self.fleet.member
        keeper = self._checkpoints
        names = [member.name for member in plan.members]
        failed = False
        try:
            self._telemetry.recorder.seat(plan, island.device)
            self._drain(plan)
            link = fleet.connect(island.device)
            keeper.covered = own.spare and any(m.machine == own.machine and not m.spare for m in plan.members)
            if settled := reconcile(island, self._parity, link, plan, keeper.store_id):
                fleet.reached(island.claim, island.history)
                self._state_sender.end("it is a member now", [member.id for member in plan.members])
                keeper.part = settled.part
                self._has_trained = True
                self._retry_s = _FIRST_RETRY_S
                self._on_training()
                if len(names) > 1 or self._telemetry.clock:
                    details = {"epoch": epoch_number(plan.epoch), "islands": names, "step": island.step}
                    island.logger.event("epoch", f"Islands: {', '.join(names)}.{_route(plan)}", **details)
                self._make_loop(link, plan, settled).run()
            fleet.wind_down()
        except PeerLost as error:
            keeper.num_failures, keeper.part = keeper.num_failures + 1, keeper.part and (0, 1)
            sequel = "" if self._stop.is_overdue else f" Going on from step {island.step}."
            island.logger.event("interrupted", f"{error}{sequel}", step=island.step)
        except BaseException:
            failed = True
            raise
        finally:
            staying = self._stop.signal is None and not (island.finished or failed or self._telemetry.monitor.aside)
            fleet.end_epoch(self._standing(), island.history, staying)

    def _drain(self, plan: Proposal) -> None:
        """The donor's last steps are still on their way. If they do not come, settling sets this island apart."""
        with suppress(PeerLost):
            while self._follower and self.island.step < plan.step and self._follower.apply(_DRAIN_S):
                self.fleet.pulse()
        self._stop_following()

    def _rest(self) -> None:
        island = self.island
        fleet = self.fleet
        self._state_sender.begin()
        # An island that is aside keeps up with the others, so that it can go on if they die, unless its link is why.
        is_aside = self._aside.goes_on()
        try:
            if is_aside and self._telemetry.monitor.has_slow_links:
                self._stop_following()
            elif self._follower:
                self._follower.apply(_POLL_S)
                theirs = fleet.statuses.get(self._follower.donor.id)
                self._level |= bool(theirs and theirs.history == island.history and theirs.step <= island.step)
            elif (donor := fleet.donor) and self._may_ask(donor) and self._withdraw():
                fleet.pulse(island.learner.warming_up)
                island.learner.warm_up()
                self._follower = StateReceiver(island, self._checkpoints, fleet, donor, self._stop.check)
        except PeerLost as error:
            island.logger.event("interrupted", str(error), step=island.step)
            if self._follower:
                island.history = own_history()
            self._stop_following()
            self._retry_at, self._retry_s = time.monotonic() + self._retry_s, min(2 * self._retry_s, _LAST_RETRY_S)
        if not island.finished:
            self._level &= not is_aside
            fleet.rest(self._standing(), island.history, lagging=is_aside or bool(self._follower and not self._level))
        if not self._follower:
            self._give_up_if_alone()
            fleet.wait(_POLL_S)

    def _may_ask(self, donor: Member) -> bool:
        """What failed is tried ever more rarely. Another donor, or one that has finished since, is a fresh chance."""
        status = self.fleet.statuses.get(donor.id)
        before = self._asked
        self._asked = (donor.id, status is not None and status.phase is Phase.FINISHED)
        return before != self._asked or time.monotonic() >= self._retry_at

    def _withdraw(self) -> bool:
        """Stay out of epochs while the state is replaced. False means that one has just begun."""
        self.fleet.rest(self._standing(), self.island.history, lagging=True)
        if self.fleet.plan:
            return False
        self._telemetry.clock = None
        self._checkpoints.part = None
        self._parity.clear()
        return True

    def _standing(self) -> int:
        """The step that this island lays claim to: none, if it has strayed and sees an island that has not."""
        since = self.island.strayed_in
        better = (s for s in self.fleet.statuses.values() if s.history and s.phase not in (Phase.LOADING, Phase.BEHIND))
        return 0 if since and any(epoch_number(status.history) >= since for status in better) else self.island.claim

    def _give_up_if_alone(self) -> None:
        if self.fleet.statuses:
            self._in_company_at = time.monotonic()
        if self._has_trained or self.fleet.donor or self.fleet.member.founder:
            return
        if self.fleet.over:
            raise PeerLost("The run finished before this island could take part.")
        alone_s = time.monotonic() - self._in_company_at
        if not self.island.history and alone_s > _ABANDONED_S:
            raise PeerLost("The run's islands have gone before its first step. When one is back, run this again.")
        if self.island.history and alone_s > contact.RETRY_S and not self.island.job.config.min_islands:
            self.fleet.wait_for_nobody()

    def _stop_following(self) -> None:
        if self._follower:
            self._follower.close()
        self._follower = None
        self._level = False


def _route(plan: Proposal) -> str:
    names = {member.id: member.name for member in plan.members}
    ordered = " The ring is in this order to avoid a slow link." * ([*names.values()] != sorted(names.values()))
    return ordered + "".join(f" {names[a]} and {names[b]} exchange through {names[via]}." for a, b, via in plan.detours)
