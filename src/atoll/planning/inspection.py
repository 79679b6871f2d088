"""The `ModelShape` of any model that transformers can build, read from a model on the meta device."""

import json
import re
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import nn

from atoll.core.errors import UserError
from atoll.kernels.select import select_backend
from atoll.models import experts
from atoll.models.fused import Fuse, has_fused_sublayers
from atoll.models.gguf.locate import is_gguf
from atoll.models.linear_attention import linear_layers
from atoll.models.loading import source
from atoll.models.loading.context_length import context_length
from atoll.models.loading.prequantized import is_prequantized
from atoll.models.routing import balancing_factor
from atoll.models.transforms import blocks
from atoll.parallel.tensor.plan import TensorPlan, find_plan
from atoll.planning.shape import MAX_BLOCKS, QUANTIZED_ITEMSIZES, Matrix, ModelShape

_FOUR_BITS = re.compile(r'bits": [1-4]\b|"load_in_4bit": true|"mxfp4"')


def inspect_model(name: str, trusted: bool) -> ModelShape:
    config, folder = _load_config(name, trusted)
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
    moe_layers = experts.find_experts(model)
    can_divide_experts = not experts.expert_parallel_refusal(model, 2)
    hidden_size = getattr(text, "hidden_size", None) or head.weight.shape[1]
    num_heads = getattr(text, "num_attention_heads", 0)
    experts_per_token = getattr(text, "num_experts_per_tok", None) or 1

    windows = {
        "full_attention": None,
        "sliding_attention": getattr(text, "sliding_window", None),
        "chunked_attention": getattr(text, "attention_chunk_size", None),
    }
    kinds = getattr(text, "layer_types", None) or []
    if num_heads and not kinds:
        kinds = ["sliding_attention" if windows["sliding_attention"] else "full_attention"]
    has_known_layers = set(kinds) <= set(windows) or linear_layers(model)
    num_parameters = sum(parameter.numel() for parameter in model.parameters())
    return ModelShape(
        num_parameters=num_parameters,
        num_blocks=len(layers),
        hidden_size=hidden_size,
        vocab_size=len(embedding.weight),
        is_tied=head.weight is embedding.weight,
        max_positions=context_length(config) or 2**24,
        matrices=_matrices(model, plan, hidden_size, experts_per_token, can_divide_experts),
        num_heads=num_heads,
        num_kv_heads=getattr(text, "num_key_value_heads", None) or num_heads,
        head_dim=getattr(text, "head_dim", None) or hidden_size // max(num_heads, 1),
        windows=tuple((windows[kind], count / len(kinds)) for kind, count in Counter(kinds).items() if kind in windows),
        max_tp=plan.max_degree,
        num_experts=min(map(experts.num_experts, moe_layers.values())) if can_divide_experts else 0,
        experts_per_token=experts_per_token if moe_layers else 0,
        has_balance_loss=bool(balancing_factor(model)),
        has_dropout=any(map(_has_dropout, model.modules())),
        can_pack=bool(model._supports_attention_backend and has_known_layers and num_heads),
        is_fused=has_fused_sublayers(Fuse(select_backend(torch.device("meta"), torch.float32), packed=False)(model)),
        quantized_itemsize=_quantized_itemsize(folder, num_parameters) if folder else None,
    )


def _quantized_itemsize(folder: Path, num_parameters: int) -> float | None:
    """From the size of the files. If they have not been downloaded, the config says whether they have 4 bits or 8."""
    if not (source.is_quantized(folder) or is_prequantized(folder)):
        return None
    files = source.weight_files(folder)
    if files and all(file.exists() for file in files):
        return sum(file.stat().st_size for file in files) / num_parameters
    settings = json.dumps(json.loads((folder / "config.json").read_bytes()).get("quantization_config"))
    return QUANTIZED_ITEMSIZES["int4" if _FOUR_BITS.search(settings) else "int8"]


def _load_config(name: str, trusted: bool) -> tuple[Any, Path | None]:
    """Also the model's folder, unless `name` is a config by itself."""
    source.quiet_libraries()
    path = Path(name).expanduser()
    if not path.is_file() or is_gguf(path):
        found = source.cached_snapshot(name) or source.resolve(name, False, trusted)
        return source.load_config(found, trusted), found
    if path.name == "config.json":
        return source.load_config(path.parent, trusted), path.parent
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(path, Path(folder, "config.json"))
        try:
            return source.load_config(Path(folder), trusted), None
        except UserError as error:
            raise UserError(str(error).replace(f"{folder}/config.json", name).replace(folder, name)) from None


def _matrices(
    model: Any, plan: TensorPlan, hidden_size: int, experts_per_token: int, can_divide_experts: bool
) -> tuple[Matrix, ...]:
    layers = blocks(model)
    parts_by_name = {
        sublayer.path(split.name): min(part.count for part in split.parts)
        for sublayer in plan.sublayers
        for split in sublayer.layer_splits
    }
    names = {parameter: name for name, parameter in model.named_parameters()}
    counts = Counter[tuple[int, int, int, int]]()
    for parameter in (parameter for layer in layers for parameter in layer.parameters()):
        name = names[parameter]
        if parameter.ndim < 2 or name.endswith("bias"):
            continue
        dimensions = parameter.shape[-2:]
        stack_size = len(parameter) if parameter.ndim == 3 and "expert" in name else 1
        outer = hidden_size if hidden_size in dimensions else min(dimensions)
        inner = parameter.numel() // stack_size // outer
        max_parts = parts_by_name.get(name) or parts_by_name.get(name.rpartition(".")[0], 1)
        counts[outer, inner, max_parts, stack_size] += 1
    return tuple(
        Matrix(
            outer,
            inner,
            max_parts,
            count=stack_size * count / len(layers),
            uses=min(experts_per_token, stack_size) * count / len(layers),
            is_expert=can_divide_experts and stack_size > 1,
        )
        for (outer, inner, max_parts, stack_size), count in counts.items()
    )


def _has_dropout(module: nn.Module) -> bool:
    rates = (value for name, value in vars(module).items() if "dropout" in name and isinstance(value, float))
    return bool(module.p if isinstance(module, nn.Dropout) else any(rates))
