"""Forward and backward, block by block. All of a round's passes share each visit of a unit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from atoll.models.dropout import OUTSIDE_BLOCKS, draw_masks
from atoll.models.head import PartialSoftmax
from atoll.models.packing import Packing
from atoll.models.staged import BlockCall
from atoll.models.token_loss import TokenLoss
from atoll.parallel.offload.activations import ActivationOffload
from atoll.parallel.offload.forward import look_up
from atoll.parallel.offload.prefetcher import Keep, Prefetcher
from atoll.parallel.offload.vocabulary_tiles import TiledSoftmax, places_in, tiled_softmaxes
from atoll.parallel.offload.window import WindowedModel

Keeper = Callable[[bool, bool], Keep]
"""Given whether a gradient is the first of its tensor in this round, and whether it is the last."""


@dataclass
class OffloadedActivations:
    """One pass's way through the model, and back."""

    packing: Packing
    masks: int | None
    """The key to its dropout."""
    value: Tensor = field(init=False)
    """The hidden state on the way there, and its gradient on the way back."""
    calls: list[BlockCall] = field(init=False)
    tape: list[Any] = field(default_factory=list)


class _Entry(torch.autograd.Function):
    """Where a block's graph begins. A leaf would keep the input in memory until backward."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, trip: OffloadedActivations) -> Tensor:
        ctx.trip = trip
        return trip.value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        ctx.trip.value = gradient
        return None, None


class LayerwiseBackward:
    def __init__(
        self, window: WindowedModel, prefetcher: Prefetcher, stash: ActivationOffload | None, recomputes: bool
    ) -> None:
        """With a `stash`, activations wait there: all of them, or if it `recomputes` only each block's input."""
        self._window = window
        self._opened = window.opened
        self._units = window.units
        self._prefetcher = prefetcher
        self._stash = stash
        self._recomputes = recomputes
        self._anchor = torch.zeros((), device=window.opened.kernels.device, requires_grad=True)

    def run(
        self,
        trips: Sequence[OffloadedActivations],
        token_loss: TokenLoss,
        factor: float,
        keeper: Keeper,
        check: Callable[[], None],
    ) -> float:
        """The summed loss. The gradient of factor x loss is handed over unit by unit."""
        self._train()
        try:
            return self._run(trips, token_loss, factor, keeper, check)
        finally:
            for trip in trips:
                trip.tape.clear()  # A cycle through autograd's nodes would never be collected.
            if self._stash:
                self._stash.clear()

    @torch.no_grad()
    def survey(self, trips: Sequence[OffloadedActivations], check: Callable[[], None]) -> None:
        """The blocks' forward as in `run`, for the sake of whatever watches it."""
        self._train()
        for _ in self._prefetcher.visit([self._units.rest]):
            self._enter(trips, trains=False)
            for index, _ in enumerate(self._prefetcher.visit(self._units.blocks)):
                for trip in trips:
                    check()
                    trip.value = self._block(index, trip)

    def _train(self) -> None:
        if self._opened.model.training != self._opened.traits.random:
            self._opened.model.train(self._opened.traits.random)

    def _run(
        self,
        trips: Sequence[OffloadedActivations],
        token_loss: TokenLoss,
        factor: float,
        keeper: Keeper,
        check: Callable[[], None],
    ) -> float:
        units = self._units
        visit = self._prefetcher.visit
        trains_embedding = units.embedding[0].spans[0].trained
        loss = 0.0
        is_tied = units.head is units.embedding
        for _ in visit([units.rest], keeper(True, True)):
            entered = self._enter(trips, trains_embedding)
            for index, _ in enumerate(visit(units.blocks)):
                for trip in trips:
                    check()
                    self._there(index, trip)
            loss = self._turn(trips, token_loss, factor, keeper(True, not is_tied), check)
            for index, _ in enumerate(visit(units.blocks[::-1], keeper(True, True)), 1):
                for trip in reversed(trips):
                    check()
                    self._back(len(units.blocks) - index, trip)
            for trip, (rows, first) in zip(trips, entered, strict=True):
                rows.grad = torch.zeros_like(rows) if trains_embedding else None
                if first is not None:
                    torch.autograd.backward(first, trip.value)
            if trains_embedding:
                self._spread(trips, [rows.grad for rows, _ in entered], keeper(not is_tied, True))
        return loss

    def _enter(
        self, trips: Sequence[OffloadedActivations], trains: bool
    ) -> list[tuple[nn.Parameter, GradientEdge | None]]:
        entered = []
        visit = self._prefetcher.as_one_variant
        for trip, table in zip(trips, look_up(self._window, visit, [[t.packing for t in trips]])[0], strict=True):
            draw_masks(trip.masks, OUTSIDE_BLOCKS)
            first, trip.calls = self._opened.enter(
                trip.packing, self._window.embed(rows := nn.Parameter(table, trains))
            )
            trip.value = first.detach()
            entered.append((rows, get_gradient_edge(first) if first.requires_grad else None))
        return entered

    def _block(self, index: int, trip: OffloadedActivations) -> Tensor:
        draw_masks(trip.masks, index)
        return self._opened.block(index, _Entry.apply(self._anchor, trip), trip.calls[index]).float()

    def _there(self, index: int, trip: OffloadedActivations) -> None:
        if not self._stash:
            y = self._block(index, trip)
        elif self._recomputes:
            with self._stash.pushing() as parcel, torch.no_grad():
                trip.tape.append(parcel.pack(trip.value))
                y = self._block(index, trip)
        else:
            with self._stash.pushing() as parcel, saved_tensors_hooks(parcel.pack, parcel.unpack):
                y = self._block(index, trip)
        if not self._recomputes:
            trip.tape.append(get_gradient_edge(y))
        trip.value = y.detach()

    def _back(self, index: int, trip: OffloadedActivations) -> None:
        kept = trip.tape.pop()
        gradient = trip.value
        if not self._stash:
            return torch.autograd.backward(kept, gradient)
        with self._stash.popping() as parcel:
            if self._recomputes:
                trip.value = parcel.unpack(kept)
                kept = self._block(index, trip)
            torch.autograd.backward(kept, gradient)

    def _turn(
        self,
        trips: Sequence[OffloadedActivations],
        token_loss: TokenLoss,
        factor: float,
        keep: Keep,
        check: Callable[[], None],
    ) -> float:
        """From the last block's outputs to their gradients."""
        outputs = []
        for trip in trips:
            draw_masks(trip.masks, OUTSIDE_BLOCKS)
            outputs.append(self._opened.leave(trip.packing, _Entry.apply(self._anchor, trip)).float())
        edges = [*map(get_gradient_edge, outputs)]
        lengths = [*map(len, outputs)]
        with torch.no_grad():
            hidden = torch.cat(outputs)
            outputs.clear()
            chunks = tiled_softmaxes(hidden, torch.cat([trip.packing.targets for trip in trips]), token_loss)
            gradient = torch.zeros_like(hidden)
            loss = self._through_head(chunks, gradient, factor, keep, check)
        for edge, own in zip(edges, gradient.split(lengths), strict=True):
            torch.autograd.backward(edge, own)
        return loss

    def _through_head(
        self, chunks: list[TiledSoftmax], gradient: Tensor, factor: float, keep: Keep, check: Callable[[], None]
    ) -> float:
        """A token's gradient needs all tiles' logits. They are offloaded if activations are, and else recomputed."""
        heads = self._window.heads
        offload = None if self._recomputes else self._stash
        tape = []
        for tile in self._prefetcher.visit(self._units.head):
            check()
            for chunk in chunks:
                softmax = chunk.add(heads[tile])
                if offload:
                    with offload.pushing() as frame:
                        tape.append([None if tensor is None else frame.pack(tensor) for tensor in softmax])
        loss = sum(chunk.finish(factor) for chunk in chunks)
        for tile in self._prefetcher.visit(self._units.head[::-1], keep):
            check()
            for chunk in reversed(chunks):
                kept = None
                if offload:
                    with offload.popping() as frame:
                        kept = PartialSoftmax._make(None if each is None else frame.unpack(each) for each in tape.pop())
                gradient[chunk.chunk] += chunk.backward(heads[tile], kept)
        return loss

    def _spread(self, trips: Sequence[OffloadedActivations], gradients: list[Any], keep: Keep) -> None:
        """From each token's row to the embedding's."""
        assert self._window.gradients
        ids = torch.cat([trip.packing.ids for trip in trips])
        gradient = torch.cat(gradients)
        if self._window.padding is not None:
            gradient[ids == self._window.padding] = 0
        for tile in self._prefetcher.visit(self._units.embedding, keep, reads=False):
            where, rows = places_in(tile, ids)
            self._window.gradients.of(tile).view(len(tile.rows), -1).index_add_(0, rows, gradient[where])
