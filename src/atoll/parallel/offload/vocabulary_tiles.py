"""The embedding and the loss, one tile of the vocabulary at a time (ZeRO-Infinity's tiling)."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from atoll.kernels.base import PartialSoftmax
from atoll.models.head import Head
from atoll.models.logits_loss import LogitsLoss, LogitsObjective
from atoll.models.token_loss import TokenLoss, even_chunks
from atoll.parallel.offload.units import OffloadUnit

CHUNK_TOKENS = 1024


def tokens_in(tile: OffloadUnit, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of the `ids` that lie in this tile, and their rows within the tile."""
    tokens = ((ids >= tile.rows.start) & (ids < tile.rows.stop)).nonzero()[:, 0]
    return tokens, ids[tokens] - tile.rows.start


class TiledSoftmax:
    """The loss of one chunk of tokens. Call `add` for every tile, then `finish_chunks`, then `backward` for each."""

    def __init__(self, hidden: Tensor, targets: Tensor, chunk: slice, token_loss: TokenLoss) -> None:
        self.chunk = chunk
        self._hidden = hidden[chunk]
        self._targets = targets[chunk]
        self._temperature = token_loss.objective.temperature
        self._logsumexp = hidden.new_full((len(self._hidden), 1), -torch.inf, dtype=torch.float32)
        self._target_logits = torch.zeros_like(self._logsumexp)
        self.d_logprobs: Tensor | None = None

    def add(self, tile: Head) -> PartialSoftmax:
        settings = tile.logit_settings(self._temperature)
        softmax, target_logits = tile.partial_softmax(self._hidden, self._targets, settings)
        self._target_logits += target_logits
        torch.logaddexp(self._logsumexp, softmax.logsumexp(), out=self._logsumexp)
        return softmax

    @property
    def logprobs(self) -> Tensor:
        return (self._target_logits - self._logsumexp)[:, 0]

    def backward(self, tile: Head, softmax: PartialSoftmax | None) -> Tensor:
        """This tile's term of the hidden states' gradient. `softmax` is what `add` gave, or None to recompute it."""
        assert self.d_logprobs is not None
        settings = tile.logit_settings(self._temperature)
        if softmax is None:
            softmax, _ = tile.partial_softmax(self._hidden, self._targets, settings)
        gradient = partial(softmax.gradient, self._logsumexp, self._targets, settings)
        return tile.backward(self._hidden, gradient, self.d_logprobs / self._temperature, tile.weight)


class TiledLogitsLoss:
    """As `TiledSoftmax`, for an objective that reads all logits. Backward always computes them again."""

    def __init__(self, hidden: Tensor, targets: Tensor, chunk: slice, token_loss: TokenLoss) -> None:
        self.chunk = chunk
        self._loss = LogitsLoss(hidden, targets, chunk, token_loss)
        self._summaries: list[Tensor] = []
        self._index_of_tile: dict[int, int] = {}

    def add(self, tile: Head) -> None:
        self._index_of_tile[tile.first_token] = len(self._summaries)
        self._summaries.append(self._loss.summarize(tile, self._loss.logits(tile)))

    def finish(self, factor: float | None) -> Tensor:
        summaries = torch.stack(self._summaries)
        self._summaries = []
        return self._loss.finish(summaries, factor)

    def backward(self, tile: Head, softmax: PartialSoftmax | None) -> Tensor:
        return self._loss.backward(tile, self._index_of_tile[tile.first_token], self._loss.logits(tile), tile.weight)


TiledChunk = TiledSoftmax | TiledLogitsLoss


def finish_chunks(chunks: Sequence[TiledChunk], token_loss: TokenLoss, factor: float | None) -> float:
    """The summed loss of all the loss tokens. A chunk's `backward` needs a `factor`."""
    softmaxes = [chunk for chunk in chunks if isinstance(chunk, TiledSoftmax)]
    if softmaxes:
        losses, d_logprobs = token_loss(torch.cat([each.logprobs for each in softmaxes]), slice(None), factor)
        if d_logprobs is not None:
            for softmax in softmaxes:
                softmax.d_logprobs = d_logprobs[softmax.chunk]
    else:
        losses = torch.stack([chunk.finish(factor) for chunk in chunks if isinstance(chunk, TiledLogitsLoss)])
    return losses.cpu().sum(dtype=torch.float64).item()


def tiled_softmaxes(hidden: Tensor, targets: Tensor, token_loss: TokenLoss) -> list[TiledChunk]:
    kind = TiledLogitsLoss if isinstance(token_loss.objective, LogitsObjective) else TiledSoftmax
    return [kind(hidden, targets, chunk, token_loss) for chunk in even_chunks(len(hidden), CHUNK_TOKENS)]
