"""The shapes of an op's results, for when it is not computed: in a graph's capture, or on tensors without memory."""

import torch
from torch.utils._pytree import tree_map_only

from strict.settings import settings

_known = {}


def infer_results(compute, args, kwargs):
    """What `compute` returns on the meta device. Many meta kernels are slow Python, and layers repeat their shapes."""
    key = compute, settings(), _signature(args), _signature(list(kwargs.items()))
    if key not in _known:
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, _to_meta, (args, kwargs))
        _known[key] = compute(*meta_args, **meta_kwargs)
    return _known[key]


def _to_meta(tensor):
    storage_size = tensor.untyped_storage().nbytes() // tensor.itemsize
    whole = torch.empty(storage_size, dtype=tensor.dtype, device="meta")
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _signature(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.storage_offset() % 16
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return None if isinstance(value, torch.Generator) else (type(value), value)
