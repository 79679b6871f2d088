"""Records an island's timings and incidents.

Its own entries go to every other island. All islands' entries go to its folder and to the live analysis.
"""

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
    IncidentKind,
    IslandJoined,
    StepEntry,
    decode,
    encode,
    is_urgent,
)
from atoll.diagnose.owner import RecordingOwner, owner_status
from atoll.net.membership.fleet import Fleet
from atoll.net.membership.state_machine import generation_number, new_id
from atoll.net.messages import Member, Proposal
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.telemetry.logger import RunLogger

_TICK_S = 0.1
_CALM_TICK_S = 1.0
"""Each tick finds the CPU's caches cold, so ticks are rare until something unusual has happened."""
_ALERT_S = 0.15
_UNUSUAL_FACTOR = 1.6
_NOISE_S = 0.01
_SMOOTHING = 0.1
_VITALS_S = 0.9
_CLOSING_S = 2.0
_LOW_MEMORY_SHARE = 0.05
_RECENT_KILL_S = 3.0
_MAX_TEXT = 2000
_MAX_WAITING = 1 << 16
_MAX_REMEMBERED = 1 << 12


class _MovingAverage:
    def __init__(self, noise: float) -> None:
        self._noise = noise
        self._mean = 0.0

    def add(self, value: float) -> bool:
        """Returns whether the value is unusually high."""
        is_unusual = value > _UNUSUAL_FACTOR * self._mean + self._noise
        self._mean += _SMOOTHING * (value - self._mean)
        return is_unusual


class TimingRecorder:
    """Sends and writes entries on its own thread, so that neither training nor heartbeats wait for the disk."""

    def __init__(self, folder: RunDirectory, fleet: Fleet, logger: RunLogger) -> None:
        self.on_entries: Callable[[list[Entry]], None] = lambda _: None
        """Called at each tick with the new entries, including this island's own."""
        self.findings: Sequence[Finding] = ()
        """The current findings, which are kept when their steps are deleted."""
        self.name = fleet.member.name
        self.epoch = ""
        self.step = 0
        self._run = folder.path
        self._fleet = fleet
        self._logger = logger
        self._outbox: deque[Entry] = deque(maxlen=_MAX_WAITING)
        self._sent: deque[tuple[Entry, bytes]] = deque(maxlen=_MAX_WAITING)
        self._sending = threading.Lock()
        self._received: deque[bytes] = deque(maxlen=_MAX_WAITING)
        self._local_only: deque[bytes] = deque()
        self._seen: OrderedDict[bytes, None] = OrderedDict()
        self._hosts: dict[str, str] = {}
        self._joined = 0 if fleet.member.founder and not fleet.member.spare else None
        self._oom_kills = host.oom_kills()
        self._killed_at = -_RECENT_KILL_S
        self._vitals_at = 0.0
        self._has_warned = self._has_ended = False
        self._log = log.TimingLog(folder.path)
        if predecessor := owner_status(folder.path).incident:
            self._keep_local(predecessor)
        self._owner = RecordingOwner(folder.path, self.name, fleet.member.id)
        self._closed = threading.Event()
        self._alerted = threading.Event()
        self._alert_until = 0.0
        self._step_s = _MovingAverage(_NOISE_S)
        self._token_s = _MovingAverage(0.0)
        self._transfer_s = _MovingAverage(_NOISE_S)
        self._thread = threading.Thread(target=self._run_thread, name="atoll-recorder", daemon=True)
        fleet.telemetry_sender.on_lines = self._receive
        fleet.on_trouble = self._report_peer
        self._thread.start()

    def post(self, entry: Entry) -> None:
        """Records an entry and sends it to the other islands. Any thread may call it."""
        self._outbox.append(entry)
        self.alert()

    def post_step(self, step: StepEntry) -> None:
        step.unusual |= self._step_s.add(step.seconds)
        step.unusual |= self._token_s.add((step.pass_s + step.data_s) / max(step.tokens, 1))
        step.unusual |= self._transfer_s.add(sum(flow.seconds for flow in step.flows))
        step.unusual |= step.skipped
        self.step = step.step
        self._outbox.append(step)
        if step.unusual:
            self.alert()

    def alert(self) -> None:
        """Makes the recorder tick quickly for a while. Any thread may call it."""
        self._alert_until = time.monotonic() + _ALERT_S
        self._alerted.set()

    def _keep_local(self, entry: Entry) -> None:
        """Records an entry in this island's folder, without sending it."""
        self._local_only.append(encode(entry))

    def inherit(self, packed: bytes) -> None:
        """Takes another island's recording of the time before this one joined."""
        for line in log.unpack(packed):
            entry = decode(line)
            if not (isinstance(entry, Header | End) or (isinstance(entry, StepEntry) and entry.step <= self.step)):
                self._local_only.append(line)

    def record_join(self, proposal: Proposal, device: torch.device) -> None:
        member = self._fleet.member
        self.epoch = proposal.generation
        self.step = proposal.step
        if self._joined is None:
            self._joined = generation_number(proposal.generation)
        with suppress(OSError):
            self._owner.touch(self.epoch, self.step, self._oom_kills)
        threads = torch.get_num_threads()
        hardware = f"{hardware_name(device) or host.cpu_name()}, {threads} threads"
        joined = IslandJoined(
            island=self.name,
            process=member.id,
            epoch=proposal.generation,
            step=proposal.step,
            joined=self._joined,
            machine=member.machine,
            host=host.host_id(),
            hardware=hardware[:300],
            threads=threads,
            cores=host.cores(),
        )
        self.post(joined)

    def _report_own(self, what: IncidentKind, text: str) -> None:
        self.post(Incident(what, self.name, self._fleet.member.id, self.epoch, self.step, self.name, text[:_MAX_TEXT]))

    def note_drift(self, member: Member, epoch: str) -> None:
        self._report_peer(
            "drift", member, epoch, self.step, "held weights or optimizer state that differed from the others'"
        )

    def note_lost(self, worker: str, why: str) -> None:
        """Records the loss of a process that works for this island and is not a member of the fleet."""
        what: IncidentKind = "silent" if "silent" in why else "closed"
        self.post(Incident(what, worker, new_id(), self.epoch, self.step, self.name, f"was lost: {why}"[:_MAX_TEXT]))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        """Exit before leaving the fleet, so that the others get the last entries."""
        if error and not isinstance(error, Stopped | KeyboardInterrupt | PeerLost):
            self._report_own("failed", f"failed: {describe_failure(error)}")
            self.end("dead")
        self.end("stopped")
        self._closed.set()
        self._alerted.set()
        self._thread.join(_CLOSING_S)

    def end(self, how: Literal["finished", "stopped", "dead"]) -> None:
        """Records how the run ended. Only the first call counts. The others' entries are still taken afterwards."""
        self._dispatch()
        if not self._has_ended:
            self._has_ended = True
            self._keep_local(End(how))
            with suppress(OSError):
                self._owner.close()

    def _receive(self, lines: list[bytes]) -> None:
        self._received.extend(lines)
        if any(is_urgent(line) for line in lines):
            self.alert()

    def _report_peer(self, what: IncidentKind, member: Member, epoch: str, step: int, text: str) -> None:
        if what == "closed" and self._hosts.get(member.id) == host.host_id():
            self._count_kills()
            if time.monotonic() - self._killed_at < _RECENT_KILL_S:
                what = "killed_for_memory"
                text = "vanished just as the kernel killed a process for lack of memory"
        self.post(Incident(what, member.name, member.id, epoch, step, self.name, text[:_MAX_TEXT]))

    def _run_thread(self) -> None:
        is_last = False
        while not is_last:
            self._alerted.clear()
            if time.monotonic() > self._alert_until and not self._closed.is_set():
                self._alerted.wait(_CALM_TICK_S - _TICK_S)
            # Also after an alert: an island that wakes must learn that it was frozen before it blames the others.
            is_last = self._closed.wait(_TICK_S)
            self._tick()

    def _dispatch(self) -> None:
        with self._sending:
            for _ in range(len(self._outbox)):
                entry = self._outbox.popleft()
                line = encode(entry)
                self._sent.append((entry, line))
                self._fleet.telemetry_sender.post(line)
            self._fleet.flush_telemetry()

    def _tick(self) -> None:
        self._dispatch()
        lines = [self._sent.popleft() for _ in range(len(self._sent))] + self._take_new(self._received)
        local_only = self._take_new(self._local_only)
        entries: list[Entry] = [entry for entry, _ in lines if not isinstance(entry, Header | End | Finding)]
        self._hosts |= {entry.process: entry.host for entry in entries if isinstance(entry, IslandJoined)}
        try:
            if lines or local_only:
                self._log.write([*local_only, *lines], self.findings)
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

    def _take_new(self, waiting: deque[bytes]) -> list[tuple[Entry, bytes]]:
        taken = []
        for line in [waiting.popleft() for _ in range(len(waiting))]:
            if line in self._seen or b"\n" in line:
                continue
            if entry := decode(line):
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
        if free < _LOW_MEMORY_SHARE * used:
            self._report_own(
                "low_memory", f"held {used / 1e6:,.0f} MB of memory, with {max(free, 0) / 1e6:,.0f} MB left"
            )

    def _count_kills(self) -> None:
        count = host.oom_kills()
        if count > self._oom_kills:
            self._oom_kills = count
            self._killed_at = time.monotonic()
