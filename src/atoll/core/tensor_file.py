"""Safetensors files, read and written piece by piece. The library writes all at once, and keeps what it has read."""

import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from atoll.core import mapped

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.bool: "BOOL",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
}
_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()} | {"F8_E4M3": torch.float8_e4m3fn}
WRITABLE_DTYPES = frozenset(_DTYPE_NAMES)
_MAX_DIMENSIONS = 32


def open_tensors(path: Path) -> dict[str, Tensor]:
    """Mapped tensors, which outlive the file's name. A malformed file raises `SafetensorError`."""
    # The library checks the header, and that the tensors fill the rest of the file exactly.
    # For torch it would also map the file in a way that fails if that is larger than the machine's memory.
    with safe_open(path, "np") as checked, path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = msgspec.json.decode(file.read(header_size))
        data = mapped.file_bytes(path, file.tell())
        tensors = {}
        for name in checked.offset_keys():
            _check_shape(name, header[name]["shape"])
            start, stop = header[name]["data_offsets"]
            dtype = _DTYPES.get(header[name]["dtype"])
            if dtype is None or start % dtype.itemsize:
                with safe_open(path, "pt") as library:
                    tensors[name] = library.get_tensor(name)
            else:
                tensors[name] = data[start:stop].view(dtype).view(header[name]["shape"])
    return tensors


def _check_shape(name: str, shape: list[int]) -> None:
    """The library allows any sizes beside a zero, although torch cannot compute their strides."""
    if len(shape) > _MAX_DIMENSIONS or math.prod(max(size, 1) for size in shape) >= 2**56:
        raise SafetensorError(f"the shape of {name[:200]!r} is too large")


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> None:
    with path.open("wb") as file:
        for block in file_content(tensors, metadata):
            for (chunk,) in mapped.chunks(block):
                file.write(chunk.numpy().data)


def stream_tensors(
    path: Path, like: Mapping[str, Tensor], pieces_of: Callable[[str], Iterable[Tensor]], metadata: Mapping[str, str]
) -> None:
    """`write_tensors`, for tensors that are made piece by piece as they are written. `like` may have meta tensors."""
    header, names = _header(like, metadata)
    with path.open("wb") as file:
        file.write(header)
        for name in names:
            num_bytes = sum(file.write(_flat_bytes(piece).numpy().data) for piece in pieces_of(name))
            assert num_bytes == like[name].nbytes


def file_content(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> list[Tensor]:
    """The bytes of a file, as views of the tensors where it can."""
    header, names = _header(tensors, metadata)
    blocks = [_flat_bytes(tensors[name]) for name in names if tensors[name].numel()]
    return [torch.frombuffer(bytearray(header), dtype=torch.uint8), *blocks]


def _flat_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def _header(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None) -> tuple[bytes, list[str]]:
    """The start of a file, and the order of its tensors."""
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    offset = 0
    # Wide types go first, so that each tensor is aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)
    for name in names:
        tensor = tensors[name]
        span = [offset, offset + tensor.nbytes]
        offset += tensor.nbytes
        header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, names
