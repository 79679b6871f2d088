"""Failure detection: tells dead and stuck islands from slow ones. It does no I/O and reads no clock."""

from collections.abc import Callable

_HALF_LIFE_S = 20.0
_MAX_TIMEOUT_FACTOR = 10
_WARMING_UP_S = 900.0


class Liveness:
    """A peer is lost when nothing has come from it for `timeout_s`, or for twice a silence that it lately survived."""

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self._last_heard: dict[str, float] = {}
        self._longest_s: dict[str, float] = {}
        self._last_check: float | None = None

    def hear(self, peer: str, when: float) -> None:
        gap_s = when - self._last_heard.setdefault(peer, when)
        if gap_s > 0:
            decayed_s = self._longest_s.get(peer, 0.0) * 0.5 ** (gap_s / _HALF_LIFE_S)
            self._longest_s[peer] = max(gap_s, decayed_s)
            self._last_heard[peer] = when

    def forget(self, peer: str) -> None:
        self._last_heard.pop(peer, None)
        self._longest_s.pop(peer, None)

    def overslept(self, now: float) -> bool:
        """Call it several times in each timeout. If this process was itself frozen, no peer's silence counts."""
        before = self._last_check
        self._last_check = now
        if before is None or now - before < self.timeout_s / 2:
            return False
        self._last_heard = dict.fromkeys(self._last_heard, now)
        self._longest_s = {}
        return True

    def silent(self, now: float, quiet_s: Callable[[str], float]) -> dict[str, float]:
        """Who is lost, after how long. `quiet_s` gives the time since a peer's last byte of any kind arrived."""
        suspects = [peer for peer, heard in self._last_heard.items() if now - heard > self.timeout_s / 4]
        for peer in suspects:
            self.hear(peer, now - quiet_s(peer))
        return {peer: now - heard for peer, heard in self._last_heard.items() if now - heard > self._timeout_of(peer)}

    def _timeout_of(self, peer: str) -> float:
        return min(max(self.timeout_s, 2 * self._longest_s.get(peer, 0.0)), _MAX_TIMEOUT_FACTOR * self.timeout_s)


class ProgressWatchdog:
    """Watches this island's own training, which counts as stuck after ten times its longest pause so far."""

    def __init__(self, timeout_s: float, now: float) -> None:
        self.num_islands = 1
        self.last_progress = now
        self._warming_up = True
        self._longest_s = timeout_s
        self._longest_shared_s = 0.0

    def beat(self, now: float, warming_up: bool) -> None:
        """`warming_up` says that what comes next has no precedent, as a first step or a compilation has none."""
        self._longest_s = max(self._longest_s, now - self.last_progress)
        self._longest_shared_s = max(self._longest_shared_s, (now - self.last_progress) * self.num_islands)
        self.last_progress = now
        self._warming_up = warming_up

    def stuck_s(self, now: float) -> float:
        """For how long nothing has moved, or 0 if that is not too long."""
        # Fewer islands take longer steps.
        usual_s = max(self._longest_s, self._longest_shared_s / self.num_islands)
        allowed_s = _MAX_TIMEOUT_FACTOR * usual_s
        if self._warming_up:
            allowed_s = max(allowed_s, _WARMING_UP_S)
        idle_s = now - self.last_progress
        return idle_s if idle_s > allowed_s else 0.0
