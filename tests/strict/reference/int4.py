"""torch's int4 matmul and its packing, with the layouts of `int4mm.cu` and `Quantized.metal`."""

import torch

from strict.rules import require
from strict.settings import settings


def _require_support():
    is_supported = settings().kind == "mps" or settings().is_ampere_or_newer
    require(is_supported, "int4 kernels require compute capability 8.0 or higher")


def _pack(pairs, inner_tiles):
    """`pairs` has two codes in each byte, the first of them in the high half."""
    _require_support()
    require(pairs.ndim == 2 and pairs.dtype == torch.uint8, "Expected a 2D tensor of uint8")
    require(inner_tiles in (2, 4, 8), "innerKTiles need to be 2, 4, or 8")
    num_outputs, num_pairs = pairs.shape
    require(num_pairs % (8 * inner_tiles) == 0, "Expected the inputs to be a multiple of innerKTiles * 16")
    shape = -1, num_pairs // (8 * inner_tiles), 32, inner_tiles // 2
    if settings().kind == "mps":
        require(num_outputs % 8 == 0, "MPS would write past the packed tensor, unless the outputs are a multiple of 8")
        return (pairs << 4 | pairs >> 4).contiguous().view(torch.int32).view(shape)
    require(pairs.is_contiguous(), "Expected in.is_contiguous() to be true")
    padded = torch.nn.functional.pad(pairs, (0, 0, 0, -num_outputs % 8)).int()
    # (row tile, row, outer tile, word, the word's byte, lane of the row)
    source = padded.view(-1, 8, shape[1], shape[3], 4, 4)
    words = sum((byte >> 4) << 4 * index | (byte & 15) << 16 + 4 * index for index, byte in enumerate(source.unbind(4)))
    return words.permute(0, 2, 1, 4, 3).reshape(shape).contiguous()


def _codes(packed):
    num_outputs = 8 * len(packed)
    if settings().kind == "mps":
        pairs = packed.view(torch.uint8).view(num_outputs, -1)
        return torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)
    fields = torch.stack([packed >> shift & 15 for shift in (0, 16, 4, 20, 8, 24, 12, 28)], -1)
    # (row tile, outer tile, row, lane of the row, word, the word's byte, the byte's half)
    fields = fields.view(len(packed), packed.shape[1], 8, 4, packed.shape[3], 4, 2)
    return fields.permute(0, 2, 1, 4, 5, 3, 6).reshape(num_outputs, -1)


def _matmul(x, packed, group_size, scales_and_zeros):
    _require_support()
    dtypes = [torch.bfloat16] if settings().kind == "cuda" else [torch.bfloat16, torch.float16, torch.float32]
    require(x.dtype in dtypes, f"Expected A to be one of {dtypes}")
    require(x.ndim == 2 and x.is_contiguous(), "Expected A to be a contiguous 2D tensor")
    require(len(x) > 0, "invalid configuration argument")
    require(packed.dtype == torch.int32 and packed.ndim == 4 and packed.is_contiguous(), "Expected B to be packed")
    require(packed.shape[2] == 32 and packed.shape[3] in (1, 2, 4), "Expected B to have 2, 4 or 8 inner tiles")
    require(packed.shape[1] * packed.shape[3] * 32 == x.shape[1], "Expected A and B to have the same inputs")
    require(group_size in (32, 64, 128, 256) and x.shape[1] % group_size == 0, "Expected whole groups of 32 to 256")
    # The kernels check less of the scales, and would read others wrongly.
    shape = x.shape[1] // group_size, 8 * len(packed), 2
    is_as_read = scales_and_zeros.dtype == x.dtype and scales_and_zeros.is_contiguous()
    require(
        is_as_read and scales_and_zeros.shape == shape, f"Expected contiguous qScaleAndZeros of {shape}, as A's type"
    )
    scales, zeros = scales_and_zeros.float().transpose(0, 1).split(1, -1)
    weight = (_codes(packed).view(shape[1], -1, group_size).float() - 8) * scales + zeros
    return (x.float() @ weight.flatten(1).to(x.dtype).float().T).to(x.dtype)


FORMULAS = {"_convert_weight_to_int4pack": _pack, "_weight_int4pack_mm": _matmul}
