"""Turns a meta model into one tensor-parallel rank: split, fused, and with collectives around each region."""

from typing import Any

from torch import nn

from atoll.kernels.base import Backend
from atoll.models.fused import fuse_model, plain_projections
from atoll.models.projection import Projection
from atoll.models.transforms import blocks
from atoll.parallel.group import RankGroup
from atoll.parallel.plan import ParallelPlan
from atoll.parallel.tensor.plan import TensorPlan
from atoll.parallel.tensor.region import add_region_hooks
from atoll.parallel.tensor.split import split_model
from atoll.parallel.tensor.tiled import AllGatherProjection, ReduceScatterProjection
from atoll.parallel.tensor_cut import TensorCut


def apply_tensor_parallel(
    model: Any, tensor_plan: TensorPlan, plan: ParallelPlan, group: RankGroup, backend: Backend
) -> tuple[dict[str, TensorCut], dict[str, float | None]]:
    """In place. Returns the cuts and each parameter's `LocalParameter.tp_gradient_scale`, both by name."""
    split = split_model(model, tensor_plan, group.rank, group.size)
    exits = {region.entry: region.exit for region in split.regions}
    in_regions = {parameter for ends in exits.items() for module in ends for parameter in module.parameters()}

    def make_projections(
        module: nn.Module, first: list[nn.Module], last: nn.Module, _: Backend
    ) -> tuple[Projection, Projection]:
        if module in exits and plan.overlap == "tiles":
            del exits[module]  # These projections do the collectives themselves.
            return AllGatherProjection(first, backend), ReduceScatterProjection([last], backend)
        if module in exits:
            exits[module] = module  # A fused module does not call its last layer.
        return plain_projections(module, first, last, backend)

    fuse_model(model, backend, plan.traits.packed, make_projections)
    if plan.overlap != "ladder":
        for entry, exit in exits.items():
            add_region_hooks(entry, exit)

    # Between regions, a block's parameters see either a part of the gradient, or all of it on every rank.
    has_partial_gradients = plan.sequence_parallel or plan.overlap == "ladder"
    in_blocks = {parameter for block in blocks(model) for parameter in block.parameters()}

    def gradient_scale(name: str, parameter: nn.Parameter) -> float | None:
        if parameter in in_regions:
            return 1.0 if name in split.partial else None
        return 1.0 if has_partial_gradients and parameter in in_blocks else 1 / group.size

    return split.cuts, {name: gradient_scale(name, parameter) for name, parameter in model.named_parameters()}
