"""The real schedulers, over a pool whose slots remember what was written to them."""

import random
from collections import deque
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.serving.kv_cache.block_pool import BLOCK_SIZE, blocks_for
from atoll.serving.messages import Request, SamplingParams
from atoll.serving.scheduler.base import Scheduler, SchedulerLimits
from atoll.serving.scheduler.costs import PassCostModel
from atoll.serving.scheduler.prefixes import prefix_groups
from atoll.serving.scheduler.sequence import ScheduledChunk, Sequence
from atoll.serving.scheduler.targets import TargetScheduler
from atoll.serving.spec_decode import ngram_continuation


def pass_s(chunks):
    return 0.02 + sum(0.001 * len(chunk.tokens) + 2e-6 * chunk.start for chunk in chunks)


def simulate(scheduler, arrivals, cancels=(), checks=True):
    """`arrivals` are times and requests. It returns the sequences, each with the `times` of its tokens."""
    limits, draw, slots = scheduler.limits, random.Random(0), {}
    arrivals, flights, sequences, now = deque(sorted(arrivals, key=lambda pair: pair[0])), deque(), [], 0.0
    while arrivals or scheduler.running or scheduler.waiting:
        now = now if scheduler.running or scheduler.waiting else max(now, arrivals[0][0])
        while arrivals and arrivals[0][0] <= now:
            sequences.append(sequence := Sequence(arrivals[0][1], arrivals.popleft()[0]))
            sequence.times, sequence.num_scored = [], 0
            scheduler.add(sequence)
        while len(flights) < limits.depth and (chunks := scheduler.schedule(now)):
            assert sum(len(chunk.tokens) + chunk.num_draft_slots for chunk in chunks) <= limits.batch_tokens
            flights.append(chunks)
            for chunk in chunks if checks else ():
                compute(chunk, slots)
        assert flights and len(scheduler.running) <= limits.max_running
        now += pass_s(chunks := flights.popleft())
        scheduler.record_batch_time(chunks, pass_s(chunks))
        for chunk in chunks:
            sequence, ends = chunk.sequence, chunk.stop == len(chunk.sequence.tokens)
            sequence.num_scored += chunk.num_logits - ends
            scheduler.commit(chunk, tokens := [0] * draw.randint(0, chunk.num_draft_slots) + [1] if ends else [], now)
            sequence.times += [now] * len(tokens)
            if sequence.num_output >= sequence.request.sampling.max_tokens or sequence.request.id in cancels:
                scheduler.remove(sequence)
        assert scheduler.block_pool.num_used == len(
            {page for sequence in scheduler.running for page in sequence.block_table}
        )
    assert scheduler.block_pool.num_free == limits.num_blocks
    return sequences


def compute(chunk, slots):
    """A slot stands for all tokens up to its own. Every guess is 0."""
    sequence = chunk.sequence
    tokens, state = sequence.tokens[: chunk.stop] + [0] * chunk.num_draft_slots, sequence.request.adapter
    assert chunk.tokens == tokens[chunk.start : chunk.stop]
    for position, token in enumerate(tokens):
        slot, state = (sequence.block_table[position // BLOCK_SIZE], position % BLOCK_SIZE), hash((state, token))
        if position >= chunk.start:
            slots[slot] = state
        assert slots[slot] == state


@given(
    st.lists(
        st.tuples(st.floats(0, 2), st.integers(0, 60), st.integers(1, 50), st.integers(1, 40), st.integers(0, 5)),
        min_size=1,
        max_size=14,
    ),
    st.builds(
        SchedulerLimits,
        st.integers(10, 30),
        st.sampled_from([1, 7, 64, 4096]),
        st.integers(1, 9),
        st.sampled_from([0, 3]),
        st.integers(1, 3),
        st.booleans(),
    ),
    st.sampled_from([None, (0.2, 0.05), (None, 0.01), (0.01, None)]),
    st.sets(st.integers(0, 13), max_size=3),
)
def test_every_request_ends_reads_its_own_history_and_leaves_no_page(asked, limits, targets, cancels):
    arrivals = [
        (
            time,
            Request(
                id, [2] * shared + [3 + id % 3] * own, SamplingParams(new, scores_prompt=kind == 0), int(kind == 1)
            ),
        )
        for id, (time, shared, own, new, kind) in enumerate(asked)
    ]
    for sequence in simulate(TargetScheduler(limits, *targets) if targets else Scheduler(limits), arrivals, cancels):
        if (request := sequence.request).id not in cancels:
            assert sequence.num_output == request.sampling.max_tokens
            assert sequence.num_scored == (len(request.prompt) - 1) * request.sampling.scores_prompt


@pytest.mark.parametrize("length", [1, 16, 17, 64, 70])
def test_a_repeated_prompt_reuses_all_its_full_pages_but_the_last_token(length):
    prompt = list(range(length))
    prompts = [(prompt, 0), (prompt, 0), (prompt, 1), ([99, *prompt[1:]], 0)]
    arrivals = [(0, Request(id, ids, SamplingParams(2), adapter)) for id, (ids, adapter) in enumerate(prompts)]
    num_cached_tokens = [
        sequence.num_cached_tokens for sequence in simulate(Scheduler(SchedulerLimits(50, 512, 8)), arrivals)
    ]
    assert num_cached_tokens == [0, (length - 1) // BLOCK_SIZE * BLOCK_SIZE, 0, 0]


def test_a_short_late_request_ends_before_a_long_early_one_and_the_newest_gives_way():
    arrivals = [(0, Request(0, [1] * 10, SamplingParams(100))), (0.1, Request(1, [2] * 10, SamplingParams(3)))]
    scheduler = Scheduler(SchedulerLimits(blocks_for(110) + 1, 512, 8))
    long, short, newest = simulate(scheduler, [*arrivals, (0.2, Request(2, [3] * 10, SamplingParams(100)))])
    assert short.times[-1] < long.times[-1] < newest.times[-1] and scheduler.counts["preemptions"]
    assert max(b - a for a, b in pairwise(long.times)) < 0.05


def test_targets_are_met_by_more_requests_and_every_long_prompt_ends():
    draw, now, arrivals = random.Random(1), 0.0, []
    for id in range(300):
        now += draw.expovariate(3.5)
        arrivals.append(
            (now, Request(id, [id] * draw.choice([30, 60, 120, 120, 700]), SamplingParams(draw.randint(5, 40))))
        )

    def share_on_time(scheduler):
        sequences = simulate(scheduler, arrivals, checks=False)
        assert all(len(s.times) == s.request.sampling.max_tokens for s in sequences)
        tpots = [(s.times[-1] - s.times[0]) / (len(s.times) - 1) for s in sequences]
        return (
            sum(s.times[0] - s.arrival_time <= 2 and tpot <= 0.1 for s, tpot in zip(sequences, tpots, strict=True))
            / 300
        )

    steered = share_on_time(TargetScheduler(SchedulerLimits(10**4, 512, 64), 2, 0.1))
    assert steered > 0.1 + max(
        share_on_time(Scheduler(SchedulerLimits(10**4, size, 64))) for size in (32, 64, 128, 512)
    )


def test_costs_are_learned_from_the_passes():
    draw, costs = random.Random(0), PassCostModel()
    for _ in range(300):
        chunks = [
            ScheduledChunk(None, draw.randint(0, 900), [0] * draw.choice([1, 1, 200]), 1)
            for _ in range(draw.randint(1, 9))
        ]
        before = costs.pass_s(chunks)
        costs.observe(chunks, pass_s(chunks))
    assert before == pytest.approx(pass_s(chunks), rel=0.05)


def best_saving(rows, depth=0):
    """By trying every way to cut the tree."""
    branches = [[row for row in rows if row[depth : depth + 1] == [token]] for token in range(3)]
    return max((len(rows) - 1) * depth, sum(best_saving(branch, depth + 1) for branch in branches if len(branch) > 1))


@given(st.lists(st.lists(st.integers(0, 2), max_size=6), max_size=20))
def test_groups_share_what_they_say_and_save_the_most(rows):
    groups = prefix_groups(rows)
    assert sorted(member for group in groups for member in group.members) == list(range(len(rows)))
    for group in groups:
        assert len({tuple(rows[member][: group.shared]) for member in group.members}) == 1
        assert all(len(rows[member]) >= group.shared for member in group.members)
    assert sum(group.saved_tokens for group in groups) == best_saving(rows)


@given(st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=1, max_size=30))
def test_lookup_goes_on_from_the_latest_longest_match(tokens):
    ends = [end for n in (4, 3, 2) for end in range(len(tokens) - 1, n - 1, -1) if tokens[end - n : end] == tokens[-n:]]
    assert ngram_continuation(tokens, 3) == ((tokens[ends[0] :] * 3)[:3] if ends else [])
