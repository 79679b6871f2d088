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
from atoll.models.logits_loss import (
    LogitsObjective,
    PendingLoss,
    chunked_logits_loss,
    start_logits_loss,
    whole_head_loss,
)
from atoll.models.staged import StagedModel
from atoll.models.token_loss import ChunkBackward, TokenLoss
from atoll.models.transforms import ends_of
from atoll.parallel.group import RankGroup
from atoll.parallel.tensor_cut import TensorCut, spans
from atoll.parallel.weight_storage import keep_rows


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
        self._trains_head = self.head.is_trained or bool(trained)
        """The same on all ranks, although some may hold no trained row."""

    def look_up(self, ids: Tensor) -> Tensor:
        """This rank's term of the embeddings: zero for other slices' tokens."""
        rows, is_local = local_token_ids(ids, *self._embedding_range)
        found = self._staged.look_up(rows[None]).float()
        return found * is_local[None, :, None] if self.group.peers else found

    @torch.no_grad()
    def loss(
        self, hidden: Tensor, targets: Tensor, token_loss: TokenLoss, factor: float | None
    ) -> tuple[Tensor, Tensor]:
        """As `Head.loss`, called by all ranks of the group together. The gradient is this slice's term."""
        if not (self.group.peers and len(hidden)):
            return whole_head_loss(self.head, hidden, targets, token_loss, factor)
        # Slices differ in length, and all ranks must cut the same chunks.
        max_tokens = chunk_tokens(self._largest_slice, hidden.device)
        if isinstance(token_loss.objective, LogitsObjective):
            return chunked_logits_loss(self.head, hidden, targets, token_loss, factor, max_tokens, self._gather)

        def forward(chunk: slice) -> tuple[Tensor, ChunkBackward]:
            return self._start_logprobs(hidden[chunk], targets[chunk], token_loss.objective.temperature)()

        return token_loss.over_chunks(hidden, max_tokens, forward, factor, self._trains_head)

    @torch.no_grad()
    def start_loss(self, hidden: Tensor, targets: Tensor, token_loss: TokenLoss) -> PendingLoss:
        """As `loss`, in one chunk and two stages."""
        if isinstance(token_loss.objective, LogitsObjective):
            return start_logits_loss(self.head, hidden, targets, slice(None), token_loss, self._gather)
        pending = self._start_logprobs(hidden, targets, token_loss.objective.temperature)

        @torch.no_grad()
        def finish(factor: float | None) -> tuple[Tensor, Tensor]:
            logprobs, backward = pending()
            losses, d_logprobs = token_loss(logprobs, slice(None), factor)
            return losses.sum(), hidden[:0] if d_logprobs is None else backward(d_logprobs)

        return finish

    def _gather(self, summary: Tensor) -> Callable[[], tuple[Tensor, int]]:
        by_rank = summary.new_empty(self.group.size, *summary.shape)
        by_rank[self.group.rank] = summary
        all_gather = self.group.all_gather(by_rank.unbind())

        def wait() -> tuple[Tensor, int]:
            all_gather.wait()
            return by_rank, self.group.rank

        return wait

    def _start_logprobs(
        self, hidden: Tensor, targets: Tensor, temperature: float
    ) -> Callable[[], tuple[Tensor, ChunkBackward]]:
        """Compute this slice's logits, and start sending the other ranks two numbers for each token."""
        head = self.head
        weight = working_weights([head.weight]).to(head.backend.dtype)
        settings = head.logit_settings(temperature)
        softmax, target_logits = head.partial_softmax(hidden, targets, settings, weight)
        by_rank = target_logits.new_empty(self.group.size, 2, len(hidden), 1)
        by_rank[self.group.rank] = torch.stack([softmax.logsumexp(), target_logits])
        all_gather = self.group.all_gather(by_rank.unbind())

        def finish() -> tuple[Tensor, ChunkBackward]:
            all_gather.wait()
            logsumexp = by_rank[:, 0].logsumexp(0)
            gradient = partial(softmax.gradient, logsumexp, targets, settings)

            def backward(d_logprobs: Tensor) -> Tensor:
                return head.backward(hidden, gradient, d_logprobs / temperature, weight)

            return (by_rank[:, 1].sum(0) - logsumexp)[:, 0], backward

        return finish
