"""Kernels that CUDA has and the CPU lacks, or has as several ops. They keep CUDA's argument checks and its rounding."""

from strict.dispatch import Kernel, lazily
from strict.reference import attention, efficient, foreach, int4, matmul, pointwise, sdpa


def kernels():
    """By op name."""
    formulas = attention.FORMULAS | efficient.FORMULAS | sdpa.FORMULAS | matmul.FORMULAS | pointwise.FORMULAS
    formulas |= int4.FORMULAS
    found = {name: lazily(Kernel, name, formula) for name, formula in formulas.items()}
    return found | foreach.kernels() | {"_grouped_mm": matmul.grouped_mm, "native_dropout": pointwise.native_dropout}


def install(library):
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        library.impl("scaled_dot_product_attention", sdpa.scaled_dot_product_attention, key)
