"""The matrices in a flat tensor, grouped so that low-rank methods can work on many at once."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from atoll.core.flat_index import FlatIndex
from atoll.core.seeds import derive


@dataclass(frozen=True)
class MatrixGroup:
    """Matrices of one shape, whose factors are worked on in one batch."""

    rows: int
    columns: int
    runs: list[range]
    """Where they start. Each run is evenly spaced, as one layer's matrix is from block to block."""

    @classmethod
    def of(cls, rows: int, columns: int, starts: list[int]) -> "MatrixGroup":
        for period in range(1, len(starts) + 1):
            gaps = {later - start for start, later in zip(starts, starts[period:], strict=False)}
            if len(gaps) <= 1:
                break
        gap = gaps.pop() if gaps else starts[-1] + 1
        return cls(rows, columns, [range(start, starts[-1] + 1, gap) for start in starts[:period]])

    @cached_property
    def counts(self) -> list[int]:
        return [len(run) for run in self.runs]

    def batches(self, flat: Tensor) -> list[Tensor]:
        """A view of each run, so that one product serves all its matrices."""
        shape = (self.rows, self.columns)
        offset = flat.storage_offset()
        return [flat.as_strided((len(run), *shape), (run.step, shape[1], 1), offset + run.start) for run in self.runs]


def find_matrices(layout: FlatIndex, rank: int) -> tuple[list[MatrixGroup], list[slice]]:
    """Those that two factors of this rank would at least halve, and where the other tensors lie."""
    shapes: dict[tuple[int, int], list[int]] = {}
    whole = []
    for name, span in layout.spans.items():
        shape = layout.shapes[name]
        rows, columns = shape[-2:] if len(shape) > 1 else (1, 1)
        if 2 * rank * (rows + columns) > rows * columns:
            whole.append(span)
        else:
            # A stack of experts is a stack of matrices.
            shapes.setdefault((rows, columns), []).extend(range(span.start, span.stop, rows * columns))
    return [MatrixGroup.of(*shape, starts) for shape, starts in shapes.items()], whole


def random_rights(groups: list[MatrixGroup], rank: int, device: torch.device) -> list[Tensor]:
    """A right factor for each matrix, the same on every island."""
    generator = torch.Generator().manual_seed(derive("lowrank"))
    return [torch.randn((sum(g.counts), rank, g.columns), generator=generator).to(device) for g in groups]
