"""Placement and routes of a pool, against brute force on small cases."""

import math
import random
from collections import Counter
from itertools import combinations, pairwise, permutations, product

import msgspec
import pytest

from atoll.parallel.pool.placement import ModelCosts, PoolMachine, Stage, fits, missing_bytes, place, stage_times
from atoll.parallel.pool.routes import routes


def even_model(num_blocks, ends_bytes=10, ends_cost=1.0):
    return ModelCosts([10] * num_blocks, [1.0] * num_blocks, ends_bytes, ends_cost)


def random_case(rng, num_machines, num_blocks, offloads=False):
    """Every machine can hold any one block."""
    sizes = [rng.randint(5, 10) for _ in range(num_blocks)]
    model = ModelCosts(sizes, [rng.uniform(0.5, 2) for _ in sizes], rng.randint(10, 20), rng.uniform(0.5, 3))
    most = max(3 * sum(sizes) // num_machines, 25)
    machines = [
        PoolMachine(rng.randint(10, most), rng.uniform(0.5, 3), offloads and rng.random() < 0.5)
        for _ in range(num_machines)
    ]
    return machines, model


def all_cuts(order, num_blocks):
    for cuts in combinations(range(num_blocks), len(order) - 1):
        yield [Stage(range(*ends), group) for ends, group in zip(pairwise([0, *cuts, num_blocks]), order, strict=True)]


def offloaders(machines, model, stages):
    return {
        holder
        for position, stage in enumerate(stages)
        for holder in stage.holders
        if not fits(machines[holder], model, stage.blocks, is_first=position == 0)
    }


def slowest(machines, model, stages):
    return max(stage_times(machines, model, stages))


def brute_force(machines, model, orders):
    options = [stages for order in orders for stages in all_cuts(order, len(model.block_bytes))]
    in_memory = [stages for stages in options if not offloaders(machines, model, stages)]
    return in_memory or [
        stages for stages in options if all(machines[index].offloads for index in offloaders(machines, model, stages))
    ]


def check_valid(machines, model, stages):
    assert [block for stage in stages for block in stage.blocks] == list(range(len(model.block_bytes)))
    assert all(stage.blocks for stage in stages[1:])
    assert all(stage.holders for stage in stages)
    assert max(Counter(holder for stage in stages for holder in stage.holders).values()) == 1
    assert all(machines[index].offloads for index in offloaders(machines, model, stages))


def num_moved(previous, stages):
    held = {holder: set(stage.blocks) for stage in previous for holder in stage.holders}
    return sum(len(set(stage.blocks) - held.get(holder, set())) for stage in stages for holder in stage.holders)


def without(stages, lost):
    return [
        Stage(stage.blocks, tuple(index - (index > lost) for index in stage.holders if index != lost))
        for stage in stages
    ]


def holders(stages):
    return [stage.holders for stage in stages]


@pytest.mark.parametrize("offloads", [False, True])
def test_the_slowest_stage_is_as_quick_as_brute_force_finds(offloads):
    outcomes = Counter()
    for seed in range(100):
        rng = random.Random(seed)
        machines, model = random_case(rng, rng.randint(1, 4), rng.randint(4, 7), offloads)
        first = rng.choice([None, 0])
        orders = [
            order for order in permutations((index,) for index in range(len(machines))) if first in (None, *order[0])
        ]
        options = brute_force(machines, model, orders)
        stages = place(machines, model, first=first)
        in_memory = bool(options) and not offloaders(machines, model, options[0])
        outcomes[in_memory] += 1
        assert (missing_bytes(machines, model, first) == 0) == in_memory, seed
        if not options:
            assert stages is None, seed
            continue
        assert stages in options, seed
        assert slowest(machines, model, stages) == pytest.approx(
            min(slowest(machines, model, each) for each in options)
        )
    assert min(outcomes[True], outcomes[False]) > 10


def test_shared_stages_are_as_quick_as_brute_force_finds():
    for seed in range(40):
        machines, model = random_case(random.Random(seed), 4, 5)
        splits = [sides for sides in product((0, 1), repeat=4) if 0 < sum(sides) < 4]
        orders = [[tuple(index for index in range(4) if sides[index] == side) for side in (0, 1)] for sides in splits]
        options = brute_force(machines, model, orders)
        stages = place(machines, model, max_stages=2)
        if options:
            assert stages in options
            assert slowest(machines, model, stages) == pytest.approx(
                min(slowest(machines, model, each) for each in options)
            )
        else:
            assert stages is None or len(stages) > 2


def test_machines_share_stages_only_beyond_the_number_of_stages():
    machines = [PoolMachine(1000, 1)] * 8
    assert [len(group) for group in holders(place(machines, even_model(15)))] == [1] * 8
    assert [len(group) for group in holders(place(machines, even_model(3)))] == [2] * 4
    assert [len(group) for group in holders(place(machines, even_model(15), max_stages=2))] == [4, 4]
    assert [len(group) for group in holders(place(machines, even_model(15), max_stages=2, replicate=False))] == [1, 1]
    assert len(place([PoolMachine(40, 1)] * 8, even_model(15), max_stages=2)) == 4


def test_a_machine_too_small_for_a_block_holds_at_most_the_ends():
    model = even_model(4, ends_bytes=5)
    assert holders(place([PoolMachine(9, 5), PoolMachine(45, 1)], model)) == [(1,)]
    assert place([PoolMachine(9, 5), PoolMachine(40, 1)], model) == [Stage(range(0), (0,)), Stage(range(4), (1,))]


def test_missing_bytes_count_whole_blocks():
    assert missing_bytes([PoolMachine(29, 1)] * 2, even_model(4)) == 10
    assert missing_bytes([], even_model(4)) == 50
    assert place([], even_model(4)) is None


def test_offloading_needs_some_memory():
    model = ModelCosts([10] * 4, [1.0] * 4, 10, 1.0, offload_min_bytes=15)
    assert place([PoolMachine(14, 1, offloads=True)], model) is None
    assert place([PoolMachine(15, 1, offloads=True)], model) == [Stage(range(4), (0,))]


@pytest.mark.parametrize("count", [4, 5, 9, 30])
def test_the_ring_follows_the_quick_links(count):
    ring = random.Random(count).sample(range(count), count)
    links = [[1.0] * count for _ in range(count)]
    for one, other in pairwise([*ring, ring[0]]):
        links[one][other] = links[other][one] = 0.01
    stages = place([PoolMachine(1000, 1)] * count, even_model(40), links, first=2)
    assert stages[0].holders == (2,)
    assert all(links[one.holders[0]][other.holders[0]] == 0.01 for one, other in pairwise([*stages, stages[0]]))


def test_survivors_keep_their_order_and_move_the_fewest_blocks():
    for seed in range(40):
        rng = random.Random(seed)
        machines = [PoolMachine(rng.randint(50, 100), rng.uniform(1, 1.5)) for _ in range(4)]
        model = even_model(10)
        before = place(machines, model)
        lost = rng.randrange(4)
        previous = without(before, lost)
        del machines[lost]
        options = brute_force(machines, model, [[group for group in holders(previous) if group]])
        limit = 1.1 * min(slowest(machines, model, each) for each in options)
        near_best = [each for each in options if slowest(machines, model, each) <= limit]
        stages = place(machines, model, previous=previous)
        assert stages in near_best
        assert num_moved(previous, stages) == min(num_moved(previous, each) for each in near_best)


def test_a_joiner_takes_a_lost_stage_or_part_of_the_slowest():
    model = even_model(15)
    previous = [Stage(range(3), (0,)), Stage(range(3, 7), (1,)), Stage(range(7, 15), (2,))]
    assert place([PoolMachine(1000, 1)] * 4, model, previous=previous)[:2] == previous[:2]
    previous = [Stage(range(4), ()), Stage(range(4, 10), (0,)), Stage(range(10, 15), (1,))]
    assert place([PoolMachine(1000, 1)] * 3, model, previous=previous) == [Stage(range(4), (2,)), *previous[1:]]


def test_a_spare_holder_moves_to_a_stage_that_lost_its_last():
    previous = [Stage(range(7), (0, 1)), Stage(range(7, 15), ())]
    stages = place([PoolMachine(100, 1)] * 2, even_model(15), previous=previous, max_stages=2)
    assert stages == [Stage(range(7), (0,)), Stage(range(7, 15), (1,))]


@pytest.mark.parametrize("seed", range(24))
def test_placements_stay_valid_and_stable_through_losses_and_joins(seed):
    rng = random.Random(seed)
    count, num_blocks = (64, 128) if seed < 2 else (rng.randint(3, 12), rng.randint(3, 30))
    spares, model = random_case(rng, count, num_blocks, offloads=seed % 3 == 2)
    machines = list(spares)
    options = {"max_stages": [None, 3][seed % 2], "replicate": seed % 5 != 4, "first": rng.choice([None, 0])}
    previous = None
    for _ in range(2 if count == 64 else 8):
        links = [[rng.uniform(1, 10) for _ in machines] for _ in machines]
        stages = place(machines, model, links, previous, **options)
        if stages is None:
            assert missing_bytes(machines, model, options["first"]) > 0
            machines.append(rng.choice(spares))
            continue
        check_valid(machines, model, stages)
        assert options["first"] in (None, *stages[0].holders)
        if options["replicate"]:
            assert sum(len(stage.holders) for stage in stages) == len(machines)
        else:
            assert all(len(stage.holders) == 1 for stage in stages)
        assert place(machines, model, links, stages, **options) == stages
        previous = stages
        if len(machines) > 1 and rng.random() < 0.5:
            lost = rng.randrange(len(machines))
            previous = without(stages, lost)
            del machines[lost]
        else:
            machines.append(rng.choice(spares))


def test_inputs_survive_the_wire():
    inputs = ([PoolMachine(math.inf, 1.5, offloads=True)], even_model(3))
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(inputs), type=tuple[list[PoolMachine], ModelCosts]) == inputs


def test_routes_share_micro_batches_by_speed():
    stages = [Stage(range(2), (0,)), Stage(range(2, 4), (1, 2))]
    assert Counter(routes(stages, [1, 3, 1], [1.0] * 8)) == {(0, 1): 6, (0, 2): 2}


def test_routes_of_equal_micro_batches_finish_as_soon_as_brute_force_finds():
    for seed in range(30):
        rng = random.Random(seed)
        speeds = [rng.uniform(0.3, 3) for _ in range(3)]
        chosen = [holder for (holder,) in routes([Stage(range(1), (0, 1, 2))], speeds, [1.0] * 5)]
        finishes = {
            each: max(each.count(holder) / speeds[holder] for holder in range(3))
            for each in product(range(3), repeat=5)
        }
        assert finishes[tuple(chosen)] == pytest.approx(min(finishes.values()))


def test_routes_avoid_slow_hops():
    stages = [Stage(range(2), (0, 1)), Stage(range(2, 4), (2, 3))]
    links = [[0.0 if sender + receiver == 3 else 5.0 for receiver in range(4)] for sender in range(4)]
    assert Counter(routes(stages, [1] * 4, [1.0] * 6, links)) == {(0, 3): 3, (1, 2): 3}
