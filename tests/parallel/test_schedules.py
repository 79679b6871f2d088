import subprocess
import sys
from itertools import accumulate, combinations, pairwise, product
from math import ceil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from atoll.parallel.pipeline import formulas
from atoll.parallel.pipeline.presets import KINDS, forward_only, make_schedule, owners
from atoll.parallel.pipeline.schedule import Pass, Schedule, validate
from atoll.parallel.pipeline.simulate import simulate
from atoll.parallel.pipeline.stages import cut_stages

UNIT = {"F": 1, "B": 1, "W": 1}
every_kind = pytest.mark.parametrize("kind", KINDS)


def written(stage_owners, *orders):
    """'F01 B01' is stage 0's forward and backward of micro-batch 1."""
    passes = [tuple(Pass(word[0], int(word[1]), int(word[2])) for word in order.split()) for order in orders]
    return Schedule(stage_owners, tuple(passes))


def reference_ends(schedule, cost=lambda step: 1, latency=0):
    """When each pass ends, from the rules alone; None at a deadlock."""
    home = {step: rank for rank, order in enumerate(schedule.orders) for step in order}
    last, ranks = len(schedule.owners) - 1, range(len(schedule.orders))
    needs = {}
    for kind, stage, batch in home:
        wanted = {
            "F": [("F", stage - 1)],
            "B": [("F", stage), ("B", stage + 1), *(("T", rank) for rank in ranks if stage == last)],
            "W": [("B", stage)],
            "S": [("F", last)],
            "T": [("S", rank) for rank in ranks],
        }[kind]
        needs[Pass(kind, stage, batch)] = [(*place, batch) for place in wanted if (*place, batch) in home]
    for order in schedule.orders:
        for earlier, later in pairwise(order):
            needs[later].append(earlier)
    ends = {}
    while ready := [step for step in home if step not in ends and all(other in ends for other in needs[step])]:
        for step in ready:
            arrivals = [ends[other] + latency * (home[other] != home[step]) for other in needs[step]]
            ends[step] = max(arrivals, default=0) + cost(step)
    return ends if len(ends) == len(home) else None


def most_between(order, opens, closes):
    """The most passes that match `opens` and whose `closes` is still to come."""
    return max(accumulate(opens(step) - closes(step) for step in order))


def test_planning_needs_no_torch():
    code = "import sys; from atoll.parallel.pipeline import formulas, stages; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    ("schedule", "fault"),
    [
        (written((0, 2), "F00", "F10"), "must own a stage"),
        (written((0,), "F00", ""), "must own a stage"),
        (written((0,), ""), "no micro-batch"),
        (written((0, 1), "F00 F10", ""), r"Rank 0 runs F\(1, 0\), which is not"),
        (written((0, 1), "F00 S10 T00", "F10 S00 T10"), r"Rank 0 runs S\(1, 0\), which is not"),
        (written((0,), "F00 B00 B00"), r"B\(0, 0\) 2 times"),
        (written((0,), "F00 B00 F01"), r"never runs B\(0, 1\)"),
        (written((0,), "F00 W00"), r"never runs B\(0, 0\)"),
        (written((0, 1), "F00 B00 W00", "F10 B10"), r"Rank 1 never runs W\(1, 0\)"),
        (written((0, 1), "F00", "F10 S10 T10"), r"Rank 0 never runs S\(0, 0\)"),
        (written((0,), "F00 F01 B01 B00"), r"B\(0, 1\) before B\(0, 0\)"),
        (written((0,), "F00 W00 B00"), r"waits at W\(0, 0\) for B\(0, 0\)"),
        (written((0, 1), "F00 B00 F01 B01", "F10 F11 B10 B11"), r"for B\(1, 0\); rank 1 waits at F\(1, 1\)"),
        (written((0, 1), "F00 S00 B00 T00", "F10 S10 T10 B10"), r"waits at B\(1, 0\) for T\(0, 0\)"),
    ],
)
def test_the_validator_names_the_fault(schedule, fault):
    with pytest.raises(ValueError, match=fault):
        validate(schedule)


@every_kind
@pytest.mark.parametrize("spread", [False, True])
def test_the_validator_judges_every_moved_pass_as_the_rules_do(kind, spread):
    schedule = make_schedule(kind, 2, 2, spread=spread)
    verdicts = set()
    for rank, order in enumerate(schedule.orders):
        for source, target in product(range(len(order)), repeat=2):
            moved = list(order)
            moved.insert(target, moved.pop(source))
            changed = Schedule(schedule.owners, (*schedule.orders[:rank], tuple(moved), *schedule.orders[rank + 1 :]))
            in_turn = all(a.batch < b.batch for a, b in combinations(moved, 2) if a[:2] == b[:2])
            verdicts.add(sound := in_turn and reference_ends(changed) is not None)
            if sound:
                validate(changed)
            else:
                with pytest.raises(ValueError, match=r"deadlocks|increasing order"):
                    validate(changed)
    assert verdicts == {False, True}


@every_kind
@given(ranks=st.integers(1, 5), batches=st.integers(1, 9), chunks=st.integers(1, 3), spread=st.booleans())
@settings(max_examples=20)
def test_a_preset_runs_all_its_work_at_the_times_that_the_rules_give(kind, ranks, batches, chunks, spread):
    schedule = make_schedule(kind, ranks, batches, chunks, spread)
    split, stages = kind in ("zero-bubble", "v-half", "v-min"), len(schedule.owners)
    assert (schedule.num_batches, schedule.splits_backward, schedule.spreads_vocabulary) == (batches, split, spread)
    assert sum(map(len, schedule.orders)) == batches * (stages * (2 + split) + 2 * ranks * spread)
    costs = {"F": range(1, stages + 1), "B": range(stages, 0, -1), "S": range(ranks), "T": [2] * ranks}
    costs |= {"W": [3] * stages} if split else {}
    result = simulate(schedule, costs, latency=0.5)
    ends = reference_ends(schedule, lambda step: costs[step.kind][step.stage], latency=0.5)
    assert {step: span.end for step, span in result.timeline.items()} == ends
    assert result.length == max(ends.values())


def test_stages_are_placed_in_a_line_a_loop_or_a_v():
    assert owners("1f1b", 3, 4) == owners("zero-bubble", 3, 4) == (0, 1, 2)
    assert owners("interleaved", 2, 3) == owners("breadth-first", 2, 3) == (0, 1, 0, 1, 0, 1)
    assert owners("v-half", 3, 4) == owners("v-min", 3, 1) == (0, 1, 2, 2, 1, 0)


@pytest.mark.parametrize(("p", "m"), list(product((1, 2, 5), (1, 3, 8))))
def test_1f1b_matches_megatron(p, m):
    result = simulate(make_schedule("1f1b", p, m), {"F": 1, "B": 2})
    assert result.idle_share / (1 - result.idle_share) == pytest.approx((p - 1) / m)
    assert result.peaks == tuple(min(p - r, m) for r in range(p))


@pytest.mark.parametrize(("p", "v"), list(product((2, 3, 4), (2, 3))))
def test_interleaving_matches_megatron(p, v):
    m = 4 * p
    schedule = make_schedule("interleaved", p, m, v)
    forwards = [(step.stage, step.batch) for step in schedule.orders[1] if step.kind == "F"]
    assert forwards == [(1 + p * (k // p % v), p * (k // (p * v)) + k % p) for k in range(m * v)]
    result = simulate(schedule, {"F": 1, "B": 2})
    assert result.length == 3 * (m * v + p - 1)
    assert result.peaks[0] / (p * v) == pytest.approx(1 + (p - 1) / (p * v))


@pytest.mark.parametrize("p", [2, 3, 8])
def test_zero_bubble_idles_a_third_as_long_as_1f1b_at_its_peak(p):
    m = 2 * p + 1
    result = simulate(make_schedule("zero-bubble", p, m), UNIT)
    assert (result.length, max(result.peaks)) == (3 * m + p - 1, p)
    assert simulate(make_schedule("1f1b", p, m), UNIT).length == 3 * (m + p - 1)


@pytest.mark.parametrize("p", range(2, 13))
def test_the_v_schedules_reach_their_published_peaks(p):
    half, least = (max(simulate(make_schedule(kind, p, 2 * p), UNIT).peaks) for kind in ("v-half", "v-min"))
    assert (half, least) == (2 * ceil((p + 1) / 2), 2 * ceil((p + 2) / 3))


def test_breadth_first_visits_a_chunk_once_in_each_direction():
    schedule = make_schedule("breadth-first", 3, 5, 2)
    visits = [("F", 1), ("F", 4), ("B", 4), ("B", 1)]
    assert list(schedule.orders[1]) == [(*visit, batch) for visit in visits for batch in range(5)]
    result = simulate(schedule, UNIT)
    assert result.idle_share / (1 - result.idle_share) == pytest.approx((3 - 1) / (2 * 5))
    assert result.peaks == (10, 10, 10)


@every_kind
def test_the_formulas_equal_the_simulation(kind):
    chunk_counts = (1, 2, 3) if kind in ("interleaved", "breadth-first") else (2,)
    for shape in [*product(range(1, 8), range(1, 12), chunk_counts), (16, 256, 2)]:
        result = simulate(make_schedule(kind, *shape), UNIT)
        assert (formulas.step_time(kind, *shape), formulas.peak_activations(kind, *shape)) == (
            result.length,
            max(result.peaks),
        ), shape
        assert formulas.bubble_fraction(kind, *shape) == pytest.approx(result.idle_share), shape


@every_kind
@pytest.mark.parametrize(("ranks", "batches"), [(2, 1), (3, 2), (4, 30), (7, 24)])
def test_spreading_adds_its_own_work_and_little_else(kind, ranks, batches):
    plain = simulate(make_schedule(kind, ranks, batches), UNIT)
    schedule = make_schedule(kind, ranks, batches, spread=True)
    for head, share in product((0.3, 1.5, 6), (1 / 3, 2 / 3)):
        result = simulate(schedule, UNIT | {"S": head * share, "T": head * (1 - share)})
        assert result.length <= plain.length + batches * head + 6
        assert max(result.peaks) <= max(plain.peaks) + 2
    for order in schedule.orders:
        turns = [(step.kind, step.batch) for step in order if step.kind in "ST"]
        assert turns == [(letter, batch) for batch in range(batches) for letter in "ST"]


@every_kind
def test_spreading_beats_a_heavy_head_on_the_last_stage(kind):
    ranks, batches, head = 4, 32, 2  # The head costs two stages, in each of F, B and W.
    stages = [1] * (len(owners(kind, ranks)) - 1) + [1 + head]
    kept = simulate(make_schedule(kind, ranks, batches), dict.fromkeys("FBW", stages))
    sliced = UNIT | {"S": head / ranks, "T": 2 * head / ranks}
    spread = simulate(make_schedule(kind, ranks, batches, spread=True), sliced)
    assert spread.length < 0.7 * kept.length
    assert spread.idle_share < 0.1


@pytest.mark.parametrize("placed", [(0,), (0, 1, 2, 3), (0, 1, 2) * 3, (0, 1, 2, 2, 1, 0), (1, 0, 0)])
@pytest.mark.parametrize("spread", [False, True])
def test_evaluation_streams_with_few_outputs_outstanding(placed, spread):
    short, long = (forward_only(placed, batches, spread) for batches in (20, 40))
    assert long.kinds == set("FST" if spread else "F")
    assert reference_ends(short) is not None
    costs = {"F": 1, "S": 0.25, "T": 0.5}
    busiest = max(map(placed.count, placed)) + 0.75 * spread
    assert simulate(long, costs).length - simulate(short, costs).length == 20 * busiest
    assert set(simulate(long, costs).peaks) == {0}
    if spread:
        last = ("F", len(placed) - 1)
        assert most_between(long.orders[placed[-1]], lambda step: step[:2] == last, lambda step: step.kind == "T") <= 3


def every_cut(blocks, stages):
    return [[b - a for a, b in pairwise((0, *ends, blocks))] for ends in combinations(range(1, blocks), stages - 1)]


def rank_times(counts, costs, placed, speeds, first, last):
    loads = [0] * len(speeds)
    loads[placed[0]] += first
    loads[placed[-1]] += last
    for rank, (start, end) in zip(placed, pairwise(accumulate(counts, initial=0)), strict=True):
        loads[rank] += sum(costs[start:end])
    return sorted((load / speed for load, speed in zip(loads, speeds, strict=True)), reverse=True)


extras = st.integers(0, 12)


@given(st.lists(st.integers(1, 3), min_size=1, max_size=4), st.lists(extras, min_size=4, max_size=10), extras, extras)
@settings(max_examples=200)
def test_one_stage_a_rank_is_cut_as_by_brute_force(speeds, costs, first, last):
    case = (costs, range(len(speeds))[::-1], speeds, first, last)
    cuts = every_cut(len(costs), len(speeds))
    assert cut_stages(*case) == min(cuts, key=lambda cut: (rank_times(cut, *case), sorted(cut, reverse=True), cut))


chunked = st.sampled_from(["interleaved", "v-min"])
few_speeds = st.lists(st.integers(1, 4), min_size=2, max_size=3)


@given(chunked, few_speeds, st.integers(6, 12), extras, extras)
def test_chunks_of_equal_blocks_are_cut_as_by_brute_force(kind, speeds, blocks, first, last):
    case = ([3] * blocks, owners(kind, len(speeds)), speeds, first, last)
    cuts = every_cut(blocks, 2 * len(speeds))
    assert cut_stages(*case) in cuts
    assert rank_times(cut_stages(*case), *case) == min(rank_times(cut, *case) for cut in cuts)


@given(chunked, few_speeds, st.lists(st.integers(8, 12), min_size=6, max_size=12), extras)
def test_chunks_of_similar_blocks_are_cut_nearly_as_well(kind, speeds, costs, last):
    case = (costs, owners(kind, len(speeds)), speeds, 0, last)
    least = min(rank_times(cut, *case)[0] for cut in every_cut(len(costs), 2 * len(speeds)))
    assert rank_times(cut_stages(*case), *case)[0] <= 1.1 * least


def test_ties_go_to_even_cuts_with_light_early_stages():
    assert cut_stages([0.1] * 128, range(12), [1] * 12) == [10] * 4 + [11] * 8
    assert cut_stages([0.1] * 128, owners("v-half", 16), [1] * 16) == [4] * 32
    assert cut_stages([0.1] * 10, owners("interleaved", 2), [1, 1]) == [2, 2, 3, 3]
    assert cut_stages([1] * 10, range(4), [1] * 4, last_extra=50) == [3, 3, 3, 1]


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        (lambda: make_schedule("gpipe", 2, 2), "choose from 1f1b"),
        (lambda: make_schedule("1f1b", 0, 2), "0 ranks"),
        (lambda: make_schedule("1f1b", 2, 0), "0 batches"),
        (lambda: make_schedule("interleaved", 2, 2, 0), "0 chunks"),
        (lambda: forward_only((0, 2), 2), "must own a stage"),
        (lambda: formulas.bubble_fraction("1f1b", 2, 0), "0 batches"),
        (lambda: formulas.peak_activations("1f1b", 2, 0), "0 batches"),
        (lambda: simulate(make_schedule("v-min", 2, 2), {"F": 1, "B": 2}), "has W passes"),
        (lambda: simulate(make_schedule("v-min", 2, 2), UNIT | {"F": [1, 1]}), "one time or 4"),
        (lambda: simulate(make_schedule("1f1b", 2, 2), UNIT, latency=-1), "latency is -1"),
        (lambda: cut_stages([1], (0, 1), [1, 1]), "1 blocks cannot fill 2 stages"),
        (lambda: cut_stages([1, 1], (0, 1), [1]), "must own a stage"),
        (lambda: cut_stages([1, 1], (0, 1), [1, 0]), "above 0"),
        (lambda: cut_stages([1, float("nan")], (0, 1), [1, 1]), "cost is nan"),
    ],
)
def test_bad_input_is_named(call, fault):
    with pytest.raises(ValueError, match=fault):
        call()
