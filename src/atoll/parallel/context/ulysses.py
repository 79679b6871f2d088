"""Ulysses: neighbours trade a part of the tokens with all heads for all their tokens with a part of the heads."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from atoll.parallel.context.group import ContextGroup, Runs, num_tokens
from atoll.parallel.context.ring import Ring
from atoll.parallel.group import RankGroup
from atoll.parallel.tensor.sublayer import Heads

Attend = Callable[[Ring, Tensor, Tensor, Tensor], Tensor]


def by_heads(ring: Ring, size: int, attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Groups of `size` trade, and then `attend` runs in the ring that joins the groups."""
    first = ring.place - ring.place % size
    own = ring.place % size
    group = ring.members[first : first + size]
    runs = [ring.circle.runs(first + place) for place in range(size)]
    shares = [Heads(q.shape[1], k.shape[1], q.shape[2]).share(place, size) for place in range(size)]
    parts = [[q[:, share.queries], k[:, share.keys], v[:, share.keys]] for share in shares]
    shapes = [x.shape[1:] for x in parts[own]]
    sent = [torch.cat([x.flatten(1) for x in part], 1) for part in parts]
    arrived = _Trade.apply(ring.team, group, [(num_tokens(each), sent[own].shape[1]) for each in runs], *sent)

    order = _in_order(runs)
    pieces = [tensor.split([*map(len, each)]) for tensor, each in zip(arrived, runs, strict=True)]
    whole = torch.cat([pieces[place][index] for place, index in order]).split([shape.numel() for shape in shapes], 1)
    outer = Ring(ring.team, ring.members[own::size], ContextGroup(ring.circle.lengths, ring.circle.size // size))
    output = attend(outer, *(x.unflatten(1, shape) for x, shape in zip(whole, shapes, strict=True)))

    apart = dict(zip(order, output.split([len(runs[place][index]) for place, index in order]), strict=True))
    sent = [torch.cat([apart[place, index] for index in range(len(runs[0]))]) for place in range(size)]
    back = [(len(q), share.queries.stop - share.queries.start, v.shape[2]) for share in shares]
    return torch.cat(_Trade.apply(ring.team, group, back, *sent), 1)


def _in_order(runs: Sequence[Runs]) -> list[tuple[int, int]]:
    """Each member's place with the index of a run: a row's early chunks go up the group, and its late ones down."""
    up = range(len(runs))
    return [(place, index) for index in range(len(runs[0])) for place in (up[::-1] if index % 2 else up)]


class _Trade(torch.autograd.Function):
    """An all-to-all, whose backward is the same with the shapes the other way round."""

    @staticmethod
    def forward(
        ctx: Any, team: RankGroup, group: Sequence[int], shapes: Sequence[Any], *sent: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.back = team, group, [tensor.shape for tensor in sent]
        return _trade(team, group, shapes, sent)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_trade(*ctx.back, gradients)  # type: ignore[call-arg]


def _trade(team: RankGroup, group: Sequence[int], shapes: Sequence[Any], sent: Sequence[Tensor]) -> tuple[Tensor, ...]:
    sends = {rank: tensor.contiguous() for rank, tensor in zip(group, sent, strict=True)}
    own = sends.pop(team.rank)
    receives = {rank: own.new_empty(shape) for rank, shape in zip(group, shapes, strict=True) if rank != team.rank}
    team.swap(sends, receives).wait()
    return tuple(receives.get(rank, own) for rank in group)
