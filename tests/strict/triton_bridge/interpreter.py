"""Runs a `JITFunction` on Triton's interpreter, one program after another.

The interpreter works by replacing the functions of `triton.language` for the whole process. Triton does that anew for
each launch and each call of a helper. Here it is done once, and undone only while the compiler needs the originals.
"""

import ast
import itertools
import operator
import sys
import threading
import types
from contextlib import contextmanager

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.jit import JITFunction, get_jit_fn_file_line

from strict.triton_bridge.builder import Builder, NoMemory, numpy_type

_lock = threading.RLock()
_builder = Builder()
_semantic = stock.interpreter_semantic
_patches = None


def to_values(arguments, specialization):
    """The arguments as the compiled kernel would see them. An integer that Triton specializes is a constant."""
    return [_to_value(value, type_name) for value, (type_name, _) in zip(arguments, specialization, strict=True)]


def _to_value(value, type_name):
    if isinstance(type_name, tuple):
        return tuple(map(_to_value, value, type_name))
    if type_name == "constexpr":
        return value
    dtype = tl.str_to_ty(type_name, None)
    data = np.array([value.data_ptr() if dtype.is_ptr() else value], dtype=numpy_type(dtype))
    return tl.tensor(stock.TensorHandle(data, dtype), dtype)


def run(kernel, grid, values, storages):
    """`storages` holds the arguments' memory by device address. Returns an address from each store."""
    with _lock, np.errstate(all="ignore"):
        _patch_language()
        function = _interpreted(kernel)
        _builder.start_launch(grid, storages)
        try:
            for program in itertools.product(*map(range, grid)):
                _builder.grid_idx = program
                function(*values)
        except NoMemory:
            return set()
        return _builder.stored_at


@contextmanager
def original_language():
    global _patches
    with _lock:
        if _patches:
            _patches.restore()
            _patches = None
        yield


def _patch_language():
    global _patches
    if _patches:
        return
    _semantic.builder = _builder
    _patches = stock._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    _patches.set_attr(stock, "_get_np_dtype", numpy_type)
    _patches.set_attr(stock, "_validate_np_data_size", lambda data, dtype: True)
    _patches.set_attr(stock.ReduceOps, "generic_reduce", _with_fast_xor(stock.ReduceOps.generic_reduce))
    _patches.set_attr(tl.tensor, "__bool__", _true_inside_triton(tl.tensor.__bool__))
    # Building the types and shapes of results would take half of the interpreter's time.
    _patches.set_attr(tl.block_type, "__init__", _cached_block_type(tl.block_type.__init__))
    _patches.set_attr(tl.tensor, "__init__", _cached_tensor(tl.tensor.__init__))
    _patches.set_attr(JITFunction, "__call__", lambda kernel, *args, **kwargs: _interpreted(kernel)(*args, **kwargs))
    # For methods such as `x.sum()`.
    _patches.set_attr(JITFunction, "__get__", _bind)


def _bind(kernel, instance, owner=None):
    return kernel if instance is None else types.MethodType(kernel, instance)


def _true_inside_triton(by_value):
    """Triton's own `if other` asks whether a tensor was given, so a load's `other` of one zero must count as true."""
    return lambda tensor: sys._getframe(1).f_globals["__name__"] == "triton.language.semantic" or by_value(tensor)


def _cached_block_type(initialize):
    known = {}

    def cached(block_type, element_type, shape):
        key = element_type.name, *map(operator.index, shape)
        if key not in known:
            initialize(block_type, element_type, shape)
            known[key] = vars(block_type).copy()
        vars(block_type).update(known[key])

    return cached


def _cached_tensor(initialize):
    known = {}

    def cached(tensor, handle, dtype):
        if dtype.name not in known:
            initialize(tensor, None, dtype)
            known[dtype.name] = vars(tensor).copy()
        vars(tensor).update(known[dtype.name])
        tensor.handle = handle

    return cached


def _with_fast_xor(generic_reduce):
    """`tl.sort` rests on it, and the general reduction takes one element at a time."""

    def reduce(reduction, inputs):
        if reduction.combine_fn is not tl.standard._xor_combine:
            return generic_reduce(reduction, inputs)
        result = np.bitwise_xor.reduce(inputs[0].handle.data, axis=reduction.axis, keepdims=reduction.keep_dims)
        return reduction.to_tensor(result, inputs[0].dtype)

    return reduce


def _interpreted(kernel):
    if not hasattr(kernel, "strict_function"):
        tree = ast.fix_missing_locations(_AsCompiled().visit(kernel.parse()))
        path, line = get_jit_fn_file_line(kernel)
        ast.increment_lineno(tree, line - 1)
        scope = kernel.get_capture_scope() | {"_as_tensor": _as_tensor, "_tensor_range": _tensor_range}
        definitions = {}
        exec(compile(tree, path, "exec"), scope, definitions)
        kernel.strict_function = definitions[kernel.__name__]
    return kernel.strict_function


class _AsCompiled(ast.NodeTransformer):
    """Makes tensors of the values that are tensors to the compiler: assigned numbers, and loop variables."""

    def visit_arg(self, node):
        node.annotation = None
        return node

    def visit_Assign(self, node):
        node.value = ast.Call(ast.Name("_as_tensor", ast.Load()), [node.value], [])
        return node

    def visit_For(self, node):
        if isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func).rpartition(".")[2] == "range":
            node.iter.func = ast.Name("_tensor_range", ast.Load())
        return self.generic_visit(node)


def _as_tensor(value):
    if type(value) is tuple:
        return tuple(map(_as_tensor, value))
    return _semantic.to_tensor(value, False)


def _tensor_range(*bounds, step=None, **_hints):
    bounds = bounds if step is None else (*bounds, step)
    is_wide = any(isinstance(bound, tl.tensor) and bound.dtype.int_bitwidth == 64 for bound in bounds)
    dtype = tl.int64 if is_wide else tl.int32
    for value in range(*bounds):
        yield tl.tensor(stock.TensorHandle(np.array([value], dtype=numpy_type(dtype)), dtype), dtype)
