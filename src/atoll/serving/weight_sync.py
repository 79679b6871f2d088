"""A trainer's weights on their way to an engine. Both sides hold the trained tensors as one flat fp32 tensor."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from atoll.codecs.dense import DENSE
from atoll.core import mapped
from atoll.core.files import cache_dir
from atoll.core.flat_index import FlatIndex
from atoll.kernels.base import Backend
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.models.adapters.dora import initial_magnitudes
from atoll.models.adapters.token_rows import row_sources
from atoll.models.experts import lora_factors
from atoll.models.loading.weights import fill_placeholders
from atoll.models.transforms import ADAPTER, is_plain_lora_layer, stock_name
from atoll.serving.messages import Coding, FollowTrainer, WeightChange
from atoll.serving.runner.lora import UNMERGED

_CHUNK_VALUES = 1 << 18
"""In one message. A request waits behind at most one such message."""


class TrainedWeights:
    """Turns the flat tensor of what is trained into the weights of the stock model, as an engine takes them."""

    def __init__(
        self,
        follow: FollowTrainer,
        base_weights: Mapping[str, Tensor],
        make_skeleton: Callable[[], nn.Module],
        on_disk: bool = False,
    ) -> None:
        """`base_weights` are those that the training began with, by their stock names."""
        self.follow = follow
        self.on_disk = on_disk
        """Whether copies of the weights must stay out of memory, as under `--memory`."""
        self._layout = FlatIndex(follow.shapes)
        self._base_weights = base_weights
        self._device = torch.device("cpu")
        self._dtype = torch.float32
        self._resident: dict[str, Tensor] = {}
        self._spare_bytes = 0
        self._adapted_layers: dict[str, Any] = {}
        self._token_rows: dict[str, tuple[str, list[int]]] = {}
        self._magnitudes: dict[str, Tensor] = {}
        if follow.lora:
            # peft knows how each kind of layer turns its adapter into a change of weights.
            model = follow.lora(make_skeleton())
            fill_placeholders(model, torch.device("cpu"))
            self._adapted_layers = {
                path: layer for path, layer in model.named_modules() if "base_layer" in layer._modules
            }
            self._magnitudes = initial_magnitudes(model, base_weights.__getitem__)
            self._token_rows = {name: source for name, source in row_sources(model).items() if name in follow.shapes}

    def merge_on(self, backend: Backend, resident: Mapping[str, Tensor], spare_bytes: int) -> None:
        """Merge adapters on the engine's device. `resident` has the base weights that lie there already.

        The others stay there after their first use, up to `spare_bytes`. The rest are uploaded for every merge.
        """
        self._device = backend.device
        self._dtype = backend.weight_dtype
        self._resident = dict(resident)
        self._spare_bytes = spare_bytes

    def initial_flat(self) -> Tensor:
        """What the first changes are added to. Adapters start from no change to the base weights."""
        size = self._layout.size
        flat = mapped.scratch(size, torch.float32, cache_dir("scratch")) if self.on_disk else torch.zeros(size)
        for name, view in self._fully_trained(flat):
            mapped.copy(view, self._base_weights[name])
        views = self._layout.views(flat)
        for name, magnitude in self._magnitudes.items():
            mapped.copy(views[name], magnitude)
        return flat

    def engine_weights(self, flat: Tensor) -> Iterator[tuple[str, Tensor]]:
        """The weights that differ from the base weights. Adapters are merged, so they cost a forward pass nothing.

        Merging would expand a quantized weight, so its adapter is given by itself.
        """
        for name, weight in self._changed_weights(flat):
            yield name, weight
            mapped.release(flat)
            if self.on_disk and name in self._base_weights:
                mapped.release(self._base_weights[name])

    def _changed_weights(self, flat: Tensor) -> Iterator[tuple[str, Tensor]]:
        yield from self._fully_trained(flat)
        views = self._layout.views(flat)
        for name, (matrix, ids) in self._token_rows.items():
            rows = torch.tensor(ids, device=self._device)
            values = views[name].to(self._device)
            if isinstance(self._base_weights[matrix], QuantizedTensor):
                yield matrix + UNMERGED, torch.cat([values, rows[:, None].float()], 1)
            else:
                yield matrix, self._base_weight(matrix).float().index_copy(0, rows, values)
        for path, layer in self._adapted_layers.items():
            if not is_plain_lora_layer(layer, with_dropout=True):
                yield from self._merged(path, layer, views)
                continue
            for side in ("lora_A", "lora_B"):
                factor = views[f"{path}.{side}.{ADAPTER}.weight"].to(self._device)
                getattr(layer, side)[ADAPTER].weight = nn.Parameter(factor, False)
            name = f"{path.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}"
            if isinstance(self._base_weights[name], QuantizedTensor):
                yield name + UNMERGED, _side_by_side(layer)
            else:
                yield name, layer.get_delta_weight(ADAPTER).add_(self._base_weight(name))

    def _base_weight(self, name: str) -> Tensor:
        """On the device that merges. A GPU keeps it in the compute type if that is narrower, as a trainer does."""
        stored = self._base_weights[name]
        if self._device.type == "cpu":
            return stored
        if name in self._resident:
            return self._resident[name]
        weight = stored.to(self._device, min(stored.dtype, self._dtype, key=lambda dtype: dtype.itemsize))
        mapped.release(stored)
        if weight.nbytes <= self._spare_bytes:
            self._spare_bytes -= weight.nbytes
            self._resident[name] = weight
        return weight

    def _merged(self, path: str, layer: Any, views: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """For adapters that are not a sum, such as DoRA: peft merges them into a copy of the layer's weights."""
        placeholders = {}
        for name, parameter in layer.named_parameters(prefix=path):
            placeholders[parameter] = parameter.data
            values = views[name] if name in views else self._base_weight(stock_name(name))
            parameter.data = values.to(self._device, torch.float32, copy=True)
        layer.merge()
        layer.merged_adapters.clear()
        merged = [(name, parameter.data) for name, parameter in layer.get_base_layer().named_parameters(prefix=path)]
        for parameter, placeholder in placeholders.items():
            parameter.data = placeholder
        yield from merged

    def _fully_trained(self, flat: Tensor) -> list[tuple[str, Tensor]]:
        views = self._layout.views(flat).items()
        return [(stock_name(name), view) for name, view in views if stock_name(name) in self._base_weights]


def _side_by_side(layer: Any) -> Tensor:
    """The two factors of one of peft's layers, as `UNMERGED` describes."""
    if hasattr(layer, "parameter_name"):
        first, second = lora_factors(layer, layer.get_base_layer().is_transposed)
        return torch.cat([first.mT, second], -1)
    return torch.cat([layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight.T * layer.scaling[ADAPTER]], -1)


def encode_changes(weights: Tensor, mirror: Tensor | None, coding: Coding) -> Iterator[WeightChange]:
    """The messages that bring an engine's copy near to `weights`.

    `mirror` is kept equal to that copy, so what a codec misses goes with the next change. fp32 sends the values
    themselves, and needs no mirror. Its payloads are views, so use each before asking for the next.
    """
    for start in range(0, len(weights), _CHUNK_VALUES):
        span = slice(start, start + _CHUNK_VALUES)
        values = weights[span].cpu()
        if mirror is None:
            yield _change(start, coding, values)
        elif not torch.equal(values, mirror[span]):
            payload = values if coding == "fp32" else DENSE[coding](len(values)).encode(values - mirror[span])
            change = _change(start, coding, payload)
            apply_change(change, mirror)
            yield change
        else:
            mapped.release(mirror[span])
        mapped.release(values)


def _change(start: int, coding: Coding, payload: Tensor) -> WeightChange:
    return WeightChange(start, coding, cast(bytes, payload.view(torch.uint8).numpy().data))


def apply_change(change: WeightChange, flat: Tensor) -> None:
    """It raises `ValueError` if the change does not fit."""
    part = flat[change.start : change.start + _CHUNK_VALUES]
    codec = DENSE[change.coding](len(part))
    if not 0 < len(change.payload) == codec.num_bytes:
        raise ValueError("it sent weights of the wrong size")
    payload = torch.frombuffer(bytearray(change.payload), dtype=torch.uint8)
    mapped.reserve(part)
    if change.coding == "fp32":
        part.copy_(payload.view(torch.float32))
    else:
        codec.decode([payload]).add_to(part, [1.0])
    mapped.release(part)
