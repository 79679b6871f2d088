"""T3 in software: a region's first and last products run tile by tile, while other tiles are on the link.

A rank's own tokens need no link. So it takes them first when it gathers, and last when it sums.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from atoll.models.projection import Projection
from atoll.parallel.tensor.region import RegionComm, current
from atoll.parallel.tensor_cut import spans

# A product of fewer tokens wastes more than a finer overlap gains.
_TILE_TOKENS = 128
_MAX_TILES = 4

Product = Callable[[slice], tuple[Tensor, Tensor | None]]


def _tiles(wire: RegionComm) -> list[list[slice]]:
    """For each round, one tile of each rank's tokens."""
    assert wire.shards
    count = min(max(wire.shards[0].stop // _TILE_TOKENS, 1), _MAX_TILES)
    cuts = [[slice(s.start + t.start, s.start + t.stop) for t in spans(s.stop - s.start, count)] for s in wire.shards]
    return [list(tiles) for tiles in zip(*cuts, strict=True)]


def _joined(parts: dict[int, Tensor | None]) -> Any:
    ordered: list[Any] = [parts[start] for start in sorted(parts)]
    return None if ordered[0] is None else torch.cat(ordered)


def gather_and_multiply(
    wire: RegionComm, own: Tensor, product: Callable[[Tensor], tuple[Tensor, Tensor | None]]
) -> Any:
    """All tokens, and both results of `product` for them."""
    assert wire.shards
    team = wire.team
    shard = wire.shards[wire.team.rank]
    rounds = _tiles(wire)
    whole = own.new_empty(wire.shards[-1].stop, own.shape[-1])
    whole[shard] = own
    flights = [team.expect({peer: whole[tiles[peer]] for peer in team.peers}) for tiles in rounds]
    for tiles, flight in zip(rounds, flights, strict=True):
        flight.send(dict.fromkeys(team.peers, whole[tiles[team.rank]]))
    results = {shard.start: product(whole[shard])}
    for tiles, flight in zip(rounds, flights, strict=True):
        flight.wait()
        results |= {tiles[peer].start: product(whole[tiles[peer]]) for peer in team.peers}
    return whole, *(_joined({start: pair[index] for start, pair in results.items()}) for index in range(2))


def multiply_and_sum(wire: RegionComm, width: int, like: Tensor, product: Product) -> tuple[Callable[[], Tensor], Any]:
    """A function that waits for this rank's tokens of the first result's sum, and the second result whole."""
    assert wire.shards
    team = wire.team
    shard = wire.shards[wire.team.rank]
    rounds = _tiles(wire)
    arrivals = {peer: like.new_empty(shard.stop - shard.start, width) for peer in team.peers}
    owns = [slice(tiles[team.rank].start - shard.start, tiles[team.rank].stop - shard.start) for tiles in rounds]
    flights = [team.expect({peer: arrival[own] for peer, arrival in arrivals.items()}) for own in owns]
    seconds: dict[int, Tensor | None] = {}
    for tiles, flight in zip(rounds, flights, strict=True):
        sends = {}
        for peer in team.peers:
            sends[peer], seconds[tiles[peer].start] = product(tiles[peer])
        flight.send(sends)
    total, seconds[shard.start] = product(shard)

    def result() -> Tensor:
        for flight in flights:
            flight.wait()
        for arrival in arrivals.values():
            total.add_(arrival)
        return total

    return result, _joined(seconds)


class Gathering(Projection):
    """From this rank's tokens to a result for all."""

    def __call__(self, x: Tensor) -> Tensor:
        return _Gather.apply(self, self.flat(x), *self.trainable)


class Summing(Projection):
    """From all tokens to this rank's tokens of the sum."""

    def __call__(self, x: Tensor) -> Tensor:
        return _Sum.apply(self, False, self.flat(x), *self.trainable)

    def gated(self, gate_up: Tensor) -> Tensor:
        return _Sum.apply(self, True, gate_up, *self.trainable)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projection: Projection, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.projection, ctx.wire = projection, current.get()
        whole, y, low = gather_and_multiply(ctx.wire, x, projection.forward)
        ctx.save_for_backward(whole, low)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        projection, (x, low) = ctx.projection, ctx.saved_tensors
        d_low = projection.low_gradient(dy)

        def product(rows: slice) -> tuple[Tensor, None]:
            return projection.input_gradient(dy[rows], None if d_low is None else d_low[rows]), None

        dx, _ = multiply_and_sum(ctx.wire, x.shape[1], x, product)
        projection.add_gradients(dy, x, low, d_low)
        return None, dx(), *[None] * len(projection.trainable)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projection: Projection, gated: bool, x: Tensor, *parameters: Tensor) -> Tensor:
        def product(rows: slice) -> tuple[Tensor, Tensor | None]:
            return projection.forward(projection.kernels.swiglu(x[rows]) if gated else x[rows])

        ctx.projection, ctx.gated, ctx.wire = projection, gated, current.get()
        y, low = multiply_and_sum(ctx.wire, projection.widths[0], x, product)
        ctx.save_for_backward(x, low)
        return y()

    @staticmethod
    def backward(ctx: Any, own: Tensor) -> tuple[Tensor | None, ...]:
        projection, (x, low) = ctx.projection, ctx.saved_tensors

        def product(dy: Tensor) -> tuple[Tensor, Tensor | None]:
            return projection.input_gradient(dy, d_low := projection.low_gradient(dy)), d_low

        dy, dx, d_low = gather_and_multiply(ctx.wire, own, product)
        if ctx.gated:
            dx, x = projection.kernels.swiglu_backward(dx, x)
        projection.add_gradients(dy, x, low, d_low)
        return None, None, dx, *[None] * len(projection.trainable)
