"""Which tokens of split rows each process holds, and which of them must travel. Pure arithmetic."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

from atoll.models.attention_tiles import AttentionBlock

Runs = tuple[range, ...]
"""Positions, two runs for each row. A tensor holds their tokens end to end."""


@dataclass(frozen=True)
class ContextGroup:
    """Rows that `size` processes share. Each has an early chunk and a late one, so that all attend equally much.

    Any `u` neighbours, from a multiple of `u` on, together hold what one would in a circle of `size / u`.
    """

    lengths: tuple[int, ...]
    size: int

    def runs(self, place: int) -> Runs:
        count = 2 * self.size
        chunks = (place, 2 * self.size - 1 - place)
        return tuple(range(n * c // count, n * (c + 1) // count) for n in self.lengths for c in chunks)


def num_tokens(runs: Runs) -> int:
    return sum(map(len, runs))


def places(held: Runs, wanted: Runs) -> list[slice]:
    """Where each of `wanted` lies in a tensor of `held`, which covers it."""
    starts = (
        at + part.start - run.start if part else 0 for at, run, part in zip(_offsets(held), held, wanted, strict=False)
    )
    return [slice(start, start + len(part)) for start, part in zip(starts, wanted, strict=True)]


def meetings(queries: Runs, keys: Runs, window: int | None) -> Iterator[AttentionBlock]:
    query_offsets = _offsets(queries)
    key_offsets = _offsets(keys)
    for i, j, asking, seen in _pairs(queries, keys, window):
        first = query_offsets[i] + asking.start - queries[i].start
        second = key_offsets[j] + seen.start - keys[j].start
        yield AttentionBlock(asking, seen, slice(first, first + len(asking)), slice(second, second + len(seen)))


@dataclass(frozen=True)
class TokenRoute:
    """What becomes of one process's tokens on their way round. Each is by the number of hops."""

    used: list[Runs]
    carried: list[Runs]
    """What is used there or further on."""
    touched: list[Runs]
    """What has been used since the first hop."""


@lru_cache(maxsize=1024)
def route(circle: ContextGroup, owner: int, window: int | None, moves_queries: bool = False) -> TokenRoute:
    own = circle.runs(owner)
    nothing = (range(0),) * (2 * len(circle.lengths))
    used = [own]
    for hops in range(1, circle.size):
        other = circle.runs((owner + hops) % circle.size)
        found = list(nothing)
        for i, j, queries, keys in _pairs(own, other, window) if moves_queries else _pairs(other, own, window):
            index, run = (i, queries) if moves_queries else (j, keys)
            found[index] = _cover(found[index], run)
        used.append(tuple(found))
    carried = list(accumulate(used[::-1], _cover_all))[::-1]
    return TokenRoute(used, carried, list(accumulate([nothing, *used[1:]], _cover_all)))


def _pairs(queries: Runs, keys: Runs, window: int | None) -> Iterator[tuple[int, int, range, range]]:
    for i, run in enumerate(queries):
        for j in (i - i % 2, i - i % 2 + 1):
            reach = window or run.stop
            asking = range(max(run.start, keys[j].start), min(run.stop, keys[j].stop - 1 + reach))
            if asking and keys[j]:
                yield i, j, asking, range(max(keys[j].start, asking.start + 1 - reach), min(keys[j].stop, asking.stop))


def _offsets(runs: Sequence[range]) -> list[int]:
    return [0, *accumulate(map(len, runs))]


def _cover(first: range, second: range) -> range:
    return range(min(first.start, second.start), max(first.stop, second.stop)) if first and second else first or second


def _cover_all(first: Runs, second: Runs) -> Runs:
    return tuple(map(_cover, first, second))
