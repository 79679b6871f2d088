"""Moves the values of a whole batch between the host and the device, with a host sync only in `download`."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from atoll.core.device import upload


def to_device_of(like: Tensor, values: Any, dtype: type[np.generic]) -> Tensor:
    """`values` is an array or a nested list."""
    return upload(torch.from_numpy(np.asarray(values, dtype)), like.device)


def take_rows(matrix: Tensor, rows: Collection[int]) -> Tensor:
    """`rows` ascend. The result is a view if they are consecutive."""
    first = min(rows)
    if max(rows) - first + 1 == len(rows):
        return matrix[first : first + len(rows)]
    return matrix.index_select(0, to_device_of(matrix, list(rows), np.int64))


def download(tensors: Mapping[str, Tensor]) -> dict[str, list[Any]]:
    """All in one copy. They travel as fp32, which holds token ids exactly."""
    if all(tensor.is_cpu for tensor in tensors.values()):
        return {name: tensor.tolist() for name, tensor in tensors.items()}
    joined = torch.cat([tensor.flatten().float() for tensor in tensors.values()]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors.values()])
    return {
        name: part.view(tensor.shape).to(tensor.dtype).tolist()
        for (name, tensor), part in zip(tensors.items(), parts, strict=True)
    }
