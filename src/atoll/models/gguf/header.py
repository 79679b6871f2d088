"""The header of a GGUF file: metadata, and where each tensor lies.

The gguf package's reader takes seconds on a vocabulary and trusts the header's counts, and its writer needs each tensor
whole. So only its constants are used.
"""

import math
import mmap
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from atoll.models.gguf.locate import MAGIC
from atoll.models.gguf.tensors import TensorInfo, row_bytes

ALIGNMENT = 32
_VERSION = 3
_MAX_HEADER_BYTES = 256 << 20
_MAX_ENTRIES = 1 << 16
_MAX_STRINGS = 1 << 22
_MAX_DIMENSIONS = 4
_NUMBERS: dict[int, np.dtype[Any]] = {
    GGUFValueType[name]: np.dtype(name.lower()).newbyteorder("<")
    for name in ("UINT8", "INT8", "UINT16", "INT16", "UINT32", "INT32", "UINT64", "INT64", "FLOAT32", "FLOAT64", "BOOL")
}
_LENGTH = struct.Struct("<Q")
_T = TypeVar("_T")


class Metadata(dict[str, Any]):
    """Values are numbers, strings, lists of strings, and numpy arrays of numbers."""

    def optional(self, key: str, kind: type[_T]) -> _T | None:
        value: Any = self.get(key)
        if kind is float and type(value) is int:
            value = float(value)
        if value is not None and (type(value) is not kind or (isinstance(value, float) and not math.isfinite(value))):
            raise ValueError(f"its {key} is {str(value)[:60]!r}, which is not a valid {kind.__name__}")
        return value

    def required(self, key: str, kind: type[_T]) -> _T:
        value = self.optional(key, kind)
        if value is None:
            raise ValueError(f"it lacks the key {key}")
        return value

    def or_default(self, key: str, default: _T) -> _T:
        value = self.optional(key, type(default))
        return default if value is None else value


@dataclass(frozen=True)
class GgufHeader:
    metadata: Metadata
    tensors: dict[str, TensorInfo]


def read_header(path: Path, file_number: int = 0) -> GgufHeader:
    """Raises `ValueError`, with the problem, unless every tensor lies whole and by itself in the file."""
    with path.open("rb") as file:
        _check_start(file.read(8))
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            cursor = _Cursor(content)
            num_tensors = cursor.count("tensors", _MAX_ENTRIES)
            metadata = Metadata()
            for _ in range(cursor.count("metadata keys", _MAX_ENTRIES)):
                key = cursor.string()
                if key in metadata:
                    raise ValueError(f"it has the key {key[:80]!r} twice")
                metadata[key] = cursor.value()
            entries = [cursor.tensor_entry() for _ in range(num_tensors)]
            file_size = len(content)
    alignment = metadata.or_default("general.alignment", ALIGNMENT)
    if alignment < 4 or alignment.bit_count() != 1:
        raise ValueError(f"its alignment is {alignment}, which is no power of two from 4 up")
    start = cursor.position + -cursor.position % alignment
    tensors: dict[str, TensorInfo] = {}
    for name, shape, type_number, offset in entries:
        if name in tensors:
            raise ValueError(f"it has the tensor {name!r} twice")
        if offset % alignment:
            raise ValueError(f"the tensor {name!r} is not aligned to {alignment} bytes, so the file is damaged")
        tensors[name] = TensorInfo(_type_name(name, type_number, shape), shape, start + offset, file_number)
    _check_extents(tensors, file_size)
    return GgufHeader(metadata, tensors)


def _check_start(start: bytes) -> None:
    if start.startswith(b"version "):
        raise ValueError("it is a Git LFS pointer, not the model. Fetch the model with `git lfs pull`")
    if not start.startswith(MAGIC) or len(start) < 8:
        raise ValueError("it does not start as a GGUF file does. Download or convert it again")
    version = int.from_bytes(start[4:], "little")
    if version and not version & 0xFFFF:
        raise ValueError("it is big-endian. Convert it with `gguf-convert-endian FILE little`")
    if version not in (2, _VERSION):
        raise ValueError(f"it has GGUF version {version}, and atoll reads versions 2 and 3")


def _type_name(name: str, number: int, shape: tuple[int, ...]) -> str:
    try:
        type_name = GGMLQuantizationType(number).name
    except ValueError:
        type_name = f"number {number}"
    try:
        row_bytes(type_name, shape[-1])
    except KeyError:
        raise ValueError(
            f"the tensor {name!r} has the type {type_name}, which atoll cannot decode. "
            "Use another quantization of the model, such as Q4_K_M"
        ) from None
    return type_name


def _check_extents(tensors: Mapping[str, TensorInfo], file_size: int) -> None:
    in_order = sorted(tensors, key=lambda name: tensors[name].offset)
    for first, second in pairwise(in_order):
        if tensors[first].offset + tensors[first].num_bytes > tensors[second].offset:
            raise ValueError(f"the tensors {first!r} and {second!r} overlap, so the file is damaged")
    needed = max((info.offset + info.num_bytes for info in tensors.values()), default=0)
    if needed > file_size:
        raise ValueError(f"it is truncated: it has {file_size:,} bytes, and needs {needed:,}. Download it again")


class _Cursor:
    def __init__(self, content: mmap.mmap) -> None:
        self._content = content
        self._end = min(len(content), _MAX_HEADER_BYTES)
        self._strings_left = _MAX_STRINGS
        self.position = 8

    def take(self, num_bytes: int) -> bytes:
        start = self.position
        self.position += num_bytes
        if self.position > self._end:
            raise ValueError("its header is truncated or damaged. Download it again")
        return self._content[start : self.position]

    def integer(self, num_bytes: int) -> int:
        return int.from_bytes(self.take(num_bytes), "little")

    def count(self, what: str, limit: int) -> int:
        count = self.integer(8)
        if count > limit:
            raise ValueError(f"it claims to have {count:,} {what}, so it is damaged")
        return count

    def string(self) -> str:
        return self.take(_LENGTH.unpack(self.take(8))[0]).decode(errors="replace")

    def value(self) -> Any:
        kind = self.integer(4)
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind != GGUFValueType.ARRAY:
            (number,) = self._numbers(kind, 1)
            # The shortest decimal of an fp32 number is what the model's config had: 1e-05, not 9.99999974e-06.
            return float(str(number)) if kind == GGUFValueType.FLOAT32 else number.item()
        kind = self.integer(4)
        if kind != GGUFValueType.STRING:
            return self._numbers(kind, self.integer(8))
        count = self.count("strings", self._strings_left)
        self._strings_left -= count
        return [self.string() for _ in range(count)]

    def tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name = self.string()[:200]
        num_dimensions = self.integer(4)
        if not 1 <= num_dimensions <= _MAX_DIMENSIONS:
            raise ValueError(f"the tensor {name!r} has {num_dimensions:,} dimensions, so the file is damaged")
        shape = tuple(reversed([self.integer(8) for _ in range(num_dimensions)]))
        if 0 in shape:
            raise ValueError(f"the tensor {name!r} is empty")
        return name, shape, self.integer(4), self.integer(8)

    def _numbers(self, kind: int, count: int) -> np.ndarray:
        if kind not in _NUMBERS:
            raise ValueError(f"its metadata has a value of the unknown type {kind}, so it is damaged")
        return np.frombuffer(self.take(count * _NUMBERS[kind].itemsize), _NUMBERS[kind])


def encode_header(metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> bytes:
    """With the padding after it. Offsets count from its end. Python's integers become uint32, and its floats fp32."""
    parts = [MAGIC, struct.pack("<IQQ", _VERSION, len(tensors), len(metadata))]
    for key, value in metadata.items():
        parts += [_encode_string(key), _encode_value(value)]
    for name, info in tensors.items():
        rank = len(info.shape)
        kind = GGMLQuantizationType[info.type_name]
        parts += [_encode_string(name), struct.pack(f"<I{rank}QIQ", rank, *reversed(info.shape), kind, info.offset)]
    header = b"".join(parts)
    return header + bytes(-len(header) % ALIGNMENT)


def _encode_string(text: str) -> bytes:
    encoded = text.encode(errors="replace")
    return _LENGTH.pack(len(encoded)) + encoded


def _encode_value(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", GGUFValueType.STRING) + _encode_string(value)
    if isinstance(value, list):
        start = struct.pack("<IIQ", GGUFValueType.ARRAY, GGUFValueType.STRING, len(value))
        return start + b"".join(map(_encode_string, value))
    numbers = np.asarray(value, {int: np.uint32, float: np.float32}.get(type(value)))
    kind = GGUFValueType[numbers.dtype.name.upper()]
    start = struct.pack("<IIQ", GGUFValueType.ARRAY, kind, len(numbers)) if numbers.ndim else struct.pack("<I", kind)
    return start + numbers.astype(_NUMBERS[kind]).tobytes()
