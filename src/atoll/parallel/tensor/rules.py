"""Recognizes attention, MLPs and mixtures of experts by names and shapes. `check_plan` catches a wrong guess."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from atoll.parallel.tensor.sublayer import FeatureGroups, Heads, SplitLayer, Sublayer

Styles = Callable[[str], str | None]
"""A module's style in the model's `base_model_tp_plan`, such as "colwise", by its full name."""

_ROW_PARALLEL_NAME = re.compile(r"(o|out|c|down)_proj|dense(_4h_to_h)?|fc2|fc_out|w2|wo|output_linear")
_KEY_OR_VALUE = re.compile(r"w?(k|v|kv|key|value)(_.*)?")
_HEAD_WIDTHS = ("v_head_dim", "head_dim", "head_size")
KEY_COUNTS = ("num_key_value_heads", "num_kv_heads", "kv_heads")


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's linear layer stores its weight as (inputs, outputs)."""
    return type(layer).__name__ == "Conv1D"


def find_sublayers(name: str, module: nn.Module, styles: Styles, is_block: bool = True) -> Iterator[Sublayer]:
    found = None if is_block else _mixture_of_experts(name, module, styles)
    if found is None:
        found = _attention_or_mlp(name, module, styles, is_block)
    if found is not None and found.max_degree > 1:
        yield found
    if found is None or is_block:
        for child_name, child in module.named_children():
            yield from find_sublayers(f"{name}.{child_name}", child, styles, is_block=False)


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_transposed(module)


def _widths(layer: Any) -> tuple[int, int]:
    """The numbers of input and output features."""
    first, second = layer.weight.shape
    return (first, second) if is_transposed(layer) else (second, first)


def _first_int(module: nn.Module, names: tuple[str, ...]) -> int | None:
    values = (getattr(module, name, None) for name in names)
    return next((value for value in values if isinstance(value, int)), None)


def _column_and_row_layers(name: str, layers: list[str], styles: Styles) -> tuple[list[str], list[str]]:
    """A plan's advice to gather a layer's output is ignored, since fused weights are cut part by part."""
    style_of = {layer: styles(f"{name}.{layer}") or "" for layer in layers}
    columns = [layer for layer in layers if "colwise" in style_of[layer]]
    rows = [layer for layer in layers if "rowwise" in style_of[layer]]
    if columns and rows:
        return columns, rows
    rows = [layer for layer in layers if _ROW_PARALLEL_NAME.fullmatch(layer)]
    return [layer for layer in layers if layer not in rows], rows


def _attention_or_mlp(name: str, module: nn.Module, styles: Styles, is_block: bool) -> Sublayer | None:
    """Column-parallel layers that feed one row-parallel layer."""
    layers = {key: child for key, child in module.named_children() if _is_linear(child)}
    columns, rows = _column_and_row_layers(name, list(layers), styles)
    if not columns or len(rows) != 1 or (is_block and len(columns) > 1):
        return None
    inner = _widths(layers[rows[0]])[0]
    outputs = {key: _widths(layers[key])[1] for key in columns}
    heads = None if is_block else _heads(module, inner)
    column_splits = _mlp_columns(outputs, inner) if heads is None else _attention_columns(outputs, heads)
    others = [] if is_block else _per_head_parameters(module, inner, heads)
    if column_splits is None or others is None:
        return None
    inputs = FeatureGroups(inner) if heads is None else FeatureGroups(heads.num_queries, heads.width)
    row = SplitLayer(rows[0], (inputs,), is_row_parallel=True)
    entry = columns[0] if is_block else ""
    return Sublayer(name, entry, rows[0], (*column_splits, row, *others), heads)


def _heads(module: nn.Module, inner: int) -> Heads | None:
    width = _first_int(module, _HEAD_WIDTHS)
    if not width or inner % width:
        return None
    queries = inner // width
    keys = _first_int(module, KEY_COUNTS) or queries // getattr(module, "num_key_value_groups", 1)
    return Heads(queries, keys, width) if keys and queries % keys == 0 else None


def _mlp_columns(outputs: dict[str, int], inner: int) -> list[SplitLayer] | None:
    if any(width not in (inner, 2 * inner) for width in outputs.values()):
        return None
    return [SplitLayer(name, (FeatureGroups(inner),) * (width // inner)) for name, width in outputs.items()]


def _attention_columns(outputs: dict[str, int], heads: Heads) -> list[SplitLayer] | None:
    queries = FeatureGroups(heads.num_queries, heads.width)
    keys = FeatureGroups(heads.num_keys, heads.width)
    if len(outputs) == 1:
        ((name, width),) = outputs.items()
        if width != (queries.count + 2 * keys.count) * heads.width:
            return None
        # Megatron's name comes with its layout: each key and value follows its own queries.
        if name == "query_key_value":
            return [SplitLayer(name, (FeatureGroups(keys.count, width // keys.count),))]
        return [SplitLayer(name, (queries, keys, keys))]
    counts = {name: keys.count if _KEY_OR_VALUE.fullmatch(name) else queries.count for name in outputs}
    if any(outputs[name] % count for name, count in counts.items()):
        return None
    return [SplitLayer(name, (FeatureGroups(count, outputs[name] // count),)) for name, count in counts.items()]


def _per_head_parameters(module: nn.Module, inner: int, heads: Heads | None) -> list[SplitLayer] | None:
    """Parameters with a row for each head. None if one spans the split width, as a norm across heads does."""
    layer_splits = []
    for name, parameter in module.named_parameters():
        owner = module.get_submodule(name.rpartition(".")[0])
        shape = tuple(parameter.shape)
        if _is_linear(owner):
            continue
        per_head = [] if heads is None else [(count, heads.width) for count in (heads.num_queries, heads.num_keys)]
        if shape in per_head or (heads is not None and owner is module and shape == (heads.num_queries,)):
            layer_splits.append(SplitLayer(name, (FeatureGroups(shape[0]),), dim=0))
        elif inner in shape or len(shape) > 1:
            return None
    return layer_splits


def _mixture_of_experts(name: str, module: Any, styles: Styles) -> Sublayer | None:
    """Every rank routes every token, through its part of each expert's inner width."""
    experts = getattr(module, "experts", None)
    weights = dict(experts.named_parameters()) if isinstance(experts, nn.Module) else {}
    down = weights.pop("down_proj", None)
    # Any further parameter is a bias or a norm of the output, which every rank would apply.
    if down is None or len(weights) != 1:
        return None
    ((up_name, up),) = weights.items()
    if up.ndim != 3 or down.ndim != 3:
        return None
    has_inputs_first = getattr(experts, "is_transposed", up.shape[2] != down.shape[1])
    up_dim = 2 if has_inputs_first else 1
    down_dim = 1 if has_inputs_first else 2
    inner = down.shape[down_dim]
    num_fused = up.shape[up_dim] // down.shape[down_dim]
    is_concatenated = getattr(experts, "is_concatenated", True)
    parts = (FeatureGroups(inner),) * num_fused if is_concatenated else (FeatureGroups(inner, num_fused),)
    layer_splits = [
        SplitLayer(f"experts.{up_name}", parts, dim=up_dim),
        SplitLayer("experts.down_proj", (FeatureGroups(inner),), is_row_parallel=True, dim=down_dim),
    ]
    for key, child in module.named_children():
        if shared := _attention_or_mlp(f"{name}.{key}", child, styles, is_block=False):
            layer_splits += [
                replace(layer_split, name=f"{key}.{layer_split.name}") for layer_split in shared.layer_splits
            ]
    return Sublayer(name, "", "", tuple(layer_splits))
