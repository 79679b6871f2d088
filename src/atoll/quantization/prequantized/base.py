"""The interface of a quantization method's reader. Readers raise `ValueError` for what is damaged or unsupported."""

import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, ClassVar

import msgspec
import torch
from torch import Tensor

from atoll.kernels.quantized.block_types import BlockType
from atoll.kernels.quantized.tensor import QuantizedTensor

Size = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_CHUNK_WEIGHTS = 1 << 20
_ROW_MULTIPLE = 32
"""So many fields of any width fill whole words."""


@dataclass(frozen=True)
class Conversion:
    """One matrix, or a stack of them, in the form that atoll keeps."""

    shape: tuple[int, ...]
    """(..., outputs, inputs)."""
    target: BlockType | torch.dtype
    """Floats are for what no block type can hold."""
    rows: Callable[[slice], Tensor]
    """The blocks or the values of some rows, counted through the whole stack. They begin at a multiple of 32."""

    def like(self) -> Tensor:
        """On the meta device."""
        if isinstance(self.target, torch.dtype):
            return torch.empty(self.shape, dtype=self.target, device="meta")
        row_bytes = self.shape[-1] // self.target.size * self.target.num_bytes
        return QuantizedTensor(torch.empty(*self.shape[:-1], row_bytes, dtype=torch.uint8, device="meta"), self.target)

    def pieces(self, name: str) -> Iterator[Tensor]:
        num_rows = math.prod(self.shape[:-1])
        step = max(_CHUNK_WEIGHTS // (self.shape[-1] * _ROW_MULTIPLE), 1) * _ROW_MULTIPLE
        for first in range(0, num_rows, step):
            piece = self.rows(slice(first, min(first + step, num_rows)))
            if piece.is_floating_point() and not piece.isfinite().all():
                raise ValueError(f"{name[:200]} has scales that make its weights overflow.")
            yield piece


@dataclass(frozen=True)
class Parts:
    """The stored tensors of one quantized weight. Their names are `prefix` and a suffix."""

    prefix: str
    tensors: Mapping[str, Tensor]
    """By suffix."""

    def __contains__(self, suffix: str) -> bool:
        return suffix in self.tensors

    def get(self, suffix: str, dtypes: Collection[torch.dtype] = (), shape: tuple[int, ...] | None = None) -> Tensor:
        """A size of -1 allows any."""
        if suffix not in self.tensors:
            raise self.fault(suffix, "is missing")
        tensor = self.tensors[suffix]
        if dtypes and tensor.dtype not in dtypes:
            raise self.fault(suffix, f"has the type {tensor.dtype}, and not {' or '.join(map(str, dtypes))}")
        if not tensor.numel():
            raise self.fault(suffix, "is empty")
        if shape is not None:
            sizes_fit = all(size in (-1, found) for size, found in zip(shape, tensor.shape, strict=False))
            if tensor.ndim != len(shape) or not sizes_fit:
                expected = str(shape).replace("-1", "any")
                raise self.fault(suffix, f"has the shape {tuple(tensor.shape)}, and not {expected}")
        return tensor

    def scales(self, suffix: str, shape: tuple[int, ...] | None = None) -> Tensor:
        tensor = self.get(suffix, _FLOATS, shape)
        if not tensor.isfinite().all():
            raise self.fault(suffix, "has a scale that is not finite")
        return tensor

    def fault(self, suffix: str, problem: str) -> ValueError:
        return ValueError(f"{self.prefix[:200]}{suffix} {problem}.")


class Method(msgspec.Struct, frozen=True):
    """A `quantization_config`: its fields are the keys that matter, and `__post_init__` refuses other variants."""

    markers: ClassVar[tuple[str, ...]]
    """Each quantized weight has exactly one tensor with such a suffix."""
    suffixes: ClassVar[tuple[str, ...]]
    """Those of its other tensors."""

    def weight_name(self, parts: Parts) -> str:
        """The name that it would have if it were not quantized."""
        return f"{parts.prefix}.weight"

    @abstractmethod
    def convert(self, parts: Parts) -> Conversion: ...


def require_supported(key: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise ValueError(f"its {key} is {value!r:.80}, and atoll reads only {', '.join(map(repr, supported))}")
