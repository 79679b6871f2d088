"""The way into a probe, and telling a probe's callers and ports from those of a run."""

import socket
import time
from collections.abc import Callable, Sequence

from atoll.core.errors import ProtocolError, UserError
from atoll.diagnose.probe import protocol as p
from atoll.diagnose.probe.agent import CONNECT_S
from atoll.net import messages as m
from atoll.net.gate import Gate, OnEvent, dial
from atoll.net.wire import Connection, describe

RETRY_S = 20.0
"""How long the first island may take to start listening."""
ANSWER_S = 10.0


def open_port(
    listener: socket.socket, token: str | None, serve: Callable[[Connection, p.Note], None], report: OnEvent
) -> Gate:
    def sort(connection: Connection, purpose: m.Message) -> None:
        try:
            return serve(connection, p.unwrap(purpose))
        except ProtocolError:
            if isinstance(purpose, m.Enquiry):
                reason = "That address is `atoll probe`, not a run. Use `atoll probe --join`, or wait for it to end."
                connection.tell(m.Refusal(reason))
        except OSError:
            pass
        connection.close()

    return Gate(listener, token, sort, report)


def call_first(given: Sequence[str], token: str | None) -> tuple[Connection, str]:
    """A connection to whichever address answers, and that address."""
    deadline, errors = time.monotonic() + RETRY_S, dict[str, OSError]()
    while not errors or time.monotonic() < deadline:
        for address in given:
            try:
                return dial(address, token, CONNECT_S, ANSWER_S), address
            except OSError as error:
                errors[address] = error
        time.sleep(0.1)
    raise UserError(
        f"Cannot reach a probe at {given[0]}: {describe(errors[given[0]])}. Check that `atoll probe --listen` is "
        "running there, and that its firewall lets that port in."
    )


def enter(connection: Connection, address: str, join: p.Join) -> p.Welcome:
    try:
        answer = p.ask(connection, join, ANSWER_S)
    except (OSError, ProtocolError):
        # A run hangs up on a first message that it does not know, once it has loaded.
        raise UserError(
            f"What listens at {address} is atoll with the right token, but did not answer as a probe. It is probably "
            "a training run. Use `atoll train --join` for that, or start `atoll probe --listen` on another port."
        ) from None
    if isinstance(answer, p.Bye):
        raise UserError(answer.reason)
    return p.expect(p.Welcome, answer)
