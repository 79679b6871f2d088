"""A layer's experts, behind transformers' experts interface, run one by one on weights that may lie anywhere."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from atoll.models.kernels import Kernels
from atoll.models.transforms import blocks

_KNOWN = {f"{name}{suffix}" for name in ("gate_up_proj", "up_proj", "down_proj") for suffix in ("", "_bias")}


@dataclass(frozen=True)
class ExpertWeights:
    values: Mapping[str, Tensor]
    gradient: Callable[[str], Tensor] | None = None
    """Where a tensor's gradient is added. It is asked as late as possible, since the place may not exist yet."""


def unwrapped(module: Any) -> Any:
    """The module under peft's adapters, if it has any."""
    return module.get_base_layer() if hasattr(module, "base_layer") else module


def find_experts(model: nn.Module) -> dict[int, Any]:
    """By block, the module that is called with tokens, their experts and those experts' weights."""
    found = ((index, module) for index, block in enumerate(blocks(model)) for module in block.modules())
    # An adapter comes before what it wraps.
    return dict(sorted(dict(reversed([pair for pair in found if hasattr(unwrapped(pair[1]), "has_gate")])).items()))


def stacked_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Those with a row for each expert."""
    return {parameter for module in find_experts(model).values() for parameter in unwrapped(module).parameters()}


def num_experts(module: Any) -> int:
    return len(unwrapped(module).down_proj)


def refusal(model: nn.Module, size: int) -> str | None:
    """Why the experts cannot be divided among `size` processes, as a clause."""
    if size == 1:
        return None
    if not (layers := [unwrapped(module) for module in find_experts(model).values()]):
        return "it has no experts, or they run by code of their own and not by transformers' experts interface"
    if sum(hasattr(module, "has_gate") for module in model.modules()) > len(layers):
        return "it has more than one set of experts in a block"
    if any(
        getattr(each, "has_post_expert_norm", False) or dict(each.named_parameters()).keys() - _KNOWN for each in layers
    ):
        return "its experts are more than two linear layers each"
    return f"it has only {fewest} experts in a layer" if (fewest := min(map(num_experts, layers))) < size else None


class ExpertLayer:
    def __init__(self, module: Any, kernels: Kernels) -> None:
        self.base = unwrapped(module)
        self.kernels = kernels
        self.count = num_experts(module)
        self._adapters = {each.parameter_name: each for each in module.modules() if hasattr(each, "base_layer")}

    def stacked(self, slot: int) -> ExpertWeights:
        """The one at this place in the module's own parameters."""
        parameters = dict(self.base.named_parameters())
        values = {name: parameter.detach()[slot] for name, parameter in parameters.items()}
        return ExpertWeights(
            values, (lambda name: parameters[name].grad[slot]) if self.base.down_proj.requires_grad else None
        )

    def run(self, x: Tensor, chosen: Tensor, weights: Tensor, fetch: Callable[[int], ExpertWeights]) -> Tensor:
        """Each token's weighted sum over its `chosen` experts. A choice of `count` is left out."""
        counts = chosen.flatten().bincount(minlength=self.count)[: self.count].tolist()
        if not sum(counts):
            return torch.zeros_like(x)
        order = chosen.flatten().argsort(stable=True)[: sum(counts)]
        base = self.base
        tokens = order // chosen.shape[1]
        outputs = []
        factors = {name: _factors(adapter, base.is_transposed) for name, adapter in self._adapters.items()}

        def linear(name: str, number: int, rows: Tensor) -> Tensor:
            y = _Product.apply(rows.to(self.kernels.dtype), self, fetch(number), name)
            return y + rows @ factors[name][0][number] @ factors[name][1][number] if name in factors else y

        for number, rows in enumerate(x.index_select(0, tokens).split(counts)):
            if len(rows):
                inner = linear("gate_up_proj" if base.has_gate else "up_proj", number, rows)
                outputs.append(linear("down_proj", number, (base._apply_gate if base.has_gate else base.act_fn)(inner)))
        terms = torch.cat(outputs) * weights.flatten()[order, None]
        return terms.new_zeros(x.shape).index_add_(0, tokens, terms).to(x.dtype)


def _factors(adapter: Any, is_transposed: bool) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """For each expert, the two matrices that its input is multiplied by."""
    left, right, scale = adapter.get_delta_factors("default")
    first, second = (left, right) if is_transposed else (right.mT, left.mT)
    return (first * scale).unbind(), second.unbind()


class _Product(torch.autograd.Function):
    """It adds to one expert's gradient, where torch would build one the size of all."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, experts: ExpertLayer, expert: ExpertWeights, name: str) -> Tensor:
        ctx.weight = expert.values[name].T if experts.base.is_transposed else expert.values[name]
        ctx.experts = experts
        ctx.expert = expert
        ctx.name = name
        ctx.save_for_backward(x if expert.gradient else None)
        return experts.kernels.linear(x, ctx.weight, expert.values.get(f"{name}_bias"))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,), experts, expert, name = ctx.saved_tensors, ctx.experts, ctx.expert, ctx.name

        def add_gradients() -> None:
            experts.kernels.add_weight_gradient(
                expert.gradient(name), *(x, dy) if experts.base.is_transposed else (dy, x)
            )
            if f"{name}_bias" in expert.values:
                expert.gradient(f"{name}_bias").add_(dy.sum(0, dtype=torch.float32))

        if expert.gradient:
            experts.kernels.weights_pass(add_gradients)
        return experts.kernels.input_gradient(dy, ctx.weight), None, None, None
