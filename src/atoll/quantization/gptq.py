"""Rounding that minimizes the error of a layer's outputs: error feedback (GPTQ), then fitted scales (decoupleQ).

Columns are rounded from the Hessian's last to its first, and each one's error moves the targets of those that are left.
With the Hessian as L D L.T, that takes no inverse (LDLQ, from QuIP). Weights are (columns in its order, rows).
"""

import torch
from torch import Tensor

from atoll.kernels.quantized.block_types import BlockType
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.quantization.encoders import ENCODERS, Encoder, reciprocal
from atoll.quantization.grid import Grid, in_groups
from atoll.quantization.hessian import SPAN, Hessian
from atoll.quantization.rounding import float_rows

CHUNK_WEIGHTS = 1 << 23
_PANEL = 256
"""So many columns take the feedback of all earlier ones in one large matmul."""
_ALTERNATIONS = 1


@torch.no_grad()
def quantize_calibrated(
    weight: Tensor, block_type: BlockType, hessian: Hessian, base: QuantizedTensor | None = None
) -> QuantizedTensor:
    """For a `weight` that is (outputs, inputs). The result lies where `weight` does.

    `base` is a matrix of the same type that `weight` was fine-tuned from. A row takes its scales if that is better.
    """
    encoder = ENCODERS[block_type]
    device = hessian.order.device
    group_order = hessian.order[:: encoder.group_size] // encoder.group_size

    def packed(weights: Tensor, grid: Grid, is_fitted: bool) -> tuple[Tensor, Tensor]:
        levels = round_with_feedback(weights, grid, hessian, fits_scales=not is_fitted)
        differences = weights - grid.values(levels).flatten(0, 1)
        for _ in range(_ALTERNATIONS):
            refine(differences, grid, levels, hessian)
        levels = in_groups(levels.flatten(0, 1)[hessian.order.argsort()], encoder)
        return grid[group_order.argsort()].pack(levels), differences

    blocks = torch.empty(block_type.blocks_shape(weight.shape), dtype=torch.uint8, device=weight.device)
    for span, rows in float_rows(weight, CHUNK_WEIGHTS, device):
        weights = rows.T.contiguous()
        del rows
        grid = Grid.for_weights(in_groups(weights, encoder), encoder)[group_order]
        weights = weights[hessian.order]
        best, differences = packed(weights, grid, is_fitted=False)
        if base is not None:
            errors = hessian.errors(differences)
            base_grid = Grid.stored_in(base.with_blocks(base.blocks[span].to(device)))
            other, differences = packed(weights, base_grid[group_order], is_fitted=True)
            best = torch.where((hessian.errors(differences) <= errors)[:, None], other, best)
        blocks[span].copy_(best)
    return QuantizedTensor(blocks, block_type)


def round_with_feedback(weights: Tensor, grid: Grid, hessian: Hessian, fits_scales: bool) -> Tensor:
    """The levels, in groups. With `fits_scales`, each group of `grid` is fitted to its targets when its turn comes."""
    encoder = grid.encoder
    size = encoder.group_size
    lower = hessian.lower
    dtype = hessian.matrix.dtype
    levels = torch.empty_like(weights)
    differences = torch.empty_like(weights, dtype=dtype)
    for start in reversed(range(0, len(weights), _PANEL)):
        stop = min(start + _PANEL, len(weights))
        feedback = (lower[stop:, start:stop].to(dtype).T @ differences[stop:]).float()
        for first in reversed(range(start, stop, SPAN)):
            span = slice(first, first + SPAN)
            own = lower[span, span].T
            shifts = feedback[first - start : span.stop - start]
            targets = weights[span] + torch.linalg.solve_triangular(own, shifts, upper=True)
            groups = grid[first // size : span.stop // size]
            if fits_scales:
                groups.fit(in_groups(targets, encoder), in_groups(hessian.pivots[span, None], encoder))
            scales, offsets = (each.expand(-1, size, -1).flatten(0, 1) for each in (groups.scales, groups.offsets))
            _round_span(targets.sub_(offsets), scales, own, encoder, levels[span])
            difference = weights[span] - torch.addcmul(offsets, levels[span], scales)
            feedback[: first - start].addmm_(lower[span, start:first].T, difference)
            differences[span] = difference
    return in_groups(levels, encoder)


def _round_span(targets: Tensor, scales: Tensor, upper: Tensor, encoder: Encoder, levels: Tensor) -> None:
    """Fills `levels`. This is the only loop over single columns, so it makes few calls."""
    errors = torch.zeros_like(targets)
    by_row = errors.T
    rounded = []
    columns = zip(targets, scales, reciprocal(scales), upper.contiguous(), errors, strict=True)
    for target, scale, inverse, coefficients, error in reversed(list(columns)):
        level = encoder.round_(torch.addmv(target, by_row, coefficients).mul_(inverse))
        torch.addcmul(target, level, scale, value=-1, out=error)
        rounded.append(level)
    torch.stack(rounded[::-1], out=levels)


def refine(differences: Tensor, grid: Grid, levels: Tensor, hessian: Hessian) -> None:
    """One alternation: each group gets the best scale and offset for its levels, then its best change of a level.

    It updates `grid`, `levels` and `differences`, which are the weights less their values. No row's error rises.
    """
    size = grid.encoder.group_size
    rounded = differences.to(hessian.matrix.dtype)
    for start in range(0, len(differences), _PANEL):
        panel = slice(start, start + _PANEL)
        slopes = (hessian.matrix[panel] @ rounded).float()
        curvature = hessian.matrix[panel, panel].float()
        for first in range(0, len(slopes), size):
            own = slice(first, first + size)
            index = (start + first) // size
            group = grid[index : index + 1]
            change = _refit_scales(group, levels[index], slopes[own], curvature[own, own])
            slope = torch.addmm(slopes[own], curvature[own, own], change, alpha=-1)
            change += _move_one_level(group, levels[index], slope, curvature[own, own].diagonal()[:, None])
            slopes[own.stop :].addmm_(curvature[own.stop :, own], change, alpha=-1)
            differences[panel][own] -= change
        rounded[panel] = differences[panel]


def _refit_scales(group: Grid, levels: Tensor, slopes: Tensor, curvature: Tensor) -> Tensor:
    """Returns the change of the group's values. A change `c` lowers a row's error by `2 c.slopes - c.curvature.c`."""
    encoder = group.encoder
    curved = curvature @ levels
    scale_slope = (levels * slopes).sum(0)
    scale_curvature = (levels * curved).sum(0)
    if encoder.has_offset:
        offset_slope = slopes.sum(0)
        offset_curvature = curvature.sum()
        coupling = curved.sum(0) / offset_curvature
        # What is left for the scale to do, if the offset follows it.
        scale_slope -= coupling * offset_slope
        scale_curvature = (scale_curvature - coupling.square() * offset_curvature).clamp_(min=0)
    scales = encoder.storable(group.scales + scale_slope * reciprocal(scale_curvature), group.scale_units)
    offsets = group.offsets
    if encoder.has_offset:
        step = offset_slope / offset_curvature - coupling * (scales - group.scales)
        offsets = encoder.storable(offsets + step, group.offset_units)
    change = torch.addcmul((offsets - group.offsets)[0], levels, (scales - group.scales)[0])
    is_better = (change * torch.addmm(slopes, curvature, change, beta=2, alpha=-1)).sum(0) > 0
    group.scales.copy_(torch.where(is_better, scales, group.scales))
    group.offsets.copy_(torch.where(is_better, offsets, group.offsets))
    return change.mul_(is_better)


def _move_one_level(group: Grid, levels: Tensor, slopes: Tensor, curvatures: Tensor) -> Tensor:
    scales = group.scales[0]
    steps = group.encoder.round_(torch.addcmul(levels, slopes / curvatures, reciprocal(scales))).sub_(levels)
    changes = steps * scales
    gain, column = (changes * (2 * slopes - changes * curvatures)).max(0, keepdim=True)
    steps = torch.zeros_like(steps).scatter_(0, column, steps.gather(0, column) * (gain > 0))
    levels += steps
    return steps.mul_(scales)
