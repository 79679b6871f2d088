"""When an island that gets no more work counts as slow."""

import pytest

from atoll.diagnose.slow_episodes import EpisodeDetector


@pytest.mark.parametrize(
    ("step_seconds", "is_slow"),
    [((3.0, 4.0), True), ((0.05, 0.1), True), ((4.0,), False), ((0.05, 4.0), False)],
    ids=["two long steps", "two short steps", "a pause", "noise and then a pause"],
)
def test_two_slow_steps_of_like_length_are_needed(step_seconds, is_slow):
    detector = EpisodeDetector()
    for step, seconds in enumerate(step_seconds):
        detector.observe(step, seconds, usual_s=0.01, limit_s=0.017, amount=100)
    detector.idle(len(step_seconds))
    assert detector.is_open == is_slow
