"""Gathers and sums of a flat tensor that is cut level by level, nearest links first.

A process's slice at each depth lies within its slice at the depth before. So a sum crosses machines only after it has
shrunk within them, and a gather crosses them before it has grown.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from atoll.codecs.dense import Dense
from atoll.parallel.group import AsyncWork, RankGroup

T = TypeVar("T")
Steps = Generator[AsyncWork, None, T]
"""Work that stops at each transfer, to go on once that has arrived."""


class AsyncCollective:
    """Steps that are moved on by hand, so that every process issues its transfers in the same order."""

    def __init__(self, steps: Iterator[AsyncWork]) -> None:
        self._steps = steps
        self._flight = next(steps, None)

    def advance(self) -> bool:
        """Wait for one transfer and start the next. False means that there was none."""
        if self._flight:
            self._flight.wait()
            self._flight = next(self._steps, None)
        return self._flight is not None

    def finish(self) -> None:
        while self.advance():
            pass


class HierarchicalCollectives:
    def __init__(self, teams: Sequence[RankGroup], summing: Sequence[RankGroup], num_near: int) -> None:
        """Sums have teams of their own, so that they need keep no order with the gathers."""
        self._teams = teams
        self._summing = summing
        self.depth = len(teams)
        self.num_near = num_near
        self.size = math.prod(team.size for team in teams)
        self._first_coded = num_near if num_near < self.depth else 0

    def beyond(self, depth: int) -> "HierarchicalCollectives":
        """For a tensor that the first `depth` levels have already divided in another way."""
        return HierarchicalCollectives(self._teams[depth:], self._summing[depth:], max(self.num_near - depth, 0))

    def span(self, size: int, depth: int, within: int = 0) -> slice:
        """This process's slice at `depth` of its slice at `within`, which has `size` values."""
        start = 0
        for team in self._teams[within:depth]:
            size //= team.size
            start += team.rank * size
        return slice(start, start + size)

    def gather(self, out: Tensor, within: int, own: Tensor, depth: int, code: type[Dense] | None) -> Steps[None]:
        """Fill the slice at `within` from the slices at `depth`. A `code` is used between machines, if any."""
        out[self.span(len(out), depth, within)] = own
        for level in reversed(range(within, depth)):
            team = self._teams[level]
            parts = out[self.span(len(out), level, within)].chunk(team.size)
            if not code or level < self._first_coded:
                yield team.all_gather(parts)
                continue
            codec = code(len(parts[0]))
            sent = codec.encode(parts[team.rank])
            payloads = [sent if rank == team.rank else torch.empty_like(sent) for rank in range(team.size)]
            yield team.all_gather(payloads)
            # Its own too, so that all compute with the same weights.
            for part, payload in zip(parts, payloads, strict=True):
                codec.decode([payload]).add_to(part.zero_(), [1.0])

    def sum(self, values: Tensor, within: int, depth: int, code: type[Dense] | None) -> Steps[Tensor]:
        """The slice at `depth` of the sum of the slices at `within`. It is a view of `values`, which are spoiled."""
        for level in range(within, depth):
            team = self._summing[level]
            parts = values.chunk(team.size)
            codec = code(len(parts[0])) if code and level >= self._first_coded else None
            sends = {peer: codec.encode(parts[peer]) if codec else parts[peer] for peer in team.peers}
            receives = {peer: torch.empty_like(sent) for peer, sent in sends.items()}
            yield team.swap(sends, receives)
            values = parts[team.rank]
            if codec:
                codec.decode(list(receives.values())).add_to(values, [1.0] * len(receives))
            else:
                for received in receives.values():
                    values.add_(received)
        return values
