"""The embedding and the loss, one tile of the vocabulary at a time (ZeRO-Infinity's tiling)."""

import torch
from torch import Tensor

from atoll.models.head import Head
from atoll.parallel.offload.units import OffloadUnit

CHUNK_TOKENS = 1024


def places_in(tile: OffloadUnit, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Where the tile's tokens are among `ids`, and their rows in it."""
    where = ((ids >= tile.rows.start) & (ids < tile.rows.stop)).nonzero()[:, 0]
    return where, ids[where] - tile.rows.start


class TiledSoftmax:
    """Of a few tokens. Every tile is `add`ed, and then for the gradient each comes `back`."""

    def __init__(self, x: Tensor, targets: Tensor) -> None:
        self._x, self._targets = x, targets
        self._total = x.new_full((len(x), 1), -torch.inf, dtype=torch.float32)
        self._wanted = torch.zeros_like(self._total)

    @property
    def loss(self) -> float:
        return (self._total - self._wanted).cpu().sum(dtype=torch.float64).item()

    def add(self, tile: OffloadUnit, head: Head) -> list[Tensor]:
        """It returns what `score` would."""
        odds, top, *_ = scored = self.score(tile, head)
        torch.logaddexp(self._total, odds.sum(1, keepdim=True).log_().add_(top), out=self._total)
        return scored

    def score(self, tile: OffloadUnit, head: Head) -> list[Tensor]:
        logits, (where, rows) = head.logits(self._x), places_in(tile, self._targets)
        self._wanted[where, 0] = logits[where, rows]
        slope, top = head.slope(logits), logits.amax(1, keepdim=True)
        return [logits.sub_(top).exp_(), top, *([] if slope is None else [slope])]

    def back(self, tile: OffloadUnit, head: Head, scored: list[Tensor], factor: float) -> Tensor:
        """This tile's term of the input's gradient. Its own is added to its `.grad`."""
        odds, top, *slope = scored
        d_logits = odds.mul_((top - self._total).exp_())
        d_logits[places_in(tile, self._targets)] -= 1
        return head.backward(self._x, head.weight, d_logits, slope[0] if slope else None, factor)


def softmaxes(x: Tensor, targets: Tensor) -> list[TiledSoftmax]:
    count = -(-len(x) // CHUNK_TOKENS)
    return [TiledSoftmax(*chunk) for chunk in zip(x.tensor_split(count), targets.tensor_split(count), strict=True)]
