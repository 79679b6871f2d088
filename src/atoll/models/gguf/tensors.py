"""Tensors as GGUF stores them, and the changes of layout between llama.cpp and transformers."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO

import msgspec
import torch
from torch import Tensor

from atoll.core import mapped
from atoll.kernels.quantized.block_types import block_type_named
from atoll.kernels.quantized.tensor import QuantizedTensor

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class TensorInfo(msgspec.Struct, frozen=True, array_like=True):
    type_name: str
    shape: tuple[int, ...]
    """In torch's order, which is the reverse of the file's."""
    offset: int
    file_number: int = 0

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape[:-1]) * row_bytes(self.type_name, self.shape[-1])

    def view(self, content: Tensor) -> Tensor:
        """The tensor within the bytes of its file."""
        rows = content[self.offset : self.offset + self.num_bytes].view(*self.shape[:-1], -1)
        if self.type_name in FLOAT_TYPES:
            return rows.view(FLOAT_TYPES[self.type_name])
        return QuantizedTensor(rows, block_type_named(self.type_name))


def row_bytes(type_name: str, width: int) -> int:
    """Raises `KeyError` for a type that atoll cannot decode."""
    if type_name in FLOAT_TYPES:
        return width * FLOAT_TYPES[type_name].itemsize
    block_type = block_type_named(type_name)
    if width % block_type.size:
        raise ValueError(f"a tensor of the type {type_name} has rows of {width:,}, which are no whole blocks")
    return width // block_type.size * block_type.num_bytes


def stored_values(tensor: Tensor) -> Tensor:
    return tensor.blocks if isinstance(tensor, QuantizedTensor) else tensor.detach()


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    """A few rows at a time, in order. Each piece of a mapped tensor is released when the next is asked for."""
    if tensor.ndim > 2:
        for matrix in tensor.unbind():
            yield from pieces(matrix)
        return
    num_rows = max(mapped.CHUNK_BYTES // (4 * math.prod(tensor.shape[1:])), 1)
    for piece in tensor.split(num_rows):
        yield piece
        mapped.release(piece)


def reordered_heads(tensor: Tensor, num_heads: int, interleave: bool) -> Iterator[Tensor]:
    """The heads of a query or key projection, one at a time.

    RoPE rotates pairs of a head's channels. For Llama, llama.cpp pairs neighbors, and transformers pairs the first
    half with the second. `interleave` goes from transformers' order to llama.cpp's, and its absence goes back.
    """
    head_dim = len(tensor) // num_heads
    order = torch.arange(head_dim, device=tensor.device).view((2, -1) if interleave else (-1, 2)).T.flatten()
    for head in tensor.split(head_dim):
        yield head.index_select(0, order)
        mapped.release(head)


def write_pieces(file: BinaryIO, parts: Iterable[Tensor], alignment: int) -> None:
    """Writes one tensor, and pads the file after it."""
    for part in parts:
        file.write(stored_values(part).cpu().contiguous().view(torch.uint8).numpy().data)
    file.write(bytes(-file.tell() % alignment))


class GgufWeight(msgspec.Struct, frozen=True, array_like=True):
    """How one tensor of the loaded model follows from those of the file."""

    parts: list[TensorInfo]
    """One tensor, or the experts' gate and up projections."""
    interleaved_heads: int
    norm_offset: float

    @property
    def is_as_stored(self) -> bool:
        return len(self.parts) == 1 and not self.interleaved_heads and not self.norm_offset

    def rearranged_info(self, offset: int) -> TensorInfo:
        first = self.parts[0]
        shape = first.shape if len(self.parts) == 1 else (first.shape[0], 2 * first.shape[1], first.shape[2])
        return TensorInfo("F32" if self.norm_offset else first.type_name, shape, offset)

    def rearranged_pieces(self, contents: Sequence[Tensor]) -> Iterator[Tensor]:
        tensors = [part.view(contents[part.file_number]) for part in self.parts]
        if self.norm_offset:
            yield tensors[0].float() - self.norm_offset
        elif self.interleaved_heads:
            yield from reordered_heads(tensors[0], self.interleaved_heads, interleave=False)
        else:
            for expert in range(len(tensors[0])):
                for tensor in tensors:
                    yield from pieces(tensor[expert])
