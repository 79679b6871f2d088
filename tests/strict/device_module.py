"""`torch.strict`, which has what atoll uses of `torch.cuda` or of `torch.mps`, and what `torch.accelerator` calls."""

import uuid
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

from strict import generators, graphs, memory, pinned, streams, threads
from strict.settings import NAME, settings

_SYNC_DEBUG_MODES = ("default", "warn", "error")


def _usage(device=None):
    return memory.usage[threads.device_index(device)]


def _memory_info(device=None):
    threads.initialize()
    capacity = settings().capacity
    return max(0, capacity - _usage(device).reserved), capacity


def _memory_stats(device=None):
    usage = _usage(device)
    return {
        "allocated_bytes": {"all": {"current": usage.allocated, "peak": usage.peak_allocated}},
        "reserved_bytes": {"all": {"current": usage.reserved, "peak": usage.peak_reserved}},
    }


def _properties(device=None):
    threads.initialize()
    major, minor = settings().capability
    shared_kib = {(9, 0): 227, (8, 0): 163}.get((major, minor), 99 if major >= 8 else 64)
    return SimpleNamespace(
        name=f"Strict sm_{major}{minor}",
        major=major,
        minor=minor,
        total_memory=settings().capacity,
        multi_processor_count=132 if major >= 9 else 108,
        max_threads_per_multi_processor=2048,
        warp_size=32,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=shared_kib * 1024,
        L2_cache_size=40 * 2**20,
        is_integrated=0,
        uuid=uuid.uuid5(uuid.NAMESPACE_OID, f"{settings().machine}/{threads.device_index(device)}"),
    )


def _capability(device=None):
    properties = _properties(device)
    return properties.major, properties.minor


@contextmanager
def _on_device(device):
    previous = threads.exchange_device(device)
    try:
        yield
    finally:
        threads.exchange_device(previous)


def _set_sync_debug_mode(mode):
    streams.sync_debug_mode = _SYNC_DEBUG_MODES[mode] if isinstance(mode, int) else mode


def _autocast_dtypes():
    if settings().kind == "cuda" and not settings().is_ampere_or_newer:
        return [torch.float16]
    return [torch.float16, torch.bfloat16]


_COMMON = {
    "is_available": lambda: True,
    "is_initialized": threads.is_initialized,
    "_is_in_bad_fork": threads.is_in_bad_fork,
    "device_count": lambda: settings().num_devices,
    "current_device": threads.device_index,
    "device": _on_device,
    "synchronize": streams.synchronize,
    "empty_cache": memory.empty_caches,
    "manual_seed": lambda seed: generators.default_generator().manual_seed(seed),
    "manual_seed_all": generators.manual_seed_all,
    "get_rng_state": lambda device=None: generators.default_generator(device).get_state(),
    "set_rng_state": lambda state, device=None: generators.default_generator(device).set_state(state),
    "get_amp_supported_dtype": _autocast_dtypes,
    "Event": streams.Event,
}
_CUDA = {
    "set_device": threads.exchange_device,
    "get_device_properties": _properties,
    "get_device_capability": _capability,
    "get_device_name": lambda device=None: _properties(device).name,
    "is_bf16_supported": lambda including_emulation=True: including_emulation or settings().is_ampere_or_newer,
    "mem_get_info": _memory_info,
    "memory_allocated": lambda device=None: _usage(device).allocated,
    "memory_reserved": lambda device=None: _usage(device).reserved,
    "max_memory_allocated": lambda device=None: _usage(device).peak_allocated,
    "max_memory_reserved": lambda device=None: _usage(device).peak_reserved,
    "reset_peak_memory_stats": lambda device=None: _usage(device).reset_peaks(),
    "cudart": lambda: pinned.Runtime,
    "Stream": streams.Stream,
    "stream": lambda stream: stream or nullcontext(),
    "set_stream": streams.set_stream,
    "current_stream": streams.current_stream,
    "default_stream": streams.default_stream,
    "set_sync_debug_mode": _set_sync_debug_mode,
    "get_sync_debug_mode": lambda: _SYNC_DEBUG_MODES.index(streams.sync_debug_mode),
    "CUDAGraph": graphs.CUDAGraph,
    "graph": graphs.graph,
    "graph_pool_handle": graphs.graph_pool_handle,
    "is_current_stream_capturing": lambda: streams.current_stream().is_capturing(),
}
_MPS = {
    "recommended_max_memory": lambda: settings().capacity,
    "current_allocated_memory": lambda: _usage().allocated,
    "driver_allocated_memory": lambda: _usage().reserved,
}
_ATTRIBUTES = {"cuda": _COMMON | _CUDA, "mps": _COMMON | _MPS}


class DeviceModule:
    @property
    def kind(self):
        return settings().kind

    @property
    def _initialized(self):
        return threads.is_initialized()

    def __getattr__(self, name):
        if name not in _ATTRIBUTES[self.kind]:
            raise AttributeError(f"torch.{NAME} has no attribute {name!r} under the rules of {self.kind}")
        return _ATTRIBUTES[self.kind][name]


def _not_on_mps(function):
    """In torch 2.11, the allocator of MPS does not have the interface that `torch.accelerator` calls."""

    def call(*args):
        if settings().kind == "mps":
            raise RuntimeError("Allocator for mps is not a DeviceAllocator.")
        return function(*args)

    return call


def install():
    bindings = {
        "getDeviceIndex": threads.device_index,
        "setDeviceIndex": threads.exchange_device,
        "exchangeDevice": threads.exchange_device,
        "maybeExchangeDevice": threads.exchange_device,
        "getStream": streams.current_stream,
        "setStream": streams.set_stream,
        "synchronizeDevice": streams.synchronize,
        "emptyHostCache": lambda: None,
        "isAllocatorInitialized": _not_on_mps(lambda: True),
        "emptyCache": _not_on_mps(memory.empty_caches),
        "getMemoryInfo": _not_on_mps(_memory_info),
        "getDeviceStats": _not_on_mps(_memory_stats),
        "resetPeakStats": _not_on_mps(_CUDA["reset_peak_memory_stats"]),
    }
    for name, function in bindings.items():
        setattr(torch._C, f"_accelerator_{name}", function)
    torch.Stream = streams.Stream
    torch.Event = streams.Event
    torch.Generator = generators.Generator
    torch.Tensor.record_stream = streams.record_stream
    torch.backends.mps.get_name = lambda: "Apple M3"
