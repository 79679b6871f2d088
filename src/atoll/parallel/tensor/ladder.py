"""Ladder blocks under a tensor split: a sublayer's sum travels while the next one computes, in both directions."""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from atoll.models.ladder import sublayer
from atoll.parallel.decoder_stack import DecoderStack, StageActivations
from atoll.parallel.tensor.two_batch_overlap import BlockHooks

Arrival = Callable[[], Tensor]


class LadderStack(DecoderStack):
    """Sublayer n of a stage adds to stream n + 1, which gives stream n + 2. It reads n + 1, or n in a ladder block."""

    def forward(self, door: BlockHooks, trip: StageActivations) -> None:
        takes_pair, gives_pair = self._pairs(trip)
        streams = [half.contiguous() for half in trip.value.chunk(2, -1)] if takes_pair else [trip.value] * 2
        sums: deque[Arrival] = deque()

        def land(spared: int) -> None:
            while len(sums) > spared:
                streams[:] = streams[1], streams[1] + sums.popleft()()

        for index in trip.blocks:
            door.enter(index)
            for place in range(2):
                lags = self._is_ladder(index)
                land(spared=lags)
                x = streams[0 if lags and not sums else 1]
                sums.append(_sum(trip, self._there(trip, x, partial(self._sublayer, trip, index, place))))
            door.leave(index)
        land(spared=0)
        trip.value = torch.cat(streams, -1) if gives_pair else streams[1]

    def backward(self, door: BlockHooks, trip: StageActivations) -> None:
        (takes_pair, gives_pair), gradient = self._pairs(trip), trip.value
        stream = 2 * len(trip.blocks) + 1
        sums = defaultdict[int, list[Arrival]](list)
        if gives_pair:
            earlier, gradient = (half.contiguous() for half in gradient.chunk(2, -1))
            sums[stream - 1].append(lambda: earlier)

        def landed(stream: int, start: Tensor) -> Tensor:
            return sum((arrival() for arrival in sums.pop(stream, ())), start)

        for index in reversed(trip.blocks):
            door.enter(index)
            for place in reversed(range(2)):
                gradient = landed(stream, gradient)
                stream = stream - 1
                dx = self._back(trip, index, gradient, partial(self._sublayer, trip, index, place))
                sums[stream - self._is_ladder(index)].append(_sum(trip, dx))
            door.leave(index)
        streams = [landed(0, torch.zeros_like(gradient)), landed(1, gradient)]
        trip.value = torch.cat(streams, -1) if takes_pair else streams[0] + streams[1]

    def _sublayer(self, trip: StageActivations, index: int, place: int, x: Tensor) -> Tensor:
        with self._opened.kernels.autocast():
            return sublayer(self._opened.blocks[index], place, x, **trip.calls[index].options).float()

    def _is_ladder(self, index: int) -> bool:
        return getattr(self._opened.blocks[index], "is_ladder", False)

    def _pairs(self, trip: StageActivations) -> tuple[bool, bool]:
        first, last = (self._opened.blocks[trip.blocks[end]] for end in (0, -1))
        return getattr(first, "takes_pair", False), getattr(last, "gives_pair", False)


def _sum(trip: StageActivations, term: Tensor) -> Arrival:
    return trip.strand.wire.sum(term.to(trip.strand.wire.dtype))
