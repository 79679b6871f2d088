"""Classifies a failure by its error text as one of infrastructure, framework or script (Acme), and gives advice."""

import re
from typing import NamedTuple

from atoll.diagnose.entries import FailureClass, FindingKind

MEMORY_ADVICE = "Give it more memory, or use a lower --micro-tokens, --recompute all, --lora or fewer --islands."


class FailureDiagnosis(NamedTuple):
    kind: FindingKind
    failure_class: FailureClass
    advice: str


_RULES = (
    (
        r"out of memory|OutOfMemory|MemoryError|can't allocate memory|cannot allocate memory|bad_alloc|ALLOC_FAILED",
        FailureDiagnosis("out_of_memory", "framework", MEMORY_ADVICE),
    ),
    (r"NaN or infinite", FailureDiagnosis("bad_numbers", "framework", "Try a lower --lr, or --dtype float32.")),
    (
        r"device-side assert",
        FailureDiagnosis("crash", "framework", "An index was out of range. Check that the tokenizer is the model's."),
    ),
    (
        r"\bECC\b|\bXid\b|NVLink|CUDA error|CUDA driver|cuDNN|cuBLAS|NCCL|fallen off the bus|machine check",
        FailureDiagnosis(
            "crash", "infrastructure", "Its device is at fault. Go on without it, and test it with atoll probe."
        ),
    ),
    (
        r"No space left|quota exceeded|File too large|Input/output error|Read-only file system|Stale file handle",
        FailureDiagnosis("crash", "infrastructure", "Its disk is full or broken. Fix that, and run its command again."),
    ),
    (
        r"Network is (down|unreachable)|No route to host|Connection (reset|refused)",
        FailureDiagnosis("crash", "infrastructure", "Check its network with atoll probe, and run its command again."),
    ),
    (
        r"FileNotFound|No such file|ImportError|ModuleNotFound|SyntaxError|NameError|TypeError|"
        r"Permission ?(Error|denied)|AttributeError|KeyError|ValueError| --[a-z]+",
        FailureDiagnosis("crash", "script", "Starting it again will not help. Fix what the error names first."),
    ),
    (
        r"RuntimeError|AssertionError|IndexError|ZeroDivisionError|OverflowError",
        FailureDiagnosis("crash", "framework", "Run its command again. If the error returns, it is a bug to report."),
    ),
)
_UNKNOWN = FailureDiagnosis("crash", "unknown", "Read that island's own output, and run its command again.")


def classify(error: str) -> FailureDiagnosis:
    """The first rule that matches wins, so the most specific rules come first."""
    return next((diagnosis for pattern, diagnosis in _RULES if re.search(pattern, error, re.IGNORECASE)), _UNKNOWN)
