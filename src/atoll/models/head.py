"""The output layer: from hidden states to the targets' log-probabilities, and back.

Only loss tokens get logits, a chunk at a time, so the logits never exist whole. A `Head` holds the whole vocabulary,
or a slice of it: a rank's share under tensor or pipeline parallelism, or a tile under offloading.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.core.memory_model import logits_chunk_tokens
from atoll.kernels.base import Backend
from atoll.models.adapters.token_rows import token_rows_of
from atoll.models.token_loss import TokenLoss, even_chunks


def chunk_tokens(vocabulary: int, device: torch.device) -> int:
    return logits_chunk_tokens(vocabulary, device.type == "cpu")


def local_token_ids(ids: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
    """The ids' places in a slice of the vocabulary, or 0 outside it, and whether each lies in it."""
    is_local = (ids >= start) & (ids < stop)
    return (ids - start) * is_local, is_local


class PartialSoftmax(NamedTuple):
    """A chunk's softmax over one slice of the vocabulary, before the other slices are known."""

    exponentials: Tensor
    """(tokens, slice): exp(logit - `maximum`)."""
    maximum: Tensor
    softcap_slope: Tensor | None

    def logsumexp(self) -> Tensor:
        return self.exponentials.sum(1, keepdim=True).log_().add_(self.maximum)

    def normalize(self, logsumexp: Tensor) -> Tensor:
        """The probabilities, in place, given the `logsumexp` of the whole vocabulary."""
        return self.exponentials.mul_((self.maximum - logsumexp).exp_())


class Head:
    def __init__(self, model: Any, backend: Backend) -> None:
        layer = model.get_output_embeddings()
        if hasattr(layer, "base_layer"):
            raise TypeError("the head has an adapter")
        self.weight = layer.weight
        self.bias = layer.bias
        self.backend = backend
        self.first_token = 0
        """The token of the first row of `weight`, which may be a slice of the vocabulary."""
        trained = token_rows_of(model)
        self.rows = trained.of_head(0, len(self.weight)) if trained else None
        """Trained rows that stand in for those of a frozen `weight`."""
        config = model.config.get_text_config()
        self.scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        self.softcap = getattr(config, "final_logit_softcapping", None)

    def logits(self, hidden: Tensor, weight: Tensor | None = None) -> Tensor:
        """`weight` is the head's own, if the caller has it in the compute type already."""
        weight = self.weight.detach() if weight is None else weight
        hidden = hidden.to(self.backend.dtype)
        logits = self.backend.linear(hidden, weight, self.bias).float()
        if self.rows:
            bias = None if self.bias is None else self.bias.detach()[self.rows.columns].to(hidden.dtype)
            logits[..., self.rows.columns] = F.linear(hidden, self.rows.values(hidden.dtype), bias).float()
        return self.finish(logits)

    def finish(self, logits: Tensor) -> Tensor:
        """Apply the model's logit scale and soft cap, in place."""
        if self.scale != 1.0:
            logits.mul_(self.scale)
        return logits if self.softcap is None else logits.div_(self.softcap).tanh_().mul_(self.softcap)

    @torch.no_grad()
    def loss(
        self, hidden: Tensor, targets: Tensor, token_loss: TokenLoss, factor: float | None
    ) -> tuple[Tensor, Tensor]:
        """For a head with the whole vocabulary: the summed loss, and the gradient of `factor` times it for `hidden`.

        The head's own gradient is added to its `.grad`. With no `factor` there are no gradients.
        """
        weight = self.weight.to(self.backend.dtype)
        temperature = token_loss.objective.temperature
        total = hidden.new_zeros((), dtype=torch.float32)
        d_hidden = torch.empty_like(hidden)
        for chunk in even_chunks(len(hidden), chunk_tokens(len(weight), hidden.device)):
            logits, softcap_slope = self._tempered_logits(hidden[chunk], weight, temperature)
            all_logprobs = torch.log_softmax(logits, -1, out=logits)
            losses, d_logprobs = token_loss(all_logprobs.gather(1, targets[chunk, None])[:, 0], chunk, factor)
            total += losses.sum()
            if d_logprobs is not None:
                d_hidden[chunk] = self.backward(
                    hidden[chunk], targets[chunk], all_logprobs.exp_(), softcap_slope, d_logprobs / temperature, weight
                )
        return total, d_hidden

    def partial_softmax(
        self, hidden: Tensor, targets: Tensor, temperature: float, weight: Tensor | None = None
    ) -> tuple[PartialSoftmax, Tensor]:
        """For a slice of the vocabulary. It also returns the targets' logits, which are 0 outside the slice."""
        logits, softcap_slope = self._tempered_logits(hidden, weight, temperature)
        columns, is_local = self._columns_of(targets)
        target_logits = logits.gather(1, columns) * is_local
        maximum = logits.amax(1, keepdim=True)
        return PartialSoftmax(logits.sub_(maximum).exp_(), maximum, softcap_slope), target_logits

    def backward(
        self,
        hidden: Tensor,
        targets: Tensor,
        probabilities: Tensor,
        softcap_slope: Tensor | None,
        d_target_logits: Tensor,
        weight: Tensor,
    ) -> Tensor:
        """This slice's term of the gradient of `hidden`. The head's own is added to its `.grad`.

        `d_target_logits` is the gradient of the targets' log-probabilities, divided by the temperature.
        `probabilities` is overwritten.
        """
        dtype = self.backend.dtype
        columns, is_local = self._columns_of(targets)
        d_logits = probabilities.scatter_add_(1, columns, -is_local.float())
        if softcap_slope is not None:
            d_logits.mul_(softcap_slope)
        # Each token's factor goes on the narrow side of the matmuls, which saves a pass over the logits.
        factors = d_target_logits[:, None] * -self.scale
        if dtype == torch.float16:  # Without the loss scale, small probabilities would underflow.
            d_logits.mul_(factors)
            factors = torch.ones_like(factors)
        d_logits = d_logits.to(dtype)
        if self.weight.requires_grad:
            self.backend.add_weight_gradient(self.weight.grad, d_logits, (hidden * factors).to(dtype))
        if self.bias is not None and self.bias.requires_grad:
            self.bias.grad.addmv_(d_logits.float().T, factors[:, 0])
        if not self.rows:
            return self.backend.input_gradient(d_logits, weight).to(hidden.dtype).mul_(factors)
        rows = self.rows
        d_rows = d_logits[:, rows.columns].float()
        assert rows.parameter.grad is not None
        rows.parameter.grad.index_add_(0, rows.indices, d_rows.T @ (hidden * factors), alpha=rows.gradient_scale)
        d_hidden = self.backend.input_gradient(d_logits.index_fill_(1, rows.columns, 0), weight).float()
        return d_hidden.addmm_(d_rows, rows.values(torch.float32)).to(hidden.dtype).mul_(factors)

    def _tempered_logits(
        self, hidden: Tensor, weight: Tensor | None, temperature: float
    ) -> tuple[Tensor, Tensor | None]:
        """With the derivative of the soft cap, if the model has one."""
        logits = self.logits(hidden, weight)
        softcap_slope = None if self.softcap is None else 1 - (logits / self.softcap).square_()
        if temperature != 1:
            logits.div_(temperature)
        return logits, softcap_slope

    def _columns_of(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        return local_token_ids(targets[:, None], self.first_token, self.first_token + len(self.weight))
