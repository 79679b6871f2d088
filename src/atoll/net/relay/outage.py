"""Whether islands that were lost behind a relay are worth waiting for. It does no I/O and reads no clock.

If each island trained on alone while the relay restarts, all but one would have to drop those steps and copy a state
through the relay. So they wait, but not for an island that is lost while the relay works.
"""

from typing import NamedTuple

MAX_WAIT_S = 30.0
REJOIN_S = 5.0
"""How long the others may take to register and connect, once the relay is back."""
_IN_FLIGHT_S = 0.25
"""A heartbeat that arrives this soon after a loss may be one of the relay's last."""


class RelayContact(NamedTuple):
    """The times of an unbroken registration."""

    registered_at: float
    heard_at: float


class RelayOutage:
    def __init__(self) -> None:
        self._lost_at: dict[str, float] = {}

    def lose(self, peer: str, now: float) -> None:
        """A peer that was connected through the relay has vanished without a word."""
        self._lost_at[peer] = now

    def regain(self, peer: str) -> None:
        self._lost_at.pop(peer, None)

    def should_wait(self, contact: RelayContact | None, now: float) -> bool:
        """`contact` is None while this island is not registered."""
        self._lost_at = {peer: when for peer, when in self._lost_at.items() if _may_return(when, contact, now)}
        return bool(self._lost_at)


def _may_return(lost_at: float, contact: RelayContact | None, now: float) -> bool:
    if now >= lost_at + MAX_WAIT_S:
        return False
    if contact is None:
        return True
    if contact.registered_at > lost_at:
        return now < contact.registered_at + REJOIN_S
    return contact.heard_at <= lost_at + _IN_FLIGHT_S
