"""Runs the code of transformers and peft, unchanged, on a model whose weights are memory-mapped files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from atoll.core import mapped
from atoll.kernels.quantized.tensor import QuantizedTensor


class ReleaseMappedMode(TorchFunctionMode):
    """Releases each operation's mapped operands when it ends. With an allocator, its result goes to disk too."""

    def __init__(self, allocator: mapped.MmapAllocator | None = None) -> None:
        super().__init__()
        self._allocator = allocator

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.equal and args[0].shape == args[1].shape:
            # This is how a head is compared with the embedding, and they are a model's largest tensors.
            return all(torch.equal(*pair) for pair in mapped.chunks(*args))
        if func is F.linear and not kwargs and mapped.is_mapped(args[1]):
            result = _linear(*args)
        else:
            result = func(*args, **kwargs or {})
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and mapped.is_mapped(leaf)]
        for operand in operands:
            mapped.release(operand)
        if self._allocator and operands and isinstance(result, Tensor) and not mapped.is_mapped(result):
            return self._allocator.put(result)
        return result


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, a few rows of the weight at a time."""
    parts = []
    for rows in weight.split(max(1, mapped.CHUNK_BYTES // weight[0].nbytes)):
        parts.append(F.linear(x, rows))
        mapped.release(rows)
    return torch.cat(parts, -1) if bias is None else torch.cat(parts, -1) + bias


@contextmanager
def parameters_on(allocator: mapped.MmapAllocator) -> Iterator[None]:
    """Parameters move to disk as any module takes them, so no other thread may be building a model."""

    def move(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if not parameter.is_cpu or mapped.is_mapped(parameter):
            return
        if isinstance(parameter, QuantizedTensor):
            parameter.blocks = allocator.put(parameter.blocks)
        else:
            parameter.data = allocator.put(parameter)

    with register_module_parameter_registration_hook(move), ReleaseMappedMode():
        yield
