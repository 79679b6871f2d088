"""The output layer: from hidden states to the targets' log-probabilities, and back.

Only loss tokens get logits, a chunk at a time, so the logits never exist whole. A `Head` holds the whole vocabulary,
or a slice of it: a rank's share under tensor or pipeline parallelism, or a tile under offloading.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.core.memory_model import logits_chunk_tokens
from atoll.kernels.base import Backend, LogitSettings, LogitsGradient, PartialSoftmax
from atoll.kernels.reference.softmax import scale_and_cap
from atoll.models.adapters.token_rows import token_rows_of
from atoll.models.flat_params import working_weights
from atoll.models.token_loss import ChunkBackward, TokenLoss


def chunk_tokens(vocabulary: int, device: torch.device) -> int:
    return logits_chunk_tokens(vocabulary, device.type == "cpu")


def logit_scale_and_cap(model_config: Any) -> tuple[float, float | None]:
    config = model_config.get_text_config()
    scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
    return scale, getattr(config, "final_logit_softcapping", None)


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
        self.scale, self.softcap = logit_scale_and_cap(model.config)

    @property
    def is_trained(self) -> bool:
        return self.weight.requires_grad or (self.bias is not None and self.bias.requires_grad) or bool(self.rows)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.finish(self.matmul(hidden, None).float())

    def finish(self, logits: Tensor) -> Tensor:
        """Apply the model's logit scale and soft cap, in place."""
        return scale_and_cap(logits, self.scale, self.softcap)

    def logit_settings(self, temperature: float) -> LogitSettings:
        return LogitSettings(self.backend.dtype, self.first_token, self.scale, self.softcap, temperature)

    @torch.no_grad()
    def loss(
        self, hidden: Tensor, targets: Tensor, token_loss: TokenLoss, factor: float | None
    ) -> tuple[Tensor, Tensor]:
        """For a head with the whole vocabulary: the summed loss, and the gradient of `factor` times it for `hidden`.

        The head's own gradient is added to its `.grad`. With no `factor` there are no gradients.
        """
        weight = working_weights([self.weight]).to(self.backend.dtype)
        settings = self.logit_settings(token_loss.objective.temperature)

        def forward(chunk: slice) -> tuple[Tensor, ChunkBackward]:
            logprobs, gradient = self.backend.target_logprobs(
                self.matmul(hidden[chunk], weight), targets[chunk], settings
            )

            def backward(d_logprobs: Tensor) -> Tensor:
                return self.backward(hidden[chunk], gradient, d_logprobs / settings.temperature, weight)

            return logprobs, backward

        max_tokens = chunk_tokens(len(weight), hidden.device)
        return token_loss.over_chunks(hidden, max_tokens, forward, factor, self.is_trained)

    def partial_softmax(
        self, hidden: Tensor, targets: Tensor, settings: LogitSettings, weight: Tensor | None = None
    ) -> tuple[PartialSoftmax, Tensor]:
        """For a slice of the vocabulary. It also returns the targets' logits, which are 0 outside the slice."""
        return self.backend.partial_softmax(self.matmul(hidden, weight), targets, settings)

    def backward(self, hidden: Tensor, gradient: LogitsGradient, d_target_logits: Tensor, weight: Tensor) -> Tensor:
        """This slice's term of the gradient of `hidden`. The head's own is added to its `.grad`.

        `d_target_logits` is the gradient of the targets' log-probabilities, divided by the temperature.
        """
        # Factors that are left over go on the narrow side of the matmuls, which saves a pass over the logits.
        d_logits, factors = gradient(d_target_logits[:, None] * -self.scale)
        return self.matmul_backward(hidden, d_logits, factors, weight)

    def matmul_backward(self, hidden: Tensor, d_logits: Tensor, factors: Tensor | None, weight: Tensor) -> Tensor:
        """As `backward`, from the gradient of the matmul, which is `d_logits` times any `factors` (tokens, 1)."""

        def scaled_hidden() -> Tensor:
            return hidden if factors is None else hidden * factors

        if self.weight.requires_grad:
            self.backend.add_weight_gradient(self.weight.grad, d_logits, scaled_hidden().to(self.backend.dtype))
        if self.bias is not None and self.bias.requires_grad:
            if factors is None:
                self.bias.grad.add_(d_logits.sum(0, dtype=torch.float32))
            else:
                self.bias.grad.addmv_(d_logits.float().T, factors[:, 0])
        if self.rows:
            rows = self.rows
            d_rows = d_logits[:, rows.columns].float()
            d_values = d_rows.T @ scaled_hidden().float()
            assert rows.parameter.grad is not None
            rows.parameter.grad.index_add_(0, rows.indices, d_values, alpha=rows.gradient_scale)
            d_hidden = self.backend.input_gradient(d_logits.index_fill_(1, rows.columns, 0), weight).float()
            d_hidden.addmm_(d_rows, rows.values(torch.float32))
        else:
            d_hidden = self.backend.input_gradient(d_logits, weight)
        d_hidden = d_hidden.to(hidden.dtype)
        return d_hidden if factors is None else d_hidden.mul_(factors)

    def matmul(self, hidden: Tensor, weight: Tensor | None) -> Tensor:
        """`weight` is the head's own, if the caller has it in the compute type already."""
        weight = self.weight.detach() if weight is None else weight
        hidden = hidden.to(self.backend.dtype)
        logits = self.backend.linear(hidden, weight, self.bias)
        if self.rows:
            bias = None if self.bias is None else self.bias.detach()[self.rows.columns].to(hidden.dtype)
            logits[..., self.rows.columns] = F.linear(hidden, self.rows.values(hidden.dtype), bias)
        return logits
