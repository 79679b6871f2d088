"""A stack of saved activations in a file. It is written behind the forward pass and read ahead of the backward pass."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from atoll.core.device_copies import CopyThread, PendingCopies
from atoll.core.mapped import read_at, write_at
from atoll.kernels.quantized.tensor import QuantizedTensor


@dataclass(eq=False)
class ActivationFrame:
    """Tensors that leave memory together. A storage that several of them share is written once."""

    device: torch.device
    """Tensors that lie elsewhere, such as the seeds of a GPU's attention, stay in memory."""
    resident_address: int
    """The address of a storage that stays in memory."""
    storages: list[Tensor] = field(default_factory=list)
    """As bytes. It is empty while they are on disk."""
    sizes: list[int] = field(default_factory=list)
    offset: int = 0
    """In the file."""

    def pack(self, tensor: Tensor) -> Any:
        if isinstance(tensor, QuantizedTensor):
            return tensor  # A weight, which is loaded again.
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
        if address == self.resident_address or tensor.device != self.device or not tensor.numel():
            return tensor.detach()
        addresses = [each.data_ptr() for each in self.storages]
        if address not in addresses:
            self.storages.append(tensor.new_empty(0, dtype=torch.uint8).set_(storage))
            addresses.append(address)
        geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        return addresses.index(address), tensor.new_empty(0), geometry

    def unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        index, like, geometry = packed
        return like.new_empty(0).set_(self.storages[index].untyped_storage(), *geometry)


class ActivationOffload:
    def __init__(self, folder: Path, reserved_bytes: int, weights: Tensor) -> None:
        """Views of `weights` are not offloaded, since the prefetcher loads them again for backward."""
        with tempfile.TemporaryFile(dir=folder) as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        if reserved_bytes and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._descriptor, 0, reserved_bytes)
        self._weights_address = weights.data_ptr()
        self._device = weights.device
        self._thread = CopyThread("atoll-activations", weights.device)
        self._stack: list[ActivationFrame] = []
        self._transfer: PendingCopies | None = None

    @contextmanager
    def pushing(self) -> Iterator[ActivationFrame]:
        """A new frame, which is written when the `with` block ends. What it packs must not change afterwards."""
        frame = ActivationFrame(self._device, self._weights_address)
        yield frame
        self._wait_for_transfer()
        if self._stack:
            frame.offset = self._stack[-1].offset + sum(self._stack[-1].sizes)
        frame.sizes = [len(storage) for storage in frame.storages]
        storages = frame.storages
        frame.storages = []
        self._stack.append(frame)
        self._transfer = self._thread.submit(partial(self._write, storages, frame.offset))

    @contextmanager
    def popping(self) -> Iterator[ActivationFrame]:
        """The newest frame, which can be unpacked within the `with` block. The next one is read meanwhile."""
        frame = self._stack.pop()
        self._prefetch(frame)
        self._wait_for_transfer()
        if self._stack:
            self._prefetch(self._stack[-1])
        yield frame
        frame.storages = []

    def clear(self) -> None:
        if self._transfer:
            self._transfer.settle()
        self._stack = []
        self._transfer = None

    def _prefetch(self, frame: ActivationFrame) -> None:
        if not frame.storages:
            self._wait_for_transfer()
            frame.storages = [torch.empty(size, dtype=torch.uint8, device=self._device) for size in frame.sizes]
            self._transfer = self._thread.submit(partial(self._read, frame.storages, frame.offset))

    def _wait_for_transfer(self) -> None:
        transfer = self._transfer
        self._transfer = None
        if transfer:
            transfer.wait()

    def _write(self, storages: list[Tensor], offset: int) -> None:
        while storages:
            storage = storages.pop(0)  # Popped, so that each is freed once it is written.
            for start, chunk in self._thread.copier.download(storage):
                write_at(self._descriptor, chunk, offset + start)
            offset += len(storage)

    def _read(self, storages: list[Tensor], offset: int) -> None:
        for storage in storages:
            for start, chunk in self._thread.copier.filling(storage):
                read_at(self._descriptor, chunk, offset + start)
            offset += len(storage)
