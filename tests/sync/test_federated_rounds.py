"""Federated schedulers against sites of constant speed, in simulated time."""

import heapq
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.sync.presets import PRESETS
from atoll.sync.rounds.scheduler import RoundContext, TaskResult


def play(choice, step_s, rounds, importance=None):
    """Each round's time, and the tasks that it applied with their weights and arrival."""
    size = len(step_s)
    scheduler = choice.method.make_scheduler(
        RoundContext(size, range(1, rounds + 1), 999, None, importance or [1.0] * size)
    )
    scheduler.reached = [rounds] * size
    now, arrivals, tasks, found = 0.0, [], {}, []
    while len(found) < rounds:
        assignment = scheduler.decide(now)
        for task in assignment.tasks:
            tasks[task.id] = task, now + task.local_steps * step_s[task.island]
            heapq.heappush(arrivals, (tasks[task.id][1], task.id))
        found += [(now, [(*tasks.pop(id), weight) for id, weight in v.weights.items()]) for v in assignment.commits]
        now = min(scheduler.wake_at, *(time for time, _ in arrivals[:1]), float("inf"))
        if arrivals and arrivals[0][0] == now:
            scheduler.add_result(TaskResult(heapq.heappop(arrivals)[1], rounds, 1.0, 1, 1.0), now)
    return found


@pytest.mark.parametrize("choice", [PRESETS["fedavg"], replace(PRESETS["fedfix"], round_s=100.0)])
def test_a_long_enough_round_is_federated_averaging(choice):
    for number, (time, applied) in enumerate(play(choice, [1, 2, 4], 3, importance=[2, 1, 1])):
        assert time == 80 * (number + 1)
        assert [(task.island, task.after, weight) for task, _, weight in applied] == [
            (site, number, weight) for site, weight in enumerate([0.5, 0.25, 0.25])
        ]


def test_fedfix_ends_rounds_by_the_clock_and_weighs_each_site_alike_over_time():
    rounds = play(replace(PRESETS["fedfix"], round_s=25.0), [1, 1.2, 2, 3.5], 12)
    weights = Counter()
    for task, _, weight in (entry for _, applied in rounds for entry in applied):
        weights[task.island] += weight / 12
    # The sixth round ends a second early, since it has every site's result.
    assert [time for time, _ in rounds[:7]] == [25, 50, 75, 100, 125, 149, 174]
    assert list(weights.values()) == pytest.approx([0.25] * 4)


def test_fedfix_follows_the_median_site_by_default():
    times = [time for time, _ in play(PRESETS["fedfix"], [1, 2, 4, 50], 5)]
    assert times == pytest.approx([44 * number for number in range(1, 6)], rel=0.1)


def test_fedcompass_gives_faster_sites_more_steps_so_that_they_arrive_together():
    step_s = [1, 1.7, 3, 4.5]
    for time, applied in play(PRESETS["fedcompass"], step_s, 14)[-5:]:
        assert {task.island: task.local_steps for task, _, _ in applied} == {0: 20, 1: 11, 2: 6, 3: 4}
        assert all(time - arrival < step_s[task.island] and weight == 0.25 for task, arrival, weight in applied)


@given(st.lists(st.floats(0.1, 10), min_size=1, max_size=6), st.sampled_from(["fedfix", "fedcompass"]))
def test_every_result_is_applied_once_and_a_stale_one_never_counts_for_more_under_fedcompass(step_s, name):
    rounds, last = play(PRESETS[name], step_s, 40), {}
    for number, (time, applied) in enumerate(rounds):
        for task, arrival, weight in applied:
            assert arrival <= time and task.after == last.get(task.island, 0) and 4 <= task.local_steps <= 20
            last[task.island] = number + 1
            if name == "fedcompass":
                assert weight == pytest.approx((number - task.after + 1) ** -0.5 / len(step_s))
