"""A model's context length, as its config states it."""

from typing import Any

_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def context_length(config: Any, fixed_rope: bool = False) -> int | None:
    """The most tokens that a sequence may have. It is None for a model that states no limit, such as Mamba.

    With `fixed_rope`, it is the most that leave the rotary frequencies alone. LongRoPE changes them for a whole batch
    once one sequence is longer than the original context.
    """
    text = config.get_text_config()
    stated = next(filter(None, (getattr(text, key, None) for key in _LENGTH_KEYS)), None)
    if stated is None or stated < 0:
        return None
    rope = global_rope(text)
    original = rope.get("original_max_position_embeddings") or stated
    if rope.get("rope_type") == "yarn":
        # Model cards tell users to add YaRN and leave `max_position_embeddings` as it is.
        return max(stated, int(original * (rope.get("factor") or 1)))
    if rope.get("rope_type") == "longrope" and fixed_rope:
        return original
    return stated


def global_rope(text_config: Any) -> dict[str, Any]:
    """The RoPE parameters of the layers that attend to the whole context."""
    rope = getattr(text_config, "rope_parameters", None) or {}
    return rope.get("full_attention") or rope
