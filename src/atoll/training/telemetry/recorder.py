"""An island's recording: its own entries go to every other island, and all go to its folder and to the analysis."""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal, Self

import psutil
import torch

from atoll.core.device import free_memory, hardware_name
from atoll.core.errors import PeerLost, Stopped, describe_failure
from atoll.diagnose import host, log
from atoll.diagnose.entries import (
    End,
    Entry,
    Finding,
    Header,
    Incident,
    IslandJoined,
    StepEntry,
    What,
    decode,
    encode,
    is_urgent,
)
from atoll.diagnose.owner import RecordingOwner, presence
from atoll.net.membership.fleet import Fleet
from atoll.net.membership.state_machine import epoch_number, new_id
from atoll.net.messages import Member, Proposal
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.telemetry.logger import RunLogger

_CALM_BEAT_S, _BEAT_S, _ALERT_S = 1.0, 0.1, 0.15
"""Each beat finds the caches cold, so they are rare until something unusual has happened."""
_UNUSUAL = 1.6
_NOISE_S = 0.01
_SMOOTHING = 0.1
_VITALS_S = 0.9
_CLOSING_S = 2.0
_LOW_MEMORY = 0.05
_RECENT_KILL_S = 3.0
_MAX_WAITING = 1 << 16
_MAX_REMEMBERED = 1 << 12


class TimingRecorder:
    """All but `post` happens on its own thread, so that neither training nor heartbeats wait for the disk."""

    def __init__(self, folder: RunDirectory, fleet: Fleet, logger: RunLogger) -> None:
        self.on_entries: Callable[[list[Entry]], None] = lambda _: None
        """Called at each beat with the new ones, this island's own too."""
        self.findings: Sequence[Finding] = ()
        """Those that hold now, to be kept when their steps are deleted."""
        self.name = fleet.member.name
        self.epoch = ""
        self.step = 0
        self._run = folder.path
        self._fleet = fleet
        self._logger = logger
        self._own: deque[Entry] = deque(maxlen=_MAX_WAITING)
        self._sent: deque[tuple[Entry, bytes]] = deque(maxlen=_MAX_WAITING)
        self._sending = threading.Lock()
        self._heard: deque[bytes] = deque(maxlen=_MAX_WAITING)
        self._quiet: deque[bytes] = deque()
        self._seen: OrderedDict[bytes, None] = OrderedDict()
        self._hosts: dict[str, str] = {}
        self._joined = 0 if fleet.member.founder and not fleet.member.spare else None
        self._oom_kills = host.oom_kills()
        self._killed_at = -_RECENT_KILL_S
        self._vitals_at = 0.0
        self._has_warned = self._has_ended = False
        self._log = log.TimingLog(folder.path)
        if predecessor := presence(folder.path).incident:
            self.keep(predecessor)
        self._owner = RecordingOwner(folder.path, self.name, fleet.member.id)
        self._closed = threading.Event()
        self._alerted = threading.Event()
        self._alert_until = 0.0
        self._usual = [0.0, 0.0, 0.0]
        self._thread = threading.Thread(target=self._keep_time, name="atoll-recorder", daemon=True)
        fleet.telemetry_sender.on_lines = self._hear
        fleet.on_trouble = self._witness
        self._thread.start()

    def post(self, entry: Entry) -> None:
        """From any thread."""
        self._own.append(entry)
        self.alert()

    def post_step(self, step: StepEntry) -> None:
        own = step.seconds, (step.pass_s + step.data_s) / max(step.tokens, 1), sum(f.seconds for f in step.flows)
        for index, (value, usual) in enumerate(zip(own, self._usual, strict=True)):
            step.unusual |= value > _UNUSUAL * usual + _NOISE_S * (index != 1)
            self._usual[index] += _SMOOTHING * (value - usual)
        step.unusual |= step.skipped
        self.step = step.step
        self._own.append(step)
        if step.unusual:
            self.alert()

    def alert(self) -> None:
        """From any thread: beat quickly for a while."""
        self._alert_until = time.monotonic() + _ALERT_S
        self._alerted.set()

    def keep(self, entry: Entry) -> None:
        """For this island's folder alone."""
        self._quiet.append(encode(entry))

    def inherit(self, packed: bytes) -> None:
        """Another island's recording, of the time before this one came."""
        for line in log.unpack(packed):
            entry = decode(line)
            if not (isinstance(entry, Header | End) or (isinstance(entry, StepEntry) and entry.step <= self.step)):
                self._quiet.append(line)

    def seat(self, plan: Proposal, device: torch.device) -> None:
        member = self._fleet.member
        self.epoch = plan.epoch
        self.step = plan.step
        self._joined = epoch_number(plan.epoch) if self._joined is None else self._joined
        with suppress(OSError):
            self._owner.touch(self.epoch, self.step, self._oom_kills)
        threads = torch.get_num_threads()
        hardware = f"{hardware_name(device) or host.cpu_name()}, {threads} threads"
        place = member.machine, host.host_id(), hardware[:300], threads, host.cores()
        self.post(IslandJoined(self.name, member.id, plan.epoch, plan.step, self._joined, *place))

    def confess(self, what: What, text: str) -> None:
        self.post(Incident(what, self.name, self._fleet.member.id, self.epoch, self.step, self.name, text[:2000]))

    def note_drift(self, member: Member, epoch: str) -> None:
        self._witness(
            "drift", member, epoch, self.step, "held weights or optimiser state that differed from the others'"
        )

    def note_lost(self, worker: str, why: str) -> None:
        """Of a process that works for this island, and is no member of the fleet."""
        what: What = "silent" if "silent" in why else "closed"
        self.post(Incident(what, worker, new_id(), self.epoch, self.step, self.name, f"was lost: {why}"[:2000]))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        """Before the fleet is left, so that the others get the last entries."""
        if error and not isinstance(error, Stopped | KeyboardInterrupt | PeerLost):
            self.confess("failed", f"failed: {describe_failure(error)}")
            self.end("dead")
        self.end("stopped")
        self._closed.set()
        self._alerted.set()
        self._thread.join(_CLOSING_S)

    def end(self, how: Literal["finished", "stopped", "dead"]) -> None:
        """The first call counts. The others' entries are still taken afterwards."""
        self._dispatch()
        if not self._has_ended:
            self._has_ended = True
            self.keep(End(how))
            with suppress(OSError):
                self._owner.close()

    def _hear(self, lines: list[bytes]) -> None:
        self._heard.extend(lines)
        if any(is_urgent(line) for line in lines):
            self.alert()

    def _witness(self, what: What, member: Member, epoch: str, step: int, text: str) -> None:
        if what == "closed" and self._hosts.get(member.id) == host.host_id():
            self._count_kills()
            if time.monotonic() - self._killed_at < _RECENT_KILL_S:
                what = "killed_for_memory"
                text = "vanished just as the kernel killed a process for lack of memory"
        self.post(Incident(what, member.name, member.id, epoch, step, self.name, text[:2000]))

    def _keep_time(self) -> None:
        is_last = False
        while not is_last:
            self._alerted.clear()
            if time.monotonic() > self._alert_until and not self._closed.is_set():
                self._alerted.wait(_CALM_BEAT_S - _BEAT_S)
            # Also after an alert: an island that wakes must learn that it was frozen before it blames the others.
            is_last = self._closed.wait(_BEAT_S)
            self._beat()

    def _dispatch(self) -> None:
        with self._sending:
            for _ in range(len(self._own)):
                self._sent.append((entry := self._own.popleft(), line := encode(entry)))
                self._fleet.telemetry_sender.post(line)
            self._fleet.dispatch()

    def _beat(self) -> None:
        self._dispatch()
        lines = [self._sent.popleft() for _ in range(len(self._sent))] + self._take(self._heard)
        quiet = self._take(self._quiet)
        entries: list[Entry] = [entry for entry, _ in lines if not isinstance(entry, Header | End | Finding)]
        self._hosts |= {entry.process: entry.host for entry in entries if isinstance(entry, IslandJoined)}
        try:
            if lines or quiet:
                self._log.write([*quiet, *lines], self.findings)
            if time.monotonic() - self._vitals_at > _VITALS_S:
                self._check_vitals()
        except OSError as error:
            self._warn_once(f"The recording cannot be written: {error}.")
        try:
            self.on_entries(entries)
        except OSError:
            pass  # A full disk is the training thread's to report.
        except Exception as error:  # Whatever a peer has sent, the recording and the run go on.
            self._warn_once(f"The run's own analysis failed: {describe_failure(error)}.")

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            with suppress(OSError):
                self._logger.event("warning", message)

    def _take(self, waiting: deque[bytes]) -> list[tuple[Entry, bytes]]:
        taken = []
        for line in [waiting.popleft() for _ in range(len(waiting))]:
            if line not in self._seen and b"\n" not in line and (entry := decode(line)):
                taken.append((entry, line))
                self._seen[line] = None
                if len(self._seen) > _MAX_REMEMBERED:
                    self._seen.popitem(last=False)
        return taken

    def _check_vitals(self) -> None:
        self._vitals_at = time.monotonic()
        self._count_kills()
        self._owner.touch(self.epoch, self.step, self._oom_kills)
        free = free_memory(torch.device("cpu"))
        used = psutil.Process().memory_info().rss
        if free < _LOW_MEMORY * used:
            self.confess("low_memory", f"held {used / 1e6:,.0f} MB of memory, with {max(free, 0) / 1e6:,.0f} MB left")

    def _count_kills(self) -> None:
        if (count := host.oom_kills()) > self._oom_kills:
            self._oom_kills, self._killed_at = count, time.monotonic()
