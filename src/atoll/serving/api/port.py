"""One port for HTTP or HTTPS clients and for workers, which a connection's first bytes tell apart."""

import asyncio
import select
import socket
import ssl
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import NoReturn

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from atoll.core.errors import UserError
from atoll.net.transport.handshake import opens_a_channel

_IDLE_S = 75
_ACCEPT_RETRY_S = 0.1
_TLS_CLOSE_S = 2.0
_PEEK_BYTES = 1 << 17
"""More than the longest TLS record that a header can announce."""
_PEEK_RETRY_S = 0.05
_READABLE_POLL_S = 0.01


def tls_context(certfile: str | None, keyfile: str | None) -> ssl.SSLContext | None:
    """For --ssl-certfile and --ssl-keyfile. None means plain HTTP."""
    if not certfile:
        if keyfile:
            raise UserError("--ssl-keyfile needs its certificate. Add --ssl-certfile.")
        return None
    for option, path in (("--ssl-certfile", certfile), ("--ssl-keyfile", keyfile or certfile)):
        try:
            Path(path).open("rb").close()
        except OSError as error:
            raise UserError(f"Cannot read {option} {path}: {error.strerror}. Give it a PEM file.") from None

    def refuse_password() -> NoReturn:
        raise UserError(f"The private key in {keyfile or certfile} has a password. Remove that with `openssl pkey`.")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certfile, keyfile, refuse_password)
    except ssl.SSLError as error:
        files = f"{certfile} and {keyfile}" if keyfile else certfile
        cause = f" ({error.reason.lower().replace('_', ' ')})" if error.reason else ""
        raise UserError(
            f"Cannot serve HTTPS with {files}{cause}. "
            "--ssl-certfile takes a PEM certificate, and --ssl-keyfile the PEM private key that belongs to it."
        ) from None
    return context


class SharedPortServer(uvicorn.Server):
    """It accepts connections itself, since uvicorn would begin TLS before a worker's first bytes could be seen."""

    def __init__(
        self,
        app: FastAPI,
        listener: socket.socket,
        tls: ssl.SSLContext | None,
        take_worker: Callable[[socket.socket, str], None],
    ) -> None:
        """`take_worker` gets a worker's socket, from which nothing has been read, and its host. It must not block."""
        super().__init__(uvicorn.Config(app, log_level="error", lifespan="off", ws="none", timeout_keep_alive=_IDLE_S))
        self._listener = listener
        self._tls = tls
        self._take_worker = take_worker
        self._accept_tasks: set[asyncio.Task[None]] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        self._listener.setblocking(False)
        self._spawn(self._accept())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self._accept_tasks:
            task.cancel()
        await asyncio.gather(*self._accept_tasks, return_exceptions=True)
        if self._tls:
            self._spawn(self._forget_closed_connections())
        await super().shutdown([self._listener])

    async def _forget_closed_connections(self) -> None:
        """An idle client never answers TLS's close_notify, for which asyncio would wait half a minute."""
        connections = self.server_state.connections
        while connections:
            closed = [connection for connection in connections if connection.transport.is_closing()]
            await asyncio.sleep(_TLS_CLOSE_S if closed else _ACCEPT_RETRY_S)
            connections.difference_update(closed)

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._accept_tasks.add(task)
        task.add_done_callback(self._accept_tasks.discard)

    async def _accept(self) -> None:
        while True:
            await _readable(self._listener)
            try:
                while True:
                    sock, peer = self._listener.accept()
                    self._spawn(self._dispatch(sock, peer[0]))
            except BlockingIOError:
                pass
            except OSError:
                await asyncio.sleep(_ACCEPT_RETRY_S)  # The process is out of descriptors, which passes.

    async def _dispatch(self, sock: socket.socket, host: str) -> None:
        with sock:
            try:
                sock.setblocking(False)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                async with asyncio.timeout(_IDLE_S):
                    is_worker = await _is_worker(sock)
                if is_worker:
                    self._take_worker(socket.socket(fileno=sock.detach()), host)
                else:
                    client = socket.socket(fileno=sock.detach())
                    await asyncio.get_running_loop().connect_accepted_socket(self._protocol, client, ssl=self._tls)
            except OSError:
                pass  # The caller left, stayed silent or failed the TLS handshake.

    def _protocol(self) -> asyncio.Protocol:
        return H11Protocol(self.config, self.server_state, self.lifespan.state)


async def _is_worker(sock: socket.socket) -> bool:
    await _readable(sock)
    while (answer := opens_a_channel(sock.recv(_PEEK_BYTES, socket.MSG_PEEK))) is None:
        await asyncio.sleep(_PEEK_RETRY_S)  # The socket stays readable, since nothing is taken from it.
    return answer


async def _readable(sock: socket.socket) -> None:
    if sys.platform == "win32":
        # Its default event loop has no `add_reader`, and the one that has it fails beyond 512 connections.
        while not select.select([sock], [], [], 0)[0]:
            await asyncio.sleep(_READABLE_POLL_S)
        return
    loop = asyncio.get_running_loop()
    is_readable = asyncio.Event()
    loop.add_reader(sock, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(sock)
