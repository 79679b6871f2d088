"""The trained weights of all stages in one file, for the islands of a pool that generate with them."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.core.flat_index import FlatIndex
from atoll.sync.base import Replica
from atoll.training.executors.base import ParamStore, UpdateStats
from atoll.training.executors.pooled.ring import StageRing
from atoll.training.executors.pooled.units import ModelUnit, units_of_stage

_CHUNK_VALUES = 2 << 20


class WholeParams(ParamStore):
    """The file takes no disk until `gather` fills it."""

    def __init__(self, units: Sequence[ModelUnit], buffers: Mapping[str, Tensor], scratch: Path) -> None:
        layout = FlatIndex({name: tuple(each.shape) for unit in units for name, each in unit.trained.items()})
        self._starts = [0, *accumulate(sum(each.numel() for each in unit.trained.values()) for unit in units)]
        self._buffers = buffers
        weights = mapped.scratch(layout.size, torch.float32, scratch)
        self.replica = Replica(layout, weights, torch.zeros(()).expand(layout.size), {})

    def gather(self, ring: StageRing, own: Tensor, targets: Sequence[int], check: Callable[[], None]) -> None:
        """All members call it together, each with the flat weights of its `own` stage."""
        link = ring.link
        for position, stage in enumerate(ring.stages):
            units = units_of_stage(stage, is_first=position == 0)
            in_whole = self.replica.weights[self._starts[units.start] : self._starts[units.stop]]
            receivers = [rank for rank in targets if rank not in stage.holders]
            if link.rank in targets and link.rank in stage.holders:
                mapped.copy(in_whole, own)
            values = own if link.rank in stage.holders else in_whole
            for chunk in values.split(_CHUNK_VALUES) if receivers and len(values) else ():
                check()
                if link.rank in receivers:
                    mapped.reserve(chunk)
                link.send(chunk, stage.holders[0], receivers).wait()
                mapped.release(chunk)
            if receivers:
                ring.barrier()

    def named_weights(self) -> dict[str, Tensor]:
        """With the buffers, of which the executor gives only its own stage's."""
        return super().named_weights() | dict(self._buffers)

    def step(self, step: int, lr: float, scale: float) -> UpdateStats:
        raise AssertionError("each stage updates its own weights")
