"""When to restart a child process that keeps crashing."""

from dataclasses import dataclass

MAX_RESTARTS = 5
FIRST_DELAY_S = 0.5
_MAX_DELAY_S = 60.0
_HEALTHY_S = 60.0


@dataclass
class CrashHistory:
    """One child's crashes in a row. A minute of useful work between two crashes starts the count again."""

    num_crashes: int = 0
    num_oom_kills: int = 0
    """How many of those crashes were for lack of memory."""

    def record(self, worked_s: float, is_oom_kill: bool) -> None:
        if worked_s >= _HEALTHY_S:
            self.num_crashes = 0
            self.num_oom_kills = 0
        self.num_crashes += 1
        if is_oom_kill:
            self.num_oom_kills += 1

    @property
    def is_over_limit(self) -> bool:
        return self.num_crashes > MAX_RESTARTS

    @property
    def restart_delay_s(self) -> float:
        """Exponential backoff."""
        doublings = min(self.num_crashes - 1, 20)
        return min(FIRST_DELAY_S * 2.0**doublings, _MAX_DELAY_S)
