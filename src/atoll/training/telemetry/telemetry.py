"""An island's timing and health checks, which outlast the generations of the fleet."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from atoll.diagnose.entries import Flow, StepEntry
from atoll.net.collectives.link import Link
from atoll.net.collectives.ring_order import detour_labels
from atoll.net.collectives.traffic_meter import Traffic
from atoll.net.membership.fleet import Fleet
from atoll.net.messages import Proposal
from atoll.training.telemetry.monitor import HealthMonitor
from atoll.training.telemetry.recorder import TimingRecorder
from atoll.training.telemetry.step_timer import StepTimer


@dataclass
class Telemetry:
    recorder: TimingRecorder
    step_timer: StepTimer
    monitor: HealthMonitor
    clock: float | None = None
    """When the last generation's training stopped, unless this island has been out of the training since."""
    traffic: Sequence[Traffic] = ()
    """What has arrived during the last step."""


class StepRecorder:
    """Records the timing and the traffic of each step of one generation."""

    def __init__(self, telemetry: Telemetry, fleet: Fleet, link: Link, proposal: Proposal) -> None:
        self._telemetry = telemetry
        self._fleet = fleet
        self._link = link
        self._proposal = proposal
        self._detours = detour_labels(proposal, fleet.member)

    def record(self, step: int, commit_s: float, all_reduce_s: float, loss: float, grad_norm: float) -> None:
        recorder = self._telemetry.recorder
        members = self._proposal.members
        entry = StepEntry(
            island=recorder.name,
            epoch=self._proposal.generation,
            step=step,
            islands=self._link.size,
            time=round(time.time(), 4),
            seconds=0.0,
        )
        self._telemetry.traffic = self._link.take_traffic()
        flows = [
            Flow(members[rank].name, num_bytes, round(seconds, 6), path or self._detours.get(rank, ""))
            for rank, path, num_bytes, seconds in self._telemetry.traffic
        ]
        round_trips = self._fleet.telemetry_sender.take_round_trips()
        if round_trips:
            entry.round_trips_s = {
                member.name: round(round_trips[member.id], 4) for member in members if member.id in round_trips
            }
        recorder.post_step(
            self._telemetry.step_timer.finish_step(entry, flows, commit_s, all_reduce_s, loss, grad_norm)
        )
