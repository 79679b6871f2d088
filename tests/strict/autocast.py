"""CUDA's autocast, from the lists in the header that torch's wheel ships. The CPU's lists are different."""

import re
from pathlib import Path

import torch

from strict.dispatch import find_op, lazily
from strict.memory import is_on_device
from strict.settings import NAME

_KEY = "AutocastPrivateUse1"
_KEY_SET = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)


def _is_eligible(value):
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return is_float and value.dtype != torch.float64 and is_on_device(value)


def _cast(value, dtype):
    if isinstance(value, list):
        return [_cast(each, dtype) for each in value]
    return value.to(dtype) if _is_eligible(value) else value


def _call_in(dtype, op, args, kwargs):
    return op(*_cast(list(args), dtype), **{name: _cast(value, dtype) for name, value in kwargs.items()})


def _lower_precision(op, args, kwargs):
    return _call_in(torch.get_autocast_dtype(NAME), op, args, kwargs)


def _float32(op, args, kwargs):
    return _call_in(torch.float32, op, args, kwargs)


def _widest(op, args, kwargs):
    has_float32 = any(_is_eligible(arg) and arg.dtype == torch.float32 for arg in args)
    return (_float32 if has_float32 else _lower_precision)(op, args, kwargs)


def _float32_unless_given(op, args, kwargs):
    names = [argument.name for argument in op._schema.arguments]
    options = dict(zip(names[1:], args[1:], strict=False)) | kwargs
    if _is_eligible(args[0]) and options.get("dtype") is None:
        options["dtype"] = torch.float32
    return op(args[0], **options)


_POLICIES = {
    "LOWER_PRECISION_FP": _lower_precision,
    "FP32": _float32,
    "FP32_SET_OPT_DTYPE": _float32_unless_given,
    "PROMOTE": _widest,
}


def _make_kernel(name, policy):
    op = find_op(name)

    def kernel(*args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(_KEY_SET):
            return policy(op, args, kwargs)

    return kernel


def install(library, fallback_library):
    fallback_library.fallback(torch.library.fallthrough_kernel, _KEY)
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    for macro, policy in _POLICIES.items():
        listed = header.partition(f"#define AT_FORALL_{macro}(_)")[2].partition("\n\n")[0]
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", listed):
            full_name = f"{name}.{overload}" if overload else name
            library.impl(full_name, lazily(_make_kernel, full_name, policy), _KEY)
