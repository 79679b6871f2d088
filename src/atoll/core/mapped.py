"""Tensors that lie in files, so that a process can work through more of them than it may hold.

A page counts as this process's memory from when it is touched until `release`. Other tensors pass through unharmed.
"""

import ctypes
import errno
import io
import math
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

CHUNK_BYTES = 4 << 20
_HUGE_PAGE = 2 << 20
"""One page fault may also map its neighbors, within an aligned block of this size."""
_CACHE_LINE = 64
_MAX_IO_BYTES = 1 << 30
"""macOS refuses to read or write 2 GiB in one call."""
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
"""Without it, Linux refuses a private mapping that is larger than the machine's memory."""


class _Mapping(mmap.mmap):
    address: int
    descriptor: int | None = None
    """The descriptor of a scratch file. Other files are mapped privately, and have none."""


_by_storage: "weakref.WeakValueDictionary[int, _Mapping]" = weakref.WeakValueDictionary()


def scratch(num_values: int, dtype: torch.dtype, folder: Path) -> Tensor:
    """Flat zeros in a nameless file, which take neither memory nor disk until touched, and go with their last view."""
    if not num_values:
        return torch.empty(0, dtype=dtype, device="cpu")
    with tempfile.TemporaryFile(dir=folder) as file:
        file.truncate(num_values * dtype.itemsize)
        mapping = _Mapping(file.fileno(), 0)
        mapping.descriptor = os.dup(file.fileno())
    weakref.finalize(mapping, os.close, mapping.descriptor)
    return _as_tensor(mapping, dtype, 0)


def file_bytes(path: Path, start: int) -> Tensor:
    """A file from `start` on. Writes never reach it, and after one, `release` leaves all of it in memory.

    That rests on torch's count of versions, so nothing may write through `.data` or numpy.
    """
    with path.open("rb") as file:
        if sys.platform == "win32":
            mapping = _Mapping(file.fileno(), 0, access=mmap.ACCESS_COPY)
        else:
            mapping = _Mapping(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    if start == len(mapping):
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return _as_tensor(mapping, torch.uint8, start)


class MmapAllocator:
    """Many scratch tensors in few files, since each file takes descriptors."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._num_bytes = 0
        self._free = scratch(0, torch.uint8, folder)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        num_bytes = math.prod(shape) * dtype.itemsize
        padded = num_bytes + -num_bytes % _CACHE_LINE
        if padded > len(self._free):
            self._free = scratch(max(padded, self._num_bytes), torch.uint8, self._folder)
            self._num_bytes += len(self._free)
        taken = self._free[:num_bytes]
        self._free = self._free[padded:]
        return taken.view(dtype).view(tuple(shape))

    def put(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A copy in a scratch file, which takes no memory."""
        mapped = self.zeros(tensor.shape, dtype or tensor.dtype)
        copy(mapped, tensor)
        return mapped

    def clone(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A copy, which lies in a scratch file only if `tensor` is mapped."""
        return self.put(tensor, dtype) if is_mapped(tensor) else tensor.to(dtype or tensor.dtype, copy=True)


def is_mapped(tensor: Tensor) -> bool:
    return _mapping_of(tensor) is not None


def reserve(tensor: Tensor) -> None:
    """Allocate the disk behind a scratch tensor or view. A full disk is an OSError here, but a SIGBUS in a write."""
    mapping = _mapping_of(tensor)
    if mapping is not None and mapping.descriptor is not None and hasattr(os, "posix_fallocate"):
        os.posix_fallocate(mapping.descriptor, tensor.data_ptr() - mapping.address, _span_bytes(tensor))


def release(tensor: Tensor) -> None:
    """Take a mapped tensor or view out of this process's memory. Its values stay, and so do its neighbors'."""
    tensor = _memory_of(tensor)
    mapping = _mapping_of(tensor)
    if mapping is None or (mapping.descriptor is None and tensor._version):
        return
    start = tensor.data_ptr()
    stop = tensor.data_ptr() + _span_bytes(tensor)
    start = max(start - start % _HUGE_PAGE - mapping.address, 0)
    stop = min(stop + -stop % _HUGE_PAGE - mapping.address, len(mapping))
    if sys.platform == "win32":
        # On pages that are not locked, this takes them out of the process's working set.
        ctypes.windll.kernel32.VirtualUnlock(ctypes.c_void_p(mapping.address + start), ctypes.c_size_t(stop - start))
    else:
        mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)


@torch.no_grad()
def copy(target: Tensor, source: Tensor) -> None:
    """`target.copy_(source)`, which holds only a few MB of a mapped tensor at a time, and reserves as it goes."""
    if _copy_by_file_io(target, source):
        torch.autograd.graph.increment_version(target)
        return
    for target_chunk, source_chunk in chunks(target, source.expand_as(target)):
        reserve(target_chunk)
        target_chunk.copy_(source_chunk)


def _copy_by_file_io(target: Tensor, source: Tensor) -> bool:
    """Copy between a scratch file and plain memory, if that is what these are. It is many times faster than paging."""
    if sys.platform == "win32":
        return False  # It does not promise that a file's mappings and its reads and writes agree.
    if target.shape != source.shape or target.dtype != source.dtype:
        return False
    if not all(
        tensor.is_cpu and tensor.is_contiguous() and _memory_of(tensor) is tensor for tensor in (target, source)
    ):
        return False
    source_mapping = _mapping_of(source)
    target_mapping = _mapping_of(target)
    if source_mapping is not None and source_mapping.descriptor is not None and target_mapping is None:
        read_at(source_mapping.descriptor, target, source.data_ptr() - source_mapping.address)
        return True
    if target_mapping is not None and target_mapping.descriptor is not None and source_mapping is None:
        write_at(target_mapping.descriptor, source, target.data_ptr() - target_mapping.address)
        return True
    return False


def read_at(descriptor: int, target: Tensor, offset: int) -> None:
    """Fill a contiguous tensor from a file. On Windows it seeks, so only one thread may use the descriptor."""
    remaining = _bytes_of(target)
    while remaining:
        if sys.platform == "win32":
            os.lseek(descriptor, offset, os.SEEK_SET)
            count = io.FileIO(descriptor, closefd=False).readinto(remaining)
        else:
            count = os.preadv(descriptor, [remaining[:_MAX_IO_BYTES]], offset)
        if count == 0:
            raise OSError(errno.EIO, "A scratch file has been cut short")
        remaining = remaining[count:]
        offset += count


def write_at(descriptor: int, source: Tensor, offset: int) -> None:
    remaining = _bytes_of(source)
    while remaining:
        if sys.platform == "win32":
            os.lseek(descriptor, offset, os.SEEK_SET)
            count = os.write(descriptor, remaining)
        else:
            count = os.pwrite(descriptor, remaining[:_MAX_IO_BYTES], offset)
        remaining = remaining[count:]
        offset += count


def chunks(*tensors: Tensor) -> Iterator[Sequence[Tensor]]:
    """Matching views of tensors of one shape, small if any is mapped. Each is released when the next is asked for."""
    widest = max(filter(is_mapped, tensors), key=_span_bytes, default=None)
    if widest is not None and _span_bytes(widest) > CHUNK_BYTES:
        splittable = [dim for dim in range(widest.ndim) if widest.shape[dim] > 1]
        dim = max(splittable, key=widest.stride)
        for halves in zip(*(tensor.tensor_split(2, dim) for tensor in tensors), strict=True):
            yield from chunks(*halves)
        return
    try:
        yield tensors
    finally:
        for tensor in tensors:
            release(tensor)


def _bytes_of(tensor: Tensor) -> memoryview:
    # Not through numpy, after which torch would refuse to resize the storage.
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def _as_tensor(mapping: _Mapping, dtype: torch.dtype, start: int) -> Tensor:
    tensor = torch.frombuffer(mapping, dtype=dtype, offset=start)
    mapping.address = tensor.data_ptr() - start
    _by_storage[tensor.data_ptr()] = mapping
    return tensor


def _memory_of(tensor: Tensor) -> Tensor:
    """A quantized tensor's memory is its blocks."""
    return getattr(tensor, "blocks", tensor)


def _mapping_of(tensor: Tensor) -> _Mapping | None:
    tensor = _memory_of(tensor)
    return _by_storage.get(tensor.untyped_storage().data_ptr()) if tensor.is_cpu and tensor.numel() else None


def _span_bytes(tensor: Tensor) -> int:
    """Bytes from its first value to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize
