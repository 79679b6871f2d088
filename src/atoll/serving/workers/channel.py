"""The messages between two serving processes, and a channel on which they may carry a tensor.

A message with a `shape` is followed by that tensor's fp32 values. A change here raises the handshake's `VERSION`.
"""

import math
import os
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Annotated, Any, TypeVar

import msgspec
import torch
from msgspec import Meta
from torch import Tensor

from atoll.core.errors import PeerLost, ProtocolError, describe
from atoll.net.transport.channel import Channel, PeerLeft, WireProtocol
from atoll.serving.messages import (
    Cancel,
    EngineMessage,
    EngineReport,
    FollowTrainer,
    Request,
    SetAdapter,
    SwapWeights,
    WeightChange,
)
from atoll.serving.runner.batch import SequenceSpan

M = TypeVar("M", bound=EngineMessage)
_SPIN_S = 0.001
_MAX_MESSAGE_BYTES = 2**32 - 1
_MAX_TENSOR_VALUES = 2**32
_Shape = Annotated[list[Annotated[int, Meta(gt=0)]], Meta(max_length=8)]


class Ready(EngineMessage, frozen=True):
    """A worker has loaded its part of the model."""

    size: Annotated[int, Meta(ge=0)]
    """The blocks of KV cache that a rank has room for, or a replica's context length."""
    prefill_only: bool = False
    name: Annotated[str, Meta(max_length=64)] = ""
    max_running: Annotated[int, Meta(ge=0)] = 0
    gpu: str | None = None
    """The `gpu_id` of a rank that the leader has started."""


class AllocateKVCache(EngineMessage, frozen=True):
    num_blocks: int


class ForwardStep(EngineMessage, frozen=True):
    """Hidden states for a rank to take through its layers."""

    spans: list[SequenceSpan]
    shape: _Shape


class PartialSum(EngineMessage, frozen=True):
    """A rank's term of an all-reduce, or the total."""

    shape: _Shape


class StepDone(EngineMessage, frozen=True):
    """The hidden states after a rank's last layer."""

    shape: _Shape


class KVBlocks(EngineMessage, frozen=True):
    """Blocks for a rank to write into its KV cache."""

    block_ids: list[int]
    content: bytes


class RoutedTokens(EngineMessage, frozen=True):
    """Tokens for the experts of one decoder block. The response is a `PartialSum`."""

    block: int
    shape: _Shape


class WeightChunk(EngineMessage, frozen=True):
    """A whole tensor from a trainer."""

    name: str
    shape: _Shape


class ConnectGpus(EngineMessage, frozen=True):
    """Tells a local rank to form a `GpuGroup` with the others of its stage."""

    store_path: str


class BroadcastStep(EngineMessage, frozen=True):
    """A `ForwardStep` whose hidden states come through the `GpuGroup`."""

    spans: list[SequenceSpan]
    size: _Shape


class BroadcastWeight(EngineMessage, frozen=True):
    """A `WeightChunk` whose tensor comes through the `GpuGroup`."""

    name: str
    size: _Shape


class Ping(EngineMessage, frozen=True):
    pass


_RANK_MESSAGES = AllocateKVCache | ForwardStep | PartialSum | StepDone | KVBlocks | RoutedTokens | WeightChunk
_GPU_MESSAGES = ConnectGpus | BroadcastStep | BroadcastWeight
_REPLICA_MESSAGES = Request | Cancel | SetAdapter | FollowTrainer | WeightChange | SwapWeights | EngineReport
_DECODER = msgspec.msgpack.Decoder(Ready | Ping | _RANK_MESSAGES | _GPU_MESSAGES | _REPLICA_MESSAGES)


class Dismissed(PeerLost):
    """The other end has stopped on purpose."""


class WorkerChannel:
    """Any thread may send, by default without waiting. One receives, and gets `PeerLost` if the other end is gone."""

    def __init__(
        self,
        channel: Channel,
        name: str,
        timeout_s: float,
        on_silent: Callable[[], None] | None = None,
        decoder: msgspec.msgpack.Decoder[Any] | None = None,
    ) -> None:
        """`channel` has carried the `JoinQuery` and the `FileOffer`. From here on it carries the messages above.

        A pool has messages of its own, and gives their `decoder`.
        """
        self.name = name
        self._channel = channel
        self._on_silent = on_silent
        self._received: SimpleQueue[tuple[Any, Tensor | None] | PeerLost] | None = None
        channel.protocol = WireProtocol(channel.protocol.verb, decoder or _DECODER, _MAX_MESSAGE_BYTES)
        channel.start_heartbeats(min(timeout_s / 5, 1.0), timeout_s)

    def send(self, message: EngineMessage, tensor: Tensor | None = None) -> None:
        if tensor is None:
            self._channel.post(message)
        else:
            self._channel.post(message, _bytes_of(tensor.detach().to("cpu", torch.float32).contiguous()))

    def send_behind(self, message: EngineMessage) -> None:
        """Sends with low priority. Such messages keep their own order, and let all others go first."""
        self._channel.post_low_priority(message)

    def send_and_wait(self, message: EngineMessage) -> None:
        """Returns once the kernel has taken the message, so nothing piles up in memory."""
        try:
            self._channel.send(message)
        except OSError:
            self.close()  # The receiving thread reports the loss.

    def send_all(self, *messages: EngineMessage) -> None:
        for message in messages:
            self.send(message)

    def receive_in_background(self, on_lost: Callable[[PeerLost], None]) -> None:
        """From now on a thread reads ahead, so that a loss is noticed while the caller is blocked elsewhere."""
        received = self._received = SimpleQueue()

        def read_ahead() -> None:
            try:
                while True:
                    received.put(self._read())
            except PeerLost as error:
                received.put(error)
                on_lost(error)

        threading.Thread(target=read_ahead, name="atoll-read-ahead", daemon=True).start()

    def receive(self) -> tuple[Any, Tensor | None]:
        if self._received is None:
            return self._read()
        received = self._received.get()
        if isinstance(received, PeerLost):
            self._received.put(received)  # For the next call.
            raise received
        return received

    def fail(self, error: PeerLost) -> None:
        """Closes a channel that receives in the background. `receive` raises `error` after what has arrived."""
        assert self._received is not None
        self._received.put(error)
        self.close()

    def expect(self, message_type: type[M]) -> M:
        return self._expected(message_type)[0]

    def expect_tensor(self, message_type: type[EngineMessage], like: Tensor) -> Tensor:
        """Spins before it blocks, since waking from a sleep would take longer than a decode step's sublayer."""
        spin_until = time.perf_counter() + _SPIN_S
        while not self._channel.stream.wait_readable(0) and time.perf_counter() < spin_until:
            os.sched_yield()
        message, tensor = self._expected(message_type)
        if tensor is None or tensor.shape != like.shape:
            raise self.out_of_turn(message)
        return tensor.to(like.device)

    def out_of_turn(self, message: EngineMessage) -> PeerLost:
        self.close()
        return PeerLost(f"Lost {self.name}: it sent {type(message).__name__} out of turn.")

    def dismiss(self) -> None:
        """Tell the worker not to reconnect, and close."""
        self._channel.say_goodbye("has stopped")

    def close(self) -> None:
        """It wakes a thread that is receiving."""
        self._channel.close()

    def _read(self) -> tuple[Any, Tensor | None]:
        try:
            message = self._channel.receive()
            tensor = self._receive_tensor(message.shape) if hasattr(message, "shape") else None
            return message, tensor
        except PeerLeft:
            raise Dismissed(f"Lost {self.name}: it has stopped.") from None
        except TimeoutError:
            if self._on_silent:
                self._on_silent()
            cause = f"it was silent for {self._channel.timeout_s:g} s"
        except (OSError, ProtocolError) as error:
            cause = describe(error)
        self.close()
        raise PeerLost(f"Lost {self.name}: {cause}.")

    def _expected(self, message_type: type[M]) -> tuple[M, Tensor | None]:
        message, tensor = self.receive()
        if not isinstance(message, message_type):
            raise self.out_of_turn(message)
        return message, tensor

    def _receive_tensor(self, shape: list[int]) -> Tensor:
        try:
            if math.prod(shape) > _MAX_TENSOR_VALUES:
                raise MemoryError
            tensor = torch.empty(shape)
        except (MemoryError, RuntimeError):
            raise ProtocolError(f"it announced a tensor of shape {shape}, which is too large") from None
        self._channel.read_raw(_bytes_of(tensor))
        return tensor


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.numpy().data.cast("B")
