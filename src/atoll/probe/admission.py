"""Who takes part in a probe. The coordinator admits the islands, and joins like any other."""

import threading
import time
from collections import Counter
from dataclasses import dataclass

from atoll.config.probe import MAX_ISLANDS
from atoll.core.errors import UserError
from atoll.net import address as addresses
from atoll.net.messages import check_island_name
from atoll.net.transport.channel import Channel
from atoll.net.transport.listener import OnEvent
from atoll.net.transport.roster import Roster
from atoll.net.waiting import POLL_S, Check
from atoll.probe import protocol
from atoll.probe.connection import ProbeConnection

_SAME_MACHINE_WAIT_S = 60.0
"""How long a machine's other islands may take to follow its first."""


@dataclass(frozen=True)
class Participant:
    name: str
    join: protocol.Join
    host: str
    address: str
    connection: ProbeConnection


class Admission:
    def __init__(self, coordinator_id: str, timeout_s: float, report: OnEvent) -> None:
        self._coordinator_id = coordinator_id
        self._timeout_s = timeout_s
        self._report = report
        self._lock = threading.Lock()
        self._coordinator_admitted = threading.Event()
        self._roster: Roster[Participant] = Roster()
        self._has_begun = False

    def admit(self, channel: Channel, join: protocol.Join) -> None:
        if join.id != self._coordinator_id:
            self._coordinator_admitted.wait()
        try:
            host = channel.peer_host
        except OSError:
            return channel.close()

        def welcome(name: str) -> Participant:
            address = join.address if channel.is_relayed else addresses.as_seen_from(join.address, host)
            channel.post(protocol.Welcome(name, self._timeout_s))
            return Participant(name, join, host, address, ProbeConnection(channel, self._timeout_s))

        try:
            with self._lock:
                self._check_room()
                name = self._roster.admit(check_island_name(join.name), welcome, join.may_rename).name
        except UserError as error:
            self._report("refused", f"Refused a joiner from {host}. {error}")
            return channel.say_goodbye(str(error))
        if join.id != self._coordinator_id:
            self._report("joined", f"{name} has joined from {host}.")
        self._coordinator_admitted.set()

    def wait_for_islands(self, count: int, check: Check) -> list[Participant]:
        """Wait for `count` islands, and then let no more in. The coordinator comes first in the result."""
        enough_since = None
        while True:
            with self._lock:
                self._remove_lost()
                participants = self._roster.members
                now = time.monotonic()
                if len(participants) < count:
                    enough_since = None
                elif enough_since is None:
                    enough_since = now
                if enough_since and (_are_machines_complete(participants) or now > enough_since + _SAME_MACHINE_WAIT_S):
                    self._has_begun = True
                    return [participants[0], *sorted(participants[1:], key=lambda other: other.name)]
            check()
            time.sleep(POLL_S)

    def close(self) -> None:
        with self._lock:
            self._has_begun = True
            participants = self._roster.members
        self._coordinator_admitted.set()
        for participant in participants:
            participant.connection.leave("was stopped")

    def _remove_lost(self) -> None:
        for participant in self._roster.members:
            if participant.connection.loss:
                self._roster.remove(participant.name)
                self._report(
                    "lost", f"{participant.name} {participant.connection.loss.description}. Waiting for another island."
                )

    def _check_room(self) -> None:
        if self._has_begun or len(self._roster.members) == MAX_ISLANDS:
            raise UserError("The probe has all its islands, and has begun. Start it again with a higher --min-islands.")
        self._remove_lost()


def _are_machines_complete(participants: list[Participant]) -> bool:
    joins = [participant.join for participant in participants]
    num_joined = Counter(join.machine for join in joins)
    return all(num_joined[join.machine] >= join.num_islands for join in joins)
