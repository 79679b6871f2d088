"""Attention split over ranks against one process's, on threads, and the pure parts that plan it."""

import queue
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from atoll.kernels.reference.tiled_attention import ScoreSettings
from atoll.parallel.context.group import ContextGroup, attention_blocks
from atoll.parallel.context.linear_attention import linear_attention
from atoll.parallel.context.methods import AttentionMethod, choose_method, traffic
from atoll.parallel.context.ring import Ring, ring_attention
from atoll.parallel.context.ulysses import ulysses_attention
from atoll.parallel.tensor.sublayer import Heads
from atoll.training.executors.sharded.assignment import assign_with_context
from atoll.training.executors.sharded.context_placement import ContextCosts, ContextPlacer

LENGTHS = st.lists(st.integers(1, 40) | st.just(700), min_size=1, max_size=3)


class Threads:
    """A process group's sends and receives, in their order."""

    def __init__(self, size):
        self.queues, self.sent = {pair: queue.Queue() for pair in product(range(size), repeat=2)}, Counter()

    def group_of(self, rank):
        def send_and_receive(sends, receives):
            for peer, tensor in sends.items():
                assert tensor.is_contiguous()
                self.sent[rank, peer] += tensor.numel()
                self.queues[rank, peer].put(tensor.clone())

            def wait():
                for peer, tensor in receives.items():
                    arrived = self.queues[peer, rank].get(timeout=60)
                    assert arrived.shape == tensor.shape
                    tensor.copy_(arrived)

            return SimpleNamespace(wait=wait)

        return SimpleNamespace(rank=rank, send_and_receive=send_and_receive)


def assert_as_one_process(layout, shapes, split, whole):
    """It returns the values that were sent. `whole` takes one row."""
    torch.manual_seed(0)
    inputs = [torch.randn(sum(layout.lengths), *shape, requires_grad=True) for shape in shapes]
    wanted = torch.cat([whole(*row) for row in zip(*(x.split(layout.lengths) for x in inputs), strict=True)]).flatten(1)
    wanted.backward(d_output := torch.randn_like(wanted))
    threads, starts = (
        Threads(layout.size),
        [sum(layout.lengths[: index // 2]) for index in range(2 * len(layout.lengths))],
    )

    def member(place):
        rows = [start + at for start, run in zip(starts, layout.chunks_of(place), strict=True) for at in run]
        own = [x.detach()[rows].requires_grad_() for x in inputs]
        output = split(Ring(threads.group_of(place), tuple(range(layout.size)), layout), *own).flatten(1)
        output.backward(d_output[rows])
        return [output, *(x.grad for x in own)], [wanted[rows], *(x.grad[rows] for x in inputs)]

    with ThreadPoolExecutor(layout.size) as pool:
        for ours, theirs in pool.map(member, range(layout.size)):
            torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=2e-4)
    return +threads.sent


@settings(max_examples=60)
@given(
    LENGTHS,
    st.sampled_from([(2, 1), (2, 2), (3, 1), (3, 3), (4, 1), (4, 2), (4, 4), (6, 2), (6, 3)]),
    st.booleans(),
    st.sampled_from([(4, 4), (6, 2), (4, 1)]),
    st.sampled_from([None, None, 1, 7, 300]),
    st.sampled_from([None, 1.5]),
)
def test_every_method_gives_the_whole_rows_and_sends_what_its_formula_says(lengths, sizes, moves, heads, window, cap):
    layout, method, scores = (
        ContextGroup(tuple(lengths), sizes[0]),
        AttentionMethod(sizes[1], moves),
        ScoreSettings(window, 0.3, cap),
    )

    def whole(q, k, v):
        k, v = (x.repeat_interleave(heads[0] // heads[1], 1) for x in (k, v))
        logits, ahead = torch.einsum("qhd,khd->hqk", q, k) * 0.3, torch.arange(len(q))[:, None] - torch.arange(len(q))
        logits = (logits / cap).tanh() * cap if cap else logits
        odds = logits.masked_fill((ahead < 0) | (ahead >= (window or len(q))), -torch.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", odds, v)

    def split(ring, *inputs):
        return ulysses_attention(
            ring, method.ulysses_size, lambda ring, *xs: ring_attention(ring, scores, moves, *xs), *inputs
        )

    sent = assert_as_one_process(layout, [(heads[0], 8), (heads[1], 8), (heads[1], 8)], split, whole)
    assert sent == sum(traffic(method, layout, Heads(*heads, 8), window), Counter())


@settings(max_examples=25)
@given(LENGTHS, st.integers(2, 4), st.sampled_from(["scan", "gather"]))
def test_linear_attention_is_the_recurrence(lengths, size, passing):
    rates = torch.tensor([0.9, 0.004])[:, None, None]

    def whole(q, k, v):
        state, outputs = 0, []
        for query, key, value in zip(q, k, v, strict=True):
            state = state * torch.exp(-rates) + key[:, :, None] * value[:, None]
            outputs.append((query[:, None] @ state)[:, 0])
        return torch.stack(outputs) / 10

    def split(ring, *inputs):
        return linear_attention(ring, passing, rates, *inputs) / 10

    sent = assert_as_one_process(ContextGroup(tuple(lengths), size), [(2, 6)] * 3, split, whole)
    states = 4 * (size - 1) * (1 if passing == "scan" else size)
    assert sent.total() == states * len(lengths) * 2 * 6 * 6


@given(st.integers(1, 9), st.integers(1, 50))
def test_all_attend_equally_much(size, chunk):
    layout = ContextGroup((2 * size * chunk,), size)
    pairs = {
        sum(
            len(range(met.keys.start, min(met.keys.stop, query + 1)))
            for other in range(size)
            for met in attention_blocks(layout.chunks_of(place), layout.chunks_of(other), None)
            for query in met.queries
        )
        for place in range(size)
    }
    assert pairs == {chunk * (2 * size * chunk + 1)}


@pytest.mark.parametrize(
    "heads, window, machines, wanted",
    [
        ((8, 8), None, (0, 0, 0, 0), AttentionMethod(4)),
        ((8, 8), None, (0, 0, 0), AttentionMethod(1, moves_queries=True)),
        ((8, 2), None, (0, 0, 0), AttentionMethod(1)),
        ((32, 2), None, (0, 0, 0, 0), AttentionMethod(1)),
        ((8, 8), 64, (0, 0, 0, 0), AttentionMethod(1, moves_queries=True)),
        ((8, 4), None, (0, 0, 0, 0, 1, 1, 1, 1), AttentionMethod(4)),
    ],
)
def test_the_choice_follows_the_bytes(heads, window, machines, wanted):
    assert choose_method("auto", ContextGroup((4800,), len(machines)), Heads(*heads, 64), window, machines) == wanted


def placer_of(num_teams, size, per_machine, capacity, far=1.0):
    cp_groups = [tuple(range(group * size, (group + 1) * size)) for group in range(num_teams)]
    return ContextPlacer(
        cp_groups,
        [group // per_machine for group in range(num_teams * size)],
        capacity,
        ContextCosts(1e-3, None, 0.1, far),
    )


@given(
    st.lists(st.integers(2, 50) | st.integers(2, 2000), min_size=1, max_size=30),
    st.integers(1, 3),
    st.integers(2, 4),
    st.integers(1, 4),
    st.integers(1, 1000),
    st.integers(1, 5),
    st.booleans(),
)
def test_every_row_is_placed_once_within_its_room(
    lengths, num_teams, size, per_machine, max_tokens, wanted, splits_all
):
    pool = placer_of(num_teams, size, per_machine, max(max_tokens, -(-max(lengths) // size)))
    placed = pool.place(lengths, splits_all)
    assignments = assign_with_context(pool, range(len(lengths)), lengths, placed, max_tokens, wanted)
    holders, passes = defaultdict(list), defaultdict(set)
    for group, own in enumerate(assignments):
        for number, assignment in enumerate(own):
            rows = [*assignment.whole, *(row for _, rows in assignment.split for row in rows)]
            tokens = sum(lengths[row] / len(placed[row]) for row in rows)
            assert tokens <= pool.capacity + 1e-6
            for row in rows:
                holders[row].append(group)
                passes[row].add(number)
    assert [tuple(holders[row]) for row in range(len(lengths))] == placed
    assert all(len(numbers) == 1 for numbers in passes.values()) and len({*map(len, assignments)}) == 1
    assert all(any(set(members) <= set(group) for group in pool.cp_groups) for members in placed)


def test_rows_are_split_no_further_than_pays_and_on_one_machine_if_they_can():
    assert {len(members) for members in placer_of(1, 4, 4, 1000).place([500] * 8, False)} == {1}
    assert placer_of(1, 4, 4, 9000).place([8000], False) == [(0, 1, 2, 3)]
    assert placer_of(1, 4, 2, 9000, far=30).place([8000], False) == [(0, 1)]
    assert placer_of(1, 4, 2, 1000).place([1900, 1900], False) == [(0, 1), (2, 3)]
    # By tokens alone, the long row would take only four of the short ones to match.
    assert Counter(placer_of(1, 2, 1, 9000, far=30).place([4000, *[1000] * 8], False)) == {(0,): 1, (1,): 8}


def test_groups_that_share_no_row_fill_the_pass_with_whole_ones():
    pool, lengths = placer_of(1, 3, 3, 2000), [3000, *[400] * 8]
    assignments = assign_with_context(pool, range(9), lengths, [(0, 1), *[(2,)] * 8], 500, 1)
    assert [len(own[0].whole) for own in assignments] == [0, 0, 5]
