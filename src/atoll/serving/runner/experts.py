"""Serving under `ep`: the first rank runs the model with some of its experts, and the others hold the rest."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from atoll.config.serve import EngineConfig
from atoll.core import mapped
from atoll.models import source
from atoll.models.experts import ExpertLayer, ExpertWeights, find_experts
from atoll.models.kernels import Kernels
from atoll.models.weights import skeleton
from atoll.parallel.tensor_cut import TensorCut
from atoll.serving.runner.budget import share_out

Placement = Mapping[int, list[int]]
"""By block, each expert's rank."""
Ask = Callable[[int, int, Tensor], Callable[[], Tensor]]
"""It sends a rank a block's parcel. The function waits for the answer."""


class ExpertClient:
    """The first rank's experts, which call on the others' through `ask`. Until that is set, they answer alone."""

    def __init__(self, model: Any, placement: Placement, kernels: Kernels) -> None:
        """It shrinks a skeleton's experts."""
        self.ask: Ask | None = None
        self.cuts: dict[str, TensorCut] = {}
        names = {module: name for name, module in model.named_modules()}
        for index, module in find_experts(model).items() if placement else ():
            own = [number for number, rank in enumerate(placement[index]) if rank == 0]
            module.forward = self._forward(index, ExpertLayer(module, kernels), own, placement[index])
            for key, parameter in list(module.named_parameters()):
                self.cuts[f"{names[module]}.{key}"] = TensorCut(0, tuple((number, number + 1) for number in own))
                setattr(module, key, nn.Parameter(parameter[: len(own)], requires_grad=False))

    def _forward(self, index: int, experts: ExpertLayer, own: list[int], ranks: list[int]) -> Callable[..., Tensor]:
        homes = torch.tensor(ranks, device=experts.kernels.device)

        def forward(x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
            places = homes[chosen]
            answers = []
            for rank in set(places.flatten().tolist()) - {0} if self.ask else ():
                rows = (places == rank).any(1).nonzero()[:, 0]
                there = chosen.masked_fill(places != rank, experts.count)
                assert self.ask
                answers.append((rows, self.ask(rank, index, torch.cat([x.float(), there, weights], 1)[rows])))
            here = chosen.masked_fill(places != 0, experts.count)
            total = experts.run(x, here, weights, lambda number: experts.stacked(own.index(number)))
            for rows, answer in answers:
                total.index_add_(0, rows, answer().to(total.dtype))
            return total

        return forward


class ExpertHost:
    """Another rank's experts."""

    def __init__(
        self,
        config: EngineConfig,
        folder: Path,
        weights: Mapping[str, Tensor],
        own: Mapping[int, list[int]],
        kernels: Kernels,
        neighbours: int,
    ) -> None:
        """`own` has its experts, by block. `neighbours` share the free memory."""
        model = skeleton(source.load_config(folder, config.trust_remote_code), config.trust_remote_code)
        names = {module: name for name, module in model.named_modules()}
        modules = find_experts(model)
        self._kernels = kernels
        self._width = model.config.get_text_config().hidden_size
        self._experts = {index: ExpertLayer(module, kernels) for index, module in modules.items()}
        count = sum(len(own[i]) * p.numel() // len(p) for i, module in modules.items() for p in module.parameters())
        share_out(config, kernels.device, neighbours, {}, count * kernels.dtype.itemsize, 0)

        def load(module: nn.Module, number: int) -> ExpertWeights:
            values = {}
            for key, parameter in module.named_parameters():
                values[key] = torch.empty(parameter.shape[1:], dtype=kernels.dtype, device=kernels.device)
                mapped.copy(values[key], weights[f"{names[module]}.{key}"][number])
            return ExpertWeights(values)

        self._held = {
            index: {number: load(module, number) for number in own[index]} for index, module in modules.items()
        }

    def answer(self, index: int, parcel: Tensor) -> Tensor:
        parcel = parcel.to(self._kernels.device)
        x, (chosen, weights) = parcel[:, : self._width], parcel[:, self._width :].chunk(2, 1)
        return self._experts[index].run(x, chosen.long(), weights, self._held[index].__getitem__)
