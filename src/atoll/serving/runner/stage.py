"""Runs one rank's blocks on a batch. It overlaps tensor parallelism's all-reduces with compute as training does."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from atoll.config.serve import EngineConfig
from atoll.core.errors import Float16Overflow, UserError
from atoll.kernels.base import Backend, FusedBlocks
from atoll.models.ladder import ladder_layers
from atoll.models.staged import BlockCall, StagedModel
from atoll.parallel.block_runner import Activations
from atoll.parallel.decoder_stack import BlockHooks, DecoderStack, StageActivations
from atoll.parallel.tensor.ladder import LadderStack
from atoll.parallel.tensor.region import RegionComm, Turn, add_region_hooks, current_comm
from atoll.parallel.tensor.two_batch_overlap import TwoBatchOverlap
from atoll.serving.kv_cache.cache import KVCache
from atoll.serving.runner.batch import ForwardBatch, SequenceSpan
from atoll.serving.runner.embedding_and_head import packing_of
from atoll.serving.runner.loading import LoadedShard
from atoll.serving.runner.lora import current_adapter_tokens, tokens_by_adapter
from atoll.serving.runner.meta_shard import is_linear
from atoll.serving.runner.parallel_plan import ServingPlan

MIN_SPLIT_TOKENS = 48
"""The fewest tokens in a half or a tile of a batch. Each reads the weights again, which fewer do not pay for."""
_MAX_TILES = 4

WrapAttention = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]


class AllReducer(Protocol):
    def sum(self, term: Tensor) -> Callable[[], Tensor]:
        """Start adding up the tensor-parallel ranks' terms. The returned function waits for the total."""
        ...


class SingleRank:
    """The `AllReducer` without tensor parallelism."""

    def sum(self, term: Tensor) -> Callable[[], Tensor]:
        return lambda: term


class Stage:
    """One rank's blocks with their KV cache. Call `open` before `run`."""

    def __init__(self, config: EngineConfig, loaded: LoadedShard, plan: ServingPlan, backend: Backend) -> None:
        self.loaded = loaded
        self.cache = KVCache(backend, keep_key_means=bool(config.top_pages), dtype_name=config.cache_dtype)
        self._config = config
        self._backend = backend
        self._plan = plan
        self._staged = loaded.staged
        self._two_batch_overlap = TwoBatchOverlap(backend.device)
        self._fused: FusedBlocks | None = None
        self._host_rotary = _rotary_on_host(self._staged.model) if loaded.can_fuse else None
        self._is_ladder = bool(ladder_layers(self._staged.model.config))
        if plan.overlap != "ladder":
            self._add_all_reduces()
        self._trial_run()

    def open(self, num_pages: int) -> None:
        """Start with an empty KV cache of this size."""
        self._fused = None  # It holds the old cache.
        self.cache.resize(num_pages)
        if self.loaded.can_fuse:
            calls = self._block_calls(ForwardBatch([SequenceSpan(0, 1, [0])]))
            blocks = [self._staged.blocks[index] for index in self.loaded.blocks]
            windows = [calls[index].options["attention_mask"].window for index in self.loaded.blocks]
            self._fused = self._backend.fuse_blocks(blocks, self.loaded.linears, windows, self.cache.layers)

    def run(
        self,
        spans: list[SequenceSpan],
        hidden: Tensor,
        all_reducer: AllReducer,
        wrap_attention: WrapAttention | None = None,
    ) -> Tensor:
        """From the first block's input to the last block's output. `hidden` may be overwritten."""
        batch = ForwardBatch(spans, self._config.shared_attention, self._config.top_pages or 0)
        window = self.loaded.window
        fused = self._fused
        if wrap_attention or any(span.adapter for span in spans):
            fused = None
        if fused and not (self._plan.tp > 1 or window.is_streaming or self._is_ladder):
            return fused.forward(batch, *self._cos_and_sin(batch), hidden.contiguous())
        if self._is_ladder and self._plan.tp > 1 and self._plan.overlap != "ladder":
            fused = None  # Only the model's own code has Ladder residuals with a blocking all-reduce.

        if self._plan.overlap == "halves" and batch.num_tokens >= 2 * MIN_SPLIT_TOKENS:
            parts = batch.halves()
            turns: Sequence[Turn] = self._two_batch_overlap.turns
        else:
            parts = [batch]
            turns = [Turn()]
        inputs = hidden.split([part.num_tokens for part in parts], dim=1)
        jobs = []
        for part, turn, x in zip(parts, turns, inputs, strict=True):
            calls = [] if fused else self._block_calls(part, wrap_attention)
            comm = RegionComm(all_reducer.sum, torch.float32, turn)
            activations = StageActivations(x, calls, blocks=self.loaded.blocks, comm=comm)
            jobs.append((part, self._decoder_stack(fused, part), activations))
        hooks = BlockHooks(len(jobs), window.enter, window.leave)

        def forward(job: tuple[ForwardBatch, DecoderStack, StageActivations]) -> None:
            part, stack, activations = job
            current_adapter_tokens.set(tokens_by_adapter(part, self.cache.device))
            stack.forward(hooks, activations)

        self._two_batch_overlap.run(forward, jobs)
        return torch.cat([activations.value for _, _, activations in jobs], dim=1)

    def _decoder_stack(self, fused: FusedBlocks | None, batch: ForwardBatch) -> DecoderStack:
        if not fused:
            return LadderStack(self._staged) if self._plan.overlap == "ladder" else DecoderStack(self._staged)
        prepared = fused.prepare(batch, *self._cos_and_sin(batch))
        if self._is_ladder:
            return _FusedLadderStack(self._staged, fused, prepared)
        return _FusedStack(self._staged, fused, prepared, self.loaded.blocks[0], is_tensor_parallel=self._plan.tp > 1)

    def _add_all_reduces(self) -> None:
        for region in self.loaded.regions:
            if self._plan.overlap == "tiles" and is_linear(region.exit):
                region.exit.forward = partial(_forward_in_tiles, region.exit.forward)
            else:
                add_region_hooks(region.entry, region.exit)

    def _trial_run(self) -> None:
        """It gives the KV cache its layers, and finds weights that were not loaded."""
        first_block = self.loaded.blocks[0]
        embedded, _ = self._staged.enter(packing_of([0, 1], [], self.cache.device))
        width = self._plan.traits.widths[first_block - 1] if first_block else embedded.shape[-1]
        if not self.run([SequenceSpan(0, 2, [0])], embedded.new_ones(1, 2, width), SingleRank()).isfinite().all():
            if self._backend.dtype == torch.float16:
                raise Float16Overflow
            raise UserError(
                "The model gives NaN or infinity. Its weights are damaged, or it reads them in its own way."
            )

    def _block_calls(self, batch: ForwardBatch, wrap_attention: WrapAttention | None = None) -> list[BlockCall]:
        attend: Callable[..., Tensor] = self._backend.paged_attention(batch, self.cache.layer)
        if wrap_attention:
            attend = wrap_attention(attend)
        _, calls = self._staged.enter(packing_of(batch.positions, [], self.cache.device, attend))
        return calls

    def _cos_and_sin(self, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        assert self._host_rotary
        return self._host_rotary(torch.empty(0), torch.tensor([batch.positions]))


def _rotary_on_host(model: Any) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Dynamic RoPE and LongRoPE branch on the positions. On a GPU that takes a host sync, which no graph can hold."""
    rotary = model.base_model.rotary_emb
    return type(rotary)(rotary.config)


def _forward_in_tiles(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Each tile of a row-parallel matmul is all-reduced while the next is computed (T3)."""
    num_tiles = 1 if current_adapter_tokens.get({}) else min(max(x.shape[-2] // MIN_SPLIT_TOKENS, 1), _MAX_TILES)
    totals = [current_comm.get().start_sum(forward(tile).float()) for tile in x.tensor_split(num_tiles, -2)]
    return torch.cat([total() for total in totals], -2)


class _FusedStack(DecoderStack):
    """Runs the backend's fused blocks in place of the model's, on the one batch that was `prepared`."""

    def __init__(
        self, staged: StagedModel, fused: FusedBlocks, prepared: Any, first_block: int, is_tensor_parallel: bool
    ) -> None:
        super().__init__(staged)
        self._fused = fused
        self._prepared = prepared
        self._first_block = first_block
        self._is_tensor_parallel = is_tensor_parallel

    def _block(self, activations: Activations, index: int, x: Tensor) -> Tensor:
        block = index - self._first_block
        if not self._is_tensor_parallel:
            return self._fused.run(block, 1, self._prepared, x.contiguous())
        for sublayer in range(2):
            current_comm.get().turn.acquire()
            x = x + self._fused.sublayer(block, sublayer, self._prepared, x)
        return x


class _FusedLadderStack(LadderStack):
    def __init__(self, staged: StagedModel, fused: FusedBlocks, prepared: Any) -> None:
        super().__init__(staged)
        self._fused = fused
        self._prepared = prepared

    def _sublayer(self, activations: StageActivations, index: int, position: int, x: Tensor) -> Tensor:
        return self._fused.sublayer(index - activations.blocks[0], position, self._prepared, x)
