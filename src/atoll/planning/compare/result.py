"""The comparison as `--json` has it. An option is one way to use the machines: a pool, replicas or one machine."""

from typing import Any

from atoll.config.layout import Degrees
from atoll.config.plan import PlanConfig
from atoll.core.errors import UserError
from atoll.planning.cost.pool import MAX_POOL_DEVICES, PoolRing
from atoll.planning.hardware.machines import Cluster
from atoll.training.executors.sharded import flags

Option = dict[str, Any]
Comparison = dict[str, Any]
NEEDS_TWO_MACHINES = "it needs two machines"
TOO_LITTLE_MEMORY = "too little memory, even with offloading"
_ON_TIES = ("replicas", "one_machine", "pool")


def why_not_compared(config: PlanConfig, cluster: Cluster) -> str | None:
    """A sentence, if the planner has no comparison for this job."""
    if cluster.devices > MAX_POOL_DEVICES:
        return f"A pool is planned for up to {MAX_POOL_DEVICES} devices. Give fewer as --devices."
    if config.degrees or config.islands > 1 or flags.meaningless(config, Degrees()):
        return (
            "A pool is planned with one island for each device. Leave out --islands, --layout and a layout's options."
        )
    if config.is_federated or config.sweep or config.optimizer == "zo":
        return "A pool is not planned for a federated run, a --sweep or --optimizer zo."
    return None


def should_compare(config: PlanConfig, cluster: Cluster) -> bool:
    """A plan for several machines has a comparison where it can. With `--pool`, it must."""
    reason = why_not_compared(config, cluster)
    if cluster.num_machines < 2:
        reason = f"A pool needs two machines, and {cluster} is one. Describe all of them in --hardware."
    if reason and config.pool:
        raise UserError(reason)
    return not reason


def impossible(kind: str, reason: str) -> Option:
    return {"kind": kind, "seconds": None, "reason": reason}


def ranked(cluster: Cluster, options: list[Option]) -> Comparison:
    possible = [option for option in options if option["seconds"] is not None]
    possible.sort(key=lambda option: (option["seconds"], _ON_TIES.index(option["kind"])))
    return {
        "hardware": str(cluster),
        "fastest": possible[0]["kind"] if possible else None,
        "options": possible + [option for option in options if option["seconds"] is None],
    }


def describe_ring(ring: PoolRing, codec: str) -> Option:
    devices = ring.hardware.devices
    stages = [
        {
            "blocks": [stage.blocks.start, stage.blocks.stop],
            "holders": [str(devices[holder]) for holder in stage.holders],
            "offloaded": [str(devices[holder]) for holder in ring.offloaders(position)],
            "bytes": ring.num_bytes(position),
        }
        for position, stage in enumerate(ring.stages)
    ]
    return {"offloads": any(stage["offloaded"] for stage in stages), "codec": codec, "stages": stages}


def without_plans(config: PlanConfig, comparison: Comparison | None, shortfall: str) -> dict[str, Any]:
    """The result when no layout fits, if a pool holds the model in memory or was asked for. Otherwise it raises."""
    if not comparison or not comparison["fastest"]:
        raise UserError(shortfall)
    pool = next(option for option in comparison["options"] if option["kind"] == "pool")
    if not config.pool and pool.get("offloads", True):
        raise UserError(f"{shortfall} To compare the ways that offload to disk, add --pool.")
    return {"plans": [], "why": shortfall, "comparison": comparison}
