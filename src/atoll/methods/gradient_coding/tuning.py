"""Searches for the parameters of a gradient code that would have been fastest under recorded delays."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from atoll.methods.gradient_coding.replay import DelayProfile, replay
from atoll.sync.presets import SyncSettings
from atoll.sync.rounds.scheduler import RoundContext

_GRACES = (0.1, 0.3, 1.0)
_LONGEST_WINDOW = 7


def seconds_under(settings: SyncSettings, context: RoundContext, profile: DelayProfile) -> float:
    return max(time for time, _ in replay(settings.method.make_scheduler(context), profile))


def best_code(
    start: SyncSettings, fixed: Mapping[str, Any], num_runs: int, context: RoundContext, profile: DelayProfile
) -> SyncSettings:
    """Coordinate descent from `start`, over the parameters that are not `fixed`."""
    seconds: dict[SyncSettings, float] = {}

    def improve(settings: SyncSettings, changes: Iterator[dict[str, Any]]) -> SyncSettings:
        neighbors = [replace(settings, **{**change, **fixed}) for change in changes]
        for candidate in [settings, *neighbors]:
            if candidate not in seconds and _is_possible(candidate, num_runs, context.world_size):
                seconds[candidate] = seconds_under(candidate, context, profile)
        return min(seconds, key=seconds.__getitem__)

    before = None
    settings = start
    while settings != before:
        before = settings
        settings = improve(settings, ({"stragglers": count} for count in _straggler_counts(context.world_size)))
        if start.kind != "coded":
            windows = range(2, _LONGEST_WINDOW + 1)
            patterns = ({"window": window, "burst": burst} for window in windows for burst in range(1, window))
            settings = improve(settings, patterns)
            settings = improve(settings, ({"grace": grace} for grace in _GRACES))
    return settings


def _straggler_counts(num_islands: int) -> list[int]:
    # A repetition code of s costs the same as the next one whose groups are equal.
    equal_groups = {num_islands // 2**power - 1 for power in range(num_islands.bit_length())}
    return sorted({*range(1, min(num_islands, 4)), *equal_groups, num_islands} - {0})


def _is_possible(settings: SyncSettings, num_runs: int, num_islands: int) -> bool:
    if settings.kind != "coded" and settings.burst >= settings.window:
        return False
    return settings.steps_in_flight <= num_runs and settings.spare_islands < num_islands
