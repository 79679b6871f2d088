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
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.models.experts import ExpertLayer
from atoll.parallel.fsdp.collectives import Transfers
from atoll.parallel.group import AsyncWork, RankGroup
from atoll.parallel.weight_storage import storage_of, stored_as


class ExpertReplicas:
    def __init__(
        self, experts: ExpertLayer, experts_by_rank: Sequence[slice], weight_group: RankGroup, gradient_group: RankGroup
    ) -> None:
        self._experts = experts
        self._experts_by_rank = experts_by_rank
        self._weight_group = weight_group
        self._gradient_group = gradient_group
        self.layout = FlatIndex({name: tuple(p.shape[1:]) for name, p in experts.base.named_parameters()})
        """Of one expert's flattened gradient."""
        self.hot: Sequence[int] = ()
        """The ids of the experts that are replicated in this step."""
        self.free()

    def free(self) -> None:
        self._transfers: list[AsyncWork] = []
        self._weights: dict[int, dict[str, Tensor]] = {}
        """By owner and parameter."""
        self._gradients: dict[int, Tensor] = {}

    def prefetch(self) -> None:
        """Call it whenever the block's weights are unsharded. The first call of a step starts the transfer."""
        if self._transfers or not self.hot:
            return
        group = self._weight_group
        self._weights = {peer: {} for peer in group.peers}
        for name, parameter in self._experts.base.named_parameters():
            own = self._new_stack(parameter, group.rank)
            for replica, local_index in zip(own, self._local_indices(), strict=True):
                replica.copy_(storage_of(parameter).detach()[local_index])
            receives = {peer: self._new_stack(parameter, peer) for peer in group.peers}
            self._transfers.append(group.send_and_receive(dict.fromkeys(group.peers, own), receives))
            for peer, received in receives.items():
                self._weights[peer][name] = stored_as(received, parameter, parameter.dtype)

    def wait(self) -> None:
        for transfer in self._transfers:
            transfer.wait()

    def stacks(self) -> list[ExpertStack]:
        """The replicas, by their owners."""
        is_trained = self._experts.base.down_proj.requires_grad
        stacks = []
        for owner, values in self._weights.items():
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

    def _new_stack(self, parameter: Tensor, owner: int) -> Tensor:
        """Memory for one parameter of the owner's hot experts. Quantized weights are sent packed."""
        backend = self._experts.backend
        dtype = torch.uint8 if isinstance(parameter, QuantizedTensor) else backend.dtype
        shape = len(self._hot_experts_of(owner)), *storage_of(parameter).shape[1:]
        return torch.empty(shape, dtype=dtype, device=backend.device)

    def _stacked_gradient(self, owner: int, name: str) -> Tensor:
        """One parameter's gradient for each expert, from a flattened row for each."""
        return self._gradients_for(owner)[:, self.layout.spans[name]].unflatten(1, self.layout.shapes[name])

    def _gradients_for(self, owner: int) -> Tensor:
        if owner not in self._gradients:
            shape = len(self._hot_experts_of(owner)), self.layout.size
            self._gradients[owner] = torch.zeros(shape, device=self._experts.backend.device)
        return self._gradients[owner]

    def _hot_experts_of(self, rank: int) -> list[int]:
        owned = self._experts_by_rank[rank]
        return [expert_id for expert_id in self.hot if owned.start <= expert_id < owned.stop]

    def _local_indices(self) -> list[int]:
        """Where this rank's own hot experts lie in its stacked parameters."""
        rank = self._weight_group.rank
        return [expert_id - self._experts_by_rank[rank].start for expert_id in self._hot_experts_of(rank)]
