"""Losses that read all logits of a token, and not only its target's log-probability, as distillation does.

The logits never exist whole. Each slice of the vocabulary reduces its logits to a few numbers for each token, and the
loss is computed from the summaries of all slices. So only summaries pass between ranks or between offloaded tiles.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from atoll.core.memory_model import summarized_logits
from atoll.kernels.base import Backend
from atoll.models.flat_params import working_weights
from atoll.models.head import Head, chunk_tokens
from atoll.models.token_loss import Extras, TokenLoss, TokenObjective, TokenTotals, even_chunks

PendingLoss = Callable[[float | None], tuple[Tensor, Tensor]]
"""Given the loss's factor, or None for no gradient: the summed loss, and this slice's term of the input's gradient."""
GatherSummaries = Callable[[Tensor], Callable[[], tuple[Tensor, int]]]
"""Starts to exchange a slice's summary. The result waits, and gives all slices' summaries and the index of this one."""


@dataclass(frozen=True)
class LogitsObjective(TokenObjective):
    """Its methods take the place of `token_losses` and `token_metrics`. Autograd gives the gradient."""

    def slice_extras(self, extras: Extras, tokens: range, backend: Backend) -> Extras:
        """The extras that `summarize` gets for this slice of the vocabulary. This is the place for large matmuls."""
        return extras

    def summarize(self, logits: Tensor, first_token: int, targets: Tensor, extras: Extras) -> Tensor:
        """From the fp32 logits (tokens, slice) of the slice that begins at `first_token` to (tokens, values)."""
        raise NotImplementedError

    def summary_losses(self, summaries: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """From (slices, tokens, values): each token's loss, and the values whose means go to `metrics.jsonl`."""
        raise NotImplementedError


class SliceLogits(NamedTuple):
    """What backward needs of one slice."""

    products: Tensor
    """The head's matmul, before the logit scale and the soft cap."""
    extras: Extras


class LogitsLoss:
    """The loss of one chunk of tokens. Call `summarize` for every slice, then `finish`, then `backward` for each."""

    def __init__(self, hidden: Tensor, targets: Tensor, chunk: slice, token_loss: TokenLoss) -> None:
        assert isinstance(token_loss.objective, LogitsObjective)
        self._objective = token_loss.objective
        self._totals = token_loss.totals
        self._hidden = hidden[chunk]
        self._targets = targets[chunk]
        self._extras = {name: values[chunk] for name, values in token_loss.extras.items()}
        self._d_summaries: Tensor | None = None

    @torch.no_grad()
    def logits(self, head: Head, weight: Tensor | None = None) -> SliceLogits:
        """`weight` is the head's own, if the caller has it in the compute type already."""
        tokens = range(head.first_token, head.first_token + len(head.weight))
        extras = self._objective.slice_extras(self._extras, tokens, head.backend)
        return SliceLogits(head.matmul(self._hidden, weight), extras)

    @torch.no_grad()
    def summarize(self, head: Head, logits: SliceLogits) -> Tensor:
        blocks = _blocks(logits.products)
        return torch.cat([self._summary(head, logits.products[rows].float(), rows, logits.extras) for rows in blocks])

    def finish(self, summaries: Tensor, factor: float | None) -> Tensor:
        """The summed loss, from the stacked summaries of all slices. `backward` needs a `factor`."""
        with torch.set_grad_enabled(factor is not None):
            total = _summed_loss(self._objective, summaries.requires_grad_(factor is not None), self._totals)
            if factor is not None:
                (self._d_summaries,) = torch.autograd.grad(factor * total, summaries)
        return total.detach()

    @torch.no_grad()
    def backward(self, head: Head, index: int, logits: SliceLogits, weight: Tensor) -> Tensor:
        """The term that slice `index` adds to the hidden states' gradient. It overwrites `logits`."""
        assert self._d_summaries is not None
        products = logits.products
        for rows in _blocks(products):
            with torch.enable_grad():
                block = products[rows].float().detach().requires_grad_()
                summary = self._summary(head, block, rows, logits.extras)
                (gradient,) = torch.autograd.grad(summary, block, self._d_summaries[index, rows])
            products[rows] = gradient
        return head.matmul_backward(self._hidden, products.to(head.backend.dtype), None, weight)

    def _summary(self, head: Head, products: Tensor, rows: slice, extras: Extras) -> Tensor:
        logits = scaled_and_capped(products, head.scale, head.softcap)
        own_extras = {name: values[rows] for name, values in extras.items()}
        return self._objective.summarize(logits, head.first_token, self._targets[rows], own_extras)


def _only_slice(summary: Tensor) -> Callable[[], tuple[Tensor, int]]:
    return lambda: (summary[None], 0)


def start_logits_loss(
    head: Head, hidden: Tensor, targets: Tensor, chunk: slice, token_loss: TokenLoss, gather: GatherSummaries
) -> PendingLoss:
    """For a head that holds its slice of the vocabulary until the loss is finished."""
    weight = working_weights([head.weight]).detach().to(head.backend.dtype)
    loss = LogitsLoss(hidden, targets, chunk, token_loss)
    logits = loss.logits(head, weight)
    wait_for_summaries = gather(loss.summarize(head, logits))

    def finish(factor: float | None) -> tuple[Tensor, Tensor]:
        summaries, index = wait_for_summaries()
        total = loss.finish(summaries, factor)
        return total, hidden[:0] if factor is None else loss.backward(head, index, logits, weight)

    return finish


def chunked_logits_loss(
    head: Head,
    hidden: Tensor,
    targets: Tensor,
    token_loss: TokenLoss,
    factor: float | None,
    max_tokens: int,
    gather: GatherSummaries,
) -> tuple[Tensor, Tensor]:
    """As `Head.loss`, with the logits of at most `max_tokens` at a time."""
    total = hidden.new_zeros((), dtype=torch.float32)
    d_hidden = torch.empty_like(hidden)
    for chunk in even_chunks(len(hidden), max_tokens):
        loss, gradient = start_logits_loss(head, hidden, targets, chunk, token_loss, gather)(factor)
        total += loss
        if factor is not None:
            d_hidden[chunk] = gradient
    return total, d_hidden


def whole_head_loss(
    head: Head, hidden: Tensor, targets: Tensor, token_loss: TokenLoss, factor: float | None
) -> tuple[Tensor, Tensor]:
    """`Head.loss`, for an objective of either kind."""
    if not isinstance(token_loss.objective, LogitsObjective):
        return head.loss(hidden, targets, token_loss, factor)
    max_tokens = chunk_tokens(len(head.weight), hidden.device)
    return chunked_logits_loss(head, hidden, targets, token_loss, factor, max_tokens, _only_slice)


def loss_of_whole_logits(logits: Tensor, targets: Tensor, token_loss: TokenLoss, backend: Backend) -> Tensor:
    """The summed loss, differentiable, for a model that computes its logits by itself."""
    objective = token_loss.objective
    assert isinstance(objective, LogitsObjective)
    extras = objective.slice_extras(token_loss.extras, range(logits.shape[1]), backend)
    return _summed_loss(objective, objective.summarize(logits.float(), 0, targets, extras)[None], token_loss.totals)


def _summed_loss(objective: LogitsObjective, summaries: Tensor, totals: TokenTotals) -> Tensor:
    losses, metrics = objective.summary_losses(summaries)
    totals.num_tokens += len(losses)
    for name, values in metrics.items():
        totals.add_metric(name, values.detach().sum(dtype=torch.float32))
    return losses.sum()


def scaled_and_capped(products: Tensor, scale: float, softcap: float | None) -> Tensor:
    """Not in place, so that autograd can follow it."""
    logits = products if scale == 1 else products * scale
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def _blocks(products: Tensor) -> list[slice]:
    """A few tokens at a time, since autograd keeps several copies of their logits."""
    max_tokens = max(1, summarized_logits(products.is_cpu) // products.shape[1])
    return even_chunks(len(products), max_tokens) or [slice(0)]
