"""Runs an aten op on the device: it applies CUDA's rules, calls the CPU's kernel on aliases, and relabels the results.

Only ops with a kernel of their own arrive here. torch breaks composite ops into their parts first, as it does for CUDA.
"""

from functools import cache, partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from strict import generators, memory, op_table, rules, shapes, streams, threads
from strict.races import span_of
from strict.settings import NAME, settings

_METADATA_ONLY = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"}
_SETTERS = {"set_.source_Tensor", "set_.source_Storage_storage_offset"}
_COMPOSITE_BUT_FUSED = {"convolution", "convolution_backward"}
_REGISTERED_ELSEWHERE = {"set_", "set_.source_Storage"}


def find_op(full_name):
    name, _, overload = full_name.partition(".")
    return getattr(getattr(torch.ops.aten, name), overload or "default")


class _Operands:
    """The tensors of one call."""

    __slots__ = ("accesses", "cpu_tensors", "has_memory", "written")

    def __init__(self):
        self.accesses = []
        self.written = []
        """Each device tensor that the op writes, with its alias."""
        self.cpu_tensors = []
        self.has_memory = True

    def lower(self, value, is_written):
        """The argument for the CPU's kernel."""
        if isinstance(value, Tensor):
            if value.is_cpu:
                self.cpu_tensors.append((value, is_written))
                # A scalar's value is an argument of the launch, so a graph keeps the one that it has now.
                return value if value.ndim else value.clone()
            allocation = value.untyped_storage().allocation
            alias = allocation.alias(value)
            self.accesses.append((allocation, span_of(value, is_written)))
            self.has_memory &= allocation.has_memory
            if is_written:
                self.written.append((value, alias))
            return alias
        if type(value) is list:
            return [self.lower(each, is_written) for each in value]
        return torch.device("cpu") if type(value) is torch.device else value

    def lift(self, result, stream):
        """The result for the caller."""
        if isinstance(result, Tensor):
            for tensor, alias in self.written:
                if result is alias:
                    return tensor
            _check_dtype(result.dtype)
            return memory.to_device(result, stream)
        if isinstance(result, list):
            return [self.lift(each, stream) for each in result]
        if isinstance(result, tuple):
            return tuple(self.lift(each, stream) for each in result)
        return result


class Kernel:
    def __init__(self, full_name, compute=None, launches=None, takes_cpu_scalars=False):
        """`compute` takes the op's arguments on the CPU or on the meta device. By default it is the op itself."""
        self._full_name = full_name
        self._name = full_name.partition(".")[0]
        self._op = find_op(full_name)
        self._compute = compute or self._call_cpu_kernel
        self._check = rules.CHECKS.get(self._name)
        self._sync_cause = rules.SYNCS.get(self._name)
        self._launches = rules.LAUNCHES.get(self._name, launches or 1)
        self._takes_cpu_scalars = takes_cpu_scalars or self._name in rules.TAKE_CPU_SCALARS or _is_pointwise(self._name)
        schema = self._op._schema
        self._is_written = [bool(each.alias_info and each.alias_info.is_write) for each in schema.arguments]
        self._written_names = {each.name for each in schema.arguments if each.is_out}
        self._tensor_places = [place for place, each in enumerate(schema.arguments) if str(each.type) == "Tensor"]
        self._is_random = any(each.name == "generator" and each.kwarg_only for each in schema.arguments)
        self._num_returns = len(schema.returns)
        self._returns_only_arguments = all(each.alias_info for each in schema.returns)

    def __call__(self, *args, **kwargs):
        kind = settings().kind
        if op_table.is_missing(self._full_name, kind):
            raise NotImplementedError(
                f"Could not run 'aten::{self._full_name}' with arguments from the '{kind.upper()}' backend."
            )
        with memory.on_host():
            operands = _Operands()
            host_args = list(map(operands.lower, args, self._is_written))
            host_kwargs = {name: operands.lower(value, name in self._written_names) for name, value in kwargs.items()}
            stream = streams.stream_for_op(self._common_device(operands, args, kwargs))
            if self._check:
                self._check(*args, **kwargs)
            if self._is_random:
                host_kwargs["generator"] = generators.generator_for_op(kwargs.get("generator"), stream.device_index)
            cause = self._sync_cause and self._sync_cause(*args, **kwargs)
            if cause:
                stream.synchronize(cause)
            num_launches = self._launches(*args, **kwargs) if callable(self._launches) else self._launches
            if operands.has_memory and not stream.capture:
                run = partial(self._compute, *host_args, **host_kwargs)
                result = stream.launch(self._name, run, operands.accesses, num_launches)
            else:
                result = self._without_computing(operands, host_args, host_kwargs)
                run = partial(self._compute_into, result, host_args, host_kwargs) if operands.has_memory else _skip
                stream.launch(self._name, run, operands.accesses, num_launches)
            if cause and isinstance(result, int | float):
                stream.completed = stream.position
            for tensor, alias in operands.written:
                if alias.shape != tensor.shape:
                    memory.follow_resize(tensor, alias)
            return operands.lift(result, stream)

    def _common_device(self, operands, args, kwargs):
        if operands.cpu_tensors:
            self._check_cpu_tensors(operands, args)
        if not operands.accesses:
            return threads.device_index(kwargs.get("device"))
        index = operands.accesses[0][0].index
        for allocation, _ in operands.accesses:
            if allocation.index != index:
                raise self._mixed_devices(f"{NAME}:{index}", f"{NAME}:{allocation.index}")
        return index

    def _check_cpu_tensors(self, operands, args):
        indices = args[1] if self._name in rules.INDEXING else ()
        if indices and args[0].is_cpu:
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        for tensor, is_written in operands.cpu_tensors:
            is_scalar = self._takes_cpu_scalars and not tensor.ndim and not is_written
            if not is_scalar and not any(tensor is index for index in indices):
                raise self._mixed_devices(NAME, "cpu")

    def _mixed_devices(self, first, second):
        return RuntimeError(
            f"Expected all tensors to be on the same device, but found at least two devices, {first} and {second}! "
            f"(in {self._full_name})"
        )

    def _call_cpu_kernel(self, *args, **kwargs):
        for place in self._tensor_places:
            if place < len(args) and not isinstance(args[place], Tensor):
                # A number that torch had wrapped in a tensor arrives as a number, which this overload may not take.
                return self._op.overloadpacket(*args, **kwargs)
        return self._op(*args, **kwargs)

    def _without_computing(self, operands, args, kwargs):
        """Results of the right shapes."""
        if self._name == "_local_scalar_dense":
            return memory.fill_harmlessly(torch.empty((), dtype=args[0].dtype, device="cpu")).item()
        if self._name == "equal":
            return True
        if self._name == "resize_":
            return self._compute(*args, **kwargs)
        if not self._returns_only_arguments:
            return tree_map_only(Tensor, memory.uninitialized, shapes.infer_results(self._compute, args, kwargs))
        if not self._num_returns:
            return None
        outputs = [alias for _, alias in operands.written]
        if self._written_names and not all(output.numel() for output in outputs):
            for output, like in zip(
                outputs, tree_leaves(shapes.infer_results(self._compute, args, kwargs)), strict=True
            ):
                memory.fill_harmlessly(output.resize_(like.shape))
        return outputs[0] if self._num_returns == 1 else tuple(outputs)

    def _compute_into(self, outputs, args, kwargs):
        results = self._compute(*args, **kwargs)
        for output, result in zip(tree_leaves(outputs), tree_leaves(results), strict=True):
            if isinstance(output, Tensor) and output is not result:
                output.copy_(result)


def _skip():
    pass


def _is_pointwise(name):
    packet = getattr(torch.ops.aten, name.removesuffix("_"), None)
    return packet is not None and any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())


def _check_dtype(dtype):
    if dtype is torch.float64 and settings().kind == "mps":
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.")


def _allocate(make_on_meta, *sizes, device=None, layout=None, pin_memory=None, **options):
    rules.require(not pin_memory, "Only dense CPU tensors can be pinned")
    stream = streams.stream_for_op(threads.device_index(device))
    with memory.on_host():
        like = make_on_meta(*sizes, device="meta", **options)
        _check_dtype(like.dtype)
        # Before the host's memory is asked for, which could run out first.
        memory.usage[stream.device_index].check_room(like.nbytes, settings().capacity)
        return memory.to_device(memory.uninitialized(like), stream)


def lazily(make_kernel, *args, **kwargs):
    """A kernel that is built on first use, since a process uses few of the thousand that it registers."""
    kernel = cache(partial(make_kernel, *args, **kwargs))
    return lambda *op_args, **op_kwargs: kernel()(*op_args, **op_kwargs)


def install(library, reference_kernels):
    kernels = {
        "empty.memory_format": partial(_allocate, torch.empty),
        "empty_strided": partial(_allocate, torch.empty_strided),
        **reference_kernels,
    }
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified_name.partition("::")
        if namespace != "aten" or name in kernels or name in _REGISTERED_ELSEWHERE:
            continue
        has_cpu_kernel = has_kernel(qualified_name, "CPU") and not has_kernel(
            qualified_name, "CompositeImplicitAutograd"
        )
        if name in _SETTERS or (has_cpu_kernel and name.partition(".")[0] in _METADATA_ONLY):
            kernels[name] = partial(find_op(name)._handle.redispatch_boxed, memory.CPU_KEYS)
        elif has_cpu_kernel or name in _COMPOSITE_BUT_FUSED:
            kernels[name] = lazily(Kernel, name)
    for name, kernel in kernels.items():
        library.impl(name, kernel, "PrivateUse1")
