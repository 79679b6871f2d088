"""An island's ranks as a `DeviceMesh`, and process groups along its dimensions."""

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

NO_TIMEOUT = timedelta(days=365)
"""A rank that is lost or frozen is noticed by its heartbeat, so no transfer has a timeout of its own."""
LAYOUT_DIMS = ("pp", "dp", "fsdp", "cp", "ep", "tp")
"""Outermost first."""

Rendezvous = Callable[[Callable[[], Any]], Any]
"""Guards a function that creates process groups. No connection exists yet whose breaking would show a lost rank."""


class IslandMesh:
    """Adjacent ranks, which share a machine, form the `tp` groups, then those of `ep`, `cp`, `fsdp` and `dp`.

    Pipeline stages lie furthest apart. The ranks of `fsdp`, `cp` and `ep` shard the optimizer state together, so the
    mesh also divides them into FSDP levels, nearest first.
    """

    def __init__(
        self,
        degrees: Degrees,
        ranks_per_machine: int,
        device: torch.device,
        shard_counts: Collection[int],
        rendezvous: Rendezvous,
    ) -> None:
        """`ep`, and each of the `shard_counts`, becomes the product of the sizes of the first few levels."""
        self.ranks_per_machine = ranks_per_machine
        self.degrees = degrees
        self.device = device
        self.stats = CommunicationStats()
        self._rendezvous = rendezvous

        counts = {1, degrees.ep, degrees.sharers, *shard_counts}
        on_machine = math.gcd(max(ranks_per_machine // degrees.tp, 1), degrees.sharers)
        local_count = _largest_nesting_divisor(on_machine, counts)
        self._shards_at_depth = sorted(counts | {local_count})
        self.fsdp_levels = [f"fsdp{depth}" for depth in range(len(self._shards_at_depth) - 1)]
        self.num_local_levels = self.depth(local_count)
        """How many of the levels lie within a machine."""

        level_sizes = [outer // inner for inner, outer in itertools.pairwise(self._shards_at_depth)]
        self._dims: tuple[str, ...] = ("pp", "dp", *reversed(self.fsdp_levels), "tp")
        shape = (degrees.pp, degrees.dp, *reversed(level_sizes), degrees.tp)
        self._mesh: DeviceMesh = rendezvous(partial(init_device_mesh, device.type, shape, mesh_dim_names=self._dims))

    def depth(self, num_shards: int) -> int:
        """The number of levels that divide a tensor into so many shards."""
        return self._shards_at_depth.index(num_shards)

    def local_rank(self, dim: str) -> int:
        return self._mesh.get_local_rank(dim)

    def new_group(self, *dims: str, among: Sequence[int] | None = None, only_all_reduce: bool = False) -> RankGroup:
        """This rank's group along `dims`. With `among`, only those group ranks join, and the others stay alone.

        All ranks must create the same groups in the same order. Each group orders its transfers independently.
        `only_all_reduce` promises that the group will be used for nothing else.
        """
        ranks = self._mesh.mesh
        known_dims = self._dims
        if not set(dims) <= set(known_dims):
            ranks = ranks.reshape([getattr(self.degrees, dim) for dim in LAYOUT_DIMS])
            known_dims = LAYOUT_DIMS
        axes = [known_dims.index(dim) for dim in dims]
        size = math.prod(ranks.size(axis) for axis in axes)
        groups = ranks.movedim(axes, list(range(-len(axes), 0))).reshape(-1, size)
        if among is not None:
            groups = groups[:, sorted(set(among))]
        if groups.shape[1] == 1:
            return RankGroup(None, self.stats)
        own, _ = self._rendezvous(partial(dist.new_subgroups_by_enumeration, groups.tolist(), timeout=NO_TIMEOUT))
        group = RankGroup(own, self.stats)
        if self.device.type != "cpu":
            self._rendezvous(partial(group.connect, self.device, only_all_reduce))
        return group


def _largest_nesting_divisor(number: int, counts: Collection[int]) -> int:
    """The largest divisor of `number` that is a divisor or a multiple of each of the `counts`."""
    divisors = [divisor for divisor in range(1, number + 1) if number % divisor == 0]
    return max(each for each in divisors if all(each % count == 0 or count % each == 0 for count in counts))


def data_rank(degrees: Degrees, rank: int) -> int:
    """Ranks that differ only in `tp` or `pp` work on the same tokens, and have the same data rank."""
    return rank // degrees.tp % degrees.groups


def context_groups(degrees: Degrees) -> list[tuple[int, ...]]:
    """The data ranks of each context-parallel group, in order."""
    data_ranks = torch.arange(degrees.groups).view(-1, degrees.cp, degrees.ep)
    return [tuple(group) for group in data_ranks.mT.flatten(0, 1).tolist()]
