"""Who takes part in a probe. The first island keeps this, and joins it like any other."""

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
from atoll.probe import protocol as p
from atoll.probe.connection import ProbeConnection

_SIBLINGS_S = 60.0
"""How long a machine's other islands may take to follow its first."""


@dataclass(frozen=True)
class Participant:
    name: str
    join: p.Join
    host: str
    address: str
    line: ProbeConnection


class Admission:
    def __init__(self, first_id: str, timeout_s: float, report: OnEvent) -> None:
        self._first_id = first_id
        self._timeout_s = timeout_s
        self._report = report
        self._lock = threading.Lock()
        self._first_seated = threading.Event()
        self._roster: Roster[Participant] = Roster()
        self._begun = False

    def admit(self, connection: Channel, join: p.Join) -> None:
        if join.id != self._first_id:
            self._first_seated.wait()
        try:
            host = connection.socket.getpeername()[0]
        except OSError:
            return connection.close()

        def welcome(name: str) -> Participant:
            address = addresses.as_seen_from(join.address, host)
            connection.post(p.Welcome(name, self._timeout_s))
            return Participant(name, join, host, address, ProbeConnection(connection, self._timeout_s))

        try:
            with self._lock:
                self._check_room()
                name = self._roster.admit(check_island_name(join.name), welcome, join.may_rename).name
        except UserError as error:
            self._report("refused", f"Refused a joiner from {host}. {error}")
            return connection.say_goodbye(str(error))
        if join.id != self._first_id:
            self._report("joined", f"{name} has joined from {host}.")
        self._first_seated.set()

    def gather(self, count: int, check: Check) -> list[Participant]:
        """Wait for `count` islands, and then let no more in."""
        enough_since = None
        while True:
            with self._lock:
                self._free_lost_seats()
                seats = self._roster.members
                now = time.monotonic()
                enough_since = (enough_since or now) if len(seats) >= count else None
                present = Counter(seat.join.machine for seat in seats)
                whole = all(present[seat.join.machine] >= seat.join.num_islands for seat in seats)
                if enough_since and (whole or now > enough_since + _SIBLINGS_S):
                    self._begun = True
                    return [seats[0], *sorted(seats[1:], key=lambda seat: seat.name)]
            check()
            time.sleep(POLL_S)

    def close(self) -> None:
        with self._lock:
            self._begun, seats = True, self._roster.members
        self._first_seated.set()
        for seat in seats:
            seat.line.leave("was stopped")

    def _free_lost_seats(self) -> None:
        for seat in self._roster.members:
            if seat.line.loss:
                self._roster.remove(seat.name)
                self._report("lost", f"{seat.name} {seat.line.loss.how}. Waiting for another island.")

    def _check_room(self) -> None:
        if self._begun or len(self._roster.members) == MAX_ISLANDS:
            raise UserError("The probe has all its islands, and has begun. Start it again with a higher --min-islands.")
        self._free_lost_seats()
