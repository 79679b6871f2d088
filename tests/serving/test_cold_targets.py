"""--tpot from a server's first passes, on a simulated clock."""

import random

import pytest

from atoll.serving.messages import Request, SamplingParams
from atoll.serving.scheduler.base import SchedulerLimits
from atoll.serving.scheduler.sequence import Sequence
from atoll.serving.scheduler.targets import TargetScheduler

TPOT_S = 0.01
MACHINES = {
    "fast": {"pass": 0.002, "sequence": 0, "token": 1e-4, "key": 1e-7},
    "few tokens fit beside an answer": {"pass": 0.005, "sequence": 0, "token": 5e-4, "key": 5e-7},
    "sixteen answers at once are too slow": {"pass": 0.003, "sequence": 6e-4, "token": 2e-4, "key": 1e-6},
}


def burst(machine, new_tokens, ttft_s=None, warm_up_s=0.0):
    """16 long prompts reach a scheduler that has timed nothing. It returns each one's mean time per token."""
    scheduler = TargetScheduler(SchedulerLimits(10**4, 512, 64), ttft_s, TPOT_S)
    for id in range(16):
        scheduler.add(Sequence(Request(id, [id] * 1000, SamplingParams(new_tokens)), 0.0))
    noise = random.Random(0)
    now = 0.0
    tpots = []
    while chunks := scheduler.schedule(now):
        work_s = sum(machine["sequence"] + machine["token"] * len(p.tokens) + machine["key"] * p.start for p in chunks)
        seconds = (machine["pass"] + work_s) * noise.uniform(0.85, 1.15) + (0 if now else warm_up_s)
        now += seconds
        scheduler.record_batch_time(chunks, seconds)
        for chunk in chunks:
            sequence = chunk.sequence
            scheduler.commit(chunk, [1] * chunk.num_logits, now)
            if sequence.num_output == new_tokens:
                scheduler.remove(sequence)
                tpots.append((now - sequence.first_token_time) / (new_tokens - 1))
    assert len(tpots) == 16
    return tpots


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(
    ("new_tokens", "ttft_s", "warm_up_s"), [(16, None, 0), (16, None, 0.5), (16, 2, 0), (150, None, 0)]
)
def test_tpot_holds_for_every_request_of_a_cold_burst(machine, new_tokens, ttft_s, warm_up_s):
    assert max(burst(MACHINES[machine], new_tokens, ttft_s, warm_up_s)) <= TPOT_S


def test_a_target_that_one_request_alone_would_miss_still_lets_requests_share_passes():
    tpots = burst({"pass": 0.02, "sequence": 0, "token": 1e-3, "key": 0}, 64)
    assert 0.03 < max(tpots) < 0.1
