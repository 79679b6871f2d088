"""How one attention or MLP is divided among any number of ranks. Pure data, by name."""

from dataclasses import dataclass

from atoll.models.attention import HeadShare
from atoll.parallel.tensor_cut import TensorCut, spans

# Fast matrix products, and grouped ones at all, need widths that are a multiple of this.
_GRAIN = 8


@dataclass(frozen=True)
class Heads:
    num_queries: int
    num_keys: int
    width: int

    def share(self, rank: int, size: int) -> HeadShare:
        """Whole key/value heads with their queries. If there are too few, ranks share one and divide its queries."""
        group = self.num_queries // self.num_keys
        if size <= self.num_keys:
            keys = spans(self.num_keys, size)[rank]
            queries = slice(keys.start * group, keys.stop * group)
        else:
            key, ranks = next(pair for pair in enumerate(spans(size, self.num_keys)) if rank < pair[1].stop)
            own = spans(group, ranks.stop - ranks.start)[rank - ranks.start]
            keys = slice(key, key + 1)
            queries = slice(key * group + own.start, key * group + own.stop)
        return HeadShare(queries, self.num_queries, keys, self.num_keys)


@dataclass(frozen=True)
class SublayerPart:
    """A run of `count` units, each `width` features wide: heads, or the single features of an MLP."""

    count: int
    width: int = 1


@dataclass(frozen=True)
class SublayerPiece:
    """A linear layer or a bare parameter, and the parts that lie end to end along its divided side."""

    name: str
    parts: tuple[SublayerPart, ...]
    row: bool = False
    """Whether its inputs are divided, so that its output is one term of a sum."""
    dim: int | None = None
    """The divided dimension of a bare parameter."""


@dataclass(frozen=True)
class Sublayer:
    scope: str
    """The smallest module that runs all of it. The other names are relative to this one, which itself is ""."""
    entry: str
    exit: str
    pieces: tuple[SublayerPiece, ...]
    heads: Heads | None = None

    def path(self, name: str) -> str:
        return f"{self.scope}.{name}" if name else self.scope

    def holds(self, parameter: str) -> bool:
        """Whether a parameter of the scope is used between entry and exit."""
        return not self.entry or parameter.startswith((f"{self.entry}.", f"{self.exit}."))

    @property
    def most(self) -> int:
        if self.heads is None:
            return min(part.count for piece in self.pieces for part in piece.parts)
        # Ranks that shared a key of a fused weight would hold cuts that overlap without being equal.
        fused = sum(piece.dim is None for piece in self.pieces) == 2
        return self.heads.num_keys if fused else self.heads.num_queries

    def units(self, count: int, rank: int, size: int) -> slice:
        if self.heads is not None:
            share = self.heads.share(rank, size)
            return share.queries if count == share.num_queries else share.keys
        grain = _GRAIN if count % _GRAIN == 0 and count >= _GRAIN * size else 1
        own = spans(count // grain, size)[rank]
        return slice(own.start * grain, own.stop * grain)

    def cut(self, piece: SublayerPiece, dim: int, rank: int, size: int) -> TensorCut:
        ranges = []
        offset = 0
        for part in piece.parts:
            own = self.units(part.count, rank, size)
            ranges.append((offset + own.start * part.width, offset + own.stop * part.width))
            offset += part.count * part.width
        return TensorCut(dim, tuple(ranges))
