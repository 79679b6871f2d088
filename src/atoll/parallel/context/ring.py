"""Ring attention: keys and values go round while queries stay, or under TokenRing the other way about.

A hop carries only what a later process will see, so a causal ring moves less than all, and a window only its edges.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from atoll.models.attention_tiles import ScoreSettings, TiledAttention, merge, nothing
from atoll.parallel.context.group import ContextGroup, Runs, TokenRoute, meetings, num_tokens, places, route
from atoll.parallel.group import AsyncWork, RankGroup


@dataclass(frozen=True)
class Ring:
    """One process's view of a circle."""

    team: RankGroup
    members: tuple[int, ...]
    """Their ranks in the team."""
    circle: ContextGroup

    @property
    def place(self) -> int:
        return self.members.index(self.team.rank)

    @property
    def runs(self) -> Runs:
        return self.circle.runs(self.place)

    def at(self, hops: int) -> int:
        """The rank of the member so many hops on."""
        return self.members[(self.place + hops) % self.circle.size]

    def route_from(self, hops: int, window: int | None, moves_queries: bool = False) -> TokenRoute:
        """Of the tokens that take so many hops to come here."""
        return route(self.circle, (self.place - hops) % self.circle.size, window, moves_queries)

    def circulate(self, held: Tensor, window: int | None, moves_queries: bool = False) -> Iterator[tuple[Runs, Tensor]]:
        """Each member's tokens, this one's first. The next travel while the caller works."""
        for hops in range(self.circle.size - 1):
            here, coming = (self.route_from(h, window, moves_queries).carried for h in (hops, hops + 1))
            arrival = held.new_empty(num_tokens(coming[hops + 1]), *held.shape[1:])
            flight = self.team.swap({self.at(1): _take(held, here[hops], here[hops + 1])}, {self.at(-1): arrival})
            yield here[hops], held
            flight.wait()
            held = arrival
        yield self.route_from(self.circle.size - 1, window, moves_queries).carried[-1], held


@dataclass(frozen=True)
class _Round:
    ring: Ring
    scores: ScoreSettings
    moves_queries: bool

    def attend(self, q: Tensor, k: Tensor, v: Tensor, total: Tensor) -> None:
        (_queries_round if self.moves_queries else _keys_round)(self.ring, self.scores, q, k, v, total)

    def gradients(self, *saved: Tensor) -> tuple[Tensor, ...]:
        return _gradients_round(self.ring, self.scores, *saved)


def ring_attention(ring: Ring, scores: ScoreSettings, moves_queries: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return TiledAttention.apply(_Round(ring, scores, moves_queries), q, k, v)


def _keys_round(ring: Ring, scores: ScoreSettings, q: Tensor, k: Tensor, v: Tensor, total: Tensor) -> None:
    for runs, held in ring.circulate(torch.cat([k, v], -1), scores.window):
        keys, values = held.split([k.shape[-1], v.shape[-1]], -1)
        scores.attend(q, keys, values, meetings(ring.runs, runs, scores.window), total)


def _queries_round(ring: Ring, scores: ScoreSettings, q: Tensor, k: Tensor, v: Tensor, total: Tensor) -> None:
    """Each term goes straight back to the owner of its queries, while the next is computed."""
    own = ring.route_from(0, scores.window, True)
    coming = list[tuple[AsyncWork, Runs, Tensor]]()

    def land() -> None:
        flight, runs, term = coming.pop(0)
        flight.wait()
        for rows, part in zip(places(ring.runs, runs), term.split([*map(len, runs)]), strict=True):
            merge(total[rows], part[..., :-1], part[..., -1:])

    for hops, (runs, held) in enumerate(ring.circulate(q, scores.window, True)):
        used = ring.route_from(hops, scores.window, True).used[hops]
        queries = _take(held, runs, used)
        term = nothing(queries, v.shape[-1]) if hops else total
        scores.attend(queries, k, v, meetings(used, ring.runs, scores.window), term)
        if coming:
            land()
        if hops:
            arrival = total.new_empty(num_tokens(own.used[hops]), *total.shape[1:])
            coming.append((ring.team.swap({ring.at(-hops): term}, {ring.at(hops): arrival}), own.used[hops], arrival))
    if coming:
        land()


def _gradients_round(ring: Ring, scores: ScoreSettings, *saved: Tensor) -> tuple[Tensor, ...]:
    """The gradients of keys and values follow them a hop behind. This process's own tokens hide the first hop and the
    last.
    """
    (q, k, v, *rest), window = saved, scores.window
    widths = [k.shape[-1], v.shape[-1]]
    local = list(meetings(ring.runs, ring.runs, window))
    dq = torch.zeros_like(q, dtype=torch.float32)
    flight = None

    def zeros(runs: Runs) -> Tensor:
        return dq.new_zeros(num_tokens(runs), k.shape[1], sum(widths))

    own = zeros(ring.runs)
    earlier = dq[:0]
    for hops, (runs, held) in enumerate(ring.circulate(torch.cat([k, v], -1), window)):
        gradient, met = (zeros(runs), meetings(ring.runs, runs, window)) if hops else (own, local[1::3])
        scores.backward([q, *held.split(widths, -1), *rest], met, dq, *gradient.split(widths, -1))
        if hops:
            touched = ring.route_from(hops, window).touched
            onward = zeros(touched[hops])
            used = ring.route_from(hops, window).used[hops]
            _add(onward, touched[hops], _take(gradient, runs, used), used)
            if flight:
                flight.wait()
                _add(onward, touched[hops], earlier, touched[hops - 1])
            earlier = zeros(ring.route_from(hops + 1, window).touched[hops])
            flight = ring.team.swap({ring.at(1): onward}, {ring.at(-1): earlier})
    scores.backward(saved, local[::3] + local[2::3], dq, *own.split(widths, -1))
    if flight:
        flight.wait()
        _add(own, ring.runs, earlier, ring.route_from(0, window).touched[-1])
    return dq, *own.split(widths, -1)


def _take(tensor: Tensor, held: Runs, wanted: Runs) -> Tensor:
    return tensor.contiguous() if held == wanted else torch.cat([tensor[rows] for rows in places(held, wanted)])


def _add(total: Tensor, held: Runs, term: Tensor, runs: Runs) -> None:
    for rows, part in zip(places(held, runs), term.split([*map(len, runs)]), strict=True):
        total[rows] += part
