"""Activations that wait in a file for backward: a stack, written behind forward and read ahead of backward."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from atoll.core.device import side_thread
from atoll.core.mapped import read_at, write_at


@dataclass(eq=False)
class ActivationFrame:
    """Tensors that leave memory together. Those that share a storage are written once."""

    exempt: int
    """The address of a storage that stays."""
    blobs: list[Tensor] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    start: int = 0

    def pack(self, tensor: Tensor) -> Any:
        storage = tensor.untyped_storage()
        if storage.data_ptr() == self.exempt or not tensor.numel():
            return tensor.detach()
        if storage.data_ptr() not in (addresses := [blob.data_ptr() for blob in self.blobs]):
            self.blobs.append(tensor.new_empty(0, dtype=torch.uint8).set_(storage))
            addresses.append(storage.data_ptr())
        geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        return addresses.index(storage.data_ptr()), tensor.new_empty(0), geometry

    def unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        index, like, geometry = packed
        return like.new_empty(0).set_(self.blobs[index].untyped_storage().to(device=like.device), *geometry)


class ActivationOffload:
    def __init__(self, folder: Path, reserved_bytes: int, arena: Tensor) -> None:
        """Views of the `arena` are weights, which come back by themselves."""
        with tempfile.TemporaryFile(dir=folder) as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        if reserved_bytes and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._descriptor, 0, reserved_bytes)
        self._exempt = arena.data_ptr()
        self._thread = side_thread("atoll-stash", arena.device)
        self._stack: list[ActivationFrame] = []
        self._moving: Future[None] | None = None

    @contextmanager
    def pushing(self) -> Iterator[ActivationFrame]:
        """What is packed in this block must not change afterwards."""
        yield (parcel := ActivationFrame(self._exempt))
        self._finish()
        parcel.start = self._stack[-1].start + sum(self._stack[-1].sizes) if self._stack else 0
        parcel.sizes = [len(blob) for blob in parcel.blobs]
        blobs = parcel.blobs
        parcel.blobs = []
        self._stack.append(parcel)
        self._moving = self._thread.submit(self._write, blobs, parcel.start)

    @contextmanager
    def popping(self) -> Iterator[ActivationFrame]:
        """The last parcel can be unpacked within this block."""
        parcel = self._stack.pop()
        self._ask(parcel)
        self._finish()
        if self._stack:
            self._ask(self._stack[-1])
        yield parcel
        parcel.blobs = []

    def clear(self) -> None:
        wait([self._moving] if self._moving else [])
        self._stack = []
        self._moving = None

    def _ask(self, parcel: ActivationFrame) -> None:
        if not parcel.blobs:
            self._finish()
            parcel.blobs = [torch.empty(size, dtype=torch.uint8, device="cpu") for size in parcel.sizes]
            self._moving = self._thread.submit(self._read, parcel.blobs, parcel.start)

    def _finish(self) -> None:
        moving = self._moving
        self._moving = None
        if moving:
            moving.result()

    def _write(self, blobs: list[Tensor], offset: int) -> None:
        while blobs:
            write_at(self._descriptor, blob := blobs.pop(0).cpu(), offset)
            offset += len(blob)

    def _read(self, blobs: list[Tensor], offset: int) -> None:
        for blob in blobs:
            read_at(self._descriptor, blob, offset)
            offset += len(blob)
