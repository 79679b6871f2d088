"""Compares each fast kernel with the reference before its first use, so that a faulty one changes no result."""

import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from typing import ClassVar

import torch
from torch import Tensor

Trial = Callable[[], Iterable[tuple[Tensor, Tensor]]]
"""Runs a fast kernel and the reference on inputs of its own, and gives their results in pairs, in that order.

It must run the very binary that the caller will, and draw nothing from torch's global random generators. It runs
without autograd and autocast, since its caller may be anywhere in a forward or backward pass.
"""

AMPERE = (8, 0)
"""The compute capability from which Triton, FlashAttention and bf16 run."""

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""The largest error as a share of the reference's largest element, and the error's norm as a share of its norm."""
_NO_TRITON = "Triton is not installed"

_in_trial = ContextVar("in_trial", default=False)


def empty_output(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Memory for a kernel to write floats to. In a trial it holds NaN, which shows any element that is left out."""
    output = torch.empty(tuple(shape), dtype=dtype, device=device)
    return output.fill_(torch.nan) if _in_trial.get() else output


class KernelChecks:
    verdicts: ClassVar[dict[tuple[str, Hashable], str | None]] = {}
    """For each kernel and variant that this process has tried, why it is not used, or None if it passed."""
    _lock = threading.RLock()

    def __init__(self, say: Callable[[str], None] | None = None) -> None:
        self._say = say or _print_to_stderr

    def passes(self, kernel: str, variant: Hashable, dtype: torch.dtype, trial: Trial) -> bool:
        """Whether to use `kernel`. `variant` holds all that selects its binary, and `dtype` sets the tolerance."""
        key = kernel, (variant, dtype)
        if key not in self.verdicts:
            with self._lock:
                if key not in self.verdicts:
                    self._record(key, _find_fault(trial, _TOLERANCES[dtype]))
        return self.verdicts[key] is None

    def reject(self, kernel: str, variant: Hashable, dtype: torch.dtype, error: Exception) -> None:
        """For a kernel that has failed before its trial could begin."""
        with self._lock:
            self._record((kernel, (variant, dtype)), _describe(error))

    def _record(self, key: tuple[str, Hashable], fault: str | None) -> None:
        kernel, _ = key
        if fault == _NO_TRITON:
            subject = "the Triton kernels"
            is_news = _NO_TRITON not in self.verdicts.values()
        else:
            subject = f"the GPU kernel {kernel}"
            is_news = not any(name == kernel and known for (name, _), known in self.verdicts.items())
        self.verdicts[key] = fault
        if fault and is_news:
            self._say(f"Using the slower reference in place of {subject}, since {fault}.")


def _find_fault(trial: Trial, tolerance: float) -> str | None:
    try:
        pairs = _run(trial)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton, its compiler and the driver each have errors of their own.
        return _describe(error)
    assert pairs, "a trial must compare something"
    for fast, reference in pairs:
        if fast.shape != reference.shape:
            return f"it gave the shape {tuple(fast.shape)} for {tuple(reference.shape)}"
        errors = (fast - reference).abs()
        # NaN fails these comparisons too.
        if not (errors.max() <= tolerance * reference.abs().max() and errors.norm() <= tolerance * reference.norm()):
            return f"its result is off by {errors.max().item():.2g}"
    return None


def _describe(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name == "triton":
        return _NO_TRITON
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"it failed with {type(error).__name__}: {first_line}"


def _run(trial: Trial) -> list[tuple[Tensor, Tensor]]:
    accelerator = torch.accelerator.current_accelerator()
    without_autocast = torch.autocast(accelerator.type, enabled=False) if accelerator else nullcontext()
    token = _in_trial.set(True)
    try:
        with torch.no_grad(), without_autocast:
            return [(fast.detach().cpu().double(), reference.detach().cpu().double()) for fast, reference in trial()]
    finally:
        _in_trial.reset(token)


def _print_to_stderr(message: str) -> None:
    print(message, file=sys.stderr)
