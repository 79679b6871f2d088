"""Slow in communication: each link's rate and round trip, against its own past and the others'. No I/O and no clock."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from atoll.diagnose.entries import BandwidthSample, Finding, Flow, StepEntry
from atoll.diagnose.evidence import LATENCY, slow_link
from atoll.diagnose.matrix import Blame, Pair, read_matrix
from atoll.diagnose.slow_episodes import Baseline, EpisodeDetector, SlowEpisode, StepObservation, total

SLOW, UNLIKE = 3.0, 5.0
"""Times a link's own usual delay, and times that of the run's better links."""
_LOPSIDED = 30.0
"""Between two islands there is only the other direction to compare with, and home lines upload slowly."""
_FAST_BYTE_S = 1 / 300e6
"""Beyond this, the time is the cores' and not the link's."""
_MIN_BYTES = 4096
_BURST_BYTES = 1 << 20
_MIN_S = 0.01
_MIN_SHARE = 0.05
_BOTTLENECK = 0.5
_MAX_SOUNDED = 4
_SOUNDING_STEPS = 50
_SURE_S = 0.05
_UNSURE_S = 0.1
"""A receiver that comes late to a shorter message finds it whole, so one fast sample says little."""
_MIN_ROUND_TRIP_S = 0.02
_BUSY = 0.1
_BUSY_STEPS = 8
_WIDTH = {"link": 0, "row": 1, "column": 1, "island": 1, "all": 1}


@dataclass
class _Cell:
    usual: Baseline = field(default_factory=Baseline)
    """Seconds for a byte, or for a round trip."""
    vigil: EpisodeDetector = field(default_factory=EpisodeDetector)
    most_bytes: int = 0
    seen_at: tuple[float, float] = (0.0, 0.0)
    """The receiver's total time and computing time at the last sample."""
    epoch: str = ""
    step: int = 0
    num_well: int = 0
    """Soundings running that found it so."""
    blames: dict[int, Blame] = field(default_factory=dict)
    """By the first step of each spell."""
    first_byte_s: float = math.inf

    @property
    def guess(self) -> float:
        return self.usual.guess if self.usual.guess < math.inf else self.first_byte_s


def _confirm(vigil: EpisodeDetector, sounding: BandwidthSample) -> bool:
    """Whether the sounding is about as slow as the tensors were. If both took long, there is no doubt."""
    spell = vigil.current
    assert spell
    bar_s = max(spell.seconds / SLOW, SLOW * spell.usual_s) * sounding.num_bytes / spell.amount
    if sounding.seconds > bar_s and min(sounding.seconds, spell.seconds - spell.usual_s) > _SURE_S:
        vigil.is_open = True
        spell.count(confirmed=1)
    return sounding.seconds > bar_s


def _is_worth_sounding(spell: SlowEpisode) -> bool:
    return bool(spell.counts["compared"]) and spell.seconds - spell.usual_s > _SURE_S


def _is_timed(flow: Flow) -> bool:
    return flow.num_bytes >= _MIN_BYTES and flow.seconds > 0


class LinkAnalysis:
    def __init__(self, newer: Callable[[str, str], str]) -> None:
        self._newer = newer
        self.aside: set[str] = set()
        """The links of these islands are still watched, although they take no steps."""
        self._cells: dict[tuple[str, str, str], _Cell] = defaultdict(_Cell)
        self._suspects: dict[tuple[str, str, str], _Cell] = {}
        self._soundings: dict[Pair, BandwidthSample] = {}
        """Those since the links were last above suspicion."""
        self._clocks: dict[str, tuple[float, float]] = {}
        self._busy_at: dict[str, int] = {}
        self._better = {"": math.inf, LATENCY: math.inf}
        self._usual_blocked = Baseline()
        self._num_rounds = 0
        self._epoch = ""
        self._changed = False

    def observe(self, round_: StepObservation) -> None:
        self._num_rounds = self._num_rounds + 1
        self._epoch = round_.steps[0].epoch
        if self._suspects and len(round_.steps) == round_.size:
            present = {step.island for step in round_.steps} | self.aside
            for key in [key for key in self._suspects if not present.issuperset(key[:2])]:
                self._suspects.pop(key).vigil.close()
        for step in round_.steps:
            for flow in step.flows:
                if _is_timed(flow) and (key := (flow.sender, step.island, flow.path)) not in self._cells:
                    self._cells[key].first_byte_s = flow.seconds / flow.num_bytes
                    self._num_rounds = 0
        if self._num_rounds < 4 or self._num_rounds % 16 == 0:
            for path in self._better:
                usual = sorted(cell.guess for key, cell in self._cells.items() if key[2] == path) or [math.inf]
                self._better[path] = usual[(len(usual) - 1) // 4] * (_LOPSIDED if len(usual) < 3 else UNLIKE) / SLOW
        for step in round_.steps:
            seconds, compute_s = self._clocks.get(step.island, (0.0, 0.0))
            self._clocks[step.island] = seconds + step.seconds - step.other_s, compute_s + step.compute_s
            for flow in step.flows:
                if _is_timed(flow):
                    self._observe_flow(flow, step, round_)
        for step in round_.steps:
            for peer, seconds in step.round_trips_s.items():
                self._observe_round_trip(peer, seconds, step, round_)
        if not self._suspects:
            self._usual_blocked.add(round_.mean_blocked_s)
            self._soundings.clear()
        self._assign_blame()

    def hear(self, sounding: BandwidthSample) -> None:
        """A link that carries no tensors, or few, is judged by these."""
        pair = sounding.sender, sounding.receiver
        self._soundings[pair] = sounding
        self._changed = True
        if cell := self._suspects.get(key := (*pair, "")):
            cell.num_well = 0 if _confirm(cell.vigil, sounding) else cell.num_well + 1
            if cell.num_well > 1:
                cell.vigil.close()
                del self._suspects[key]
        self._assign_blame()

    def end(self) -> None:
        for cell in self._suspects.values():
            cell.vigil.close()
        self._suspects.clear()

    def state(self) -> object:
        return [[*cell.blames.values()] for cell in self._suspects.values() if cell.vigil.is_open]

    def worth_sounding(self, name: str, peers: Sequence[str], is_aside: bool) -> tuple[list[str], bool]:
        """With which of its peers this island should sound its links, and whether that would tell anything new.

        Otherwise it would only see whether a link that no longer carries tensors has recovered.
        """
        suspects = {
            key: cell
            for key, cell in self._suspects.items()
            if name in key[:2] and not key[2] and (spell := cell.vigil.current) and _is_worth_sounding(spell)
        }
        if not suspects:
            return [], False
        # A link's two directions disturb each other, so one end sounds them, in turn.
        ours = {
            key[key[0] == name]: key[:2] not in self._soundings or cell.num_well > 0
            for key, cell in suspects.items()
            if (name == min(key[:2]) or is_aside) and (key[:2] not in self._soundings or cell.epoch != self._epoch)
        }
        ends = {end for key in suspects for end in key[:2]}
        others = [peer for peer in peers if peer not in ends][: _MAX_SOUNDED - 1]
        fresh = [peer for peer in others if (name, peer) not in self._soundings]
        return [peer for peer in peers if peer in ours][:_MAX_SOUNDED] + fresh, bool(fresh) or any(ours.values())

    def is_sounded(self, name: str) -> bool:
        return len({peer for pair in self._soundings if name in pair for peer in pair}) > 2

    def slow_pairs(self) -> set[Pair]:
        """Those that are worth going round."""
        return set(self._slow_cells(latency=False)) | set(self._slow_cells(latency=True))

    def is_at_fault(self, name: str) -> bool:
        """Whether its links are slow by comparison, and not only too slow for this run."""
        return any(
            cell.blames[spell.first_step].island == name and spell.counts.get("compared")
            for cell in self._suspects.values()
            if cell.vigil.is_open and (spell := cell.vigil.current)
        )

    @property
    def usual_blocked_s(self) -> float:
        return self._usual_blocked.value if self._usual_blocked.value < math.inf else 0.0

    def findings(self) -> Iterator[Finding]:
        cases = defaultdict(list)
        for key, cell in self._cells.items():
            for blame in dict.fromkeys(cell.blames.values()):
                if spells := [spell for spell in cell.vigil.spells if cell.blames.get(spell.first_step) == blame]:
                    ongoing = cell.vigil.is_open and spells[-1] is cell.vigil.current
                    cases[blame].append((key, total(spells), ongoing))
        for blame, cells in cases.items():
            yield slow_link(blame, cells)

    def _observe_flow(self, flow: Flow, step: StepEntry, round_: StepObservation) -> None:
        cell = self._cells[key := (flow.sender, step.island, flow.path)]
        before = cell.seen_at
        cell.seen_at = self._clocks[step.island]
        cell.epoch = step.epoch
        span_s = cell.seen_at[0] - before[0]
        compute_s = cell.seen_at[1] - before[1]
        if flow.num_bytes > cell.most_bytes:
            # Small messages may have fitted a shaper's burst.
            if 4 * cell.most_bytes < min(flow.num_bytes, _BURST_BYTES) and not cell.vigil.current:
                cell.usual = Baseline()
            cell.most_bytes = flow.num_bytes
        if flow.seconds > _BUSY * step.seconds:
            self._busy_at[flow.sender] = self._busy_at[step.island] = step.step
        better = math.inf if flow.path else self._better[""]
        usual_s = flow.num_bytes * max(min(cell.usual.guess, better), _FAST_BYTE_S)
        limit_s = max(SLOW * usual_s, _MIN_S if cell.usual.value < math.inf else _UNSURE_S, _MIN_SHARE * compute_s)
        if not (compared := flow.seconds > limit_s) and round_.least_blocked_s > _BOTTLENECK * span_s:
            limit_s = min(limit_s, max(_BOTTLENECK * span_s / 2, SLOW * flow.num_bytes * _FAST_BYTE_S, _MIN_S))
            usual_s = min(usual_s, limit_s / SLOW)
        # Once the run has gone over to small messages, only a sounding can settle a suspicion, so it is given time.
        suspicion = None if cell.vigil.is_open or flow.seconds > limit_s else cell.vigil.current
        is_recent = suspicion and step.step < suspicion.last_step + _SOUNDING_STEPS
        if suspicion and is_recent and 4 * flow.num_bytes * suspicion.num_slow < suspicion.amount:
            return
        changed = flow.seconds > SLOW * cell.usual.guess * flow.num_bytes
        if spell := self._watch(key, cell, step.step, flow.seconds, usual_s, limit_s, flow.num_bytes):
            spell.cost_s += min(max(round_.mean_blocked_s - self.usual_blocked_s * compared, 0.0), 2 * flow.seconds)
            spell.count(compared=compared, changed=changed, span_s=span_s)
            # A sounding can overtake the step that it would have confirmed.
            if not (cell.vigil.is_open or flow.path) and (sounding := self._soundings.get(key[:2])):
                self._changed |= _confirm(cell.vigil, sounding)
        if not (spell and changed):
            cell.usual.add(flow.seconds / flow.num_bytes)

    def _observe_round_trip(self, peer: str, seconds: float, step: StepEntry, round_: StepObservation) -> None:
        cell = self._cells[key := (peer, step.island, LATENCY)]
        usual_s = min(cell.usual.value, self._better[LATENCY], seconds)
        limit_s = math.inf
        cell.epoch = step.epoch
        compared = seconds > SLOW * usual_s
        # A full link has a long queue, which is no fault.
        if (
            seconds > _MIN_ROUND_TRIP_S
            and step.step - max(self._busy_at.get(peer, -99), self._busy_at.get(step.island, -99)) > _BUSY_STEPS
            and max(seconds / 2, _BOTTLENECK / (1 + compared) * round_.seconds) < round_.least_blocked_s < 50 * seconds
        ):
            limit_s = _MIN_ROUND_TRIP_S
        if spell := self._watch(key, cell, step.step, seconds, min(usual_s, limit_s / 2), limit_s, 1):
            steps = step.step - cell.step if spell.num_slow > 1 else 1
            spell.cost_s += max(steps, 1) * max(round_.mean_blocked_s - self.usual_blocked_s * compared, 0.0)
            spell.count(compared=compared, changed=seconds > SLOW * cell.usual.value)
        if not (spell and compared):
            cell.usual.add(seconds)
        cell.step = step.step

    def _watch(
        self,
        key: tuple[str, str, str],
        cell: _Cell,
        step: int,
        seconds: float,
        usual_s: float,
        limit_s: float,
        amount: int,
    ) -> SlowEpisode | None:
        was_open = cell.vigil.is_open
        spell = cell.vigil.observe(step, seconds, usual_s, limit_s, amount)
        if cell.vigil.current:
            self._suspects[key], self._changed = cell, self._changed or cell.vigil.is_open != was_open
            cell.num_well *= spell is None
        else:
            self._suspects.pop(key, None)
        return spell

    def _slow_cells(self, latency: bool) -> dict[Pair, float]:
        slow = {
            key[:2]: spell.seconds / spell.amount
            for key, cell in self._suspects.items()
            if cell.vigil.is_open and (spell := cell.vigil.current) and (key[2] == LATENCY) == latency
        }
        if latency or not slow:
            return slow | {pair[::-1]: delay for pair, delay in slow.items()}
        ends = {name for pair in slow for name in pair}
        bar = max(slow.values()) / SLOW
        sounded = {pair: s.seconds / s.num_bytes for pair, s in self._soundings.items() if ends & {*pair}}
        return {pair: byte_s for pair, byte_s in sounded.items() if byte_s > bar} | slow

    def _assign_blame(self) -> None:
        if not self._changed:
            return
        self._changed = False
        for latency in (False, True):
            cells = {key: cell for key, cell in self._cells.items() if (key[2] == LATENCY) == latency}
            if not (slow := self._slow_cells(latency)):
                continue
            # A cell that is under suspicion counts neither way.
            fine = {key[:2] for key, cell in cells.items() if cell.epoch == self._epoch and not cell.vigil.current}
            blames = read_matrix(slow, (fine | (set() if latency else set(self._soundings))) - slow.keys(), self._newer)
            for key, cell in cells.items():
                if cell.vigil.is_open and (spell := cell.vigil.current):
                    # Links recover one by one, and the last must not take the blame for its row.
                    new = blames[key[:2]]
                    old = cell.blames.get(spell.first_step)
                    kept = {spell.first_step for spell in cell.vigil.spells}
                    cell.blames = {first: blame for first, blame in cell.blames.items() if first in kept}
                    if not old or _WIDTH[new.side] >= _WIDTH[old.side]:
                        cell.blames[spell.first_step] = new
