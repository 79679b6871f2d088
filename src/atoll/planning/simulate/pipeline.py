"""A step of a pipeline: each rank runs the real schedule, and each link carries one tensor at a time."""

from collections import defaultdict
from collections.abc import Generator
from dataclasses import replace
from typing import Any

import simpy

from atoll.parallel.pipeline.presets import make_schedule
from atoll.parallel.pipeline.schedule import Pass, Schedule
from atoll.planning.cost.step import StepCost
from atoll.planning.simulate.timeline import TimelineSpan, Track

_MAX_PASSES = 5000
_NAMES = {"F": "forward", "B": "backward", "W": "weights", "S": "head", "T": "head"}


def simulated(price: StepCost) -> StepCost:
    """With the pipeline's estimate replaced. A long step is extended from two shorter ones.

    A very deep pipeline keeps its estimate.
    """
    setup = price.setup
    ranks = price.setup.degrees.pp
    if ranks == 1 or 3 * len(setup.owners) * min(setup.batches, 5 * ranks) > _MAX_PASSES:
        return price
    if setup.batches <= 5 * ranks:
        seconds = _length(price, setup.batches)
    else:
        count = 2 * ranks + setup.batches % ranks
        short_s = _length(price, count)
        long_s = _length(price, count + ranks)
        seconds = short_s + (long_s - short_s) * (setup.batches - count) / ranks
    change_s = max(seconds - price.pipeline_s, -price.parts["pipeline"])
    parts = price.parts | {"pipeline": price.parts["pipeline"] + change_s}
    return replace(price, seconds=price.seconds + change_s, parts=parts, pipeline_s=price.pipeline_s + change_s)


def pipeline_tracks(price: StepCost) -> list[Track]:
    """Of as many micro-batches as can be drawn."""
    setup = price.setup
    count = max(min(setup.batches, _MAX_PASSES // len(setup.owners)), 1)
    return [Track(f"rank {rank}", spans) for rank, spans in enumerate(run_pipeline(price, count))]


def _length(price: StepCost, count: int) -> float:
    return max(spans[-1].end for spans in run_pipeline(price, count))


def run_pipeline(price: StepCost, count: int) -> list[list[TimelineSpan]]:
    """Each rank's passes, for `count` micro-batches."""
    setup = price.setup
    env = simpy.Environment()
    schedule = make_schedule(setup.pipeline, setup.degrees.pp, count, setup.chunks, setup.spread)
    arrived: defaultdict[Pass, simpy.Event] = defaultdict(env.event)
    free_at: defaultdict[tuple[int, int], float] = defaultdict(float)

    def delay_s(step: Pass) -> float:
        """Until the pass's result has reached the next stage."""
        border = step.stage - (step.kind == "B")
        if step.kind not in "FB" or not 0 <= border < len(price.hops):
            return 0.0
        line = price.hops[border]
        way = (setup.owners[step.stage], setup.owners[border + (step.kind == "F")])
        free_at[way] = max(free_at[way], env.now) + price.hop_bytes / line.bytes_per_s
        return float(free_at[way] + line.latency_s - env.now)

    def rank(index: int, spans: list[TimelineSpan]) -> Generator[Any, Any, None]:
        for step in schedule.orders[index]:
            for other in schedule.inputs(step):
                if schedule.rank_of(other) != index:
                    yield arrived[other]
            start = env.now
            yield env.timeout(_seconds(price, schedule, step))
            spans.append(TimelineSpan(start, env.now, _NAMES[step.kind]))
            if delay := delay_s(step):
                env.timeout(delay).callbacks.append(arrived[step].trigger)
            else:
                arrived[step].succeed()

    spans: list[list[TimelineSpan]] = [[] for _ in schedule.orders]
    for index, own in enumerate(spans):
        env.process(rank(index, own))
    env.run()
    return spans


def _seconds(price: StepCost, schedule: Schedule, step: Pass) -> float:
    if step.kind in "ST":
        return price.head.forward if step.kind == "S" else price.head.backward
    forward_s, backward_s, weights_s = price.passes[step.stage]
    return {"F": forward_s, "W": weights_s, "B": backward_s + weights_s * (not schedule.splits_backward)}[step.kind]
