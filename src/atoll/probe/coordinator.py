"""A probe's coordinator: it requests the tests, and collects what each island has timed on its own clock."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import combinations, permutations

from msgspec.structs import replace

from atoll.core.errors import PeerLost, ProtocolError, describe
from atoll.diagnose.probe_results import MAX_SECONDS, Hardware, PairTest, ProbedIsland, ProbedLink, ProbeResult
from atoll.net.membership.state_machine import new_id
from atoll.net.transport.listener import OnEvent
from atoll.net.waiting import start
from atoll.probe import protocol
from atoll.probe.admission import Participant
from atoll.probe.connection import ConnectionLoss
from atoll.probe.findings import diagnose
from atoll.probe.search import Pair, disjoint, judge, search

_SCORED_BYTES = 2**23
"""A test's time is that of this many bytes each way at its rates, so that tests of any length can be compared."""
_HARDWARE_TEST_S = 30.0
_MAX_ISLANDS_IN_SERIES = 4
"""Up to this many islands, no two tests overlap: they might share an uplink."""


class ProbeCoordinator:
    def __init__(self, participants: Sequence[Participant], timeout_s: float, report: OnEvent) -> None:
        """The first participant is the coordinator's own island."""
        self._participants = {participant.name: participant for participant in participants}
        self._connections = {participant.name: participant.connection for participant in participants}
        self._own_name = participants[0].name
        self._timeout_s = timeout_s
        self._answer_timeout_s = 2 * timeout_s
        """An island ends a test by itself at the timeout. This leaves it time to say so."""
        self._report = report
        self._hardware: dict[str, Hardware] = {}
        self._dial_errors: dict[Pair, str | None] = {}
        """By source and target. None means that the source has reached the target."""
        self._relayed: set[Pair] = set()
        """The sources that have reached a target only through the relay, each with that target."""
        self._inflows: dict[Pair, protocol.Inflow] = {}
        """By sender and receiver."""

    def run(self, all_pairs: bool) -> ProbeResult:
        self._report("stage", f"Testing {len(self._participants)} islands.")
        for connection in self._connections.values():
            connection.channel.longest_silence_s = 0.0  # Until now, this process may have been too busy to listen.
        self._check_reachability()
        self._measure_hardware()

        self._report("stage", "Testing their links.")
        tests = search(self._healthy_islands(), self._can_test, self._test_pairs)
        if all_pairs:
            tests += self._test_pairs(self._remaining_pairs(tests))

        islands = [self._describe_island(participant) for participant in self._participants.values()]
        links = [self._describe_link(source, target) for source, target in permutations(self._participants, 2)]
        losses = {name: connection.loss for name, connection in self._connections.items() if connection.loss}
        return diagnose(islands, links, tests, losses)

    def publish(self, result: ProbeResult) -> None:
        """Send the result, and wait for the islands to hang up. Closing before that could discard it on the way."""
        for connection in self._connections.values():
            connection.channel.post(protocol.ProbeDone(result))
        deadline = time.monotonic() + self._timeout_s
        for connection in self._connections.values():
            connection.wait_closed(deadline - time.monotonic())

    def _request(
        self, requests: Mapping[str, protocol.ProbeMessage], answer_type: type[protocol.MessageT], timeout_s: float
    ) -> dict[str, protocol.MessageT]:
        """Send each island its request, and return the answers of those that are not lost."""
        connections = {name: self._connections[name] for name in requests if not self._connections[name].loss}
        for name, connection in connections.items():
            connection.channel.post(requests[name])
        pending = {name: start(partial(connection.receive, timeout_s)) for name, connection in connections.items()}
        answers = {}
        for name, answer in pending.items():
            try:
                answers[name] = protocol.expect(answer_type, answer.result())
            except ProtocolError as error:
                connections[name].drop(ConnectionLoss("bad_machine", f"broke the protocol: {describe(error)}"))
            except PeerLost as error:
                self._report("lost", f"{name} {error}.")
        return answers

    def _target(self, name: str) -> protocol.Target:
        participant = self._participants[name]
        address = None if name == self._own_name else participant.address
        return protocol.Target(participant.join.id, address, participant.join.fallbacks)

    def _check_reachability(self) -> None:
        targets = {name: [other for other in self._participants if other != name] for name in self._participants}
        requests = {name: protocol.Dial([self._target(other) for other in targets[name]]) for name in targets}
        for name, answer in self._request(requests, protocol.Dialed, self._answer_timeout_s).items():
            for target, error in zip(targets[name], answer.errors, strict=False):
                self._dial_errors[name, target] = error
                if self._participants[target].join.id in answer.relayed:
                    self._relayed.add((name, target))

    def _measure_hardware(self) -> None:
        requests = dict.fromkeys(self._participants, protocol.MeasureHardware())
        answers = self._request(requests, protocol.HardwareMeasured, self._timeout_s + _HARDWARE_TEST_S)
        self._hardware = {name: answer.hardware for name, answer in answers.items()}

    def _healthy_islands(self) -> list[str]:
        return [name for name in self._hardware if self._is_healthy(name)]

    def _is_healthy(self, name: str) -> bool:
        return not (self._hardware[name].compute.error or self._connections[name].loss)

    def _can_dial(self, source: str, target: str) -> bool:
        return (source, target) in self._dial_errors and self._dial_errors[source, target] is None

    def _dials_directly(self, source: str, target: str) -> bool:
        return self._can_dial(source, target) and (source, target) not in self._relayed

    def _can_test(self, a: str, b: str) -> bool:
        return (self._can_dial(a, b) or self._can_dial(b, a)) and self._is_healthy(a) and self._is_healthy(b)

    def _remaining_pairs(self, tests: list[PairTest]) -> list[Pair]:
        """The pairs that the search has left out, apart from those with a bad machine."""
        healthy = self._healthy_islands()
        bad = judge(healthy, tests).bad
        tested = {frozenset(test.pair) for test in tests}
        pairs = combinations([name for name in healthy if name not in bad], 2)
        return [pair for pair in pairs if frozenset(pair) not in tested]

    def _test_pairs(self, pairs: list[Pair]) -> list[PairTest]:
        tests = []
        while batch := self._next_batch(pairs):
            pairs = [pair for pair in pairs if pair not in batch]
            tests += self._test_concurrently(batch)
        return tests

    def _next_batch(self, pairs: list[Pair]) -> list[Pair]:
        testable = [pair for pair in pairs if self._can_test(*pair)]
        # The islands of one machine share its network card.
        batch = disjoint(testable, key=lambda name: self._participants[name].join.machine)
        return batch[:1] if len(self._participants) <= _MAX_ISLANDS_IN_SERIES else batch

    def _test_concurrently(self, pairs: list[Pair]) -> list[PairTest]:
        requests = {}
        for a, b in pairs:
            a_dials = self._dials_directly(a, b) or (self._can_dial(a, b) and not self._dials_directly(b, a))
            dialer, listener = (a, b) if a_dials else (b, a)
            ticket = new_id()
            requests[dialer] = protocol.RunPairTest(ticket, self._target(listener))
            requests[listener] = protocol.RunPairTest(ticket, None)
        answers = self._request(requests, protocol.PairTestDone, self._answer_timeout_s)
        for name, answer in answers.items():
            if answer.wrong:
                hardware = self._hardware[name]
                self._hardware[name] = replace(hardware, compute=replace(hardware.compute, error=answer.wrong))
        return [self._record_test(pair, answers) for pair in pairs]

    def _record_test(self, pair: Pair, answers: Mapping[str, protocol.PairTestDone]) -> PairTest:
        sides = {name: answers.get(name, protocol.PairTestDone(None, "it was lost")) for name in pair}
        a, b = pair
        into_a = sides[a].inflow
        into_b = sides[b].inflow
        if not (into_a and into_b):
            errors = [f"at {name}, {side.error}" for name, side in sides.items() if side.error]
            return PairTest(pair, None, "; ".join(errors))
        self._inflows[b, a] = into_a
        self._inflows[a, b] = into_b
        seconds = sum(_SCORED_BYTES / inflow.bytes_per_s + inflow.round_trip_s / 2 for inflow in (into_a, into_b))
        return PairTest(pair, min(seconds, MAX_SECONDS))

    def _describe_link(self, source: str, target: str) -> ProbedLink:
        error = self._dial_errors.get((source, target))
        if (source, target) not in self._dial_errors or (error and self._connections[target].loss):
            return ProbedLink(source, target, reachable=None)
        link = ProbedLink(source, target, error is None, error, relayed=(source, target) in self._relayed)
        inflow = self._inflows.get((source, target))
        return replace(link, bytes_per_s=inflow.bytes_per_s, round_trip_s=inflow.round_trip_s) if inflow else link

    def _describe_island(self, participant: Participant) -> ProbedIsland:
        return ProbedIsland(
            name=participant.name,
            machine=participant.join.machine,
            hardware=self._hardware.get(participant.name),
            address=participant.join.address,
            seen_from=participant.host,
            longest_silence_s=participant.connection.channel.longest_silence_s,
        )
