"""Simulates a pipeline's step: each rank runs the real schedule, and each link carries one tensor at a time."""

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


def with_simulated_pipeline(cost: StepCost) -> StepCost:
    """Replaces the pipeline's estimate, unless it is very deep. A long step is extrapolated from two shorter ones."""
    setup = cost.setup
    pp = setup.degrees.pp
    num_micro_batches = setup.num_micro_batches
    if pp == 1 or 3 * len(setup.owners) * min(num_micro_batches, 5 * pp) > _MAX_PASSES:
        return cost
    if num_micro_batches <= 5 * pp:
        seconds = _length_s(cost, num_micro_batches)
    else:
        num_simulated = 2 * pp + num_micro_batches % pp
        short_s = _length_s(cost, num_simulated)
        long_s = _length_s(cost, num_simulated + pp)
        seconds = short_s + (long_s - short_s) * (num_micro_batches - num_simulated) / pp
    change_s = max(seconds - cost.pipeline_s, -cost.parts["pipeline"])
    parts = cost.parts | {"pipeline": cost.parts["pipeline"] + change_s}
    return replace(cost, seconds=cost.seconds + change_s, parts=parts, pipeline_s=cost.pipeline_s + change_s)


def pipeline_tracks(cost: StepCost) -> list[Track]:
    """With as many micro-batches as can be drawn."""
    setup = cost.setup
    num_drawn = max(min(setup.num_micro_batches, _MAX_PASSES // len(setup.owners)), 1)
    return [Track(f"rank {rank}", spans) for rank, spans in enumerate(simulate_pipeline(cost, num_drawn))]


def simulate_pipeline(cost: StepCost, num_micro_batches: int) -> list[list[TimelineSpan]]:
    """Each rank's forward and backward passes."""
    setup = cost.setup
    env = simpy.Environment()
    schedule = make_schedule(setup.pipeline, setup.degrees.pp, num_micro_batches, setup.chunks, setup.spread_vocabulary)
    arrived: defaultdict[Pass, simpy.Event] = defaultdict(env.event)
    link_free_at: defaultdict[tuple[int, int], float] = defaultdict(float)
    spans: list[list[TimelineSpan]] = [[] for _ in schedule.orders]

    def send_result(action: Pass) -> float:
        """The seconds until the result has reached the next stage."""
        target = action.stage + 1 if action.kind == "F" else action.stage - 1
        if action.kind not in "FB" or not 0 <= target < len(setup.owners):
            return 0.0
        link = cost.hops[min(action.stage, target)]
        route = (setup.owners[action.stage], setup.owners[target])
        link_free_at[route] = max(link_free_at[route], env.now) + cost.hop_bytes / link.bytes_per_s
        return float(link_free_at[route] + link.latency_s - env.now)

    def run_rank(rank: int) -> Generator[Any, Any, None]:
        for action in schedule.orders[rank]:
            for needed in schedule.inputs(action):
                if schedule.rank_of(needed) != rank:
                    yield arrived[needed]
            start = env.now
            yield env.timeout(_duration_s(cost, schedule, action))
            spans[rank].append(TimelineSpan(start, env.now, _NAMES[action.kind]))
            if delay_s := send_result(action):
                env.timeout(delay_s).callbacks.append(arrived[action].trigger)
            else:
                arrived[action].succeed()

    for rank in range(len(spans)):
        env.process(run_rank(rank))
    env.run()
    return spans


def _length_s(cost: StepCost, num_micro_batches: int) -> float:
    return max(spans[-1].end for spans in simulate_pipeline(cost, num_micro_batches))


def _duration_s(cost: StepCost, schedule: Schedule, action: Pass) -> float:
    if action.kind in "ST":
        return cost.head.forward if action.kind == "S" else cost.head.backward
    forward_s, backward_s, weights_s = cost.passes[action.stage]
    if not schedule.splits_backward:
        backward_s += weights_s
    return {"F": forward_s, "B": backward_s, "W": weights_s}[action.kind]
