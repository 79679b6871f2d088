"""Keeps peft from importing bitsandbytes, whose layers atoll never uses.

Where it is installed, peft imports it to look at each layer. That import downloads and runs a kernel from the hub, or
prints a warning.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

_NAME = "bitsandbytes"


@contextmanager
def without_bitsandbytes() -> Iterator[None]:
    """Within it, the package seems not to be installed. Afterwards, the caller's own code can use it with peft."""
    from peft.import_utils import is_bnb_4bit_available, is_bnb_available

    if _NAME in sys.modules:
        yield
        return

    def clear_caches() -> None:
        is_bnb_available.cache_clear()
        is_bnb_4bit_available.cache_clear()

    sys.modules[_NAME] = None  # type: ignore[assignment]
    clear_caches()
    try:
        yield
    finally:
        sys.modules.pop(_NAME, None)
        clear_caches()
