"""Weights whose memory an executor moves and shards. Of a quantized weight, that memory is its packed bytes."""

import torch
from torch import Tensor, nn

from atoll.kernels.quantized.tensor import QuantizedTensor


def storage_of(weight: Tensor) -> Tensor:
    """A plain tensor with the same rows."""
    return weight.blocks if isinstance(weight, QuantizedTensor) else weight


def stored_as(storage: Tensor, like: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The weight that `storage` holds, in the format of `like`. A quantized one expands to `dtype`."""
    return QuantizedTensor(storage, like.block_type, dtype) if isinstance(like, QuantizedTensor) else storage


def alias_parameter(view: Tensor, requires_grad: bool) -> nn.Parameter:
    """A parameter on the memory of `view`, which autograd does not know to be a view.

    Autograd would take each reload of that memory for an in-place change of a tensor that backward needs.
    """
    storage = storage_of(view)
    alias = storage.new_empty(0)
    alias.set_(storage.untyped_storage(), storage.storage_offset(), storage.shape, storage.stride())
    return nn.Parameter(stored_as(alias, view, view.dtype), requires_grad)


def keep_rows(parameter: nn.Parameter, rows: slice) -> None:
    """Shrink a parameter of a meta model in place, so that the modules which share it still do."""
    local = parameter.detach()[rows].clone()
    torch.utils.swap_tensors(parameter, nn.Parameter(local, parameter.requires_grad))
