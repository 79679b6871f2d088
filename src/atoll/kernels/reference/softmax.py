"""A chunk's softmax and its gradient, in place. `Backend` describes the arguments, but the logits are fp32."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from atoll.kernels.base import LogitSettings, LogitsGradient


def local_token_ids(ids: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
    """The ids' places in a slice of the vocabulary, or 0 outside it, and whether each lies in it."""
    is_local = (ids >= start) & (ids < stop)
    return (ids - start) * is_local, is_local


def scale_and_cap(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    """In place."""
    if scale != 1.0:
        logits.mul_(scale)
    return logits if softcap is None else logits.div_(softcap).tanh_().mul_(softcap)


class Exponentials(NamedTuple):
    """The reference's `PartialSoftmax`."""

    values: Tensor
    """(tokens, slice): exp(logit - `maximum`)."""
    maximum: Tensor
    softcap_slope: Tensor | None

    def logsumexp(self) -> Tensor:
        return self.values.sum(1, keepdim=True).log_().add_(self.maximum)

    def gradient(
        self, logsumexp: Tensor, targets: Tensor, settings: LogitSettings, factors: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        probabilities = self.values.mul_((self.maximum - logsumexp).exp_())
        return _gradient(probabilities, self.softcap_slope, targets, settings, factors)


def partial_softmax(logits: Tensor, targets: Tensor, settings: LogitSettings) -> tuple[Exponentials, Tensor]:
    logits, softcap_slope = _tempered(logits, settings)
    columns, is_local = _columns_of(targets, logits, settings)
    target_logits = logits.gather(1, columns) * is_local
    maximum = logits.amax(1, keepdim=True)
    return Exponentials(logits.sub_(maximum).exp_(), maximum, softcap_slope), target_logits


def target_logprobs(logits: Tensor, targets: Tensor, settings: LogitSettings) -> tuple[Tensor, LogitsGradient]:
    logits, softcap_slope = _tempered(logits, settings)
    logprobs = torch.log_softmax(logits, -1, out=logits)
    gradient = partial(_gradient_from_logprobs, logprobs, softcap_slope, targets, settings)
    return logprobs.gather(1, targets[:, None])[:, 0], gradient


def _tempered(logits: Tensor, settings: LogitSettings) -> tuple[Tensor, Tensor | None]:
    """With the derivative of the soft cap, if there is one."""
    logits = scale_and_cap(logits, settings.scale, settings.softcap)
    softcap_slope = None if settings.softcap is None else 1 - (logits / settings.softcap).square_()
    if settings.temperature != 1:
        logits.div_(settings.temperature)
    return logits, softcap_slope


def _gradient_from_logprobs(
    logprobs: Tensor, softcap_slope: Tensor | None, targets: Tensor, settings: LogitSettings, factors: Tensor
) -> tuple[Tensor, Tensor | None]:
    return _gradient(logprobs.exp_(), softcap_slope, targets, settings, factors)


def _gradient(
    probabilities: Tensor, softcap_slope: Tensor | None, targets: Tensor, settings: LogitSettings, factors: Tensor
) -> tuple[Tensor, Tensor | None]:
    columns, is_local = _columns_of(targets, probabilities, settings)
    d_logits = probabilities.scatter_add_(1, columns, -is_local.float())
    if softcap_slope is not None:
        d_logits.mul_(softcap_slope)
    if settings.dtype == torch.float16:
        # The factors hold the loss scale, without which float16 would round small probabilities to zero.
        return d_logits.mul_(factors).to(settings.dtype), None
    return d_logits.to(settings.dtype), factors


def _columns_of(targets: Tensor, logits: Tensor, settings: LogitSettings) -> tuple[Tensor, Tensor]:
    return local_token_ids(targets[:, None], settings.first_token, settings.first_token + logits.shape[1])
