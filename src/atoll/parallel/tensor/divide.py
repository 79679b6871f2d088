"""Makes a skeleton one rank of a tensor team: split, fused, and with a way across each region's borders."""

from typing import Any

from torch import nn

from atoll.models.fused import fuse_as_tried, plain_pair
from atoll.models.kernels import Kernels
from atoll.models.projection import Projection
from atoll.models.transforms import blocks
from atoll.parallel.group import RankGroup
from atoll.parallel.plan import ParallelPlan
from atoll.parallel.tensor.plan import TensorPlan
from atoll.parallel.tensor.region import add_borders
from atoll.parallel.tensor.split import split_model
from atoll.parallel.tensor.tiled import Gathering, Summing
from atoll.parallel.tensor_cut import TensorCut


def divide(
    model: Any, plan: TensorPlan, parallel_plan: ParallelPlan, team: RankGroup, kernels: Kernels
) -> tuple[dict[str, TensorCut], dict[str, float | None]]:
    """By name: the cuts, and what the team's sum of a gradient is multiplied by, if others hold the parameter too."""
    split = split_model(model, plan, team.rank, team.size)
    regions = {region.entry: region.exit for region in split.regions}

    def pair(module: nn.Module, first: list[nn.Module], last: nn.Module, _: Kernels) -> tuple[Projection, Projection]:
        if module in regions and parallel_plan.overlap == "tiles":
            del regions[module]
            return Gathering(first, kernels), Summing([last], kernels)
        if module in regions:
            regions[module] = module  # A fused module does not call its last layer.
        return plain_pair(module, first, last, kernels)

    inside = {p for entry, last in regions.items() for p in (*entry.parameters(), *last.parameters())}
    fuse_as_tried(model, kernels, parallel_plan.traits.packed, pair)
    if parallel_plan.overlap != "ladder":
        for entry, last in regions.items():
            add_borders(entry, last)

    # Between regions, a block's parameters see either a part of the gradient, or all of it on every rank.
    apart = parallel_plan.sequence or parallel_plan.overlap == "ladder"
    in_blocks = {parameter for block in blocks(model) for parameter in block.parameters()}

    def share(name: str, parameter: nn.Parameter) -> float | None:
        if parameter in inside:
            return 1.0 if name in split.partial else None
        return 1.0 if apart and parameter in in_blocks else 1 / team.size

    return split.cuts, {name: share(name, parameter) for name, parameter in model.named_parameters()}
