"""Reads the `ModelShape` of `--model` from its config alone."""

import json
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from atoll.config.options import make, size_bytes
from atoll.config.plan import PlanConfig
from atoll.config.sections import QuantizationOptions
from atoll.core.errors import UserError
from atoll.models.gguf.locate import is_gguf
from atoll.planning.shape import QUANTIZED_ITEMSIZES, Matrix, ModelShape

_MAX_CONFIG_BYTES = 16 << 20
_LLAMA_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "max_position_embeddings",
)
_UNUSUAL_KEYS = ("attention_bias", "mlp_bias", "attention_dropout", "quantization_config", "auto_map", "sliding_window")


def planned_model(config: PlanConfig) -> tuple[PlanConfig, ModelShape]:
    """A plan for a PEFT adapter is one for its base model, with LoRA of the adapter's rank."""
    model = config.model or ""
    path = Path(model).expanduser()
    is_plain = path.is_file() or ((path / "config.json").is_file() and not (path / "adapter_config.json").exists())
    if is_plain and not config.base:
        return config, as_quantized(read_shape(model, config.trust_remote_code), config)

    # Importing transformers takes longer than all of a plan.
    from atoll.models.adapters.folder import find_adapter, refuse_base_without_adapter, resolve_base
    from atoll.models.adapters.peft_settings import rank_of
    from atoll.models.loading import source

    source.quiet_libraries()
    adapter = find_adapter(model, config.trust_remote_code)
    if not adapter:
        refuse_base_without_adapter(model, config.base)
        return config, as_quantized(read_shape(model, config.trust_remote_code), config)
    _, base = resolve_base(adapter, config.base, False, config.trust_remote_code)
    if not config.requests:
        trains_embeddings = config.train_embeddings or "lm_head" in (adapter.settings.get("modules_to_save") or ())
        lora = {"lora": config.lora or rank_of(adapter.settings), "train_embeddings": trains_embeddings}
        config = make(PlanConfig, asdict(config) | lora)
    return config, as_quantized(read_shape(str(base), config.trust_remote_code), config)


def as_quantized(shape: ModelShape, options: QuantizationOptions) -> ModelShape:
    if not options.quantize:
        return shape
    size = size_bytes(options.quantize_size)
    itemsize = size / shape.num_parameters if size else QUANTIZED_ITEMSIZES[options.quantize]
    return replace(shape, quantized_itemsize=min(itemsize, shape.quantized_itemsize or itemsize))


def read_shape(model: str, trust_remote_code: bool) -> ModelShape:
    """`model` may also name the config's file."""
    path = Path(model).expanduser()
    file = path if path.is_file() else path / "config.json"
    has_packed_weights = is_gguf(path) or any(path.glob("*.gguf")) or any(path.glob("quantized.*"))
    if not has_packed_weights and file.is_file() and file.stat().st_size > _MAX_CONFIG_BYTES:
        raise UserError(f"{file} is too large for a model's config. Give --model a folder, or its config.json.")
    if not has_packed_weights:
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            return _llama_shape(json.loads(file.read_text("utf-8-sig")))
    # The general way, which also says what is wrong. Importing transformers takes longer than all of a plan.
    from atoll.planning.inspection import inspect_model

    return inspect_model(model, trust_remote_code)


def _llama_shape(config: dict[str, Any]) -> ModelShape:
    """It raises for any config but a plain and complete one of Llama's."""
    sizes = [config[name] for name in _LLAMA_SIZES]
    is_llama = config["model_type"] == "llama" and config.get("hidden_act", "silu") == "silu"
    has_valid_sizes = all(type(size) is int and size > 0 for size in sizes)
    if not (is_llama and has_valid_sizes) or any(map(config.get, _UNUSUAL_KEYS)):
        raise ValueError
    hidden_size, intermediate_size, num_blocks, num_heads, num_kv_heads, vocab_size, max_positions = sizes
    head_dim = config.get("head_dim") or hidden_size // num_heads
    is_tied = config.get("tie_word_embeddings", False)
    if hidden_size % num_heads or num_heads % num_kv_heads:
        raise ValueError
    if type(head_dim) is not int or head_dim < 1 or type(is_tied) is not bool:
        raise ValueError

    query = Matrix(hidden_size, num_heads * head_dim, num_heads)
    key = Matrix(hidden_size, num_kv_heads * head_dim, num_kv_heads)
    mlp = Matrix(hidden_size, intermediate_size, intermediate_size)
    matrices = (query, key, key, query, mlp, mlp, mlp)
    in_blocks = num_blocks * hidden_size * sum(matrix.inner for matrix in matrices)
    in_norms = (2 * num_blocks + 1) * hidden_size
    in_embeddings = (1 if is_tied else 2) * vocab_size * hidden_size
    return ModelShape(
        num_parameters=in_blocks + in_norms + in_embeddings,
        num_blocks=num_blocks,
        hidden_size=hidden_size,
        vocab_size=vocab_size,
        is_tied=is_tied,
        max_positions=max_positions,
        matrices=matrices,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        windows=((None, 1.0),),
        max_tp=min(num_heads, intermediate_size),
    )
