"""CUDA graphs of a stage's blocks, so that a decode step is one launch. Each is captured when it is first needed."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from atoll.core.device import device_module
from atoll.kernels.cuda.checks import KernelChecks
from atoll.kernels.cuda.serving.attention_plan import AttentionPlanner
from atoll.kernels.cuda.serving.metadata import NO_SLOT, DeviceMetadata, PassMetadata

MAX_TOKENS = 512
_TOKEN_MULTIPLE = 16
_METADATA_WORDS = 1 << 20
"""Enough for the page tables of about 15 million tokens. A batch that reads more gains nothing from a graph."""
_FEW_ITEMS_PER_TOKEN = 4

RunBlocks = Callable[[DeviceMetadata, Tensor], object]
"""Runs the blocks on a hidden state, in place, with no host sync."""

_capture_numbers = count()


class _GraphSize(NamedTuple):
    num_tokens: int
    num_items: int
    """Attention's work items. Short sequences have a graph of their own, which starts few idle programs."""


class _Buffers:
    """What a stage's graphs share: their inputs and output, and the pool of their temporaries."""

    def __init__(self, width: int, device: torch.device) -> None:
        module = device_module(device)
        self.metadata = torch.zeros(_METADATA_WORDS, dtype=torch.int32, device=device)
        self.hidden = torch.zeros(MAX_TOKENS, width, device=device)
        self.stream = module.Stream(device)
        # No result stays in the pool, so the graphs may be replayed in any order.
        self.pool = module.graph_pool_handle()
        self.graphs: dict[_GraphSize, Any] = {}

    def load(self, metadata: PassMetadata, hidden: Tensor) -> None:
        # torch's pinned allocator hands this block out again only when the copy is done.
        packed = metadata.pack(pin_memory=True)
        self.metadata[: len(packed)].copy_(packed, non_blocking=True)
        self.hidden[: len(hidden)].copy_(hidden)


class DecodeGraphs:
    """A batch is padded to a graph's size. Padding stores no keys and attends to none, and its output is not read."""

    def __init__(
        self, planner: AttentionPlanner, weights: Sequence[Tensor], device: torch.device, checks: KernelChecks
    ) -> None:
        """A graph holds addresses, so all are captured again if one of the `weights` moves."""
        self._planner = planner
        self._weights = weights
        self._device = device
        self._checks = checks
        self._addresses: list[int] = []
        self._buffers: _Buffers | None = None
        self._has_failed = False

    def run(self, run_blocks: RunBlocks, metadata: PassMetadata, hidden: Tensor) -> Tensor | None:
        """The blocks' output, or None if this batch must run without a graph. `hidden` is left as it is."""
        rows = hidden.flatten(0, -2)
        if self._has_failed or len(rows) > MAX_TOKENS:
            return None
        size = self._size_for(metadata)
        metadata = metadata.pad(self._planner, *size)
        if metadata.num_words > _METADATA_WORDS:
            return None
        buffers = self._current_buffers(rows.shape[1])
        if size in buffers.graphs:
            buffers.load(metadata, rows)
            buffers.graphs[size].replay()
        elif not self._first_run(run_blocks, buffers, size, metadata, rows):
            # Destroying one graph frees cuBLAS's workspace for its stream, which the others would still write to.
            self._has_failed = True
            self._buffers = None
            return None
        # A pipeline may still be sending this output when the next batch overwrites the buffer.
        return buffers.hidden[: len(rows)].clone().view(hidden.shape)

    def _size_for(self, metadata: PassMetadata) -> _GraphSize:
        num_tokens = len(metadata.positions)
        multiple = min(1 << (num_tokens - 1).bit_length(), _TOKEN_MULTIPLE)
        num_tokens += -num_tokens % multiple
        most = self._planner.max_items(num_tokens)
        few = min(_FEW_ITEMS_PER_TOKEN * num_tokens, most)
        has_few = all(plan.num_items <= few for plan in metadata.plans.values())
        return _GraphSize(num_tokens, few if has_few else most)

    def _current_buffers(self, width: int) -> _Buffers:
        addresses = [weight.data_ptr() for weight in self._weights]
        if self._buffers is None or addresses != self._addresses:
            self._addresses = addresses
            self._buffers = _Buffers(width, self._device)
        return self._buffers

    def _first_run(
        self, run_blocks: RunBlocks, buffers: _Buffers, size: _GraphSize, metadata: PassMetadata, rows: Tensor
    ) -> bool:
        """Captures a graph, and returns whether it agrees with the eager pass, whose output is left in the buffer.

        The capture sees only padding, so a graph that has kept anything of that batch fails the comparison.
        """
        check = "decode_graph", next(_capture_numbers), self._planner.shape.dtype
        views = metadata.views(buffers.metadata)
        run = partial(run_blocks, views, buffers.hidden[: size.num_tokens])
        buffers.metadata.zero_()
        views.slots.fill_(NO_SLOT)

        def output_of(launch: Callable[[], object]) -> Tensor:
            buffers.load(metadata, rows)
            launch()
            return buffers.hidden[: len(rows)].nan_to_num(0.0, 0.0, 0.0)  # A request's NaN is no fault of the graph's.

        try:
            graph = self._capture(run, buffers)
            # The eager pass goes last, so that the keys and values in the KV cache are its own.
            if self._checks.passes(*check, lambda: [(output_of(graph.replay), output_of(run))]):
                buffers.graphs[size] = graph
        except Exception as error:  # Also a lack of memory, since the batch may still fit without a graph.
            self._checks.reject(*check, error)
        return size in buffers.graphs

    def _capture(self, run: Callable[[], object], buffers: _Buffers) -> Any:
        module = device_module(self._device)
        graph = module.CUDAGraph()
        main_stream = module.current_stream(self._device)
        buffers.stream.wait_stream(main_stream)
        try:
            # `module.graph` would leave its stream current after a capture that fails.
            with module.stream(buffers.stream):
                run()  # Triton's compiling and cuBLAS's set-up for this stream cannot be captured.
                # In the default mode, another thread's allocation or copy would end the capture with an error.
                with module.graph(graph, pool=buffers.pool, stream=buffers.stream, capture_error_mode="thread_local"):
                    run()
        finally:
            main_stream.wait_stream(buffers.stream)
        return graph


def graph_bytes(width: int, widest: int) -> int:
    """The buffers, and the pool, where one sublayer's temporaries are alive at a time."""
    return 4 * (_METADATA_WORDS + MAX_TOKENS * (4 * width + 3 * widest))
