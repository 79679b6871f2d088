"""An island of a probe: it answers at its port, and runs the tests that the coordinator requests."""

import time
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from functools import partial

from atoll.core.errors import AtollError, PeerLost, ProtocolError, UserError, describe
from atoll.diagnose.probe_results import MAX_TEXT, ProbeResult
from atoll.net import address as addresses
from atoll.net.mailbox import Mailbox
from atoll.net.membership.state_machine import new_id
from atoll.net.relay.client import RelayAddress
from atoll.net.transport.channel import Channel
from atoll.net.transport.handshake import dial
from atoll.net.waiting import start
from atoll.probe import protocol
from atoll.probe.allocation import DeviceAllocation
from atoll.probe.connection import ProbeConnection
from atoll.probe.pair_test import run_pair_test

CONNECT_S = 3.0
_LAST_TEST_S = 5.0


class ProbeAgent:
    def __init__(self, allocation: DeviceAllocation, token: str) -> None:
        self.id = new_id()
        self._allocation = allocation
        self._token = token
        self._partner_channels = Mailbox()
        """Connections that partners have opened for pair tests, by ticket."""
        self._coordinator_address = ""
        self._coordinator_host = ""
        """Empty if the coordinator is reached through the relay."""
        self._working_addresses: dict[str, str] = {}
        """By island, where it has answered."""
        self._timeout_s = 0.0

    def serve(self, channel: Channel, message: protocol.ProbeMessage) -> None:
        """Handle a connection to this island's port, given its first message."""
        match message:
            case protocol.PairConnection(ticket):
                self._partner_channels.put(ticket, channel)
                return
            case protocol.ReachabilityCheck():
                channel.post(protocol.ReachabilityCheck(self.id))
            case protocol.Join():
                channel.say_goodbye("That island has itself joined. Give --join the address of --listen.")
        channel.close()

    def run(self, channel: Channel, coordinator_address: str, timeout_s: float) -> ProbeResult:
        """Answer the coordinator's requests until it sends the result. Raises `PeerLost` if it is lost."""
        self._coordinator_address = coordinator_address
        self._timeout_s = timeout_s
        connection = ProbeConnection(channel, timeout_s)
        last_test: Future[None] | None = None
        try:
            self._coordinator_host = "" if channel.is_relayed else channel.peer_host
            while True:
                request = connection.receive()
                if isinstance(request, protocol.ProbeDone):
                    return request.result
                # Tests have threads of their own, so that one which hangs cannot keep this island from ending.
                last_test = start(partial(self._answer, connection, request))
        except (PeerLost, OSError):
            what_happened = connection.loss.description if connection.loss else "went away"
            raise PeerLost(
                f"The first island, at {coordinator_address}, {what_happened}. The probe has no result here."
            ) from None
        finally:
            connection.leave("was stopped")
            self._partner_channels.discard()
            if last_test:  # A thread that is still inside torch would abort the process as it exits.
                wait([last_test], _LAST_TEST_S)

    def _answer(self, connection: ProbeConnection, request: protocol.ProbeMessage) -> None:
        answer: protocol.ProbeMessage
        try:
            match request:
                case protocol.Dial(targets):
                    checks = [start(partial(self._check_reachable, target)) for target in targets]
                    answer = protocol.Dialed([check.result() for check in checks], self._relayed_islands())
                case protocol.MeasureHardware():
                    answer = protocol.HardwareMeasured(self._allocation.measure())
                case _:
                    answer = self._run_pair_test(protocol.expect(protocol.RunPairTest, request))
            connection.channel.post(answer)
        except Exception as error:
            # A broken device may raise anything, and that is a result.
            connection.leave(f"failed with {type(error).__name__}: {describe(error)}")

    def _dial(self, target: protocol.Target) -> Channel:
        """A direct connection is preferred to one through the relay."""
        *preferred, last = self._addresses_of(target)
        for address in preferred:
            with suppress(OSError):
                return self._dial_at(address, target)
        return self._dial_at(last, target)

    def _addresses_of(self, target: protocol.Target) -> list[str]:
        if target.id in self._working_addresses:
            return [self._working_addresses[target.id]]
        if not self._coordinator_host:
            return target.fallbacks or [target.address or self._coordinator_address]
        address = self._coordinator_address
        if target.address:
            address = addresses.as_seen_from(target.address, self._coordinator_host)
        return list(dict.fromkeys([address, *target.fallbacks]))

    def _relayed_islands(self) -> list[str]:
        return [island for island, address in self._working_addresses.items() if RelayAddress.parse(address)]

    def _dial_at(self, address: str, target: protocol.Target) -> Channel:
        timeout_s = self._timeout_s / 2
        try:
            channel = dial(address, self._token, protocol.PROBING, min(CONNECT_S, timeout_s), timeout_s)
        except UserError:
            raise ConnectionError("something else answers there") from None
        self._working_addresses[target.id] = address
        return channel

    def _check_reachable(self, target: protocol.Target) -> str | None:
        """Why the target cannot be reached, or None if it can."""
        check = protocol.ReachabilityCheck(target.id)
        try:
            with closing(self._dial(target)) as channel:
                answer = protocol.request(channel, check, self._timeout_s / 2)
        except (OSError, AtollError) as error:
            return describe(error)[:MAX_TEXT]
        return None if answer == check else "another island answers there"

    def _run_pair_test(self, request: protocol.RunPairTest) -> protocol.PairTestDone:
        deadline = time.monotonic() + self._timeout_s

        def check_deadline() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError

        try:
            if request.target:
                channel = self._dial(request.target)
                channel.post(protocol.PairConnection(request.ticket))
            else:
                channel = self._partner_channels.take(request.ticket, check_deadline)
            inflow = run_pair_test(channel, sends_first=request.target is None, deadline=deadline)
        except (OSError, ProtocolError) as error:
            if time.monotonic() >= deadline:
                return protocol.PairTestDone(None, f"it did not end in {self._timeout_s:g} s")
            return protocol.PairTestDone(None, describe(error)[:MAX_TEXT])
        # The matmul is checked afterwards, so that the partner neither times it nor waits for it.
        return protocol.PairTestDone(inflow, wrong=self._allocation.check())
