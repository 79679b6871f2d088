"""Who takes part in a probe. The first island keeps this, and joins it like any other."""

import itertools
import threading
import time
from collections import Counter
from dataclasses import dataclass

from atoll.core.errors import UserError
from atoll.diagnose.probe import protocol as p
from atoll.diagnose.probe.line import Line
from atoll.diagnose.probe.results import MAX_ISLANDS, MAX_TEXT
from atoll.net import address as addresses
from atoll.net.gate import OnEvent
from atoll.net.messages import check_island_name
from atoll.net.waiting import POLL_S, Check
from atoll.net.wire import Connection

_SIBLINGS_S = 60.0
"""How long a machine's other islands may take to follow its first."""


@dataclass(frozen=True)
class Seat:
    name: str
    join: p.Join
    host: str
    address: str
    line: Line


class Roster:
    def __init__(self, first_id: str, timeout_s: float, report: OnEvent) -> None:
        self._first_id, self._timeout_s, self._report = first_id, timeout_s, report
        self._lock, self._first_seated = threading.Lock(), threading.Event()
        self._seats: dict[str, Seat] = {}
        self._begun = False

    def admit(self, connection: Connection, join: p.Join) -> None:
        if join.id != self._first_id:
            self._first_seated.wait()
        host = connection.socket.getpeername()[0]
        try:
            with self._lock:
                name, address = self._name(join), addresses.as_seen_from(join.address, host)
                connection.tell(p.wrap(p.Welcome(name, self._timeout_s)))
                self._seats[name] = Seat(name, join, host, address, Line(connection, self._timeout_s))
        except UserError as error:
            self._report("refused", f"Refused a joiner from {host}. {error}")
            connection.tell(p.wrap(p.Bye(str(error)[:MAX_TEXT])))
            return connection.close()
        if join.id != self._first_id:
            self._report("joined", f"{name} has joined from {host}.")
        self._first_seated.set()

    def gather(self, count: int, check: Check) -> list[Seat]:
        """Wait for `count` islands, and then let no more in."""
        enough_since = None
        while True:
            with self._lock:
                self._free_lost_seats()
                seats, now = list(self._seats.values()), time.monotonic()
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
            self._begun, seats = True, list(self._seats.values())
        self._first_seated.set()
        for seat in seats:
            seat.line.leave("was stopped")

    def _free_lost_seats(self) -> None:
        for name, seat in list(self._seats.items()):
            if seat.line.loss:
                del self._seats[name]
                self._report("lost", f"{name} {seat.line.loss.how}. Waiting for another island.")

    def _name(self, join: p.Join) -> str:
        if join.version != p.VERSION:
            raise UserError("The two machines probe in different ways. Install the same release of atoll on both.")
        if self._begun or len(self._seats) == MAX_ISLANDS:
            raise UserError("The probe has all its islands, and has begun. Start it again with a higher --min-islands.")
        self._free_lost_seats()
        name = check_island_name(join.name)
        if name in self._seats and not join.may_rename:
            raise UserError(f"The probe already has an island named {name!r}. Choose another with --name.")
        numbered = (f"{name}-{number}" for number in itertools.count(2))
        return next(free for free in itertools.chain([name], numbered) if free not in self._seats)
