"""The parameters of a gradient code that would have been fastest under recorded delays."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from atoll.sync.presets import SyncSettings
from atoll.sync.rounds.replay import DelayProfile, replay
from atoll.sync.rounds.scheduler import RoundContext

_GRACES = (0.1, 0.3, 1.0)
_LONGEST_WINDOW = 7


def seconds_under(choice: SyncSettings, team: RoundContext, profile: DelayProfile) -> float:
    return max(time for time, _ in replay(choice.make_referee(team), profile))


def best_code(
    start: SyncSettings, fixed: Mapping[str, Any], num_runs: int, team: RoundContext, profile: DelayProfile
) -> SyncSettings:
    """Those in `fixed` stay as they are in `start`. The search takes the parameters in turn, until none gains."""
    seconds: dict[SyncSettings, float] = {}

    def improve(choice: SyncSettings, changes: Iterator[dict[str, Any]]) -> SyncSettings:
        for other in (choice, *(replace(choice, **{**change, **fixed}) for change in changes)):
            if other not in seconds and _is_possible(other, num_runs, team.size):
                seconds[other] = seconds_under(other, team, profile)
        return min(seconds, key=seconds.__getitem__)

    before = None
    choice = start
    while choice != before:
        before = choice
        choice = improve(choice, ({"stragglers": count} for count in _straggler_counts(team.size)))
        if start.kind != "coded":
            windows = range(2, _LONGEST_WINDOW + 1)
            choice = improve(choice, ({"window": window, "burst": b} for window in windows for b in range(1, window)))
            choice = improve(choice, ({"grace": grace} for grace in _GRACES))
    return choice


def _straggler_counts(size: int) -> list[int]:
    # A repetition code of s costs the same as the next one whose groups are equal.
    return sorted({*range(1, min(size, 4)), *(size // 2**power - 1 for power in range(size.bit_length())), size} - {0})


def _is_possible(choice: SyncSettings, num_runs: int, size: int) -> bool:
    if choice.kind != "coded" and choice.burst >= choice.window:
        return False
    return choice.runs_needed <= num_runs and choice.spare_islands < size
