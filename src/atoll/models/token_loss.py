"""Applies an objective to the log-probabilities of a micro-batch's loss tokens. Every executor's head calls this."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from atoll.core.device import upload
from atoll.core.errors import UserError
from atoll.models.rows import Rows

Extras = Mapping[str, Tensor]
"""What an objective needs besides log-probabilities, such as advantages: by name, one value for each loss token."""

TOKEN_INDEX = "token_index"
"""With an extra of this name, the log-probabilities are also recorded, each under its token's value of it."""
ROW_GRADIENT = "row_gradient"
"""An extra of this name is the gradient of row losses that an earlier forward pass has computed and counted."""

ChunkBackward = Callable[[Tensor], Tensor]
"""From the gradient of a chunk's log-probabilities to that of its hidden states. It holds the chunk's logits."""


@dataclass(frozen=True)
class TokenObjective:
    """The part of an objective that runs beside the head: `token_losses` on any chunk of tokens, or `row_losses`."""

    temperature: float = 1.0
    """Divides the logits before the softmax."""

    def token_losses(self, logprobs: Tensor, extras: Extras) -> Tensor:
        """The loss of each token, from that token's own values alone. Autograd gives the gradient."""
        return -logprobs

    def token_metrics(self, logprobs: Tensor, extras: Extras) -> dict[str, Tensor]:
        """Values for each token, whose means go to `metrics.jsonl`."""
        return {}

    def row_losses(self, logprobs: Tensor, extras: Extras, rows: Rows) -> Tensor:
        """The loss of each row, from all its loss tokens. If a subclass defines it, it replaces `token_losses`."""
        raise NotImplementedError

    def row_metrics(self, logprobs: Tensor, extras: Extras, rows: Rows) -> dict[str, Tensor]:
        """Values for each row, whose means go to `metrics.jsonl`. A row with NaN is left out of that mean."""
        return {}

    @property
    def has_row_losses(self) -> bool:
        return type(self).row_losses is not TokenObjective.row_losses

    @property
    def samples_per_row(self) -> int:
        return 1


@dataclass
class TokenTotals:
    """What the loss tokens of several micro-batches add up to, apart from the loss."""

    num_tokens: int = 0
    metrics: dict[str, Tensor] = field(default_factory=dict)
    logprobs: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    """For each chunk, its `TOKEN_INDEX` values and its log-probabilities."""
    row_metrics: dict[str, Tensor] = field(default_factory=dict)
    """By name, the sum over the rows and their number."""

    def add_row_metric(self, name: str, sum_and_count: Tensor) -> None:
        self.row_metrics[name] = self.row_metrics[name] + sum_and_count if name in self.row_metrics else sum_and_count

    def add_metric(self, name: str, total: Tensor) -> None:
        self.metrics[name] = self.metrics[name] + total if name in self.metrics else total


@dataclass(frozen=True)
class TokenLoss:
    """An objective with the extras of one micro-batch. By default it is the cross-entropy."""

    objective: TokenObjective = field(default_factory=TokenObjective)
    extras: Extras = field(default_factory=dict)
    totals: TokenTotals = field(default_factory=TokenTotals)
    loss_token_counts: Sequence[int] = ()
    """Of each sample. Row losses need them, and whole rows."""

    @property
    def needs_all_tokens(self) -> bool:
        """Whether it must be called with all loss tokens as one chunk."""
        return self.objective.has_row_losses and ROW_GRADIENT not in self.extras

    def __call__(self, logprobs: Tensor, chunk: slice, factor: float | None) -> tuple[Tensor, Tensor | None]:
        """The losses of a chunk of the loss tokens, and the gradient of `factor` times their sum for `logprobs`.

        Call it once for each token. With no `factor` there is no gradient.
        """
        extras = {name: values[chunk] for name, values in self.extras.items()}
        logprobs = logprobs.detach()
        self._add_to_totals(logprobs, extras)
        if ROW_GRADIENT in extras:
            return torch.zeros_like(logprobs), None if factor is None else extras[ROW_GRADIENT] * factor
        if factor is None:
            return self._losses(logprobs, extras), None
        with torch.enable_grad():
            losses = self._losses(logprobs.requires_grad_(), extras)
            (gradient,) = torch.autograd.grad(losses.sum(), logprobs)
        return losses.detach(), gradient * factor

    def over_chunks(
        self,
        hidden: Tensor,
        max_tokens: int,
        forward: Callable[[slice], tuple[Tensor, ChunkBackward]],
        factor: float | None,
        trains_head: bool,
    ) -> tuple[Tensor, Tensor]:
        """The summed loss, and the gradient of `factor` times it for `hidden`, with one chunk's logits at a time.

        `forward` gives a chunk's log-probabilities.
        """
        chunks = even_chunks(len(hidden), max_tokens)
        d_hidden = torch.empty_like(hidden)
        if self.needs_all_tokens and len(chunks) > 1:
            return self._over_chunks_of_rows(chunks, forward, factor, trains_head, d_hidden), d_hidden
        total = hidden.new_zeros((), dtype=torch.float32)
        for chunk in chunks:
            logprobs, backward = forward(chunk)
            losses, d_logprobs = self(logprobs, chunk, factor)
            total += losses.sum()
            if d_logprobs is not None:
                d_hidden[chunk] = backward(d_logprobs)
            del backward
        return total, d_hidden

    def _over_chunks_of_rows(
        self,
        chunks: list[slice],
        forward: Callable[[slice], tuple[Tensor, ChunkBackward]],
        factor: float | None,
        trains_head: bool,
        d_hidden: Tensor,
    ) -> Tensor:
        """No token's gradient is known before the last chunk.

        Under a frozen head, that gradient only scales the token's row of `d_hidden`, which can be done afterwards. A
        trained head keeps the last logits, and computes the earlier ones again.
        """
        parts = []
        kept: list[ChunkBackward] = []
        # A CPU's chunks are small, and memory plans have room for a second one.
        kept_chunks = chunks[-2:] if d_hidden.is_cpu else chunks[-1:]
        for chunk in chunks:
            logprobs, backward = forward(chunk)
            parts.append(logprobs)
            if factor and not trains_head:
                d_hidden[chunk] = backward(torch.full_like(logprobs, factor))
            elif factor is not None and chunk in kept_chunks:
                kept.append(backward)
            del backward
        losses, d_logprobs = self(torch.cat(parts), slice(None), factor)
        if d_logprobs is None:
            return losses.sum()
        if factor and not trains_head:
            d_hidden.mul_(d_logprobs[:, None] / factor)
            return losses.sum()
        for chunk in reversed(chunks):
            backward = kept.pop() if kept else forward(chunk)[1]
            d_hidden[chunk] = backward(d_logprobs[chunk])
            del backward
        return losses.sum()

    def _losses(self, logprobs: Tensor, extras: Extras) -> Tensor:
        if not self.objective.has_row_losses:
            return self._checked(self.objective.token_losses(logprobs, extras), "token", len(logprobs), logprobs)
        rows = Rows(self.loss_token_counts, self.objective.samples_per_row, logprobs.device)
        for name, values in self.objective.row_metrics(logprobs.detach(), extras, rows).items():
            is_counted = values.isfinite()
            total = values.float().masked_fill(~is_counted, 0).sum()
            self.totals.add_row_metric(name, torch.stack([total, is_counted.float().sum()]))
        num_rows = len(self.loss_token_counts) // self.objective.samples_per_row
        return self._checked(self.objective.row_losses(logprobs, extras, rows), "row", num_rows, logprobs)

    def _checked(self, losses: object, unit: str, count: int, logprobs: Tensor) -> Tensor:
        """A user's objective that returned a mean would be summed and divided again, with no sign of it."""
        method = f"{type(self.objective).__name__}.{unit}_losses"
        if not isinstance(losses, Tensor) or losses.numel() != count:
            found = f"the shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
            raise UserError(
                f"{method} must return a tensor with one loss for each of the {count:,} {unit}s, and returned {found}. "
                "Take no mean or sum: atoll averages over the whole batch."
            )
        if logprobs.requires_grad and not losses.requires_grad:
            raise UserError(f"{method} returned losses with no gradient. Compute them from logprobs, with torch.")
        return losses

    def _add_to_totals(self, logprobs: Tensor, extras: Extras) -> None:
        self.totals.num_tokens += len(logprobs)
        for name, values in self.objective.token_metrics(logprobs, extras).items():
            self.totals.add_metric(name, values.sum(dtype=torch.float32))
        if TOKEN_INDEX in extras:
            self.totals.logprobs.append((extras[TOKEN_INDEX].cpu().numpy(), logprobs.cpu().numpy()))


def extras_on(device: torch.device, extras: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    return {name: upload(torch.tensor(values), device) for name, values in extras.items()}


def even_chunks(num_tokens: int, max_tokens: int) -> list[slice]:
    """The fewest chunks of at most `max_tokens`, as equal as they can be."""
    count = -(-num_tokens // max_tokens)
    if not count:
        return []
    size, num_longer = divmod(num_tokens, count)
    starts = [index * size + min(index, num_longer) for index in range(count + 1)]
    return [slice(start, stop) for start, stop in pairwise(starts)]
