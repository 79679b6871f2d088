"""How an island enters a probe."""

import time
from collections.abc import Sequence

from atoll.core.errors import PeerLost, UserError, describe
from atoll.net.transport.channel import Channel, PeerLeft
from atoll.net.transport.handshake import dial
from atoll.probe import protocol as p
from atoll.probe.agent import CONNECT_S

RETRY_S = 20.0
"""How long the first island may take to start listening."""
ANSWER_S = 10.0


def call_first(given: Sequence[str], token: str | None) -> tuple[Channel, str]:
    """A connection to whichever address answers, and that address."""
    deadline = time.monotonic() + RETRY_S
    errors = dict[str, OSError]()
    while not errors or time.monotonic() < deadline:
        for address in given:
            try:
                return dial(address, token, p.PROBING, CONNECT_S, ANSWER_S), address
            except OSError as error:
                errors[address] = error
        time.sleep(0.1)
    raise UserError(
        f"Cannot reach a probe at {given[0]}: {describe(errors[given[0]])}. Check that `atoll probe --listen` is "
        "running there, and that its firewall lets that port in."
    )


def enter(channel: Channel, address: str, join: p.Join) -> p.Welcome:
    try:
        return p.expect(p.Welcome, p.ask(channel, join, ANSWER_S))
    except PeerLeft as refusal:
        raise UserError(str(refusal)) from None
    except OSError as error:
        raise PeerLost(f"The probe at {address} did not answer: {describe(error)}.") from None
