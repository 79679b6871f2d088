"""The `ElasticAgent` of an island in a pool."""

from collections.abc import Callable
from contextlib import ExitStack

from atoll.net.collectives.link import Link
from atoll.net.membership.fleet import Fleet
from atoll.net.messages import Phase, Proposal
from atoll.training.elastic.agent import ElasticAgent
from atoll.training.elastic.reconcile import Reconciled
from atoll.training.elastic.state_sender import StateSender
from atoll.training.pool.checkpoints import PoolCheckpoints
from atoll.training.pool.regroup import Regrouping
from atoll.training.pool.state import PoolState
from atoll.training.stop import StopSignal
from atoll.training.telemetry.telemetry import Telemetry


class PoolAgent(ElasticAgent):
    """No island has the whole state, so a joiner does not catch up first. It gets its stage within a generation."""

    def __init__(
        self,
        state: PoolState,
        fleet: Fleet,
        checkpoints: PoolCheckpoints,
        state_sender: StateSender,
        telemetry: Telemetry,
        stop: StopSignal,
        on_training: Callable[[], None],
    ) -> None:
        super().__init__(state, fleet, checkpoints, state_sender, telemetry, stop, on_training)
        self._regrouping = Regrouping(state, fleet, checkpoints, telemetry, stop)

    def _reconcile(self, link: Link, proposal: Proposal, stack: ExitStack) -> Reconciled | None:
        return self._regrouping.begin(link, proposal, stack)

    def _start_following(self) -> None:
        """Taking the donor's history as its own makes this island a member of the next generation."""
        donor = self._fleet.donor
        status = self._fleet.statuses.get(donor.id) if donor else None
        if status and status.phase is Phase.FINISHED:
            super()._start_following()
        elif status:
            self._state.history = status.history
            self._state.rewound_from = status.step
            self._telemetry.clock = None
