"""Compiles the C kernels for this machine at first use, loads them, and repeats their structures for ctypes."""

import ctypes
import hashlib
import os
import shlex
import subprocess
from ctypes import c_float, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from atoll.core.contention import usable_threads
from atoll.core.files import cache_root, scratch_beside

FLOAT32, BFLOAT16, INT8 = range(3)
PAGE_SIZE = 16
"""`BLOCK_SIZE` in attention.h."""
_HERE = Path(__file__).parent
_FLAGS = ["-O3", "-std=gnu11", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno", "-fwrapv", "-fPIC"]


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class CMatrix(ctypes.Structure):
    _fields_ = _fields(c_void_p, "data bias") + _fields(c_int64, "outputs inputs kind")


class CProduct(ctypes.Structure):
    _fields_ = _fields(CMatrix * 3, "matrices") + _fields(c_int64, "count")


class CAttention(ctypes.Structure):
    _fields_ = (
        _fields(c_void_p, "keys values means")
        + _fields(c_int64, "num_queries num_keys key_width value_width window")
        + _fields(c_float, "scale softcap")
    )


class CPlan(ctypes.Structure):
    _fields_ = (
        _fields(c_void_p, "positions slots tables members own shared")
        + _fields(c_int64, "rows num_own num_shared")
        + _fields(c_int64, "top_pages recent_pages")
    )


class CSublayer(ctypes.Structure):
    _fields_ = (
        _fields(CProduct, "first last")
        + _fields(c_void_p, "attention norm query_norm key_norm")
        + _fields(c_float, "epsilon factor")
    )


class KernelsUnavailable(Exception):
    """The C kernels cannot be used. The message is a clause that says why."""


class NativeLibrary:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self._library.packed_bytes.restype = c_int64
        self.panel_outputs: int = self._library.panel_outputs()

    def packed_bytes(self, matrix: CMatrix) -> int:
        return self._library.packed_bytes(ctypes.byref(matrix))

    def call(self, name: str, *arguments: Any) -> None:
        """Tensors must be contiguous and fp32. It runs on torch's threads, and lets other Python threads go on."""
        if not getattr(self._library, name)(*map(_as_c, arguments), c_int64(usable_threads())):
            raise MemoryError


def _as_c(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        assert argument.dtype == torch.float32 and argument.is_contiguous()
        return c_void_p(argument.data_ptr())
    if isinstance(argument, int):
        return c_int64(argument)
    return None if argument is None else ctypes.byref(argument)


def load() -> NativeLibrary:
    """Builds with the compiler in CC, for the target in CFLAGS or else for this CPU. Raises `KernelsUnavailable`."""
    words = os.environ.get("CC") or "cc", *_FLAGS, os.environ.get("CFLAGS") or "-march=native"
    return _build(" ".join(words))


@cache
def _build(command: str) -> NativeLibrary:
    def run(*arguments: str | Path) -> bytes:
        return subprocess.run([*shlex.split(command), *arguments], input=b"", capture_output=True, check=True).stdout

    try:
        # The compiler's macros name its release and the CPU's instructions, so machines can share a cache.
        macros = sorted(run("-E", "-dM", "-").splitlines())
        parts = [command.encode(), *macros, *(path.read_bytes() for path in sorted(_HERE.glob("*.[ch]")))]
        path = cache_root() / "kernels" / f"{hashlib.sha256(b''.join(parts)).hexdigest()[:16]}.so"
        if not path.exists():
            with scratch_beside(path) as scratch:
                run("-shared", _HERE / "kernels.c", "-o", scratch, "-lm")
                scratch.replace(path)
        return NativeLibrary(path)
    except subprocess.CalledProcessError as error:
        lines = error.stderr.decode(errors="replace").splitlines() or [f"status {error.returncode}"]
        first_error = next((line for line in lines if "error" in line), lines[0])
        raise KernelsUnavailable(f"the compiler failed: {first_error}") from None
    except (OSError, ValueError) as error:
        raise KernelsUnavailable(f"they cannot be compiled or loaded: {error}") from None
