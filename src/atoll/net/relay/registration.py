"""A listener's standing connection to a relay, on which it learns of callers and of the run's other listeners."""

import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from atoll.core.errors import describe
from atoll.net.relay import client
from atoll.net.relay import protocol as p
from atoll.net.relay.client import RelayAddress
from atoll.net.relay.outage import RelayContact
from atoll.net.transport.listener import MAX_HANDSHAKES, OnEvent
from atoll.net.transport.sockets import hang_up
from atoll.net.waiting import start

_CONNECT_S = 5.0
_SILENCE_S = 5.0
"""How long the relay may send no heartbeat."""
_RETRY_S = 0.5
_MAX_PROBLEMS = 5

Take = Callable[[socket.socket, str], None]
"""Gets a caller's socket, from which nothing has been read, and where it comes from."""


class RelayRegistration:
    """It registers at once, and again whenever it has lost the relay. Callers wait until `deliver_to`."""

    def __init__(self, relay: str, token: str, verb: str, is_first: bool, report: OnEvent) -> None:
        self.address = RelayAddress(relay, secrets.token_hex(6))
        self.others: list[str] = []
        """The addresses of the other listeners that are registered with this token."""
        self.contact: RelayContact | None = None
        """None while this listener is not registered."""
        self._token = token
        self._verb = verb
        self._is_first = is_first
        self._report = report
        self._take: Take = lambda sock, _: sock.close()
        self._has_taker = threading.Event()
        self._has_registered = threading.Event()
        self._answering = threading.Semaphore(MAX_HANDSHAKES)
        self._sock: socket.socket | None = None
        self._closed = threading.Event()
        self._problems: set[str] = set()
        threading.Thread(target=self._keep_registered, name="atoll-registration", daemon=True).start()

    def deliver_to(self, take: Take) -> None:
        self._take = take
        self._has_taker.set()

    def wait(self, timeout_s: float) -> None:
        """Return once this listener has registered, or after the timeout."""
        self._has_registered.wait(timeout_s)

    def close(self) -> None:
        self._closed.set()
        self._has_taker.set()
        if sock := self._sock:
            hang_up(sock)

    def _keep_registered(self) -> None:
        assert self.address.listener
        request = p.Register(self.address.listener, self._is_first)
        while not self._closed.is_set():
            try:
                with client.send_request(self.address.relay, request, self._token, self._verb, _CONNECT_S) as sock:
                    self._sock = sock
                    self._listen(sock)
            except OSError as error:
                self._note_problem(describe(error))
            self.contact = None
            self.others = []
            self._closed.wait(_RETRY_S)

    def _listen(self, sock: socket.socket) -> None:
        sock.settimeout(_SILENCE_S)
        message: p.RelayMessage = p.expect(p.Listeners, client.receive(sock))
        registered_at = time.monotonic()
        self._problems.clear()
        self._has_registered.set()
        self._say("relay", f"Registered at the relay {self.address.relay}.")
        answered_at = registered_at
        while not self._closed.is_set():
            now = time.monotonic()
            self.contact = RelayContact(registered_at, now)
            match message:
                case p.Listeners(ids):
                    others = (other for other in ids if other != self.address.listener)
                    self.others = [str(RelayAddress(self.address.relay, other)) for other in others]
                case p.Incoming(ticket):
                    if self._answering.acquire(blocking=False):
                        start(partial(self._answer, ticket))
                case _:
                    p.expect(p.Heartbeat, message)
            if now - answered_at >= p.HEARTBEAT_S:
                answered_at = now
                sock.sendall(p.encode(p.Heartbeat()))
            message = client.receive(sock)

    def _answer(self, ticket: str) -> None:
        try:
            sock = client.connect(self.address.relay, p.Answer(ticket), self._token, self._verb, _CONNECT_S)
            self._has_taker.wait()
            self._take(sock, sock.origin)
        except OSError:
            pass  # The caller finds out, and tries again.
        finally:
            self._answering.release()

    def _note_problem(self, problem: str) -> None:
        """Says each problem once until the next registration."""
        if problem not in self._problems and len(self._problems) < _MAX_PROBLEMS and not self._closed.is_set():
            self._problems.add(problem)
            what = "Lost" if self.contact else "Cannot register at"
            self._say("warning", f"{what} the relay {self.address.relay}: {problem}. Trying again until it answers.")

    def _say(self, kind: str, message: str) -> None:
        with suppress(OSError):  # A full disk must not cut this machine off.
            self._report(kind, message, address=self.address.relay)
