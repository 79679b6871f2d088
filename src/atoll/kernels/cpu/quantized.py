"""The matmuls of quantized weights with inputs that are rounded to int8, on the C kernels of `block_product.h`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.kernels.base import ExpertMlps, Place
from atoll.kernels.cpu import library
from atoll.kernels.cpu.linear import NativeLinear
from atoll.kernels.quantized.block_types import Q8_0, BlockType
from atoll.kernels.quantized.tensor import QuantizedTensor


class BlockLinear(NativeLinear):
    """Serving's layer. The blocks stay as they were stored, unless the kernels lack their type."""

    def __init__(
        self, stored: QuantizedTensor, bias: Tensor | None, native: library.NativeLibrary, place: Place
    ) -> None:
        block_type = served_type(stored.block_type)
        self.weight = place(stored.blocks if block_type == stored.block_type else _q8_0_blocks(stored))
        super().__init__(_c_matrix(self.weight, block_type), bias, native)


def served_type(block_type: BlockType) -> BlockType:
    """Rare types have at most 4 bits, so Q8_0 holds their values closely."""
    return block_type if block_type.name in library.BLOCK_KINDS else Q8_0


def has_kernels(weights: Sequence[QuantizedTensor]) -> bool:
    """Whether `linear` and `input_gradient` take these weights."""
    are_known = all(weight.block_type.name in library.BLOCK_KINDS and weight.blocks.numel() for weight in weights)
    return are_known and len(weights) <= library.PRODUCT_MATRICES


def linear(native: library.NativeLibrary, x: Tensor, weights: Sequence[QuantizedTensor], bias: Tensor | None) -> Tensor:
    """As `Backend.quantized_linear`."""
    blocks = [weight.blocks.contiguous() for weight in weights]
    matrices = [_c_matrix(each, weight.block_type) for each, weight in zip(blocks, weights, strict=True)]
    if bias is not None:
        bias = F.pad(bias.float(), (0, native.panel_outputs))
        for matrix, part in zip(matrices, bias.split([*map(len, blocks), native.panel_outputs]), strict=False):
            matrix.bias = part.data_ptr()
    return _multiply(native, "linear", matrices, x, matrices[0].inputs, sum(map(len, blocks)))


def input_gradient(native: library.NativeLibrary, dy: Tensor, weights: Sequence[QuantizedTensor]) -> Tensor:
    """The gradient of `linear` for its `x`."""
    blocks = [weight.blocks.contiguous() for weight in weights]
    matrices = [_c_matrix(each, weight.block_type) for each, weight in zip(blocks, weights, strict=True)]
    return _multiply(native, "input_gradient", matrices, dy, sum(map(len, blocks)), matrices[0].inputs)


def can_mix(mlps: ExpertMlps) -> bool:
    """Whether `mix_experts` takes these experts."""
    if len(mlps.stacks) != 1 or mlps.lora_factors or not mlps.stacks[0].ids:
        return False
    for name in (mlps.up_name, "down_proj"):
        stacked = mlps.stacks[0].values[name]
        if not isinstance(stacked, QuantizedTensor) or stacked.block_type.is_transposed != mlps.is_transposed:
            return False
        if _stored_type(stacked).name not in library.BLOCK_KINDS:
            return False
    return True


def mix_experts(native: library.NativeLibrary, x: Tensor, chosen: Tensor, weights: Tensor, mlps: ExpertMlps) -> Tensor:
    """As `Backend.mix_experts`, without gradients. Each of the two matrices takes one call for all experts."""
    (stack,) = mlps.stacks
    num_held = len(stack.ids)
    slots = chosen.flatten().long()
    if list(stack.ids) != list(range(mlps.count)):
        slot_of_expert = torch.full([mlps.count + 1], num_held)
        slot_of_expert[list(stack.ids)] = torch.arange(num_held)
        slots = slot_of_expert[slots]
        weights = weights.masked_fill(chosen == mlps.count, 0)

    def multiply(name: str, rows: Tensor, choices_per_row: int) -> Tensor:
        stacked = stack.values[name]
        assert isinstance(stacked, QuantizedTensor)
        blocks = stacked.blocks.contiguous()
        matrix = _c_matrix(blocks, _stored_type(stacked))
        assert rows.shape[1] == matrix.inputs and len(rows) * choices_per_row == len(slots)
        out = torch.empty(len(slots), matrix.outputs)
        rows = rows.float().contiguous()
        native.call("experts_linear", matrix, len(blocks), slots, len(slots), rows, choices_per_row, out)
        biases = stack.values.get(f"{name}_bias")
        return out if biases is None else out.add_(biases[slots.clamp(max=num_held - 1)])

    inner = mlps.activation(multiply(mlps.up_name, x, chosen.shape[1]))
    terms = multiply("down_proj", inner, 1).view(*chosen.shape, x.shape[1])
    return terms.mul_(weights[..., None]).sum(1).to(x.dtype)


def _stored_type(tensor: QuantizedTensor) -> BlockType:
    return tensor.block_type.transposed() if tensor.block_type.is_transposed else tensor.block_type


def _c_matrix(blocks: Tensor, block_type: BlockType) -> library.CMatrix:
    """Of a stack, it is the first matrix. It does not keep `blocks` alive."""
    assert blocks.is_contiguous()
    num_outputs, row_bytes = blocks.shape[-2:]
    num_inputs = row_bytes // block_type.num_bytes * block_type.size
    kind = library.BLOCK_KINDS[block_type.name]
    return library.CMatrix(blocks.data_ptr(), None, num_outputs, num_inputs, kind, row_bytes)


def _multiply(
    native: library.NativeLibrary,
    function: str,
    matrices: Sequence[library.CMatrix],
    x: Tensor,
    width: int,
    result_width: int,
) -> Tensor:
    assert x.shape[-1] == width and len({matrix.inputs for matrix in matrices}) == 1
    is_bfloat16 = x.dtype == torch.bfloat16
    rows = (x if is_bfloat16 else x.float()).contiguous()
    result = rows.new_empty(*x.shape[:-1], result_width)
    if x.numel():
        product = library.CProduct(tuple(matrices), len(matrices))
        native.call(function, product, rows, x.numel() // width, result, int(is_bfloat16))
    return result.to(x.dtype)


def _q8_0_blocks(stored: QuantizedTensor) -> Tensor:
    blocks = torch.empty(Q8_0.blocks_shape(stored.shape), dtype=torch.uint8)
    for span, rows in stored.dequantized_rows():
        groups = rows.reshape(len(rows), -1, Q8_0.size)
        scales = (groups.abs().amax(-1, keepdim=True) / 127).half()
        codes = (groups / scales).nan_to_num_().round_().clamp_(-127, 127).to(torch.int8)
        blocks[span] = torch.cat([scales.view(torch.uint8), codes.view(torch.uint8)], -1).flatten(1)
    return blocks
