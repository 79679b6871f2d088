"""The statistics of a mixture of experts' routers in a step: each expert's load, and the load-balancing loss.

That loss is E x the sum over experts of (share of all choices) x (mean probability), over all layers and tokens. Its
gradient needs the shares, so every token must be count_weights before the first backward.
"""

import sys
from collections.abc import Callable
from functools import partial
from threading import Lock
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from atoll.models.experts import find_experts, num_experts, without_adapters
from atoll.models.loading.multimodal import is_multimodal
from atoll.models.packing import current_packing

WeighTokens = Callable[[nn.Module, Tensor, int], tuple[Tensor, Tensor]]
"""Maps a module, the packing's `counts` and the number of tokens that the module sees to those tokens' weights on this
rank: one for the statistics, and one for the gradient."""


def balancing_factor(model: Any) -> float:
    """What the model's config multiplies its balancing loss by. It is 0 unless that loss is the one above."""
    factor = getattr(model.config.get_text_config(), "router_aux_loss_coef", None)
    stock = getattr(sys.modules[type(model).__module__], "load_balancing_loss_func", None)
    if not (factor and stock and find_experts(model) and _routers(model)):
        return 0.0
    count, top_k = _experts_and_top_k(model)
    logits = torch.randn(2, 7, count, generator=torch.Generator().manual_seed(0))
    sums = _router_sums(logits.flatten(0, 1), torch.ones(14), top_k)
    return factor if torch.isclose(stock(tuple(logits), count, top_k), _balance_loss(sums), rtol=1e-4) else 0.0


class Routing:
    """Counts through hooks on the routers and experts. Make it before the experts are sharded."""

    def __init__(self, model: Any, balances: bool, device: torch.device) -> None:
        experts = find_experts(model)
        self.factor = balancing_factor(model) if balances else 0.0
        self._num_experts, self._top_k = _experts_and_top_k(model)
        self.blocks = list(experts)
        """The indices of the blocks that have experts."""
        self.weigh: WeighTokens = lambda _module, copies, _num_tokens: (copies, copies)
        self.all_reduce_totals: Callable[[Tensor], None] = lambda _totals: None
        """It sums a tensor, in place, over all the ranks that count tokens."""
        self._totals = torch.zeros(len(experts) + 2, self._num_experts, device=device)
        """By expert: how often it was chosen, its summed probability, and then its load in each layer."""
        self._recorded: dict[tuple[Tensor, nn.Module], tuple[slice, Tensor]] | None = None
        """While counting: what each module has added for each micro-batch, and to which rows of the totals."""
        self._weight = 0.0
        self._lock = Lock()
        for layer, module in enumerate(experts.values()):
            module.register_forward_pre_hook(partial(self._count_load, layer))
        if self.factor:
            for router, index in _routers(model).items():
                router.register_forward_hook(partial(self._on_router_output, index))

    @classmethod
    def of(cls, model: Any, balances: bool, device: torch.device) -> "Routing | None":
        return cls(model, balances, device) if find_experts(model) else None

    @property
    def loads(self) -> Tensor:
        """(layers, experts): the tokens that each was given."""
        return self._totals[2:]

    @property
    def loss(self) -> float:
        """The load-balancing loss, before its factor."""
        return _balance_loss(self._totals[:2]).item()

    @property
    def num_tokens(self) -> float:
        return self.loads[0].sum().item() / self._top_k

    def start(self, weight: float = 0.0, totals: Tensor | None = None) -> None:
        """Count what runs next, unless its `totals` are known. The gradient is that of `weight` x the loss."""
        self._recorded = {} if totals is None else None
        self._weight = weight
        if totals is not None:
            self._totals.copy_(totals)

    def settle(self) -> Tensor:
        """Stop counting, as the first backward does too. The totals of disjoint samples add up."""
        with self._lock:  # The halves of a micro-batch may both come here.
            recorded = self._recorded
            if recorded is not None:
                self._recorded = None
                self._totals.zero_()
                for rows, sums in recorded.values():
                    self._totals[rows, : sums.shape[-1]] += sums
                self.all_reduce_totals(self._totals)
            return self._totals.clone()

    def metrics(self, with_loads: bool) -> dict[str, Any]:
        """For `metrics.jsonl`, of what has been count_weights."""
        self.settle()
        loads = self.loads
        metrics: dict[str, Any] = {"expert_skew": round((loads.amax(1) / loads.mean(1)).mean().item(), 4)}
        if self.factor:
            metrics["balance_loss"] = self.loss
        if with_loads:
            metrics["expert_loads"] = dict(zip(map(str, self.blocks), loads.round().long().tolist(), strict=True))
        return metrics

    def _count_load(self, layer: int, module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        if self._recorded is not None and len(arguments) > 1:
            chosen = arguments[1]
            copies, _ = self._token_weights(module, len(chosen))
            # Not `bincount`, which waits for the device. Ids past the last expert go to one more count.
            loads = copies.new_zeros(self._num_experts + 1)
            ids = chosen.flatten().clamp(max=self._num_experts)
            loads.index_add_(0, ids, copies[:, None].expand(chosen.shape).flatten())
            self._record(module, slice(2 + layer, 3 + layer), loads[:-1])

    def _on_router_output(self, index: int, router: nn.Module, _arguments: Any, output: Any) -> Any:
        outputs = list(output) if isinstance(output, tuple) else [output]
        logits = outputs[index if isinstance(output, tuple) else 0].flatten(0, -2)
        count_weights, gradient_weights = self._token_weights(router, len(logits))
        if self._recorded is not None:
            self._record(router, slice(2), _router_sums(logits.detach(), count_weights, self._top_k))
        if not logits.requires_grad:
            return None
        # Blocks drop the logits, so the gradient comes with that of whichever output they use.
        used = [i for i, each in enumerate(outputs) if torch.is_tensor(each) and each.requires_grad]
        gradient = partial(self._gradient, gradient_weights)
        hooked = _AddBalanceGradient.apply(gradient, logits, *(outputs[i] for i in used))
        for i, each in zip(used, hooked, strict=True):
            outputs[i] = each
        return tuple(outputs) if isinstance(output, tuple) else outputs[0]

    def _token_weights(self, module: nn.Module, count: int) -> tuple[Tensor, Tensor]:
        return self.weigh(module, current_packing().counts, count)

    def _record(self, module: nn.Module, rows: slice, sums: Tensor) -> None:
        assert self._recorded is not None
        self._recorded[current_packing().ids, module] = rows, sums  # A block that runs again counts once.

    def _gradient(self, copies: Tensor, logits: Tensor) -> Tensor:
        totals = self.settle()
        probabilities = logits.float().softmax(-1)
        slopes = totals[0] * (self._weight * self.factor * self._num_experts / totals[1].sum().square())
        return probabilities * (slopes - (probabilities * slopes).sum(1, keepdim=True)) * copies[:, None]


class _AddBalanceGradient(torch.autograd.Function):
    """The identity on `outputs`. Its backward also gives `logits` the load-balancing loss's gradient."""

    @staticmethod
    def forward(ctx: Any, gradient: Callable[[Tensor], Tensor], logits: Tensor, *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.gradient = gradient
        ctx.save_for_backward(logits)
        return tuple(output.clone() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.gradient(*ctx.saved_tensors), *gradients


def _experts_and_top_k(model: Any) -> tuple[int, int]:
    """The experts in a layer, and how many of them a token chooses."""
    top_k = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 1
    return max(map(num_experts, find_experts(model).values())), top_k


def _routers(model: Any) -> dict[nn.Module, int]:
    """The modules that transformers takes `router_logits` from, each with the logits' index in its output."""
    backbone = model.get_decoder() if is_multimodal(model.config) else model.base_model
    recorder = (backbone._can_record_outputs or {}).get("router_logits")
    kind = getattr(recorder, "target_class", None) or ()
    within = getattr(recorder, "layer_name", None) or ""
    return {
        module: getattr(recorder, "index", 0)
        for name, module in model.named_modules()
        if isinstance(without_adapters(module), kind)
        and within in name
        and not ("base_layer" in name or ".lora_" in name)
    }


def _router_sums(logits: Tensor, copies: Tensor, top_k: int) -> Tensor:
    """(2, experts): how often each is chosen, and its summed probability."""
    probabilities = F.softmax(logits.float(), -1)
    chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(top_k).indices, 1.0)
    return (torch.stack([chosen, probabilities]) * copies[:, None]).sum(1)


def _balance_loss(sums: Tensor) -> Tensor:
    """Each token's probabilities add up to one, so their sum counts the tokens."""
    return sums.shape[1] * (sums[0] * sums[1]).sum() / sums[1].sum().square()
