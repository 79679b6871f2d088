"""The island that others join. It keeps the member list, serves files, and numbers the epochs."""

import json
import math
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import torch

from atoll.core.errors import AtollError, PeerLost
from atoll.net import address as addresses
from atoll.net import messages as m
from atoll.net.epoch import CONNECT_S, POLL_S, Check, Epoch, Mailbox, gpu_id, make_link, relayed_peers
from atoll.net.gate import Gate, OnEvent
from atoll.net.group import GroupLink
from atoll.net.library import Library, check_file_name
from atoll.net.link import DEADLINE_S, SoloLink
from atoll.net.relay import Relay
from atoll.net.roster import Roster, Seat
from atoll.net.wire import Connection, hang_up


class _StartAgain(Exception):
    """A guest dropped out while the members were connecting."""


def _as_json(settings: dict[str, Any]) -> dict[str, Any]:
    """A private copy. What cannot be sent fails here, on the caller's thread, and not when somebody joins."""
    return json.loads(json.dumps(settings))


class Host:
    """Binds at once, and serves guests on background threads. With no `listen`, it takes a free loopback port."""

    def __init__(
        self, listen: str | None, name: str, token: str | None, device: torch.device, on_event: OnEvent
    ) -> None:
        self.name = m.check_island_name(name)
        self._member = m.Member(name, local=True, gpu=gpu_id(device))
        self._device, self._report = device, on_event
        self._roster = Roster(name, on_event, self._pass_on, self._guest_gone)
        self._library, self._mailbox = Library(), Mailbox()
        self._offer: tuple[dict[str, Any], dict[str, Path]] | None = None
        self._transfers: set[Connection] = set()
        self._num_invitations = 0
        # The current epoch, or the attempt at one. Guest i has rank i + 1. These change under the roster's lock.
        self._number = 0
        self._guests: list[Seat] = []
        self._link: GroupLink | None = None
        self._detours: list[Relay] = []
        host, port = addresses.split("127.0.0.1:0" if listen is None else listen, "--listen")
        self._gate = Gate(addresses.listen_on(host, port, token, "--listen"), token, self._serve, on_event)
        self.address = addresses.join(self._gate.host, self._gate.port)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.finish(None if error is None else str(error) or type(error).__name__)
        self.close()

    def offer(self, settings: dict[str, Any], files: Mapping[str, Path]) -> None:
        """Set what each joiner gets. The files are hashed when somebody joins, and must stay as they are."""
        offer = _as_json(settings), {check_file_name(name): path for name, path in files.items()}
        with self._roster.changed:
            self._offer = offer
            self._roster.changed.notify_all()

    @property
    def num_waiting(self) -> int:
        """Guests that are ready and not in the current epoch."""
        return sum(seat not in self._guests for seat in self._roster.ready())

    def form(self, min_islands: int, settings: dict[str, Any], files: Mapping[str, Path], check: Check) -> Epoch:
        """End the current epoch, and start one with every ready guest, once that makes `min_islands`."""
        self._end_epoch(check)
        settings = _as_json(settings)
        self._num_invitations += 1
        invited: set[Seat] = set()
        while True:
            self._wait(lambda: 1 + len(self._roster.ready()) >= min_islands, check)
            guests = self._roster.ready()
            infos = self._library.shelve("epoch", files if guests else {})
            names = [self.name, *(seat.member.name for seat in guests)]
            for rank, seat in enumerate(guests, 1):
                if seat not in invited:
                    seat.connection.tell(m.Invitation(self._num_invitations, settings, infos, names, rank))
            invited.update(guests)
            self._expect(guests, lambda seat: seat.accepted == self._num_invitations, DEADLINE_S, "load", check)
            guests = [seat for seat in guests if not seat.gone]
            if 1 + len(guests) >= min_islands:
                with suppress(_StartAgain):
                    return self._connect(guests, check)

    def finish(self, error: str | None = None) -> None:
        """Tell the guests that the run is over. Without an error, they still get the collectives completed here."""
        self._roster.finish(error)
        if self._link and error is not None:
            self._link.member_left(None, 0, f"Island {self.name} stopped the run: {error}")
        elif self._link:
            self._link.close()

    def close(self) -> None:
        """Finish, wait for guests to receive the last collective, and free the port."""
        self.finish()
        self._gate.close()
        self._end_epoch(lambda: None)
        self._roster.close()
        self._mailbox.discard(math.inf)
        for connection in list(self._transfers):
            hang_up(connection.socket)

    def _wait(self, done: Callable[[], bool], check: Check) -> None:
        while True:
            with self._roster.changed:
                if self._roster.changed.wait_for(done, POLL_S):
                    return
            check()

    def _expect(
        self, guests: list[Seat], done: Callable[[Seat], bool], timeout_s: float, verb: str, check: Check
    ) -> None:
        """Wait until each guest is `done` or gone. The clock stands still while files are being sent."""
        started = time.monotonic()

        def late() -> list[Seat]:
            return [seat for seat in guests if not (seat.gone or done(seat))]

        self._wait(lambda: not late() or time.monotonic() > max(started, self._library.last_sent) + timeout_s, check)
        for seat in late():
            self._roster.expel(seat, f"Island {seat.member.name} did not {verb} within {timeout_s:g} s.")

    def _connect(self, guests: list[Seat], check: Check) -> Epoch:
        def intact() -> None:
            check()
            if any(seat.gone for seat in guests):
                raise _StartAgain

        self._end_epoch(check)
        with self._roster.changed:
            self._number, self._guests = self._number + 1, guests
        self._mailbox.discard(self._number)
        if not guests:
            return Epoch(self._number, [self.name], SoloLink())
        plan = m.Connect(self._number, [self._member, *(seat.member for seat in guests)], 0)
        for rank, seat in enumerate(guests, 1):
            seat.connection.tell(m.Connect(plan.epoch, plan.members, rank))
        link = self._make_link(plan, intact)
        try:
            self._expect(guests, lambda seat: seat.connected == plan.epoch, CONNECT_S, "reach the others", intact)
            with self._roster.changed:
                if any(seat.gone for seat in guests):
                    raise _StartAgain
                self._link = link
        except BaseException:
            link.member_left(None, 0, "The group could not be formed.")
            raise
        self._broadcast(m.Commit(plan.epoch))
        return Epoch(plan.epoch, [member.name for member in plan.members], link)

    def _make_link(self, plan: m.Connect, intact: Check) -> GroupLink:
        guests, pipes = self._guests, {}
        with ExitStack() as on_failure:
            try:
                for rank in relayed_peers(plan):
                    pipes[rank] = on_failure.enter_context(self._mailbox.take(plan.epoch, (rank, 0), intact).socket)
                link = make_link(plan, self._device, pipes, self._mailbox, self._broadcast, intact)
            except (OSError, RuntimeError) as error:
                # The usual cause is a death that the control connection is about to report.
                self._expect_loss(guests, intact)
                absent = [rank for rank in relayed_peers(plan) if rank not in pipes]
                if not absent:
                    raise PeerLost(f"The islands on this machine could not connect: {error}") from error
                name = plan.members[absent[0]].name
                self._roster.expel(guests[absent[0] - 1], f"Island {name} did not connect to {self.address}: {error}.")
                raise _StartAgain from error
            on_failure.pop_all()
        return link

    def _expect_loss(self, guests: list[Seat], intact: Check) -> None:
        with self._roster.changed:
            self._roster.changed.wait_for(lambda: any(seat.gone for seat in guests), timeout=1.0)
        intact()

    def _end_epoch(self, check: Check) -> None:
        if self._link:
            self._link.wait_closed(check)
        with self._roster.changed:
            self._link, self._guests = None, []
            while self._detours:
                self._detours.pop().close()

    # What follows runs on the threads of connections.

    def _serve(self, connection: Connection, purpose: m.Message) -> None:
        match purpose:
            case m.Join():
                if seat := self._roster.admit(connection, purpose):
                    threading.Thread(target=self._send_offer, args=(seat,), name="atoll-offer", daemon=True).start()
                    self._roster.attend(seat)
            case m.Pipe(epoch, source, target) if source < target or target == 0:
                self._mailbox.put(epoch, (source, target), connection)
            case m.Pipe():
                self._detour(connection, purpose)
            case _:
                self._transfers.add(connection)
                self._library.serve(connection, purpose)
                self._transfers.discard(connection)

    def _send_offer(self, seat: Seat) -> None:
        with self._roster.changed:
            self._roster.changed.wait_for(lambda: self._offer or seat.gone)
        if self._offer and not seat.gone:
            settings, files = self._offer
            try:
                seat.connection.tell(m.Offer(settings, self._library.shelve("offer", files)))
            except (OSError, AtollError) as error:
                self._roster.expel(seat, f"Cannot read the files for island {seat.member.name}: {error}")

    def _detour(self, connection: Connection, pipe: m.Pipe) -> None:
        """Stand between two guests that cannot reach each other."""

        def current() -> None:
            if self._number != pipe.epoch or pipe.source > len(self._guests):
                raise _StartAgain

        try:
            with self._roster.changed:
                current()
                target = self._guests[pipe.target - 1]
            target.connection.tell(m.CallBack(pipe.epoch, pipe.source))
            other = self._mailbox.take(pipe.epoch, (pipe.target, pipe.source), current)
            self._detours.append(Relay(connection.socket, other.socket, forwarding=True))
        except (_StartAgain, TimeoutError):
            connection.close()

    def _broadcast(self, message: m.Message, sender: Seat | None = None) -> None:
        for seat in self._guests:
            if seat is not sender:
                seat.connection.tell(message)

    def _pass_on(self, sender: Seat, message: m.Publish | m.Left) -> None:
        with self._roster.changed:
            if message.epoch != self._number or sender not in self._guests:
                return
            link = self._link
        # The guests hear first: acting on it here may end the epoch, and with it the list of who is to be told.
        self._broadcast(message, sender)
        if isinstance(message, m.Publish):
            self._mailbox.put(message.epoch, message.key, message.value)
        elif link:
            link.member_left(message.rank, message.num_collectives, message.reason)

    def _guest_gone(self, seat: Seat, reason: str) -> None:
        with self._roster.changed:
            number, guests = self._number, self._guests
        if seat in guests:
            self._pass_on(seat, m.Left(number, guests.index(seat) + 1, 0, reason))
