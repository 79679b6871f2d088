"""Gradient codes (Tandon et al., 2017): sums of chunks of rows, any `size - stragglers` of which give the whole."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from itertools import combinations

import numpy as np

# Beyond this, no cyclic code that we can find keeps the growth of rounding errors under thirty times.
_MAX_CYCLIC = 7
_DRAWS = 100


@dataclass(frozen=True)
class GradientCode:
    """Islands send one of several kinds of sum, in turn. Any `needed` different kinds give the gradient."""

    matrix: np.ndarray
    """For each kind, the factor of each chunk."""
    needed: int

    @property
    def num_chunks(self) -> int:
        return len(self.matrix)

    @property
    def load(self) -> float:
        """The share of the rows that an island computes."""
        return np.count_nonzero(self.matrix[0]) / self.num_chunks

    def kind(self, island: int) -> int:
        return island % len(self.matrix)

    def factors(self, island: int) -> dict[int, float]:
        row = self.matrix[self.kind(island)]
        return {int(chunk): float(row[chunk]) for chunk in row.nonzero()[0]}

    def weights(self, kinds: Collection[int]) -> list[float]:
        """With these, the kinds' sums add up to the sum of all chunks."""
        if self.needed == self.num_chunks:
            return [1.0] * len(kinds)
        return np.linalg.lstsq(self.matrix[list(kinds)].T, np.ones(self.num_chunks))[0].tolist()


@cache
def make_code(size: int, stragglers: int) -> GradientCode:
    """Repetition adds plain sums, so it is used where it costs no more, and wherever a cyclic code would be unsafe."""
    assert 0 <= stragglers < size
    if size % (stragglers + 1) == 0 or size > _MAX_CYCLIC:
        groups = size // (stragglers + 1)
        return GradientCode(np.eye(groups), groups)
    draw = np.random.default_rng(0)
    return min((_cyclic(size, stragglers, draw) for _ in range(_DRAWS)), key=amplification)


def amplification(code: GradientCode) -> float:
    """At worst, how many times an error in one chunk's gradient can count in the decoded one."""
    return max(
        (np.abs(code.weights(kinds)) @ np.abs(code.matrix[list(kinds)])).max()
        for kinds in combinations(range(code.num_chunks), code.needed)
    )


def _cyclic(size: int, stragglers: int, draw: np.random.Generator) -> GradientCode:
    # Every row lies in the null space of `checks`, which holds the row of ones too.
    checks = draw.standard_normal((stragglers, size))
    checks[:, -1] = -checks[:, :-1].sum(1)
    matrix = np.eye(size)
    for island in range(size):
        others = (island + 1 + np.arange(stragglers)) % size
        matrix[island, others] = np.linalg.solve(checks[:, others], -checks[:, island])
    return GradientCode(matrix, size - stragglers)
