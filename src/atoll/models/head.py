"""The output layer and the loss, on scored positions only and in chunks, so that the logits never exist whole."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.models.kernels import Kernels
from atoll.models.token_rows import token_rows_of

_CHUNK_LOGITS = 2**23
# Each chunk makes a pass over the weights and their gradient, which fewer tokens do not pay for.
_MIN_CHUNK_TOKENS = 256


def chunk_tokens(vocabulary: int, device: torch.device) -> int:
    return max(_MIN_CHUNK_TOKENS, _CHUNK_LOGITS // vocabulary) * (1 if device.type == "cpu" else 8)


@dataclass(frozen=True)
class Objective:
    """What is minimised, where that is not the targets' cross-entropy."""

    losses: Callable[[Tensor, slice], Tensor]
    """From the log-probabilities of a span of a pass's targets to a loss for each. Autograd gives its slope."""
    temperature: float = 1.0


class Head:
    def __init__(self, model: Any, kernels: Kernels) -> None:
        layer, config = model.get_output_embeddings(), model.config.get_text_config()
        if hasattr(layer, "base_layer"):
            raise TypeError("the head has an adapter")
        self.weight, self.bias, self.kernels = layer.weight, layer.bias, kernels
        trained = token_rows_of(model)
        self.rows = trained.of_head(0, len(self.weight)) if trained else None
        """Trained rows that stand in for those of a frozen `weight`."""
        self.scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        self.softcap = getattr(config, "final_logit_softcapping", None)

    def logits(self, hidden: Tensor, weight: Tensor | None = None) -> Tensor:
        weight = self.weight.detach() if weight is None else weight
        hidden = hidden.to(self.kernels.dtype)
        logits = self.kernels.linear(hidden, weight, self.bias).float()
        if self.rows:
            bias = None if self.bias is None else self.bias.detach()[self.rows.columns].to(hidden.dtype)
            logits[..., self.rows.columns] = F.linear(hidden, self.rows.values(hidden.dtype), bias).float()
        return self.finish(logits)

    def finish(self, logits: Tensor) -> Tensor:
        """The model's scale and soft cap, in place."""
        if self.scale != 1.0:
            logits.mul_(self.scale)
        return logits if self.softcap is None else logits.div_(self.softcap).tanh_().mul_(self.softcap)

    @torch.no_grad()
    def loss(
        self, hidden: Tensor, targets: Tensor, factor: float | None, objective: Objective | None = None
    ) -> tuple[Tensor, Tensor]:
        """The summed loss. With a `factor`, also the gradient of factor x loss: `hidden`'s is returned, and the
        head's own is added to its `.grad`.
        """
        weight = self.weight.to(self.kernels.dtype)
        total, d_hidden = hidden.new_zeros((), dtype=torch.float32), torch.empty_like(hidden)
        count = -(-len(hidden) // chunk_tokens(len(weight), hidden.device))
        if not count:  # A chunk of a split row may have no target.
            return total, d_hidden
        span, temperature = slice(0, 0), objective.temperature if objective else 1.0
        for x, wanted, dx in zip(*(t.tensor_split(count) for t in (hidden, targets[:, None], d_hidden)), strict=True):
            logits = self.logits(x, weight)
            slope = self.slope(logits)
            log_p = torch.log_softmax(logits if temperature == 1 else logits.div_(temperature), -1, out=logits)
            chosen, span = log_p.gather(1, wanted)[:, 0], slice(span.stop, span.stop + len(x))
            with torch.enable_grad():
                loss = objective.losses(chosen.requires_grad_(), span).sum() if objective else -chosen.sum()
            total += loss
            if factor is not None:
                d_logits = log_p.exp_().scatter_(1, wanted, -1.0, reduce="add")
                if objective:
                    d_logits *= torch.autograd.grad(loss, chosen)[0][:, None] / -temperature
                dx.copy_(self.backward(x, weight, d_logits, slope, factor))
        return total, d_hidden

    def slope(self, logits: Tensor) -> Tensor | None:
        """Of the soft cap, where there is one."""
        return None if self.softcap is None else 1 - (logits / self.softcap).square_()

    def backward(self, x: Tensor, weight: Tensor, d_logits: Tensor, slope: Tensor | None, factor: float) -> Tensor:
        """The gradient of `x`. The head's own is added to its `.grad`."""
        dtype, scale = self.kernels.dtype, factor * self.scale
        d_logits = (d_logits if slope is None else d_logits.mul_(slope)).to(dtype)
        # The factor goes on the narrow side of each product, which saves a pass over the logits.
        if self.weight.requires_grad:
            self.kernels.add_weight_gradient(self.weight.grad, d_logits, (x * scale).to(dtype))
        if self.bias is not None and self.bias.requires_grad:
            self.bias.grad.add_(d_logits.sum(0, dtype=torch.float32), alpha=scale)
        if not self.rows:
            return self.kernels.input_gradient(d_logits, weight).to(x.dtype).mul_(scale)
        rows = self.rows
        d_rows = d_logits[:, rows.columns].float()
        assert rows.parameter.grad is not None
        rows.parameter.grad.index_add_(0, rows.indices, d_rows.T @ x.float(), alpha=scale * rows.gradient_scale)
        dx = self.kernels.input_gradient(d_logits.index_fill_(1, rows.columns, 0), weight).float()
        return dx.addmm_(d_rows, rows.values(torch.float32)).to(x.dtype).mul_(scale)
