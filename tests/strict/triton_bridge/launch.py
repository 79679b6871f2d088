"""`kernel[grid](...)` on device tensors, with the checks of Triton's launcher and of the driver."""

import dataclasses
import math
from functools import cache, partial

import torch
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDAOptions
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, TensorWrapper, create_function_from_signature

from strict import memory, streams, threads
from strict.races import span_of
from strict.rules import check_bfloat16, require
from strict.settings import settings
from strict.triton_bridge import interpreter, recorders

_MAX_GRID = (2**31 - 1, 65535, 65535)
_OPTION_NAMES = {field.name for field in dataclasses.fields(CUDAOptions)}


@dataclasses.dataclass(frozen=True, eq=False)
class Launch:
    kernel: JITFunction
    specialization: list
    """For each parameter, its type and what Triton assumes of its value."""
    constants: dict
    """The arguments, without their tensors."""
    options: dict

    @property
    def name(self):
        return self.kernel.__name__

    @property
    def binary(self):
        """Equal for launches that a GPU would serve with one compiled kernel."""
        return repr(self.kernel), str(self.specialization), str(sorted(self.options.items()))


@cache
def backend_for(architecture):
    return make_backend(GPUTarget("cuda", architecture, 32))


def bind(kernel, args, kwargs):
    """The launch, and its arguments by name."""
    if not hasattr(kernel, "strict_binder"):
        # Specialization is the same on every architecture.
        kernel.strict_binder = create_function_from_signature(kernel.signature, kernel.params, backend_for(90))
    arguments, specialization, options = kernel.strict_binder(*args, **kwargs)
    for name in options.keys() - _OPTION_NAMES:
        raise KeyError(f"Keyword argument {name} was specified but unrecognised")
    constants = {name: _without_tensors(value) for name, value in arguments.items()}
    return Launch(kernel, specialization, constants, options), arguments


def _without_tensors(value):
    if isinstance(value, tuple):
        return tuple(map(_without_tensors, value))
    return None if isinstance(value, torch.Tensor | TensorWrapper) else value


def _tensors_in(values):
    for value in values:
        if isinstance(value, tuple):
            yield from _tensors_in(value)
        elif isinstance(value, torch.Tensor | TensorWrapper):
            yield value.base if isinstance(value, TensorWrapper) else value


def _check(tensors, grid, index):
    require(settings().kind == "cuda", "Triton has no driver for MPS.")
    for tensor in tensors:
        if not memory.is_on_device(tensor):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        require(
            tensor.device.index == index, f"Triton launches on the current device, {index}, not on {tensor.device}."
        )
        check_bfloat16(tensor.dtype)
    fits = len(grid) == len(_MAX_GRID) and all(0 <= size <= limit for size, limit in zip(grid, _MAX_GRID, strict=True))
    require(fits, f"Triton Error [CUDA]: invalid argument. The grid {grid} is outside {_MAX_GRID}.")


def run(kernel, grid, args, kwargs):
    launch, arguments = bind(kernel, args, kwargs)
    grid = tuple(grid(arguments) if callable(grid) else grid)
    grid += (1,) * (3 - len(grid))
    tensors = list(_tensors_in(arguments.values()))
    stream = streams.stream_for_op(threads.device_index())
    _check(tensors, grid, stream.device_index)
    for recorder in recorders:
        recorder.append(launch)
    if not math.prod(grid):
        return
    allocations = [memory.allocation_of(tensor) for tensor in tensors]
    if all(allocation.has_memory for allocation in allocations):
        values = interpreter.to_values(arguments.values(), launch.specialization)
        # A graph keeps these storages, so that the memory of its temporaries outlives their tensors.
        storages = {allocation.address: allocation.host for allocation in allocations}
        interpret = partial(interpreter.run, kernel, grid, values, storages)
    else:
        interpret = set
    reads = [(allocation, span_of(tensor, False)) for allocation, tensor in zip(allocations, tensors, strict=True)]
    stored_at = stream.launch(launch.name, interpret, reads) or ()
    for allocation, tensor in zip(allocations, tensors, strict=True):
        start = tensor.data_ptr()
        if any(start <= address < start + tensor.nbytes for address in stored_at):
            allocation.accesses.add(stream, span_of(tensor, True), launch.name)
