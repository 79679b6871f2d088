"""Gradient codes (Tandon et al., 2017): any n - s of n islands' weighted sums of chunks give the whole gradient."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from itertools import combinations

import numpy as np

# Beyond this, no cyclic code that we can find keeps the growth of rounding errors under thirty times.
_MAX_CYCLIC_ISLANDS = 7
_NUM_CANDIDATES = 100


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
        """The fraction of the samples that an island computes."""
        return np.count_nonzero(self.matrix[0]) / self.num_chunks

    def kind(self, island: int) -> int:
        return island % len(self.matrix)

    def factors(self, island: int) -> dict[int, float]:
        row = self.matrix[self.kind(island)]
        return {int(chunk): float(row[chunk]) for chunk in row.nonzero()[0]}

    def weights(self, kinds: Collection[int]) -> list[float]:
        """The decoding weights, with which these kinds' sums add up to the sum of all chunks."""
        if self.needed == self.num_chunks:
            return [1.0] * len(kinds)
        return np.linalg.lstsq(self.matrix[list(kinds)].T, np.ones(self.num_chunks))[0].tolist()


@cache
def make_code(num_islands: int, stragglers: int) -> GradientCode:
    """Repetition adds plain sums, so it is used where it costs no more, and wherever a cyclic code would be unsafe."""
    assert 0 <= stragglers < num_islands
    if num_islands % (stragglers + 1) == 0 or num_islands > _MAX_CYCLIC_ISLANDS:
        groups = num_islands // (stragglers + 1)
        return GradientCode(np.eye(groups), groups)
    rng = np.random.default_rng(0)
    return min((_random_cyclic_code(num_islands, stragglers, rng) for _ in range(_NUM_CANDIDATES)), key=amplification)


def amplification(code: GradientCode) -> float:
    """At worst, how many times an error in one chunk's gradient can count in the decoded one."""
    return max(
        (np.abs(code.weights(kinds)) @ np.abs(code.matrix[list(kinds)])).max()
        for kinds in combinations(range(code.num_chunks), code.needed)
    )


def _random_cyclic_code(num_islands: int, stragglers: int, rng: np.random.Generator) -> GradientCode:
    # Every row lies in the null space of `checks`, which holds the row of ones too.
    checks = rng.standard_normal((stragglers, num_islands))
    checks[:, -1] = -checks[:, :-1].sum(1)
    matrix = np.eye(num_islands)
    for island in range(num_islands):
        others = (island + 1 + np.arange(stragglers)) % num_islands
        matrix[island, others] = np.linalg.solve(checks[:, others], -checks[:, island])
    return GradientCode(matrix, num_islands - stragglers)
