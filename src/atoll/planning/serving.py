"""Plans for serving: how to divide a replica, and how many replicas a trace of requests needs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from atoll.config.layout import MAX_PROCESSES, Degrees
from atoll.config.plan import PlanConfig
from atoll.config.serve import EngineConfig
from atoll.core.errors import UserError
from atoll.diagnose.report.units import count, duration, size
from atoll.planning.commands import TOKEN_LINE, as_flags
from atoll.planning.cost.serving import FREE_SHARE, ReplicaCost
from atoll.planning.hardware.find import find_cluster
from atoll.planning.hardware.machines import Machine
from atoll.planning.shape import ModelShape
from atoll.planning.simulate.requests import Served, serve
from atoll.planning.simulate.timeline import Track
from atoll.planning.traces import TracedRequest, read_requests
from atoll.serving.kv_cache.block_pool import pages_for
from atoll.serving.scheduler.base import SchedulerLimits

_API_KEY_LINE = "export ATOLL_API_KEY=...  # on the first: the clients' key, a different secret"
_TTFT_S = 2.0
_TPOT_S = 0.1
_ATTAINMENT = 0.9
_MOST_CALLS, _FEWEST_CALLS, _MOST_ANSWER_TOKENS = 300, 20, 30_000
"""That one replica is simulated with."""
_LARGEST_REPLICA = 64
_SIZES = 3
_DRAWN_PASSES = 2000
_USUAL_ROW = 1024


@dataclass(frozen=True)
class _Trial:
    replica: ReplicaCost
    workers: int
    pages: int
    calls: int
    served: Served

    @property
    def attainment(self) -> float:
        return (len(self.served.times) - self.served.misses) / self.calls

    @property
    def is_enough(self) -> bool:
        return self.attainment >= _ATTAINMENT

    @property
    def devices(self) -> int:
        return self.workers * self.replica.size


def best_layout(shape: ModelShape, machine: Machine, devices: int, config: EngineConfig) -> Degrees:
    """With no trace to go by: the most tokens a second from full replicas, within --tpot if that can be met."""
    context = config.context or min(shape.positions, 2 * _USUAL_ROW)

    def merit(replica: ReplicaCost) -> tuple[bool, bool, float]:
        if replica.pages < pages_for(context):
            return False, False, -replica.weight_bytes
        running = max(min(config.max_running, replica.pages // pages_for(min(_USUAL_ROW, context))) // replica.pp, 1)
        keys = running * shape.keys(min(_USUAL_ROW, context))
        pass_s = replica.stage_s(running, keys, keys) + replica.head_s(running) + replica.hop_s(running)
        return True, replica.pp * pass_s <= (config.tpot or math.inf), devices // replica.size * running / pass_s

    replicas = [each for each in _replicas(shape, machine, bool(config.quantize), devices) if devices % each.size == 0]
    best = max((each for each in replicas if each.size == 1 or not config.prefill_workers), key=merit)
    return Degrees(dp=devices // best.size, tp=best.tp, pp=best.pp)


def plan_serving(config: PlanConfig, shape: ModelShape) -> tuple[dict[str, Any], dict[str, list[Track]]]:
    """The result, and the panel of the best plan's timeline."""
    assert config.requests
    notes: list[str] = []
    calls = read_requests(config.requests, notes)
    given = config.degrees
    if given and given.sharers > 1:
        raise UserError("A plan for serving takes dp, tp and pp in --layout.")
    groups = find_cluster(config, None if config.hardware else given.size // given.dp if given else 1).groups
    machine = groups[0].machine
    if len(groups) > 1:
        notes.append(f"Serving is planned on the first kind of machine, {machine.name}.")
    if too_long := sum(call.prompt + call.answer > shape.positions for call in calls):
        notes.append(f"{count(too_long, 'request')} had to be cut to the model's {shape.positions:,} positions.")
        prompts = (min(call.prompt, shape.positions - 1) or 1 for call in calls)
        calls = [
            TracedRequest(c.time_s, n, min(c.answer, shape.positions - n) or 1)
            for c, n in zip(calls, prompts, strict=True)
        ]

    longest = max(call.prompt + call.answer for call in calls)
    trials = list[_Trial]()
    sample = _busiest(calls, 1)
    replicas = _candidates(config, shape, machine, given, pages_for(longest) + 1)
    alone = {replica: fmean(_is_in_time(config, replica, call) for call in sample) for replica in replicas}
    floors = {replica: _floor(config, replica, calls) for replica in replicas}
    for replica in sorted(replicas, key=lambda each: (alone[each] < _ATTAINMENT, floors[each] * each.size)):
        least = min((trial.devices for trial in trials if trial.is_enough), default=math.inf)
        if fixed := given.dp if given and given.dp > 1 else config.devices and config.devices // replica.size:
            trials.append(_try(config, replica, calls, fixed, math.inf))
        elif not trials or (alone[replica] >= _ATTAINMENT and floors[replica] * replica.size <= least):
            most = int(min(len(calls), min(least, MAX_PROCESSES) // replica.size))
            # One that falls short on as many devices as the best so far has is left out.
            if least == math.inf or _try(config, replica, calls, most, 1 - _ATTAINMENT).is_enough:
                workers = range(min(floors[replica], most), most + 1)
                trials.append(_fewest(config, replica, calls, workers, alone[replica]))
    if not machine.is_cpu and any(replica.size > 1 for replica in replicas):
        notes.append(f"A replica's devices talk through sockets, at an assumed {size(machine.socket.bytes_per_s)}/s.")
    trials.sort(key=lambda each: (not each.is_enough, each.devices * each.is_enough, -each.attainment, each.devices))
    best, (ttft_s, tpot_s) = trials[0], _targets(config)
    targets = f"a first token within {duration(ttft_s)} and later ones within {duration(tpot_s)}"
    chosen = f"{count(best.workers, 'replica')} of {count(best.replica.size, 'device')}"
    verdict = f"With {chosen}, {best.attainment:.0%} of the requests in the busiest stretch get {targets}."
    advice = f" That is below {_ATTAINMENT:.0%}, and nothing that was tried does better. Try other hardware or targets."
    result = {
        "hardware": machine.name,
        "requests": len(calls),
        "trace_seconds": calls[-1].time_s,
        "plans": [_describe(config, trial) for trial in trials[: config.top]],
        "why": verdict + advice * (not best.is_enough),
        "notes": notes,
    }
    return result, {"The passes of one replica": [Track("first stage", best.served.passes[:_DRAWN_PASSES])]}


def _replicas(shape: ModelShape, machine: Machine, is_int8: bool, most: int) -> Iterator[ReplicaCost]:
    """The smallest first."""
    for total in range(1, min(most, _LARGEST_REPLICA) + 1):
        for tp in range(min(total, shape.most_tp, machine.devices), 0, -1):
            if total % tp == 0 and total // tp <= shape.blocks:
                yield ReplicaCost(shape, machine, tp, total // tp, is_int8)


def _candidates(
    config: PlanConfig, shape: ModelShape, machine: Machine, given: Degrees | None, pages: int
) -> list[ReplicaCost]:
    if given and (given.tp > shape.most_tp or given.pp > shape.blocks):
        raise UserError(
            f"--layout {given} cannot work: this model takes up to tp={shape.most_tp} and pp={shape.blocks}."
        )
    if given and config.devices and (config.devices % given.size or (given.dp > 1 and config.devices != given.size)):
        raise UserError(
            f"--layout {given} has {given.size:,} processes, which does not go with --devices {config.devices}."
        )
    if given:
        replicas = [ReplicaCost(shape, machine, given.tp, given.pp, bool(config.quantize))]
    else:
        replicas = list(_replicas(shape, machine, bool(config.quantize), config.devices or _LARGEST_REPLICA))
        replicas = [each for each in replicas if each.size.bit_count() == 1 or each.size == config.devices]
    if not (fitting := [each for each in replicas if each.pages >= pages]):
        nearest = min(replicas, key=lambda each: each.memory_bytes(pages))
        needed = nearest.memory_bytes(pages) / FREE_SHARE
        raise UserError(
            f"No replica fits. The nearest, {Degrees(tp=nearest.tp, pp=nearest.pp)}, needs {size(needed)} of memory on "
            f"a device that has {size(machine.memory_bytes)}, and is {size(needed - machine.memory_bytes)} short. "
            f"Try more --devices{', or --quantize int8' * (not config.quantize)}."
        )
    sizes = sorted({each.size for each in fitting})[:_SIZES]
    # Of each size, the most tp and the most pp.
    alike = ([each for each in fitting if each.size == total] for total in sizes)
    return [each for own in alike for each in {0: own[0], len(own) - 1: own[-1]}.values()]


def _targets(config: PlanConfig) -> tuple[float, float]:
    return config.ttft or _TTFT_S, config.tpot or _TPOT_S


def _busiest(calls: list[TracedRequest], workers: int) -> list[TracedRequest]:
    """What one of so many replicas gets, in turn with the others, in the stretch where requests come fastest."""
    own = min(max(int(_MOST_ANSWER_TOKENS / fmean(call.answer for call in calls)), _FEWEST_CALLS), _MOST_CALLS)
    length = min(own * workers, len(calls))
    first = min(range(len(calls) - length + 1), key=lambda at: calls[at + length - 1].time_s - calls[at].time_s)
    stretch = calls[first : first + length]
    start_s = calls[first].time_s
    found = list[TracedRequest]()
    # Where each replica gets only a few, those of several replicas are run one after another.
    for turn in range(min(workers, max(own * workers // length, 1), length)):
        found += [call._replace(time_s=call.time_s - start_s + turn * 1e6) for call in stretch[turn::workers]]
    return found[:own]


def _try(
    config: PlanConfig, replica: ReplicaCost, calls: list[TracedRequest], workers: int, share_missed: float
) -> _Trial:
    own = _busiest(calls, workers)
    usual = EngineConfig()
    pages = min(replica.pages, usual.max_running * (pages_for(max(call.prompt + call.answer for call in calls)) + 1))
    limits = SchedulerLimits(pages, usual.batch_tokens, usual.max_running, depth=replica.pp, prefix_cache=False)
    return _Trial(
        replica, workers, pages, len(own), serve(replica, limits, own, *_targets(config), share_missed * len(own))
    )


def _floor(config: PlanConfig, replica: ReplicaCost, calls: list[TracedRequest]) -> int:
    """Fewer replicas cannot keep up even with full passes, though a short stretch might hide that."""
    full = EngineConfig.batch_tokens
    busy_s = sum(call.prompt + call.answer for call in calls) / full * replica.stage_s(full, 0, 0)
    return math.ceil(busy_s / (calls[-1].time_s + sum(_targets(config))))


def _fewest(
    config: PlanConfig, replica: ReplicaCost, calls: list[TracedRequest], workers: range, alone: float
) -> _Trial:
    """An idle replica serves the share `alone` in time. If that is too little, the fewest that do nearly as well."""
    low = workers[0] - 1
    high = workers[0]
    most = workers[-1]
    if not alone:
        return _try(config, replica, calls, high, math.inf)
    wanted = _ATTAINMENT * (1 if alone > _ATTAINMENT else alone)
    while (found := _try(config, replica, calls, high, 1 - wanted + 1e-9)).attainment < wanted:
        if high == most:
            return _try(config, replica, calls, high, math.inf)
        low = high
        high = min(2 * high, most)
    while high - low > max(high // 16, 1):
        middle = (low + high) // 2
        if (trial := _try(config, replica, calls, middle, 1 - wanted + 1e-9)).attainment >= wanted:
            high = middle
            found = trial
        else:
            low = middle
    return found


def _is_in_time(config: PlanConfig, replica: ReplicaCost, call: TracedRequest) -> bool:
    """If it has the replica to itself."""
    (ttft_s, tpot_s), keys = _targets(config), replica.shape.keys(call.prompt)
    passes = -(-call.prompt // EngineConfig.batch_tokens)
    first_s = (passes + replica.pp - 1) * replica.stage_s(
        call.prompt // passes, keys / 2, call.prompt * keys / 2 / passes
    )
    later_s = replica.pp * (replica.stage_s(1, keys, keys) + replica.hop_s(1)) + replica.head_s(1)
    return first_s <= ttft_s and later_s <= tpot_s


def _describe(config: PlanConfig, trial: _Trial) -> dict[str, Any]:
    replica = trial.replica
    machine = trial.replica.machine
    first_s, later_s = (
        sorted(each)[int(_ATTAINMENT * (len(each) - 1))] for each in zip(*trial.served.times, strict=True)
    )
    local = min(max(machine.devices // replica.size, 1), trial.workers)
    layout = Degrees(dp=local, tp=replica.tp, pp=replica.pp)
    ttft_s, tpot_s = _targets(config)
    shared = {
        "quantize": config.quantize,
        "dtype": config.dtype != "auto" and config.dtype,
        "ttft": ttft_s,
        "tpot": tpot_s,
    }
    own = {"layout": layout.size > 1 and str(layout), "threads": machine.threads}
    is_spread = trial.devices > machine.devices
    opening = {"listen": is_spread and "0.0.0.0:8000", "remote_ranks": max(replica.size - machine.devices, 0)}
    opening["joiners"] = is_spread and not opening["remote_ranks"]
    first = as_flags(
        {name: value for name, value in ({"model": config.model} | own | shared | opening).items() if value}
    )
    lines = [f"atoll serve {first}"]
    if opening["remote_ranks"]:
        lines.append(f"atoll serve --join FIRST:8000  # once for each of the {opening['remote_ranks']} other devices")
        lines += [f"# {trial.workers} such servers, behind a load balancer"] * (trial.workers > 1)
    elif is_spread:
        joiner = as_flags({"join": "FIRST:8000"} | {name: value for name, value in own.items() if value})
        lines.append(f"atoll serve {joiner}  # on {count(-(-trial.workers // local) - 1, 'more machine')}")
    return {
        "layout": str(Degrees(dp=trial.workers, tp=replica.tp, pp=replica.pp)),
        "step_seconds": fmean(span.end - span.start for span in trial.served.passes),
        "memory_bytes": round(replica.memory_bytes(trial.pages)),
        "workers": trial.workers,
        "devices": trial.devices,
        "attainment": trial.attainment,
        "ttft_seconds": first_s,
        "tpot_seconds": later_s,
        "cost_per_hour": trial.devices * machine.price or None,
        "command": "\n".join([TOKEN_LINE, _API_KEY_LINE] * is_spread + lines),
    }
