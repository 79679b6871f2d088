"""The `ModelShape` of any model that transformers can build, read from a skeleton with no memory behind it."""

import shutil
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import nn

from atoll.core.errors import UserError
from atoll.kernels.select import select_backend
from atoll.models import experts, source
from atoll.models.context import context_length
from atoll.models.fused import Fuse, has_pairs
from atoll.models.linear_attention import linear_layers
from atoll.models.routing import balancing_factor
from atoll.models.transforms import blocks
from atoll.parallel.tensor.plan import TensorPlan, find_plan
from atoll.planning.shape import MAX_BLOCKS, Matrix, ModelShape


def inspect_model(name: str, trusted: bool) -> ModelShape:
    config = _config(name, trusted)
    text = config.get_text_config()
    if not 0 < getattr(text, "num_hidden_layers", 1) <= MAX_BLOCKS:
        raise UserError(f"The config of {name} has {text.num_hidden_layers} blocks. Give from 1 to {MAX_BLOCKS:,}.")
    model = source.empty_model(config, trusted)
    layers = blocks(model)
    head = model.get_output_embeddings()
    embedding = model.get_input_embeddings()
    if not (layers and head is not None and all(parameter.numel() for parameter in model.parameters())):
        raise UserError(f"{name} cannot be planned: it is not a list of blocks under one linear head.")
    plan = find_plan(model)
    mixtures = experts.find_experts(model)
    width = getattr(text, "hidden_size", None) or head.weight.shape[1]
    heads = getattr(text, "num_attention_heads", 0)
    top = getattr(text, "num_experts_per_tok", None) or 1
    kinds = getattr(text, "layer_types", None)
    window = getattr(text, "sliding_window", None)
    kinds = kinds or ["sliding_attention" if window else "full_attention"] * bool(heads)
    reach = {"full_attention": None, "sliding_attention": window}
    reach["chunked_attention"] = getattr(text, "attention_chunk_size", None)
    packs = model._supports_attention_backend and (set(kinds) <= set(reach) or bool(linear_layers(model)))
    return ModelShape(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        blocks=len(layers),
        width=width,
        vocabulary=len(embedding.weight),
        is_tied=head.weight is embedding.weight,
        positions=context_length(config) or 2**24,
        matrices=_matrices(model, plan, width, top),
        heads=heads,
        key_heads=getattr(text, "num_key_value_heads", None) or heads,
        head_size=getattr(text, "head_dim", None) or width // max(heads, 1),
        windows=tuple((reach[kind], count / len(kinds)) for kind, count in Counter(kinds).items() if kind in reach),
        most_tp=plan.most,
        experts=0 if experts.refusal(model, 2) else min(map(experts.num_experts, mixtures.values())),
        top_experts=top * bool(mixtures),
        balances=bool(balancing_factor(model)),
        has_dropout=any(map(_drops, model.modules())),
        packs=bool(packs and heads),
        is_fused=has_pairs(Fuse(select_backend(torch.device("meta"), torch.float32), packed=False)(model)),
    )


def _config(name: str, trusted: bool) -> Any:
    source.quiet_libraries()
    if not (path := Path(name).expanduser()).is_file():
        return source.load_config(source.cached_snapshot(name) or source.resolve(name, False, trusted), trusted)
    if path.name == "config.json":
        return source.load_config(path.parent, trusted)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(path, Path(folder, "config.json"))
        try:
            return source.load_config(Path(folder), trusted)
        except UserError as error:
            raise UserError(str(error).replace(f"{folder}/config.json", name).replace(folder, name)) from None


def _matrices(model: Any, plan: TensorPlan, width: int, top: int) -> tuple[Matrix, ...]:
    layers = blocks(model)
    pieces = dict[str, int]()
    for sublayer in plan.sublayers:
        pieces |= {sublayer.path(each.name): min(part.count for part in each.parts) for each in sublayer.pieces}
    names = {parameter: name for name, parameter in model.named_parameters()}
    found = Counter[tuple[int, int, int, int]]()
    divides = not experts.refusal(model, 2)
    for parameter in (parameter for layer in layers for parameter in layer.parameters() if parameter.ndim > 1):
        name, (*_, rows, columns) = names[parameter], parameter.shape
        if name.endswith("bias"):
            continue
        is_stack = parameter.ndim == 3 and "expert" in name
        outer = width if width in (rows, columns) else min(rows, columns)
        count = len(parameter) if is_stack else 1
        most = pieces.get(name) or pieces.get(name.rpartition(".")[0], 1)
        found[outer, parameter.numel() // count // outer, most, count] += 1
    return tuple(
        Matrix(outer, inner, most, count * n / len(layers), min(top, count) * n / len(layers), divides and count > 1)
        for (outer, inner, most, count), n in found.items()
    )


def _drops(module: nn.Module) -> bool:
    rates = (value for name, value in vars(module).items() if "dropout" in name and isinstance(value, float))
    return bool(module.p if isinstance(module, nn.Dropout) else any(rates))
