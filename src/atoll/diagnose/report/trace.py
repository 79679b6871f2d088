"""The recording in Chrome's trace event format, which Perfetto opens."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import msgspec

from atoll.diagnose.analysis import headline
from atoll.diagnose.doctor import Diagnosis
from atoll.diagnose.entries import Incident, Notice, StepEntry
from atoll.diagnose.report.timeline import lay_out, microseconds
from atoll.diagnose.report.totals import PARTS, by_island, parts_s

_FINDINGS = 1
_ISLANDS = 2
_FIRST_TRACK = 3
"""A thread with the number of a process would be taken for that process's own."""
Event = dict[str, Any]


def encode(diagnosis: Diagnosis) -> Iterator[bytes]:
    """In pieces, since a trace is larger than its recording."""
    yield b'{"displayTimeUnit":"ms","traceEvents":['
    for index, event in enumerate(_events(diagnosis)):
        yield (b",\n" if index else b"\n") + msgspec.json.encode(event)
    yield b"\n]}\n"


def _events(diagnosis: Diagnosis) -> Iterator[Event]:
    tracks = {name: {"pid": _ISLANDS, "tid": tid} for tid, name in enumerate(by_island(diagnosis), _FIRST_TRACK)}
    for pid, name in ((_FINDINGS, "Findings"), (_ISLANDS, "Islands")):
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
    for name, track in tracks.items():
        yield _name(track, name)
    keys = []
    starts = []
    ends = []
    for placed in lay_out(diagnosis.rounds):
        keys.append((placed[0][0].epoch, placed[0][0].step))
        starts.append(min(start for _, start in placed))
        ends.append(max(start + microseconds(step.seconds) for step, start in placed))
        for step, start in placed:
            yield from _slices(step, start, tracks[step.island])
    for other in diagnosis.others:
        if isinstance(other, Incident | Notice):
            index = bisect_right(keys, (other.epoch, other.step))
            name = other.what if isinstance(other, Incident) else "set aside" if other.aside else "taken back"
            mark = {"ph": "i", "s": "t", "name": name, "cat": "incident", "ts": ends[index - 1] if index else 0}
            yield mark | tracks[other.island] | {"args": msgspec.structs.asdict(other)}
    # Slices on one track must nest, and findings overlap freely.
    for tid, finding in enumerate(diagnosis.findings, _FIRST_TRACK + len(tracks)):
        inside = [index for index, (_, step) in enumerate(keys) if finding.first_step <= step <= finding.last_step]
        earlier = (end for end, (_, step) in zip(ends, keys, strict=True) if step < finding.first_step)
        start = min(starts[index] for index in inside) if inside else max(earlier, default=0)
        end = max((ends[index] for index in inside), default=start)
        track = {"pid": _FINDINGS, "tid": tid}
        yield _name(track, finding.kind)
        yield _slice(track, "finding", headline(finding), start, end) | {"args": msgspec.structs.asdict(finding)}


def _slices(step: StepEntry, start: int, track: dict[str, int]) -> Iterator[Event]:
    end = start + microseconds(step.seconds)
    details = {"step": step.step, "epoch": step.epoch, "tokens": step.tokens, "islands": step.islands}
    yield _slice(track, "step", f"step {step.step}", start, end) | {"args": details}
    for part, seconds in zip(PARTS, parts_s(step), strict=True):
        if (stop := min(start + microseconds(seconds), end)) > start:
            yield _slice(track, "part", part, start, stop)
            start = stop


def _slice(track: dict[str, int], category: str, name: str, start: int, end: int) -> Event:
    return {"ph": "X", "name": name, "cat": category, "ts": start, "dur": end - start, **track}


def _name(track: dict[str, int], name: str) -> Event:
    return {"ph": "M", "name": "thread_name", "args": {"name": name}, **track}
