"""The interpreter's arithmetic and memory accesses, corrected where they differ from a card's.

The stock builder keeps bfloat16 as uint16 and computes on those integers. This one keeps it as float32, and rounds
each result to nearest even. It also rounds the inputs of a TF32 dot, and checks every address.
"""

import dataclasses

import numpy as np
import triton.language as tl
from triton._C.libtriton import interpreter as native
from triton._C.libtriton import ir
from triton.backends.nvidia.compiler import min_dot_size
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, _get_np_dtype

from strict.memory import DEVICE_BIT, NO_MEMORY_BIT, Allocation

_ADDRESS_MASK = np.uint64(DEVICE_BIT - 1)
_TF32_MASK = np.uint32(0xFFFFE000)
_BFLOAT16_MASK = np.uint32(0xFFFF0000)
_numpy_types = {"bf16": np.dtype(np.float32)}


class NoMemory(Exception):
    """A kernel has followed a pointer to a tensor that has only a shape."""


def numpy_type(dtype):
    name = dtype.scalar.name
    if name not in _numpy_types:
        _numpy_types[name] = _get_np_dtype(dtype.scalar)
    return _numpy_types[name]


def _is_bfloat16(dtype):
    return dtype.scalar.name == "bf16"


def _round_to_bfloat16(values):
    bits = values.view(np.uint32)
    rounded = (bits + (np.uint32(0x7FFF) + ((bits >> 16) & 1))) & _BFLOAT16_MASK
    return np.where(np.isnan(values), np.float32("nan"), rounded.view(np.float32))


def _to_bits(handle):
    """The data as it lies in memory."""
    return (handle.data.view(np.uint32) >> 16).astype(np.uint16) if _is_bfloat16(handle.dtype) else handle.data


def _from_bits(bits, dtype):
    if _is_bfloat16(dtype):
        return TensorHandle((bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32), dtype.scalar)
    return TensorHandle(bits.view(numpy_type(dtype)), dtype.scalar)


def _result(data, dtype):
    data = data.astype(numpy_type(dtype), copy=False)
    return TensorHandle(_round_to_bfloat16(data) if _is_bfloat16(dtype) else data, dtype.scalar)


class Builder(InterpreterBuilder):
    def __init__(self):
        super().__init__()
        # Those checks take several ops for each integer op, and only debug builds act on them.
        self.options = dataclasses.replace(self.options, sanitize_overflow=False)
        self.codegen_fns["min_dot_size"] = min_dot_size(None)

    def start_launch(self, grid, storages):
        self.grid_dim = grid
        self.stored_at = set()
        self._argument_bytes = {address: storage.nbytes() for address, storage in storages.items()}

    def _host_addresses(self, pointers, mask, is_store):
        active = pointers.data[mask]
        if active.size:
            first = int(active.min())
            last = int(active.max())
            if not _lies_within(self._argument_bytes, first, last):
                _check_indirect_access(active, first, last, is_store)
            if is_store:
                self.stored_at.add(first)
        return pointers.data & _ADDRESS_MASK

    def create_masked_load(self, ptrs, mask, other, cache_modifier, eviction_policy, is_volatile):
        dtype = ptrs.get_element_ty()
        mask = mask.data.astype(bool, copy=False)
        if other is None:
            # Triton leaves these values undefined.
            fill = np.nan if numpy_type(dtype).kind == "f" else 0
            other = TensorHandle(np.full(ptrs.data.shape, fill, numpy_type(dtype)), dtype)
        other = _to_bits(other)
        in_memory = np.dtype(np.uint16) if _is_bfloat16(dtype) else numpy_type(dtype)
        return _from_bits(native.load(self._host_addresses(ptrs, mask, False), mask, other, in_memory), dtype)

    def create_masked_store(self, ptrs, value, mask, cache_modifier, eviction_policy):
        mask = mask.data.astype(bool, copy=False)
        bits = _to_bits(_result(value.data, ptrs.get_element_ty()))
        native.store(self._host_addresses(ptrs, mask, True), bits, mask)

    def _for_atomic(self, pointers, mask):
        if _is_bfloat16(pointers.get_element_ty()):
            raise NotImplementedError("The strict device does not model atomics on bfloat16.")
        return TensorHandle(self._host_addresses(pointers, mask, True), pointers.dtype)

    def create_atomic_rmw(self, operation, ptr, value, mask, sem, scope):
        pointers = self._for_atomic(ptr, mask.data.astype(bool, copy=False))
        return super().create_atomic_rmw(operation, pointers, value, mask, sem, scope)

    def create_atomic_cas(self, ptr, expected, value, sem, scope):
        pointers = self._for_atomic(ptr, np.ones(ptr.data.shape, bool))
        return super().create_atomic_cas(pointers, expected, value, sem, scope)

    def get_bf16(self, value):
        return _result(np.array([value]), tl.bfloat16)

    def cast_impl(self, src, dst_type):
        return _result(src.data, dst_type)

    def create_fp_to_fp(self, src, dst_type, rounding_mode):
        if _is_bfloat16(src.dtype):
            src = TensorHandle(src.data, tl.float32)
        if not _is_bfloat16(dst_type):
            return super().create_fp_to_fp(src, dst_type, rounding_mode)
        wide = src.data if src.dtype.is_fp32() else super().create_fp_to_fp(src, tl.float32, None).data
        if rounding_mode == ir.ROUNDING_MODE.RTZ:
            wide = (wide.view(np.uint32) & _BFLOAT16_MASK).view(np.float32)
        return _result(wide, dst_type)

    def create_bitcast(self, src, dst_type):
        return _from_bits(_to_bits(src), dst_type)

    def binary_op(self, lhs, rhs, op):
        data = op(lhs.data, rhs.data)
        return TensorHandle(data, tl.int1) if data.dtype == bool else _result(data, lhs.dtype)

    def ternary_op(self, lhs, rhs, other, op):
        return TensorHandle(op(lhs.data, rhs.data, other.data).astype(other.data.dtype, copy=False), other.dtype.scalar)

    def create_ashr(self, lhs, rhs):
        signed = np.dtype(f"int{lhs.data.itemsize * 8}")
        return _result(lhs.data.astype(signed) >> rhs.data.astype(signed), lhs.dtype)

    def create_maxnumf(self, lhs, rhs):
        return self.binary_op(lhs, rhs, np.fmax)

    def create_minnumf(self, lhs, rhs):
        return self.binary_op(lhs, rhs, np.fmin)

    def create_fabs(self, arg):
        return TensorHandle(np.abs(arg.data), arg.dtype.scalar)

    def create_fma(self, x, y, z):
        return _result(x.data.astype(np.float64) * y.data + z.data, z.dtype)

    def create_dot(self, a, b, d, input_precision, max_num_imprecise_acc):
        if a.dtype.is_fp32() and input_precision == ir.INPUT_PRECISION.TF32:
            a, b = (TensorHandle((x.data.view(np.uint32) & _TF32_MASK).view(np.float32), x.dtype) for x in (a, b))
        elif a.dtype.is_fp16():
            # numpy has no fast matmul for float16.
            a, b = (TensorHandle(x.data.astype(d.data.dtype), d.dtype) for x in (a, b))
        return super().create_dot(a, b, d, input_precision, max_num_imprecise_acc)


def _lies_within(bytes_by_address, first, last):
    return any(start <= first and last < start + size for start, size in bytes_by_address.items())


def _check_indirect_access(addresses, first, last, is_store):
    """A kernel may also reach tensors through a table of pointers."""
    if first & NO_MEMORY_BIT and first & DEVICE_BIT:
        raise NoMemory
    if not _lies_within(Allocation.live.copy(), first, last):
        raise RuntimeError(
            "CUDA error: an illegal memory access was encountered. "
            f"A Triton {'store' if is_store else 'load'} of {addresses.size} elements is out of bounds."
        )
