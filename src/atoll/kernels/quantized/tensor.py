"""A frozen weight that stays packed, and that transformers, peft and torch can use like any other tensor."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from atoll.kernels.quantized.block_types import BlockType

aten = torch.ops.aten
_Matmul = Callable[[Tensor, Tensor], Tensor]
_CHUNK_WEIGHTS = 1 << 20
_GPU_CHUNK_WEIGHTS = 1 << 25
"""Larger, since each chunk takes a few launches."""


class QuantizedTensor(Tensor):
    """It has the shape and the type of the weights that it stands for. Its memory is `blocks`.

    Casting, moving, selecting rows and concatenating give another `QuantizedTensor`, as does slicing the last
    dimension at the edges of blocks. `F.linear` and `F.embedding` expand a few rows at a time. Any other operation
    expands the whole tensor for as long as it runs, and one that would write to it is refused.

    If its `block_type.is_transposed`, then `.mT` is packed too, and is what kernels take.
    """

    blocks: Tensor
    """uint8, as (..., bytes of a row). Whoever pages weights in and out may replace it."""
    block_type: BlockType

    @staticmethod
    def __new__(cls, blocks: Tensor, block_type: BlockType, dtype: torch.dtype = torch.float32) -> "QuantizedTensor":
        assert blocks.dtype == torch.uint8 and blocks.shape[-1] % block_type.num_bytes == 0
        shape = block_type.weights_shape(blocks.shape)
        # A view that is made under inference mode must be of its base's kind.
        with torch.inference_mode(False):
            tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=blocks.device)
        tensor.blocks = blocks
        tensor.block_type = block_type
        return tensor

    def with_blocks(self, blocks: Tensor) -> "QuantizedTensor":
        return QuantizedTensor(blocks, self.block_type, self.dtype)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """A plain tensor, by default in this one's `dtype`."""
        values = torch.empty(self.shape, dtype=dtype or self.dtype, device=self.blocks.device)
        rows = values.view(-1, self.shape[-1])
        for span, chunk in self.dequantized_rows():
            rows[span] = chunk
        return values

    def dequantized_rows(self) -> Iterator[tuple[slice, Tensor]]:
        """A few rows at a time, in fp32. All dimensions but the last count as one."""
        if self.block_type.is_transposed:
            height = self.shape[-2]
            for index, blocks in enumerate(self.blocks.reshape(-1, *self.blocks.shape[-2:])):
                yield slice(index * height, (index + 1) * height), self.block_type.dequantize(blocks).T
            return
        rows = self.blocks.reshape(-1, self.blocks.shape[-1])
        step = max((_CHUNK_WEIGHTS if rows.is_cpu else _GPU_CHUNK_WEIGHTS) // self.shape[-1], 1)
        for first in range(0, len(rows), step):
            span = slice(first, first + step)
            yield span, self.block_type.dequantize(rows[span])

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.blocks.nbytes

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, QuantizedTensor):
            raise TypeError("A quantized weight cannot take the values of a plain tensor.")
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.blocks = other.blocks
        self.block_type = other.block_type

    def data_ptr(self) -> int:
        raise TypeError("A quantized weight has no memory of its own. Use its blocks, or dequantize it.")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copied = self.with_blocks(self.blocks.clone())
        return nn.Parameter(copied, requires_grad=False) if isinstance(self, nn.Parameter) else copied

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedTensor({self.block_type.name}, {tuple(self.shape)}, {self.dtype}, {self.device})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[BlockType, torch.dtype]]:
        return ["blocks"], (self.block_type, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], kind: tuple[BlockType, torch.dtype], *_: Any) -> Tensor:
        return QuantizedTensor(inner["blocks"], *kind)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return _FUNCTIONS.get(func, func)(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0][0] if isinstance(args[0], list | tuple) else args[0]
        is_transposed = isinstance(first, QuantizedTensor) and first.block_type.is_transposed
        operations = _TRANSPOSED_OPERATIONS if is_transposed else _PACKED_OPERATIONS
        if func in operations:
            result = operations[func](func, *args, **kwargs)
            if result is not None:
                return result
        if func._schema.is_mutable and isinstance(kwargs.get("out", args[0]), QuantizedTensor):
            raise TypeError(f"A quantized weight is frozen, so {func.__name__} cannot write to it.")
        composed = func.decompose(*args, **kwargs)  # Inference mode passes operations such as `to` on whole.
        if composed is not NotImplemented:
            return composed
        with torch.inference_mode(torch.is_inference_mode_enabled() and not func.is_view):
            args, kwargs = tree_map_only(QuantizedTensor, QuantizedTensor.dequantize, (args, kwargs))
            return func(*args, **kwargs)


def dequantized(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`tensor.to(dtype)`, which also expands a quantized tensor."""
    return tensor.dequantize(dtype) if isinstance(tensor, QuantizedTensor) else tensor.to(dtype or tensor.dtype)


def set_data(tensor: Tensor, values: Tensor) -> None:
    """`tensor.data = values`, which also turns a quantized tensor into a plain one, or the reverse."""
    if isinstance(tensor, QuantizedTensor) == isinstance(values, QuantizedTensor):
        tensor.data = values
    elif isinstance(tensor, nn.Parameter):
        torch.utils.swap_tensors(tensor, nn.Parameter(values, tensor.requires_grad))
    else:
        torch.utils.swap_tensors(tensor, values.detach())


def quantized_parameters(module: nn.Module) -> list[QuantizedTensor]:
    return [parameter for parameter in module.parameters() if isinstance(parameter, QuantizedTensor)]


def chunked_linear(
    x: Tensor, weights: Sequence[QuantizedTensor], bias: Tensor | None = None, linear: _Matmul = F.linear
) -> Tensor:
    """`x @ weight.T` for each weight, side by side, in the type of `x`. Outside autograd."""
    y = x.new_empty(*x.shape[:-1], sum(len(weight) for weight in weights))
    for weight, part in zip(weights, y.split([len(weight) for weight in weights], -1), strict=True):
        for span, rows in weight.dequantized_rows():
            part[..., span] = linear(x, rows.to(x.dtype))
    return y if bias is None else y.add_(bias)


def chunked_input_gradient(dy: Tensor, weights: Sequence[QuantizedTensor], matmul: _Matmul = torch.matmul) -> Tensor:
    """The gradient of `chunked_linear` for its `x`."""
    dx = dy.new_zeros(*dy.shape[:-1], weights[0].shape[1], dtype=torch.float32)
    for weight, part in zip(weights, dy.split([len(weight) for weight in weights], -1), strict=True):
        for span, rows in weight.dequantized_rows():
            dx += matmul(part[..., span], rows.to(dy.dtype))
    return dx.to(dy.dtype)


class _Linear(torch.autograd.Function):
    """Backward expands the weight again, where autograd would keep it expanded."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: QuantizedTensor) -> Tensor:
        ctx.weight = weight
        return chunked_linear(x, [weight])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return chunked_input_gradient(dy, [ctx.weight]), None


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not isinstance(weight, QuantizedTensor):
        return F.linear(dequantized(input), weight, bias)
    kind = input.device.type
    if not input.is_meta and torch.is_autocast_enabled(kind):
        input = input.to(torch.get_autocast_dtype(kind))
    y = _Linear.apply(input, weight)
    return y if bias is None else y + bias.to(y.dtype)


def _embedding(input: Tensor, weight: QuantizedTensor, *_: Any, **__: Any) -> Tensor:
    rows = weight.with_blocks(weight.blocks.index_select(0, input.flatten()))
    return rows.dequantize().view(*input.shape, weight.shape[1])


# Each of these gives None where its result cannot stay packed.


def _on_blocks(func: Any, tensor: QuantizedTensor, **options: Any) -> Tensor:
    return tensor.with_blocks(func(tensor.blocks))


def _to_copy(_: Any, tensor: QuantizedTensor, dtype: torch.dtype | None = None, **options: Any) -> Tensor | None:
    if dtype and not dtype.is_floating_point:
        return None
    blocks = tensor.blocks.to(options.get("device") or tensor.device, non_blocking=options.get("non_blocking", False))
    return QuantizedTensor(blocks, tensor.block_type, dtype or tensor.dtype)


def _copy(_: Any, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor | None:
    if not _are_alike([target, source]):
        return None
    assert isinstance(target, QuantizedTensor) and isinstance(source, QuantizedTensor)
    target.blocks.copy_(source.blocks, non_blocking)
    return target


def _along_rows(func: Any, tensor: Tensor, dim: int, *arguments: Any) -> Tensor | None:
    if not isinstance(tensor, QuantizedTensor) or _is_last(dim, tensor.ndim):
        return None
    return tensor.with_blocks(func(tensor.blocks, dim, *arguments))


def _slice(
    func: Any, tensor: QuantizedTensor, dim: int = 0, start: int | None = None, stop: int | None = None, step: int = 1
) -> Tensor | None:
    if not _is_last(dim, tensor.ndim):
        return tensor.with_blocks(func(tensor.blocks, dim, start, stop, step))
    start, stop, _ = slice(start, stop).indices(tensor.shape[-1])
    size = tensor.block_type.size
    if step != 1 or start % size or stop % size:
        return None
    num_bytes = tensor.block_type.num_bytes
    return tensor.with_blocks(tensor.blocks[..., start // size * num_bytes : stop // size * num_bytes])


def _split(func: Any, tensor: QuantizedTensor, sizes: Any, dim: int = 0) -> list[Tensor] | None:
    if _is_last(dim, tensor.ndim):
        return None
    return [tensor.with_blocks(part) for part in func(tensor.blocks, sizes, dim)]


def _unbind(_: Any, tensor: QuantizedTensor, dim: int = 0) -> list[Tensor] | None:
    return None if _is_last(dim, tensor.ndim) else [tensor.with_blocks(part) for part in tensor.blocks.unbind(dim)]


def _index(_: Any, tensor: Tensor, indices: Sequence[Tensor | None]) -> Tensor | None:
    if not isinstance(tensor, QuantizedTensor) or tensor.ndim < 2 or len(indices) > 1:
        return None
    (rows,) = indices
    return None if rows is None or rows.dtype == torch.bool else tensor.with_blocks(tensor.blocks[rows])


def _reshape(func: Any, tensor: QuantizedTensor, shape: Sequence[int], **options: Any) -> Tensor | None:
    if not shape or shape[-1] != tensor.shape[-1]:
        return None
    packed_shape = (*shape[:-1], tensor.blocks.shape[-1])
    if func is aten.expand.default:
        return tensor.with_blocks(tensor.blocks.expand(packed_shape))
    return tensor.with_blocks(tensor.blocks.reshape(packed_shape))


def _join(func: Any, tensors: Sequence[Any], dim: int = 0) -> Tensor | None:
    if not _are_alike(tensors) or (func is aten.stack.default and _is_last(dim, tensors[0].ndim + 1)):
        return None
    return tensors[0].with_blocks(func([tensor.blocks for tensor in tensors], dim))


def _flipped(tensor: QuantizedTensor) -> QuantizedTensor:
    return QuantizedTensor(tensor.blocks, tensor.block_type.transposed(), tensor.dtype)


def _flipped_dim(dim: int, ndim: int) -> int:
    return {ndim - 1: ndim - 2, ndim - 2: ndim - 1}.get(dim % ndim, dim % ndim)


def _transpose(_: Any, tensor: QuantizedTensor, first: int = 0, second: int = 1) -> Tensor | None:
    is_last_two = {first % tensor.ndim, second % tensor.ndim} == {tensor.ndim - 2, tensor.ndim - 1}
    return _flipped(tensor) if is_last_two else None


def _permute(_: Any, tensor: QuantizedTensor, dims: Sequence[int]) -> Tensor | None:
    is_last_two = all(dim % tensor.ndim == _flipped_dim(index, tensor.ndim) for index, dim in enumerate(dims))
    return _flipped(tensor) if is_last_two else None


def _along_stack(func: Any, tensor: QuantizedTensor, dim: int = 0, *arguments: Any) -> Any:
    return _PACKED_OPERATIONS[func](func, tensor, dim, *arguments) if dim % tensor.ndim < tensor.ndim - 2 else None


def _on_flipped(func: Any, operand: Any, dim: int = 0, *arguments: Any) -> Tensor | None:
    """For an operation that keeps the number of dimensions. `operand` is a tensor or a list of them."""
    tensors = [operand] if isinstance(operand, Tensor) else operand
    if not _are_alike(tensors):
        return None
    stored = tree_map_only(QuantizedTensor, _flipped, operand)
    result = _PACKED_OPERATIONS[func](func, stored, _flipped_dim(dim, tensors[0].ndim), *arguments)
    return None if result is None else _flipped(result)


def _is_last(dim: int, ndim: int) -> bool:
    return dim in (-1, ndim - 1)


def _are_alike(tensors: Sequence[Tensor]) -> bool:
    block_types = {getattr(tensor, "block_type", None) for tensor in tensors}
    return len(block_types) == 1 and None not in block_types


_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {F.linear: _linear, F.embedding: _embedding}
_PACKED_OPERATIONS: dict[Any, Callable[..., Any]] = {
    aten.alias.default: _on_blocks,
    aten.detach.default: _on_blocks,
    aten.clone.default: _on_blocks,
    aten._to_copy.default: _to_copy,
    aten.copy_.default: _copy,
    aten.select.int: _along_rows,
    aten.index_select.default: _along_rows,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.unbind.int: _unbind,
    aten.index.Tensor: _index,
    aten.view.default: _reshape,
    aten._unsafe_view.default: _reshape,
    aten.expand.default: _reshape,
    aten.cat.default: _join,
    aten.stack.default: _join,
}
_TRANSPOSED_OPERATIONS: dict[Any, Callable[..., Any]] = {
    **{func: run for func, run in _PACKED_OPERATIONS.items() if run in (_on_blocks, _to_copy, _copy)},
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
    aten.select.int: _along_stack,
    aten.unbind.int: _along_stack,
    aten.index_select.default: _on_flipped,
    aten.slice.Tensor: _on_flipped,
    aten.cat.default: _on_flipped,
}
