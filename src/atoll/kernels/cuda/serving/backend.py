"""The backend for serving on NVIDIA GPUs."""

from atoll.kernels.cuda.backend import CudaBackend


class CudaServingBackend(CudaBackend):
    pass
