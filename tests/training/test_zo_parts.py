"""Random directions, and the pieces that a zeroth-order step is shared out in."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atoll.methods.zeroth_order.trials import Trials
from atoll.training.executors.perturbation import WINDOW, Direction, direction_key


def direction(seed=0, step=1, index=0):
    return Direction(direction_key(seed, step, index), torch.device("cpu"))


def test_stored_slopes_keep_their_meaning():
    values = direction().values("model.norm.weight", WINDOW - 2, WINDOW + 2)
    assert values.tolist() == pytest.approx([0.5304683, 0.9091933, 1.0359684, 0.7627413], abs=1e-6)


@given(st.integers(0, 3 * WINDOW), st.integers(0, 2 * WINDOW))
def test_any_run_is_that_of_the_whole_tensor(start, size):
    values = direction().values
    assert torch.equal(values("a", start, start + size), values("a", 0, start + size)[start:])


def test_values_are_standard_normal_and_uncorrelated_between_keys_tensors_and_windows():
    keys = [(0, 1, 0), (1, 1, 0), (0, 2, 0), (0, 1, 1)]
    runs = torch.cat([direction(*key).values(name, 0, 4 * WINDOW).view(4, -1) for key in keys for name in "ab"])
    torch.testing.assert_close(runs @ runs.T / WINDOW, torch.eye(len(runs)), rtol=0, atol=0.02)
    assert runs.mean().abs() < 0.005 and runs.pow(4).mean() == pytest.approx(3, abs=0.05)


@given(
    st.lists(st.integers(2, 300), min_size=1, max_size=40),
    st.integers(1, 5),
    st.integers(1, 9),
    st.sampled_from(["auto", "data", "perturbation"]),
)
def test_every_row_is_tried_once_with_each_sign(lengths, directions, islands, parallel):
    config = SimpleNamespace(zo_directions=directions, zo_parallel=parallel, sync="exact")
    rows, corpus = list(range(len(lengths))), SimpleNamespace(lengths=np.array(lengths))
    job = SimpleNamespace(config=config, corpus=corpus, rows=lambda _: rows)
    opened = [Trials(job, 1).decode(number) for number in Trials(job, 1).plan(islands)]
    tried = Counter((trial.direction, sign, row) for trial in opened for sign in trial.signs for row in trial.rows)
    assert tried == Counter((row % directions, sign, row) for row in rows for sign in (1, -1))
