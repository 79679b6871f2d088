"""An island's processes as a `DeviceMesh`, and teams along its dimensions."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from atoll.config.layout import Degrees
from atoll.parallel.group import CommunicationStats, RankGroup

PATIENCE = timedelta(days=365)
"""A process that is lost or frozen is noticed by its heartbeat, so no transfer has a deadline of its own."""
KEYS = ("pp", "dp", "fsdp", "cp", "ep", "tp")

Meet = Callable[[Callable[[], Any]], Any]
"""It calls a function that forms groups. No connection exists yet, so a lost process breaks none."""


class IslandMesh:
    """Neighbouring ranks, which share a machine, form tensor teams, then those of `ep`, `cp`, `fsdp` and `dp`. Pipeline
    stages lie furthest apart.

    Every process must ask for the same teams in the same order. Each is a new group, with an order of its own.
    """

    def __init__(
        self, degrees: Degrees, per_machine: int, device: torch.device, stops: Collection[int], meet: Meet
    ) -> None:
        """The sharers are cut into levels, nearest first, so that `ep` and each of the `stops` is the product of the
        first few.
        """
        self.per_machine = per_machine
        self.degrees = degrees
        self.device = device
        self.usage = CommunicationStats()
        self._meet = meet
        edges = {1, degrees.ep, degrees.sharers, *stops}
        near = math.gcd(max(per_machine // degrees.tp, 1), degrees.sharers)
        near = max(n for n in range(1, near + 1) if near % n == 0 and all(n % e == 0 or e % n == 0 for e in edges))
        self._edges = sorted(edges | {near})
        self.levels = [f"fsdp{depth}" for depth in range(len(self._edges) - 1)]
        self.num_near = self.depth(near)
        """How many of the levels lie within a machine."""
        sizes = [outer // inner for inner, outer in itertools.pairwise(self._edges)]
        self._names: Sequence[str] = ("pp", "dp", *reversed(self.levels), "tp")
        shape = degrees.pp, degrees.dp, *reversed(sizes), degrees.tp
        self._mesh: DeviceMesh = meet(partial(init_device_mesh, device.type, shape, mesh_dim_names=tuple(self._names)))

    def depth(self, shards: int) -> int:
        """The number of levels that cut a tensor into so many shards."""
        return self._edges.index(shards)

    def index(self, name: str) -> int:
        return self._mesh.get_local_rank(name)

    def team(self, *names: str, among: Sequence[int] | None = None) -> RankGroup:
        """This process's team along these dimensions, or that of the members `among` them, if it is one."""
        ranks = self._mesh.mesh
        known = self._names
        if not set(names) <= set(known):
            ranks = ranks.reshape([getattr(self.degrees, key) for key in KEYS])
            known = KEYS
        dims = [known.index(name) for name in names]
        size = math.prod(ranks.size(dim) for dim in dims)
        rows = ranks.movedim(dims, list(range(-len(dims), 0))).reshape(-1, size)
        rows = rows if among is None else rows[:, sorted(set(among))]
        if rows.shape[1] == 1:
            return RankGroup(None, self.usage)
        group = self._meet(lambda: dist.new_subgroups_by_enumeration(rows.tolist(), timeout=PATIENCE)[0])
        return RankGroup(group, self.usage)


def data_index(degrees: Degrees, rank: int) -> int:
    """Processes with the same index work on the same tokens."""
    return rank // degrees.tp % degrees.groups


def context_teams(degrees: Degrees) -> list[tuple[int, ...]]:
    """Each as the `data_index` of its members, in their order."""
    groups = torch.arange(degrees.groups).view(-1, degrees.cp, degrees.ep)
    return [tuple(team) for team in groups.mT.flatten(0, 1).tolist()]
