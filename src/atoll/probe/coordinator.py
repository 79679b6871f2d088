"""The first island's part: it orders the tests, and collects what each island has timed on its own clock."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import combinations, permutations

from msgspec.structs import replace

from atoll.core.errors import PeerLost, ProtocolError, describe
from atoll.diagnose.probe_results import Hardware, PairTest, ProbedIsland, ProbedLink, ProbeResult
from atoll.net.membership.state_machine import new_id
from atoll.net.transport.listener import OnEvent
from atoll.net.waiting import start
from atoll.probe import protocol as p
from atoll.probe.admission import Participant
from atoll.probe.connection import ConnectionLoss
from atoll.probe.findings import diagnose
from atoll.probe.search import Pair, disjoint, judge, search

SCORED_BYTES = 2**23
"""A test's time is that of this many bytes each way at its rates, so that tests of any length can be compared."""
_EXAMINATION_S = 30.0
_ONE_AT_A_TIME = 4
"""Up to this many islands, no two tests overlap: they might share an uplink."""


class ProbeCoordinator:
    def __init__(self, seats: Sequence[Participant], timeout_s: float, report: OnEvent) -> None:
        self._seats = {seat.name: seat for seat in seats}
        self._timeout_s = timeout_s
        self._report = report
        self._first = seats[0]
        self._hardware: dict[str, Hardware] = {}
        self._knocks: dict[Pair, str | None] = {}
        self._flows: dict[Pair, p.Inflow] = {}

    def run(self, all_pairs: bool) -> ProbeResult:
        self._report("stage", f"Testing {len(self._seats)} islands.")
        for seat in self._seats.values():
            seat.line.channel.longest_silence_s = 0.0  # Until now, this process may have been too busy to listen.
        self._knock()
        answers = self._ask(
            p.HardwareMeasured, dict.fromkeys(self._seats, p.MeasureHardware()), self._timeout_s + _EXAMINATION_S
        )
        self._hardware = {name: answer.hardware for name, answer in answers.items()}
        self._report("stage", "Testing their links.")
        tests = search(self._sound(), self._linked, self._test)
        if all_pairs:
            bad = judge(self._sound(), tests).bad
            tried = {frozenset(test.pair) for test in tests}
            pairs = combinations([name for name in self._sound() if name not in bad], 2)
            tests += self._test([pair for pair in pairs if frozenset(pair) not in tried])
        losses = {name: seat.line.loss for name, seat in self._seats.items() if seat.line.loss}
        links = [self._link(*pair) for pair in permutations(self._seats, 2)]
        return diagnose([self._island(seat) for seat in self._seats.values()], links, tests, losses)

    def publish(self, result: ProbeResult) -> None:
        """A joiner hangs up once it has the result. Closing before that could discard it on the way."""
        for seat in self._seats.values():
            seat.line.channel.post(p.ProbeDone(result))
        deadline = time.monotonic() + self._timeout_s
        for seat in self._seats.values():
            seat.line.wait_ended(deadline - time.monotonic())

    def _ask(self, kind: type[p.N], orders: Mapping[str, p.ProbeMessage], within_s: float) -> dict[str, p.N]:
        """The answers of those that are not lost."""
        lines = {name: self._seats[name].line for name in orders if not self._seats[name].line.loss}
        for name, line in lines.items():
            line.channel.post(orders[name])
        waits = {name: start(partial(line.take, within_s)) for name, line in lines.items()}
        answers = {}
        for name, wait in waits.items():
            try:
                answers[name] = p.expect(kind, wait.result())
            except ProtocolError as error:
                lines[name].drop(ConnectionLoss("bad_machine", f"broke the protocol: {describe(error)}"))
            except PeerLost as error:
                self._report("lost", f"{name} {error}.")
        return answers

    @property
    def _patience_s(self) -> float:
        """An island ends a test by itself at the timeout. This leaves it time to say so."""
        return 2 * self._timeout_s

    def _target(self, name: str) -> p.Target:
        seat = self._seats[name]
        return p.Target(seat.join.id, None if seat is self._first else seat.address)

    def _knock(self) -> None:
        others = {name: [other for other in self._seats if other != name] for name in self._seats}
        orders = {name: p.Dial([self._target(other) for other in others[name]]) for name in others}
        for name, answer in self._ask(p.Dialed, orders, self._patience_s).items():
            self._knocks |= {(name, other): error for other, error in zip(others[name], answer.errors, strict=False)}

    def _sound(self) -> list[str]:
        return list(filter(self._is_sound, self._hardware))

    def _is_sound(self, name: str) -> bool:
        return not (self._hardware[name].compute.error or self._seats[name].line.loss)

    def _calls(self, source: str, target: str) -> bool:
        return self._knocks.get((source, target), "") is None

    def _linked(self, a: str, b: str) -> bool:
        return (self._calls(a, b) or self._calls(b, a)) and self._is_sound(a) and self._is_sound(b)

    def _test(self, pairs: list[Pair]) -> list[PairTest]:
        tests = []
        # The islands of one machine share its network card.
        while wave := disjoint(
            (pair for pair in pairs if self._linked(*pair)), lambda name: self._seats[name].join.machine
        ):
            wave = wave[:1] if len(self._seats) <= _ONE_AT_A_TIME else wave
            pairs = [pair for pair in pairs if pair not in wave]
            orders = dict[str, p.ProbeMessage]()
            for pair in wave:
                (caller, callee), ticket = pair if self._calls(*pair) else pair[::-1], new_id()
                orders |= {caller: p.RunPairTest(ticket, self._target(callee)), callee: p.RunPairTest(ticket, None)}
            answers = self._ask(p.PairTestDone, orders, self._patience_s)
            for name, own in self._hardware.items():
                if name in answers and (wrong := answers[name].wrong):
                    self._hardware[name] = replace(own, compute=replace(own.compute, error=wrong))
            tests += [self._outcome(pair, answers) for pair in wave]
        return tests

    def _outcome(self, pair: Pair, answers: Mapping[str, p.PairTestDone]) -> PairTest:
        sides = {name: answers.get(name, p.PairTestDone(None, "it was lost")) for name in pair}
        (a, into_a), (b, into_b) = ((name, side.inflow) for name, side in sides.items())
        if not (into_a and into_b):
            return PairTest(
                pair, None, "; ".join(f"at {name}, {side.error}" for name, side in sides.items() if side.error)
            )
        self._flows |= {(b, a): into_a, (a, b): into_b}
        seconds = sum(SCORED_BYTES / flow.bytes_per_s + flow.round_trip_s / 2 for flow in (into_a, into_b))
        return PairTest(pair, min(seconds, 1e9))

    def _link(self, source: str, target: str) -> ProbedLink:
        error = self._knocks.get((source, target))
        flow = self._flows.get((source, target))
        if (source, target) not in self._knocks or (error and self._seats[target].line.loss):
            return ProbedLink(source, target, None)
        if not flow:
            return ProbedLink(source, target, error is None, error)
        return ProbedLink(source, target, error is None, error, flow.bytes_per_s, flow.round_trip_s)

    def _island(self, seat: Participant) -> ProbedIsland:
        hardware = self._hardware.get(seat.name)
        silence_s = seat.line.channel.longest_silence_s
        return ProbedIsland(seat.name, seat.join.machine, hardware, seat.join.address, seat.host, silence_s)
