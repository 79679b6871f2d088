"""One island's part in a probe from start to end, as the coordinator or as a joiner."""

import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, closing
from dataclasses import dataclass

from atoll.core.errors import PeerLost, UserError, describe
from atoll.diagnose.probe_results import ProbeResult
from atoll.net import address as addresses
from atoll.net.membership.contact import listen_near
from atoll.net.relay.registration import RelayRegistration
from atoll.net.rendezvous import Presence, relay_advice, retry_pause_s
from atoll.net.transport.channel import Channel, PeerLeft
from atoll.net.transport.handshake import dial
from atoll.net.transport.listener import Listener, OnEvent
from atoll.net.waiting import Check, start
from atoll.probe import protocol
from atoll.probe.admission import Admission
from atoll.probe.agent import CONNECT_S, ProbeAgent
from atoll.probe.allocation import DeviceAllocation
from atoll.probe.coordinator import ProbeCoordinator

_DIAL_RETRY_S = 20.0
"""How long the coordinator may take to start listening."""
_ANSWER_TIMEOUT_S = 10.0


@dataclass(frozen=True)
class ProbeSession:
    allocation: DeviceAllocation
    name: str
    may_rename: bool
    machine: str
    token: str | None
    """A joiner may have none, and then tries the one that this user's listener has generated."""
    report: OnEvent
    relay: str | None = None

    def coordinate(
        self,
        listener: socket.socket,
        count: int,
        timeout_s: float,
        all_pairs: bool,
        check: Check,
        prepare: Callable[[], Callable[[ProbeResult], ProbeResult]],
    ) -> ProbeResult:
        """Wait for `count` islands, calling `check` meanwhile, and then test them.

        `prepare` may take its time, since joiners are let in already. What it returns completes the result.
        """
        assert self.token
        agent = ProbeAgent(self.allocation, self.token)
        address = addresses.join(*listener.getsockname()[:2])

        def serve(channel: Channel, message: protocol.ProbeMessage) -> None:
            if isinstance(message, protocol.Join):
                return admission.admit(channel, message)
            agent.serve(channel, message)

        with ExitStack() as stack:
            admission = stack.enter_context(closing(Admission(agent.id, timeout_s, self.report)))
            port = stack.enter_context(closing(Listener(listener, self.token, protocol.PROBING, serve, self.report)))
            presence = Presence(listener.getsockname()[:2], self.relay, self.token, "probe", True, self.report)
            stack.callback(presence.close)
            presence.deliver_to(port.take)
            channel, own_address = _dial_coordinator([from_this_machine(address)], self.token)
            _request_admission(channel, own_address, self._join_message(agent, address, presence.registration))
            agent_run = start(lambda: agent.run(channel, own_address, timeout_s))
            stack.callback(wait, [agent_run])
            stack.callback(admission.close)  # That is what ends the agent.
            add_advice = prepare()
            coordinator = ProbeCoordinator(admission.wait_for_islands(count, check), timeout_s, self.report)
            result = add_advice(coordinator.run(all_pairs))
            coordinator.publish(result)
        return result

    def join(
        self,
        candidates: Sequence[str],
        advertise: str | None,
        on_joined: Callable[[str, str], None],
        host: str | None = None,
    ) -> ProbeResult:
        """`on_joined` gets the address that answered and this island's name. `host` is where to listen, if known."""
        with ExitStack() as stack:
            channel, coordinator_address = _dial_coordinator(candidates, self.token)
            stack.callback(channel.close)
            agent = ProbeAgent(self.allocation, channel.token)
            listener, own_addresses = listen_near(host or channel.socket.getsockname()[0], 0, advertise)
            address = own_addresses[0]
            port = Listener(listener, channel.token, protocol.PROBING, agent.serve, self.report)
            stack.callback(port.close)
            registration = None
            if self.relay:
                registration = RelayRegistration(self.relay, channel.token, "probe", False, self.report)
                stack.callback(registration.close)
                registration.deliver_to(port.take)
            welcome = _request_admission(channel, coordinator_address, self._join_message(agent, address, registration))
            self.report("joined", f"Joined as {welcome.name}. Other islands will try {address}.")
            on_joined(coordinator_address, welcome.name)
            return agent.run(channel, coordinator_address, welcome.timeout_s)

    def _join_message(self, agent: ProbeAgent, address: str, registration: RelayRegistration | None) -> protocol.Join:
        fallbacks = []
        if registration:
            registration.wait(_ANSWER_TIMEOUT_S)  # Each island is dialed only once.
            fallbacks = [*filter(addresses.is_absolute, [addresses.for_other_machines(address)])]
            fallbacks.append(str(registration.address))
        num_islands = self.allocation.num_islands
        return protocol.Join(agent.id, self.name, self.may_rename, self.machine, num_islands, address, fallbacks)


def from_this_machine(address: str) -> str:
    """Where to dial a listener of this machine, which may be on every interface."""
    host, port = addresses.split(address, "--listen")
    return addresses.join({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)


def _dial_coordinator(candidates: Sequence[str], token: str | None) -> tuple[Channel, str]:
    """A connection to whichever address answers, and that address."""
    deadline = time.monotonic() + _DIAL_RETRY_S
    errors: dict[str, OSError] = {}
    while not errors or time.monotonic() < deadline:
        for address in candidates:
            try:
                return dial(address, token, protocol.PROBING, CONNECT_S, _ANSWER_TIMEOUT_S), address
            except OSError as error:
                errors[address] = error
        time.sleep(retry_pause_s(candidates))
    if advice := relay_advice(candidates[-1], errors[candidates[-1]]):
        raise UserError(advice)
    address = candidates[0]
    raise UserError(
        f"Cannot reach a probe at {address}: {describe(errors[address])}. Check that `atoll probe --listen` is "
        "running there, and that its firewall lets that port in."
    )


def _request_admission(channel: Channel, address: str, join: protocol.Join) -> protocol.Welcome:
    try:
        return protocol.expect(protocol.Welcome, protocol.request(channel, join, _ANSWER_TIMEOUT_S))
    except PeerLeft as refusal:
        raise UserError(str(refusal)) from None
    except OSError as error:
        raise PeerLost(f"The probe at {address} did not answer: {describe(error)}.") from None
