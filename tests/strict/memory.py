"""Device tensors and the memory behind them.

A device tensor is a plain `torch.Tensor` on PrivateUse1, so views, `.data =`, `set_` and `swap_tensors` are torch's
own. Its storage has a pointer that faults when read, and an attribute `allocation` that holds the real CPU storage.
"""

import ctypes
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import torch

from strict.races import AccessLog, check_reuse
from strict.settings import NAME, change_hooks, settings

DEVICE_BIT = 1 << 62
"""Set in every device pointer."""
NO_MEMORY_BIT = 1 << 61
"""Set in the pointers of tensors that have only a shape."""
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_BLOCK_BYTES = 512
_MAX_POISONED_BYTES = 2**26
_MIN_SHAPE_ONLY_INTEGERS = 2**22
_DLPACK_EXTENSION_DEVICE = 12
_HOST_EXCLUDED_KEYS = (
    torch._C.DispatchKeySet(torch._C.DispatchKey.AutogradFunctionality)
    .add(torch._C.DispatchKey.ADInplaceOrView)
    .add(torch._C.DispatchKey.AutocastCPU)
)
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed


@dataclass
class Usage:
    """One device's bytes. As with CUDA's caching allocator, freed memory stays reserved until `empty_cache`."""

    allocated: int = 0
    reserved: int = 0
    peak_allocated: int = 0
    peak_reserved: int = 0

    def check_room(self, num_bytes, capacity):
        if num_bytes and self.allocated + num_bytes > capacity:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {num_bytes} bytes, with {self.allocated} of {capacity} in use."
            )

    def add(self, num_bytes, capacity):
        self.check_room(num_bytes, capacity)
        self.allocated += num_bytes
        if self.allocated > self.reserved:
            self.reserved = self.allocated
            self.peak_reserved = max(self.peak_reserved, self.reserved)
        self.peak_allocated = max(self.peak_allocated, self.allocated)

    def empty_cache(self):
        self.reserved = self.allocated

    def reset_peaks(self):
        self.peak_allocated = self.allocated
        self.peak_reserved = self.reserved


usage = defaultdict(Usage)
"""By device index."""


class Allocation:
    live: ClassVar[dict[int, int]] = {}
    """The bytes at each device address."""

    def __init__(self, tensor, stream):
        self.host = tensor.untyped_storage()
        self.has_memory = not tensor.is_meta
        self.index = stream.device_index
        self.accesses = AccessLog(stream)
        self.pool = stream.capture.adopt(self) if stream.capture else None
        self.address = 0
        self._charged = 0
        self._usage = usage[self.index]
        self._by_dtype = {tensor.dtype: tensor}

    def charge(self):
        """Count the host storage's present size, and return a device storage for it."""
        num_bytes = self.host.nbytes()
        rounded = -(-num_bytes // _BLOCK_BYTES) * _BLOCK_BYTES
        self._usage.add(rounded, settings().capacity)
        self._charged = rounded
        if num_bytes:
            address = self.host.data_ptr() if self.has_memory else (id(self) << 9) | NO_MEMORY_BIT
            self.address = address | DEVICE_BIT
            self.live[self.address] = num_bytes
        return torch._C._construct_storage_from_data_pointer(self.address, device_at(self.index), num_bytes)

    def release(self):
        self._usage.allocated -= self._charged
        self._charged = 0
        self.live.pop(self.address, None)
        self.address = 0
        if not self.pool:
            self.accesses.free()

    __del__ = release

    def alias(self, tensor):
        """A CPU tensor on the memory of `tensor`. It may be an inference tensor, so use it under `on_host()`."""
        base = self._by_dtype.get(tensor.dtype)
        if base is None:
            base = torch.empty(0, dtype=tensor.dtype, device=self.host.device).set_(self.host, 0, (0,), (1,))
            self._by_dtype[tensor.dtype] = base
        if not self.address and tensor.numel():
            raise RuntimeError("CUDA error: an illegal memory access was encountered. The storage was resized to 0.")
        return base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@cache
def device_at(index):
    return torch.device(NAME, index)


def is_on_device(tensor):
    return tensor.device.type == NAME


def allocation_of(tensor):
    return tensor.untyped_storage().allocation


def on_host():
    """A context for arithmetic on CPU aliases, out of reach of autograd and of the CPU's autocast."""
    return torch._C._ExcludeDispatchKeyGuard(_HOST_EXCLUDED_KEYS)


def to_host(tensor):
    """An ordinary CPU tensor on the same memory. It waits for nothing and counts as nothing."""
    host = allocation_of(tensor).host
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=host.device)
        return alias.set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())


def to_device(host, stream):
    """A device tensor that takes over the memory of a CPU tensor."""
    if stream.freed_in_use:
        check_reuse(stream)
    allocation = Allocation(host, stream)
    storage = allocation.charge()
    storage.allocation = allocation
    tensor = _blank(stream.device_index, host.dtype, torch.is_inference_mode_enabled()).data
    return _set_storage(CPU_KEYS, tensor, storage, host.storage_offset(), host.shape, host.stride())


@cache
def _blank(index, dtype, _is_inference):
    """DLPack is the only way for Python to make a tensor on a device other than 0."""
    capsule = torch.utils.dlpack.to_dlpack(torch.empty(1, dtype=dtype, device="cpu"))
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    # A DLTensor starts with its data pointer, its device type and its device index.
    device_fields = (ctypes.c_int32 * 2).from_address(address + ctypes.sizeof(ctypes.c_void_p))
    device_fields[:] = _DLPACK_EXTENSION_DEVICE, index
    return torch.utils.dlpack.from_dlpack(capsule)


def uninitialized(like):
    """A host tensor with the layout of `like`, for a result that is not computed now."""
    min_elements = settings().shapes_only_from
    is_shapes_only = min_elements is not None
    if is_shapes_only and not like.is_floating_point():
        min_elements = max(min_elements, _MIN_SHAPE_ONLY_INTEGERS)
    device = "meta" if is_shapes_only and like.numel() >= min_elements else "cpu"
    host = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
    if is_shapes_only:
        fill_harmlessly(host)
    elif host.nbytes <= _MAX_POISONED_BYTES:
        poison(host)
    return host


def poison(host):
    """Fill a CPU tensor with values that spoil any result computed from them."""
    if host.is_floating_point() or host.is_complex():
        return host.fill_(torch.nan)
    return host.fill_(True if host.dtype == torch.bool else min(torch.iinfo(host.dtype).max, 2**63 - 1))


def fill_harmlessly(host):
    """With values that are finite, true and valid as indices."""
    return host.fill_(1 if host.is_floating_point() or host.dtype == torch.bool else 0)


def follow_resize(tensor, host):
    """Give a device tensor the layout that an op has given to its CPU alias."""
    storage = tensor.untyped_storage()
    if storage.nbytes() != storage.allocation.host.nbytes():
        follow_storage_resize(storage)
    _set_storage(CPU_KEYS, tensor, storage, host.storage_offset(), host.shape, host.stride())


def follow_storage_resize(storage):
    storage.allocation.release()
    # Two storages can swap pointers only if they are of one size, or if one is empty.
    storage._swap_data_ptr_(torch._C._construct_storage_from_data_pointer(0, storage.device, 0))
    storage._swap_data_ptr_(storage.allocation.charge())


def empty_caches():
    for device_usage in usage.values():
        device_usage.empty_cache()


def only_first_device_in_use():
    return not any(index and device_usage.allocated for index, device_usage in usage.items())


change_hooks.append(empty_caches)
