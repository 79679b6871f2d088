"""Page-locked host memory. It is ordinary memory, and only the list of its addresses makes it pinned."""

import functools
import weakref

import torch
import torch.utils._device

from strict import memory, threads

_FACTORIES = ["empty", "empty_like", "empty_strided", "zeros", "zeros_like", "ones", "full", "tensor", "arange"]
_METHODS = ["new_empty", "new_zeros"]
_ALREADY_REGISTERED = 712
_NOT_REGISTERED = 713

_pinned_bytes = {}
"""By address."""


def is_pinned(tensor, device=None):
    if not tensor.is_cpu:
        return False
    address = tensor.untyped_storage().data_ptr()
    return address in _pinned_bytes or _is_registered(tensor.data_ptr())


def _is_registered(address):
    return any(start <= address < start + size for start, size in list(_pinned_bytes.items()))


def pin(tensor):
    """Mark the storage of a new CPU tensor as pinned."""
    if not tensor.is_cpu:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    threads.initialize()
    storage = tensor.untyped_storage()
    if storage.nbytes():
        _pinned_bytes[storage.data_ptr()] = storage.nbytes()
        weakref.finalize(storage, _pinned_bytes.pop, storage.data_ptr(), None).atexit = False
    return tensor


def pin_memory(tensor, device=None):
    return tensor if is_pinned(tensor) else pin(tensor.clone())


class Runtime:
    """What `torch.cuda.cudart()` has for memory that the caller has allocated. Its functions return error codes."""

    @staticmethod
    def cudaHostRegister(address, size, flags):
        threads.initialize()
        if _is_registered(address) or _is_registered(address + size - 1):
            return _ALREADY_REGISTERED
        _pinned_bytes[address] = size
        return 0

    @staticmethod
    def cudaHostUnregister(address):
        return 0 if _pinned_bytes.pop(address, None) else _NOT_REGISTERED


def _with_pin_memory_option(factory, name):
    @functools.wraps(factory)
    def make(*args, pin_memory=False, **kwargs):
        tensor = factory(*args, **kwargs)
        if pin_memory and "empty" in name and tensor.is_cpu:
            with memory.on_host():
                memory.poison(tensor)
        return pin(tensor) if pin_memory else tensor

    return make


def install():
    """A backend in Python cannot register a pinned allocator, so the option is taken off before it reaches one."""
    # `with torch.device(...)` knows the factories by identity, from a list that it makes on first use.
    torch.utils._device._device_constructors()
    for owner, names in ((torch, _FACTORIES), (torch.Tensor, _METHODS)):
        for name in names:
            setattr(owner, name, _with_pin_memory_option(getattr(owner, name), name))
    torch.Tensor.pin_memory = pin_memory
    torch.Tensor.is_pinned = is_pinned
