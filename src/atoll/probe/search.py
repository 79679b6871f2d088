"""Acme's pairwise search for bad machines, with DLRover's extension to slow ones. No I/O and no clock.

A test that fails or is slow casts doubt on both of its machines, and a good one clears both. So a machine is blamed
only once it has done badly with two partners that are cleared, or with all that it can reach.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import median_low

from atoll.diagnose.probe_results import PairTest

Pair = tuple[str, str]
Linked = Callable[[str, str], bool]

SLOW_FACTOR = 2.0
_NOISE_S = 0.1
_WITNESSES = 2


@dataclass(frozen=True)
class SearchResult:
    bad: list[str]
    undecided: list[str]
    """They passed no test, and met no machine that did."""
    bad_links: list[Pair]
    slow: list[str]
    slow_links: list[Pair]
    usual: str | None
    """The machine with the median time."""


def search(machines: Sequence[str], linked: Linked, run: Callable[[list[Pair]], list[PairTest]]) -> list[PairTest]:
    """`run` tests pairs that share no machine. Only `linked` pairs are tried, each at most once."""
    tests: list[PairTest] = []
    while pairs := _next_wave(_Record(machines, tests), linked):
        tests += run(pairs)
    return tests


def judge(machines: Sequence[str], tests: Iterable[PairTest]) -> SearchResult:
    """Tests with a machine that is not among `machines` do not count."""
    record = _Record(machines, tests)
    good = record.best_s
    limit_s = _limit_s(usual_s := median_low(good.values()) if good else 0.0)
    bad = [name for name in machines if name not in good and record.partners[name] & good.keys()]
    slow = [name for name in machines if name in good and good[name] > limit_s]
    between_good = [test for test in record.tests if all(name in good for name in test.pair)]
    return SearchResult(
        bad=bad,
        undecided=[name for name in machines if name not in good and name not in bad and record.partners[name]],
        bad_links=[test.pair for test in between_good if test.seconds is None],
        slow=slow,
        slow_links=[test.pair for test in between_good if (test.seconds or 0) > limit_s and not {*test.pair} & {*slow}],
        usual=next((name for name in good if good[name] == usual_s), None),
    )


def disjoint(pairs: Iterable[Pair], key: Callable[[str], str] = str) -> list[Pair]:
    """Each pair that shares no `key` with one taken before it."""
    taken = []
    busy = set[str]()
    for pair in pairs:
        if busy.isdisjoint(keys := {*map(key, pair)}):
            taken.append(pair)
            busy |= keys
    return taken


class _Record:
    def __init__(self, machines: Sequence[str], tests: Iterable[PairTest]) -> None:
        self.partners = {name: set[str]() for name in machines}
        self.tests = [test for test in tests if all(name in self.partners for name in test.pair)]
        self.best_s: dict[str, float] = {}
        """Of those that have passed a test."""
        for test in self.tests:
            for name, partner in (test.pair, test.pair[::-1]):
                self.partners[name].add(partner)
                if test.seconds is not None:
                    self.best_s[name] = min(test.seconds, self.best_s.get(name, test.seconds))


def _limit_s(usual_s: float) -> float:
    return max(SLOW_FACTOR * usual_s, usual_s + _NOISE_S)


def _next_wave(record: _Record, linked: Linked) -> list[Pair]:
    machines = list(record.partners)
    best_s = record.best_s

    def untried(pairs: Iterable[Pair]) -> list[Pair]:
        return [(a, b) for a, b in pairs if a != b and b not in record.partners[a] and linked(a, b)]

    def doubtful(name: str, cleared: list[str]) -> bool:
        return name not in cleared and len(record.partners[name].intersection(cleared)) < _WITNESSES

    if not best_s:
        # Round one, and again with other partners for as long as nobody passes.
        return disjoint(untried(combinations(machines, 2)))
    good = sorted(best_s, key=best_s.__getitem__)
    # Not by the median yet: each slow machine has made its partner look slow too.
    fast = [name for name in good if best_s[name] <= _limit_s(best_s[good[0]])]
    wanted = [(name, partner) for name in machines if doubtful(name, good) for partner in good]
    wanted += [(name, partner) for name in reversed(good) if doubtful(name, fast) for partner in fast]
    # Everybody gets a second time, the slowest with the fastest. One time alone may be the partner's.
    once = [name for name in good if len(record.partners[name].intersection(good)) < 2]
    wanted += [(name, partner) for name in reversed(once) for partner in once]
    wanted += [(name, partner) for name in reversed(once) for partner in good]
    return disjoint(untried(wanted))
