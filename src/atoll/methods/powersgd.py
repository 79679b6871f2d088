"""`--sync powersgd`: low-rank gradients, projected on a basis that all islands share (Vogels et al., 2019)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from atoll.codecs.matrices import find_matrices, orthonormalize, random_right_factors
from atoll.sync.base import NOT_OURS, Replica, SyncPolicy
from atoll.sync.presets import SyncMethod


class PowerSgd(SyncPolicy):
    """Odd steps project on a basis of the rows, and even steps on one of the columns, as in the authors' code.

    Each sum of projections gives the next step's basis, so two steps make one power iteration and each waits for one
    exchange. What an island's projection missed is added to its next gradient. Vectors are not compressed.
    """

    sums = True

    def __init__(self, replica: Replica, rank: int) -> None:
        self._gradients = replica.gradients
        self._error = torch.zeros_like(replica.weights)
        self._groups, self._unfactored = find_matrices(replica.layout, rank)
        device = replica.weights.device
        generator = torch.Generator().manual_seed(0)
        shapes = [(sum(group.counts), rank, group.rows) for group in self._groups]
        lefts = [torch.randn(shape, generator=generator).to(device) for shape in shapes]
        rights = random_right_factors(self._groups, rank, device)
        self._bases = [[orthonormalize(factor) for factor in side] for side in (lefts, rights)]
        """Indexed by the step's parity, then by matrix group. Each is (matrices, rank, rows or columns)."""
        self._sent_factors: list[Tensor] = []

    def send(self, step: int, unmerged: Sequence[Tensor]) -> Tensor:
        values = self._gradients.add_(self._error)
        self._sent_factors = [
            torch.cat([basis @ batch.mT for batch, basis in self._batches(values, step, index)])
            for index in range(len(self._groups))
        ]
        parts = [factor.flatten() for factor in self._sent_factors] + [values[span] for span in self._unfactored]
        return torch.cat(parts).view(torch.uint8)

    def merge(self, step: int, payloads: Sequence[Tensor], own_index: int) -> None:
        total = torch.stack(list(payloads)).view(torch.float32).sum(0)
        next_bases = self._bases[1 - step % 2]
        if not total.isfinite().all():
            self._gradients.fill_(math.nan)
            return
        sizes = [basis.numel() for basis in next_bases] + [span.stop - span.start for span in self._unfactored]
        parts = total.split(sizes)
        if own_index != NOT_OURS:
            self._expand(self._error.copy_(self._gradients), step, self._sent_factors, beta=1, alpha=-1)
        factors = [part.view_as(basis) for part, basis in zip(parts, next_bases, strict=False)]
        self._expand(self._gradients, step, factors, beta=0, alpha=1)
        for span, part in zip(self._unfactored, parts[len(factors) :], strict=True):
            self._gradients[span] = part
            self._error[span] = 0
        for basis, factor in zip(next_bases, factors, strict=True):
            basis.copy_(orthonormalize(factor))

    def common_state(self) -> dict[str, Tensor]:
        return {
            f"basis/{side}/{group.rows}x{group.columns}": basis
            for side, bases in enumerate(self._bases)
            for group, basis in zip(self._groups, bases, strict=True)
        }

    def own_state(self) -> dict[str, Tensor]:
        return {"error": self._error}

    def _batches(self, flat: Tensor, step: int, index: int) -> list[tuple[Tensor, Tensor]]:
        """A group's matrices, transposed so that their rows lie along this step's basis, and that basis."""
        group = self._groups[index]
        oriented = [batch if step % 2 else batch.mT for batch in group.batches(flat)]
        return list(zip(oriented, self._bases[step % 2][index].split(group.counts), strict=True))

    def _expand(self, flat: Tensor, step: int, factors: Sequence[Tensor], beta: int, alpha: int) -> None:
        """flat = beta x flat + alpha x the matrices that the factors stand for in this step's basis."""
        for index, (group, factor) in enumerate(zip(self._groups, factors, strict=True)):
            for (batch, basis), part in zip(self._batches(flat, step, index), factor.split(group.counts), strict=True):
                batch.baddbmm_(part.mT, basis, beta=beta, alpha=alpha)


class PowerSgdMethod(SyncMethod):
    state_copies = 1

    def make_policy(self, replica: Replica, shared: Tensor | None) -> SyncPolicy:
        return PowerSgd(replica, self.settings.rank)

    def describe(self) -> str:
        return f"gradients at rank {self.settings.rank} (PowerSGD)"


SYNC_METHODS = {"powersgd": PowerSgdMethod}
