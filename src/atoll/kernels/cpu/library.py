"""Compiles the C kernels with GCC or clang at first use, loads them, and repeats their structures for ctypes."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from ctypes import c_float, c_int32, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from atoll.core.contention import usable_threads
from atoll.core.files import cache_root, make_cache_root, scratch_beside

FLOAT32, BFLOAT16, INT8 = range(3)
_BLOCK_TYPES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 NF4 FP8"
BLOCK_KINDS = {name: kind for kind, name in enumerate(_BLOCK_TYPES.split(), start=INT8 + 1)}
"""The numbers of `BLOCK_TYPES` in block_types.h, by name."""
PRODUCT_MATRICES = 3
PAGE_SIZE = 16
"""`PAGE` in kv_cache.h."""
_HERE = Path(__file__).parent
_FLAGS = ["-O3", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-fwrapv", "-fPIC"]


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class CMatrix(ctypes.Structure):
    _fields_ = fields(c_void_p, "data bias") + fields(c_int64, "outputs inputs kind row_bytes")


class CProduct(ctypes.Structure):
    _fields_ = fields(CMatrix * PRODUCT_MATRICES, "matrices") + fields(c_int64, "count")


class CAttention(ctypes.Structure):
    _fields_ = (
        fields(c_void_p, "keys values means anchors scales")
        + fields(c_int64, "num_queries num_keys key_width value_width window bits")
        + fields(c_float, "scale softcap")
    )


class CPlan(ctypes.Structure):
    _fields_ = (
        fields(c_void_p, "positions slots tables members own shared")
        + fields(c_int64, "rows num_own num_shared")
        + fields(c_int64, "top_pages recent_pages")
    )


class CSublayer(ctypes.Structure):
    _fields_ = (
        fields(CProduct, "first last")
        + fields(c_void_p, "attention norm query_norm key_norm")
        + fields(c_float, "epsilon factor")
    )


class CLogScale(ctypes.Structure):
    _fields_ = fields(c_float, "offset") + fields(c_int32, "offset_bits stride max_code")


class CAdamW8bitStep(ctypes.Structure):
    _fields_ = fields(c_float, "lr gradient_scale") + fields(CLogScale, "root ratio")


class KernelsUnavailable(Exception):
    """The C kernels cannot be used. The message is a clause that says why."""


class Library:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))

    def call(self, name: str, *arguments: Any) -> None:
        """Tensors must be contiguous. It uses as many threads as torch, and lets Python's threads go on."""
        if not getattr(self._library, name)(*map(_as_c, arguments), c_int64(usable_threads())):
            raise MemoryError


class NativeLibrary(Library):
    """That of `kernels.c`."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._library.packed_bytes.restype = c_int64
        self.panel_outputs: int = self._library.panel_outputs()

    def packed_bytes(self, matrix: CMatrix) -> int:
        return self._library.packed_bytes(ctypes.byref(matrix))


AnyLibrary = TypeVar("AnyLibrary", bound=Library)


def _as_c(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        assert argument.is_cpu and argument.is_contiguous()
        return c_void_p(argument.data_ptr())
    if isinstance(argument, int):
        return c_int64(argument)
    return None if argument is None else ctypes.byref(argument)


def load() -> NativeLibrary:
    """Builds with the compiler in CC, for the target in CFLAGS or else for this CPU. Raises `KernelsUnavailable`."""
    return _load(NativeLibrary, "kernels.c")


def load_causal_attention() -> Library:
    """As `load`, for training's attention."""
    return _load(Library, "causal_attention.c")


def _load(kind: Callable[[Path], AnyLibrary], source: str) -> AnyLibrary:
    if sys.platform == "win32":
        raise KernelsUnavailable("they use POSIX threads, which Windows lacks")
    return _load_once(kind, source, os.environ.get("CC") or "cc", os.environ.get("CFLAGS", ""))


@cache
def _load_once(kind: Callable[[Path], Library], source: str, compiler: str, target: str) -> Any:
    try:
        return kind(build(compile_command(compiler, target), source))
    except subprocess.CalledProcessError as error:
        lines = error.stderr.decode(errors="replace").splitlines() or [f"status {error.returncode}"]
        first_error = next((line for line in lines if "error" in line), lines[0])
        raise KernelsUnavailable(f"the compiler failed: {first_error}") from None
    except (OSError, ValueError) as error:
        raise KernelsUnavailable(f"they cannot be compiled or loaded: {error}") from None


def compile_command(compiler: str, target: str = "") -> list[str]:
    """The compiler with all its flags. Without flags in `target`, it compiles for this CPU."""
    command = [*shlex.split(compiler), *_FLAGS]
    macros = {line.split()[1] for line in _macros([*command, *shlex.split(target)])}
    # GCC on Linux shares torch's OpenMP library and threads. Others would load a second one, which aborts on macOS.
    shares_openmp = b"__linux__" in macros and b"__clang__" not in macros and _has_openmp(command)
    command.append("-fopenmp" if shares_openmp else "-pthread")
    if target:
        return command + shlex.split(target)
    if b"__aarch64__" not in macros:
        return [*command, "-march=native"]
    # Apple's compilers need no flag: their default is the M1, which has the dot-product instructions.
    return command if b"__APPLE__" in macros else [*command, "-mcpu=native"]


def build(command: Sequence[str], source: str = "kernels.c") -> Path:
    """The shared library that `command` compiles, from the cache if it is there."""
    # The compiler's macros name its release and the CPU's instructions, so machines can share a cache.
    sources = [path.read_bytes() for path in sorted(_HERE.glob("*.[ch]"))]
    arguments = shlex.join([*command, source]).encode()
    digest = hashlib.sha256(b"".join([arguments, *_macros(command), *sources])).hexdigest()
    path = cache_root() / "kernels" / f"{digest[:16]}.so"
    if not path.exists():
        make_cache_root()
        with scratch_beside(path) as scratch:
            _run([*command, "-shared", _HERE / source, "-o", scratch, "-lm"])
            scratch.replace(path)
    return path


def _macros(command: Sequence[str]) -> list[bytes]:
    lines = _run([*command, "-E", "-dM", "-"]).splitlines()
    return sorted(line for line in lines if line.startswith(b"#define "))


def _has_openmp(command: Sequence[str]) -> bool:
    try:
        _run([*command, "-fopenmp", "-E", "-"], b"#include <omp.h>\n")
    except subprocess.CalledProcessError:
        return False
    return True


def _run(command: Sequence[str | Path], source: bytes = b"") -> bytes:
    return subprocess.run(command, input=source, capture_output=True, check=True).stdout
