"""How machines find each other without a direct address: through `--relay`, or by `--join lan`."""

import socket
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from atoll.config.rendezvous import LAN, RELAY
from atoll.core.errors import UserError, describe
from atoll.net import address as addresses
from atoll.net import lan
from atoll.net.relay.client import RelayAddress
from atoll.net.relay.registration import RelayRegistration, Take
from atoll.net.transport.channel import Channel, WireProtocol
from atoll.net.transport.handshake import HANDSHAKE_S, dial
from atoll.net.transport.listener import OnEvent

SEARCH_S = 20.0
"""How long a run may take to announce itself."""
SHORT_SEARCH_S = 3.0
"""For a joiner that has other ways to the run."""
_CONNECT_S = 3.0


class Unreachable(UserError):
    """No machine of the run answered."""


class Presence:
    """Lets other machines find a listener until `close`: on the local network, and at the `relay` if there is one."""

    def __init__(
        self, bound: tuple[str, int], relay: str | None, token: str, verb: str, is_first: bool, report: OnEvent
    ) -> None:
        """`is_first` says that this machine started the run."""
        if relay:
            addresses.split(relay, "--relay")
        self._announcement = lan.LanAnnouncement(bound, token, verb, is_first, report)
        self.registration = RelayRegistration(relay, token, verb, is_first, report) if relay else None

    @classmethod
    def of_first(
        cls, port: socket.socket, relay: str | None, token: str, verb: str, say: Callable[[str], None]
    ) -> "Presence":
        """For the port of a first machine that keeps no log of events."""
        return cls(port.getsockname()[:2], relay, token, verb, True, lambda _, message, **__: say(message))

    def deliver_to(self, take: Take) -> None:
        """Where the connections go that come through the relay. They wait until this is called."""
        if self.registration:
            self.registration.deliver_to(take)

    def close(self) -> None:
        if self.registration:
            self.registration.close()
        self._announcement.close()


def join_addresses(join: str, relay: str | None, token: str | None, verb: str) -> list[str]:
    """What a joiner dials, in this order: the addresses of `--join`, the run on the local network, and the relay.

    Raises `Unreachable` if there is none.
    """
    words = [word.strip() for word in join.split(",")]
    found = [word for word in words if word not in (LAN, RELAY)]
    for address in found:
        addresses.split(address, "--join")
    if relay:
        addresses.split(relay, "--relay")
    elif RELAY in words:
        raise UserError(f"--join {RELAY} needs the relay's address. Add --relay HOST:PORT.")
    if not (relay or LAN in words):
        return found
    if not token:
        raise UserError(
            f"{'--relay' if relay else f'--join {LAN}'} finds the run by its token. "
            "Set ATOLL_TOKEN to the token of the first machine, which prints it unless it was set there too."
        )
    if LAN in words:
        is_only_way = not (found or relay)
        result = lan.search(token, verb, SEARCH_S if is_only_way else SHORT_SEARCH_S)
        if result.address:
            found.append(result.address)
        elif is_only_way:
            raise Unreachable(_nothing_found(verb, result.num_others))
    if relay:
        found.append(str(RelayAddress(relay)))
    return found


def dial_any(
    candidates: Sequence[str], token: str | None, protocol: WireProtocol, answer_s: float = HANDSHAKE_S
) -> Channel:
    """A channel to the first of these addresses that answers. Raises the last one's `OSError` if none does."""
    for address in candidates[:-1]:
        with suppress(OSError):
            return dial(address, token, protocol, _CONNECT_S, answer_s)
    return dial(candidates[-1], token, protocol, answer_s=answer_s)


def retry_pause_s(candidates: Iterable[str]) -> float:
    """Between a joiner's rounds of dialing. A relay limits how often the machines behind one router may connect."""
    return 0.5 if any(map(RelayAddress.parse, candidates)) else 0.1


def as_seen_on(connection: Channel, given: Iterable[str], host: str) -> list[str]:
    """The addresses that the other end, at `host`, gave. Behind a relay, its loopback and interfaces are unknown."""
    if connection.is_relayed:
        return list(filter(addresses.is_absolute, given))
    return [addresses.as_seen_from(address, host) for address in given]


def relay_advice(address: str, error: Exception) -> str | None:
    """What to tell a joiner that has given up on this address, if it is a relay's."""
    relayed = RelayAddress.parse(address)
    if not relayed:
        return None
    return (
        f"Cannot reach a run through the relay {relayed.relay}: {describe(error)}. Check that `atoll relay` runs "
        "there, and that the first machine has the same --relay and ATOLL_TOKEN."
    )


def _nothing_found(verb: str, num_others: int) -> str:
    if num_others:
        return (
            f"Found atoll on the local network, but no `atoll {verb}` with this token. "
            "Set ATOLL_TOKEN to the token of the first machine, and run the same verb as it does."
        )
    return (
        f"Found no `atoll {verb}` on the local network in {SEARCH_S:g} s. Start the first machine with --listen "
        "0.0.0.0:PORT. If the network drops multicast, as guest Wi-Fi and most clouds do, give --join HOST:PORT."
    )
