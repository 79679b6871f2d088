"""Messages and tensors between two serving processes that have proved the token. Both ends send heartbeats.

A frame is two lengths, a MessagePack message, and a tensor's fp32 values if the message gives a shape.
"""

import math
import os
import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec
import torch
from msgspec import Meta
from torch import Tensor

from atoll.core.errors import PeerLost
from atoll.net.wire import describe, hang_up, seconds_since_data
from atoll.serving.messages import Cancel, Change, Follow, Message, Report, Request, SetAdapter, Swap
from atoll.serving.model.batch import Span

M = TypeVar("M", bound=Message)
_AWAKE_S = 0.001
_LENGTHS = struct.Struct("<II")
_Shape = list[Annotated[int, Meta(gt=0)]]


class Beat(Message, frozen=True):
    pass


class Ready(Message, frozen=True):
    size: Annotated[int, Meta(ge=0)]
    """The pages that a rank has room for, or a replica's context."""
    prefills: bool = False
    name: Annotated[str, Meta(max_length=64)] = ""
    max_running: Annotated[int, Meta(ge=0)] = 0


class Open(Message, frozen=True):
    num_pages: int


class Step(Message, frozen=True):
    spans: list[Span]
    shape: _Shape


class Term(Message, frozen=True):
    """A rank's term of a sum, or the answer to it."""

    shape: _Shape


class Done(Message, frozen=True):
    shape: _Shape


class Pages(Message, frozen=True):
    """Of the cache."""

    numbers: list[int]
    content: bytes


class Routed(Message, frozen=True):
    """Tokens for a block's experts. A `Term` answers."""

    block: int
    shape: _Shape


class Weight(Message, frozen=True):
    """A whole tensor from a trainer."""

    name: str
    shape: _Shape


class Ping(Message, frozen=True):
    pass


class Bye(Message, frozen=True):
    pass


_ENCODER = msgspec.msgpack.Encoder()
_OF_RANKS = Open | Step | Term | Done | Pages | Routed | Weight
_OF_REPLICAS = Request | Cancel | SetAdapter | Follow | Change | Swap | Report
_DECODER = msgspec.msgpack.Decoder(Beat | Ready | Ping | Bye | _OF_RANKS | _OF_REPLICAS)


class Dismissed(PeerLost):
    """The other end has stopped on purpose."""


class Channel:
    """Any thread may send, and none waits for it. One receives, and gets `PeerLost` if the other end is gone."""

    def __init__(
        self, sock: socket.socket, name: str, timeout_s: float, on_silent: Callable[[], None] | None = None
    ) -> None:
        self.name, self._socket, self._timeout_s, self._on_silent = name, sock, timeout_s, on_silent
        sock.setblocking(False)
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(sock, select.POLLIN)
        self._writable.register(sock, select.POLLOUT)
        self._changed, self._backlog, self._is_closed = threading.Condition(), deque[memoryview](), False
        self._bulk: deque[memoryview] = deque()
        threading.Thread(target=self._write, name="atoll-channel", daemon=True).start()

    def send(self, message: Message, tensor: Tensor | None = None) -> None:
        frame = _frame(message, tensor)
        with self._changed:
            if not self._is_closed and (rest := frame if self._backlog else self._try_sending(frame)):
                self._backlog.append(rest)
                self._changed.notify()

    def send_behind(self, message: Message) -> None:
        """These keep their own order, and let all others go first."""
        frame = _frame(message, None)
        with self._changed:
            if not self._is_closed:
                self._bulk.append(frame)
                self._changed.notify()

    def send_all(self, *messages: Message) -> None:
        for message in messages:
            self.send(message)

    def receive(self) -> tuple[Any, Tensor | None]:
        try:
            while True:
                body_bytes, num_bytes = _LENGTHS.unpack(self._read(bytearray(_LENGTHS.size)))
                message = _DECODER.decode(self._read(torch.empty(body_bytes, dtype=torch.uint8).numpy().data))
                if num_bytes != 4 * math.prod(getattr(message, "shape", [0])):
                    raise ValueError("it sent a tensor of the wrong size")
                tensor = torch.empty(message.shape) if num_bytes else None
                if tensor is not None:
                    self._read(tensor.numpy().data.cast("B"))
                if isinstance(message, Bye):
                    raise Dismissed(f"Lost {self.name}: it has stopped.")
                if not isinstance(message, Beat):
                    return message, tensor
        except (OSError, ValueError, msgspec.DecodeError) as error:
            self.close()
            raise PeerLost(f"Lost {self.name}: {describe(error)}.") from None

    def expect(self, kind: type[M]) -> M:
        return self._expected(kind)[0]

    def expect_tensor(self, kind: type[Message], like: Tensor) -> Tensor:
        """It is due any moment, and waking from a sleep would take longer than a decode step's sublayer."""
        awake_until = time.perf_counter() + _AWAKE_S
        while not self._readable.poll(0) and time.perf_counter() < awake_until:
            os.sched_yield()
        message, tensor = self._expected(kind)
        if tensor is None or tensor.shape != like.shape:
            raise self.out_of_turn(message)
        return tensor.to(like.device)

    def out_of_turn(self, message: Message) -> PeerLost:
        self.close()
        return PeerLost(f"Lost {self.name}: it sent {type(message).__name__} out of turn.")

    def close(self) -> None:
        """It wakes a thread that is receiving. The descriptor goes with the last of them."""
        with self._changed:
            self._is_closed = True
            hang_up(self._socket)
            self._changed.notify()

    def _expected(self, kind: type[M]) -> tuple[M, Tensor | None]:
        message, tensor = self.receive()
        if not isinstance(message, kind):
            raise self.out_of_turn(message)
        return message, tensor

    def _read(self, into: Any) -> Any:
        left = memoryview(into)
        while left:
            try:
                if not (count := self._socket.recv_into(left)):
                    raise ConnectionError("the connection was closed")
                left = left[count:]
            except BlockingIOError:
                if (
                    not self._readable.poll(1000 * self._timeout_s)
                    and seconds_since_data(self._socket) > self._timeout_s / 2
                ):
                    if self._on_silent:
                        self._on_silent()
                    raise TimeoutError(f"it was silent for {self._timeout_s:g} s") from None
        return into

    def _try_sending(self, data: memoryview) -> memoryview:
        """What is left of it."""
        try:
            return data[self._socket.send(data) :]
        except BlockingIOError:
            return data
        except OSError:
            return data[:0]  # The receiving thread finds out, once it has read what came before.

    def _write(self) -> None:
        while not self._is_closed:
            with self._changed:
                beat_s = min(self._timeout_s / 5, 1.0)
                if not self._changed.wait_for(lambda: self._backlog or self._bulk or self._is_closed, beat_s):
                    self.send(Beat())
                elif (frames := self._backlog or self._bulk) and (rest := self._try_sending(frames.popleft())):
                    self._backlog.appendleft(rest)
            if self._backlog:
                self._writable.poll(1000)


def _frame(message: Message, tensor: Tensor | None) -> memoryview:
    values = b"" if tensor is None else tensor.detach().to("cpu", torch.float32).numpy().tobytes()
    _ENCODER.encode_into(message, frame := bytearray(_LENGTHS.size), _LENGTHS.size)
    _LENGTHS.pack_into(frame, 0, len(frame) - _LENGTHS.size, len(values))
    frame += values
    return memoryview(frame)
