"""The host's list of guests, kept up to date by one thread for each control connection."""

import itertools
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from atoll.core.errors import ProtocolError, UserError
from atoll.net import messages as m
from atoll.net.address import is_loopback
from atoll.net.gate import OnEvent
from atoll.net.wire import Connection, describe, hang_up, unexpected


@dataclass(eq=False)
class Seat:
    member: m.Member
    connection: Connection
    ready: bool = False
    accepted: int = 0
    """The serial number of the last invitation that it accepted."""
    connected: int = 0
    """The last epoch in which it reached all the other members."""
    gone: bool = False


class Roster:
    def __init__(
        self,
        own_name: str,
        report: OnEvent,
        on_message: Callable[[Seat, m.Publish | m.Left], None],
        on_gone: Callable[[Seat, str], None],
    ) -> None:
        self.changed = threading.Condition()
        """Guards the seats, and is notified whenever one changes."""
        self._own_name, self._report, self._on_message, self._on_gone = own_name, report, on_message, on_gone
        self._seats: dict[str, Seat] = {}
        self._finished = False

    def ready(self) -> list[Seat]:
        """In order of name."""
        with self.changed:
            return [seat for _, seat in sorted(self._seats.items()) if seat.ready]

    def admit(self, connection: Connection, join: m.Join) -> Seat | None:
        """Seat a guest, or tell it why not and hang up."""
        try:
            peer, own = connection.socket.getpeername()[0], connection.socket.getsockname()[0]
            connection.watch()
            local = join.member.local and (peer == own or is_loopback(peer))
            with self.changed:
                seat = Seat(replace(join.member, name=self._free_name(join), local=local), connection)
                self._seats[seat.member.name] = seat
                # Under the lock, so that it comes before anything else that is said to the seats.
                connection.tell(m.Welcome(seat.member.name))
        except (UserError, OSError) as error:
            self._report("refused", f"Refused a joiner: {describe(error)}.", island=join.member.name)
            connection.tell(m.Refusal(str(error)))
            connection.close()
            return None
        name = seat.member.name
        self._report("joined", f"Island {name} connected from {peer}.", island=name, address=peer)
        return seat

    def _free_name(self, join: m.Join) -> str:
        name, taken = m.check_island_name(join.member.name), {self._own_name, *self._seats}
        if self._finished:
            raise UserError("The run has finished.")
        if name not in taken:
            return name
        if not join.may_rename:
            raise UserError(f"The run already has an island named {name!r}. Choose another with --name.")
        return next(free for i in itertools.count(2) if (free := f"{name}-{i}") not in taken)

    def attend(self, seat: Seat) -> None:
        """Listen to a guest until it is gone."""
        name = seat.member.name
        try:
            while not isinstance(message := seat.connection.receive(None), m.Goodbye | m.Refusal):
                self._hear(seat, message)
            if isinstance(message, m.Refusal):
                self.drop(seat, "refused", f"Island {name} cannot take part: {message.reason}")
            else:
                self.drop(seat, "left", f"Island {name} left.")
        except (OSError, ProtocolError) as error:
            self.drop(seat, "lost", f"Lost island {name}: {describe(error)}.")
        finally:
            seat.connection.close()

    def _hear(self, seat: Seat, message: m.Message) -> None:
        if isinstance(message, m.Publish | m.Left):
            return self._on_message(seat, message)
        with self.changed:
            match message:
                case m.Ready():
                    seat.ready = True
                case m.Accept(serial):
                    seat.accepted = serial
                case m.Connected(epoch):
                    seat.connected = epoch
                case _:
                    raise unexpected(message)
            self.changed.notify_all()
        if isinstance(message, m.Ready):
            self._report("ready", f"Island {seat.member.name} is ready.", island=seat.member.name)

    def expel(self, seat: Seat, reason: str) -> None:
        seat.connection.tell(m.Refusal(reason))
        self.drop(seat, "lost", reason)

    def drop(self, seat: Seat, kind: str, reason: str) -> None:
        with self.changed:
            if seat.gone:
                return
            seat.gone = True
        try:
            if not self._finished:
                self._report(kind, reason, island=seat.member.name)
        finally:
            with self.changed:
                del self._seats[seat.member.name]
                self.changed.notify_all()
            self._on_gone(seat, reason)
            hang_up(seat.connection.socket)

    def finish(self, error: str | None) -> None:
        with self.changed:
            seats = [] if self._finished else list(self._seats.values())
            self._finished = True
        for seat in seats:
            seat.connection.tell(m.Finish(error))

    def close(self) -> None:
        """Let guests hang up first: closing on unread data would reset the connection and lose our last words."""
        with self.changed:
            for seat in self._seats.values():
                hang_up(seat.connection.socket, socket.SHUT_WR)
            self.changed.wait_for(lambda: not self._seats, timeout=3.0)
            for seat in self._seats.values():
                hang_up(seat.connection.socket)
