"""Which aten ops have a kernel for CUDA or for MPS, by the table that torch's wheel ships."""

import importlib.util
import re
from functools import cache
from pathlib import Path

_ONLY_SINCE_2_12 = {"mps": {"linalg_qr", "linalg_qr.out"}, "cuda": set()}
"""atoll also runs on torch 2.11."""
_COMPOSITE_ON_MPS = {"_fused_rms_norm_backward"}
"""MPS never reaches these, since it differentiates the parts of their forward op."""


@cache
def _dispatch_keys():
    package = Path(importlib.util.find_spec("torchgen").origin).parent
    text = (package / "packaged/ATen/native/native_functions.yaml").read_text()
    keys = {}
    delegates = {}
    for entry in text.split("\n- func: ")[1:]:
        name = entry.partition("(")[0]
        lines = re.findall(r"^    ([\w, ]+): \S+", entry, re.MULTILINE)
        keys[name] = {key.strip() for line in lines for key in line.split(",")}
        if "ufunc_inner_loop" in entry:
            keys[name] |= {"CPU", "CUDA"}
        if delegate := re.search(r"structured_delegate: (\S+)", entry):
            delegates[name] = delegate[1]
    for name, delegate in delegates.items():
        keys[name] |= keys[delegate]
    return keys


@cache
def is_missing(name, kind):
    """`name` is an op with its overload, such as `add.Tensor`."""
    if name in _ONLY_SINCE_2_12[kind]:
        return True
    keys = _dispatch_keys().get(name)
    if not keys or name in _COMPOSITE_ON_MPS:
        return False
    return kind.upper() not in keys and not any(key.startswith("Composite") for key in keys)


def has_cuda_kernel(name):
    return "CUDA" in _dispatch_keys().get(name, ())
