"""Expert parallelism in serving: rank 0 runs the model with some of its experts, and the other ranks hold the rest."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from atoll.config.serve import EngineConfig
from atoll.core import mapped
from atoll.core.files import cache_dir
from atoll.kernels.base import Backend, ExpertStack
from atoll.kernels.quantized.block_types import Q8_0
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.models.experts import ExpertLayer, can_run_experts, find_experts
from atoll.models.loading import source
from atoll.models.loading.weights import make_meta_model
from atoll.parallel.tensor_cut import TensorCut
from atoll.quantization.rounding import quantize
from atoll.serving.runner.budget import plan_memory

DispatchTokens = Callable[[int, int, Tensor], Callable[[], Tensor]]
"""Sends a rank the tokens for one block's experts. The returned function waits for their output.

A token's row has its hidden state, then the ids of its experts, then their routing weights.
"""


def with_int8_experts(config: EngineConfig, model: Any, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Under `--quantize int8`, the weights with their experts' matrices quantized, in a scratch file."""
    if config.quantize != "int8" or config.changes:
        return weights
    names = {module: name for name, module in model.named_modules()}
    allocator = mapped.MmapAllocator(cache_dir("scratch"))
    quantized = dict(weights)
    for module in find_experts(model).values():
        if not can_run_experts(module) or module.is_transposed:
            continue
        for name, parameter in module.named_parameters(names[module]):
            stored = weights[name]
            if stored.is_meta:
                continue  # It belongs to another stage of a pool.
            if parameter.ndim == 3 and stored.shape[-1] % Q8_0.size == 0 and not isinstance(stored, QuantizedTensor):
                quantized[name] = QuantizedTensor(allocator.put(quantize(stored, Q8_0).blocks), Q8_0)
                mapped.release(stored)
    return quantized


def update_expert_lora(layer: ExpertLayer, key: str, shape: torch.Size, cut: TensorCut | None, factors: Tensor) -> None:
    """Give one stack of quantized matrices, which has this `shape` before the `cut`, a trainer's latest adapter.

    `factors` are as `lora.UNMERGED` describes, for each expert.
    """
    input_dim = 1 if layer.base.is_transposed else 2
    factors = factors.to(layer.backend.device, layer.backend.dtype)
    first = factors[..., : shape[input_dim]].mT
    second = factors[..., shape[input_dim] :]
    if cut and cut.dim == input_dim:
        first = replace(cut, dim=1).take(first)
    elif cut:
        second = replace(cut, dim=2).take(second)
    layer.given_lora[key] = first.contiguous(), second.contiguous()


class ExpertClient:
    """Rank 0's experts, which reach the other ranks' through `ask`. Until that is set, those are left out."""

    def __init__(self, model: Any, placement: Mapping[int, list[int]], backend: Backend) -> None:
        """`placement` has each expert's rank, by block. The model is on the meta device, and loses the others."""
        self.ask: DispatchTokens | None = None
        self.cuts: dict[str, TensorCut] = {}
        if not placement:
            return
        names = {module: name for name, module in model.named_modules()}
        for block, module in find_experts(model).items():
            own = [expert for expert, rank in enumerate(placement[block]) if rank == 0]
            module.forward = self._make_forward(block, ExpertLayer(module, backend), own, placement[block])
            for key, parameter in list(module.named_parameters()):
                self.cuts[f"{names[module]}.{key}"] = TensorCut(0, tuple((expert, expert + 1) for expert in own))
                setattr(module, key, nn.Parameter(parameter[: len(own)], requires_grad=False))

    def _make_forward(self, block: int, layer: ExpertLayer, own: list[int], ranks: list[int]) -> Callable[..., Tensor]:
        rank_of_expert = torch.tensor(ranks, device=layer.backend.device)

        def forward(x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
            chosen_ranks = rank_of_expert[chosen]
            pending = []
            if self.ask:
                for rank in set(chosen_ranks.flatten().tolist()) - {0}:
                    tokens = (chosen_ranks == rank).any(1).nonzero()[:, 0]
                    chosen_there = chosen.masked_fill(chosen_ranks != rank, layer.count)
                    routed = torch.cat([x.float(), chosen_there, weights], 1)[tokens]
                    pending.append((tokens, self.ask(rank, block, routed)))
            chosen_here = chosen.masked_fill(chosen_ranks != 0, layer.count)
            total = layer.run(x, chosen_here, weights, [layer.stack(own)])
            for tokens, wait in pending:
                total.index_add_(0, tokens, wait().to(total.dtype))
            return total

        return forward


class ExpertHost:
    """The experts of a rank other than 0."""

    def __init__(
        self,
        config: EngineConfig,
        folder: Path,
        weights: Mapping[str, Tensor],
        own: Mapping[int, list[int]],
        backend: Backend,
        num_local_ranks: int,
        gpu_bytes: int | None,
    ) -> None:
        """`own` has the ids of this rank's experts, by block."""
        model = make_meta_model(source.load_config(folder, config.trust_remote_code), config.trust_remote_code)
        names = {module: name for name, module in model.named_modules()}
        modules = find_experts(model)
        self._device = backend.device
        self._hidden_size = model.config.get_text_config().hidden_size
        self._layers = {block: ExpertLayer(module, backend) for block, module in modules.items()}
        weights = with_int8_experts(config, model, weights)
        stored = {
            block: {key: weights[f"{names[module]}.{key}"] for key, _ in module.named_parameters()}
            for block, module in modules.items()
        }
        num_bytes = sum(
            len(own[block]) * _bytes_of_one_expert(stacked, backend)
            for block, tensors in stored.items()
            for stacked in tensors.values()
        )
        # Called for its error, if they do not fit.
        plan_memory(config, backend, num_local_ranks, gpu_bytes, {}, num_bytes, 0)
        self._stacks = {
            block: ExpertStack(own[block], {key: _select(each, own[block], backend) for key, each in tensors.items()})
            for block, tensors in stored.items()
        }

    def answer(self, block: int, routed: Tensor) -> Tensor:
        """The output for tokens that a `DispatchTokens` has sent."""
        routed = routed.to(self._device)
        x = routed[:, : self._hidden_size]
        chosen, weights = routed[:, self._hidden_size :].chunk(2, 1)
        return self._layers[block].run(x, chosen.long(), weights, [self._stacks[block]])


def _bytes_of_one_expert(stacked: Tensor, backend: Backend) -> int:
    return stacked[0].nbytes if isinstance(stacked, QuantizedTensor) else stacked[0].numel() * backend.dtype.itemsize


def _select(stacked: Tensor, ids: list[int], backend: Backend) -> Tensor:
    """A copy of these experts on the backend's device. Quantized ones stay packed."""

    def copied(stored: Tensor, dtype: torch.dtype) -> Tensor:
        selected = torch.empty(len(ids), *stored.shape[1:], dtype=dtype, device=backend.device)
        for target, expert in zip(selected, ids, strict=True):
            mapped.copy(target, stored[expert])
        return selected

    if isinstance(stacked, QuantizedTensor):
        return QuantizedTensor(copied(stacked.blocks, torch.uint8), stacked.block_type, backend.dtype)
    return copied(stacked, backend.dtype)
