"""The scales and offsets of a matrix's groups, and the search for those that round it best.

Tensors here are (groups, weights of a group, rows), so that each step works on one column of all rows at once.
"""

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from atoll.core.errors import UserError
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.quantization.encoders import ENCODERS, Encoder, Fields, half_bytes, reciprocal

_HEADROOM = 1.12
"""A block's units are chosen first, and its groups' scales may then come out larger than their ranges suggest."""
_MIN_IMPORTANCE = 1e-3
"""Relative to the group's highest. Beyond that, fp32 could not tell the candidates' errors apart."""
_CPU_SEARCH_VALUES = 1 << 19
_GPU_SEARCH_VALUES = 1 << 24
_REACHES = {8: (3.4, 4.9, 12), 16: (6.9, 8.9, 14), 32: (14.2, 16.9, 14), 64: (28.5, 32.6, 12), 255: (122.0, 127.0, 4)}
"""By the number of levels: between which levels a group's largest weight is tried, and at how many."""


@dataclass(frozen=True)
class Grid:
    """Each tensor is (groups, 1, rows). The units are those of each group's block, in the types that have factors."""

    encoder: Encoder
    scales: Tensor
    offsets: Tensor
    """Zeros in a type that has none."""
    scale_units: Tensor | None = None
    offset_units: Tensor | None = None

    @classmethod
    def for_weights(cls, weights: Tensor, encoder: Encoder) -> "Grid":
        """A grid with its units chosen. `fit` then sets its scales and offsets."""
        if not torch.stack(weights.aminmax()).isfinite().all():
            raise UserError("The model's weights hold NaN or infinity, so they cannot be quantized.")
        zeros = torch.zeros_like(weights[:, :1])
        grid = cls(encoder, zeros, zeros.clone())
        if not encoder.factors:
            return grid
        per_block = encoder.block_type.size // encoder.group_size

        def units(needed: Tensor) -> Tensor:
            largest = needed.unflatten(0, (-1, per_block)).amax(1)
            return encoder.unit_for(_HEADROOM * largest).repeat_interleave(per_block, 0)

        low = weights.amin(1, keepdim=True).clamp_(max=0)
        high = weights.amax(1, keepdim=True)
        if encoder.has_offset:
            return replace(grid, scale_units=units((high - low) / encoder.levels[-1]), offset_units=-units(-low))
        return replace(grid, scale_units=units(torch.maximum(high, -low) / -encoder.levels[0]))

    @classmethod
    def stored_in(cls, matrix: QuantizedTensor) -> "Grid":
        encoder = ENCODERS[matrix.block_type]
        assert matrix.block_type.unpack
        blocks = matrix.blocks.reshape(-1, matrix.block_type.num_bytes)
        _, scales, offsets = matrix.block_type.unpack(blocks)

        def by_group(values: Tensor) -> Tensor:
            return values.expand_as(scales).reshape(len(matrix), -1).T.contiguous()[:, None]

        grid = cls(encoder, by_group(scales), by_group(torch.zeros_like(scales) if offsets is None else offsets))
        if not encoder.factors:
            return grid
        halves = encoder.read_halves(blocks)[:, None]
        offset_units = by_group(-halves[..., 1:]) if encoder.has_offset else None
        return replace(grid, scale_units=by_group(halves[..., :1]), offset_units=offset_units)

    def __getitem__(self, index: slice | Tensor | tuple[slice, ...]) -> "Grid":
        """Some groups or rows. With slices, it shares their memory."""
        scale_units = None if self.scale_units is None else self.scale_units[index]
        offset_units = None if self.offset_units is None else self.offset_units[index]
        return Grid(self.encoder, self.scales[index], self.offsets[index], scale_units, offset_units)

    def nearest(self, weights: Tensor) -> Tensor:
        return self.encoder.round_((weights - self.offsets).mul_(reciprocal(self.scales)))

    def values(self, levels: Tensor) -> Tensor:
        return torch.addcmul(self.offsets, levels, self.scales)

    def fit(self, weights: Tensor, importance: Tensor | None = None) -> None:
        """Sets each group's scale and offset to the candidate with the least squared error.

        `importance` weighs the error of each column, and is (groups, weights of a group, 1).
        """
        if importance is None:
            importance = torch.ones_like(weights[..., :1])
        importance = (importance * reciprocal(importance.amax(1, keepdim=True))).clamp_(min=_MIN_IMPORTANCE)
        importance /= importance.sum(1, keepdim=True)
        search = _search_with_offsets if self.encoder.has_offset else _search_scales
        num_values = _CPU_SEARCH_VALUES if weights.is_cpu else _GPU_SEARCH_VALUES
        num_groups = num_values // (len(_candidates(self.encoder, weights.device)) * self.encoder.group_size)
        row_step = min(num_groups, weights.shape[2])
        group_step = num_groups // row_step
        for group in range(0, len(weights), group_step):
            groups = slice(group, group + group_step)
            for row in range(0, weights.shape[2], row_step):
                part = (groups, slice(None), slice(row, row + row_step))
                search(self[part], weights[part].contiguous(), importance[groups])

    def pack(self, levels: Tensor) -> Tensor:
        """The blocks, as (rows, bytes)."""
        encoder = self.encoder
        per_block = encoder.block_type.size // encoder.group_size
        num_rows = levels.shape[2]
        num_blocks = levels.numel() // encoder.block_type.size

        def by_block(values: Tensor) -> Tensor:
            return values.reshape(-1, num_rows).T.reshape(num_blocks, -1)

        def factors(values: Tensor, units: Tensor | None) -> Tensor:
            if units is None or not encoder.factors:
                return values.new_empty(0)
            return by_block((encoder.factors_of(values, units) - encoder.factors[0]).to(torch.uint8))

        halves = [self.scales if self.scale_units is None else self.scale_units]
        if encoder.has_offset:
            halves.append(self.offsets if self.offset_units is None else -self.offset_units)
        fields = Fields(
            codes=by_block(encoder.codes(levels)),
            halves=half_bytes(torch.cat([by_block(each[::per_block]) for each in halves], 1)),
            factors=factors(self.scales, self.scale_units),
            offset_factors=factors(self.offsets, self.offset_units),
        )
        return torch.cat(encoder.pack(fields), 1).view(num_rows, -1)


def in_groups(columns: Tensor, encoder: Encoder) -> Tensor:
    """From (columns, rows) to (groups, weights of a group, rows)."""
    return columns.unflatten(0, (-1, encoder.group_size))


def _search_scales(grid: Grid, weights: Tensor, importance: Tensor) -> None:
    """A candidate decides the levels. Their best scale follows by least squares."""
    low = weights.amin(1, keepdim=True)
    high = weights.amax(1, keepdim=True)
    extreme = torch.where(high > -low, high, low)
    levels = grid.encoder.round_(weights * reciprocal(extreme) * _candidates(grid.encoder, weights.device))
    weighted = levels * importance
    squares = levels.mul_(weighted).sum(2, keepdim=True)
    products = weighted.mul_(weights).sum(2, keepdim=True)
    scales = grid.encoder.storable(products * reciprocal(squares), grid.scale_units)
    errors = scales * (scales * squares - 2 * products)  # Less the weights' own squares, which all share.
    grid.scales.copy_(scales.gather(0, errors.min(0, keepdim=True).indices)[0])


def _search_with_offsets(grid: Grid, weights: Tensor, importance: Tensor) -> None:
    encoder = grid.encoder
    low = weights.amin(1, keepdim=True)
    if encoder.factors:
        low.clamp_(max=0)  # These types hold no positive offset.
    spread = weights.amax(1, keepdim=True) - low
    first, last = _candidates(encoder, weights.device).chunk(2, 1)
    levels = encoder.round_(((weights - low) * reciprocal(spread) * (last - first)).add_(first))
    mean = (weights * importance).sum(1, keepdim=True)
    weighted = levels * importance
    mean_levels = weighted.sum(2, keepdim=True)
    variances = levels.mul_(weighted).sum(2, keepdim=True).sub_(mean_levels.square()).clamp_(min=0)
    covariances = weighted.mul_(weights - mean).sum(2, keepdim=True)
    # The candidate's own scale stays where the levels are all the same.
    fitted = torch.where(variances > 1e-3, covariances / variances, spread / (last - first))
    if encoder.factors:
        fitted = torch.maximum(fitted, mean * reciprocal(mean_levels))
    scales = encoder.storable(fitted, grid.scale_units)
    best_offsets = mean - scales * mean_levels
    offsets = encoder.storable(best_offsets, grid.offset_units)
    errors = scales * (scales * variances - 2 * covariances) + (offsets - best_offsets).square_()
    best = errors.min(0, keepdim=True).indices
    grid.scales.copy_(scales.gather(0, best)[0])
    grid.offsets.copy_(offsets.gather(0, best)[0])


@cache
def _candidates(encoder: Encoder, device: torch.device) -> Tensor:
    """The levels, not yet rounded, at which a group's extreme weights are tried, as (candidates, 1 or 2, 1, 1).

    The first candidate is the usual choice, which puts them on the outermost levels.
    """
    levels = encoder.levels
    if encoder.has_offset:
        # A Fibonacci lattice covers the square of both ends evenly with few points.
        steps = torch.arange(21)
        insets = (torch.stack([steps, steps * 13 % 21], 1) + 0.5) / 21 * 1.15 - 0.65
        insets = torch.cat([torch.zeros(1, 2), insets])
        ends = torch.stack([insets[:, 0], levels[-1] - insets[:, 1]], 1)
    elif isinstance(levels, range):
        ends = torch.cat([torch.tensor([levels[0]]), -torch.linspace(*_REACHES[len(levels)])])[:, None]
    else:
        # The two sides of a table differ, so the largest weight is tried on both.
        stretch = torch.tensor([1.0, 0.9, 0.935, 0.97, 1.03, 1.065, 1.1])
        ends = torch.cat([levels[0] * stretch, levels[-1] * stretch])[:, None]
    return ends[..., None, None].to(device)
