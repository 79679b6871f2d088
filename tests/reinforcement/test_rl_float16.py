"""`rl` in float16. Rollouts arrive once, so a backward pass that overflows is repeated on those that were kept."""

import pytest
from faults import loss_scale_too_high
from processes import column


def test_an_overflow_loses_no_rollout(rl, monkeypatch):
    exact = rl("exact", steps=2, kl=2)
    loss_scale_too_high(monkeypatch.setattr)
    run = rl(steps=2, kl=2, dtype="float16")
    assert column(run, "overflows")[0] > 0
    for key in ("tokens", "reward", "grad_norm"):
        assert column(run, key)[0] == pytest.approx(column(exact, key)[0], rel=1e-2)
