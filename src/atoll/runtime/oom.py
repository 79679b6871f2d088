"""Memory for child processes: refusing more of them than fit, and telling when the system has killed one for it."""

import signal
import threading

from atoll.core import containers
from atoll.core.errors import UserError

PROCESS_BYTES = 250_000_000
"""The least private memory of a process that has loaded torch and transformers, before it holds any of a model."""
FOR_MEMORY = "for lack of memory"


def require_memory_for(num_processes: int, option: str) -> None:
    """Refuse `option`, which is about to start so many processes, if they cannot even load their libraries."""
    free_bytes = containers.free_host_memory()
    needed_bytes = num_processes * PROCESS_BYTES
    if needed_bytes > free_bytes:
        raise UserError(
            f"{option} needs at least {needed_bytes / 1e6:,.0f} MB for the processes that it starts, before any model "
            f"is loaded, and {free_bytes / 1e6:,.0f} MB is free. Start fewer processes, or allow more memory."
        )


class OomKills:
    """Tells the kernel's kills from other SIGKILLs, by its count of them. Make it before the children start."""

    def __init__(self) -> None:
        self._explained = containers.num_oom_kills()
        self._lock = threading.Lock()

    def describe_exit(self, status: int) -> str:
        """How a child ended, as a clause, which ends in `FOR_MEMORY` if that was why. Call it once for each exit."""
        if status >= 0:
            return f"exited with status {status}"
        clause = f"was killed by {_signal_name(-status)}"
        with self._lock:
            if status == -signal.SIGKILL and containers.num_oom_kills() > self._explained:
                self._explained += 1
                return f"{clause} {FOR_MEMORY}"
        return clause


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:  # Most real-time signals have no name.
        return f"signal {number}"
