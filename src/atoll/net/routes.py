"""How a guest reaches the host and the other guests, and how it can be reached."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from atoll.core.errors import UserError
from atoll.net import address as addresses
from atoll.net import messages as m
from atoll.net.epoch import Check, Mailbox, relayed_peers
from atoll.net.gate import Gate, OnEvent, dial
from atoll.net.wire import Connection, describe

RETRY_S = 20.0
"""How long the host may take to start listening."""
DIRECT_S = 3.0
"""How long another guest may take to answer before we go through the host."""


class Routes:
    def __init__(self, host: str, token: str | None, mailbox: Mailbox, report: OnEvent) -> None:
        self.host = host
        self._token, self._mailbox, self._report = token, mailbox, report
        self._gate: Gate | None = None
        self._unreachable: set[m.Member] = set()

    def dial_host(self) -> Connection:
        return dial(self.host, self._token)

    def call_host(self) -> Connection:
        """The first connection, for which the host may not be listening yet."""
        deadline = time.monotonic() + RETRY_S
        while True:
            try:
                return self.dial_host()
            except OSError as error:
                # A tunnel with nothing behind it accepts and then hangs up, which is a ConnectionError too.
                if not isinstance(error, ConnectionError) or time.monotonic() >= deadline:
                    raise UserError(
                        f"Cannot reach a run at {self.host}: {describe(error)}. Check that --join matches the first "
                        "island's --listen, and that its firewall lets that port in."
                    ) from None
            time.sleep(0.1)

    def listen(self, own_ip: str, advertise: str | None) -> str | None:
        """Listen for other guests, and return the address for them to try. `own_ip` is what routes to the host."""
        if advertise is None and addresses.is_loopback(own_ip):
            return None  # We may be at the end of a tunnel, where loopback would mean another machine to each guest.
        host, port = (own_ip, 0) if advertise is None else addresses.split(advertise, "--advertise", default_port=0)
        if addresses.is_loopback(host) and not addresses.is_loopback(own_ip):
            raise UserError(f"Other machines cannot reach {host}. Give --advertise an address like {own_ip}.")
        listener = addresses.listen_on(host if addresses.is_own(host) else own_ip, port, self._token, "--advertise")
        self._gate = Gate(listener, self._token, self._serve, self._report)
        address = addresses.join(host, self._gate.port)
        self._report("advertised", f"Other joiners will try {address}; --advertise changes that.", address=address)
        return address

    def open_pipes(self, plan: m.Connect, check: Check, on_failure: ExitStack) -> dict[int, socket.socket]:
        """A connection to each member that is not local. The higher rank calls the lower."""
        peers, pipes = relayed_peers(plan), {}
        with ThreadPoolExecutor(len(plan.members)) as pool:
            calls = {peer: pool.submit(self._call, plan, peer) for peer in peers if peer < plan.rank}
        for peer, call in calls.items():
            if not call.exception():
                pipes[peer] = on_failure.enter_context(call.result().socket)
        for peer in peers:
            if peer in calls:
                calls[peer].result()
                continue
            arrived = self._mailbox.take(plan.epoch, peer, check)
            # Anything but a connection is the host's request to call back.
            connection = arrived if isinstance(arrived, Connection) else self._open(self.dial_host(), plan, peer)
            pipes[peer] = on_failure.enter_context(connection.socket)
        return pipes

    def close(self) -> None:
        if self._gate:
            self._gate.close()

    def _call(self, plan: m.Connect, peer: int) -> Connection:
        member = plan.members[peer]
        if member.address and member not in self._unreachable:
            try:
                return self._open(dial(member.address, self._token, DIRECT_S), plan, peer)
            except (OSError, UserError) as error:
                self._unreachable.add(member)
                why = describe(error) if isinstance(error, OSError) else "something else answers there"
                self._report(
                    "detour",
                    f"Cannot reach island {member.name} at {member.address} ({why}); going through the first island.",
                    island=member.name,
                    address=member.address,
                )
        return self._open(self.dial_host(), plan, peer)

    @staticmethod
    def _open(connection: Connection, plan: m.Connect, peer: int) -> Connection:
        connection.tell(m.Pipe(plan.epoch, plan.rank, peer))
        return connection

    def _serve(self, connection: Connection, purpose: m.Message) -> None:
        if isinstance(purpose, m.Pipe):
            self._mailbox.put(purpose.epoch, purpose.source, connection)
        else:
            connection.tell(m.Refusal("That address is a joiner's. Give --join the first island's --listen address."))
            connection.close()
