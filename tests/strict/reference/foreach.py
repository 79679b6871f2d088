"""The `_foreach_*` ops. CUDA takes a whole list in one launch if its tensors are alike, and otherwise each in turn."""

import torch

from strict import op_table, rules
from strict.dispatch import Kernel, find_op, lazily
from strict.memory import CPU_KEYS
from strict.settings import settings


def _make_kernel(name):
    op = find_op(name)
    fused = Kernel(name, launches=rules.multi_tensor_launches, takes_cpu_scalars=True)
    is_copy = name == "_foreach_copy_"
    takes_integers = is_copy or name == "_foreach_zero_"

    def can_fuse(lists):
        if not lists or settings().kind != "cuda" or not op_table.has_cuda_kernel(name):
            return False
        first = lists[0][0]
        is_on_one_device = all(tensor.device == first.device for tensors in lists for tensor in tensors)
        suits_dtype = takes_integers or first.is_floating_point()
        return is_on_one_device and suits_dtype and rules.have_one_layout(lists, across_dtypes=is_copy)

    def kernel(*args, **kwargs):
        if can_fuse(rules.tensor_lists(args)):
            return fused(*args, **kwargs)
        return op.redispatch(CPU_KEYS, *args, **kwargs)

    return kernel


def kernels():
    names = [name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names()]
    return {
        name: lazily(_make_kernel, name) for name in names if name.startswith("_foreach_") and not name.endswith("out")
    }
