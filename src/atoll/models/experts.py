"""The experts of a mixture-of-experts model, as transformers stacks them, run on weights that may lie anywhere."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from atoll.kernels.base import Backend, ExpertMlps, ExpertStack
from atoll.models.flat_params import working_weights
from atoll.models.transforms import ADAPTER, blocks, is_plain_lora_layer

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
    if not all(map(_has_two_linear_layers, layers)):
        return "its experts are more than two linear layers each"
    fewest = min(map(num_experts, layers))
    return f"it has only {fewest} experts in a layer" if fewest < size else None


def can_run_experts(module: Any) -> bool:
    """Whether `ExpertLayer` computes what this module does."""
    base = without_adapters(module)
    if not (hasattr(base, "has_gate") and _has_two_linear_layers(base)):
        return False
    adapters = [each for each in module.modules() if hasattr(each, "base_layer")]
    return all(is_plain_lora_layer(each) and each.parameter_name.endswith("_proj") for each in adapters)


def _has_two_linear_layers(experts: Any) -> bool:
    names = dict(experts.named_parameters()).keys()
    return "down_proj" in names and names <= _KNOWN_PARAMETERS and not getattr(experts, "has_post_expert_norm", False)


class ExpertLayer:
    """One block's experts, with their LoRA adapters."""

    def __init__(self, module: Any, backend: Backend) -> None:
        self.base = without_adapters(module)
        self.backend = backend
        self.count = num_experts(module)
        self._adapters = {each.parameter_name: each for each in module.modules() if hasattr(each, "base_layer")}
        self.given_lora: dict[str, tuple[Tensor, Tensor]] = {}
        """For a module without peft's adapters, as an engine's is: `lora_factors` by the name of a matrix."""

    def stack(self, ids: Sequence[int]) -> ExpertStack:
        """The module's own parameters, which hold the experts with these ids."""
        parameters = dict(self.base.named_parameters())
        values = {name: working_weights([parameter]) for name, parameter in parameters.items()}
        if not self.base.down_proj.requires_grad:
            return ExpertStack(ids, values)
        return ExpertStack(ids, values, lambda name: parameters[name].grad)

    def run(self, x: Tensor, chosen: Tensor, weights: Tensor, stacks: Sequence[ExpertStack]) -> Tensor:
        """Each token's weighted sum over its `chosen` experts. Those that `stacks` lack are chosen as `count`."""
        base = self.base
        own_lora = {name: lora_factors(adapter, base.is_transposed) for name, adapter in self._adapters.items()}
        experts = ExpertMlps(
            count=self.count,
            stacks=stacks,
            up_name="gate_up_proj" if base.has_gate else "up_proj",
            activation=base._apply_gate if base.has_gate else base.act_fn,
            is_transposed=base.is_transposed,
            lora_factors=own_lora | self.given_lora,
        )
        return self.backend.mix_experts(x, chosen, weights, experts)

    def run_all(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """The `forward` of a module that holds all its experts. transformers' own would multiply in fp32."""
        trained = [parameter for parameter in self.base.parameters() if parameter.requires_grad]
        x = _CompletesGradients.apply(hidden_states, *trained) if trained else hidden_states
        return self.run(x, top_k_index, top_k_weights, [self.stack(range(self.count))])


class _CompletesGradients(torch.autograd.Function):
    """The identity. It tells autograd that the parameters' gradients are complete once its input's is."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor | None, ...]:
        return dx, *[None] * (len(ctx.needs_input_grad) - 1)


def lora_factors(adapter: Any, is_transposed: bool) -> tuple[Tensor, Tensor]:
    """The two stacks of matrices that an expert's input is multiplied by."""
    left, right, scale = adapter.get_delta_factors(ADAPTER)
    first, second = (left, right) if is_transposed else (right.mT, left.mT)
    return first * scale, second
