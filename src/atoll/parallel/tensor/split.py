"""Shrinks a model's modules to one rank's share. Their own `forward` then gives one term of each region's sum."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from atoll.models.experts import unwrapped
from atoll.parallel.tensor.plan import TensorPlan
from atoll.parallel.tensor.rules import KEY_COUNTS, is_transposed
from atoll.parallel.tensor.sublayer import Heads, Sublayer, SublayerPiece
from atoll.parallel.tensor_cut import TensorCut

# The names under which modules keep the sizes that their `forward` reads.
_QUERY_COUNTS = ("num_heads", "num_attention_heads", "n_heads")
_QUERY_WIDTHS = ("split_size", "embed_dim", "hidden_size")
_INNER_WIDTHS = ("intermediate_size", "intermediate_dim", "expert_dim", "ffn_dim")


@dataclass(frozen=True)
class Region:
    """Every rank needs all of `entry`'s input. The outputs of `exit` add up to the whole model's."""

    entry: nn.Module
    exit: nn.Module


@dataclass(frozen=True)
class TensorSplit:
    regions: list[Region] = field(default_factory=list)
    cuts: dict[str, TensorCut] = field(default_factory=dict)
    """By parameter name. Two ranks' cuts of one tensor are equal or disjoint."""
    partial: set[str] = field(default_factory=set)
    """Parameters inside regions of which several ranks hold the same values, each with a part of the gradient."""


def split_model(model: nn.Module, plan: TensorPlan, rank: int, size: int) -> TensorSplit:
    """In place, after adapters and before fusing. A row layer's bias stays on rank 0 alone."""
    assert plan.refusal(size) is None, plan.refusal(size)
    whole = TensorSplit()
    for sublayer in plan.sublayers:
        split = split_sublayer(model.get_submodule(sublayer.scope), sublayer, rank, size)
        whole.regions.extend(split.regions)
        whole.cuts.update({sublayer.path(name): cut for name, cut in split.cuts.items()})
        whole.partial.update(sublayer.path(name) for name in split.partial)
    return whole


def split_sublayer(scope: nn.Module, sublayer: Sublayer, rank: int, size: int) -> TensorSplit:
    """As `split_model`, with names relative to `scope`."""
    names = {parameter: name for name, parameter in scope.named_parameters() if sublayer.holds(name)}
    cuts = {}
    partial = set(names.values())
    for piece in sublayer.pieces:
        for parameter, dim in _divided(scope, piece):
            cuts[names[parameter]] = sublayer.cut(piece, dim, rank, size)
            if all(part.count >= size for part in piece.parts):
                partial.remove(names[parameter])
        if piece.row and piece.dim is None and (layer := unwrapped(scope.get_submodule(piece.name))).bias is not None:
            partial.remove(names[layer.bias])
            if rank > 0:
                _drop_bias(layer)
    for name, cut in cuts.items():
        _shrink(scope, name, cut)
    if sublayer.heads is None:
        _set_inner_widths(scope, sublayer, rank, size)
    else:
        _set_heads(scope, sublayer.heads, rank, size)
    return TensorSplit([Region(scope.get_submodule(sublayer.entry), scope.get_submodule(sublayer.exit))], cuts, partial)


def _divided(scope: nn.Module, piece: SublayerPiece) -> list[tuple[nn.Parameter, int]]:
    """The piece's parameters that have the divided side, with its dimension in each."""
    if piece.dim is not None:
        owner, _, name = piece.name.rpartition(".")
        module = scope.get_submodule(owner)
        found = [(getattr(unwrapped(module), name), piece.dim)]
        # peft wraps the owner once for each bare parameter that it adapts.
        while hasattr(module, "base_layer") and module.parameter_name != name:
            module = module.get_submodule("base_layer")
    else:
        module = scope.get_submodule(piece.name)
        layer = unwrapped(module)
        found = [(layer.weight, int(piece.row != is_transposed(layer)))]
        if layer.bias is not None and not piece.row:
            found.append((layer.bias, 0))
    adapters = getattr(module, "lora_A" if piece.row else "lora_B", {})
    return found + [(adapter.weight, int(piece.row)) for adapter in adapters.values()]


def _drop_bias(layer: Any) -> None:
    layer.bias = None
    if is_transposed(layer):
        layer.forward = lambda x: x @ layer.weight  # Its own cannot do without a bias.


def _shrink(scope: nn.Module, name: str, cut: TensorCut) -> None:
    path, _, key = name.rpartition(".")
    owner: Any = scope.get_submodule(path)
    whole = getattr(owner, key)
    # A view would keep the whole tensor alive.
    part = cut.take(whole.detach()).clone(memory_format=torch.contiguous_format)
    setattr(owner, key, nn.Parameter(part, whole.requires_grad))
    if isinstance(owner, nn.Linear):
        owner.out_features, owner.in_features = owner.weight.shape
    elif is_transposed(owner):
        owner.nx, owner.nf = owner.weight.shape


def _resize(module: nn.Module, names: tuple[str, ...], whole: int, own: int) -> None:
    for name in names:
        if vars(module).get(name) == whole:
            setattr(module, name, own)


def _set_inner_widths(scope: nn.Module, sublayer: Sublayer, rank: int, size: int) -> None:
    for piece in sublayer.pieces:
        if piece.row:
            whole = piece.parts[0].count
            own = sublayer.units(whole, rank, size)
            _resize(
                unwrapped(scope.get_submodule(piece.name.rpartition(".")[0])),
                _INNER_WIDTHS,
                whole,
                own.stop - own.start,
            )


def _set_heads(module: Any, heads: Heads, rank: int, size: int) -> None:
    module.atoll_heads = share = heads.share(rank, size)
    queries = share.queries.stop - share.queries.start
    keys = share.keys.stop - share.keys.start
    _resize(module, _QUERY_COUNTS, heads.num_queries, queries)
    _resize(module, _QUERY_WIDTHS, heads.num_queries * heads.width, queries * heads.width)
    _resize(module, KEY_COUNTS, heads.num_keys, keys)
    _resize(module, ("num_key_value_groups",), heads.num_queries // heads.num_keys, queries // keys)
    if hasattr(module, "config"):
        module.config = _OwnConfig(module.config, queries, keys)


class _OwnConfig:
    """The shared config with one rank's head counts. A copy would miss a later change of attention implementation."""

    def __init__(self, shared: Any, num_queries: int, num_keys: int) -> None:
        self._shared = shared
        self.num_attention_heads = num_queries
        self.num_key_value_heads = num_keys

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_shared":
            raise AttributeError(name)  # Copying asks for these before `_shared` is set.
        return getattr(self._shared, name)
