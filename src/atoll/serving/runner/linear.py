"""A linear layer's weights in the form that is fastest to read, and their product."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.core import mapped
from atoll.kernels.cpu import library
from atoll.parallel.tensor_cut import TensorCut

Allocate = Callable[[Sequence[int], torch.dtype], Tensor]
_ROWS_GRAIN = 64


@dataclass(frozen=True)
class StoredWeight:
    """(outputs, inputs) in the model's files, of which this process may take a cut."""

    whole: Tensor
    cut: TensorCut | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.cut.shape(tuple(self.whole.shape)) if self.cut else tuple(self.whole.shape)

    def chunks(self) -> Iterator[tuple[int, Tensor]]:
        """Runs of rows in fp32, each with the index of its first. Only one is in memory at a time."""
        rows = torch.arange(len(self.whole), device=self.whole.device)
        rows = self.cut.take(rows) if self.cut and self.cut.dim == 0 else rows
        step = max(mapped.CHUNK_BYTES // (4 * self.whole.shape[1] * _ROWS_GRAIN), 1) * _ROWS_GRAIN
        for first in range(0, len(rows), step):
            chunk = self.whole.index_select(0, rows[first : first + step])
            mapped.release(self.whole)
            yield first, (self.cut.take(chunk) if self.cut and self.cut.dim else chunk).float().contiguous()


class Linear:
    weight: Tensor
    """What takes the memory. It may be moved between calls."""
    bias: Tensor | None
    """It may be followed by padding."""

    def __call__(self, x: Tensor) -> Tensor:
        return self.product(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)

    def product(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def fill(self, stored: StoredWeight) -> None:
        """Replace the weights, in place."""
        raise NotImplementedError


class PackedLinear(Linear):
    """The native kernels' panels. The arithmetic is fp32, or int8 by groups, whatever type holds the weights."""

    def __init__(
        self, stored: StoredWeight, bias: Tensor | None, kind: int, code: library.NativeLibrary, make: Allocate
    ) -> None:
        self._code = code
        self.bias = None if bias is None else F.pad(bias.float(), (0, code.panel))
        self.matrix = library.Matrix(None, None if self.bias is None else self.bias.data_ptr(), *stored.shape, kind)
        self.weight = make([code.packed_bytes(self.matrix)], torch.uint8)
        self.matrix.data = self.weight.data_ptr()
        self.fill(stored)

    def fill(self, stored: StoredWeight) -> None:
        for first, rows in stored.chunks():
            rounded = rows.bfloat16().float() if self.matrix.kind == library.BFLOAT16 else rows
            self._code.call("pack", self.matrix, rounded, first, len(rows))
            mapped.release(self.weight)

    def product(self, x: Tensor) -> Tensor:
        out = torch.empty(len(x), self.matrix.outputs)
        if len(x):
            self._code.call("linear", self.matrix, x.float().contiguous(), len(x), out)
        return out


class PlainLinear(Linear):
    """Stored as (inputs, outputs), with which a CPU's BLAS is twice as fast for a few rows."""

    def __init__(self, stored: StoredWeight, bias: Tensor | None, dtype: torch.dtype, make: Allocate) -> None:
        self.weight = make(stored.shape[::-1], dtype)
        self.bias = None if bias is None else bias.to(dtype)
        self.fill(stored)

    def fill(self, stored: StoredWeight) -> None:
        for first, rows in stored.chunks():
            self.weight[:, first : first + len(rows)] = rows.T

    def product(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self.weight.dtype), self.weight.T, self.bias)


class QuantizedLinear(Linear):
    """With a scale for each output. A row goes as two int8 terms, or its few large inputs would drown the rest."""

    def __init__(self, stored: StoredWeight, bias: Tensor | None, device: torch.device, make: Allocate) -> None:
        (self._outputs, inputs), self.bias, scales = stored.shape, bias, []
        # torch's product on a GPU takes only multiples of 8, and more than 16 rows.
        self.weight = make([size + -size % 8 for size in stored.shape], torch.int8)
        self._least_rows = 0 if device.type == "cpu" else 24
        for first, rows in stored.chunks():
            scales.append(_scale_of(rows))
            self.weight[first : first + len(rows), :inputs] = (rows / scales[-1]).round_().to(torch.int8)
        self._scales = torch.cat(scales).T.to(device)

    def product(self, x: Tensor) -> Tensor:
        scale = _scale_of(x := x.float())
        high = (x := x / scale).round()
        terms = torch.cat([high, (x - high).mul_(254).round_()]).to(torch.int8)
        padding = 0, self.weight.shape[1] - x.shape[1], 0, max(self._least_rows - len(terms), 0)
        sums = torch._int_mm(F.pad(terms, padding), self.weight.T)[: len(terms), : self._outputs].float()
        out = torch.add(sums[: len(x)], sums[len(x) :], alpha=1 / 254).mul_(scale).mul_(self._scales)
        return out if self.bias is None else out.add_(self.bias)


def _scale_of(rows: Tensor) -> Tensor:
    return rows.abs().amax(1, keepdim=True).clamp_(min=1e-30) / 127


@dataclass(frozen=True)
class Arithmetic:
    """How a process computes."""

    device: torch.device
    dtype: torch.dtype
    is_int8: bool
    code: library.NativeLibrary | None
    changes: bool = False
    """Whether a trainer will replace the weights."""

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.float32 if self.code else self.dtype

    def itemsize(self, stored: torch.dtype) -> float:
        """Of a linear layer's weights. The native kernels widen bfloat16 as they read it, which loses nothing."""
        if self.is_int8:
            return 1 + 1 / 16
        return 2 if self.code and stored == torch.bfloat16 and not self.changes else self.dtype.itemsize

    def linear(self, stored: StoredWeight, bias: Tensor | None, make: Allocate) -> Linear:
        bias = None if bias is None else bias.to(self.device, torch.float32, copy=True)
        if self.code:
            kind = {4: library.FLOAT32, 2: library.BFLOAT16}.get(int(self.itemsize(stored.whole.dtype)), library.INT8)
            return PackedLinear(stored, bias, kind, self.code, make)
        return (
            QuantizedLinear(stored, bias, self.device, make)
            if self.is_int8
            else PlainLinear(stored, bias, self.dtype, make)
        )
