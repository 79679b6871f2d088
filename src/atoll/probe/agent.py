"""An island of a probe: it answers at its port, and does the tests that the first island orders."""

import time
from concurrent.futures import Future, wait
from contextlib import closing
from functools import partial

from atoll.core.errors import AtollError, PeerLost, ProtocolError, UserError, describe
from atoll.diagnose.probe_results import MAX_TEXT, ProbeResult
from atoll.net import address as addresses
from atoll.net.mailbox import Mailbox
from atoll.net.membership.state_machine import new_id
from atoll.net.transport.channel import Channel
from atoll.net.transport.handshake import dial
from atoll.net.waiting import start
from atoll.probe import protocol as p
from atoll.probe.allocation import DeviceAllocation
from atoll.probe.connection import ProbeConnection
from atoll.probe.pair_test import exchange

CONNECT_S = 3.0
_LAST_TEST_S = 5.0


class ProbeAgent:
    def __init__(self, bench: DeviceAllocation, token: str) -> None:
        self.id = new_id()
        self._bench = bench
        self._token = token
        self._visits = Mailbox()
        self._first_address = ""
        self._first_host = ""
        self._timeout_s = 0.0

    def serve(self, connection: Channel, note: p.ProbeMessage) -> None:
        match note:
            case p.PairConnection(ticket):
                return self._visits.put(ticket, connection)
            case p.ReachabilityCheck():
                connection.post(p.ReachabilityCheck(self.id))
            case p.Join():
                connection.say_goodbye("That island has itself joined. Give --join the address of --listen.")
        connection.close()

    def obey(self, connection: Channel, address: str, timeout_s: float) -> ProbeResult:
        """Until the first island, which is at `address`, sends the result. Raises `PeerLost` if it is lost."""
        self._first_address = address
        self._timeout_s = timeout_s
        line = ProbeConnection(connection, timeout_s)
        tests = list[Future[None]]()
        try:
            self._first_host = connection.socket.getpeername()[0]
            # Tests have threads of their own, so that one which hangs cannot keep this island from ending.
            while not isinstance(order := line.take(), p.ProbeDone):
                tests = [start(partial(self._answer, line, order))]
            return order.result
        except (PeerLost, OSError):
            how = line.loss.how if line.loss else "went away"
            raise PeerLost(f"The first island, at {address}, {how}. The probe has no result here.") from None
        finally:
            line.leave("was stopped")
            self._visits.discard()
            # A thread that is still inside torch would abort the process as it exits.
            wait(tests, _LAST_TEST_S)

    def _answer(self, line: ProbeConnection, order: p.ProbeMessage) -> None:
        try:
            match order:
                case p.Dial(targets):
                    knocks = [start(partial(self._knock, target)) for target in targets]
                    line.channel.post(p.Dialed([knock.result() for knock in knocks]))
                case p.MeasureHardware():
                    line.channel.post(p.HardwareMeasured(self._bench.measure()))
                case _:
                    line.channel.post(self._meet(p.expect(p.RunPairTest, order)))
        except Exception as error:
            # A broken device may raise anything, and that is a result.
            line.leave(f"failed with {type(error).__name__}: {describe(error)}")

    def _dial(self, target: p.Target) -> Channel:
        address = addresses.as_seen_from(target.address, self._first_host) if target.address else self._first_address
        try:
            return dial(address, self._token, p.PROBING, min(CONNECT_S, self._timeout_s / 2), self._timeout_s / 2)
        except UserError:
            raise ConnectionError("something else answers there") from None

    def _knock(self, target: p.Target) -> str | None:
        try:
            with closing(self._dial(target)) as connection:
                answer = p.ask(connection, p.ReachabilityCheck(target.id), self._timeout_s / 2)
        except (OSError, AtollError) as error:
            return describe(error)[:MAX_TEXT]
        return None if answer == p.ReachabilityCheck(target.id) else "another island answers there"

    def _meet(self, order: p.RunPairTest) -> p.PairTestDone:
        deadline = time.monotonic() + self._timeout_s

        def in_time() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError

        try:
            if order.target:
                (connection := self._dial(order.target)).post(p.PairConnection(order.ticket))
            else:
                connection = self._visits.take(order.ticket, in_time)
            inflow = exchange(connection, not order.target, deadline)
        except (OSError, ProtocolError) as error:
            late = time.monotonic() >= deadline
            return p.PairTestDone(
                None, f"it did not end in {self._timeout_s:g} s" if late else describe(error)[:MAX_TEXT]
            )
        # Afterwards, so that the partner neither times this nor waits for it.
        return p.PairTestDone(inflow, wrong=self._bench.check())
