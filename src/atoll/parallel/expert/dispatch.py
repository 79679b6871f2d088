"""The all-to-all around a layer's experts. No token is dropped.

A token goes once to each process that has any of its experts, which answers with their weighted sum. Tokens travel in
chunks (Tutel). A process computes its own tokens first, and then each chunk as it arrives (Comet).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from atoll.core.device import best_seconds
from atoll.models.experts import ExpertLayer, ExpertWeights
from atoll.parallel.expert.replicas import ExpertReplicas
from atoll.parallel.expert.tuning import best_chunks
from atoll.parallel.group import RankGroup
from atoll.parallel.transfer_cost import TransferCost

_TIMED_TOKENS = (8, 256)


@dataclass
class _Pass:
    tokens: dict[int, Tensor]
    """By peer, those that go there."""
    sent: dict[int, list[int]]
    received: dict[int, list[int]]
    """By peer, the lengths of the chunks."""
    graphs: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)
    """The inputs, weights and output of this process's own tokens, and then of each round of chunks."""


class ExpertDispatcher:
    """It takes the place of the experts' `forward`. Every member must call it, even with no token for the others."""

    def __init__(
        self, experts: ExpertLayer, homes: Sequence[slice], teams: Sequence[RankGroup], chunks: int | TransferCost
    ) -> None:
        """`teams` are four of the same members. `chunks` is their number, or the link to choose it by."""
        self._experts, self._homes, (self._out, self._back, *lending), self._chunks = experts, homes, teams, chunks
        self.copies = ExpertReplicas(experts, homes, *lending)
        self._compute = TransferCost(0.0, 0.0)
        self._owners = [rank for rank, home in enumerate(homes) for _ in range(home.start, home.stop)]

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        narrow = x.to(self._experts.kernels.dtype)
        return _Dispatch.apply(self, torch.is_grad_enabled(), chosen, narrow, weights.float()).to(x.dtype)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, returns: bool) -> tuple[Tensor, _Pass]:
        team = self._out
        count = self._experts.count
        top = chosen.shape[1]
        places = torch.tensor(self._owners, device=x.device)
        places[list(self.copies.hot)] = team.rank
        places = places[chosen]
        trip = self._announce({peer: (places == peer).any(1).nonzero()[:, 0] for peer in team.peers}, x, chosen)

        def compute(x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
            x, weights = (tensor.detach().requires_grad_(returns) for tensor in (x, weights))
            with torch.set_grad_enabled(returns):
                y = self._experts.run(x, chosen, weights, self._expert)
            trip.graphs += [(x, weights, y)] * returns
            return y.detach()

        def own() -> Tensor:
            self.copies.arrived()
            return compute(x, chosen.masked_fill(places != team.rank, count), weights)

        def theirs(parcel: Tensor) -> Tensor:
            rows, routes = _unpack(parcel, x.shape[1])
            return compute(rows, routes[:, :top].long(), routes[:, top:])

        parcels = {
            peer: _pack(x[rows], torch.cat([chosen.masked_fill(places != peer, count), weights], 1)[rows])
            for peer, rows in trip.tokens.items()
        }
        total, answers = self._round_trip(trip, parcels, x.shape[1], own, theirs)
        total = total.to(torch.float32, copy=True)
        for peer, rows in trip.tokens.items():
            total.index_add_(0, rows, answers[peer].float())
        return total, trip

    def backward(self, trip: _Pass, dy: Tensor) -> tuple[Tensor, Tensor]:
        dy = dy.to(trip.graphs[0][0].dtype)
        lanes = trip.graphs[0][1].shape[1] * 4 // trip.graphs[0][0].itemsize

        def compute(dy: Tensor) -> Tensor:
            x, weights, y = trip.graphs.pop(0)
            if y.requires_grad:
                y.backward(dy)
            return _pack(*(torch.zeros_like(each) if each.grad is None else each.grad for each in (x, weights)))

        parcels = {peer: dy[rows] for peer, rows in trip.tokens.items()}
        own, answers = self._round_trip(trip, parcels, dy.shape[1] + lanes, partial(compute, dy), compute)
        totals = [each.float() for each in _unpack(own, dy.shape[1])]
        for peer, rows in trip.tokens.items():
            for total, term in zip(totals, _unpack(answers[peer], dy.shape[1]), strict=True):
                total.index_add_(0, rows, term.float())
        return totals[0], totals[1]

    def _announce(self, tokens: dict[int, Tensor], x: Tensor, chosen: Tensor) -> _Pass:
        """Each sender chooses its own number of chunks and tells it, so the members need not agree."""
        chunks = self._num_chunks(sum(map(len, tokens.values())), x, chosen)
        told = {peer: torch.tensor([len(rows), chunks], device=x.device) for peer, rows in tokens.items()}
        heard = {peer: torch.empty_like(header) for peer, header in told.items()}
        self._out.swap(told, heard).wait()
        sent, received = ({peer: _lengths(*header.tolist()) for peer, header in each.items()} for each in (told, heard))
        return _Pass(tokens, sent, received)

    def _num_chunks(self, num_tokens: int, x: Tensor, chosen: Tensor) -> int:
        if isinstance(self._chunks, int):
            return self._chunks
        if not self._compute.unit_s:
            home = self._homes[self._out.rank]
            times = []
            for size in _TIMED_TOKENS:
                numbers = home.start + torch.arange(size, device=x.device)[:, None] % (home.stop - home.start)
                run = partial(self._experts.run, x.new_ones(size, x.shape[1]), numbers, numbers.float(), self._expert)
                times.append((size, best_seconds(run, x.device, repeats=1)))
            self._compute = TransferCost.through(*times)
        return best_chunks(self._chunks, self._compute, num_tokens, x[0].nbytes + 8 * chosen.shape[1])

    def _round_trip(
        self,
        trip: _Pass,
        parcels: dict[int, Tensor],
        width: int,
        own: Callable[[], Tensor],
        theirs: Callable[..., Tensor],
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """The result of `own`, and each peer's answer to its parcel, which is `width` wide."""
        answers = {peer: parcel.new_empty(len(parcel), width) for peer, parcel in parcels.items()}
        like = next(iter(parcels.values()))
        rounds = []

        def chunks(tensors: dict[int, Tensor], number: int) -> dict[int, Tensor]:
            return {p: t.split(trip.sent[p])[number] for p, t in tensors.items() if number < len(trip.sent[p])}

        for number in range(max(map(len, [*trip.sent.values(), *trip.received.values()]))):
            lengths = {peer: each[number] for peer, each in trip.received.items() if number < len(each)}
            arrival = like.new_empty(sum(lengths.values()), like.shape[1])
            outward = self._out.swap(chunks(parcels, number), _by_peer(arrival, lengths))
            rounds.append((outward, arrival, lengths, self._back.expect(chunks(answers, number))))
        result = own()
        for outward, arrival, lengths, homeward in rounds:
            outward.wait()
            homeward.send(_by_peer(theirs(arrival), lengths) if len(arrival) else {})
        for *_, homeward in rounds:
            homeward.wait()
        return result, answers

    def _expert(self, number: int) -> ExpertWeights:
        if (owner := self._owners[number]) != self._out.rank:
            return self.copies.expert(owner, number)
        return self._experts.stacked(number - self._homes[owner].start)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, mixture: ExpertDispatcher, returns: bool, chosen: Tensor, x: Tensor, weights: Tensor
    ) -> Tensor:
        ctx.mixture, (total, ctx.trip) = mixture, mixture.forward(x, chosen, weights, returns)
        return total

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.mixture.backward(ctx.trip, dy)


def _lengths(total: int, chunks: int) -> list[int]:
    return [length for number in range(chunks) if (length := (total + number) // chunks)]


def _by_peer(tensor: Tensor, lengths: dict[int, int]) -> dict[int, Tensor]:
    return dict(zip(lengths, tensor.split(list(lengths.values())), strict=True)) if lengths else {}


def _pack(rows: Tensor, extra: Tensor) -> Tensor:
    """One tensor, in which `extra` keeps its fp32 bits whatever the type of the `rows`."""
    return torch.cat([rows, extra.contiguous().view(rows.dtype)], 1)


def _unpack(parcel: Tensor, width: int) -> tuple[Tensor, Tensor]:
    return parcel[:, :width], parcel[:, width:].clone(memory_format=torch.contiguous_format).view(torch.float32)
