"""Puts the device into this process, and into its children.

A child finds `site/` on its PYTHONPATH. That holds an entry point, through which `import torch` calls `install`.
"""

import os
import sys
from pathlib import Path

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from strict import (
    autocast,
    copies,
    device_module,
    dispatch,
    memory,
    nccl,
    pinned,
    reference,
    storages,
    threads,
    triton_bridge,
)
from strict.settings import NAME, VARIABLE, serialize

_PACKAGE = Path(__file__).resolve().parent
_libraries = []
"""A library's kernels are unregistered when it is collected."""


def triton_folder():
    """Triton is kept out of the environment, so that all other tests show that atoll works without it."""
    return Path(os.environ.get("STRICT_TRITON") or _PACKAGE.parents[1] / ".venv/triton").resolve()


def environment(**changes):
    """The variables that give a new process the device, with these changes to the present settings."""
    own = [str(folder) for folder in (_PACKAGE / "site", _PACKAGE.parent, triton_folder())]
    others = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder and folder not in own]
    return {"PYTHONPATH": os.pathsep.join(others + own), VARIABLE: serialize(**changes)}


def activate():
    """Install the device in this process, and in all that it starts from now on."""
    os.environ.update(environment())
    sys.path.append(str(triton_folder()))
    install()


def install():
    if _libraries:
        return
    _setup_privateuseone_for_python_backend(NAME, device_module.DeviceModule(), device_guard=threads.DeviceGuard())
    library = torch.library.Library("aten", "IMPL")
    fallback_library = torch.library.Library("_", "IMPL")
    _libraries.extend([library, fallback_library])
    dispatch.install(library, reference.kernels())
    reference.install(library)
    copies.install(library)
    storages.install(library)
    autocast.install(library, fallback_library)
    threads.install(memory.only_first_device_in_use)
    pinned.install()
    device_module.install()
    triton_bridge.install()
    nccl.install()
