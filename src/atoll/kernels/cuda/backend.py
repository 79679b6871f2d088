"""The backend for training on NVIDIA GPUs."""

import torch

from atoll.kernels.cuda.checks import KernelChecks
from atoll.kernels.reference.backend import ReferenceBackend


class CudaBackend(ReferenceBackend):
    def __init__(self, device: torch.device, dtype: torch.dtype, checks: KernelChecks) -> None:
        super().__init__(device, dtype)
        self.checks = checks
