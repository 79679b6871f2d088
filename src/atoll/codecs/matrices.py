"""The matrices in a flat tensor, grouped so that low-rank methods can work on many at once."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from atoll.core.device import device_kind
from atoll.core.flat_index import FlatIndex
from atoll.core.seeds import derive


@dataclass(frozen=True)
class MatrixGroup:
    """Matrices of one shape, whose factors are worked on in one batch."""

    rows: int
    columns: int
    runs: list[range]
    """Their offsets in the flat tensor, as evenly spaced runs, such as one projection's matrix in every block."""

    @classmethod
    def of(cls, rows: int, columns: int, starts: list[int]) -> "MatrixGroup":
        """Interleave as few evenly spaced runs as cover the offsets."""
        for period in range(1, len(starts) + 1):
            strides = {later - start for start, later in zip(starts, starts[period:], strict=False)}
            if len(strides) <= 1:
                break
        stride = strides.pop() if strides else starts[-1] + 1
        return cls(rows, columns, [range(start, starts[-1] + 1, stride) for start in starts[:period]])

    @cached_property
    def counts(self) -> list[int]:
        return [len(run) for run in self.runs]

    def batches(self, flat: Tensor) -> list[Tensor]:
        """A view of each run, so that one batched matmul serves all its matrices."""
        shape = (self.rows, self.columns)
        offset = flat.storage_offset()
        return [flat.as_strided((len(run), *shape), (run.step, shape[1], 1), offset + run.start) for run in self.runs]


def find_matrices(layout: FlatIndex, rank: int) -> tuple[list[MatrixGroup], list[slice]]:
    """The matrices that two factors of this rank would at least halve, and the spans of all other tensors."""
    starts_by_shape: dict[tuple[int, int], list[int]] = {}
    unfactored = []
    for name, span in layout.spans.items():
        shape = layout.shapes[name]
        rows, columns = shape[-2:] if len(shape) > 1 else (1, 1)
        if 2 * rank * (rows + columns) > rows * columns:
            unfactored.append(span)
        else:
            # A stack of experts is a stack of matrices.
            starts_by_shape.setdefault((rows, columns), []).extend(range(span.start, span.stop, rows * columns))
    return [MatrixGroup.of(rows, columns, starts) for (rows, columns), starts in starts_by_shape.items()], unfactored


def orthonormalize(rows: Tensor) -> Tensor:
    """For each factor of a batch, orthonormal rows that span the same space."""
    # MPS has no QR decomposition in torch 2.11, and the factors are small.
    columns = rows.mT.cpu() if device_kind(rows.device) == "mps" else rows.mT
    return torch.linalg.qr(columns).Q.mT.contiguous().to(rows.device)


def random_right_factors(groups: list[MatrixGroup], rank: int, device: torch.device) -> list[Tensor]:
    """A right factor for each matrix, the same on every island."""
    generator = torch.Generator().manual_seed(derive("lowrank"))
    return [torch.randn((sum(group.counts), rank, group.columns), generator=generator).to(device) for group in groups]
