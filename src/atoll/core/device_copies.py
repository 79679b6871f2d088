"""Copies of flat tensors between the host or its files and a device.

On CUDA they go through pinned buffers on a stream of their own, so that they overlap compute. Elsewhere they block.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.core.device import device_kind, side_thread

_BUFFER_BYTES = 16 << 20
_NUM_BUFFERS = 2
"""The host works on one while the other is in flight."""
PINNED_BYTES = _NUM_BUFFERS * _BUFFER_BYTES
"""The host memory of one copier."""


class CopyOrder:
    """The copies in its `with` block come after the compute that was queued when it was made. Any thread may enter it.

    Blocking copies are in order by themselves.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def join(self) -> None:
        """Compute that is queued from now on comes after those copies. The host does not wait."""


class Copier:
    """Blocking copies. One thread at a time may use a copier, and only within one of its `order`s."""

    def order(self) -> CopyOrder:
        return CopyOrder()

    def upload(self, target: Tensor, source: Tensor, dtype: torch.dtype | None = None) -> None:
        """`source` may change once this returns. Its values may be rounded to `dtype` on their way."""
        mapped.copy(target, source)

    def filling(self, target: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yield host tensors for the caller to fill. Each becomes the part of `target` at the offset beside it."""
        if target.is_cpu:
            yield 0, target
            return
        for start, chunk in _chunks(target, target.dtype):
            on_host = torch.empty_like(chunk, device="cpu")
            yield start, on_host
            chunk.copy_(on_host)

    def download(self, source: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yield the parts of `source` on the host, with their offsets. Each is valid until the next is asked for."""
        if source.is_cpu:
            yield 0, source
            return
        for start, chunk in _chunks(source, source.dtype):
            yield start, chunk.cpu()

    def download_into(self, target: Tensor, source: Tensor) -> None:
        if source.device == target.device or source.is_cpu:
            mapped.copy(target, source)
            return
        for start, chunk in self.download(source):
            mapped.copy(target[start : start + len(chunk)], chunk)


class _StreamOrder(CopyOrder):
    def __init__(self, stream: torch.Stream) -> None:
        self._stream = stream
        self._compute_stream = torch.accelerator.current_stream(stream.device)
        self._computed = self._compute_stream.record_event()

    def __enter__(self) -> Self:
        self._stream.wait_event(self._computed)
        return self

    def __exit__(self, *_: object) -> None:
        self._copied = self._stream.record_event()

    def join(self) -> None:
        self._compute_stream.wait_event(self._copied)


@dataclass
class _PinnedBuffer:
    memory: Tensor
    last_copy: torch.Event | None = None

    def wait(self) -> None:
        if self.last_copy is not None:
            self.last_copy.synchronize()
            self.last_copy = None

    def view(self, count: int, dtype: torch.dtype) -> Tensor:
        return self.memory.view(dtype)[:count]


class _PinnedCopier(Copier):
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.Stream(device)
        self._buffers: deque[_PinnedBuffer] = deque()

    def order(self) -> CopyOrder:
        return _StreamOrder(self._stream)

    def upload(self, target: Tensor, source: Tensor, dtype: torch.dtype | None = None) -> None:
        if not source.is_cpu:
            target.copy_(source)
            return
        # A file is read many times faster as it is than through a conversion.
        is_rounded = dtype is not None and dtype.itemsize < source.itemsize and not mapped.is_mapped(source)
        for start, on_host in self._filling(target, dtype if dtype and is_rounded else source.dtype):
            mapped.copy(on_host, source[start : start + len(on_host)])

    def filling(self, target: Tensor) -> Iterator[tuple[int, Tensor]]:
        return self._filling(target, target.dtype)

    def download(self, source: Tensor) -> Iterator[tuple[int, Tensor]]:
        in_flight: deque[tuple[_PinnedBuffer, int, Tensor]] = deque()

        def oldest() -> tuple[int, Tensor]:
            buffer, start, on_host = in_flight.popleft()
            buffer.wait()
            return start, on_host

        for start, chunk in _chunks(source, source.dtype):
            buffer = self._free_buffer()
            on_host = buffer.view(len(chunk), chunk.dtype)
            with self._stream:
                on_host.copy_(chunk, non_blocking=True)
            buffer.last_copy = self._stream.record_event()
            in_flight.append((buffer, start, on_host))
            if len(in_flight) == _NUM_BUFFERS:
                yield oldest()
        while in_flight:
            yield oldest()

    def _filling(self, target: Tensor, dtype: torch.dtype) -> Iterator[tuple[int, Tensor]]:
        for start, chunk in _chunks(target, dtype):
            buffer = self._free_buffer()
            on_host = buffer.view(len(chunk), dtype)
            yield start, on_host
            with self._stream:
                if dtype == target.dtype:
                    chunk.copy_(on_host, non_blocking=True)
                else:
                    chunk.copy_(on_host.to(target.device, non_blocking=True))
            buffer.last_copy = self._stream.record_event()

    def _free_buffer(self) -> _PinnedBuffer:
        if len(self._buffers) < _NUM_BUFFERS:
            buffer = _PinnedBuffer(torch.empty(_BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True))
        else:
            buffer = self._buffers.popleft()
            buffer.wait()
        self._buffers.append(buffer)
        return buffer


def make_copier(device: torch.device) -> Copier:
    return _PinnedCopier(device) if device_kind(device) == "cuda" else Copier()


def _chunks(flat: Tensor, dtype: torch.dtype) -> Iterator[tuple[int, Tensor]]:
    """Parts that each fill a buffer in that type, with their offsets."""
    size = _BUFFER_BYTES // dtype.itemsize
    for start in range(0, len(flat), size):
        yield start, flat[start : start + size]


@dataclass(frozen=True)
class PendingCopies:
    """A task of a `CopyThread`."""

    future: Future[None]
    order: CopyOrder

    def settle(self) -> None:
        """Wait for the task to end, well or not. Compute that is queued from now on comes after its copies."""
        wait([self.future])
        self.order.join()

    def wait(self) -> None:
        """As `settle`, and raise the task's error."""
        self.settle()
        self.future.result()


class CopyThread:
    """Runs tasks that use its `copier`, beside compute and in the order of their submission."""

    def __init__(self, name: str, device: torch.device, num_threads: int = 1) -> None:
        """`num_threads` is for the tasks' arithmetic on the host."""
        self.copier = make_copier(device)
        self._thread = side_thread(name, device, num_threads)

    def submit(self, task: Callable[[], None]) -> PendingCopies:
        """The task's copies come after the compute that has been queued so far."""
        order = self.copier.order()

        def run() -> None:
            with order:
                task()

        return PendingCopies(self._thread.submit(run), order)
