"""Simulates one replica that serves a trace, under the real `Scheduler`."""

from collections import deque
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

import simpy

from atoll.planning.cost.serving import ReplicaCost
from atoll.planning.simulate.timeline import TimelineSpan
from atoll.planning.traces import TracedRequest
from atoll.serving.messages import Request, SamplingParams
from atoll.serving.scheduler.base import SchedulerLimits
from atoll.serving.scheduler.sequence import ScheduledChunk, Sequence
from atoll.serving.scheduler.targets import TargetScheduler

_TIMED_EVERY = 8
"""The scheduler is told the time of one decode batch in so many. Its fitting would otherwise dominate a simulation."""


@dataclass
class ServingOutcome:
    latencies: list[tuple[float, float]] = field(default_factory=list)
    """Each finished request's time to first token and mean time per output token."""
    misses: int = 0
    """How many of them missed a target."""
    batches: list[TimelineSpan] = field(default_factory=list)
    """On the first pipeline stage."""


def simulate_replica(
    replica: ReplicaCost,
    limits: SchedulerLimits,
    requests: list[TracedRequest],
    ttft_s: float,
    tpot_s: float,
    max_misses: float,
) -> ServingOutcome:
    """It gives up after `max_misses`."""
    env = simpy.Environment()
    outcome = ServingOutcome()
    scheduler = TargetScheduler(limits, ttft_s, tpot_s)
    stages = [simpy.Resource(env) for _ in range(replica.pp)]
    upcoming = deque(requests)

    def run_batch(chunks: list[ScheduledChunk]) -> Generator[Any, Any, None]:
        num_tokens = sum(len(chunk.tokens) for chunk in chunks)
        stage_s = _stage_s(replica, chunks)
        head_s = replica.head_s(sum(chunk.num_logits for chunk in chunks))
        for index, stage in enumerate(stages):
            with stage.request() as turn:
                yield turn
                start = env.now
                yield env.timeout(stage_s + head_s if index == 0 else stage_s)
                if index == 0:
                    kind = "prefill" if num_tokens > len(chunks) else "decode"
                    outcome.batches.append(TimelineSpan(start, env.now, kind))
            if replica.pp > 1:
                yield env.timeout(replica.hop_s(num_tokens))

    def commit(chunk: ScheduledChunk) -> None:
        sequence = chunk.sequence
        scheduler.commit(chunk, [0] if chunk.num_logits else [], env.now)
        if sequence.num_output < sequence.request.sampling.max_tokens:
            return
        scheduler.remove(sequence)
        assert sequence.first_token_time is not None
        first_token_s = sequence.first_token_time - sequence.arrival_time
        per_token_s = (env.now - sequence.first_token_time) / max(sequence.num_output - 1, 1)
        outcome.latencies.append((first_token_s, per_token_s))
        if first_token_s > ttft_s or per_token_s > tpot_s:
            outcome.misses += 1

    def run_engine() -> Generator[Any, Any, None]:
        in_flight: deque[tuple[list[ScheduledChunk], float, simpy.Process]] = deque()
        while len(outcome.latencies) < len(requests) and outcome.misses <= max_misses:
            if not (scheduler.waiting or scheduler.running):
                yield env.timeout(max(upcoming[0].time_s - env.now, 0.0) + 1e-9)
            while upcoming and upcoming[0].time_s <= env.now:
                traced = upcoming.popleft()
                request = Request(len(upcoming), [0] * traced.prompt_tokens, SamplingParams(traced.output_tokens))
                scheduler.add(Sequence(request, traced.time_s))
            while len(in_flight) < limits.depth and (chunks := scheduler.schedule(env.now)):
                in_flight.append((chunks, env.now, env.process(run_batch(chunks))))
            if not in_flight:
                continue
            chunks, start, finished = in_flight.popleft()
            yield finished
            has_prefill = not all(chunk.sequence.num_output for chunk in chunks)
            if has_prefill or not scheduler.is_calibrated or len(outcome.batches) % _TIMED_EVERY == 1:
                scheduler.record_batch_time(chunks, env.now - start)
            for chunk in chunks:
                commit(chunk)

    env.run(env.process(run_engine()))
    return outcome


def _stage_s(replica: ReplicaCost, chunks: list[ScheduledChunk]) -> float:
    num_tokens = 0
    num_keys = 0.0
    num_pairs = 0.0
    for chunk in chunks:
        length = len(chunk.tokens)
        keys = replica.shape.keys_at(chunk.stop)
        num_tokens += length
        num_keys += keys
        num_pairs += length * max(keys - length / 2, keys / 2)
    return replica.stage_s(num_tokens, num_keys, num_pairs)
