"""Compares a pool, replicas and one machine by the estimated time of one request that has the server to itself."""

from typing import Any, NamedTuple

from atoll.config.layout import Degrees
from atoll.config.plan import PlanConfig
from atoll.planning import commands
from atoll.planning.compare.result import TOO_LITTLE_MEMORY, Comparison, Option, describe_ring, impossible, ranked
from atoll.planning.cost.pool import PoolHardware
from atoll.planning.cost.pool_request import pool_request
from atoll.planning.cost.serving import ReplicaCost
from atoll.planning.hardware.machines import Cluster, MachineGroup
from atoll.planning.shape import ModelShape
from atoll.planning.traces import TracedRequest


class _Replica(NamedTuple):
    """The smallest replica on a kind of machine."""

    group: MachineGroup
    degrees: Degrees
    ttft_s: float
    tpot_s: float
    offloads: bool

    @property
    def per_machine(self) -> int:
        return min(self.group.devices, self.group.machine.devices) // self.degrees.size


def compare_serving(
    config: PlanConfig, shape: ModelShape, cluster: Cluster, requests: list[TracedRequest], num_kv_blocks: int
) -> Comparison:
    """For a request of the trace's mean lengths. Every KV cache has room for `num_kv_blocks`."""
    prompt_tokens = sum(request.prompt_tokens for request in requests) // len(requests)
    output_tokens = sum(request.output_tokens for request in requests) // len(requests)
    request = TracedRequest(0.0, max(prompt_tokens, 1), max(output_tokens, 1))
    options = [_pool(config, shape, cluster, request, num_kv_blocks)]
    replicas = [_replica(config, shape, group, request, num_kv_blocks) for group in cluster.groups]
    options += _unpooled(config, request, [replica for replica in replicas if replica])
    return ranked(cluster, options) | {"prompt_tokens": request.prompt_tokens, "output_tokens": request.output_tokens}


def _pool(
    config: PlanConfig, shape: ModelShape, cluster: Cluster, request: TracedRequest, num_kv_blocks: int
) -> Option:
    cost = pool_request(config, shape, PoolHardware(cluster), request, num_kv_blocks)
    if cost is None:
        return impossible("pool", TOO_LITTLE_MEMORY)
    first = commands.served_model_options(config) | commands.pool_options(config) | {"listen": commands.SERVER_ADDRESS}
    lines = [
        commands.TOKEN_LINE,
        commands.API_KEY_LINE,
        commands.serve_line(first),
        f"{commands.serve_line({'join': commands.SERVER_TO_JOIN})}  # once for each other device",
    ]
    return _option("pool", request, cost.ttft_s, cost.tpot_s, lines) | describe_ring(cost.ring, cost.codec)


def _unpooled(config: PlanConfig, request: TracedRequest, replicas: list[_Replica]) -> list[Option]:
    """A request that is alone goes to the fastest replica, so both options take the same time for it."""
    if not replicas:
        return [impossible("replicas", TOO_LITTLE_MEMORY), impossible("one_machine", TOO_LITTLE_MEMORY)]
    best = min(replicas, key=lambda replica: _request_s(request, replica.ttft_s, replica.tpot_s))
    model = commands.served_model_options(config)
    line = commands.serve_line(model | _local_options(best))
    alone = _option("one_machine", request, best.ttft_s, best.tpot_s, [line])
    alone |= {"offloads": best.offloads, "machine": str(best.group.machine)}

    members = [replica for replica in replicas if best.offloads or not replica.offloads]
    if sum(member.group.machines for member in members) < 2:
        return [alone, impossible("replicas", "only one machine can hold the model")]
    first = model | _local_options(best) | {"listen": commands.SERVER_ADDRESS, "joiners": True}
    lines = [commands.TOKEN_LINE, commands.API_KEY_LINE]
    lines.append(f"{commands.serve_line(first)}  # on the first machine of {best.group.machine}")
    for member in members:
        if member is not best or member.group.machines > 1:
            joining = commands.serve_line({"join": commands.SERVER_TO_JOIN} | _local_options(member))
            lines.append(f"{joining}  # on each {'other ' if member is best else ''}machine of {member.group.machine}")
    count = sum(member.per_machine * member.group.machines for member in members)
    together = _option("replicas", request, best.ttft_s, best.tpot_s, lines)
    return [alone, together | {"offloads": best.offloads, "replicas": count}]


def _replica(
    config: PlanConfig, shape: ModelShape, group: MachineGroup, request: TracedRequest, num_kv_blocks: int
) -> _Replica | None:
    """On as few of a machine's devices as hold the model, or else on one that offloads."""
    machine = group.machine
    for pp in range(1, min(group.devices, machine.devices, shape.num_blocks) + 1):
        cost = ReplicaCost(shape, machine, 1, pp, config.cache_dtype)
        if cost.max_kv_blocks >= num_kv_blocks:
            return _Replica(group, Degrees(pp=pp), *cost.alone_s(request.prompt_tokens), offloads=False)
    one = PoolHardware(Cluster((MachineGroup(machine, 1),)))
    offloaded = pool_request(config, shape, one, request, num_kv_blocks)
    return _Replica(group, Degrees(), offloaded.ttft_s, offloaded.tpot_s, offloads=True) if offloaded else None


def _local_options(replica: _Replica) -> dict[str, Any]:
    machine = replica.group.machine
    layout = Degrees(dp=replica.per_machine, pp=replica.degrees.pp)
    return {
        "layout": str(layout) if layout.size > 1 else None,
        "threads": machine.threads,
        "memory": commands.memory_flag(machine) if replica.offloads else None,
    }


def _request_s(request: TracedRequest, ttft_s: float, tpot_s: float) -> float:
    return ttft_s + (request.output_tokens - 1) * tpot_s


def _option(kind: str, request: TracedRequest, ttft_s: float, tpot_s: float, lines: list[str]) -> Option:
    return {
        "kind": kind,
        "seconds": _request_s(request, ttft_s, tpot_s),
        "ttft_seconds": ttft_s,
        "tpot_seconds": tpot_s,
        "command": "\n".join(lines),
    }
