"""The embedding and the loss, where each process has a slice of the vocabulary. The logits are never gathered."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from atoll.models.head import Head, chunk_tokens
from atoll.models.staged import StagedModel
from atoll.models.token_rows import token_rows_of
from atoll.models.transforms import ends_of
from atoll.parallel.group import RankGroup
from atoll.parallel.tensor_cut import TensorCut, spans

Scored = Callable[[float | None], tuple[Tensor, Tensor]]
"""Given the loss's factor, or None for no gradient: the summed loss, and this slice's term of the input's gradient."""


def split_vocabulary(model: Any, team: RankGroup) -> dict[nn.Parameter, TensorCut]:
    """In place. Tied weights stay tied."""
    (embedding, head), cuts = ends_of(model), {}
    for parameter in {embedding.weight, head.weight, head.bias} - {None}:
        own = spans(len(parameter), team.size)[team.rank]
        cuts[parameter] = TensorCut(0, ((own.start, own.stop),))
        part = torch.empty_like(parameter[own])
        torch.utils.swap_tensors(parameter, nn.Parameter(part, parameter.requires_grad))
    if embedding.padding_idx is not None:
        start, stop = cuts[embedding.weight].ranges[0]
        embedding.padding_idx = embedding.padding_idx - start if start <= embedding.padding_idx < stop else None
    return cuts


class ParallelVocabulary:
    def __init__(
        self, opened: StagedModel, team: RankGroup, cuts: dict[nn.Parameter, TensorCut], size: int, tp: int
    ) -> None:
        """The head has `size` rows in all. `tp` ranks average the gradients of what lies outside the blocks."""
        self.team, self.head, self._opened = team, Head(opened.model, opened.kernels), opened
        self._rows, self._columns = (cuts[end.weight].ranges[0] for end in ends_of(opened.model))
        self._longest = -(-size // team.size)
        trained = token_rows_of(opened.model)
        self.head.rows = trained.of_head(*self._columns, gradient_scale=tp) if trained else None

    def look_up(self, ids: Tensor) -> Tensor:
        """One term of the embeddings: zero for other slices' tokens."""
        places, owned = _within(ids, *self._rows)
        found = self._opened.look_up(places[None]).float()
        return found * owned[None, :, None] if self.team.peers else found

    def loss(self, x: Tensor, targets: Tensor, factor: float | None) -> tuple[Tensor, Tensor]:
        """As `Head.loss`, by the whole team at once. The gradient is this slice's term."""
        if not (self.team.peers and len(x)):
            return self.head.loss(x, targets, factor)
        # Slices differ in length, and all must cut the same chunks.
        count = -(-len(x) // chunk_tokens(self._longest, x.device))
        chunks = zip(x.tensor_split(count), targets.tensor_split(count), strict=True)
        losses, gradients = zip(*(self.score(*chunk)(factor) for chunk in chunks), strict=True)
        return torch.stack(losses).sum(), torch.cat(gradients)

    @torch.no_grad()
    def score(self, x: Tensor, targets: Tensor) -> Scored:
        """Compute this slice's logits, and start telling the others two numbers for each token."""
        head, (places, owned) = self.head, _within(targets[:, None], *self._columns)
        weight = head.weight.to(head.kernels.dtype)
        logits = head.logits(x, weight)
        slope, wanted, top = head.slope(logits), logits.gather(1, places) * owned, logits.amax(1, keepdim=True)
        odds, told = logits.sub_(top).exp_(), logits.new_empty(self.team.size, 2, len(x), 1)
        told[self.team.rank] = torch.stack([odds.sum(1, keepdim=True).log_().add_(top), wanted])
        flight = self.team.all_gather(told.unbind())

        @torch.no_grad()
        def finish(factor: float | None) -> tuple[Tensor, Tensor]:
            flight.wait()
            total = told[:, 0].logsumexp(0)
            loss = (total - told[:, 1].sum(0)).sum()
            if factor is None:
                return loss, x[:0]
            d_logits = odds.mul_((top - total).exp_()).scatter_add_(1, places, -owned.float())
            return loss, head.backward(x, weight, d_logits, slope, factor)

        return finish


def _within(ids: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
    owned = (ids >= start) & (ids < stop)
    return (ids - start) * owned, owned
