"""Tries a plan on a few tokens in one process, since a wrong split gives wrong numbers and no error."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from atoll.models.transforms import blocks
from atoll.parallel.tensor.plan import TensorPlan
from atoll.parallel.tensor.split import split_sublayer
from atoll.parallel.tensor.sublayer import Sublayer

# Both lengths are primes, so that a reshape by the wrong one fails. The run has tokens on either side.
_NUM_TOKENS = 11
_RUN = slice(4, 9)

Change = Callable[[Tensor], Tensor]
Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class CheckedPlan:
    plan: TensorPlan
    """Without the sublayers that failed. It may be empty, so ask for its `refusal` again."""
    sequence: bool
    """Whether, from the first block's input to the last one's output, a rank may hold only a run of the tokens
    outside the regions."""


def check_plan(model: Any, plan: TensorPlan, size: int) -> CheckedPlan:
    """For a model on the CPU without adapters. It and the random state are left as they were.

    A sublayer with too few heads for `size` fails too, so ask for the plan's `refusal` first.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = _twin(model, lambda weight: weight).eval()
        calls = _sealed(model, plan)
        verdicts: dict[Any, bool] = {}
        kept = []
        for sublayer, call in calls.items():
            scope = model.get_submodule(sublayer.scope)
            kind = (replace(sublayer, scope=""), *map(type, scope.modules()))
            if kind not in verdicts:
                verdicts[kind] = _passes(partial(_adds_up, scope, sublayer, call, size))
            if verdicts[kind]:
                kept.append(sublayer)
        plan = TensorPlan(tuple(kept))
        return CheckedPlan(plan, bool(kept) and _passes(partial(_is_tokenwise, model, plan)))


def _passes(trial: Callable[[], bool]) -> bool:
    try:
        with torch.no_grad():
            return trial()
    except Exception:
        return False  # Model code that meets an unexpected shape fails in any way at all.


def _twin(module: nn.Module, change: Change) -> Any:
    """New modules and parameters, on the same memory unless `change` makes new."""
    # A recurrent layer may keep its last state as an attribute, and torch cannot copy one that has a graph.
    attributes = [value for child in module.modules() for value in vars(child).values() if torch.is_tensor(value)]
    memo: dict[int, Any] = {id(tensor): tensor for tensor in (*module.buffers(), *attributes)}
    memo |= {id(p): nn.Parameter(change(p.detach()), p.is_floating_point()) for p in module.parameters()}
    return copy.deepcopy(module, memo)


def _run(model: Any) -> Tensor:
    ids = (torch.arange(_NUM_TOKENS) * 7 + 10) % model.get_input_embeddings().weight.shape[0]
    return model(input_ids=ids[None], use_cache=False).logits


def _close(ours: Tensor, whole: Tensor) -> bool:
    tolerance = 1e-4 if whole.dtype.itemsize >= 4 else 5e-2
    return ours.shape == whole.shape and bool((ours - whole).float().norm() <= tolerance * whole.float().norm())


@contextmanager
def _wrapped(first: nn.Module, on_input: Change, last: nn.Module, on_output: Change) -> Iterator[None]:
    def before(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if args:
            return (on_input(args[0]), *args[1:]), kwargs
        if "hidden_states" in kwargs:
            return args, {**kwargs, "hidden_states": on_input(kwargs["hidden_states"])}
        return args, kwargs

    def after(_module: nn.Module, _args: Any, output: Any) -> Any:
        return on_output(output) if isinstance(output, Tensor) else (on_output(output[0]), *output[1:])

    with first.register_forward_pre_hook(before, with_kwargs=True), last.register_forward_hook(after):
        yield


def _ends(model: nn.Module, sublayer: Sublayer) -> tuple[nn.Module, nn.Module]:
    return model.get_submodule(sublayer.path(sublayer.entry)), model.get_submodule(sublayer.path(sublayer.exit))


def _sources(tensor: Tensor) -> set[Tensor]:
    """The leaves that its gradient would reach."""
    seen = set()
    stack = [tensor.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [before for before, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


@dataclass
class _Border:
    """Cuts autograd's graph at a region's two ends, and keeps what lay behind each."""

    calls: list[Call] = field(default_factory=list)
    inputs: list[Tensor] = field(default_factory=list)
    before: set[Tensor] = field(default_factory=set)
    inside: list[set[Tensor]] = field(default_factory=list)

    def call(self, _module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.calls.append((args, kwargs))

    def enter(self, x: Tensor) -> Tensor:
        self.before |= _sources(x)
        self.inputs.append(x.detach().requires_grad_())
        return self.inputs[-1].clone()

    def leave(self, y: Tensor) -> Tensor:
        self.inside.append(_sources(y))
        return y.detach().requires_grad_().clone()


def _sealed(model: Any, plan: TensorPlan) -> dict[Sublayer, Call]:
    """The sublayers that gradients enter and leave only by their ends, each with the arguments of its scope.

    Any other way, such as a residual added inside or keys lent to a later block, would miss a sum or get one too many.
    """
    borders = {sublayer: _Border() for sublayer in plan.sublayers}
    with ExitStack() as hooks, torch.enable_grad():
        for sublayer, border in borders.items():
            entry, last = _ends(model, sublayer)
            scope = model.get_submodule(sublayer.scope)
            hooks.enter_context(scope.register_forward_pre_hook(border.call, with_kwargs=True))
            hooks.enter_context(_wrapped(entry, border.enter, last, border.leave))
        outside = _sources(_run(model)).union(*(border.before for border in borders.values()))
    sealed = {}
    for sublayer, border in borders.items():
        parameters = model.get_submodule(sublayer.scope).named_parameters()
        own = {*border.inputs, *(parameter for name, parameter in parameters if sublayer.holds(name))}
        others = outside.union(
            *(leaves for other in borders.values() if other is not border for leaves in other.inside)
        )
        if len(border.inputs) == len(border.inside) == 1 and border.inside[0] <= own and not own & others:
            sealed[sublayer] = border.calls[0]
    return sealed


class _Done(Exception):
    pass


def _adds_up(scope: nn.Module, sublayer: Sublayer, call: Call, size: int) -> bool:
    """The input and the norms are drawn afresh: small ones flatten attention, which would hide a wrong key."""
    if size > sublayer.most:
        return False
    scope = _twin(scope, lambda weight: torch.rand(weight.shape) + 0.5 if weight.ndim == 1 else weight.float())
    args, kwargs = tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, call)
    outputs: list[Tensor] = []

    def enter(x: Tensor) -> Tensor:
        return torch.randn(x.shape, generator=torch.Generator().manual_seed(0))

    def leave(y: Tensor) -> Tensor:
        outputs.append(y)
        raise _Done

    for rank in (None, *range(size)):
        part = _twin(scope, lambda weight: weight)
        if rank is not None:
            split_sublayer(part, sublayer, rank, size)
        entry = part.get_submodule(sublayer.entry)
        last = part.get_submodule(sublayer.exit)
        with _wrapped(entry, enter, last, leave), suppress(_Done):
            part(*args, **kwargs)
    return _close(torch.stack(outputs[1:]).sum(0), outputs[0])


def _is_tokenwise(model: Any, plan: TensorPlan) -> bool:
    """Runs one rank's tokens, with the others' taken from a whole run wherever they would be gathered."""
    whole: list[Tensor] = []

    def trace(scatter: Change, gathers: bool = True) -> list[Tensor]:
        seen: list[Tensor] = []

        def gather(x: Tensor) -> Tensor:
            seen.append(x.clone())
            return whole[len(seen) - 1].clone() if gathers else x

        with ExitStack() as hooks:
            for sublayer in plan.sublayers:
                entry, last = _ends(model, sublayer)
                hooks.enter_context(_wrapped(entry, gather, last, scatter))
            hooks.enter_context(_wrapped(blocks(model)[0], scatter, blocks(model)[-1], gather))
            _run(model)
        return seen

    def own(x: Tensor) -> Tensor:
        return x[..., _RUN, :].contiguous()

    def among_nans(x: Tensor) -> Tensor:
        poisoned = torch.full_like(x, torch.nan)
        poisoned[..., _RUN, :] = own(x)
        return poisoned

    whole += trace(lambda x: x, gathers=False)
    if any(x.shape[-2] != _NUM_TOKENS or x.shape[:-2].numel() != 1 for x in whole):
        return False
    if not all(_close(ours, own(x)) for ours, x in zip(trace(own), whole, strict=True)):
        return False
    # A convolution may carry too little between tokens to show in the values, but it carries a NaN.
    return all(own(x).isfinite().all() for x in trace(among_nans))
