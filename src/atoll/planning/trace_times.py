"""The time column of a trace: its names, and which unit its numbers have."""

import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from statistics import median_low
from typing import Any

from atoll.core.errors import UserError
from atoll.planning.hardware.machines import DAY_S

_UNITS_S = {
    **dict.fromkeys(("days", "day"), DAY_S),
    **dict.fromkeys(("hours", "hour", "h"), 3600.0),
    **dict.fromkeys(("minutes", "min"), 60.0),
    **dict.fromkeys(("seconds", "secs", "sec", "s"), 1.0),
    **dict.fromkeys(("milliseconds", "millis", "ms"), 1e-3),
    **dict.fromkeys(("microseconds", "micros", "us"), 1e-6),
    **dict.fromkeys(("nanoseconds", "nanos", "ns"), 1e-9),
}
_UNITLESS = (
    *("timestamp", "time", "ts", "date", "datetime", "eventtime", "starttime", "created", "createdat"),
    *("arrival", "arrivaltime", "arrivaltimestamp", "arrivedat"),
)
NAMED_UNITS_S = {
    # `plain_header` keeps the underscore before a bare s, so that the plural `timestamps` states no unit.
    **{f"{name}{'_s' if unit == 's' else unit}": seconds for name in _UNITLESS for unit, seconds in _UNITS_S.items()},
    **{unit: _UNITS_S[unit] for unit in ("days", "hours", "minutes", "seconds", "milliseconds", "microseconds", "ms")},
}
"""Seconds per unit, by the plain names of the columns that state their unit."""
TIME_NAMES = frozenset((*_UNITLESS, *NAMED_UNITS_S))

_UNIX_TIMES_S = (1e9, 4e9)
"""From 2001 to 2096."""
_SPREADSHEET_DAYS = (36526, 73050)
"""A spreadsheet's numbers for the days from 2000 to 2099."""
_LONGEST_FAULT_TRACE_S = 20 * 365 * DAY_S
_LONGEST_USUAL_GAP_S = 30


def plain_header(name: Any) -> str:
    """`Arrival time (ms)` and `arrival_time_ms` are one name."""
    words = re.findall(r"[^\s_()\[\]-]+", str(name).lower())
    return "".join(words[:-1]) + "_s" if words[-1:] == ["s"] else "".join(words)


class TimeColumn:
    """Collects a trace's times. Their unit may follow only from all of them together."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._values: list[float] = []
        self._has_dates = False
        self.name = ""

    def add(self, place: str, name: str, value: Any) -> None:
        is_date = bool(re.search(r"[0-9][-/:][0-9]", str(value)))
        if not self._values:
            self.name = name
            self._has_dates = is_date
        elif is_date != self._has_dates:
            raise UserError(f"{place}: dates and numbers are mixed. Give all times in one form.")
        elif name != self.name and plain_header(name) != plain_header(self.name):
            raise UserError(f"{place}: the time is in {name!r}, but above in {self.name!r}. Use one name.")
        self._values.append(_date_s(place, str(value)) if is_date else bounded_number(place, "time", value, 1e19))

    def fault_times_s(self, is_bamboo: bool) -> list[float]:
        """In seconds. Bamboo's traces count milliseconds, and InfiniteHBD's `event_time` counts days."""
        unit_s = self._certain_unit_s()
        if unit_s is None:
            if not is_bamboo and plain_header(self.name) != "eventtime":
                raise self._ambiguous_unit_error("They may be in days, seconds or milliseconds")
            unit_s = 1e-3 if is_bamboo else DAY_S
            if self._span * unit_s > _LONGEST_FAULT_TRACE_S and not is_bamboo:
                raise self._ambiguous_unit_error(f"In days, they would cover {self._span / 365:,.0f} years")
        return [value * unit_s for value in self._values]

    def request_times_s(self, columns: Sequence[str], notes: list[str]) -> list[float]:
        """In seconds. `columns` are all that the trace has, by which a public one is known."""
        unit_s = self._certain_unit_s() or _public_unit_s({*map(plain_header, columns)})
        if unit_s is None:
            self._require_like_seconds(columns)
            unit_s = 1.0
            notes.append(
                f"The trace's {self.name} names no unit, and is read as seconds: {len(self._values):,} requests in "
                f"{self._span:,.1f} s. If it counts milliseconds, name it timestamp_ms."
            )
        return [value * unit_s for value in self._values]

    @property
    def _span(self) -> float:
        return max(self._values) - min(self._values)

    def _certain_unit_s(self) -> float | None:
        if self._has_dates:
            return 1.0
        if named_s := NAMED_UNITS_S.get(plain_header(self.name)):
            return named_s
        first = min(self._values)
        last = max(self._values)
        for unit_s in (1.0, 1e-3, 1e-6, 1e-9):
            if _UNIX_TIMES_S[0] <= first * unit_s and last * unit_s <= _UNIX_TIMES_S[1]:
                return unit_s
        return None

    def _require_like_seconds(self, columns: Sequence[str]) -> None:
        if "inputlength" in map(plain_header, columns):
            raise self._ambiguous_unit_error(
                "With these columns, Mooncake counts milliseconds and Qwen-Bailian seconds"
            )
        times = sorted(set(self._values))
        gap = median_low([later - earlier for earlier, later in pairwise(times)] or [0])
        if gap >= _LONGEST_USUAL_GAP_S:
            raise self._ambiguous_unit_error(f"In seconds, requests would come only every {gap:,.0f} s")
        if _SPREADSHEET_DAYS[0] <= times[0] <= _SPREADSHEET_DAYS[1] and 0 < self._span < 1:
            raise self._ambiguous_unit_error("They look like a spreadsheet's dates, which count days")

    def _ambiguous_unit_error(self, reason: str) -> UserError:
        return UserError(
            f"{self._path}: the times in {self.name!r} have no unit. {reason}. "
            "Rename that column to time_s, time_ms, time_us, time_ns, time_hours or time_days."
        )


def bounded_number(place: str, what: str, value: Any, maximum: float) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number <= maximum:
        form = "with a point before any decimals and no other separator"
        limit = f"{maximum:,.0f}" if maximum < 1e9 else f"{maximum:g}"
        raise UserError(f"{place}: the {what} {str(value)[:40]!r} must be a number from 0 to {limit}, {form}.")
    return number


def _public_unit_s(columns: set[str]) -> float | None:
    if {"timestamp", "inputlength", "chatid"} <= columns:  # Qwen-Bailian, which has Mooncake's columns too.
        return 1.0
    if {"timestamp", "inputlength", "hashids"} <= columns:  # Mooncake.
        return 1e-3
    is_burstgpt = {"timestamp", "requesttokens", "logtype"} <= columns
    is_vidur = {"arrivedat", "numprefilltokens"} <= columns
    return 1.0 if is_burstgpt or is_vidur else None


def _date_s(place: str, value: str) -> float:
    try:
        moment = datetime.fromisoformat(value.strip().removesuffix(" UTC"))
    except ValueError:
        raise UserError(f"{place}: the time {value[:40]!r} must be written as 2024-05-17 09:30:00.25.") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
