"""Overlaps a region's all-gather and reduce-scatter with its first and last matmul, tile by tile (T3, in software).

A rank's own tokens need no transfer. So it multiplies them first when it all-gathers, and last when it reduce-scatters.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from atoll.models.fused_adapters import AdapterPass
from atoll.models.projection import Projection
from atoll.parallel.group import PendingTensor
from atoll.parallel.tensor.region import SequenceParallelComm, current_comm
from atoll.parallel.tensor_cut import spans

# A matmul of fewer tokens wastes more than a finer overlap gains.
_TILE_TOKENS = 128
_MAX_TILES = 4

_Outputs = tuple[Tensor, Tensor | None]
"""A projection's output, and its low-rank activations if it has LoRA. In backward, the gradients of their inputs."""


def _tile_rounds(comm: SequenceParallelComm) -> list[list[slice]]:
    """For each round of transfers, one tile of each rank's tokens."""
    num_tiles = min(max(comm.shards[0].stop // _TILE_TOKENS, 1), _MAX_TILES)
    rounds: list[list[slice]] = [[] for _ in range(num_tiles)]
    for shard in comm.shards:
        for tiles, tile in zip(rounds, spans(shard.stop - shard.start, num_tiles), strict=True):
            tiles.append(_shifted(tile, shard.start))
    return rounds


def _shifted(span: slice, offset: int) -> slice:
    return slice(span.start + offset, span.stop + offset)


def _concatenate(by_first_token: dict[int, Tensor | None]) -> Any:
    ordered: list[Any] = [by_first_token[start] for start in sorted(by_first_token)]
    return None if ordered[0] is None else torch.cat(ordered)


def _all_gather_matmul(
    comm: SequenceParallelComm, local: Tensor, matmul: Callable[[Tensor, slice], _Outputs]
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns all ranks' tokens, and both outputs of `matmul` for them. It is given a tile and its span."""
    group = comm.group
    shard = comm.local_shard
    rounds = _tile_rounds(comm)
    full = local.new_empty(comm.num_tokens, local.shape[-1])
    full[shard] = local
    works = [group.receive({peer: full[tiles[peer]] for peer in group.peers}) for tiles in rounds]
    for tiles, work in zip(rounds, works, strict=True):
        work.send(dict.fromkeys(group.peers, full[tiles[group.rank]]))

    outputs: dict[int, Tensor | None] = {}
    low_rank: dict[int, Tensor | None] = {}
    outputs[shard.start], low_rank[shard.start] = matmul(full[shard], shard)
    for tiles, work in zip(rounds, works, strict=True):
        work.wait()
        for peer in group.peers:
            tile = tiles[peer]
            outputs[tile.start], low_rank[tile.start] = matmul(full[tile], tile)
    return full, _concatenate(outputs), _concatenate(low_rank)


def _matmul_reduce_scatter(
    comm: SequenceParallelComm, width: int, like: Tensor, matmul: Callable[[slice], _Outputs]
) -> tuple[PendingTensor, Tensor | None]:
    """Returns this rank's tokens of the first output's sum, which is `width` wide, and the second output whole."""
    group = comm.group
    shard = comm.local_shard
    rounds = _tile_rounds(comm)
    received = {peer: like.new_empty(shard.stop - shard.start, width) for peer in group.peers}
    local_tiles = [_shifted(tiles[group.rank], -shard.start) for tiles in rounds]
    works = [group.receive({peer: term[tile] for peer, term in received.items()}) for tile in local_tiles]

    low_rank: dict[int, Tensor | None] = {}
    for tiles, work in zip(rounds, works, strict=True):
        sends = {}
        for peer in group.peers:
            sends[peer], low_rank[tiles[peer].start] = matmul(tiles[peer])
        work.send(sends)
    total, low_rank[shard.start] = matmul(shard)

    def result() -> Tensor:
        for work in works:
            work.wait()
        for term in received.values():
            total.add_(term)
        return total

    return result, _concatenate(low_rank)


class AllGatherProjection(Projection):
    """A column-parallel projection from this rank's tokens to an output for all tokens."""

    def __call__(self, x: Tensor) -> Tensor:
        return _AllGatherMatmul.apply(self, self.flat(x), *self.trainable)


class ReduceScatterProjection(Projection):
    """A row-parallel projection from all tokens to this rank's tokens of the sum."""

    def __call__(self, x: Tensor) -> Tensor:
        return _MatmulReduceScatter.apply(self, False, self.flat(x), *self.trainable)

    def gated(self, gate_up: Tensor) -> Tensor:
        return _MatmulReduceScatter.apply(self, True, gate_up, *self.trainable)


class _AllGatherMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projection: Projection, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.projection = projection
        ctx.comm = current_comm.get()
        ctx.state = projection.begin(ctx.comm.num_tokens)

        def matmul(tile: Tensor, tokens: slice) -> _Outputs:
            return projection.forward(ctx.state.of(tokens), tile)

        full_x, y, low = _all_gather_matmul(ctx.comm, x, matmul)
        ctx.save_for_backward(full_x, low)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        projection = ctx.projection
        x, low = ctx.saved_tensors
        state: AdapterPass = ctx.state
        d_low = projection.lora_hidden_gradient(state, dy)

        def matmul(tokens: slice) -> _Outputs:
            d_tile = None if d_low is None else d_low[tokens]
            return projection.input_gradient(state.of(tokens), dy[tokens], d_tile), None

        dx, _ = _matmul_reduce_scatter(ctx.comm, x.shape[1], x, matmul)
        projection.add_gradients(state, dy, x, low, d_low)
        return None, dx(), *(None for _ in projection.trainable)


class _MatmulReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projection: Projection, is_gated: bool, x: Tensor, *parameters: Tensor) -> Tensor:
        def matmul(tokens: slice) -> _Outputs:
            tile = projection.backend.swiglu(x[tokens]) if is_gated else x[tokens]
            return projection.forward(ctx.state.of(tokens), tile)

        ctx.state = projection.begin(len(x))
        ctx.projection = projection
        ctx.is_gated = is_gated
        ctx.comm = current_comm.get()
        y, low = _matmul_reduce_scatter(ctx.comm, projection.widths[0], x, matmul)
        ctx.save_for_backward(x, low)
        return y()

    @staticmethod
    def backward(ctx: Any, local_dy: Tensor) -> tuple[Tensor | None, ...]:
        projection = ctx.projection
        x, low = ctx.saved_tensors

        def matmul(dy: Tensor, tokens: slice) -> _Outputs:
            state = ctx.state.of(tokens)
            d_low = projection.lora_hidden_gradient(state, dy)
            return projection.input_gradient(state, dy, d_low), d_low

        dy, dx, d_low = _all_gather_matmul(ctx.comm, local_dy, matmul)
        if ctx.is_gated:
            dx, x = projection.backend.swiglu_backward(dx, x)
        projection.add_gradients(ctx.state, dy, x, low, d_low)
        return None, None, dx, *(None for _ in projection.trainable)
