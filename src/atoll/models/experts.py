"""The experts of a mixture-of-experts model, as transformers stacks them, run on weights that may lie anywhere."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from atoll.kernels.base import Backend, ExpertMlps, ExpertWeights
from atoll.models.transforms import blocks

_KNOWN_PARAMETERS = {f"{name}{suffix}" for name in ("gate_up_proj", "up_proj", "down_proj") for suffix in ("", "_bias")}


def without_adapters(module: Any) -> Any:
    """The module under peft's adapters, if it has any."""
    return module.get_base_layer() if hasattr(module, "base_layer") else module


def find_experts(model: nn.Module) -> dict[int, Any]:
    """By block, the module that is called with tokens, their experts and those experts' weights."""
    found: dict[int, Any] = {}
    for index, block in enumerate(blocks(model)):
        for module in block.modules():
            if hasattr(without_adapters(module), "has_gate"):
                found.setdefault(index, module)  # An adapter comes before what it wraps.
    return found


def stacked_parameters(model: nn.Module) -> set[nn.Parameter]:
    """The parameters whose first dimension is the expert."""
    return {parameter for module in find_experts(model).values() for parameter in without_adapters(module).parameters()}


def num_experts(module: Any) -> int:
    return len(without_adapters(module).down_proj)


def expert_parallel_refusal(model: nn.Module, size: int) -> str | None:
    """Why the experts cannot be divided among `size` ranks, as a clause."""
    if size == 1:
        return None
    layers = [without_adapters(module) for module in find_experts(model).values()]
    if not layers:
        return "it has no experts, or they run by code of their own and not by transformers' experts interface"
    if sum(hasattr(module, "has_gate") for module in model.modules()) > len(layers):
        return "it has more than one set of experts in a block"
    for layer in layers:
        if getattr(layer, "has_post_expert_norm", False) or dict(layer.named_parameters()).keys() - _KNOWN_PARAMETERS:
            return "its experts are more than two linear layers each"
    fewest = min(map(num_experts, layers))
    return f"it has only {fewest} experts in a layer" if fewest < size else None


class ExpertLayer:
    """One block's experts, with their LoRA adapters."""

    def __init__(self, module: Any, backend: Backend) -> None:
        self.base = without_adapters(module)
        self.backend = backend
        self.count = num_experts(module)
        self._adapters = {each.parameter_name: each for each in module.modules() if hasattr(each, "base_layer")}

    def stacked(self, slot: int) -> ExpertWeights:
        """The expert at this index of the module's own parameters."""
        parameters = dict(self.base.named_parameters())
        values = {name: parameter.detach()[slot] for name, parameter in parameters.items()}
        if not self.base.down_proj.requires_grad:
            return ExpertWeights(values)
        return ExpertWeights(values, lambda name: parameters[name].grad[slot])

    def run(self, x: Tensor, chosen: Tensor, weights: Tensor, fetch: Callable[[int], ExpertWeights]) -> Tensor:
        """Each token's weighted sum over its `chosen` experts. A choice of `count` is left out."""
        counts = chosen.flatten().bincount(minlength=self.count)[: self.count].tolist()
        if not sum(counts):
            return torch.zeros_like(x)
        order = chosen.flatten().argsort(stable=True)[: sum(counts)]
        tokens = order // chosen.shape[1]
        base = self.base
        experts = ExpertMlps(
            fetch=fetch,
            up_name="gate_up_proj" if base.has_gate else "up_proj",
            activation=base._apply_gate if base.has_gate else base.act_fn,
            is_transposed=base.is_transposed,
            lora_factors={name: _lora_factors(adapter, base.is_transposed) for name, adapter in self._adapters.items()},
        )
        terms = self.backend.grouped_mlp(x.index_select(0, tokens), counts, experts) * weights.flatten()[order, None]
        return terms.new_zeros(x.shape).index_add_(0, tokens, terms).to(x.dtype)


def _lora_factors(adapter: Any, is_transposed: bool) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """For each expert, the two matrices that its input is multiplied by."""
    left, right, scale = adapter.get_delta_factors("default")
    first, second = (left, right) if is_transposed else (right.mT, left.mT)
    return (first * scale).unbind(), second.unbind()
