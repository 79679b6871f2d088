"""Every connection starts with both ends proving the token, without sending it.

    listener: MAGIC, nonce
    caller:   version, nonce, proof
    listener: version, proof (or zeros, if the caller's proof was wrong)

The caller goes first, so a stranger who connects gets nothing to test guesses against. This exchange is the same
in every version of the protocol, so that two versions can tell each other apart.
"""

import hmac
import secrets
import socket
import threading
import time
from collections.abc import Callable
from functools import lru_cache

from atoll.core.errors import ProtocolError, UserError
from atoll.net import address as addresses
from atoll.net.messages import VERSION, Message
from atoll.net.wire import Connection, describe, hang_up

MAGIC = b"atoll\r\n\0"
HANDSHAKE_S = 30.0
MAX_STRANGERS = 64
"""Connections that may be in the handshake at once. Later ones wait in the kernel's queue."""

OnEvent = Callable[..., None]
"""Called as `on_event(kind, message, **details)`, from any thread."""


def _proof(token: str | None, role: bytes, transcript: bytes) -> bytes:
    return hmac.digest((token or "").encode(errors="surrogateescape"), role + transcript, "sha256")


def dial(
    address: str,
    token: str | None,
    connect_s: float = 10.0,
    answer_s: float = HANDSHAKE_S,
    version: int = VERSION,
    knock: bytes = b"",
) -> Connection:
    """A connection to an island that has proved the token. Raises `OSError` if there is no answer.

    The `knock` is for a port that also speaks another protocol.
    """
    connection = Connection(socket.create_connection(addresses.split(address, "--join"), connect_s))
    deadline = time.monotonic() + answer_s
    try:
        connection.socket.sendall(knock)
        if connection.read(len(MAGIC), deadline) != MAGIC:
            raise UserError(f"What answers at {address} is not an atoll run. Check the address given to --join.")
        challenge = connection.read(32, deadline)
        hello = version.to_bytes(4) + secrets.token_bytes(32)
        connection.socket.sendall(hello + _proof(token, b"caller", challenge + hello))
        theirs, proof = connection.read(4, deadline), connection.read(32, deadline)
        if not hmac.compare_digest(proof, _proof(token, b"listener", challenge + hello + theirs)):
            problem = "has another token" if token else "needs a token"
            raise UserError(f"The run at {address} {problem}. Set ATOLL_TOKEN to the same value on both machines.")
        if int.from_bytes(theirs) != version:
            raise UserError(
                f"The run at {address} speaks protocol version {int.from_bytes(theirs)}, and this machine speaks "
                f"version {version}. Install the same release of atoll on both."
            )
    except BaseException:
        connection.close()
        raise
    return connection


class Gate:
    """A listening port. `serve` gets each connection that proves the token, on its own thread, and must close it."""

    def __init__(
        self,
        listener: socket.socket | None,
        token: str | None,
        serve: Callable[[Connection, Message], None],
        report: OnEvent,
    ) -> None:
        self._listener, self._token, self._serve, self._report = listener, token, serve, report
        self._strangers = threading.Semaphore(MAX_STRANGERS)
        self._closed = threading.Event()
        # A caller that keeps trying must not fill the log.
        self._refused = lru_cache(maxsize=1024)(self._report_refusal)
        if listener:
            threading.Thread(target=self._accept, args=(listener,), name="atoll-gate", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        if self._listener:
            hang_up(self._listener)
            self._listener.close()

    def take(self, sock: socket.socket, peer: str) -> None:
        """A connection that was accepted elsewhere."""
        if self._strangers.acquire(blocking=False):
            threading.Thread(target=self._admit, args=(sock, peer), name="atoll-peer", daemon=True).start()
        else:
            sock.close()

    def _accept(self, listener: socket.socket) -> None:
        while self._strangers.acquire() and not self._closed.is_set():
            try:
                sock, peer = listener.accept()
            except OSError:
                self._strangers.release()
                self._closed.wait(0.1)  # Unless we are closed, we ran out of descriptors, which passes.
            else:
                threading.Thread(target=self._admit, args=(sock, peer[0]), name="atoll-peer", daemon=True).start()

    def _admit(self, sock: socket.socket, peer: str) -> None:
        try:
            connection = Connection(sock)
            self._challenge(connection)
            purpose = connection.receive(HANDSHAKE_S)
        except (OSError, ProtocolError) as error:
            if isinstance(error, ProtocolError):
                self._refused(peer, describe(error))
            sock.close()
            return
        finally:
            self._strangers.release()
        self._serve(connection, purpose)

    def _report_refusal(self, peer: str, cause: str) -> None:
        self._report("refused", f"Refused a connection from {peer}: {cause}.", address=peer)

    def _challenge(self, connection: Connection) -> None:
        deadline = time.monotonic() + HANDSHAKE_S
        challenge, ours = secrets.token_bytes(32), VERSION.to_bytes(4)
        connection.socket.sendall(MAGIC + challenge)
        hello, proof = connection.read(36, deadline), connection.read(32, deadline)
        if not hmac.compare_digest(proof, _proof(self._token, b"caller", challenge + hello)):
            connection.socket.sendall(bytes(36))
            raise ProtocolError("it has the wrong token")
        connection.socket.sendall(ours + _proof(self._token, b"listener", challenge + hello + ours))
        if hello[:4] != ours:
            raise ProtocolError(f"it speaks protocol version {int.from_bytes(hello[:4])}, and this run {VERSION}")
