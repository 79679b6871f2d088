"""What tests of several islands assert."""

import pytest
from processes import column


def wait(islands, code=0):
    for island in islands:
        island.wait(code)


def assert_matches(run, alone):
    """Sums in another order differ by rounding."""
    for key in ("step", "tokens", "lr"):
        assert column(run, key) == column(alone, key)
    for key in ("loss", "grad_norm", "eval_loss", "balance_loss"):
        assert column(run, key) == pytest.approx(column(alone, key), rel=1e-4)
