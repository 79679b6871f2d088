"""A stage's blocks, run one at a time in both directions, so that each one's weights are whole only for its turn."""

from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from threading import Lock

import torch
from torch import Tensor

from atoll.models.dropout import draw_masks
from atoll.models.packing import Packing
from atoll.models.staged import BlockCall, StagedModel
from atoll.parallel.tensor.region import RegionComm, current
from atoll.parallel.tensor.two_batch_overlap import BlockHooks

Work = Callable[[], None]
_put_off: ContextVar[list[Work] | None] = ContextVar("put_off", default=None)


@dataclass(frozen=True)
class MicroBatchPart:
    """A micro-batch, or one of its two halves."""

    packing: Packing
    wire: RegionComm
    masks: int | None
    """The key to its dropout."""

    @property
    def num_own(self) -> int:
        """How many of its tokens this process has between blocks."""
        own = self.wire.shards[self.wire.team.rank] if self.wire.shards else slice(0, len(self.packing.ids))
        return own.stop - own.start


@dataclass
class StageActivations:
    """One strand's way through one stage, and back."""

    strand: MicroBatchPart
    blocks: range
    calls: list[BlockCall]
    value: Tensor
    """The hidden state on the way there, and its gradient on the way back."""
    returns: bool
    splits: bool
    """Whether the weights' gradients are put off."""
    tape: list[tuple[Tensor, Tensor | None]] = field(default_factory=list)
    put_off: defaultdict[int, list[Work]] = field(default_factory=lambda: defaultdict(list))
    """By block."""


class DecoderStack:
    def __init__(self, opened: StagedModel, recompute: bool) -> None:
        self._opened = opened
        self._recompute = recompute
        self._adding = Lock()
        opened.kernels.weights_pass = self._weights_pass

    def forward(self, door: BlockHooks, trip: StageActivations) -> None:
        current.set(trip.strand.wire)
        for index in trip.blocks:
            door.enter(index)
            trip.value = self._there(trip, trip.value, lambda x, index=index: self._block(trip, index, x))
            door.leave(index)

    def backward(self, door: BlockHooks, trip: StageActivations) -> None:
        current.set(trip.strand.wire)
        for index in reversed(trip.blocks):
            door.enter(index)
            trip.value = self._back(trip, index, trip.value, lambda x, index=index: self._block(trip, index, x))
            door.leave(index)

    def _block(self, trip: StageActivations, index: int, x: Tensor) -> Tensor:
        draw_masks(trip.strand.masks, index)
        return self._opened.block(index, x, trip.calls[index]).float()

    def _there(self, trip: StageActivations, x: Tensor, function: Callable[..., Tensor]) -> Tensor:
        x = x.detach().requires_grad_(trip.returns)
        with torch.set_grad_enabled(trip.returns and not self._recompute):
            y = function(x)
        if trip.returns:
            trip.tape.append((x, None if self._recompute else y))
        return y.detach()

    def _back(self, trip: StageActivations, index: int, dy: Tensor, function: Callable[..., Tensor]) -> Tensor:
        x, y = trip.tape.pop()
        token = _put_off.set(trip.put_off[index] if trip.splits else None)
        with torch.enable_grad():
            (function(x) if y is None else y).backward(dy)
        _put_off.reset(token)
        assert x.grad is not None
        return x.grad

    def _weights_pass(self, work: Work) -> None:
        if (later := _put_off.get()) is not None:
            return later.append(work)
        with self._adding:  # Two halves add to the same gradient.
            work()
