"""A model as the planner sees it: the sizes of one mean block, and of what lies outside the blocks."""

from dataclasses import dataclass
from functools import cached_property

from atoll.core.errors import UserError

MAX_BLOCKS = 4096
_MAX_DIMENSION = 1 << 24
QUANTIZED_ITEMSIZES = {"int8": 8.5 / 8, "int4": 4.9 / 8}
"""With the scales, and with the matrices that int4 keeps in more bits."""


@dataclass(frozen=True)
class Matrix:
    """The weight matrices of one shape."""

    outer: int
    inner: int
    """The dimension that tensor parallelism divides."""
    max_parts: int
    """Into how many parts `inner` can be divided, such as the number of heads."""
    count: float = 1.0
    """How many of them a mean block has."""
    uses: float = 1.0
    """How many of them a token passes through in a mean block."""
    is_expert: bool = False

    def inner_shard(self, tp: int) -> float:
        """The largest share of the inner dimension that a rank gets."""
        return self.inner * -(-self.max_parts // tp) / self.max_parts


@dataclass(frozen=True)
class ModelShape:
    num_parameters: int
    num_blocks: int
    hidden_size: int
    vocab_size: int
    is_tied: bool
    max_positions: int
    matrices: tuple[Matrix, ...]
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[tuple[int | None, float], ...]
    """Each window of softmax attention (None for full attention), with the share of the blocks that have it."""
    max_tp: int
    num_experts: int = 0
    experts_per_token: int = 0
    has_balance_loss: bool = False
    has_dropout: bool = False
    is_fused: bool = True
    can_pack: bool = True
    quantized_itemsize: float | None = None
    """The mean bytes of a weight, with its share of the scales, if the weights are quantized."""

    def __post_init__(self) -> None:
        if self.num_blocks > MAX_BLOCKS or max(self.hidden_size, self.vocab_size) > _MAX_DIMENSION:
            raise UserError(
                f"The planner takes models of up to {MAX_BLOCKS:,} blocks and a width of {_MAX_DIMENSION:,}."
            )

    @cached_property
    def moe_share(self) -> float:
        """The share of the blocks that have experts."""
        return max((matrix.count / self.num_experts for matrix in self.matrices if matrix.is_expert), default=0.0)

    @cached_property
    def softmax_share(self) -> float:
        """The share of the blocks that have softmax attention."""
        return sum(share for _, share in self.windows)

    @property
    def embedding_weights(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def embedding_and_head_weights(self) -> int:
        return self.embedding_weights if self.is_tied else 2 * self.embedding_weights

    @cached_property
    def other_weights(self) -> float:
        """The weights of norms, biases and position embeddings."""
        in_matrices = self.num_blocks * sum(matrix.outer * matrix.inner * matrix.count for matrix in self.matrices)
        return max(self.num_parameters - in_matrices - self.embedding_and_head_weights, 0.0)

    @cached_property
    def block_weights(self) -> float:
        return self.dense_weights(1) + self.expert_weights(1)

    def dense_weights(self, tp: int) -> float:
        """A rank's weights in one block, outside the experts."""
        return sum(m.outer * m.inner_shard(tp) * m.count for m in self.matrices if not m.is_expert)

    def expert_weights(self, tp: int) -> float:
        """A rank's weights in all experts of one block."""
        return sum(m.outer * m.inner_shard(tp) * m.count for m in self.matrices if m.is_expert)

    def mean_keys(self, seq_len: float) -> float:
        """How many keys a mean query of such a sequence attends to, in a mean block."""
        spans = ((min(window or seq_len, seq_len), share) for window, share in self.windows)
        return sum(share * span * (1 - span / seq_len / 2) for span, share in spans)

    def keys_at(self, position: int) -> float:
        """How many keys the query at this position attends to, in a mean block."""
        return sum(share * min(window or position, position) for window, share in self.windows)

    def query_width(self, tp: int) -> int:
        return -(-self.num_heads // tp) * self.head_dim

    def kv_width(self, tp: int) -> int:
        return -(-self.num_kv_heads // tp) * self.head_dim
