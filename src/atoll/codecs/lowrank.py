"""Each matrix as the product of two thin, coarsely quantised factors."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.codecs import bits
from atoll.codecs.matrices import find_matrices, random_rights
from atoll.core.flat_index import FlatIndex

# For each width in bits, the spacing of even levels that best fits a normal variable, in standard deviations.
_SPACING = {1: 1.596, 2: 0.996, 4: 0.335}
_BLOCK = 128


class LowRank:
    """One power iteration, warm-started from the last call's right factor (PowerSGD).

    The right factor is fitted to the left one as quantised, so it makes up for that rounding. Vectors, and matrices
    too thin to gain, are quantised whole in blocks. The payload is a bf16 scale for each right factor's row and each
    block, then all the codes.
    """

    def __init__(self, layout: FlatIndex, rank: int, width: int, device: torch.device) -> None:
        self.rank = rank
        self.width = width
        self.device = device
        self.groups, self.whole = find_matrices(layout, rank)
        self.whole_sizes = [span.stop - span.start for span in self.whole]
        num_blocks = -(-sum(self.whole_sizes) // _BLOCK)
        self.scale_counts = [*(sum(group.counts) * rank for group in self.groups), num_blocks]
        self.code_counts = [sum(g.counts) * rank * side for g in self.groups for side in (g.rows, g.columns)]
        self.code_counts.append(num_blocks * _BLOCK)
        self.num_bytes = 2 * sum(self.scale_counts) + bits.packed_size(sum(self.code_counts), width)
        self._rights: list[Tensor] = []

    def state(self) -> dict[str, Tensor]:
        if not self._rights:
            self._rights = random_rights(self.groups, self.rank, self.device)
        return {f"{g.rows}x{g.columns}": right for g, right in zip(self.groups, self._rights, strict=True)}

    def encode(self, values: Tensor) -> Tensor:
        levels = []
        scales = []
        for group, right in zip(self.groups, self.state().values(), strict=True):
            batches = group.batches(values)
            left = torch.cat(list(map(torch.bmm, batches, right.mT.split(group.counts))))
            left = self._levels(torch.linalg.qr(left).Q.mT.contiguous())
            fitted = torch.cat(list(map(torch.bmm, left.split(group.counts), batches)))
            # Two rows of `left` can round to the same levels.
            gram = left @ left.mT + 1e-4 * group.rows * torch.eye(self.rank, device=self.device)
            right.copy_(torch.linalg.inv(gram) @ fitted)
            levels += [left, self._levels(right)]
            scales.append(_best_scale(levels[-1], right))
        rest = torch.cat([values[:0], *(values[span] for span in self.whole)])
        blocks = F.pad(rest, (0, -len(rest) % _BLOCK)).view(-1, _BLOCK)
        levels.append(self._levels(blocks))
        scales.append(_best_scale(levels[-1], blocks))
        codes = torch.cat([part.flatten() for part in levels]).add_(self._middle).to(torch.uint8)
        return torch.cat([torch.cat(scales).bfloat16().view(torch.uint8), bits.pack(codes, self.width)])

    def decode(self, payloads: Sequence[Tensor]) -> "_Factors":
        count = len(payloads)
        split = 2 * sum(self.scale_counts)
        scales = torch.stack([payload[:split] for payload in payloads]).view(torch.bfloat16).float()
        codes = bits.unpack(torch.stack([payload[split:] for payload in payloads]), self.width, sum(self.code_counts))
        *factors, blocks = codes.float().sub_(self._middle).split(self.code_counts, dim=1)
        *factor_scales, block_scales = scales.split(self.scale_counts, dim=1)
        lefts = []
        rights = []
        for group, left, right, scale in zip(self.groups, factors[::2], factors[1::2], factor_scales, strict=True):
            shape = (count, sum(group.counts), self.rank, -1)
            lefts.append(left.view(shape).transpose(0, 1).flatten(1, 2).mT)
            rights.append((right.view(shape) * scale.view(shape)).transpose(0, 1).contiguous())
        whole = (blocks.unflatten(1, (-1, _BLOCK)) * block_scales[..., None]).flatten(1)
        return _Factors(self, lefts, rights, whole[:, : sum(self.whole_sizes)])

    @property
    def _middle(self) -> float:
        return (2**self.width - 1) / 2

    def _levels(self, rows: Tensor) -> Tensor:
        """The nearest of the levels +-1/2, +-3/2 and so on, each row on its own scale."""
        if self.width in _SPACING:
            spacing = rows.norm(dim=-1, keepdim=True) * (_SPACING[self.width] / rows.shape[-1] ** 0.5)
        else:
            spacing = rows.abs().amax(-1, keepdim=True) / self._middle
        return (rows / spacing.clamp_min_(1e-30)).floor_().add_(0.5).clamp_(-self._middle, self._middle)


def _best_scale(levels: Tensor, rows: Tensor) -> Tensor:
    """Least squares, so that the code is never further from the values than zero is."""
    return ((levels * rows).sum(-1) / levels.square().sum(-1)).flatten()


@dataclass(frozen=True)
class _Factors:
    codec: LowRank
    lefts: list[Tensor]
    """For each group: (matrices, rows, payloads x rank), so that one product adds every payload."""
    rights: list[Tensor]
    """For each group: (matrices, payloads, rank, columns)."""
    whole: Tensor

    def add_to(self, target: Tensor, factors: Sequence[float]) -> None:
        weights = target.new_tensor(factors)
        for group, lefts, rights in zip(self.codec.groups, self.lefts, self.rights, strict=True):
            weighted = (rights * weights[:, None, None]).flatten(1, 2)
            factors_by_run = (lefts.split(group.counts), weighted.split(group.counts))
            for batch, left, right in zip(group.batches(target), *factors_by_run, strict=True):
                batch.baddbmm_(left, right)
        for span, part in zip(self.codec.whole, (weights @ self.whole).split(self.codec.whole_sizes), strict=True):
            target[span].add_(part)
