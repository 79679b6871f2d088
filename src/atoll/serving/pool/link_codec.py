"""`--pool-codec`: chooses the format of each step's activations, and packs them."""

from collections import deque

import torch
from torch import Tensor

from atoll.codecs.activations import ActivationFormat, choose_format, decode_activations, encode_activations
from atoll.config.pool import PoolCodec
from atoll.serving.pool.messages import MeasuredLink, PipelineStep

_MIN_STEP_S = 0.05
"""A step may always spend about this long on a link, so a fast stage on a fair link stays exact."""
_MIN_TIMED_BYTES = 64 << 10
"""The time of a smaller transfer says more about the machines than about the bandwidth."""
_NUM_TIMINGS = 3


def pack(hidden: Tensor, activation_format: ActivationFormat) -> bytes:
    """`hidden` is (tokens, channels)."""
    return encode_activations(hidden.to("cpu", torch.float32), activation_format).numpy().tobytes()


def unpack(step: PipelineStep) -> Tensor:
    return decode_activations(torch.frombuffer(bytearray(step.payload), dtype=torch.uint8), step.size)


class FormatChooser:
    """`auto` takes the most exact format whose transfer keeps up with the stage that computes it."""

    def __init__(self, codec: PoolCodec, link: MeasuredLink) -> None:
        self._codec = codec
        self._round_trip_s = link.round_trip_s
        self._bandwidths = deque([link.bytes_per_s], _NUM_TIMINGS)
        self._current: dict[bool, ActivationFormat] = {}
        """For steps with prefill, and for those without, which give the link far less to carry."""

    def choose(self, num_values: int, compute_s: float, has_prefill: bool) -> ActivationFormat:
        if self._codec != "auto":
            return self._codec
        values_per_s = num_values / max(compute_s, self._round_trip_s, _MIN_STEP_S)
        chosen = choose_format(max(self._bandwidths), values_per_s, self._current.get(has_prefill))
        self._current[has_prefill] = chosen
        return chosen

    def record_transfer(self, num_bytes: int, seconds: float) -> None:
        """For a step that had the links to itself: what it carried over all hops, and its time on them."""
        if num_bytes >= _MIN_TIMED_BYTES:
            self._bandwidths.append(num_bytes / max(seconds - self._round_trip_s, seconds / 10, 1e-6))
