"""What `--memory` sets aside for the engine that generates the completions of `--metric`."""

from atoll.core.memory_model import FP32_BYTES
from atoll.models.loading import source
from atoll.models.transforms import blocks
from atoll.training.job import Job

MAX_RUNNING_UNDER_LIMIT = 16
BATCH_TOKENS_UNDER_LIMIT = 128
_STREAMED_UNITS = 2
_MIN_UNIT_BYTES = 16 << 20
_SPARE_BYTES = 96 << 20
"""For the smallest KV cache, attention's buffers, and the engine's tokenizer."""
_FLOATS_PER_ACTIVATION = 8
_FLOATS_PER_LOGIT = 3


def generation_bytes(job: Job) -> int:
    """About the least with which an engine can stream this model from the disk."""
    config = job.config
    if not (config.metric and config.memory):
        return 0
    model = source.empty_model(job.inputs.model_config, config.trust_remote_code)
    model_blocks = blocks(model)
    block_size = max(sum(weight.numel() for weight in block.parameters()) for block in model_blocks)
    widest = max(max(weight.shape[-2:]) for weight in model_blocks[0].parameters() if weight.ndim)
    vocab_size, width = model.get_input_embeddings().weight.shape
    text_config = model.config.get_text_config()
    num_heads = getattr(text_config, "num_attention_heads", 1)
    num_key_heads = getattr(text_config, "num_key_value_heads", None) or num_heads
    head_dim = getattr(text_config, "head_dim", None) or width // num_heads

    context = job.eval_prompts.context(job.max_new_tokens)
    num_floats = 2 * len(model_blocks) * num_key_heads * head_dim * context
    num_floats += _FLOATS_PER_ACTIVATION * BATCH_TOKENS_UNDER_LIMIT * widest
    num_floats += _FLOATS_PER_LOGIT * MAX_RUNNING_UNDER_LIMIT * vocab_size
    window_bytes = _STREAMED_UNITS * max(FP32_BYTES * block_size, _MIN_UNIT_BYTES)
    return window_bytes + FP32_BYTES * num_floats + _SPARE_BYTES
