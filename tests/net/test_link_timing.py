"""The growing transfers that time a link, on links that are formulas."""

import math

import pytest

from atoll.net.link_timing import grow_transfer, without_latency


@pytest.mark.parametrize(
    "bytes_per_s, options, expected",
    [
        (1e6, {}, [1000, 4000, 16000, 32000, 64000, 128000]),
        (1e6, {"double_above_s": math.inf}, [1000, 4000, 16000, 64000, 256000]),
        (1e12, {}, [1000, 4000, 16000, 64000, 256000, 1024000]),
        (1e3, {}, [1000]),
    ],
    ids=["slow", "always quadrupling", "up to the limit", "first is long enough"],
)
def test_transfers_grow_until_one_is_long_enough(bytes_per_s, options, expected):
    sizes = []

    def time_transfer(num_bytes):
        sizes.append(num_bytes)
        return num_bytes / bytes_per_s

    last = grow_transfer(time_transfer, 1000, 1_000_000, long_enough_s=0.1, **options)
    assert sizes == expected
    assert last == (expected[-1], expected[-1] / bytes_per_s)


def test_a_noisy_latency_takes_at_most_half_of_the_time():
    assert without_latency(1.0, 0.25) == 0.75
    assert without_latency(1.0, 1.5) == 0.5
