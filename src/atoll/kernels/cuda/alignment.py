"""Fast kernels read 16 bytes at a time. These functions copy a tensor that does not allow it, which is rare."""

import torch
from torch import Tensor

ALIGNMENT_BYTES = 16


def dense(x: Tensor) -> Tensor:
    """Contiguous and aligned. Triton would compile another binary, which no trial has run, for an unaligned pointer."""
    if x.is_contiguous() and x.data_ptr() % ALIGNMENT_BYTES == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def with_aligned_rows(x: Tensor) -> Tensor:
    """Only the last dimension need be contiguous, so a slice of a wider tensor is not copied."""
    *outer_strides, last_stride = x.stride()
    offsets = [x.data_ptr(), *(stride * x.itemsize for stride in outer_strides)]
    if last_stride == 1 and not any(offset % ALIGNMENT_BYTES for offset in offsets):
        return x
    return x.clone(memory_format=torch.contiguous_format)
