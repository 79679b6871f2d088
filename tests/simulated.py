"""Recordings of runs that never were: islands in a ring, in exact steps, with noise and any faults."""

import random
from dataclasses import dataclass, field

from atoll.diagnose.analysis import Analysis
from atoll.diagnose.entries import End, Flow, IslandJoined, StepEntry, encode
from atoll.diagnose.log import TimingLog

EPOCH = "00000001-a"
TOKEN_S, BYTE_S, TOKENS, BYTES = 2e-4, 1e-8, 1000, 2_000_000


@dataclass
class Simulation:
    """Islands are numbers here, and `i0`, `i1` and so on in the recording. Faults last for the steps in `during`."""

    size: int
    steps: int = 60
    during: range = range(20, 10**9)
    compute: dict = field(default_factory=dict)
    links: dict = field(default_factory=dict)
    """Factors, by island and by (sender, receiver)."""
    data_s: dict = field(default_factory=dict)
    round_trips_s: dict = field(default_factory=dict)
    hardware: dict = field(default_factory=dict)
    moves_rows: bool = False
    all_pairs: bool = False
    seed: int = 0

    def seats(self):
        return [
            IslandJoined(f"i{i}", f"p{i}", EPOCH, 0, min(i, 1), f"m{i}", f"h{i}", self.hardware.get(i, "cpu"), 1, [0])
            for i in range(self.size)
        ]

    def rounds(self):
        draw, islands = random.Random(self.seed), range(self.size)
        for step in range(1, self.steps + 1):
            on = step in self.during
            factors = [self.compute.get(i, 1) if on else 1 for i in islands]
            speeds = [1 / f if self.moves_rows and step - 2 in self.during else 1 for f in factors]
            tokens = [round(TOKENS * self.size * speed / total) for total in [sum(speeds)] for speed in speeds]
            pass_s = [
                TOKEN_S * (t + 100) * f * draw.lognormvariate(0, 0.1) for t, f in zip(tokens, factors, strict=True)
            ]
            data_s = [self.data_s.get(i, 0) * on + 1e-4 for i in islands]
            flows = [[self._flow(s, i, on, draw) for s in self._senders(i)] for i in islands]
            exchange_s = max((flow.seconds for received in flows for flow in received), default=0)
            exchange_s += 4 * max(self.round_trips_s.values(), default=0) * on
            ready_s = max(map(sum, zip(pass_s, data_s, strict=True)))
            yield [
                StepEntry(
                    *(f"i{i}", EPOCH, step, self.size, 1e9 + 1e4 * i + step, round(ready_s + exchange_s, 6), tokens[i]),
                    *(round(s, 6) for s in (data_s[i], pass_s[i], abs(ready_s - pass_s[i] - data_s[i]), exchange_s)),
                    *(round(pass_s[i], 6), round(pass_s[i], 6), 0.0, flows[i]),
                    {f"i{s}": 0.001 + self.round_trips_s.get(frozenset((s, i)), 0) * on for s in self._senders(i)},
                )
                for i in islands
            ]

    def analysis(self):
        analysis = Analysis()
        for seat in self.seats():
            analysis.add_entry(seat)
        for steps in self.rounds():
            analysis.observe(steps)
        return analysis

    def write(self, run):
        run.mkdir(parents=True, exist_ok=True)
        log = TimingLog(run)
        for entries in (self.seats(), *self.rounds(), [End("stopped")]):
            log.write((entry, encode(entry)) for entry in entries)
        return run

    def _senders(self, receiver):
        return [i for i in (range(self.size) if self.all_pairs else [(receiver + 1) % self.size]) if i != receiver]

    def _flow(self, sender, receiver, on, draw):
        factor = self.links.get((sender, receiver), 1) if on else 1
        return Flow(f"i{sender}", BYTES, round(BYTES * BYTE_S * factor * draw.lognormvariate(0, 0.2), 6))


def named(findings):
    return {(finding.kind, finding.island) for finding in findings}
