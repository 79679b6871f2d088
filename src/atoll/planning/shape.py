"""A model as the planner sees it: the sizes of one mean block, and of what lies outside the blocks."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from atoll.core.errors import UserError

_MAX_CONFIG_BYTES = 16 << 20
MAX_BLOCKS = 4096
_MAX_SIDE = 1 << 24


@dataclass(frozen=True)
class Matrix:
    outer: int
    inner: int
    """The side that `tp` divides."""
    pieces: int
    """Into how many parts at most."""
    copies: float = 1.0
    uses: float = 1.0
    """By one token. Both are for a mean block."""
    is_expert: bool = False

    def part(self, tp: int) -> float:
        """The largest share of the inner side that a process gets."""
        return self.inner * -(-self.pieces // tp) / self.pieces


@dataclass(frozen=True)
class ModelShape:
    parameters: int
    blocks: int
    width: int
    vocabulary: int
    is_tied: bool
    positions: int
    matrices: tuple[Matrix, ...]
    heads: int
    key_heads: int
    head_size: int
    windows: tuple[tuple[int | None, float], ...]
    """Each reach of softmax attention, with the share of the blocks that have it."""
    most_tp: int
    experts: int = 0
    top_experts: int = 0
    """For each token."""
    balances: bool = False
    has_dropout: bool = False
    is_fused: bool = True
    packs: bool = True

    def __post_init__(self) -> None:
        if self.blocks > MAX_BLOCKS or max(self.width, self.vocabulary) > _MAX_SIDE:
            raise UserError(f"The planner takes models of up to {MAX_BLOCKS:,} blocks and a width of {_MAX_SIDE:,}.")

    @cached_property
    def sparse_share(self) -> float:
        """Of the blocks, those with experts."""
        return max((each.copies / self.experts for each in self.matrices if each.is_expert), default=0.0)

    @cached_property
    def loose_values(self) -> float:
        """Norms, biases and positions."""
        inside = self.blocks * sum(each.outer * each.inner * each.copies for each in self.matrices)
        return max(self.parameters - inside - self.vocabulary * self.width * (2 - self.is_tied), 0.0)

    def values(self, tp: int, experts: bool) -> float:
        """In one block's experts, or in its other matrices."""
        return sum(m.outer * m.part(tp) * m.copies for m in self.matrices if m.is_expert == experts)

    def pairs(self, row: float) -> float:
        """The keys that a token's query meets in a mean block."""
        reaches = ((min(window or row, row), share) for window, share in self.windows)
        return sum(share * reach * (1 - reach / row / 2) for reach, share in reaches)

    def keys(self, position: int) -> float:
        """That the query at this position meets in a mean block."""
        return sum(share * min(window or position, position) for window, share in self.windows)

    def widths(self, tp: int) -> tuple[int, int]:
        """Of a process's queries and keys."""
        return -(-self.heads // tp) * self.head_size, -(-self.key_heads // tp) * self.head_size


def read_shape(model: str, trust_remote_code: bool) -> ModelShape:
    """From the config alone, which may also be named as a file."""
    path = Path(model).expanduser()
    file = path if path.is_file() else path / "config.json"
    if file.is_file() and file.stat().st_size > _MAX_CONFIG_BYTES:
        raise UserError(f"{file} is too large for a model's config. Give --model a folder, or its config.json.")
    try:
        return _llama(json.loads(file.read_text("utf-8-sig")))
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        # The general way, which also says what is wrong. Importing transformers takes longer than all of a plan.
        from atoll.planning.inspection import inspect_model

        return inspect_model(model, trust_remote_code)


def _llama(config: dict[str, Any]) -> ModelShape:
    """It raises for any config but a plain and complete one of Llama's."""
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    sizes = [config[name] for name in (*names, "vocab_size", "max_position_embeddings")]
    unusual = ("attention_bias", "mlp_bias", "attention_dropout", "quantization_config", "auto_map", "sliding_window")
    is_plain = config["model_type"] == "llama" and config.get("hidden_act", "silu") == "silu"
    if not (is_plain and all(type(size) is int and size > 0 for size in sizes)) or any(map(config.get, unusual)):
        raise ValueError
    width, inner, blocks, heads, keys, vocabulary, positions = sizes
    size = config.get("head_dim") or width // heads
    is_tied = config.get("tie_word_embeddings", False)
    if width % heads or heads % keys or type(size) is not int or size < 1 or type(is_tied) is not bool:
        raise ValueError
    query = Matrix(width, heads * size, heads)
    key = Matrix(width, keys * size, keys)
    matrices = (query, key, key, query, *[Matrix(width, inner, inner)] * 3)
    parameters = width * (blocks * (sum(each.inner for each in matrices) + 2) + 1 + vocabulary * (2 - is_tied))
    attention = heads, keys, size, ((None, 1.0),)
    return ModelShape(
        parameters, blocks, width, vocabulary, is_tied, positions, matrices, *attention, min(heads, inner)
    )
