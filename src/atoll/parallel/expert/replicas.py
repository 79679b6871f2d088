"""For one step, every rank has a replica of a layer's busiest experts, so their tokens need not be sent (Hecate).

The weights arrive during the block's first attention. The replicas' gradients go to the owner once, after its last
backward pass, so only the owner has optimizer state.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from atoll.core.flat_index import FlatIndex
from atoll.kernels.base import ExpertStack
from atoll.models.experts import ExpertLayer
from atoll.parallel.fsdp.collectives import Transfers
from atoll.parallel.group import AsyncWork, RankGroup


class ExpertReplicas:
    def __init__(
        self, experts: ExpertLayer, experts_by_rank: Sequence[slice], weight_group: RankGroup, gradient_group: RankGroup
    ) -> None:
        self._experts = experts
        self._experts_by_rank = experts_by_rank
        self._weight_group = weight_group
        self._gradient_group = gradient_group
        self.layout = FlatIndex({name: tuple(p.shape[1:]) for name, p in experts.base.named_parameters()})
        """Of one expert's flattened weights."""
        self.hot: Sequence[int] = ()
        """The ids of the experts that are replicated in this step."""
        self.free()

    def free(self) -> None:
        self._transfer: AsyncWork | None = None
        self._weights: dict[int, Tensor] = {}
        self._gradients: dict[int, Tensor] = {}

    def prefetch(self) -> None:
        """Call it whenever the block's weights are unsharded. The first call of a step starts the transfer."""
        if self._transfer or not self.hot:
            return
        backend = self._experts.backend
        peers = self._weight_group.peers

        def new_stack(rank: int) -> Tensor:
            return torch.empty(
                len(self._hot_experts_of(rank)), self.layout.size, dtype=backend.dtype, device=backend.device
            )

        own = new_stack(self._weight_group.rank)
        self._weights = {peer: new_stack(peer) for peer in peers}
        for flat, local_index in zip(own, self._local_indices(), strict=True):
            for name, view in self.layout.views(flat).items():
                view.copy_(getattr(self._experts.base, name).detach()[local_index])
        self._transfer = self._weight_group.send_and_receive(dict.fromkeys(peers, own), self._weights)

    def wait(self) -> None:
        if self._transfer:
            self._transfer.wait()

    def stacks(self) -> list[ExpertStack]:
        """The replicas, by their owners."""
        is_trained = self._experts.base.down_proj.requires_grad
        stacks = []
        for owner, weights in self._weights.items():
            values = {name: self._stacked(weights, name) for name in self.layout.shapes}
            gradient = partial(self._stacked_gradient, owner) if is_trained else None
            stacks.append(ExpertStack(self._hot_experts_of(owner), values, gradient))
        return stacks

    def reduce_gradients(self, gradients: Mapping[Tensor, Tensor]) -> Transfers[None]:
        """Send each replica's gradient to its owner, and add what arrives to the `gradients` of this rank's experts."""
        if not self.hot:
            return
        sends = {peer: self._gradients_for(peer) for peer in self._gradient_group.peers}
        device = self._experts.backend.device
        receives = {peer: torch.empty(len(self._local_indices()), self.layout.size, device=device) for peer in sends}
        self.free()
        yield self._gradient_group.send_and_receive(sends, receives)
        for received in receives.values():
            for flat, local_index in zip(received, self._local_indices(), strict=True):
                for name, view in self.layout.views(flat).items():
                    gradients[getattr(self._experts.base, name)][local_index] += view

    def _stacked(self, flat: Tensor, name: str) -> Tensor:
        """One parameter of each expert, from a row of flattened weights for each."""
        return flat[:, self.layout.spans[name]].unflatten(1, self.layout.shapes[name])

    def _stacked_gradient(self, owner: int, name: str) -> Tensor:
        return self._stacked(self._gradients_for(owner), name)

    def _gradients_for(self, owner: int) -> Tensor:
        if owner not in self._gradients:
            self._gradients[owner] = torch.zeros_like(self._weights[owner], dtype=torch.float32)
        return self._gradients[owner]

    def _hot_experts_of(self, rank: int) -> list[int]:
        owned = self._experts_by_rank[rank]
        return [expert_id for expert_id in self.hot if owned.start <= expert_id < owned.stop]

    def _local_indices(self) -> list[int]:
        """Where this rank's own hot experts lie in its stacked parameters."""
        rank = self._weight_group.rank
        return [expert_id - self._experts_by_rank[rank].start for expert_id in self._hot_experts_of(rank)]
