"""Turns a meta model into one expert-parallel rank, and weights the routers' statistics under tensor parallelism."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from atoll.kernels.base import Backend
from atoll.models.experts import ExpertLayer, find_experts
from atoll.models.routing import WeighTokens
from atoll.parallel.expert.dispatch import ExpertDispatcher
from atoll.parallel.expert.replicas import ExpertReplicas
from atoll.parallel.mesh import IslandMesh
from atoll.parallel.tensor.region import current_comm
from atoll.parallel.tensor_cut import spans
from atoll.parallel.transfer_cost import measure_links
from atoll.parallel.weight_storage import keep_rows


def apply_expert_parallel(
    model: Any, mesh: IslandMesh, backend: Backend, num_chunks: int | None
) -> tuple[dict[int, ExpertDispatcher], dict[nn.Parameter, slice]]:
    """In place. Returns each block's dispatcher, and the experts left in each parameter. Adapters stay whole."""
    if mesh.degrees.ep == 1:
        return {}, {}
    # Each kind of transfer has its own group, so that it need keep no order with the others.
    dispatch_group, combine_group, weight_group, gradient_group = (mesh.new_group("ep") for _ in range(4))
    chunks = num_chunks or measure_links(dispatch_group, mesh.device)
    dispatchers = {}
    local_experts = {}
    for index, module in find_experts(model).items():
        experts = ExpertLayer(module, backend)
        experts_by_rank = spans(experts.count, dispatch_group.size)
        own = experts_by_rank[dispatch_group.rank]
        for parameter in experts.base.parameters():
            local_experts[parameter] = own
            keep_rows(parameter, own)
        replicas = ExpertReplicas(experts, experts_by_rank, weight_group, gradient_group)
        dispatchers[index] = ExpertDispatcher(experts, experts_by_rank, dispatch_group, combine_group, replicas, chunks)
        module.forward = dispatchers[index]
    return dispatchers, local_experts


def router_token_weights(tp_size: int, gradient_scales: Mapping[nn.Parameter, float | None]) -> WeighTokens:
    """Makes each token count once. A router sees either its rank's shard of the tokens, or all on every `tp` rank."""

    def weigh(module: nn.Module, token_counts: Tensor, num_seen: int) -> tuple[Tensor, Tensor]:
        if num_seen < len(token_counts):
            local = current_comm.get().scatter(token_counts[:, None])[:, 0]
            return local, local
        gradient_scale = gradient_scales[next(module.parameters())] or 1.0
        return token_counts / tp_size, token_counts / (tp_size * gradient_scale)

    return weigh
