"""Applies an objective to the log-probabilities of a micro-batch's loss tokens. Every executor's head calls this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from atoll.core.device import upload

Extras = Mapping[str, Tensor]
"""What an objective needs besides log-probabilities, such as advantages: by name, one value for each loss token."""

TOKEN_INDEX = "token_index"
"""With an extra of this name, the log-probabilities are also recorded, each under its token's value of it."""


@dataclass(frozen=True)
class TokenObjective:
    """The part of an objective that runs beside the head, on any chunk of the loss tokens."""

    temperature: float = 1.0
    """Divides the logits before the softmax."""

    def token_losses(self, logprobs: Tensor, extras: Extras) -> Tensor:
        """The loss of each token, from that token's own values alone. Autograd gives the gradient."""
        return -logprobs

    def token_metrics(self, logprobs: Tensor, extras: Extras) -> dict[str, Tensor]:
        """Values for each token, whose means go to `metrics.jsonl`."""
        return {}


@dataclass
class TokenTotals:
    """What the loss tokens of several micro-batches add up to, apart from the loss."""

    num_tokens: int = 0
    metrics: dict[str, Tensor] = field(default_factory=dict)
    logprobs: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    """For each chunk, its `TOKEN_INDEX` values and its log-probabilities."""

    def add_metric(self, name: str, total: Tensor) -> None:
        self.metrics[name] = self.metrics[name] + total if name in self.metrics else total


@dataclass(frozen=True)
class TokenLoss:
    """An objective with the extras of one micro-batch. By default it is the cross-entropy."""

    objective: TokenObjective = field(default_factory=TokenObjective)
    extras: Extras = field(default_factory=dict)
    totals: TokenTotals = field(default_factory=TokenTotals)

    def __call__(self, logprobs: Tensor, chunk: slice, factor: float | None) -> tuple[Tensor, Tensor | None]:
        """The losses of a chunk of the loss tokens, and the gradient of `factor` times their sum for `logprobs`.

        Call it once for each token. With no `factor` there is no gradient.
        """
        extras = {name: values[chunk] for name, values in self.extras.items()}
        logprobs = logprobs.detach()
        self._add_to_totals(logprobs, extras)
        if factor is None:
            return self.objective.token_losses(logprobs, extras), None
        with torch.enable_grad():
            losses = self.objective.token_losses(logprobs.requires_grad_(), extras)
            (gradient,) = torch.autograd.grad(losses.sum(), logprobs)
        return losses.detach(), gradient * factor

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
