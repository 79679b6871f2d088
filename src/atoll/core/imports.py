"""Loading torch and transformers, in a process that is atoll's own."""

import gc
import os
import sys
from importlib import import_module

owns_process = False
"""Whether this process runs nothing but atoll."""


def preload(module: str) -> None:
    """The million objects that this makes last for ever, so the collector is kept away from them."""
    global owns_process
    owns_process = True
    # Libraries ask whether there is a GPU as they load. By default that starts CUDA, which a forked rank cannot use.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    if module not in sys.modules:
        gc.disable()
        try:
            import_module(module)
        finally:
            gc.freeze()
            gc.enable()
