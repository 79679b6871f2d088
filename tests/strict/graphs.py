"""CUDA graphs. Capture records launches and runs none. Replay runs them on the same memory, with the same scalars."""

import itertools
import weakref
from collections import defaultdict
from contextlib import contextmanager
from functools import cache

import torch

from strict import memory, streams, threads
from strict.counts import count_graph_launch

_NAN_BYTE = 255

_pool_ids = itertools.count(1)
_graphs_by_pool = defaultdict(weakref.WeakSet)
_capture_order = itertools.count()


def graph_pool_handle():
    return 0, next(_pool_ids)


class CUDAGraph:
    def __init__(self, keep_graph=False):
        self.reset()

    def reset(self):
        self._launches = []
        self._accesses = {}
        """For each allocation and span that the graph touches: its address, and the name of a kernel that does."""
        self._allocations = weakref.WeakSet()
        self._streams = []
        self._pool = None
        self._order = None

    def pool(self):
        return self._pool

    def capture_begin(self, pool=None, capture_error_mode="global"):
        stream = streams.current_stream()
        if self._pool is not None:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        if stream is streams.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._pool = pool or graph_pool_handle()
        self._order = next(_capture_order)
        self._index = stream.device_index
        self._thread = threads.thread_state().thread
        self._is_global = capture_error_mode == "global"
        _graphs_by_pool[self._pool].add(self)
        streams.captures.append(self)
        self.join(stream)

    def capture_end(self):
        streams.captures.remove(self)
        for stream in self._streams:
            stream.capture = None

    def replay(self):
        if self._pool is None or self in streams.captures:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        stream = streams.stream_for_op(self._index)
        count_graph_launch()
        with memory.on_host():
            stream.launch("a graph", self._run, self._live_accesses(), num_launches=0)

    def join(self, stream):
        """Capture this stream too."""
        stream.capture = self
        self._streams.append(stream)

    def forbids_syncs_here(self):
        return self._is_global or threads.thread_state().thread is self._thread

    def adopt(self, allocation):
        """Take an allocation that is made during capture into the graph's pool, and return the pool."""
        self._allocations.add(allocation)
        return self._pool

    def record(self, name, run, accesses):
        self._launches.append(run)
        for allocation, span in accesses:
            # Memory in a pool stays the graph's to use after its tensor is gone.
            address = None if allocation.pool else allocation.address
            self._accesses[weakref.ref(allocation), span] = address, name

    def _live_accesses(self):
        accesses = []
        for (reference, span), (address, name) in self._accesses.items():
            allocation = reference()
            if address and (allocation is None or allocation.address != address):
                raise RuntimeError(f"A stale pointer: the graph's {name} uses a tensor that was freed after capture.")
            if allocation is not None:
                accesses.append((allocation, span))
        return accesses

    def _run(self):
        # Graphs that were captured later may keep their outputs where this one keeps its temporaries.
        for later in _graphs_by_pool[self._pool]:
            if later._pool == self._pool and later._order > self._order:
                later._poison_outputs()
        for run in self._launches:
            run()

    def _poison_outputs(self):
        for allocation in self._allocations:
            if allocation.has_memory:
                torch.empty(0, dtype=torch.uint8, device="cpu").set_(allocation.host).fill_(_NAN_BYTE)


@cache
def _default_capture_stream(index):
    return streams.Stream(index)


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    streams.synchronize()
    memory.empty_caches()
    with stream or _default_capture_stream(threads.device_index()):
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()
