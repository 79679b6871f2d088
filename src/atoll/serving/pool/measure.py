"""Measures what a machine brings to a pool: its memory, its speed and its link to the server."""

import math
import time

import torch

from atoll.config.serve import EngineConfig
from atoll.kernels.base import Backend, WeightFormat
from atoll.net.link_timing import grow_transfer, without_latency
from atoll.serving.pool.messages import Echo, MachineReport, MeasuredLink, PoolOffer
from atoll.serving.runner.budget import available_bytes
from atoll.serving.runner.stored_weight import StoredWeight
from atoll.serving.workers.channel import WorkerChannel

_MATRIX_SIZES = range(256, 4096 + 1, 256)
_NUM_TOKENS = 4
_NUM_TRIALS = 8
_NUM_PINGS = 3
_FIRST_ECHO_BYTES = 16 << 10
_MAX_ECHO_BYTES = 4 << 20
_LONG_ECHO_S = 0.3


def measure_machine(config: EngineConfig, backend: Backend, offer: PoolOffer) -> MachineReport:
    """Call it while no stage is loaded."""
    weight_format = WeightFormat(is_int8=config.quantize == "int8", is_updated=False)
    stored_dtype = getattr(torch, offer.stored_dtype or "bfloat16", None)
    if not isinstance(stored_dtype, torch.dtype):
        stored_dtype = torch.float32
    bytes_per_weight = backend.bytes_per_weight(stored_dtype, weight_format) if offer.stored_dtype else 1.0
    memory_bytes = available_bytes(config, backend)
    weights_per_s = _matmul_speed(backend, stored_dtype, weight_format, offer.num_block_weights)
    return MachineReport(memory_bytes, bytes_per_weight, weights_per_s)


def measure_link(channel: WorkerChannel) -> MeasuredLink:
    """On the server. The bandwidth is the harmonic mean of both directions, since activations take both."""

    def time_echo(num_bytes: int) -> float:
        began = time.perf_counter()
        channel.send(Echo(bytes(num_bytes)))
        channel.expect(Echo)
        return time.perf_counter() - began

    round_trip_s = min(time_echo(0) for _ in range(_NUM_PINGS))
    num_bytes, seconds = grow_transfer(time_echo, _FIRST_ECHO_BYTES, _MAX_ECHO_BYTES, _LONG_ECHO_S + round_trip_s)
    seconds = min(seconds, time_echo(num_bytes))  # TCP's window has grown by now.
    return MeasuredLink(round_trip_s, 2 * num_bytes / without_latency(seconds, round_trip_s))


@torch.no_grad()
def _matmul_speed(backend: Backend, stored_dtype: torch.dtype, weight_format: WeightFormat, num_weights: int) -> float:
    """Weights a second, on a square matrix of about a block's size."""
    size = min(_MATRIX_SIZES, key=lambda size: abs(size * size - num_weights))
    stored = StoredWeight(torch.ones(1, size, dtype=stored_dtype).expand(size, size))
    linear = backend.inference_linear(stored, None, weight_format, backend.zeros)
    tokens = torch.ones(_NUM_TOKENS, size, device=backend.device)
    best_s = math.inf
    for _ in range(_NUM_TRIALS):
        began = time.perf_counter()
        linear.matmul(tokens)[0, 0].item()
        best_s = min(best_s, time.perf_counter() - began)
    return size * size / max(best_s, 1e-7)
