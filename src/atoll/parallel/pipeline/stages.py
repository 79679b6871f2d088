"""Divides a model's blocks among the stages of a pipeline."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, permutations
from math import frexp, inf, ldexp

from atoll.parallel.pipeline.schedule import check_owners


def cut_stages(
    block_costs: Sequence[float],
    owners: Sequence[int],
    speeds: Sequence[float],
    first_extra: float = 0.0,
    last_extra: float = 0.0,
) -> list[int]:
    """How many consecutive blocks each stage gets, at least one, so that the slowest rank is as quick as can be.

    A rank's time is its stages' costs over its speed; the extras are the embedding's and the head's costs. Ties go to
    the cut whose next slowest rank is quickest, and so on, then to the evenest stages, then to fewer blocks on early
    stages, which hold the most activations.

    The slowest time is the least possible if each rank has one stage, or all blocks cost the same. Otherwise this
    is a local search from the cut with the evenest stages.
    """
    check_owners(tuple(owners), len(speeds))
    if len(block_costs) < len(owners):
        raise ValueError(f"{len(block_costs)} blocks cannot fill {len(owners)} stages; use fewer ranks or chunks.")
    if not all(0 < speed < inf for speed in speeds):
        raise ValueError(f"The ranks' speeds are {list(speeds)}; each must be finite and above 0.")
    costs = [first_extra, *block_costs, last_extra]
    for cost in costs:
        if not 0 <= cost < inf:
            raise ValueError(f"A cost is {cost}; each must be finite and at least 0.")
    # Whole numbers add exactly, so rounding cannot break a tie between equal blocks.
    shift = 40 - frexp(max(costs))[1]
    sums = list(accumulate(round(ldexp(cost, shift)) for cost in costs))
    problem = _Problem([0, *sums[1:-2], sums[-1]], owners, speeds)
    counts = _balance_stages(problem)
    return counts if len(owners) == len(speeds) else _balance_ranks(problem, counts)


@dataclass(frozen=True)
class _Problem:
    prefix_costs: list[int]  # The cost of all that precedes each block, then the total. Extras join the outer blocks.
    owners: Sequence[int]
    speeds: Sequence[float]

    def sort_key(self, counts: list[int]) -> tuple[Sequence[float], ...]:
        """Of two cuts, the better has the smaller key."""
        loads = [0] * len(self.speeds)
        times = []
        for rank, count, end in zip(self.owners, counts, accumulate(counts), strict=True):
            load = self.prefix_costs[end] - self.prefix_costs[end - count]
            loads[rank] += load
            times.append(load / self.speeds[rank])
        rank_times = (load / speed for load, speed in zip(loads, self.speeds, strict=True))
        return _worst_first(rank_times), _worst_first(times), _worst_first(counts), counts


def _worst_first(values: Iterable[float]) -> list[float]:
    return sorted(values, reverse=True)


def _balance_stages(problem: _Problem) -> list[int]:
    """The best cut if each stage had an equal part of its rank to itself.

    Adding the same stage to two partial cuts keeps their order, so only the best one to each block is kept.
    """
    spare = len(problem.prefix_costs) - 1 - len(problem.owners)
    best: dict[int, tuple[list[float], list[float], list[int]]] = {0: ([], [], [])}
    for stage, rank in enumerate(problem.owners):
        speed = problem.speeds[rank] / problem.owners.count(rank)
        previous = best
        best = {}
        for end in range(stage + 1, stage + 2 + spare):
            times = {
                start: (problem.prefix_costs[end] - problem.prefix_costs[start]) / speed
                for start in previous
                if start < end
            }
            slowest = {start: max([time, *previous[start][0][:1]]) for start, time in times.items()}
            least = min(slowest.values())
            best[end] = min(
                (
                    _worst_first([*stage_times, times[start]]),
                    _worst_first([*counts, end - start]),
                    [*counts, end - start],
                )
                for start, (stage_times, _, counts) in previous.items()
                if slowest.get(start) == least
            )
    return best[len(problem.prefix_costs) - 1][2]


def _balance_ranks(problem: _Problem, counts: list[int]) -> list[int]:
    while True:
        start = counts
        least = problem.sort_key(counts)
        for source, target in permutations(range(len(counts)), 2):
            for moved in _moves(counts, source, target):
                sort_key = problem.sort_key(moved)
                if sort_key < least:
                    counts = moved
                    least = sort_key
        if counts == start:
            return counts


def _moves(counts: list[int], source: int, target: int) -> Iterator[list[int]]:
    """Every number of blocks is tried, since with unequal blocks a move of one often gets worse before better."""
    for amount in range(1, counts[source]):
        moved = list(counts)
        moved[source] -= amount
        moved[target] += amount
        yield moved
