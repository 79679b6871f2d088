"""Compares each fast kernel with the reference before its first use, so that a faulty one changes no result."""

import sys
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import ClassVar

import torch
from torch import Tensor

Trial = Callable[[], Iterable[tuple[Tensor, Tensor]]]
"""Runs a fast kernel and the reference on inputs of its own, and gives their results in pairs, in that order.

It must run the very binary that the caller will, and draw nothing from torch's global random generators.
"""

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""The largest error of any element, as a share of the reference's largest element."""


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

    def _record(self, key: tuple[str, Hashable], fault: str | None) -> None:
        kernel, _ = key
        is_news = not any(name == kernel and known for (name, _), known in self.verdicts.items())
        self.verdicts[key] = fault
        if fault and is_news:
            self._say(f"Using the slower reference in place of the GPU kernel {kernel}, since {fault}.")


def _find_fault(trial: Trial, tolerance: float) -> str | None:
    try:
        pairs = [(fast.detach().cpu().double(), reference.detach().cpu().double()) for fast, reference in trial()]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton, its compiler and the driver each have errors of their own.
        first_line = str(error).strip().partition("\n")[0].rstrip(".")
        return f"it failed with {type(error).__name__}: {first_line}"
    assert pairs, "a trial must compare something"
    for fast, reference in pairs:
        if fast.shape != reference.shape:
            return f"it gave the shape {tuple(fast.shape)} for {tuple(reference.shape)}"
        difference = (fast - reference).abs().max().item()
        # NaN fails this comparison too.
        if not difference <= tolerance * reference.abs().max().item():
            return f"its result is off by {difference:.2g}"
    return None


def _print_to_stderr(message: str) -> None:
    print(message, file=sys.stderr)
