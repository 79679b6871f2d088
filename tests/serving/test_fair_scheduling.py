"""The sequences of one client's request take turns with those of other clients."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from atoll.serving.kv_cache.block_pool import BLOCK_SIZE
from atoll.serving.messages import Request, SamplingParams
from atoll.serving.scheduler.base import Scheduler, SchedulerLimits
from atoll.serving.scheduler.sequence import Sequence
from atoll.serving.scheduler.targets import TargetScheduler


def sequence_of(prompt, max_tokens, group):
    return Sequence(Request(0, prompt, SamplingParams(max_tokens), group=group), 0)


def run_pass(scheduler, slots, fails=lambda chunk: False):
    """Each slot of the KV cache stands for all tokens up to its own, and a piece must find its own history there."""
    chunks = scheduler.schedule(0)
    assert chunks
    for chunk in chunks:
        sequence = chunk.sequence
        if sequence not in scheduler.running:
            continue
        if fails(chunk):
            scheduler.abort(chunk)
            scheduler.remove(sequence)
            continue
        for position in range(chunk.stop):
            slot = sequence.block_table[position // BLOCK_SIZE], position % BLOCK_SIZE
            if position >= chunk.start:
                slots[slot] = sequence.tokens[: position + 1]
            assert slots.get(slot) == sequence.tokens[: position + 1]
        scheduler.commit(chunk, [1] if chunk.stop == len(sequence.tokens) else [], 0)
        if sequence.num_output == sequence.request.sampling.max_tokens:
            scheduler.remove(sequence)


@pytest.mark.parametrize(
    ("num_blocks", "count", "length", "max_tokens"),
    [(1000, 30, 5, 100), (12, 30, 20, 100), (1000, 50, 64, 1), (1000, 1, 1500, 1)],
    ids=["all places", "all pages", "many prompts", "one long prompt"],
)
def test_a_large_request_does_not_keep_a_small_one_waiting(num_blocks, count, length, max_tokens):
    scheduler = Scheduler(SchedulerLimits(num_blocks, batch_tokens=64, max_running=8))
    slots = {}
    large = [sequence_of([10 + n] * length, max_tokens, group=1) for n in range(count)]
    for sequence in large:
        scheduler.add(sequence)
    for _ in range(3):
        run_pass(scheduler, slots)
    scheduler.add(small := sequence_of([2] * 20, 3, group=2))
    for _ in range(4):
        run_pass(scheduler, slots)
    assert small.num_output == 3
    while scheduler.running or scheduler.waiting:
        run_pass(scheduler, slots)
    assert {sequence.num_output for sequence in large} == {max_tokens}


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.integers(0, 60), st.integers(1, 40), st.integers(1, 20), st.integers(0, 3), st.integers(0, 200)),
        min_size=1,
        max_size=12,
    ),
    st.builds(SchedulerLimits, st.integers(9, 30), st.sampled_from([7, 64, 4096]), st.integers(1, 6)),
    st.booleans(),
)
def test_with_groups_and_failed_pieces_the_rest_end_and_read_their_own_history(asked, limits, has_targets):
    scheduler = TargetScheduler(limits, 0.2, 0.05) if has_targets else Scheduler(limits)
    slots = {}
    fails_at = {}
    for number, (shared, own, max_tokens, group, position) in enumerate(asked):
        sequence = sequence_of([2] * shared + [3 + number % 2] * own, max_tokens, group)
        fails_at[sequence] = position
        scheduler.add(sequence)
        if number % 3 == 2:
            run_pass(scheduler, slots, lambda chunk: chunk.stop > fails_at[chunk.sequence])
    for _ in range(5000):
        if scheduler.running or scheduler.waiting:
            run_pass(scheduler, slots, lambda chunk: chunk.stop > fails_at[chunk.sequence])
    assert not scheduler.waiting and scheduler.block_pool.num_free == limits.num_blocks
    for sequence, position in fails_at.items():
        if position >= len(sequence.request.prompt) + sequence.request.sampling.max_tokens:
            assert sequence.num_output == sequence.request.sampling.max_tokens
