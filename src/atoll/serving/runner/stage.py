"""One rank's blocks, run on a batch. The ways to hide a tensor team's transfers are those of training."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from atoll.config.serve import EngineConfig
from atoll.core.errors import UserError
from atoll.models.ladder import ladder_layers
from atoll.models.staged import BlockCall
from atoll.parallel.decoder_stack import DecoderStack, MicroBatchPart, StageActivations
from atoll.parallel.tensor.ladder import LadderStack
from atoll.parallel.tensor.region import RegionComm, Turn, add_borders, current
from atoll.parallel.tensor.two_batch_overlap import BlockHooks, TwoBatchOverlap
from atoll.serving.kv_cache.cache import KVCache
from atoll.serving.runner.batch import ForwardBatch, SequenceSpan
from atoll.serving.runner.embedding_and_head import packing_of
from atoll.serving.runner.fused import FusedBlocks, FusedPosition
from atoll.serving.runner.linear import Arithmetic
from atoll.serving.runner.loading import LoadedShard, is_linear
from atoll.serving.runner.lora import adapted_rows, rows_by_adapter
from atoll.serving.runner.native import NativeAttention, plan_of
from atoll.serving.runner.paged import TorchAttention
from atoll.serving.runner.parallel_plan import ServingPlan

# Each half or tile reads the weights again, which fewer tokens do not pay for.
PART_TOKENS = 48
_MAX_TILES = 4
Around = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]
"""It wraps the attention of a pass."""


class AllReducer(Protocol):
    def sum(self, term: Tensor) -> Callable[[], Tensor]:
        """Start adding up the tensor team's terms. The function waits for the total."""
        ...


class SingleRank:
    def sum(self, term: Tensor) -> Callable[[], Tensor]:
        return lambda: term


class Stage:
    def __init__(
        self, config: EngineConfig, loaded: LoadedShard, division: ServingPlan, arithmetic: Arithmetic
    ) -> None:
        self.loaded = loaded
        self._config = config
        self._code = arithmetic.code
        self._division = division
        self.cache = KVCache(arithmetic.compute_dtype, arithmetic.device, bool(config.top_pages))
        self._opened = loaded.opened
        self._weave = TwoBatchOverlap(arithmetic.device)
        self._fused: FusedBlocks | None = None
        self._is_ladder = bool(ladder_layers(self._opened.model.config))
        for region in () if division.overlap == "ladder" else loaded.regions:
            if division.overlap == "tiles" and is_linear(region.exit):
                region.exit.forward = partial(_in_tiles, region.exit.forward)
            else:
                add_borders(region.entry, region.exit)
        self._try()

    def open(self, num_pages: int) -> None:
        self.cache.resize(num_pages)
        if self.loaded.can_fuse and self._code:
            calls = self._calls(ForwardBatch([SequenceSpan(0, 1, [0])]))
            own = self.loaded.blocks
            blocks = [self._opened.blocks[i] for i in own]
            windows = [calls[i][1]["attention_mask"].window for i in own]
            self._fused = FusedBlocks(blocks, self.loaded.linears, windows, self.cache, self._code)

    def run(self, spans: list[SequenceSpan], hidden: Tensor, sums: AllReducer, around: Around | None = None) -> Tensor:
        """It may spoil `hidden`."""
        batch = ForwardBatch(spans, self._config.shared_attention, self._config.top_pages or 0)
        window = self.loaded.window
        overlap = self._division.overlap
        is_split = self._division.tp > 1
        fused = None if around or any(span.adapter for span in spans) else self._fused
        if fused and not (is_split or window.is_streaming or self._is_ladder):
            return fused.run(0, len(self.loaded.blocks), self._place(batch), hidden.contiguous())
        if overlap == "ladder" or (fused and self._is_ladder and not is_split):
            body: DecoderStack = _FusedLadder(self._opened, fused) if fused else LadderStack(self._opened, False)
        else:
            fused = None if self._is_ladder else fused
            body = _FusedBody(self._opened, fused, is_split) if fused else DecoderStack(self._opened, False)
        batches = batch.halves() if overlap == "halves" and batch.firsts[-1] >= 2 * PART_TOKENS else [batch]
        turns = self._weave.turns if len(batches) > 1 else [Turn()]
        trips = []
        for half, turn, x in zip(batches, turns, hidden.split([b.firsts[-1] for b in batches], dim=1), strict=True):
            calls = (
                [BlockCall((self._place(half),), {}, cast(Any, None))] * len(self._opened.blocks)
                if fused
                else self._calls(half, around)
            )
            strand = MicroBatchPart(cast(Any, None), RegionComm(cast(Any, sums), torch.float32, None, turn), None)
            trips.append((half, StageActivations(strand, self.loaded.blocks, calls, x, returns=False, splits=False)))
        door = BlockHooks(len(trips), window.enter, window.leave)

        def forward(work: tuple[ForwardBatch, StageActivations]) -> None:
            rows_by_adapter.set(adapted_rows(work[0], self.cache.device))
            body.forward(door, work[1])

        self._weave.run(forward, trips)
        return torch.cat([trip.value for _, trip in trips], dim=1)

    def _try(self) -> None:
        own = self.loaded.blocks
        widths = self._division.traits.widths
        first, _ = self._opened.enter(packing_of([0, 1], [], self.cache.device))
        hidden = first.new_ones(1, 2, widths[own[0] - 1] if own[0] else first.shape[-1])
        if not self.run([SequenceSpan(0, 2, [0])], hidden, SingleRank()).isfinite().all():
            raise UserError(
                "The model gives NaN or infinity. Its weights are damaged, or it reads them in its own way."
            )

    def _calls(self, batch: ForwardBatch, around: Around | None = None) -> list[BlockCall]:
        attend = NativeAttention(batch, self.cache, self._code) if self._code else TorchAttention(batch, self.cache)
        return self._opened.enter(
            packing_of(batch.positions, [], self.cache.device, around(attend) if around else attend)
        )[1]

    def _place(self, batch: ForwardBatch) -> FusedPosition:
        cos, sin = self._opened.model.base_model.rotary_emb(torch.empty(0), torch.tensor([batch.positions]))
        return FusedPosition(plan_of(batch), cos.contiguous(), sin.contiguous())


def _in_tiles(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """T3: each tile of a region's last product travels while the next is computed."""
    count = 1 if rows_by_adapter.get({}) else min(max(x.shape[-2] // PART_TOKENS, 1), _MAX_TILES)
    totals = [current.get().sum(forward(tile).float()) for tile in x.tensor_split(count, -2)]
    return torch.cat([total() for total in totals], -2)


class _FusedBody(DecoderStack):
    def __init__(self, opened: Any, fused: FusedBlocks, is_split: bool) -> None:
        super().__init__(opened, recompute=False)
        self._fused = fused
        self._is_split = is_split

    def _block(self, trip: StageActivations, index: int, x: Tensor) -> Tensor:
        (place,), own = trip.calls[index][0], index - trip.blocks[0]
        if not self._is_split:
            return self._fused.run(own, 1, place, x.contiguous())
        for half in range(2):
            trip.strand.wire.turn.take()
            x = x + self._fused.term(own, half, place, x)
        return x


class _FusedLadder(LadderStack):
    def __init__(self, opened: Any, fused: FusedBlocks) -> None:
        super().__init__(opened, recompute=False)
        self._fused = fused

    def _sublayer(self, trip: StageActivations, index: int, place: int, x: Tensor) -> Tensor:
        return self._fused.term(index - trip.blocks[0], place, trip.calls[index][0][0], x)
