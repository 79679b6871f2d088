"""The relay: it pairs connections that it has accepted, and copies bytes between them. It never opens one itself."""

import asyncio
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

from atoll.core.errors import describe
from atoll.net.relay import protocol as p
from atoll.net.relay.limits import HostUsage, RelayLimits
from atoll.net.transport.sockets import tune

SILENCE_S = 15.0
"""How long a registered machine may send no heartbeat."""
_DRAIN_S = 30.0
"""Once one direction has ended, how long the other may take to deliver what it holds."""
_ACCEPT_RETRY_S = 0.1


@dataclass
class _Client:
    sock: socket.socket
    usage: HostUsage

    async def send(self, message: p.RelayMessage) -> None:
        await asyncio.get_running_loop().sock_sendall(self.sock, p.encode(message))

    async def receive(self, timeout_s: float) -> p.RelayMessage:
        async with asyncio.timeout(timeout_s):
            return p.decode(await self._read(p.body_size(await self._read(p.HEADER_BYTES))))

    async def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            part = await asyncio.get_running_loop().sock_recv(self.sock, size - len(data))
            if not part:
                raise ConnectionError("the connection was closed")
            data += part
        return data


@dataclass
class _Registration:
    is_first: bool
    tickets: list[str] = field(default_factory=list)
    """The calls of which it has not been told yet."""
    has_news: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _PendingCall:
    answer: asyncio.Future[_Client] = field(default_factory=asyncio.Future)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class RelayServer:
    """It keeps nothing that outlasts a connection, so after a restart the machines only have to register again."""

    def __init__(self, limits: RelayLimits, say: Callable[[str], None]) -> None:
        self._limits = limits
        self._rooms: dict[bytes, dict[str, _Registration]] = {}
        self._calls: dict[tuple[bytes, str], _PendingCall] = {}
        """By room and ticket."""
        # A caller that keeps trying must not fill the log.
        self._say_once = lru_cache(maxsize=1024)(say)

    async def serve(self, listener: socket.socket) -> None:
        """Until it is cancelled."""
        listener.setblocking(False)
        async with asyncio.TaskGroup() as tasks:
            while True:
                try:
                    sock, (host, *_) = await asyncio.get_running_loop().sock_accept(listener)
                except OSError:
                    await asyncio.sleep(_ACCEPT_RETRY_S)  # The process is out of descriptors, which passes.
                    continue
                tasks.create_task(self._handle(sock, host))
                await asyncio.sleep(0)

    async def _handle(self, sock: socket.socket, host: str) -> None:
        with sock, suppress(OSError):
            try:
                usage = self._limits.admit(host, time.monotonic())
            except ConnectionRefusedError as refusal:
                self._say_once(f"Refused a connection from {host}: {refusal}.")
                sock.send(p.MAGIC + p.encode(p.Refused(str(refusal))))
                return
            client = _Client(sock, usage)
            try:
                tune(sock)
                await self._serve_request(client)
            except _Refusal as refusal:
                sock.send(p.encode(p.Refused(describe(refusal))))
            finally:
                self._limits.release(host)

    async def _serve_request(self, client: _Client) -> None:
        challenge = p.Challenge(secrets.token_bytes(p.NONCE_BYTES))
        await asyncio.get_running_loop().sock_sendall(client.sock, p.MAGIC + p.encode(challenge))
        signed = p.expect(p.SignedRequest, await client.receive(p.ANSWER_S))
        if not p.is_authentic(signed, challenge):
            raise _Refusal("the request to the relay has a wrong signature")
        match signed.request:
            case p.Register() as request:
                await self._register(client, signed.room, request)
            case p.Call(listener):
                await self._call(client, signed.room, listener)
            case p.Answer(ticket):
                call = self._calls.pop((signed.room, ticket), None)
                if not call or call.answer.done():
                    raise _Refusal("the caller has gone")
                call.answer.set_result(client)
                await call.ended.wait()

    async def _register(self, client: _Client, room_name: bytes, request: p.Register) -> None:
        room = self._rooms.setdefault(room_name, {})
        if len(room) >= p.MAX_LISTENERS and request.listener not in room:
            raise _Refusal(f"the relay takes at most {p.MAX_LISTENERS} islands with one token")
        registration = _Registration(request.is_first)
        room[request.listener] = registration
        _wake(room)
        try:
            with suppress(ExceptionGroup):  # Either half fails when the connection ends, and so ends the other.
                async with asyncio.TaskGroup() as halves:
                    halves.create_task(self._send_news(client, room, registration))
                    halves.create_task(self._receive_heartbeats(client))
        finally:
            if room.get(request.listener) is registration:
                del room[request.listener]
                _wake(room)
                if not room:
                    del self._rooms[room_name]

    async def _send_news(self, client: _Client, room: dict[str, _Registration], registration: _Registration) -> None:
        known: list[str] | None = None
        while True:
            registration.has_news.clear()
            if known != list(room):
                known = list(room)
                await client.send(p.Listeners(known))
            while registration.tickets:
                await client.send(p.Incoming(registration.tickets.pop(0)))
            try:
                async with asyncio.timeout(p.HEARTBEAT_S):
                    await registration.has_news.wait()
            except TimeoutError:
                await client.send(p.Heartbeat())

    async def _receive_heartbeats(self, client: _Client) -> None:
        while True:
            p.expect(p.Heartbeat, await client.receive(SILENCE_S))
            await asyncio.sleep(p.HEARTBEAT_S / 10)  # A client that sends them without pause gets no more time.

    async def _call(self, caller: _Client, room_name: bytes, listener: str | None) -> None:
        registration = _find(self._rooms.get(room_name, {}), listener)
        ticket = secrets.token_hex(12)
        call = _PendingCall()
        self._calls[room_name, ticket] = call
        registration.tickets.append(ticket)
        registration.has_news.set()
        try:
            await asyncio.wait([call.answer], timeout=p.ANSWER_S)
            if not call.answer.done():
                raise _Refusal("the machine that is registered at the relay does not answer")
            await self._forward(caller, call.answer.result())
        finally:
            self._calls.pop((room_name, ticket), None)
            with suppress(ValueError):
                registration.tickets.remove(ticket)
            call.ended.set()

    async def _forward(self, one: _Client, other: _Client) -> None:
        await one.send(p.Connected())
        await other.send(p.Connected())
        async with asyncio.TaskGroup() as tasks:
            directions = [tasks.create_task(self._copy(one, other)), tasks.create_task(self._copy(other, one))]
            await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait(directions, timeout=_DRAIN_S)
            for direction in directions:
                direction.cancel()

    async def _copy(self, source: _Client, target: _Client) -> None:
        loop = asyncio.get_running_loop()
        with suppress(OSError):
            while data := await loop.sock_recv(source.sock, self._limits.chunk_bytes):
                # Even a sleep of zero gives the other connections their turn.
                for bucket in (source.usage.sent_bytes, self._limits.sent_bytes):
                    await asyncio.sleep(bucket.reserve(len(data), time.monotonic()))
                await loop.sock_sendall(target.sock, data)
        with suppress(OSError):
            target.sock.shutdown(socket.SHUT_WR)


class _Refusal(Exception):
    """The client is told why."""


def _wake(room: dict[str, _Registration]) -> None:
    for registration in room.values():
        registration.has_news.set()


def _find(room: dict[str, _Registration], listener: str | None) -> _Registration:
    if listener:
        if listener not in room:
            raise _Refusal("that machine is no longer registered at the relay")
        return room[listener]
    if not room:
        raise _Refusal("no run of this command with this token is registered at the relay")
    first_machines = [registration for registration in room.values() if registration.is_first]
    if len(first_machines) > 1:
        raise _Refusal("several runs at the relay have this token, and each needs its own")
    return secrets.choice(first_machines or list(room.values()))
