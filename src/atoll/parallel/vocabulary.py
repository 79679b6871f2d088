"""The vocabulary-parallel embedding and loss. Each rank has a slice of the vocabulary, and no logits are gathered."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from atoll.kernels.reference.softmax import local_token_ids
from atoll.models.adapters.token_rows import token_rows_of
from atoll.models.flat_params import working_weights
from atoll.models.head import Head, chunk_tokens
from atoll.models.staged import StagedModel
from atoll.models.token_loss import TokenLoss, even_chunks
from atoll.models.transforms import ends_of
from atoll.parallel.group import RankGroup
from atoll.parallel.tensor_cut import TensorCut, spans
from atoll.parallel.weight_storage import keep_rows

PendingLoss = Callable[[float | None], tuple[Tensor, Tensor]]
"""Given the loss's factor, or None for no gradient: the summed loss, and this slice's term of the input's gradient."""


def split_vocabulary(model: Any, group: RankGroup) -> dict[nn.Parameter, TensorCut]:
    """Cut the embedding and the head to this rank's slice, in place. Tied weights stay tied."""
    embedding, head = ends_of(model)
    cuts = {}
    for parameter in {embedding.weight, head.weight, head.bias} - {None}:
        own = spans(len(parameter), group.size)[group.rank]
        cuts[parameter] = TensorCut(0, ((own.start, own.stop),))
        keep_rows(parameter, own)
    if embedding.padding_idx is not None:
        start, stop = cuts[embedding.weight].ranges[0]
        embedding.padding_idx = embedding.padding_idx - start if start <= embedding.padding_idx < stop else None
    return cuts


class ParallelVocabulary:
    def __init__(
        self, staged: StagedModel, group: RankGroup, cuts: dict[nn.Parameter, TensorCut], size: int, tp: int
    ) -> None:
        """The head has `size` rows in all. `tp` ranks average the gradients of what lies outside the blocks."""
        self.group = group
        self._staged = staged
        embedding, head = ends_of(staged.model)
        self._embedding_range = cuts[embedding.weight].ranges[0]
        self._largest_slice = -(-size // group.size)
        start, stop = cuts[head.weight].ranges[0]
        trained = token_rows_of(staged.model)
        self.head = Head(staged.model, staged.backend)
        self.head.first_token = start
        self.head.rows = trained.of_head(start, stop, gradient_scale=tp) if trained else None

    def look_up(self, ids: Tensor) -> Tensor:
        """This rank's term of the embeddings: zero for other slices' tokens."""
        rows, is_local = local_token_ids(ids, *self._embedding_range)
        found = self._staged.look_up(rows[None]).float()
        return found * is_local[None, :, None] if self.group.peers else found

    def loss(
        self, hidden: Tensor, targets: Tensor, token_loss: TokenLoss, factor: float | None
    ) -> tuple[Tensor, Tensor]:
        """As `Head.loss`, called by all ranks of the group together. The gradient is this slice's term."""
        if not (self.group.peers and len(hidden)):
            return self.head.loss(hidden, targets, token_loss, factor)
        losses = []
        gradients = []
        # Slices differ in length, and all ranks must cut the same chunks.
        for chunk in even_chunks(len(hidden), chunk_tokens(self._largest_slice, hidden.device)):
            loss, gradient = self.start_loss(hidden, targets, token_loss, chunk)(factor)
            losses.append(loss)
            gradients.append(gradient)
        return torch.stack(losses).sum(), torch.cat(gradients)

    @torch.no_grad()
    def start_loss(self, hidden: Tensor, targets: Tensor, token_loss: TokenLoss, chunk: slice) -> PendingLoss:
        """Compute this slice's logits, and start sending the other ranks two numbers for each token."""
        head = self.head
        hidden = hidden[chunk]
        targets = targets[chunk]
        weight = working_weights([head.weight]).to(head.backend.dtype)
        settings = head.logit_settings(token_loss.objective.temperature)
        softmax, target_logits = head.partial_softmax(hidden, targets, settings, weight)
        by_rank = target_logits.new_empty(self.group.size, 2, len(hidden), 1)
        by_rank[self.group.rank] = torch.stack([softmax.logsumexp(), target_logits])
        all_gather = self.group.all_gather(by_rank.unbind())

        @torch.no_grad()
        def finish(factor: float | None) -> tuple[Tensor, Tensor]:
            all_gather.wait()
            logsumexp = by_rank[:, 0].logsumexp(0)
            logprobs = (by_rank[:, 1].sum(0) - logsumexp)[:, 0]
            losses, d_logprobs = token_loss(logprobs, chunk, factor)
            if d_logprobs is None:
                return losses.sum(), hidden[:0]
            gradient = partial(softmax.gradient, logsumexp, targets, settings)
            return losses.sum(), head.backward(hidden, gradient, d_logprobs / settings.temperature, weight)

        return finish
