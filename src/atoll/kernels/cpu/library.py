"""Compiles and loads the kernels, and repeats their structures."""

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
_HERE = Path(__file__).parent
_FLAGS = ["-O3", "-std=gnu11", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno", "-fwrapv", "-fPIC"]


def _structure(pointers: str = "", integers: str = "", floats: str = "", first: Any = ()) -> Any:
    kinds = (pointers, c_void_p), (integers, c_int64), (floats, c_float)
    fields = [*first, *((name, kind) for names, kind in kinds for name in names.split())]
    return type("Structure", (ctypes.Structure,), {"_fields_": fields})


Matrix = _structure("data bias", "outputs inputs kind")
Product = _structure(integers="count", first=[("matrices", Matrix * 3)])
Attention = _structure("keys values means", "num_queries num_keys key_width value_width window", "scale softcap")
Plan = _structure("positions slots tables members own shared", "rows num_own num_shared top_pages recent_pages")
Sublayer = _structure(
    "attention norm query_norm key_norm", floats="epsilon factor", first=[("first", Product), ("last", Product)]
)


class KernelsUnavailable(Exception):
    """It says why, as a clause."""


class NativeLibrary:
    def __init__(self, path: Path) -> None:
        self._code = ctypes.CDLL(str(path))
        self._code.packed_bytes.restype = c_int64
        self.panel: int = self._code.panel_outputs()

    def packed_bytes(self, matrix: Any) -> int:
        return self._code.packed_bytes(ctypes.byref(matrix))

    def call(self, name: str, *arguments: Any) -> None:
        """Tensors must be contiguous and fp32. It runs on torch's threads, and lets other Python threads go on."""
        if not getattr(self._code, name)(*map(_as_c, arguments), c_int64(usable_threads())):
            raise MemoryError


def _as_c(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        assert argument.dtype == torch.float32 and argument.is_contiguous()
        return c_void_p(argument.data_ptr())
    if isinstance(argument, int):
        return c_int64(argument)
    return None if argument is None else ctypes.byref(argument)


def load() -> NativeLibrary:
    """By the compiler in CC, for the target in CFLAGS or else for this CPU. Raises `KernelsUnavailable`."""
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
        raise KernelsUnavailable(f"the compiler failed: {next((s for s in lines if 'error' in s), lines[0])}") from None
    except (OSError, ValueError) as error:
        raise KernelsUnavailable(f"they cannot be compiled or loaded: {error}") from None
