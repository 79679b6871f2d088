"""A codec that sends each matrix as two thin, coarsely quantized factors."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.codecs import bits
from atoll.codecs.matrices import MatrixGroup, find_matrices, orthonormalize, random_right_factors
from atoll.core.flat_index import FlatIndex

# For each number of bits, the spacing of even levels that best fits a normal variable, in standard deviations.
_SPACING = {1: 1.596, 2: 0.996, 4: 0.335}
_BLOCK = 128


class LowRank:
    """One power iteration, warm-started from the last call's right factor (PowerSGD).

    The right factor is fitted to the left one as quantized, so it makes up for that error. Vectors, and matrices
    too thin to gain, are quantized block-wise. The payload is a bf16 scale for each right factor's row and each
    block, then all the codes.
    """

    def __init__(self, layout: FlatIndex, rank: int, num_bits: int, device: torch.device) -> None:
        self.rank = rank
        self.num_bits = num_bits
        self.device = device
        self.groups, self.unfactored = find_matrices(layout, rank)
        self.unfactored_sizes = [span.stop - span.start for span in self.unfactored]
        num_blocks = -(-sum(self.unfactored_sizes) // _BLOCK)
        self.scale_counts = []
        self.code_counts = []
        for group in self.groups:
            num_factor_rows = sum(group.counts) * rank
            self.scale_counts.append(num_factor_rows)
            self.code_counts += [num_factor_rows * group.rows, num_factor_rows * group.columns]
        self.scale_counts.append(num_blocks)
        self.code_counts.append(num_blocks * _BLOCK)
        self.num_bytes = 2 * sum(self.scale_counts) + bits.packed_size(sum(self.code_counts), num_bits)
        self._rights: list[Tensor] = []

    def state(self) -> dict[str, Tensor]:
        if not self._rights:
            self._rights = random_right_factors(self.groups, self.rank, self.device)
        return {f"{group.rows}x{group.columns}": right for group, right in zip(self.groups, self._rights, strict=True)}

    def encode(self, values: Tensor) -> Tensor:
        levels = []
        scales = []
        for group, right in zip(self.groups, self.state().values(), strict=True):
            left_levels = self._power_iteration(group, values, right)
            right_levels = self._quantize(right)
            levels += [left_levels, right_levels]
            scales.append(_best_scale(right_levels, right))
        rest = torch.cat([values[:0], *(values[span] for span in self.unfactored)])
        blocks = F.pad(rest, (0, -len(rest) % _BLOCK)).view(-1, _BLOCK)
        levels.append(self._quantize(blocks))
        scales.append(_best_scale(levels[-1], blocks))
        codes = torch.cat([part.flatten() for part in levels]).add_(self._max_level).to(torch.uint8)
        return torch.cat([torch.cat(scales).bfloat16().view(torch.uint8), bits.pack(codes, self.num_bits)])

    def decode(self, payloads: Sequence[Tensor]) -> "_Factors":
        count = len(payloads)
        split = 2 * sum(self.scale_counts)
        scales = torch.stack([payload[:split] for payload in payloads]).view(torch.bfloat16).float()
        codes = bits.unpack(
            torch.stack([payload[split:] for payload in payloads]), self.num_bits, sum(self.code_counts)
        )
        *factors, blocks = codes.float().sub_(self._max_level).split(self.code_counts, dim=1)
        *factor_scales, block_scales = scales.split(self.scale_counts, dim=1)
        lefts = []
        rights = []
        for group, left, right, scale in zip(self.groups, factors[::2], factors[1::2], factor_scales, strict=True):
            shape = (count, sum(group.counts), self.rank, -1)
            lefts.append(left.view(shape).transpose(0, 1).flatten(1, 2).mT)
            rights.append((right.view(shape) * scale.view(shape)).transpose(0, 1).contiguous())
        unfactored = (blocks.unflatten(1, (-1, _BLOCK)) * block_scales[..., None]).flatten(1)
        return _Factors(self, lefts, rights, unfactored[:, : sum(self.unfactored_sizes)])

    @property
    def _max_level(self) -> float:
        return (2**self.num_bits - 1) / 2

    def _power_iteration(self, group: MatrixGroup, values: Tensor, right: Tensor) -> Tensor:
        """Return the quantized left factors, and fit `right` to them in place."""
        batches = group.batches(values)
        left = torch.cat(list(map(torch.bmm, batches, right.mT.split(group.counts))))
        left = self._quantize(orthonormalize(left.mT))
        projected = torch.cat(list(map(torch.bmm, left.split(group.counts), batches)))
        # Two rows of `left` can round to the same levels, hence the ridge.
        gram = left @ left.mT + 1e-4 * group.rows * torch.eye(self.rank, device=self.device)
        right.copy_(torch.linalg.inv_ex(gram).inverse @ projected)  # `inv` would wait for the device.
        return left

    def _quantize(self, rows: Tensor) -> Tensor:
        """The nearest of the levels +-1/2, +-3/2 and so on, each row on its own scale."""
        if self.num_bits in _SPACING:
            spacing = rows.norm(dim=-1, keepdim=True) * (_SPACING[self.num_bits] / rows.shape[-1] ** 0.5)
        else:
            spacing = rows.abs().amax(-1, keepdim=True) / self._max_level
        return (rows / spacing.clamp_min_(1e-30)).floor_().add_(0.5).clamp_(-self._max_level, self._max_level)


def _best_scale(levels: Tensor, rows: Tensor) -> Tensor:
    """Least squares, so that the decoded row is never further from the values than zero is."""
    return ((levels * rows).sum(-1) / levels.square().sum(-1)).flatten()


@dataclass(frozen=True)
class _Factors:
    codec: LowRank
    lefts: list[Tensor]
    """For each group: (matrices, rows, payloads x rank), so that one matmul adds every payload."""
    rights: list[Tensor]
    """For each group: (matrices, payloads, rank, columns)."""
    unfactored: Tensor

    def add_to(self, target: Tensor, factors: Sequence[float]) -> None:
        weights = target.new_tensor(factors)
        for group, lefts, rights in zip(self.codec.groups, self.lefts, self.rights, strict=True):
            weighted = (rights * weights[:, None, None]).flatten(1, 2)
            runs = zip(group.batches(target), lefts.split(group.counts), weighted.split(group.counts), strict=True)
            for batch, left, right in runs:
                batch.baddbmm_(left, right)
        for span, part in zip(
            self.codec.unfactored, (weights @ self.unfactored).split(self.codec.unfactored_sizes), strict=True
        ):
            target[span].add_(part)
