"""Shares out a model's bytes among its matrices, by the error that each byte removes."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from atoll.calibration.matrices import WeightMatrix
from atoll.calibration.sensitivity import Sensitivity
from atoll.calibration.target import QuantizationTarget
from atoll.core import mapped
from atoll.core.errors import UserError
from atoll.core.units import scaled
from atoll.kernels.quantized.block_types import Q3_K, Q4_K, BlockType
from atoll.kernels.quantized.tensor import dequantized
from atoll.quantization.encoders import ENCODERS
from atoll.quantization.grid import in_groups
from atoll.quantization.hessian import Hessian
from atoll.quantization.mixes import MIXES, TypeChoice, allocate
from atoll.quantization.rounding import round_to_nearest

_HEADER_BYTES = 160
"""For a tensor's name, shape and padding in a file."""
_SAMPLED_ROWS = 48
_USUAL_SHARE = 0.5
"""Of a matrix's error, about this much is left after error feedback."""
_HEAD_SHARE = 0.2
"""Where nothing is measured, the head counts as this share of all matrices together."""


class Budget:
    """Matrices get their types one by one, each by a new plan for the bytes and the matrices that are left.

    How much error feedback helps a matrix shows only at its turn. Until then it is taken from its like in other blocks.
    """

    def __init__(
        self,
        matrices: Sequence[WeightMatrix],
        weights: Mapping[str, Tensor],
        target: QuantizationTarget,
        kept: Mapping[str, BlockType],
    ) -> None:
        """`weights` has each tensor once. The matrices in `kept` have no choice of type."""
        mix = MIXES[target.mix]
        self._matrices = {matrix.name: matrix for matrix in matrices}
        self._weights = weights
        self._types = {
            name: (kept[name],) if name in kept else mix.choices(matrix.width, matrix.is_head)
            for name, matrix in self._matrices.items()
        }
        if target.max_bytes is None:
            self._spare = sum(
                matrix.num_bytes(kept[name])
                if name in kept
                else math.ceil(matrix.num_weights * mix.default_bits(matrix.width, matrix.is_head) / 8)
                for name, matrix in self._matrices.items()
            )
        else:
            self._spare = self._bytes_for_matrices(target.max_bytes)
        if self._spare >= sum(matrix.num_weights for matrix in matrices) * Q4_K.bits_per_weight / 8:
            # Q3_K is the slowest to multiply, and gains little while there are bytes for four bits.
            self._types = {name: tuple(t for t in each if t != Q3_K) or each for name, each in self._types.items()}
        self._sensitivities: Mapping[str, Sensitivity] = {}
        self._errors: dict[str, list[float]] = {}
        self._shares: defaultdict[str, list[float]] = defaultdict(lambda: [_USUAL_SHARE] * 2)
        self._chosen: dict[str, BlockType] = {}

    def measure(self, sensitivities: Mapping[str, Sensitivity], device: torch.device) -> None:
        """Finds each matrix's error in each of its types. One without a sensitivity counts as a typical matrix."""
        self._sensitivities = sensitivities
        sizes = {}
        for name, matrix in self._matrices.items():
            self._errors[name], sizes[name] = self._sampled_errors(matrix, sensitivities.get(name), device)
        typical = statistics.median([sizes[name] for name in sensitivities] or [1.0])
        for name, matrix in self._matrices.items():
            if name not in sensitivities:
                count = max(_HEAD_SHARE * len(sizes), 1) if matrix.is_head else 1
                self._errors[name] = [count * typical * error / (sizes[name] or 1) for error in self._errors[name]]

    def choose(self, matrix: WeightMatrix, hessian: Hessian | None = None) -> BlockType:
        """The first call for a matrix decides."""
        name = matrix.name
        if name not in self._chosen:
            shares = {role: statistics.fmean(each) for role, each in self._shares.items()}
            choices = {
                each.name: self._choices(each, shares.get(each.role, _USUAL_SHARE))
                for each in self._matrices.values()
                if each.name not in self._chosen
            }
            if hessian and name in self._sensitivities:
                columns = self._sensitivities[name].columns
                share = ((hessian.remaining_shares() * columns).sum() / columns.sum()).item()
                self._shares[matrix.role].append(share)
                choices[name] = self._choices(matrix, share)
            choice = allocate(choices, self._spare)[name]
            self._spare -= choice.num_bytes
            self._chosen[name] = choice.block_type
        return self._chosen[name]

    def _choices(self, matrix: WeightMatrix, share: float) -> list[TypeChoice]:
        pairs = zip(self._types[matrix.name], self._errors[matrix.name], strict=True)
        return [TypeChoice(matrix.num_bytes(block_type), share * error, block_type) for block_type, error in pairs]

    def _bytes_for_matrices(self, max_bytes: int) -> int:
        others = [tensor for name, tensor in self._weights.items() if name not in self._matrices]
        fixed = sum(max(4 * tensor.numel(), tensor.nbytes) for tensor in others) + _HEADER_BYTES * len(self._weights)
        least = fixed + sum(min(map(matrix.num_bytes, self._types[name])) for name, matrix in self._matrices.items())
        if least > max_bytes:
            raise UserError(
                f"The weights do not fit --quantize-size: it leaves them {scaled(max_bytes, 'B')}, and their smallest "
                f"types take {scaled(least, 'B')}. Raise it by {math.ceil((least - max_bytes) / 1000):,} kB or more."
            )
        return max_bytes - fixed

    def _sampled_errors(
        self, matrix: WeightMatrix, sensitivity: Sensitivity | None, device: torch.device
    ) -> tuple[list[float], float]:
        """The cost of plain rounding in each type, and of setting all weights to zero."""
        rows = sample_rows(matrix, self._weights[matrix.name], sensitivity, device)
        columns = sensitivity.columns if sensitivity else torch.ones(matrix.width, device=device)
        differences = []
        for block_type in self._types[matrix.name]:
            encoder = ENCODERS[block_type]
            grid, levels = round_to_nearest(rows, encoder, in_groups(columns[:, None], encoder))
            differences.append(rows - grid.values(levels).flatten(0, 1).T)
        *errors, size = (torch.stack([*differences, rows]).square().mean(1) @ columns).tolist()
        return errors, size


def sample_rows(matrix: WeightMatrix, stored: Tensor, sensitivity: Sensitivity | None, device: torch.device) -> Tensor:
    """Some rows in fp32, drawn at even steps in proportion to their sensitivity."""
    weights = (
        sensitivity.rows.cpu().double() if sensitivity else torch.ones(matrix.num_weights // matrix.width).double()
    )
    totals = weights.cumsum(0)
    indices = torch.searchsorted(totals, (torch.arange(_SAMPLED_ROWS) + 0.5) / _SAMPLED_ROWS * totals[-1])
    experts = indices // matrix.shape[-2]
    rows = []
    for expert in experts.unique().tolist():
        own = matrix.of_expert(stored, expert)
        rows.append(dequantized(own.index_select(0, indices[experts == expert] % len(own)), torch.float32))
        mapped.release(own)
    return torch.cat(rows).to(device)
