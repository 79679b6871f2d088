"""Plans for serving: how to divide a replica, and how many replicas a trace of requests needs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from atoll.config.layout import MAX_PROCESSES, Degrees
from atoll.config.plan import PlanConfig
from atoll.config.serve import DEFAULT_BATCH_TOKENS, EngineConfig
from atoll.core.errors import UserError
from atoll.core.memory_model import SERVING_MEMORY_SHARE
from atoll.diagnose.report.units import count, duration, size
from atoll.planning.commands import (
    API_KEY_LINE,
    SERVER_ADDRESS,
    SERVER_TO_JOIN,
    TOKEN_LINE,
    serve_line,
    served_model_options,
)
from atoll.planning.compare.result import should_compare, without_plans
from atoll.planning.compare.serving import compare_serving
from atoll.planning.cost.serving import ReplicaCost
from atoll.planning.hardware.find import find_cluster
from atoll.planning.hardware.machines import Cluster, Machine
from atoll.planning.shape import ModelShape
from atoll.planning.simulate.requests import ServingOutcome, simulate_replica
from atoll.planning.simulate.timeline import Track
from atoll.planning.traces import TracedRequest, read_requests
from atoll.serving.kv_cache.block_pool import blocks_for
from atoll.serving.scheduler.base import SchedulerLimits

_DEFAULT_TTFT_S = 2.0
_DEFAULT_TPOT_S = 0.1
_ATTAINMENT = 0.9
"""The share of the requests that must meet both targets."""
_MIN_SIMULATED_REQUESTS = 20
_MAX_SIMULATED_REQUESTS = 300
_MAX_SIMULATED_OUTPUT_TOKENS = 30_000
_MAX_REPLICA_SIZE = 64
_NUM_REPLICA_SIZES = 3
_MAX_DRAWN_BATCHES = 2000
_TYPICAL_LENGTH = 1024


@dataclass(frozen=True)
class _Trial:
    """The simulation of one replica among `num_replicas`."""

    replica: ReplicaCost
    num_replicas: int
    num_kv_blocks: int
    num_requests: int
    outcome: ServingOutcome

    @property
    def attainment(self) -> float:
        return (len(self.outcome.latencies) - self.outcome.misses) / self.num_requests

    @property
    def is_enough(self) -> bool:
        return self.attainment >= _ATTAINMENT

    @property
    def devices(self) -> int:
        return self.num_replicas * self.replica.size

    @property
    def sort_key(self) -> tuple[float, ...]:
        """Those that meet the targets come first, by their devices. The others follow by their attainment."""
        if self.is_enough:
            return 0, self.devices, -self.attainment
        return 1, -self.attainment, self.devices


@dataclass(frozen=True)
class _ReplicaSearch:
    """Finds how many replicas of a layout serve a trace within the targets."""

    requests: list[TracedRequest]
    ttft_s: float
    tpot_s: float

    def cheapest(self, replicas: list[ReplicaCost], config: PlanConfig) -> list[_Trial]:
        """The best first."""
        sample = self._busiest_stretch(1)
        when_idle = {replica: fmean(self._is_met_alone(replica, each) for each in sample) for replica in replicas}
        fewest = {replica: self._min_replicas(replica) for replica in replicas}
        trials: list[_Trial] = []
        for replica in sorted(replicas, key=lambda each: (when_idle[each] < _ATTAINMENT, fewest[each] * each.size)):
            if given := _given_replicas(config, replica):
                trials.append(self._simulate(replica, given))
                continue
            best_devices = min((trial.devices for trial in trials if trial.is_enough), default=math.inf)
            if trials and (when_idle[replica] < _ATTAINMENT or fewest[replica] * replica.size > best_devices):
                continue
            most = int(min(len(self.requests), min(best_devices, MAX_PROCESSES) // replica.size))
            # A layout that falls short on as many devices as the best so far is left out.
            if best_devices == math.inf or self._simulate(replica, most, 1 - _ATTAINMENT).is_enough:
                trials.append(self._bisect(replica, min(fewest[replica], most), most, when_idle[replica]))
        return sorted(trials, key=lambda trial: trial.sort_key)

    def _bisect(self, replica: ReplicaCost, fewest: int, most: int, idle_attainment: float) -> _Trial:
        """The fewest replicas that meet the targets. If even an idle one cannot, the fewest that do nearly as well."""
        if not idle_attainment:
            return self._simulate(replica, fewest)
        wanted = _ATTAINMENT if idle_attainment > _ATTAINMENT else _ATTAINMENT * idle_attainment
        max_missed_share = 1 - wanted + 1e-9
        too_few = fewest - 1
        best = self._simulate(replica, fewest, max_missed_share)
        while best.attainment < wanted:
            if best.num_replicas == most:
                return self._simulate(replica, most)
            too_few = best.num_replicas
            best = self._simulate(replica, min(2 * too_few, most), max_missed_share)
        while best.num_replicas - too_few > max(best.num_replicas // 16, 1):
            trial = self._simulate(replica, (too_few + best.num_replicas) // 2, max_missed_share)
            if trial.attainment >= wanted:
                best = trial
            else:
                too_few = trial.num_replicas
        return best

    def _simulate(self, replica: ReplicaCost, num_replicas: int, max_missed_share: float = math.inf) -> _Trial:
        requests = self._busiest_stretch(num_replicas)
        engine = EngineConfig()
        num_kv_blocks = min(replica.max_kv_blocks, engine.max_running * _kv_blocks_per_request(self.requests))
        limits = SchedulerLimits(
            num_kv_blocks, DEFAULT_BATCH_TOKENS, engine.max_running, depth=replica.pp, prefix_cache=False
        )
        max_misses = max_missed_share * len(requests)
        outcome = simulate_replica(replica, limits, requests, self.ttft_s, self.tpot_s, max_misses)
        return _Trial(replica, num_replicas, num_kv_blocks, len(requests), outcome)

    def _busiest_stretch(self, num_replicas: int) -> list[TracedRequest]:
        """What one replica gets by round robin, in the stretch of the trace where requests come fastest."""
        requests = self.requests
        affordable = int(_MAX_SIMULATED_OUTPUT_TOKENS / fmean(request.output_tokens for request in requests))
        wanted = min(max(affordable, _MIN_SIMULATED_REQUESTS), _MAX_SIMULATED_REQUESTS)
        length = min(wanted * num_replicas, len(requests))
        starts = range(len(requests) - length + 1)
        first = min(starts, key=lambda start: requests[start + length - 1].time_s - requests[start].time_s)
        stretch = requests[first : first + length]
        # Where each replica gets only a few requests, those of several replicas are run long after one another.
        chosen = []
        for turn in range(min(num_replicas, max(wanted * num_replicas // length, 1), length)):
            for request in stretch[turn::num_replicas]:
                chosen.append(request._replace(time_s=request.time_s - stretch[0].time_s + turn * 1e6))
        return chosen[:wanted]

    def _min_replicas(self, replica: ReplicaCost) -> int:
        """Fewer cannot keep up even with full batches, though a short stretch might hide that."""
        num_batches = sum(request.total_tokens for request in self.requests) / DEFAULT_BATCH_TOKENS
        busy_s = num_batches * replica.stage_s(DEFAULT_BATCH_TOKENS, 0, 0)
        return math.ceil(busy_s / (self.requests[-1].time_s + (self.ttft_s + self.tpot_s)))

    def _is_met_alone(self, replica: ReplicaCost, request: TracedRequest) -> bool:
        """Whether the request meets both targets if it has the replica to itself."""
        ttft_s, tpot_s = replica.alone_s(request.prompt_tokens)
        return ttft_s <= self.ttft_s and tpot_s <= self.tpot_s


def best_layout(shape: ModelShape, machine: Machine, devices: int, config: EngineConfig) -> Degrees:
    """Without a trace: the highest throughput of full replicas, within --tpot if that can be met."""
    context = config.context or min(shape.max_positions, 2 * _TYPICAL_LENGTH)
    length = min(_TYPICAL_LENGTH, context)

    def merit(replica: ReplicaCost) -> tuple[bool, bool, float]:
        """Whether it fits, whether it meets --tpot, and the tokens per second."""
        if replica.max_kv_blocks < blocks_for(context):
            return False, False, -replica.weight_bytes
        batch_size = max(min(config.max_running, replica.max_kv_blocks // blocks_for(length)) // replica.pp, 1)
        keys = batch_size * shape.keys_at(length)
        batch_s = replica.stage_s(batch_size, keys, keys) + replica.head_s(batch_size) + replica.hop_s(batch_size)
        return True, replica.pp * batch_s <= (config.tpot or math.inf), devices // replica.size * batch_size / batch_s

    replicas = _all_replicas(shape, machine, config.cache_dtype, 1 if config.prefill_workers else devices)
    best = max((replica for replica in replicas if devices % replica.size == 0), key=merit)
    return Degrees(dp=devices // best.size, tp=best.tp, pp=best.pp)


def plan_serving(config: PlanConfig, shape: ModelShape) -> tuple[dict[str, Any], dict[str, list[Track]]]:
    """The result, and the panel of the best plan's timeline."""
    assert config.requests
    notes: list[str] = []
    requests = read_requests(config.requests, notes)
    cluster = _find_cluster(config, notes)
    machine = cluster.groups[0].machine
    if num_too_long := sum(request.total_tokens > shape.max_positions for request in requests):
        notes.append(
            f"{count(num_too_long, 'request')} had to be cut to the model's {shape.max_positions:,} positions."
        )
        requests = [_truncate(request, shape.max_positions) for request in requests]

    num_kv_blocks = _kv_blocks_per_request(requests)
    comparison = None
    if config.hardware and config.devices and (len(cluster.groups) == 1 or config.devices < cluster.devices):
        cluster = find_cluster(config, config.devices)
    if should_compare(config, cluster):
        comparison = compare_serving(config, shape, cluster, requests, num_kv_blocks)
    result = {"hardware": machine.name, "requests": len(requests), "trace_seconds": requests[-1].time_s, "notes": notes}
    try:
        replicas = _candidates(config, shape, machine, num_kv_blocks)
    except UserError as error:
        return result | without_plans(config, comparison, str(error)), {}
    if not machine.is_cpu and any(replica.size > 1 for replica in replicas):
        notes.append(f"A replica's devices talk through sockets, at an assumed {size(machine.socket.bytes_per_s)}/s.")
    search = _ReplicaSearch(requests, config.ttft or _DEFAULT_TTFT_S, config.tpot or _DEFAULT_TPOT_S)
    trials = search.cheapest(replicas, config)
    result |= {
        "plans": [_describe(config, search, trial) for trial in trials[: config.top]],
        "why": _explain(search, trials[0]),
        "comparison": comparison,
    }
    track = Track("first stage", trials[0].outcome.batches[:_MAX_DRAWN_BATCHES])
    return result, {"The batches of one replica": [track]}


def _find_cluster(config: PlanConfig, notes: list[str]) -> Cluster:
    degrees = config.degrees or Degrees()
    if degrees.sharers > 1:
        raise UserError("A plan for serving takes dp, tp and pp in --layout.")
    cluster = find_cluster(config, None if config.hardware else degrees.size // degrees.dp)
    if len(cluster.groups) > 1:
        notes.append(f"Serving is planned on the first kind of machine, {cluster.groups[0].machine.name}.")
    return cluster


def _truncate(request: TracedRequest, max_positions: int) -> TracedRequest:
    prompt_tokens = min(request.prompt_tokens, max_positions - 1) or 1
    return TracedRequest(request.time_s, prompt_tokens, min(request.output_tokens, max_positions - prompt_tokens) or 1)


def _kv_blocks_per_request(requests: list[TracedRequest]) -> int:
    return blocks_for(max(request.total_tokens for request in requests)) + 1


def _given_replicas(config: PlanConfig, replica: ReplicaCost) -> int:
    """The number that --layout or --devices fixes, or 0."""
    if config.degrees and config.degrees.dp > 1:
        return config.degrees.dp
    return (config.devices or 0) // replica.size


def _all_replicas(shape: ModelShape, machine: Machine, cache_dtype: str, max_size: int) -> Iterator[ReplicaCost]:
    """The smallest first, and of each size the largest tp first."""
    for total in range(1, min(max_size, _MAX_REPLICA_SIZE) + 1):
        for tp in range(min(total, shape.max_tp, machine.devices), 0, -1):
            if total % tp == 0 and total // tp <= shape.num_blocks:
                yield ReplicaCost(shape, machine, tp, total // tp, cache_dtype)


def _candidates(config: PlanConfig, shape: ModelShape, machine: Machine, num_kv_blocks: int) -> list[ReplicaCost]:
    """Of the smallest sizes that have room for `num_kv_blocks`, the layouts with the most tp and with the most pp."""
    if given := config.degrees:
        _check_layout(given, shape, config.devices)
        replicas = [ReplicaCost(shape, machine, given.tp, given.pp, config.cache_dtype)]
    else:
        replicas = [
            replica
            for replica in _all_replicas(shape, machine, config.cache_dtype, config.devices or _MAX_REPLICA_SIZE)
            if replica.size.bit_count() == 1 or replica.size == config.devices
        ]
    fitting = [replica for replica in replicas if replica.max_kv_blocks >= num_kv_blocks]
    if not fitting:
        nearest = min(replicas, key=lambda replica: replica.memory_bytes(num_kv_blocks))
        needed = nearest.memory_bytes(num_kv_blocks) / SERVING_MEMORY_SHARE
        raise UserError(
            f"No replica fits. The nearest, {Degrees(tp=nearest.tp, pp=nearest.pp)}, needs {size(needed)} of memory on "
            f"a device that has {size(machine.memory_bytes)}, and is {size(needed - machine.memory_bytes)} short. "
            f"Try more --devices{'' if shape.quantized_itemsize else ', or --quantize int8 or int4'}."
        )
    candidates = []
    for total in sorted({replica.size for replica in fitting})[:_NUM_REPLICA_SIZES]:
        most_tp, *others = (replica for replica in fitting if replica.size == total)
        candidates += [most_tp, *others[-1:]]
    return candidates


def _check_layout(degrees: Degrees, shape: ModelShape, devices: int | None) -> None:
    if degrees.tp > shape.max_tp or degrees.pp > shape.num_blocks:
        raise UserError(
            f"--layout {degrees} cannot work: this model takes up to tp={shape.max_tp} and pp={shape.num_blocks}."
        )
    if devices and (devices % degrees.size or (degrees.dp > 1 and devices != degrees.size)):
        raise UserError(
            f"--layout {degrees} has {degrees.size:,} processes, which does not go with --devices {devices}."
        )


def _explain(search: _ReplicaSearch, best: _Trial) -> str:
    targets = f"a first token within {duration(search.ttft_s)} and later ones within {duration(search.tpot_s)}"
    chosen = f"{count(best.num_replicas, 'replica')} of {count(best.replica.size, 'device')}"
    text = f"With {chosen}, {best.attainment:.0%} of the requests in the busiest stretch get {targets}."
    if not best.is_enough:
        text += f" That is below {_ATTAINMENT:.0%}, and nothing that was tried does better."
        text += " Try other hardware or targets."
    return text


def _describe(config: PlanConfig, search: _ReplicaSearch, trial: _Trial) -> dict[str, Any]:
    replica = trial.replica
    latencies = trial.outcome.latencies
    percentile = int(_ATTAINMENT * (len(latencies) - 1))
    return {
        "layout": str(Degrees(dp=trial.num_replicas, tp=replica.tp, pp=replica.pp)),
        "step_seconds": fmean(span.end - span.start for span in trial.outcome.batches),
        "memory_bytes": round(replica.memory_bytes(trial.num_kv_blocks)),
        "workers": trial.num_replicas,
        "devices": trial.devices,
        "attainment": trial.attainment,
        "ttft_seconds": sorted(ttft_s for ttft_s, _ in latencies)[percentile],
        "tpot_seconds": sorted(tpot_s for _, tpot_s in latencies)[percentile],
        "cost_per_hour": trial.devices * replica.machine.price or None,
        "command": "\n".join(_serve_commands(config, search, trial)),
    }


def _serve_commands(config: PlanConfig, search: _ReplicaSearch, trial: _Trial) -> list[str]:
    replica = trial.replica
    machine = replica.machine
    per_machine = min(max(machine.devices // replica.size, 1), trial.num_replicas)
    layout = Degrees(dp=per_machine, tp=replica.tp, pp=replica.pp)
    local = {"layout": str(layout) if layout.size > 1 else None, "threads": machine.threads}
    first = served_model_options(config) | local | {"ttft": search.ttft_s, "tpot": search.tpot_s}
    if trial.devices <= machine.devices:
        return [serve_line(first)]

    first["listen"] = SERVER_ADDRESS
    lines = [TOKEN_LINE, API_KEY_LINE]
    if replica.size > machine.devices:
        remote_ranks = replica.size - machine.devices
        lines.append(serve_line(first | {"remote_ranks": remote_ranks}))
        lines.append(f"atoll serve --join {SERVER_TO_JOIN}  # once for each of the {remote_ranks} other devices")
        if trial.num_replicas > 1:
            lines.append(f"# {trial.num_replicas} such servers, behind a load balancer")
    else:
        num_joiners = -(-trial.num_replicas // per_machine) - 1
        lines.append(serve_line(first | {"joiners": True}))
        lines.append(f"{serve_line({'join': SERVER_TO_JOIN, **local})}  # on {count(num_joiners, 'more machine')}")
    return lines
