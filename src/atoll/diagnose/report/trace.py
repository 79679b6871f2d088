"""Exports the recording in Chrome's trace event format, which Perfetto opens.

The islands' clocks differ, so the time axis rests on durations and shared steps, and never on a time of day.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from statistics import median_low
from typing import Any, NamedTuple

import msgspec

from atoll.diagnose.analysis import headline
from atoll.diagnose.doctor import Diagnosis
from atoll.diagnose.entries import Finding, Incident, Notice, StepEntry
from atoll.diagnose.report.islands import PHASES, phase_seconds, steps_by_island

_FINDINGS_PID = 1
_ISLANDS_PID = 2
_FIRST_TID = 3
"""A thread with the number of a process would be taken for that process's main thread."""
_ALIGN_EVERY = 64
"""Tracks are aligned again after this many steps, since clocks also run at different rates."""

_Event = dict[str, Any]
_Track = dict[str, int]


class _StepTimes(NamedTuple):
    """The first start and the last end of a step on any island, in microseconds."""

    epoch: str
    step: int
    start: int
    end: int


def encode(diagnosis: Diagnosis) -> Iterator[bytes]:
    """Yields the file in chunks, since a trace is larger than its recording."""
    yield b'{"displayTimeUnit":"ms","traceEvents":['
    for index, event in enumerate(_events(diagnosis)):
        yield (b",\n" if index else b"\n") + msgspec.json.encode(event)
    yield b"\n]}\n"


def _events(diagnosis: Diagnosis) -> Iterator[_Event]:
    for pid, name in ((_FINDINGS_PID, "Findings"), (_ISLANDS_PID, "Islands")):
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
    tracks = {}
    for tid, island in enumerate(steps_by_island(diagnosis), _FIRST_TID):
        tracks[island] = {"pid": _ISLANDS_PID, "tid": tid}
        yield _track_name(tracks[island], island)
    times = []
    for placed in _place_steps(diagnosis.rounds):
        first_entry = placed[0][0]
        first_start = min(start for _, start in placed)
        last_end = max(start + _microseconds(entry.seconds) for entry, start in placed)
        times.append(_StepTimes(first_entry.epoch, first_entry.step, first_start, last_end))
        for entry, start in placed:
            yield from _step_slices(entry, start, tracks[entry.island])
    for other in diagnosis.others:
        if isinstance(other, Incident | Notice):
            yield _instant(other, times, tracks[other.island])
    # Slices on one track must nest, and findings overlap freely, so each has a track of its own.
    for tid, finding in enumerate(diagnosis.findings, _FIRST_TID + len(tracks)):
        track = {"pid": _FINDINGS_PID, "tid": tid}
        yield _track_name(track, finding.kind)
        yield _finding_slice(finding, times, track)


def _step_slices(entry: StepEntry, start: int, track: _Track) -> Iterator[_Event]:
    end = start + _microseconds(entry.seconds)
    details = {"step": entry.step, "epoch": entry.epoch, "tokens": entry.tokens, "islands": entry.islands}
    yield _slice(track, "step", f"step {entry.step}", start, end) | {"args": details}
    for phase, seconds in zip(PHASES, phase_seconds(entry), strict=True):
        stop = min(start + _microseconds(seconds), end)
        if stop > start:
            yield _slice(track, "part", phase, start, stop)
            start = stop


def _instant(entry: Incident | Notice, times: Sequence[_StepTimes], track: _Track) -> _Event:
    name = entry.what if isinstance(entry, Incident) else ("set aside" if entry.aside else "taken back")
    num_before = bisect_right(times, (entry.epoch, entry.step), key=lambda step: (step.epoch, step.step))
    time = times[num_before - 1].end if num_before else 0
    details = msgspec.structs.asdict(entry)
    return {"ph": "i", "s": "t", "name": name, "cat": "incident", "ts": time, **track, "args": details}


def _finding_slice(finding: Finding, times: Sequence[_StepTimes], track: _Track) -> _Event:
    inside = [step for step in times if finding.first_step <= step.step <= finding.last_step]
    if inside:
        start = min(step.start for step in inside)
        end = max(step.end for step in inside)
    else:
        start = end = max((step.end for step in times if step.step < finding.first_step), default=0)
    return _slice(track, "finding", headline(finding), start, end) | {"args": msgspec.structs.asdict(finding)}


def _slice(track: _Track, category: str, name: str, start: int, end: int) -> _Event:
    return {"ph": "X", "name": name, "cat": category, "ts": start, "dur": end - start, **track}


def _track_name(track: _Track, name: str) -> _Event:
    return {"ph": "M", "name": "thread_name", "args": {"name": name}, **track}


def _place_steps(rounds: Sequence[Sequence[StepEntry]]) -> Iterator[list[tuple[StepEntry, int]]]:
    """Yields the entries of each step, each with its start in microseconds.

    An island's steps never overlap. Tracks are shifted so that shared steps usually end together. Aligning every step
    would count a delay twice where one island falls behind and then catches up.
    """
    free_at: dict[str, int] = {}
    previous_islands: set[str] = set()
    for _, group in groupby(rounds, _alignment_block):
        block = list(group)
        tracks: dict[str, list[StepEntry]] = {entry.island: [] for entry in block[0]}
        for entries in block:
            for entry in entries:
                tracks[entry.island].append(entry)
        edges = {name: [0, *accumulate(_microseconds(entry.seconds) for entry in tracks[name])] for name in tracks}
        reference_ends = next(iter(edges.values()))[1:]
        shifts = {
            name: median_low([reference - end for reference, end in zip(reference_ends, own[1:], strict=True)])
            for name, own in edges.items()
        }
        earliest = 0 if previous_islands & tracks.keys() else max(free_at.values(), default=0)
        base = max(max(free_at.get(name, 0), earliest) - shift for name, shift in shifts.items())
        for index in range(len(block)):
            yield [(own[index], base + shifts[name] + edges[name][index]) for name, own in tracks.items()]
        free_at |= {name: base + shifts[name] + edges[name][-1] for name in tracks}
        previous_islands = set(tracks)


def _alignment_block(entries: Sequence[StepEntry]) -> tuple[str, int, set[str]]:
    return entries[0].epoch, entries[0].step // _ALIGN_EVERY, {entry.island for entry in entries}


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)
