"""Copies between a GPU and pinned host memory, for gloo to carry the GPU's tensors. None of them blocks the host."""

import torch
from torch import Tensor

from atoll.core.device import device_module
from atoll.net.collectives.device_waiter import IsDone


def pinned_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)


class HostStaging:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._cuda = device_module(device)
        self._stream = self._cuda.Stream(device)

    def snapshot(self, tensor: Tensor) -> tuple[Tensor, IsDone]:
        """Start a copy on the current stream, so `tensor` may be changed at once."""
        staged = pinned_like(tensor).copy_(tensor, non_blocking=True)
        return staged, self._cuda.current_stream(self._device).record_event().query

    def download(self, tensor: Tensor) -> tuple[Tensor, IsDone]:
        """Start a copy that overlaps the kernels which follow. `tensor` must be left alone until it is done."""
        self._stream.wait_stream(self._cuda.current_stream(self._device))
        tensor.record_stream(self._stream)
        with self._cuda.stream(self._stream):
            return self.snapshot(tensor)

    def close(self) -> None:
        """After this, the tensors of unfinished downloads may be changed too."""
        self._stream.synchronize()
