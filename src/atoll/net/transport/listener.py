"""A listening port, which hands on only the connections that prove the token."""

import socket
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from atoll.core.errors import ProtocolError, describe
from atoll.net.transport import handshake
from atoll.net.transport.certificate import new_identity
from atoll.net.transport.channel import Channel, WireProtocol
from atoll.net.transport.sockets import hang_up

MAX_HANDSHAKES = 64
"""Connections that may be in the handshake at once. Later ones wait in the kernel's queue."""

OnEvent = Callable[..., None]
"""Called as `on_event(kind, message, **details)`, from any thread."""


class Listener:
    """`serve` gets each new channel with its first message, on a thread of its own, and must close the channel."""

    def __init__(
        self,
        port: socket.socket | None,
        token: str,
        protocol: WireProtocol,
        serve: Callable[[Channel, Any], None],
        report: OnEvent,
    ) -> None:
        """With no `port`, connections come through `take` alone."""
        self._port = port
        self._token = token
        self._protocol = protocol
        self._serve = serve
        self._report = report
        self._identity = new_identity()
        self._handshakes = threading.Semaphore(MAX_HANDSHAKES)
        self._closed = threading.Event()
        # A caller that keeps trying must not fill the log.
        self._report_once = lru_cache(maxsize=1024)(self._report_refusal)
        if port:
            threading.Thread(target=self._accept, args=(port,), name="atoll-listener", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        if self._port:
            hang_up(self._port)
            self._port.close()

    def take(self, sock: socket.socket, host: str) -> None:
        """Admit a connection that was accepted elsewhere, and from which nothing has been read."""
        if self._handshakes.acquire(blocking=False):
            self._start_admitting(sock, host)
        else:
            sock.close()

    def _accept(self, port: socket.socket) -> None:
        while self._handshakes.acquire() and not self._closed.is_set():
            try:
                sock, address = port.accept()
            except OSError:
                self._handshakes.release()
                self._closed.wait(0.1)  # Unless we are closed, we ran out of descriptors, which passes.
            else:
                self._start_admitting(sock, address[0])

    def _start_admitting(self, sock: socket.socket, host: str) -> None:
        threading.Thread(target=self._admit, args=(sock, host), name="atoll-peer", daemon=True).start()

    def _admit(self, sock: socket.socket, host: str) -> None:
        try:
            channel = handshake.answer(sock, self._identity, self._token, self._protocol)
            first_message = channel.receive(handshake.HANDSHAKE_S)
        except (OSError, ProtocolError) as error:
            sock.close()
            if isinstance(error, ProtocolError):
                self._report_once(host, describe(error))
            return
        finally:
            self._handshakes.release()
        self._serve(channel, first_message)

    def _report_refusal(self, host: str, cause: str) -> None:
        self._report("refused", f"Refused a connection from {host}: {cause}.", address=host)
