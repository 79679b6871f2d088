"""How one attention or MLP is split among any number of ranks. It is plain data, which refers to modules by name."""

from dataclasses import dataclass

from atoll.models.attention import HeadShare
from atoll.parallel.tensor_cut import TensorCut, spans

# Matmuls are fast, and grouped matmuls possible at all, only with widths that are a multiple of this.
_ALIGNMENT = 8


@dataclass(frozen=True)
class Heads:
    num_queries: int
    num_keys: int
    width: int

    def share(self, rank: int, size: int) -> HeadShare:
        """Whole key/value heads with their queries. If there are too few, ranks share one and divide its queries."""
        queries_per_key = self.num_queries // self.num_keys
        if size <= self.num_keys:
            keys = spans(self.num_keys, size)[rank]
            queries = slice(keys.start * queries_per_key, keys.stop * queries_per_key)
        else:
            ranks_by_key = spans(size, self.num_keys)
            key = next(key for key, ranks in enumerate(ranks_by_key) if rank < ranks.stop)
            ranks = ranks_by_key[key]
            own = spans(queries_per_key, ranks.stop - ranks.start)[rank - ranks.start]
            keys = slice(key, key + 1)
            queries = slice(key * queries_per_key + own.start, key * queries_per_key + own.stop)
        return HeadShare(queries, self.num_queries, keys, self.num_keys)


@dataclass(frozen=True)
class FeatureGroups:
    """`count` adjacent groups of `width` features, none of which is split: heads, or the single features of an MLP."""

    count: int
    width: int = 1


@dataclass(frozen=True)
class SplitLayer:
    """A linear layer or a bare parameter, and the parts that lie end to end along its split dimension."""

    name: str
    parts: tuple[FeatureGroups, ...]
    is_row_parallel: bool = False
    """Whether its inputs are split, so that its output is one term of a sum."""
    dim: int | None = None
    """The split dimension of a bare parameter."""


@dataclass(frozen=True)
class Sublayer:
    scope: str
    """The smallest module that runs all of it. The other names are relative to this one, which itself is ""."""
    entry: str
    exit: str
    layer_splits: tuple[SplitLayer, ...]
    heads: Heads | None = None
    block_size: int = _ALIGNMENT
    """An MLP is cut at multiples of this if it is wide enough, so that its quantized weights can stay packed."""

    def path(self, name: str) -> str:
        return f"{self.scope}.{name}" if name else self.scope

    def contains(self, parameter: str) -> bool:
        """Whether a parameter of the scope is used between entry and exit."""
        return not self.entry or parameter.startswith((f"{self.entry}.", f"{self.exit}."))

    @property
    def max_degree(self) -> int:
        """The largest number of ranks that can share it."""
        if self.heads is None:
            return min(part.count for layer_split in self.layer_splits for part in layer_split.parts)
        # Ranks that shared a key of a fused weight would hold cuts that overlap without being equal.
        has_fused_qkv = sum(layer_split.dim is None for layer_split in self.layer_splits) == 2
        return self.heads.num_keys if has_fused_qkv else self.heads.num_queries

    def local_groups(self, count: int, rank: int, size: int) -> slice:
        """Which of `count` heads or features this rank holds."""
        if self.heads is not None:
            share = self.heads.share(rank, size)
            return share.queries if count == share.num_queries else share.keys
        possible = (each for each in (self.block_size, _ALIGNMENT) if count % each == 0 and count >= each * size)
        alignment = next(possible, 1)
        own = spans(count // alignment, size)[rank]
        return slice(own.start * alignment, own.stop * alignment)

    def cut(self, layer_split: SplitLayer, dim: int, rank: int, size: int) -> TensorCut:
        ranges = []
        offset = 0
        for part in layer_split.parts:
            own = self.local_groups(part.count, rank, size)
            ranges.append((offset + own.start * part.width, offset + own.stop * part.width))
            offset += part.count * part.width
        return TensorCut(dim, tuple(ranges))
