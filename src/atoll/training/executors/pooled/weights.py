"""Gives memory to the parameters of the units that an island holds. All others stay placeholders."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from atoll.core import mapped
from atoll.core.flat_index import FlatIndex
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.models.loading.weights import fill_placeholders
from atoll.models.meta_model import MetaModel
from atoll.parallel.offload.weights import Tier, zeros
from atoll.parallel.weight_storage import alias_parameter, storage_of, stored_as
from atoll.training.executors.pooled.base import StageTiers
from atoll.training.executors.pooled.units import ModelUnit


class StageWeights:
    """The trained weights of all held units lie in one flat tensor. Frozen ones stay in place while a unit is held."""

    def __init__(self, meta_model: MetaModel, units: list[ModelUnit], scratch: Path) -> None:
        self._units = units
        self._scratch = scratch
        self._backend = meta_model.backend
        fill_placeholders(meta_model.model, self._backend.device)
        self._parameters = dict(meta_model.model.named_parameters())
        self.held = range(0)
        self.tiers = StageTiers()
        self._frozen: dict[int, list[Tensor]] = {}
        """By unit, a flat tensor for each type."""
        self._in_use: Tensor
        self._allocate_trained()

    def zeros(self, count: int, tier: Tier, dtype: torch.dtype = torch.float32) -> Tensor:
        return zeros(count, tier, self._backend.device, self._scratch, dtype)

    def drop_trained(self) -> None:
        for name in self.layout.shapes:
            self._drop(name)
        self.held = range(0)
        self._allocate_trained()

    def hold(self, held: range, tiers: StageTiers, base: Mapping[str, Tensor]) -> None:
        """After `drop_trained`. The trained weights are then zeros, and the frozen ones are those of `base`."""
        for index in list(self._frozen):
            if index not in held or tiers.weights != self.tiers.weights:
                for name in self._units[index].frozen:
                    self._drop(name)
                del self._frozen[index]
        self.held = held
        self.tiers = tiers
        for index in held:
            if index not in self._frozen:
                self._frozen[index] = self._load_frozen(self._units[index], base)
        self._allocate_trained()

    def keep_starting(self, base: Mapping[str, Tensor]) -> None:
        """A CPU reads them from a file, so they take no memory."""
        is_cpu = self._backend.device.type == "cpu"
        self._starting = self.zeros(self.layout.size, "disk" if is_cpu else "device")
        for name, view in self.layout.views(self._starting).items():
            mapped.copy(view, base[name])

    def use_starting(self, is_on: bool) -> None:
        wanted = self._starting if is_on else self.trained
        if wanted is not self._in_use:
            self._in_use = wanted
            for name, view in self.layout.views(wanted).items():
                self._parameters[name].data = view

    def release(self, index: int) -> None:
        """Take what lies in files of this unit out of the process's memory."""
        span = self._spans[index]
        for tensor in (self._in_use[span], self.gradients[span], *self._frozen[index]):
            mapped.release(tensor)

    def _allocate_trained(self) -> None:
        shapes: dict[str, tuple[int, ...]] = {}
        self._spans = {}
        start = 0
        for index in self.held:
            trained = self._units[index].trained
            shapes |= {name: tuple(parameter.shape) for name, parameter in trained.items()}
            self._spans[index] = slice(start, start + sum(parameter.numel() for parameter in trained.values()))
            start = self._spans[index].stop
        self.layout = FlatIndex(shapes)
        self.trained = self.zeros(self.layout.size, self.tiers.weights)
        self.gradients = self.zeros(self.layout.size, self.tiers.weights)
        self._starting = self.trained
        self._in_use = self.trained
        gradients = self.layout.views(self.gradients)
        for name, view in self.layout.views(self.trained).items():
            parameter = self._parameters[name]
            parameter.data = view
            parameter.requires_grad_().grad = gradients[name]

    def _load_frozen(self, unit: ModelUnit, base: Mapping[str, Tensor]) -> list[Tensor]:
        """Weights of one type lie end to end, as fused matmuls need."""
        packed = [name for name, template in unit.frozen.items() if isinstance(template, QuantizedTensor)]
        plain = [name for name in unit.frozen if name not in packed]
        return [
            self._load_flat(unit, packed, torch.uint8, base),
            self._load_flat(unit, plain, self._backend.dtype, base),
        ]

    def _load_flat(
        self, unit: ModelUnit, names: Iterable[str], dtype: torch.dtype, base: Mapping[str, Tensor]
    ) -> Tensor:
        layout = FlatIndex({name: tuple(storage_of(unit.frozen[name]).shape) for name in names})
        flat = self.zeros(layout.size, self.tiers.weights, dtype)
        for name, view in layout.views(flat).items():
            mapped.copy(view, storage_of(base[name]))
            weight = stored_as(view, unit.frozen[name], self._backend.dtype)
            if isinstance(weight, QuantizedTensor):
                torch.utils.swap_tensors(self._parameters[name], alias_parameter(weight, requires_grad=False))
            else:
                self._parameters[name].data = weight
        return flat

    def _drop(self, name: str) -> None:
        parameter = self._parameters[name]
        placeholder = torch.zeros((), device=self._backend.device).expand(parameter.shape)
        if isinstance(parameter, QuantizedTensor):
            torch.utils.swap_tensors(parameter, nn.Parameter(placeholder, requires_grad=False))
        else:
            parameter.grad = None
            parameter.requires_grad_(False).data = placeholder
