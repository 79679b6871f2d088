"""A search by pair tests for bad machines (Acme) and slow ones (DLRover). It does no I/O and reads no clock.

A test that fails or is slow casts doubt on both of its machines, and a good one clears both. So a machine is blamed
only once it has done badly with two partners that are cleared, or with all that it can reach.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import median_low

from atoll.diagnose.probe_results import PairTest

Pair = tuple[str, str]
CanTest = Callable[[str, str], bool]

SLOW_FACTOR = 2.0
_NOISE_S = 0.1
_MIN_CLEARED_PARTNERS = 2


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


def search(machines: Sequence[str], can_test: CanTest, run: Callable[[list[Pair]], list[PairTest]]) -> list[PairTest]:
    """`run` tests pairs that share no machine. Only pairs that `can_test` allows are tried, each at most once."""
    tests: list[PairTest] = []
    while pairs := _next_round(_TestHistory(machines, tests), can_test):
        tests += run(pairs)
    return tests


def judge(machines: Sequence[str], tests: Iterable[PairTest]) -> SearchResult:
    """Tests with a machine that is not among `machines` do not count."""
    history = _TestHistory(machines, tests)
    good = history.best_s
    median_s = median_low(good.values()) if good else 0.0
    limit_s = _slow_threshold_s(median_s)
    bad = [name for name in machines if name not in good and history.partners[name] & good.keys()]
    slow = [name for name in machines if name in good and good[name] > limit_s]
    between_good = [test for test in history.tests if all(name in good for name in test.pair)]
    between_fast = [test for test in between_good if set(test.pair).isdisjoint(slow)]
    return SearchResult(
        bad=bad,
        undecided=[name for name in machines if name not in good and name not in bad and history.partners[name]],
        bad_links=[test.pair for test in between_good if test.seconds is None],
        slow=slow,
        slow_links=[test.pair for test in between_fast if (test.seconds or 0) > limit_s],
        usual=next((name for name in good if good[name] == median_s), None),
    )


def disjoint(pairs: Iterable[Pair], key: Callable[[str], str] = str) -> list[Pair]:
    """Each pair that shares no `key` with one taken before it."""
    taken = []
    busy: set[str] = set()
    for pair in pairs:
        keys = {key(name) for name in pair}
        if busy.isdisjoint(keys):
            taken.append(pair)
            busy |= keys
    return taken


class _TestHistory:
    def __init__(self, machines: Sequence[str], tests: Iterable[PairTest]) -> None:
        self.partners = {name: set[str]() for name in machines}
        self.tests = [test for test in tests if all(name in self.partners for name in test.pair)]
        self.best_s: dict[str, float] = {}
        """The best time of each machine that has passed a test."""
        for test in self.tests:
            for name, partner in (test.pair, test.pair[::-1]):
                self.partners[name].add(partner)
                if test.seconds is not None:
                    self.best_s[name] = min(test.seconds, self.best_s.get(name, test.seconds))


def _slow_threshold_s(usual_s: float) -> float:
    return max(SLOW_FACTOR * usual_s, usual_s + _NOISE_S)


def _next_round(history: _TestHistory, can_test: CanTest) -> list[Pair]:
    machines = list(history.partners)
    best_s = history.best_s

    def untried(pairs: Iterable[Pair]) -> list[Pair]:
        return [(a, b) for a, b in pairs if a != b and b not in history.partners[a] and can_test(a, b)]

    def is_in_doubt(name: str, cleared: list[str]) -> bool:
        return name not in cleared and len(history.partners[name].intersection(cleared)) < _MIN_CLEARED_PARTNERS

    if not best_s:
        # Round one, and again with other partners for as long as nobody passes.
        return disjoint(untried(combinations(machines, 2)))
    good = sorted(best_s, key=best_s.__getitem__)
    # Not by the median yet: each slow machine has made its partner look slow too.
    fast = [name for name in good if best_s[name] <= _slow_threshold_s(best_s[good[0]])]
    wanted = [(name, partner) for name in machines if is_in_doubt(name, good) for partner in good]
    wanted += [(name, partner) for name in reversed(good) if is_in_doubt(name, fast) for partner in fast]
    # Everybody gets a second time, the slowest with the fastest. One time alone may be the partner's.
    timed_once = [name for name in good if len(history.partners[name].intersection(good)) < 2]
    wanted += [(name, partner) for name in reversed(timed_once) for partner in timed_once]
    wanted += [(name, partner) for name in reversed(timed_once) for partner in good]
    return disjoint(untried(wanted))
