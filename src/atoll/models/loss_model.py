"""The loss of samples under any causal model, by the fastest path that gives the stock model's result."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.core.errors import Float16Overflow, UserError
from atoll.kernels.base import Backend
from atoll.models import attention
from atoll.models.head import Head
from atoll.models.linear_attention import use_packed_states
from atoll.models.logits_loss import LogitsObjective, loss_of_whole_logits, whole_head_loss
from atoll.models.packing import MaskedSample, Packing, pack
from atoll.models.packing import packed as packed_as
from atoll.models.quantized_layers import use_quantized_kernels
from atoll.models.token_loss import TokenLoss

# The trial's two samples. They share a prefix, as packed conversations do.
_TRIAL_PREFIX = (10, 17)
_TRIAL_ENDINGS = ((24, 31, 38, 45), (66, 73, 80, 87, 94, 101))


def trial_samples(vocabulary: int) -> list[MaskedSample]:
    sequences = [np.array([*_TRIAL_PREFIX, *ending]) % vocabulary for ending in _TRIAL_ENDINGS]
    return [(ids, np.ones(len(ids), bool)) for ids in sequences]


def run_packed(module: Any, packing: Packing, backend: Backend, packed: bool, **options: Any) -> Any:
    """A model's output. Unless it is `packed`, it takes one sample."""
    positions = {"position_ids": packing.positions[None]} if packed else {}
    previous = attention.current_backend.set(backend)
    try:
        with packed_as(packing), backend.autocast():
            return module(input_ids=packing.ids[None], use_cache=False, **positions, **options)
    finally:
        attention.current_backend.reset(previous)


def predicting_rows(hidden: Tensor, packing: Packing, backend: Backend) -> Tensor:
    """The hidden state before each target. Only in a shared prefix can one row come before several."""
    if packing.spread is None:
        return hidden.index_select(0, packing.predictors)
    return backend.select_rows(hidden, packing.predictors)


def buffers_of(model: Any) -> dict[str, Tensor]:
    """The live tensors that are saved with a model, but are no parameters."""
    whole = model.state_dict(keep_vars=True)
    return {name: tensor for name, tensor in whole.items() if not isinstance(tensor, torch.nn.Parameter)}


class LossModel:
    """Tries packing and the chunked head on a few tokens, and keeps each only if the result is the stock one.

    Make it before fusing, while the model still runs its own code.
    """

    def __init__(self, model: Any, backend: Backend, dropout: bool = False) -> None:
        self.model = model.eval()
        self.backend = backend
        self.device = backend.device
        self.packed = False
        """Whether several samples may share a forward pass."""
        self.num_tokens = 0
        """How many tokens the last forward pass computed."""
        self.head: Head | None = None
        use_quantized_kernels(model, backend)
        samples = trial_samples(model.get_input_embeddings().weight.shape[0])
        # In int8, the least difference changes how each later matmul rounds its input, which would hide a real one.
        with torch.no_grad(), backend.exact_matmuls():
            alone = [pack([sample], self.device) for sample in samples]
            stock = torch.cat([self._run(model, packing).logits[0] for packing in alone]).float()
            self._try_head(alone[0], stock[: len(alone[0].ids)])
        self._try_packing(samples, stock)
        self.random = dropout and self._draws_random_numbers(alone[0])
        """Whether training has dropout, or draws other random numbers."""

    def loss(
        self,
        samples: Sequence[MaskedSample],
        factor: float | None = None,
        on_complete: Callable[[Tensor], None] | None = None,
        token_loss: TokenLoss | None = None,
        lora_dropout_seed: int | None = None,
    ) -> Tensor:
        """The loss summed over the targets. With a `factor`, the gradient of factor x loss is added to `.grad`.

        Samples come one at a time unless `packed`. `on_complete` is called with each parameter whose gradient is
        complete without autograd's knowledge.
        """
        packing = self._pack(samples, factor is not None, lora_dropout_seed)
        self.num_tokens = len(packing.ids)
        # A block that runs again in backward needs the packing too, which another thread would not have.
        with packed_as(packing), torch.autograd.set_multithreading_enabled(False):
            return self._loss(packing, factor, on_complete, token_loss or TokenLoss())

    @torch.no_grad()
    def forward_blocks(self, samples: Sequence[MaskedSample], lora_dropout_seed: int | None = None) -> None:
        """The blocks' forward pass as in training, for the sake of their hooks."""
        self._run(self.model.base_model, self._pack(samples, True, lora_dropout_seed))

    @torch.no_grad()
    def head_input(self, samples: Sequence[MaskedSample]) -> Tensor:
        """The hidden state before each target, without dropout."""
        packing = self._pack(samples, is_training=False, lora_dropout_seed=None)
        return predicting_rows(self._run(self.model.base_model, packing)[0][0], packing, self.backend)

    def _pack(self, samples: Sequence[MaskedSample], is_training: bool, lora_dropout_seed: int | None) -> Packing:
        assert self.packed or len(samples) == 1
        uses_dropout = self.random and is_training
        if self.model.training != uses_dropout:
            self.model.train(uses_dropout)
        return pack(samples, self.device, lora_dropout_seed=lora_dropout_seed)

    def _loss(
        self,
        packing: Packing,
        factor: float | None,
        on_complete: Callable[[Tensor], None] | None,
        token_loss: TokenLoss,
    ) -> Tensor:
        with torch.set_grad_enabled(factor is not None):
            if self.head is None:
                logits = self._run(self.model, packing).logits[0, packing.predictors]
                if isinstance(token_loss.objective, LogitsObjective):
                    total = loss_of_whole_logits(logits, packing.targets, token_loss, self.backend)
                    if factor is not None:
                        (factor * total).backward()
                    return total.detach()
                tempered = logits.float() / token_loss.objective.temperature
                logprobs = -F.cross_entropy(tempered, packing.targets, reduction="none")
                losses, d_logprobs = token_loss(logprobs, slice(None), factor)
                if d_logprobs is not None:
                    logprobs.backward(d_logprobs)
                return losses.sum()
            hidden = predicting_rows(self._run(self.model.base_model, packing)[0][0], packing, self.backend)
        total, d_hidden = whole_head_loss(self.head, hidden, packing.targets, token_loss, factor)
        if factor is not None:
            if on_complete:
                self._report_head_gradients(self.head, on_complete)
            hidden.backward(d_hidden)
        return total

    def _report_head_gradients(self, head: Head, on_complete: Callable[[Tensor], None]) -> None:
        """Those that are tied to the embedding are complete only after backward."""
        if head.weight is not self.model.get_input_embeddings().weight:
            on_complete(head.weight)
        if head.bias is not None:
            on_complete(head.bias)
        if head.rows and head.rows.parameter is not self.model.token_rows.embedding:
            on_complete(head.rows.parameter)

    def _run(self, module: Any, packing: Packing) -> Any:
        return run_packed(module, packing, self.backend, self.packed)

    def _is_close(self, ours: Tensor, stock: Tensor) -> bool:
        tolerance = 1e-4 if self.backend.dtype == torch.float32 else 5e-2
        return ours.shape == stock.shape and bool((ours.float() - stock).norm() <= tolerance * stock.norm())

    def _try_head(self, packing: Packing, stock: Tensor) -> None:
        if not stock.isfinite().all():
            if self.backend.dtype == torch.float16:
                raise Float16Overflow
            raise UserError("The model gives NaN or infinity before any training: its weights are damaged.")
        try:
            head = Head(self.model, self.backend)
            if self._is_close(head.logits(self._run(self.model.base_model, packing)[0][0]), stock):
                self.head = head
        except (AttributeError, RuntimeError, TypeError):
            pass  # The head is not one linear layer on the last hidden state.

    def _try_packing(self, samples: list[MaskedSample], stock: Tensor) -> None:
        original = self.model.config._attn_implementation
        embedded: list[Tensor] = []

        def capture_embedding(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()

        hook = self.model.get_input_embeddings().register_forward_hook(capture_embedding)
        try:
            self.model.set_attn_implementation(attention.IMPLEMENTATION)
            if self.model.config._attn_implementation != attention.IMPLEMENTATION:
                return  # A model that does not know the interface only warns.
            self.packed = True
            use_packed_states(self.model)
            packing = pack(samples, self.device)
            with torch.enable_grad():
                with self.backend.exact_matmuls():
                    logits = self._run(self.model, packing).logits[0]
                first_length = packing.lengths[0]
                # A recurrent or convolutional layer may carry too little between samples to show in the logits.
                # The sum over a whole vocabulary is scaled down, since an overflow in fp16 would look like a leak.
                (d_embedded,) = torch.autograd.grad(logits[first_length:].sum() / 1024, embedded[0])
            leaks = d_embedded[0, len(_TRIAL_PREFIX) : first_length].any()
            self.packed = self._is_close(logits.detach()[packing.spread], stock) and not leaks
        except Exception:
            # A model that handles its own masks fails on a `PackedMask`, in any way at all.
            self.packed = False
        finally:
            hook.remove()
        if not self.packed:
            self.model.set_attn_implementation(original)
            use_packed_states(self.model, False)

    @torch.no_grad()
    def _draws_random_numbers(self, packing: Packing) -> bool:
        self.model.train()
        first, second = (self._run(self.model.base_model, packing)[0] for _ in range(2))
        self.model.eval()
        return not torch.equal(first, second)
