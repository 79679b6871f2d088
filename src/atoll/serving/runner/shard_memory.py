"""Counts the memory that a rank's weights and activations will take, before any is loaded."""

import math
from dataclasses import dataclass
from typing import Any

from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.kernels.reference.kv_pages import CACHE_DTYPES
from atoll.models.transforms import blocks
from atoll.parallel.tensor_cut import spans
from atoll.serving.kv_cache.block_pool import BLOCK_SIZE
from atoll.serving.runner.budget import ServingBudget, plan_memory, sampling_bytes
from atoll.serving.runner.meta_shard import OUTSIDE_BLOCKS, MetaShard
from atoll.serving.runner.stored_weight import StoredWeight

_MIN_HEAD_SLICE_BYTES = 16 << 20


@dataclass(frozen=True)
class ModelBytes:
    """The memory that each part of a model takes in a pipeline stage."""

    blocks: list[int]
    embedding: int
    head: int
    logits: int
    every_stage: int
    """The activations, and the weights that are neither in a block nor the embedding or the head."""
    cache_bytes_per_token: int
    """In one block."""


def count_model_bytes(shard: MetaShard) -> ModelBytes:
    """`shard` is the whole model."""
    unit_bytes = _unit_bytes(shard)
    outside_bytes = unit_bytes.pop(OUTSIDE_BLOCKS)
    num_key_heads, head_dim = _kv_shape(shard)
    dtype = CACHE_DTYPES.get(shard.config.cache_dtype, shard.backend.dtype)
    keep_key_means = bool(shard.config.top_pages)
    page = shard.backend.kv_page_tensors(BLOCK_SIZE, num_key_heads, head_dim, head_dim, dtype, keep_key_means)
    page_bytes = sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in page)
    return ModelBytes(
        blocks=list(unit_bytes.values()),
        embedding=shard.embedding_weight.nbytes,
        head=_linear_bytes(shard, StoredWeight(shard.head_weight)),
        logits=_logits_bytes(shard),
        every_stage=outside_bytes + _activation_bytes(shard),
        cache_bytes_per_token=-(-page_bytes // BLOCK_SIZE),
    )


def plan_shard_memory(
    shard: MetaShard, num_local_ranks: int, gpu_bytes: int | None
) -> tuple[ServingBudget, dict[int, slice]]:
    """It also gives the head's rows by unit, in slices of about a block's size."""
    unit_bytes = _unit_bytes(shard)
    other_bytes = unit_bytes.pop(OUTSIDE_BLOCKS) + _activation_bytes(shard) + _logits_bytes(shard)
    head_bytes = _linear_bytes(shard, StoredWeight(shard.head_weight)) if shard.has_ends else 0
    num_slices = -(-head_bytes // max(_MIN_HEAD_SLICE_BYTES, *unit_bytes.values()))
    head_slices = dict(enumerate(spans(len(shard.head_weight), num_slices), start=len(blocks(shard.model))))
    unit_bytes |= dict.fromkeys(head_slices, head_bytes // max(num_slices, 1))
    window_units = 3 if shard.plan.overlap == "halves" else 2
    rollout_cache_bytes = None
    if shard.format.is_updated:
        rollout_cache_bytes = _rollout_cache_bytes(shard)
        if shard.config.memory:
            # A new weight arrives whole and in fp32, and merging an adapter into it takes as much again.
            other_bytes += 8 * max(
                weight.numel() for weight in shard.weights.values() if not isinstance(weight, QuantizedTensor)
            )
    budget = plan_memory(
        shard.config,
        shard.backend,
        num_local_ranks,
        gpu_bytes,
        unit_bytes,
        other_bytes,
        window_units,
        rollout_cache_bytes,
    )
    return budget, head_slices


def _unit_bytes(shard: MetaShard) -> dict[int, int]:
    unit_bytes = dict.fromkeys([OUTSIDE_BLOCKS, *shard.own_blocks], 0)
    for module in shard.own_modules():
        unit_bytes[shard.unit_of[module]] += _module_bytes(shard, module)
    return unit_bytes


def _kv_shape(shard: MetaShard) -> tuple[int, int]:
    """The number of heads that a block keeps keys for, and the size of each."""
    text = shard.model.config.get_text_config()
    num_heads = getattr(text, "num_attention_heads", 1)
    num_key_heads = getattr(text, "num_key_value_heads", None) or num_heads
    head_dim = getattr(text, "head_dim", None) or shard.embedding_weight.shape[1] // num_heads
    return num_key_heads, head_dim


def _rollout_cache_bytes(shard: MetaShard) -> int:
    """The KV cache of the longest rollout, and the fp32 embeddings that loading takes out of the same budget."""
    num_key_heads, head_dim = _kv_shape(shard)
    num_floats = 2 * len(shard.own_blocks) * num_key_heads * head_dim * (shard.config.context or 0) // shard.plan.tp
    table = shard.embedding_weight
    if shard.has_ends and shard.backend.uses_host_memory:
        num_floats += table.nbytes // 4 if isinstance(table, QuantizedTensor) else table.numel()
    return 4 * num_floats


def _module_bytes(shard: MetaShard, module: Any) -> int:
    if shard.is_backend_linear(module):
        return _linear_bytes(shard, shard.stored_weight(module))
    total = 0
    for name, parameter in module.named_parameters(shard.names[module], recurse=False):
        stored = shard.stored(name)
        if stored.is_packed:
            total += stored.packed().nbytes
        else:
            total += parameter.numel() * shard.dtype_of(parameter).itemsize
    return total


def _linear_bytes(shard: MetaShard, stored: StoredWeight) -> int:
    if stored.is_packed:
        return shard.backend.quantized_bytes(stored.packed())
    return int(math.prod(stored.shape) * shard.backend.bytes_per_weight(stored.dtype, shard.format))


def _logits_bytes(shard: MetaShard) -> int:
    """With the sampler's copies."""
    config = shard.config
    batch_tokens = config.batch_tokens or shard.backend.default_batch_tokens
    num_logits = min(config.max_running * (1 + config.num_draft_tokens), batch_tokens) if shard.has_ends else 0
    return sampling_bytes(num_logits * len(shard.head_weight), shard.backend.device, config.changes)


def _activation_bytes(shard: MetaShard) -> int:
    """One forward pass needs a block's activations and attention's copies."""
    config = shard.config
    matrices = [p for p in blocks(shard.model)[shard.own_blocks[0]].parameters() if p.ndim > 1]
    widest = max((max(matrix.shape[-2:]) for matrix in matrices), default=0)
    batch_tokens = config.batch_tokens or shard.backend.default_batch_tokens
    text = shard.model.config.get_text_config()
    num_heads = getattr(text, "num_attention_heads", 1)
    num_key_heads = getattr(text, "num_key_value_heads", None) or num_heads
    width = shard.embedding_weight.shape[1]
    kv_width = width * num_key_heads // num_heads
    block_bytes = 4 * 8 * batch_tokens * widest
    fused_bytes = shard.backend.fused_blocks_bytes(width, widest) if shard.is_llama_like else 0
    return block_bytes + fused_bytes + shard.backend.paged_attention_bytes(num_heads, kv_width)
