"""The planner, the arena and the ways to and from disk, each for any sizes."""

import itertools
from functools import cache

import torch
from families import tiny_model
from hypothesis import given
from hypothesis import strategies as st

from atoll.core import mapped, staging
from atoll.models.footprint import ActivationFootprint
from atoll.parallel.activation_offload import ActivationOffload
from atoll.parallel.offload.placement import MemoryDemand
from atoll.parallel.offload.units import OffloadUnits, WeightSlots

CPU = torch.device("cpu")


@cache
def units_of(family):
    with torch.device("meta"):
        return OffloadUnits(tiny_model(family, vocab_size=5000))


UNITS = st.sampled_from(["llama", "gpt2", "phi", "lfm2"]).map(units_of)
DEMANDS = st.builds(
    lambda units, per_token, work, row, rows, masks, is_cpu, num_state_tensors: MemoryDemand(
        units, ActivationFootprint(0, per_token, 0), work, row, row * rows, masks, is_cpu, num_state_tensors
    ),
    UNITS,
    st.integers(1, 10**5),
    st.sampled_from(["backward", "probes", "losses"]),
    st.integers(1, 4096),
    st.integers(1, 64),
    st.booleans(),
    st.booleans(),
    st.integers(0, 2),
)


@given(DEMANDS, st.integers(0, 10**8), st.integers(0, 10**7), st.booleans())
def test_a_plan_fits_its_room_and_takes_the_longest_row(demand, spare_on_device, spare_on_host, recompute):
    least = demand.smallest(None, recompute)
    rooms = [need + spare for need, spare in zip(demand.need(least), (spare_on_device, spare_on_host), strict=True)]
    tiers = demand.fastest(least, 1024, *rooms)
    assert all(need <= room for need, room in zip(demand.need(tiers), rooms, strict=True))
    assert demand.longest_sample <= min(tiers.micro_tokens, tiers.round_tokens)
    assert (tiers.activations == "recomputed") == recompute
    assert sum(demand.state_bytes(tiers).values()) == sum(demand.state_bytes(least).values())


@given(DEMANDS)
def test_with_room_for_all_nothing_is_on_disk(demand):
    tiers = demand.fastest(demand.smallest(None, False), 1024, 1e15, 1e15)
    assert demand.state_bytes(tiers)["disk"] == demand.activation_file_bytes(tiers) == 0


@given(UNITS, st.integers(1, 2))
def test_units_cover_each_weight_once_and_live_slots_never_overlap(units, count):
    for name, parameter in units.parameters.items():
        runs = sorted((s.start, s.stop) for unit in units.all for s in unit.spans if s.name == name)
        assert [start for start, _ in runs] + [parameter.numel()] == [0] + [stop for _, stop in runs]
    slots = WeightSlots(units, count, CPU)
    for before, after in (*itertools.pairwise(units.blocks), *itertools.pairwise(units.head)):
        live = [units.rest, before, after][: count + 1]
        for mark, unit in enumerate(live):
            slots.of(unit).fill_(mark)
        assert all(slots.of(unit).eq(mark).all() for mark, unit in enumerate(live))


@given(st.lists(st.lists(st.integers(0, 50), max_size=3), min_size=1, max_size=5))
def test_activation_offload_gives_back_what_it_was_given_with_shared_storage_once(tmp_path_factory, frames):
    arena, kept = torch.randn(4), []
    offload = ActivationOffload(tmp_path_factory.getbasetemp(), 0, arena)
    for sizes in frames:
        wholes = [torch.randn(size, 3) for size in sizes]
        tensors = [*wholes, *(whole[1:].T for whole in wholes), arena[1:]]
        with offload.pushing() as frame:
            kept.append((tensors, [*map(frame.pack, tensors)]))
        assert sum(frame.sizes) == 12 * sum(sizes)
    for tensors, packed in reversed(kept):
        with offload.popping() as frame:
            torch.testing.assert_close([*map(frame.unpack, packed)], tensors, rtol=0, atol=0)


@given(st.integers(1, 3 * staging._CHUNK_VALUES), st.booleans(), st.booleans())
def test_staged_arithmetic_is_the_same_in_memory_and_in_files(tmp_path_factory, size, first_in_file, second_in_file):
    shelf, plain = mapped.MmapAllocator(tmp_path_factory.getbasetemp()), torch.randn(2, size)
    first = shelf.put(plain[0]) if first_in_file else plain[0].clone()
    second = shelf.put(plain[1]) if second_in_file else plain[1].clone()
    for _, (values, other) in staging.Staging(CPU).through([first, second], [first]):
        values += other
    assert torch.equal(first, plain.sum(0)) and torch.equal(second, plain[1])
