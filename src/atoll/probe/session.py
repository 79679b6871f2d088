"""An island's whole part in a probe: as the first, or as one that joins."""

import socket
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, closing
from dataclasses import dataclass

from atoll.diagnose.probe_results import ProbeResult
from atoll.net import address as addresses
from atoll.net.membership.contact import listen_near
from atoll.net.transport.channel import Channel
from atoll.net.transport.listener import Listener, OnEvent
from atoll.net.waiting import Check, start
from atoll.probe import protocol as p
from atoll.probe.admission import Admission
from atoll.probe.agent import ProbeAgent
from atoll.probe.allocation import DeviceAllocation
from atoll.probe.coordinator import ProbeCoordinator
from atoll.probe.entry import call_first, enter


@dataclass(frozen=True)
class ProbeSession:
    bench: DeviceAllocation
    name: str
    may_rename: bool
    machine: str
    token: str | None
    """A joiner may have none, and then tries the one that this user's listener has generated."""
    report: OnEvent

    def lead(
        self,
        listener: socket.socket,
        count: int,
        timeout_s: float,
        all_pairs: bool,
        check: Check,
        prepare: Callable[[], Callable[[ProbeResult], ProbeResult]],
    ) -> ProbeResult:
        """Wait for `count` islands, calling `check` meanwhile.

        `prepare` may take its time, since joiners are let in already. What it returns completes the result.
        """
        assert self.token
        agent = ProbeAgent(self.bench, self.token)
        address = addresses.join(*listener.getsockname()[:2])

        def serve(connection: Channel, note: p.ProbeMessage) -> None:
            if isinstance(note, p.Join):
                return admission.admit(connection, note)
            agent.serve(connection, note)

        with ExitStack() as stack:
            admission = stack.enter_context(closing(Admission(agent.id, timeout_s, self.report)))
            stack.callback(Listener(listener, self.token, p.PROBING, serve, self.report).close)
            connection, own = call_first([from_this_machine(address)], self.token)
            enter(connection, own, self._join(agent, address))
            stack.callback(wait, [start(lambda: agent.obey(connection, own, timeout_s))])
            stack.callback(admission.close)  # That is what ends the agent.
            conclude = prepare()
            survey = ProbeCoordinator(admission.gather(count, check), timeout_s, self.report)
            survey.publish(result := conclude(survey.run(all_pairs)))
        return result

    def join(
        self, given: Sequence[str], advertise: str | None, seated: Callable[[str, str], None], host: str | None = None
    ) -> ProbeResult:
        """`seated` gets the address that answered and the name given. `host` is where to listen, if that is known."""
        with ExitStack() as stack:
            connection, first = call_first(given, self.token)
            stack.callback(connection.close)
            agent = ProbeAgent(self.bench, connection.token)
            listener, (address, *_) = listen_near(host or connection.socket.getsockname()[0], 0, advertise)
            stack.callback(Listener(listener, connection.token, p.PROBING, agent.serve, self.report).close)
            welcome = enter(connection, first, self._join(agent, address))
            self.report("joined", f"Joined as {welcome.name}. Other islands will try {address}.")
            seated(first, welcome.name)
            return agent.obey(connection, first, welcome.timeout_s)

    def _join(self, agent: ProbeAgent, address: str) -> p.Join:
        return p.Join(agent.id, self.name, self.may_rename, self.machine, self.bench.num_islands, address)


def from_this_machine(address: str) -> str:
    """Where to call a listener of this machine, which may be on every interface."""
    host, port = addresses.split(address, "--listen")
    return addresses.join({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
