"""Makes a skeleton one rank of an expert team, and tells a `Routing` what each rank of a tensor team counts."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from atoll.models.experts import ExpertLayer, find_experts
from atoll.models.kernels import Kernels
from atoll.models.routing import Weigh
from atoll.parallel.expert.dispatch import ExpertDispatcher
from atoll.parallel.mesh import IslandMesh
from atoll.parallel.tensor.region import current
from atoll.parallel.tensor_cut import spans
from atoll.parallel.transfer_cost import measure_links


def divide_experts(
    model: Any, mesh: IslandMesh, kernels: Kernels, chunks: int | None
) -> tuple[dict[int, ExpertDispatcher], dict[nn.Parameter, slice]]:
    """In place. It gives each block's mixture, and the experts that are left in each parameter. Adapters stay whole."""
    if mesh.degrees.ep == 1:
        return {}, {}
    teams = [mesh.team("ep") for _ in range(4)]
    mixtures = {}
    kept = {}
    rule = chunks or measure_links(teams[0], mesh.device)
    for index, module in find_experts(model).items():
        experts = ExpertLayer(module, kernels)
        homes = spans(experts.count, teams[0].size)
        for parameter in experts.base.parameters():
            kept[parameter] = homes[teams[0].rank]
            part = torch.empty_like(parameter[kept[parameter]])
            torch.utils.swap_tensors(parameter, nn.Parameter(part, parameter.requires_grad))
        module.forward = mixtures[index] = ExpertDispatcher(experts, homes, teams, rule)
    return mixtures, kept


def weigh_in_team(size: int, shares: Mapping[nn.Parameter, float | None]) -> Weigh:
    """A router sees either its rank's tokens, or all of them on each of the tensor team's `size` ranks."""

    def weigh(module: nn.Module, copies: Tensor, count: int) -> tuple[Tensor, Tensor]:
        if count < len(copies):
            own = current.get().own(copies[:, None])[:, 0]
            return own, own
        return copies / size, copies / (size * (shares[next(module.parameters())] or 1.0))

    return weigh
