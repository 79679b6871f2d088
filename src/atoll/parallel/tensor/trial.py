"""Tries a `TensorPlan` on a few tokens in one process, since a wrong split gives wrong numbers and no error."""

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

# Both lengths are primes, so that a reshape by the wrong one fails. The shard has tokens on either side.
_NUM_TOKENS = 11
_SHARD = slice(4, 9)

Change = Callable[[Tensor], Tensor]
Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class CheckedPlan:
    plan: TensorPlan
    """Without the sublayers that failed. It may be empty, so ask for its `refusal` again."""
    allows_sequence_parallel: bool
    """Whether all that the blocks do outside the regions works token by token."""


def check_plan(model: Any, plan: TensorPlan, size: int) -> CheckedPlan:
    """For a model on the CPU without adapters. It and the random state are left as they were.

    A sublayer with too few heads for `size` fails too, so ask for the plan's `refusal` first.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = _copy_module(model, lambda weight: weight).eval()
        calls = _self_contained_sublayers(model, plan)
        results: dict[Any, bool] = {}
        kept = []
        for sublayer, call in calls.items():
            scope = model.get_submodule(sublayer.scope)
            kind = (replace(sublayer, scope=""), *map(type, scope.modules()))
            if kind not in results:
                results[kind] = _succeeds(partial(_shards_sum_to_whole, scope, sublayer, call, size))
            if results[kind]:
                kept.append(sublayer)
        plan = TensorPlan(tuple(kept))
        return CheckedPlan(plan, bool(kept) and _succeeds(partial(_is_tokenwise, model, plan)))


def _succeeds(trial: Callable[[], bool]) -> bool:
    try:
        with torch.no_grad():
            return trial()
    except Exception:
        return False  # Model code that meets an unexpected shape fails in any way at all.


def _copy_module(module: nn.Module, change: Change) -> Any:
    """A copy whose parameters share memory with the original's, unless `change` makes new tensors."""
    # A recurrent layer may keep its last state as an attribute, and torch cannot copy one that has a graph.
    attributes = [value for child in module.modules() for value in vars(child).values() if torch.is_tensor(value)]
    memo: dict[int, Any] = {id(tensor): tensor for tensor in (*module.buffers(), *attributes)}
    memo |= {id(p): nn.Parameter(change(p.detach()), p.is_floating_point()) for p in module.parameters()}
    return copy.deepcopy(module, memo)


def _run_model(model: Any) -> Tensor:
    ids = (torch.arange(_NUM_TOKENS) * 7 + 10) % model.get_input_embeddings().weight.shape[0]
    return model(input_ids=ids[None], use_cache=False).logits


def _is_close(ours: Tensor, whole: Tensor) -> bool:
    tolerance = 1e-4 if whole.dtype.itemsize >= 4 else 5e-2
    return ours.shape == whole.shape and bool((ours - whole).float().norm() <= tolerance * whole.float().norm())


@contextmanager
def _hooked(first: nn.Module, on_input: Change, last: nn.Module, on_output: Change) -> Iterator[None]:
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


def _entry_and_exit(model: nn.Module, sublayer: Sublayer) -> tuple[nn.Module, nn.Module]:
    return model.get_submodule(sublayer.path(sublayer.entry)), model.get_submodule(sublayer.path(sublayer.exit))


def _leaves_of(tensor: Tensor) -> set[Tensor]:
    """The leaves of the autograd graph that its gradient would reach."""
    seen = set()
    stack = [tensor.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            stack += [before for before, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


@dataclass
class _GraphCut:
    """Cuts autograd's graph at a region's two ends, and records the leaves that lay behind each."""

    calls: list[Call] = field(default_factory=list)
    inputs: list[Tensor] = field(default_factory=list)
    before: set[Tensor] = field(default_factory=set)
    inside: list[set[Tensor]] = field(default_factory=list)

    def call(self, _module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.calls.append((args, kwargs))

    def enter(self, x: Tensor) -> Tensor:
        self.before |= _leaves_of(x)
        self.inputs.append(x.detach().requires_grad_())
        return self.inputs[-1].clone()

    def leave(self, y: Tensor) -> Tensor:
        self.inside.append(_leaves_of(y))
        return y.detach().requires_grad_().clone()


def _self_contained_sublayers(model: Any, plan: TensorPlan) -> dict[Sublayer, Call]:
    """The sublayers that gradients enter and leave only by their ends, each with the arguments of its scope.

    Any other path, such as a residual added inside or keys that a later block reuses, would be summed wrongly.
    """
    cuts = {sublayer: _GraphCut() for sublayer in plan.sublayers}
    with ExitStack() as hooks, torch.enable_grad():
        for sublayer, cut in cuts.items():
            entry, last = _entry_and_exit(model, sublayer)
            scope = model.get_submodule(sublayer.scope)
            hooks.enter_context(scope.register_forward_pre_hook(cut.call, with_kwargs=True))
            hooks.enter_context(_hooked(entry, cut.enter, last, cut.leave))
        outside = _leaves_of(_run_model(model)).union(*(cut.before for cut in cuts.values()))
    contained = {}
    for sublayer, cut in cuts.items():
        parameters = model.get_submodule(sublayer.scope).named_parameters()
        own = {*cut.inputs, *(parameter for name, parameter in parameters if sublayer.contains(name))}
        others = outside.union(*(leaves for other in cuts.values() if other is not cut for leaves in other.inside))
        runs_once = len(cut.inputs) == len(cut.inside) == 1
        if runs_once and cut.inside[0] <= own and not own & others:
            contained[sublayer] = cut.calls[0]
    return contained


class _StopForward(Exception):
    pass


def _shards_sum_to_whole(scope: nn.Module, sublayer: Sublayer, call: Call, size: int) -> bool:
    """The input and the norms are drawn afresh: small ones flatten attention, which would hide a wrong key."""
    if size > sublayer.max_degree:
        return False
    scope = _copy_module(scope, lambda weight: torch.rand(weight.shape) + 0.5 if weight.ndim == 1 else weight.float())
    args, kwargs = tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, call)
    outputs: list[Tensor] = []

    def enter(x: Tensor) -> Tensor:
        return torch.randn(x.shape, generator=torch.Generator().manual_seed(0))

    def leave(y: Tensor) -> Tensor:
        outputs.append(y)
        raise _StopForward

    for rank in (None, *range(size)):
        shard_module = _copy_module(scope, lambda weight: weight)
        if rank is not None:
            split_sublayer(shard_module, sublayer, rank, size)
        entry = shard_module.get_submodule(sublayer.entry)
        last = shard_module.get_submodule(sublayer.exit)
        with _hooked(entry, enter, last, leave), suppress(_StopForward):
            shard_module(*args, **kwargs)
    return _is_close(torch.stack(outputs[1:]).sum(0), outputs[0])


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
                entry, last = _entry_and_exit(model, sublayer)
                hooks.enter_context(_hooked(entry, gather, last, scatter))
            hooks.enter_context(_hooked(blocks(model)[0], scatter, blocks(model)[-1], gather))
            _run_model(model)
        return seen

    def local_tokens(x: Tensor) -> Tensor:
        return x[..., _SHARD, :].contiguous()

    def among_nans(x: Tensor) -> Tensor:
        poisoned = torch.full_like(x, torch.nan)
        poisoned[..., _SHARD, :] = local_tokens(x)
        return poisoned

    whole += trace(lambda x: x, gathers=False)
    if any(x.shape[-2] != _NUM_TOKENS or x.shape[:-2].numel() != 1 for x in whole):
        return False
    if not all(_is_close(ours, local_tokens(x)) for ours, x in zip(trace(local_tokens), whole, strict=True)):
        return False
    # A convolution may carry too little between tokens to show in the values, but it carries a NaN.
    return all(local_tokens(x).isfinite().all() for x in trace(among_nans))
