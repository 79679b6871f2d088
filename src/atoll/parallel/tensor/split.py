"""Shrinks a model's modules to one tensor-parallel rank's shard. Their `forward` then gives one term of each sum."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.models.adapters.dora import dora_of
from atoll.models.adapters.lora_dropout import KeyedDropout
from atoll.models.experts import without_adapters
from atoll.parallel.tensor.plan import TensorPlan
from atoll.parallel.tensor.region import current_comm
from atoll.parallel.tensor.rules import KEY_COUNTS, is_transposed
from atoll.parallel.tensor.sublayer import Heads, SplitLayer, Sublayer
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
    """In place, after adapters and before fusing. A row-parallel layer's bias stays on rank 0 alone."""
    assert plan.refusal(size) is None, plan.refusal(size)
    merged = TensorSplit()
    for sublayer in plan.sublayers:
        split = split_sublayer(model.get_submodule(sublayer.scope), sublayer, rank, size)
        merged.regions.extend(split.regions)
        merged.cuts.update({sublayer.path(name): cut for name, cut in split.cuts.items()})
        merged.partial.update(sublayer.path(name) for name in split.partial)
    return merged


def split_sublayer(scope: nn.Module, sublayer: Sublayer, rank: int, size: int) -> TensorSplit:
    """As `split_model`, with names relative to `scope`."""
    sublayer = _aligned_to_blocks(scope, sublayer)
    names = {parameter: name for name, parameter in scope.named_parameters() if sublayer.contains(name)}
    cuts = {}
    partial = set(names.values())
    for layer_split in sublayer.layer_splits:
        for parameter, dim in _split_parameters(scope, layer_split):
            cuts[names[parameter]] = sublayer.cut(layer_split, dim, rank, size)
            if all(part.count >= size for part in layer_split.parts):
                partial.remove(names[parameter])
        if layer_split.is_row_parallel and layer_split.dim is None:
            module = scope.get_submodule(layer_split.name)
            layer = without_adapters(module)
            _split_adapter_input(module, cuts[names[layer.weight]])
            if layer.bias is not None:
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


def split_inside_blocks(model: nn.Module, plan: TensorPlan, size: int) -> list[nn.Parameter]:
    """The quantized weights that cannot be cut at the edges of their blocks. Ranks hold their shards expanded."""
    parameters = []
    for planned in plan.sublayers:
        scope = model.get_submodule(planned.scope)
        sublayer = _aligned_to_blocks(scope, planned)
        for layer_split in sublayer.layer_splits:
            for parameter, dim in _split_parameters(scope, layer_split):
                if any(sublayer.cut(layer_split, dim, rank, size).splits_blocks_of(parameter) for rank in range(size)):
                    parameters.append(parameter)
    return parameters


def _aligned_to_blocks(scope: nn.Module, sublayer: Sublayer) -> Sublayer:
    sizes = [
        parameter.block_type.size
        for layer_split in sublayer.layer_splits
        for parameter, dim in _split_parameters(scope, layer_split)
        if isinstance(parameter, QuantizedTensor) and dim == parameter.ndim - 1
    ]
    return replace(sublayer, block_size=max(sizes)) if sizes else sublayer


def _split_parameters(scope: nn.Module, layer_split: SplitLayer) -> list[tuple[nn.Parameter, int]]:
    """The layer's parameters that are split, adapters included, each with its split dimension."""
    if layer_split.dim is not None:
        owner, _, name = layer_split.name.rpartition(".")
        module = scope.get_submodule(owner)
        parameters = [(getattr(without_adapters(module), name), layer_split.dim)]
        # peft wraps the owner once for each bare parameter that it adapts.
        while hasattr(module, "base_layer") and module.parameter_name != name:
            module = module.get_submodule("base_layer")
    else:
        module = scope.get_submodule(layer_split.name)
        layer = without_adapters(module)
        input_dim = 0 if is_transposed(layer) else 1
        parameters = [(layer.weight, input_dim if layer_split.is_row_parallel else 1 - input_dim)]
        if layer.bias is not None and not layer_split.is_row_parallel:
            parameters.append((layer.bias, 0))
    if layer_split.is_row_parallel:
        return parameters + [(adapter.weight, 1) for adapter in getattr(module, "lora_A", {}).values()]
    dora = dora_of(module)
    if dora:
        parameters.append((dora.magnitude, 0))
    return parameters + [(adapter.weight, 0) for adapter in getattr(module, "lora_B", {}).values()]


def _split_adapter_input(layer: nn.Module, cut: TensorCut) -> None:
    """A row-parallel layer has only some columns of its dropout's mask, and a part of each of DoRA's norms."""
    for module in layer.modules():
        if isinstance(module, KeyedDropout):
            module.input_columns = cut.ranges
    dora = dora_of(layer)
    if dora:
        dora.sum_over_ranks = lambda squares: current_comm.get().sum_whole(squares)


def _drop_bias(layer: Any) -> None:
    layer.bias = None
    if is_transposed(layer):
        layer.forward = lambda x: x @ layer.weight  # `Conv1D.forward` cannot do without a bias.


def _shrink(scope: nn.Module, name: str, cut: TensorCut) -> None:
    path, _, key = name.rpartition(".")
    owner: Any = scope.get_submodule(path)
    full = getattr(owner, key)
    # A view would keep the whole tensor alive.
    local = cut.take(full.detach()).clone(memory_format=torch.contiguous_format)
    setattr(owner, key, nn.Parameter(local, full.requires_grad))
    if isinstance(owner, nn.Linear):
        owner.out_features, owner.in_features = owner.weight.shape
    elif is_transposed(owner):
        owner.nx, owner.nf = owner.weight.shape


def _resize(module: nn.Module, names: tuple[str, ...], full: int, local: int) -> None:
    for name in names:
        if vars(module).get(name) == full:
            setattr(module, name, local)


def _set_inner_widths(scope: nn.Module, sublayer: Sublayer, rank: int, size: int) -> None:
    for layer_split in sublayer.layer_splits:
        if layer_split.is_row_parallel:
            full = layer_split.parts[0].count
            local = sublayer.local_groups(full, rank, size)
            owner = without_adapters(scope.get_submodule(layer_split.name.rpartition(".")[0]))
            _resize(owner, _INNER_WIDTHS, full, local.stop - local.start)


def _set_heads(module: Any, heads: Heads, rank: int, size: int) -> None:
    share = heads.share(rank, size)
    module.atoll_heads = share
    queries = share.queries.stop - share.queries.start
    keys = share.keys.stop - share.keys.start
    _resize(module, _QUERY_COUNTS, heads.num_queries, queries)
    _resize(module, _QUERY_WIDTHS, heads.num_queries * heads.width, queries * heads.width)
    _resize(module, KEY_COUNTS, heads.num_keys, keys)
    _resize(module, ("num_key_value_groups",), heads.num_queries // heads.num_keys, queries // keys)
    if hasattr(module, "config"):
        module.config = _LocalConfig(module.config, queries, keys)


class _LocalConfig:
    """The shared config with one rank's head counts. A copy would miss a later change of attention implementation."""

    def __init__(self, shared: Any, num_queries: int, num_keys: int) -> None:
        self._shared = shared
        self.num_attention_heads = num_queries
        self.num_key_value_heads = num_keys

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_shared":
            raise AttributeError(name)  # Copying asks for these before `_shared` is set.
        return getattr(self._shared, name)
