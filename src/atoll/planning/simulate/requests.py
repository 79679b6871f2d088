"""One replica answers a trace in simulated time, under the real `Scheduler`."""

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
"""Of the passes that hold no prompt. Fitting the scheduler's costs would otherwise take most of the time."""


@dataclass
class Served:
    times: list[tuple[float, float]] = field(default_factory=list)
    """For each finished request: to its first token, and of a mean later one."""
    misses: int = 0
    passes: list[TimelineSpan] = field(default_factory=list)


def serve(
    replica: ReplicaCost,
    limits: SchedulerLimits,
    calls: list[TracedRequest],
    ttft_s: float,
    tpot_s: float,
    most_misses: float,
) -> Served:
    """It gives up after `most_misses`."""
    env = simpy.Environment()
    served = Served()
    scheduler = TargetScheduler(limits, ttft_s, tpot_s)
    stages = [simpy.Resource(env) for _ in range(replica.pp)]
    coming = deque(calls)

    def flight(pieces: list[ScheduledChunk]) -> Generator[Any, Any, None]:
        tokens = sum(len(piece.tokens) for piece in pieces)
        keys = [replica.shape.keys(piece.stop) for piece in pieces]
        pairs = sum(
            len(p.tokens) * max(seen - len(p.tokens) / 2, seen / 2) for p, seen in zip(pieces, keys, strict=True)
        )
        stage_s = replica.stage_s(tokens, sum(keys), pairs)
        for index, stage in enumerate(stages):
            with stage.request() as turn:
                yield turn
                start = env.now
                yield env.timeout(stage_s + (not index) * replica.head_s(sum(piece.num_logits for piece in pieces)))
                if not index:
                    served.passes.append(TimelineSpan(start, env.now, "prompts" if tokens > len(pieces) else "answers"))
            if replica.pp > 1:
                yield env.timeout(replica.hop_s(tokens))

    def commit(piece: ScheduledChunk) -> None:
        sequence = piece.sequence
        scheduler.commit(piece, [0] * bool(piece.num_logits), env.now)
        if sequence.num_output == sequence.request.sampling.max_tokens:
            scheduler.remove(sequence)
            assert sequence.first_token is not None
            later_s = (env.now - sequence.first_token) / max(sequence.num_output - 1, 1)
            served.times.append((first_s := sequence.first_token - sequence.arrived, later_s))
            served.misses += first_s > ttft_s or later_s > tpot_s

    def engine() -> Generator[Any, Any, None]:
        flights: deque[tuple[list[ScheduledChunk], float, simpy.Process]] = deque()
        while len(served.times) < len(calls) and served.misses <= most_misses:
            if not (scheduler.waiting or scheduler.running):
                yield env.timeout(max(coming[0].time_s - env.now, 0.0) + 1e-9)
            while coming and coming[0].time_s <= env.now:
                time_s, prompt, answer = coming.popleft()
                scheduler.add(Sequence(Request(len(coming), [0] * prompt, SamplingParams(answer)), time_s))
            while len(flights) < limits.depth and (pieces := scheduler.plan(env.now)):
                flights.append((pieces, env.now, env.process(flight(pieces))))
            if flights:
                pieces, began, landed = flights.popleft()
                yield landed
                has_prompt = not all(piece.sequence.num_output for piece in pieces)
                if has_prompt or not scheduler.is_calibrated or len(served.passes) % _TIMED_EVERY == 1:
                    scheduler.timed(pieces, env.now - began)
                for piece in pieces:
                    commit(piece)

    env.run(env.process(engine()))
    return served
