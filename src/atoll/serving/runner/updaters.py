"""Where a trainer's new weights go in a loaded shard."""

from collections.abc import Callable

from torch import Tensor, nn

from atoll.kernels.base import InferenceLinear
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.parallel.tensor.rules import is_transposed
from atoll.serving.runner.lora import UNMERGED
from atoll.serving.runner.meta_shard import MetaShard
from atoll.serving.runner.stored_weight import StoredWeight

WeightUpdater = Callable[[Tensor], object]
"""Copies this rank's cut of a whole tensor to one place where it is used."""


class UpdaterRegistry:
    """Collects the updaters while a shard is loaded. It keys them by the stored tensor, which tied weights share."""

    def __init__(self, shard: MetaShard) -> None:
        self._shard = shard
        self._of_weights: dict[Tensor, list[WeightUpdater]] = {}
        self._of_adapters: dict[Tensor, list[WeightUpdater]] = {}

    @property
    def has_adapters(self) -> bool:
        return bool(self._of_adapters)

    def add(self, stored: Tensor, update: WeightUpdater) -> None:
        self._of_weights.setdefault(stored, []).append(update)

    def add_tensor(self, name: str, tensor: Tensor) -> None:
        cut = self._shard.split.cuts.get(name)
        self.add(self._shard.weights[name], lambda whole: tensor.copy_(cut.take(whole) if cut else whole))

    def add_linear(self, layer: nn.Module, linear: InferenceLinear, bias: Tensor | None) -> None:
        name = self._shard.names[layer]
        cut = self._shard.stored_weight(layer).cut
        transposed = is_transposed(layer)
        stored = self._shard.weights[f"{name}.weight"]
        self.add(stored, lambda whole: linear.fill(StoredWeight(whole.T if transposed else whole, cut)))
        if bias is not None and linear.bias is not None:
            self.add_tensor(f"{name}.bias", linear.bias[: len(bias)])

    def add_adapter(self, name: str, update: WeightUpdater) -> None:
        """It counts only for a quantized weight, which stays as it is. A trainer's adapter is applied beside it."""
        stored = self._shard.weights[name]
        if self._shard.format.is_updated and isinstance(stored, QuantizedTensor):
            self._of_adapters.setdefault(stored, []).append(update)

    def by_name(self) -> dict[str, list[WeightUpdater]]:
        return {
            name + suffix: updaters[stored]
            for suffix, updaters in (("", self._of_weights), (UNMERGED, self._of_adapters))
            for name, stored in self._shard.weights.items()
            if stored in updaters
        }
