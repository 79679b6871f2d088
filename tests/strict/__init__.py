"""A second torch device, `strict`, that computes on the CPU, refuses what CUDA or MPS would, and counts its work.

Importing this package changes nothing. `activate()` installs the device in this process and in its children.

| module | job |
| --- | --- |
| `settings`, `install` | which GPU is modelled, and how the device gets into a process |
| `memory`, `pinned` | device tensors, their capacity, and page-locked host memory |
| `dispatch`, `rules`, `op_table` | run an aten op on the CPU, after CUDA's checks |
| `copies`, `streams`, `races`, `threads` | transfers, and the order of work |
| `graphs`, `shapes` | work that is recorded or counted, and not computed |
| `reference/`, `autocast`, `generators` | what CUDA has and the CPU lacks |
| `device_module` | `torch.strict` and `torch.accelerator` |
| `triton_bridge/` | Triton kernels: interpreted, and compiled without a GPU |
"""

# In a child process, importing torch imports `strict.install`, so none of our modules may be half imported then.
import torch  # noqa: F401

from strict.counts import counting
from strict.install import activate, environment
from strict.settings import configured, shapes_only
from strict.triton_bridge import compile_launches, compile_report, triton_launches

__all__ = [
    "activate",
    "compile_launches",
    "compile_report",
    "configured",
    "counting",
    "environment",
    "shapes_only",
    "triton_launches",
]
