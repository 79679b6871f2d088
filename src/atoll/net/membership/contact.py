"""A joiner's first connection, to whichever island of the run answers."""

import math
import socket
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from atoll.core.errors import PeerLost, UserError, describe
from atoll.net import address as addresses
from atoll.net import messages as m
from atoll.net.files.fetcher import FetchResult, FileFetcher
from atoll.net.relay.client import RelayAddress
from atoll.net.rendezvous import Unreachable, as_seen_on, relay_advice, retry_pause_s
from atoll.net.transport.channel import Channel, unexpected
from atoll.net.transport.handshake import dial
from atoll.net.transport.listener import OnEvent
from atoll.net.waiting import close_result, first, start

RETRY_S = 20.0
"""How long the run may take to start listening."""
_CONNECT_S = 3.0
_DIRECT_S = 1.5
_RELAY_RETRIES = 3


def default_name() -> str:
    return socket.gethostname().split(".")[0][:48] or "island"


class Contact:
    """The connection on which a joiner has received the run's offer. The joiner's name is reserved until `close`."""

    def __init__(self, given: Sequence[str], known: Sequence[str], query: m.JoinQuery, token: str | None) -> None:
        """Whatever answers at an address that the user has `given` must be the run. A `known` one may be stale."""
        self._given = given
        self._token = token
        self._deadline = time.monotonic() + RETRY_S
        errors: dict[str, Exception] = {}
        while True:
            for address in dict.fromkeys([*given, *known]):
                try:
                    self._request_offer(address, query)
                    return
                except OSError as error:
                    errors[address] = error
                except UserError:
                    if address in given:
                        raise
            if time.monotonic() >= self._deadline:
                raise Unreachable(_why_unreachable(given, errors))
            time.sleep(retry_pause_s(given))

    def _request_offer(self, address: str, query: m.JoinQuery) -> None:
        connection = dial(address, self._token, m.TRAINING, _CONNECT_S, answer_s=2 * _CONNECT_S)
        connected_at = time.monotonic()
        try:
            connection.send(query)
            # The island may still be preparing its data.
            answer = connection.receive(math.inf)
            if isinstance(answer, m.Rejection):
                raise UserError(answer.reason)
            if not isinstance(answer, m.FileOffer):
                raise unexpected(answer)
        except BaseException:
            connection.close()
            self._deadline += time.monotonic() - connected_at  # A long wait must leave time to dial again.
            raise
        self.address = address
        self.offer = answer
        self._connection = connection
        self.token = connection.token
        self.others = as_seen_on(connection, answer.addresses, connection.peer_host)
        self.own_host: str = connection.socket.getsockname()[0]
        """This machine's address on the way to the run."""

    @property
    def direct_addresses(self) -> list[str]:
        """Where the run's islands are, apart from at a relay."""
        return self.others if RelayAddress.parse(self.address) else [self.address, *self.others]

    def fetch(
        self,
        files: Mapping[str, m.FileInfo],
        into: Path,
        on_event: OnEvent,
        have: Iterable[Path] = (),
        parts: Mapping[str, Sequence[range]] | None = None,
    ) -> FetchResult:
        """Make `into/<name>` hold each file. What is there already, in `have` or in the cache is not sent.

        What is sent stays in the cache, so a transfer that breaks off goes on from there, with another island.
        """
        have = list(have)
        # Each gets a second try, since it may have been only the connection that broke.
        candidates = list(dict.fromkeys([self.address, *self._given, *self.others]))
        untried = candidates[1:] + candidates
        if RelayAddress.parse(self.address):
            untried = [self.address] * _RELAY_RETRIES  # Each try covers all islands.
        while True:
            try:
                fetcher = FileFetcher(self._dial_for_files, on_event)
                return fetcher.fetch(files, into, have, parts)
            except PeerLost as error:
                if not untried:
                    raise
                self.address = untried.pop(0)
                on_event("warning", f"{error} Trying {self.address}.")

    def close(self) -> None:
        self._connection.close()

    def _dial_for_files(self) -> Channel:
        """An island that answers directly spares the relay. A relay that restarts is waited for."""
        if not RelayAddress.parse(self.address):
            return dial(self.address, self.token, m.TRAINING)
        if direct := self._dial_directly():
            return direct
        deadline = time.monotonic() + RETRY_S
        while time.monotonic() < deadline:
            with suppress(OSError):
                return dial(self.address, self.token, m.TRAINING)
            time.sleep(retry_pause_s([self.address]))
        return dial(self.address, self.token, m.TRAINING)

    def _dial_directly(self) -> Channel | None:
        calls = [start(partial(dial, other, self.token, m.TRAINING, _DIRECT_S, _CONNECT_S)) for other in self.others]
        chosen = None
        if calls:
            with suppress(OSError, UserError):
                chosen = first(calls)
        for call in calls:
            if call is not chosen:
                call.add_done_callback(close_result)
        return chosen.result() if chosen else None


def _why_unreachable(tried: Sequence[str], errors: Mapping[str, Exception]) -> str:
    """A relay comes last among the addresses, and its failure says the most."""
    return relay_advice(tried[-1], errors[tried[-1]]) or (
        f"Cannot reach a run at {tried[0]}: {describe(errors[tried[0]])}. Check that --join matches an "
        "island's address, and that its firewall lets that port in."
    )


def listen_near(own_host: str, port: int, advertise: str | None) -> tuple[socket.socket, list[str]]:
    """A joiner's listener, and the addresses for others to try. `port` is taken if it is free."""
    hosts, advertised_port = ([own_host], 0) if advertise is None else _advertised(advertise)
    for host in hosts:
        if addresses.is_loopback(host) and not addresses.is_loopback(own_host):
            raise UserError(f"Other machines cannot reach {host}. Give --advertise an address like {own_host}.")
    bound, *others = {host if addresses.is_own(host) else own_host for host in hosts}
    if any((":" in other) != (":" in bound) for other in others):
        raise UserError(f"--advertise {advertise!r} mixes IPv4 and IPv6. Give addresses of one kind.")
    if others:
        bound = "::" if ":" in bound else "0.0.0.0"
    try:
        listener = addresses.listen_on(bound, advertised_port or port, "--advertise")
    except UserError:
        if advertised_port:
            raise
        listener = addresses.listen_on(bound, 0, "--advertise")
    return listener, [addresses.join(host, listener.getsockname()[1]) for host in hosts]


def _advertised(advertise: str) -> tuple[list[str], int]:
    """The hosts, and their port or 0."""
    pairs = [addresses.split(address.strip(), "--advertise", default_port=0) for address in advertise.split(",")]
    hosts = list(dict.fromkeys(host for host, _ in pairs))
    ports = {port for _, port in pairs if port}
    if len(ports) > 1:
        raise UserError(f"--advertise {advertise!r} names several ports. An island listens on one: give all the same.")
    if len(hosts) > m.MAX_PATHS:
        raise UserError(f"--advertise names {len(hosts)} hosts. Give at most {m.MAX_PATHS}.")
    return hosts, max(ports, default=0)
