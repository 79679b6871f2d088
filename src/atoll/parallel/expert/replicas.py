"""Hecate: for one step, every process has a copy of a layer's busiest experts, so that their tokens need not travel.

The weights arrive during the block's first attention. The copies' gradients go to the owner once, after its last
backward, so only the owner ever has the optimiser's state.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from atoll.core.flat_index import FlatIndex
from atoll.models.experts import ExpertLayer, ExpertWeights
from atoll.parallel.fsdp.levels import Steps
from atoll.parallel.group import AsyncWork, RankGroup


class ExpertReplicas:
    def __init__(self, experts: ExpertLayer, homes: Sequence[slice], out: RankGroup, back: RankGroup) -> None:
        """`homes` are each member's experts."""
        self._experts = experts
        self._homes = homes
        self._out = out
        self._back = back
        self.layout = FlatIndex({name: tuple(p.shape[1:]) for name, p in experts.base.named_parameters()})
        """Of one expert."""
        self.hot: Sequence[int] = ()
        self.drop()

    def drop(self) -> None:
        self._flight: AsyncWork | None = None
        self._weights: dict[int, Tensor] = {}
        self._gradients: dict[int, Tensor] = {}

    def fetch(self) -> None:
        """Call it whenever the block's weights are whole. It starts the transfer the first time."""
        if self._flight or not self.hot:
            return
        kernels = self._experts.kernels
        peers = self._out.peers

        def stack(rank: int) -> Tensor:
            return torch.empty(len(self._of(rank)), self.layout.size, dtype=kernels.dtype, device=kernels.device)

        own = stack(self._out.rank)
        self._weights = {peer: stack(peer) for peer in peers}
        for flat, slot in zip(own, self._slots(), strict=True):
            for name, view in self.layout.views(flat).items():
                view.copy_(self._experts.stacked(slot).values[name])
        self._flight = self._out.swap(dict.fromkeys(peers, own), self._weights)

    def arrived(self) -> None:
        if self._flight:
            self._flight.wait()

    def expert(self, owner: int, number: int) -> ExpertWeights:
        row = self._of(owner).index(number)

        def gradient(name: str) -> Tensor:
            return self.layout.views(self._gradients_for(owner)[row])[name]

        trained = self._experts.base.down_proj.requires_grad
        return ExpertWeights(self.layout.views(self._weights[owner][row]), gradient if trained else None)

    def send_home(self, gradients: Mapping[Tensor, Tensor]) -> Steps[None]:
        """Add the others' to the `gradients` of this process's parameters."""
        if not self.hot:
            return
        sends = {peer: self._gradients_for(peer) for peer in self._back.peers}
        device = self._experts.kernels.device
        receives = {peer: torch.empty(len(self._slots()), self.layout.size, device=device) for peer in sends}
        self.drop()
        yield self._back.swap(sends, receives)
        for received in receives.values():
            for flat, slot in zip(received, self._slots(), strict=True):
                for name, view in self.layout.views(flat).items():
                    gradients[getattr(self._experts.base, name)][slot] += view

    def _gradients_for(self, owner: int) -> Tensor:
        if owner not in self._gradients:
            self._gradients[owner] = torch.zeros_like(self._weights[owner], dtype=torch.float32)
        return self._gradients[owner]

    def _of(self, rank: int) -> list[int]:
        return [number for number in self.hot if self._homes[rank].start <= number < self._homes[rank].stop]

    def _slots(self) -> list[int]:
        return [number - self._homes[self._out.rank].start for number in self._of(self._out.rank)]
