"""Schedulers against made-up islands. A row's gradient is a unit vector, so a decoded step must be all ones."""

import math
import random
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from atoll.methods.gradient_coding.codes import amplification, make_code
from atoll.methods.gradient_coding.replay import DelayProfile, replay
from atoll.methods.gradient_coding.tuning import best_code, seconds_under
from atoll.sync.load_balance import LoadBalancer
from atoll.sync.presets import PRESETS, SyncSettings
from atoll.sync.rounds.scheduler import RoundContext, TaskResult
from atoll.sync.rounds.takeover import Takeover

BATCH, STEPS = 48, 12


def context(size, steps=STEPS, max_lag=99, batch=BATCH):
    return RoundContext(size, range(1, steps + 1), max_lag, lambda _: (list(range(batch)), [1] * batch))


def assert_exact(commit, tasks):
    total = np.zeros(BATCH)
    for task, weight in commit.weights.items():
        assert tasks[task].step == commit.step
        for factor, rows in tasks[task].parts:
            total[rows] += weight * factor
    np.testing.assert_allclose(total, 1, rtol=1e-12)


def play(choice, size, pattern):
    """`pattern[t]` holds the islands that are late in round t + 1. Returns the rounds that had to wait for them."""
    scheduler, tasks, waited, concluded = choice.method.make_scheduler(context(size)), {}, [], []
    scheduler.reached = [STEPS] * size

    def decide(now, number):
        assignment = scheduler.decide(now)
        tasks.update({task.id: task for task in assignment.tasks})
        for commit in assignment.commits:
            assert_exact(commit, tasks)
            assert commit.step >= number - (choice.steps_in_flight - 1)
            concluded.append(commit.step)
        assert all(task.after == task.step - choice.steps_in_flight for task in assignment.tasks)

    def finish(islands, now):
        for task in [tasks[id] for id in sorted(scheduler._open_tasks) if tasks[id].island in islands]:
            scheduler.add_result(TaskResult(task.id, task.step, 0.0, 1, 1.0), now)

    decide(now := 0.0, 0)
    while len(concluded) < STEPS:
        number, late = scheduler._round, pattern[scheduler._round - 1]
        finish(set(range(size)) - late, now + 1)
        decide(now := now + 9, number)
        if scheduler._round == number and len(concluded) < STEPS:
            # After the last step has begun, the late islands may be the only ones with a task.
            waited += [number] * (number <= STEPS)
            finish(late, now)
            decide(now, number)
    assert concluded == list(range(1, STEPS + 1))
    return waited


def is_bursty(window, choice):
    spans = [[t for t, late in enumerate(window) if island in late] for island in set().union(*window)]
    return len(spans) <= choice.stragglers and all(span[-1] - span[0] < choice.burst for span in spans)


def is_arbitrary(window, choice):
    counts = [sum(island in late for late in window) for island in set().union(*window)]
    return len(counts) <= choice.stragglers and all(count <= choice.burst for count in counts)


def pattern_within(fits, length, size, seed):
    """As many late islands as the model lets in. One island is on time in each round, since lateness is relative."""
    draw, pattern = random.Random(seed), []
    for _ in range(STEPS + 12):
        pattern.append(set())
        for island in draw.sample(range(size), draw.randrange(size)):
            if fits([*pattern[-length:-1], pattern[-1] | {island}]):
                pattern[-1].add(island)
    return pattern


@pytest.mark.parametrize("size", range(2, 10))
def test_every_set_of_survivors_decodes_with_little_growth_of_errors(size):
    for stragglers in range(size):
        code = make_code(size, stragglers)
        assert size > 7 or code.load == pytest.approx((stragglers + 1) / size)
        assert amplification(code) < 30
        for survivors in combinations(range(size), size - stragglers):
            kinds = list({code.kind(island) for island in survivors})[: code.needed]
            np.testing.assert_allclose(np.array(code.weights(kinds)) @ code.matrix[kinds], 1, rtol=1e-12)


SIZES = st.integers(2, 9).flatmap(lambda size: st.tuples(st.just(size), st.integers(1, size - 1)))


@given(SIZES, st.integers(0, 10**6))
def test_gradient_coding_never_waits_for_so_few(sizes, seed):
    size, stragglers = sizes
    pattern = pattern_within(lambda window: len(window[-1]) <= stragglers, 1, size, seed)
    assert not play(SyncSettings("coded", stragglers=stragglers), size, pattern)


@settings(max_examples=150)
@given(SIZES, st.integers(1, 3), st.integers(1, 2), st.booleans(), st.integers(0, 10**6))
def test_selective_repetition_never_waits_within_its_models(sizes, burst, times, bursty, seed):
    size, stragglers = sizes
    choice = SyncSettings("sr-sgc", stragglers=stragglers, burst=burst, window=times * burst + 1, grace=1.0)
    fits = (lambda w: is_bursty(w, choice)) if bursty else (lambda w: len(w[-1]) <= choice.spare_islands)
    assert not play(choice, size, pattern_within(fits, choice.window, size, seed))


@settings(max_examples=150)
@given(SIZES, st.booleans(), st.integers(1, 3), st.integers(1, 2), st.booleans(), st.integers(0, 10**6))
def test_multiplexing_never_waits_within_its_models(sizes, all_late, burst, more, bursty, seed):
    size, stragglers = sizes
    choice = SyncSettings(
        "m-sgc", stragglers=size if all_late else stragglers, burst=burst, window=burst + more, grace=1.0
    )
    fits, length = (is_bursty, choice.window) if bursty else (is_arbitrary, choice.window + burst - 1)
    assert not play(choice, size, pattern_within(lambda window: fits(window, choice), length, size, seed))


@given(SIZES, st.sampled_from(["coded", "sr-sgc", "m-sgc"]), st.integers(1, 2), st.integers(0, 10**6))
def test_any_other_pattern_only_makes_a_round_wait(sizes, kind, burst, seed):
    size, stragglers = sizes
    choice = SyncSettings(kind, stragglers=stragglers, burst=burst * (kind != "coded"), window=burst + 1, grace=1.0)
    play(choice, size, pattern_within(lambda _: True, 1, size, seed))


def test_a_burst_that_is_too_long_is_waited_for():
    assert play(PRESETS["m-sgc"], 4, [set(), {1}, {1}] + [set()] * 20) == [3]
    assert play(PRESETS["coded"], 3, [set(), {0, 1}] + [set()] * 20) == [2]


@pytest.mark.parametrize(("kind", "load"), [("coded", 0.75), ("sr-sgc", 0.5), ("m-sgc", 0.375)])
def test_loads_are_the_papers(kind, load):
    choice = SyncSettings(kind, stragglers=2, burst=2 * (kind != "coded"), window=3, grace=9.0)
    scheduler = choice.method.make_scheduler(context(4, batch=96))
    for now in range(6):
        tasks = scheduler.decide(now).tasks
        for task in tasks:
            scheduler.add_result(TaskResult(task.id, task.step, 0.0, 1, 1.0), now)
    assert sum(len(rows) for task in tasks if task.island == 0 for _, rows in task.parts) == load * 96


def profile(size, stalls, token_s=None):
    return DelayProfile(token_s or [1.0] * size, [stalls.get(island, []) for island in range(size)], 0.0, 1e5)


def takeover(size, token_s=None, **options):
    balancer = LoadBalancer(size)
    for _ in range(2):
        balancer.observe(token_s or [1.0] * size, [1] * size)
    return Takeover(context(size, **options), balancer, calm_steps=math.inf)


@given(st.integers(2, 6), st.integers(0, 10**6))
def test_takeover_counts_every_row_once_whoever_stalls(size, seed):
    draw, tasks = random.Random(seed), {}
    edges = {island: sorted(draw.uniform(0, 300) for _ in range(2 * draw.randrange(4))) for island in range(size)}
    stalls = {island: list(zip(times[::2], times[1::2], strict=True)) for island, times in edges.items()}
    token_s = [draw.uniform(0.3, 3) for _ in range(size)]
    scheduler = takeover(size, token_s, max_lag=draw.randrange(1, 9))
    assign = scheduler._assign
    scheduler._assign = lambda *arguments: tasks.setdefault((task := assign(*arguments)).id, task)
    commits = [commit for _, commit in replay(scheduler, profile(size, stalls, token_s))]
    assert [commit.step for commit in commits] == list(range(1, STEPS + 1))
    for commit in commits:
        assert_exact(commit, tasks)


def test_a_stalled_island_is_waited_for_only_once_its_results_would_pile_up():
    ends = [time for time, _ in replay(takeover(2, max_lag=3), profile(2, {1: [(30, 1000)]}))]
    # Its rows are taken over after a grace; the next steps are the other island's alone.
    assert ends[:5] == pytest.approx([24, 24 + 1.3 * 24 + 24, 127.2, 175.2, 223.2], abs=0.1)
    assert ends[5] == 1000 and ends[-1] - ends[-2] == pytest.approx(24)


def test_a_profile_is_read_back_from_steps_that_waited():
    found = DelayProfile.of([[1, 2], [1, 2], [4, 2], [1, 2], [1, 2]], [[10, 10]] * 5, exchange_s=0.5)
    assert (found.token_s, found.stalls, found.length_s) == ([0.1, 0.2], [[(5, 8)], []], 14.5)
    assert [found.end_of(0, start, 10) for start in (0, 4.5, 6, 19)] == [1, 8.5, 9, 23]


def test_the_code_is_fitted_to_the_stalls():
    def fitted(name, stalls, runs=1, **fixed):
        start, delays = SyncSettings(**vars(PRESETS[name]) | fixed), profile(6, stalls)
        best = best_code(start, fixed, runs, context(6, steps=40), delays)
        assert seconds_under(best, context(6, steps=40), delays) <= seconds_under(start, context(6, steps=40), delays)
        return best

    assert fitted("coded", {0: [(5, 5000)]}).stragglers == 1
    assert fitted("coded", {0: [(5, 5000)], 3: [(5, 5000)]}).stragglers == 2
    bursts = {island: [(at + 25 * island, at + 25 * island + 24) for at in range(0, 900, 150)] for island in range(6)}
    assert fitted("m-sgc", bursts, runs=2).steps_in_flight == 2 < fitted("m-sgc", bursts, runs=6).steps_in_flight
    assert fitted("m-sgc", bursts, runs=6, stragglers=2).stragglers == 2


def test_an_island_that_has_slowed_for_good_gets_rows_that_it_can_finish():
    commits = list(replay(takeover(3), profile(3, {}, token_s=[1, 1, 4])))
    assert commits[0][1].tokens[2] == 0 and commits[-1][1].tokens[2] == 5
    assert commits[-1][0] - commits[-2][0] == pytest.approx(22)
