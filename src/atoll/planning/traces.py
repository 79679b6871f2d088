"""Reads traces of machine faults or spot instances (`--faults`), and of serving requests (`--requests`)."""

import csv
import re
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from atoll.core.errors import UserError
from atoll.core.records import ReadNotes, Record
from atoll.data.readers.files import format_of, open_text
from atoll.data.readers.json_stream import read_json
from atoll.data.readers.table import read_table, table_lines, top_lines
from atoll.planning.trace_times import TIME_NAMES, TimeColumn, bounded_number, plain_header

MAX_EVENTS = 1_000_000
MAX_REQUESTS = 30_000_000
_MAX_TOKENS = 2**24
_MAX_NAME_CHARS = 1000
_MAX_SPOT_LINE_CHARS = 2000


class _Column(NamedTuple):
    usual: Collection[str]
    others: Collection[str] = ()
    """Names that count only if the trace has none of the usual ones, since they may also mean something else."""

    def among(self, names: Sequence[str]) -> list[str]:
        usual = [name for name in names if plain_header(name) in self.usual]
        return usual or [name for name in names if plain_header(name) in self.others]


_EVENT_COLUMNS = (
    _Column(("eventtime", "days", "hours", "seconds", "milliseconds"), TIME_NAMES),
    _Column(("eventtype", "event"), ("type", "action")),
    _Column(("nodeid", "node", "machine"), ("nodename", "machineid", "host", "hostname", "instance", "instanceid")),
)
_EVENTS = {"faultstart": (False, -1), "faultend": (False, 1), "add": (True, 1), "remove": (True, -1)}
"""Whether each is of spot instances, and whether a machine comes or goes."""
_REQUEST_COLUMNS = (
    _Column(("timestamp", "time", "seconds"), TIME_NAMES),
    _Column(
        ("contexttokens", "prompttokens", "inputtokens"),
        ("requesttokens", "inputlength", "inputlen", "promptlength", "promptlen", "numprefilltokens"),
    ),
    _Column(
        ("generatedtokens", "completiontokens", "outputtokens"),
        ("responsetokens", "outputlength", "outputlen", "responselength", "numdecodetokens"),
    ),
)


@dataclass(frozen=True)
class FaultTrace:
    downtime: dict[int, list[tuple[float, float]]]
    """For each machine that was ever down, the intervals in seconds."""
    machines: int
    length_s: float
    is_spot: bool


class TracedRequest(NamedTuple):
    time_s: float
    prompt_tokens: int
    output_tokens: int

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens


class _Event(NamedTuple):
    time_s: float
    is_spot: bool
    change: int
    machine: str
    place: str


def read_faults(name: str, machines: int | None) -> FaultTrace:
    path = _trace_path(name, "--faults")
    times = TimeColumn(path)
    headerless = _spot_lines(path)
    untimed = []
    wanted = "event_time (in days) or seconds, event_type and node_id"
    for place, _, chosen, (time, kind, machine) in _read_rows(path, headerless, _EVENT_COLUMNS, wanted, MAX_EVENTS):
        if plain_header(kind) not in _EVENTS:
            raise UserError(f"{place}: the event {str(kind)[:40]!r} is not fault_start, fault_end, add or remove.")
        if len(str(machine)) > _MAX_NAME_CHARS:
            raise UserError(f"{place}: the machine's name is longer than {_MAX_NAME_CHARS:,} characters. Shorten it.")
        times.add(place, chosen[0], time)
        untimed.append((*_EVENTS[plain_header(kind)], str(machine).strip(), place))
    times_s = times.fault_times_s(is_bamboo=headerless is not None) if untimed else []
    events = [_Event(time_s, *rest) for time_s, rest in zip(times_s, untimed, strict=True)]
    events.sort(key=lambda event: event.time_s)
    if len({event.is_spot for event in events}) > 1:
        raise UserError(f"{path} mixes faults with spot instances that are added and removed. Give one kind.")
    if not events or events[-1].time_s - events[0].time_s < 1:
        raise UserError(f"{path} covers no time. It needs events at least a second apart.")
    found = _spot_downtime(events) if events[0].is_spot else _fault_downtime(events)
    if machines and machines < found.machines:
        raise UserError(f"--trace-machines is {machines:,}, but {path} has {found.machines:,}.")
    if machines and found.is_spot:
        raise UserError("--trace-machines is for traces of faults. A spot trace names every machine.")
    return FaultTrace(found.downtime, machines or found.machines, found.length_s, found.is_spot)


def read_requests(name: str, notes: list[str] | None = None) -> list[TracedRequest]:
    """In order of time, from 0. What had to be assumed is added to `notes`."""
    path = _trace_path(name, "--requests")
    times = TimeColumn(path)
    counts = []
    columns: list[str] = []
    wanted = "TIMESTAMP, ContextTokens and GeneratedTokens, or those of BurstGPT, Mooncake or Vidur"
    for place, names, chosen, (time, prompt, output) in _read_rows(path, None, _REQUEST_COLUMNS, wanted, MAX_REQUESTS):
        columns = columns or names
        times.add(place, chosen[0], time)
        counts.append((_token_count(place, prompt), _token_count(place, output)))
    if not counts:
        raise UserError(f"{path} holds no request.")
    times_s = times.request_times_s(columns, [] if notes is None else notes)
    start_s = min(times_s)
    requests = [TracedRequest(time_s - start_s, *count) for time_s, count in zip(times_s, counts, strict=True)]
    return sorted(requests, key=lambda request: request.time_s)


def _trace_path(name: str, option: str) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"{option} {name} is not a file.")
    if format_of(path) not in ("json", "csv", "tsv"):
        raise UserError(f"{option} takes a table as .csv, .tsv, .json or .jsonl, not {path.name}.")
    return path


def _read_rows(
    path: Path, records: Iterable[Record] | None, columns: Sequence[_Column], wanted: str, limit: int
) -> Iterator[tuple[str, list[str], list[str], list[Any]]]:
    """Each row's place, all its names, the one that each of the `columns` has, and their values."""

    def is_header(names: Sequence[str]) -> bool:
        return all(column.among(names) for column in columns)

    if records is None:
        separator = "\t" if format_of(path) == "tsv" else ","
        records = read_json(path) if format_of(path) == "json" else read_table(path, separator, is_header, ReadNotes())
    names: list[str] = []
    chosen: list[str] = []
    try:
        for count, (place, fields) in enumerate(records):
            if count == limit:
                raise UserError(f"{path} has more than {limit:,} rows. Give a part of it.")
            if names != list(fields):
                names = list(fields)
                found = [column.among(names) for column in columns]
                if twice := next((each for each in found if len(each) > 1), None):
                    raise UserError(f"{place}: {twice[0]!r} and {twice[1]!r} mean the same. Keep one of them.")
                chosen = [each[0] for each in found if each]
            if len(chosen) < len(columns):
                raise UserError(f"{place}: the columns must be {wanted}, and they are {', '.join(names)[:200]!r}.")
            if blank := next((name for name in chosen if fields[name] is None or not str(fields[name]).strip()), None):
                raise UserError(f"{place}: {blank} is empty.")
            yield place, names, chosen, [fields[name] for name in chosen]
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _spot_lines(path: Path) -> Iterator[Record] | None:
    """A table with no header is in Bamboo's form: milliseconds, add or remove, and a name. None for any other."""
    if format_of(path) == "json":
        return None
    with open_text(path) as file:
        top = [line[:_MAX_SPOT_LINE_CHARS] for line in top_lines(table_lines(path, file))[0]]
    rows = (re.match(r'.{0,40}?([,;\t|]) *"?(add|remove)\b', line, re.IGNORECASE) for line in top)
    first, match = next(((index, match) for index, match in enumerate(rows) if match), (0, None))
    if not match or any(re.search(r"[,;\t|]\s*[^,;\t|\s]+.*[,;\t|]\s*\w", line) for line in top[:first]):
        return None

    def records() -> Iterator[Record]:
        with open_text(path) as file:
            for number, line in enumerate(islice(table_lines(path, file), first, None), start=first + 1):
                if len(line) > _MAX_SPOT_LINE_CHARS:
                    raise UserError(f"{path}, line {number} is longer than {_MAX_SPOT_LINE_CHARS:,} characters.")
                row = next(csv.reader([line], delimiter=match[1], skipinitialspace=True), [])
                cells = [cell.strip() for cell in row if cell.strip()]
                if len(cells) not in (0, 3):
                    raise UserError(f"{path}, line {number}: give milliseconds, add or remove, and a machine's name.")
                if cells:
                    yield Record(f"{path}, line {number}", dict(zip(("time", "event", "node"), cells, strict=True)))

    return records()


def _token_count(place: str, value: Any) -> int:
    number = bounded_number(place, "count of tokens", value, _MAX_TOKENS)
    has_thousands_point = re.search(r"\.[0-9]{3}\s*$", str(value))
    if number % 1 or has_thousands_point:
        raise UserError(f"{place}: the count of tokens {str(value)[:40]!r} must be a whole number, with no separator.")
    return max(int(number), 1)


def _fault_downtime(events: list[_Event]) -> FaultTrace:
    """A machine is down while any of its faults lasts. One that ends without a start began before the trace."""
    start_s = events[0].time_s
    length_s = events[-1].time_s - events[0].time_s
    downtime = defaultdict[int, list[tuple[float, float]]](list)
    numbers = dict[str, int]()
    open_faults = Counter[int]()
    for event in events:
        machine = numbers.setdefault(event.machine, len(numbers))
        now = event.time_s - start_s
        if event.change < 0 and not open_faults[machine]:
            downtime[machine].append((now, length_s))
        elif event.change > 0 and open_faults[machine] <= 1:
            down_since = downtime[machine].pop()[0] if downtime[machine] else 0.0
            downtime[machine].append((down_since, now))
        open_faults[machine] = max(open_faults[machine] - event.change, 0)
    return FaultTrace(dict(downtime), len(numbers), length_s, is_spot=False)


def _spot_downtime(events: list[_Event]) -> FaultTrace:
    """A new instance takes the slot that has been empty longest."""
    start_s = events[0].time_s
    length_s = events[-1].time_s - events[0].time_s
    downtime = defaultdict[int, list[tuple[float, float]]](list)
    slot_of = dict[str, int]()
    empty = deque[tuple[int, float]]()
    for event in events:
        now = event.time_s - start_s
        if (event.machine in slot_of) == (event.change > 0):
            fault = "added twice" if event.change > 0 else "removed, but was not added"
            raise UserError(f"{event.place}: {event.machine[:40]!r} is {fault}.")
        if event.change < 0:
            empty.append((slot_of.pop(event.machine), now))
            continue
        if empty:
            slot, since = empty.popleft()
            downtime[slot].append((since, now))
        else:
            slot = len(slot_of)
            if now:
                downtime[slot].append((0.0, now))
        slot_of[event.machine] = slot
    for slot, since in empty:
        downtime[slot].append((since, length_s))
    return FaultTrace(dict(downtime), len(slot_of) + len(empty), length_s, is_spot=True)
