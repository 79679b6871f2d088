"""One process's pass under `cp`: its chunks of the rows that it shares, and then the rows that it has whole."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from atoll.models.attention import RowMask, attend
from atoll.models.attention_tiles import ScoreSettings
from atoll.models.linear_attention import recur
from atoll.models.packing import FILLER, Packing, Row, pack, run_length
from atoll.parallel.context.group import ContextGroup, num_tokens
from atoll.parallel.context.methods import Asked, choose
from atoll.parallel.context.ring import Ring, ring_attention
from atoll.parallel.context.states import Passing, linear_attention
from atoll.parallel.context.ulysses import by_heads
from atoll.parallel.group import RankGroup
from atoll.parallel.tensor.sublayer import Heads


@dataclass(frozen=True)
class SplitSamples:
    """Rows, and the ranks in a context team that share them. All take their `SplitSamples` in one order, or they would
    wait for each other.
    """

    members: tuple[int, ...]
    rows: Sequence[Row]


@dataclass(frozen=True)
class ContextPacker:
    team: RankGroup
    per_machine: int
    """Of the island's ranks."""
    method: Asked
    passing: Passing
    needs_last_position: bool
    """Some rotary embeddings change with the last position in a pass, which only one member holds."""

    def pack(
        self, shared: Sequence[SplitSamples], whole: Sequence[Row], device: torch.device, min_length: int
    ) -> Packing:
        rings = [
            Ring(self.team, s.members, ContextGroup(tuple(map(run_length, s.rows)), len(s.members))) for s in shared
        ]
        chunks = [
            (np.asarray(run, np.int64), *each.rows[index // 2])
            for each, ring in zip(shared, rings, strict=True)
            for index, run in enumerate(ring.runs)
        ]
        columns = [(ids[at], at, ids[at + 1], scored[at + 1]) for at, ids, scored in chunks]
        ids, positions, following, scored = (
            torch.from_numpy(np.concatenate(column).astype(np.int64)).to(device)
            for column in zip(*columns, strict=True)
        )
        rest = [pack(whole, device, min_length)] if whole else []
        target_indices = _target_indices(shared, rings, whole)
        if self.needs_last_position or len(ids) < max(min_length, 1):
            filler = pack([FILLER], device, min_length).uncounted().cut_to(0)
            last = max(length for ring in rings for length in ring.circle.lengths) - 1
            rest.append(replace(filler, positions=torch.full_like(filler.positions, last)))
        own = Packing(ids, positions, scored.nonzero()[:, 0], following[scored.bool()], [len(ids)])
        parts = [own, *rest]
        mixers = _Mixers(self, rings, rest)
        starts = np.cumsum([0, *(len(part.ids) for part in parts)]).tolist()
        return Packing(
            torch.cat([part.ids for part in parts]),
            torch.cat([part.positions for part in parts]),
            torch.cat([part.predictors + start for part, start in zip(parts, starts, strict=False)]),
            torch.cat([part.targets for part in parts]),
            starts[-1:],
            copies=torch.cat([part.counts for part in parts]),
            target_indices=torch.from_numpy(target_indices).to(device),
            attend=mixers.attend,
            recur=mixers.recur,
        )


def _target_indices(shared: Sequence[SplitSamples], rings: Sequence[Ring], whole: Sequence[Row]) -> np.ndarray:
    """Of this rank's targets, among those of all the split samples and then the whole ones."""
    found = []
    start = 0
    for each, ring in zip(shared, rings, strict=True):
        numbered = []
        for _, loss_mask in each.rows:
            is_target = loss_mask[1:]
            numbered.append(np.where(is_target, start + np.cumsum(is_target) - 1, -1))
            start += int(is_target.sum())
        for index, run in enumerate(ring.runs):
            indices = numbered[index // 2][np.asarray(run, np.int64)]
            found.append(indices[indices >= 0])
    found.append(start + np.arange(sum(int(loss_mask[1:].sum()) for _, loss_mask in whole)))
    return np.concatenate(found).astype(np.int64)


@dataclass(frozen=True)
class _Mixers:
    context: ContextPacker
    rings: Sequence[Ring]
    rest: Sequence[Packing]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None, softcap: float | None
    ) -> Tensor:
        scores = ScoreSettings(window, scale or query.shape[-1] ** -0.5, softcap)
        ways = [partial(self._across, ring, scores) for ring in self.rings]
        ways += [partial(attend, mask=RowMask(each, window), scale=scale, softcap=softcap) for each in self.rest]
        return self._join(ways, query.to(value.dtype), key.to(value.dtype), value)

    def recur(self, query: Tensor, key: Tensor, value: Tensor, rates: Tensor) -> Tensor:
        ways = [partial(linear_attention, ring, self.context.passing, rates) for ring in self.rings]
        ways += [partial(recur, rates=rates, packing=each) for each in self.rest]
        return self._join(ways, query, key, value)

    def _join(self, ways: Sequence[Callable[..., Tensor]], *inputs: Tensor) -> Tensor:
        if len(ways) == 1:
            return ways[0](*inputs)
        sizes = [num_tokens(ring.runs) for ring in self.rings] + [len(packing.ids) for packing in self.rest]
        return torch.cat([way(*parts) for way, *parts in zip(ways, *(x.split(sizes) for x in inputs), strict=True)])

    def _across(self, ring: Ring, scores: ScoreSettings, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        context = self.context
        heads = Heads(q.shape[1], k.shape[1], q.shape[2])
        machines = tuple(ring.team.ranks[member] // context.per_machine for member in ring.members)
        method = choose(context.method, ring.circle, heads, scores.window, machines)

        def within(ring: Ring, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return ring_attention(ring, scores, method.moves_queries, q, k, v)

        return (by_heads(ring, method.group, within, q, k, v) if method.group > 1 else within(ring, q, k, v)).flatten(1)
