"""Storage methods for the device. torch's own would call an allocator, which a backend in Python does not have."""

import torch

from strict import memory
from strict.settings import NAME

_resize = torch.UntypedStorage.resize_
_to = torch.UntypedStorage.to
_clone = torch.UntypedStorage.clone
_NAN_BYTE = 255


def _as_bytes(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def resize_(storage, size):
    if storage.device.type != NAME:
        return _resize(storage, size)
    old_size = storage.nbytes()
    allocation = storage.allocation
    _resize(allocation.host, size)
    memory.follow_storage_resize(storage)
    if allocation.has_memory:
        _as_bytes(allocation.host)[old_size:].fill_(_NAN_BYTE)
    return storage


def to(storage, *, device, non_blocking=False):
    if NAME not in (storage.device.type, torch.device(device).type):
        return _to(storage, device=device, non_blocking=non_blocking)
    return _as_bytes(storage).to(device, non_blocking=non_blocking).untyped_storage()


def clone(storage):
    return _as_bytes(storage).clone().untyped_storage() if storage.device.type == NAME else _clone(storage)


def set_storage(tensor, storage, offset=0, size=None, stride=()):
    size = [storage.nbytes() // tensor.itemsize] if size is None else size
    set_ = torch.ops.aten.set_.source_Storage_storage_offset
    return set_.redispatch(memory.CPU_KEYS, tensor, storage, offset, size, stride)


def install(library):
    torch.UntypedStorage.resize_ = resize_
    torch.UntypedStorage.to = to
    torch.UntypedStorage.clone = clone
    library.impl("set_.source_Storage", set_storage, "PrivateUse1")
    library.impl("set_", lambda tensor: set_storage(tensor, tensor.new_empty(0).untyped_storage()), "PrivateUse1")
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        # Without this, `Module.to` makes new parameters, which unties weights.
        library.impl("_has_compatible_shallow_copy_type", lambda old, new: not (old.is_meta or new.is_meta), key)
