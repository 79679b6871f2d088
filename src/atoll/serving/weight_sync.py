"""A trainer's weights on their way to an engine. Both sides hold the trained tensors as one flat fp32 tensor."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from atoll.codecs.dense import DENSE
from atoll.core.flat_index import FlatIndex
from atoll.models.token_rows import row_sources
from atoll.models.transforms import ADAPTER, is_plain_lora_layer, stock_name
from atoll.models.weights import fill_placeholders
from atoll.serving.messages import Coding, FollowTrainer, WeightChange

_CHUNK = 1 << 18
"""Values in a message. A request waits for at most one."""


class TrainedWeights:
    def __init__(
        self, follow: FollowTrainer, files: Mapping[str, Tensor], make_skeleton: Callable[[], nn.Module]
    ) -> None:
        """`files` are the weights that the training began with, by their stock names."""
        self.follow = follow
        self._layout = FlatIndex(follow.shapes)
        self._files = files
        self._adapted: dict[str, Any] = {}
        self._rows: dict[str, tuple[str, list[int]]] = {}
        if follow.lora:
            # peft knows how each kind of layer turns its adapter into a change of weights.
            fill_placeholders(model := follow.lora(make_skeleton()), torch.device("cpu"))
            self._adapted = {path: layer for path, layer in model.named_modules() if "base_layer" in layer._modules}
            self._rows = {name: source for name, source in row_sources(model).items() if name in follow.shapes}

    def origin(self) -> Tensor:
        """What the first changes are added to. Adapters start from nothing."""
        flat = torch.zeros(self._layout.size)
        for name, view in self._direct(flat):
            view.copy_(self._files[name])
        return flat

    def stock(self, flat: Tensor) -> Iterator[tuple[str, Tensor]]:
        """The weights that differ from the files'. Adapters are merged, so they cost a pass nothing."""
        yield from self._direct(flat)
        views = self._layout.views(flat)
        for name, (matrix, ids) in self._rows.items():
            yield matrix, self._files[matrix].float().index_copy(0, torch.tensor(ids), views[name].cpu())
        for path, layer in self._adapted.items():
            if not is_plain_lora_layer(layer, with_dropout=True):
                yield from self._merged(path, layer, views)
                continue
            for side in ("lora_A", "lora_B"):
                getattr(layer, side)[ADAPTER].weight = nn.Parameter(views[f"{path}.{side}.{ADAPTER}.weight"], False)
            name = f"{path.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}"
            change = layer.get_delta_weight(ADAPTER)
            yield name, change.add_(self._files[name].to(change.device))

    def _merged(self, path: str, layer: Any, views: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """For adapters that are not a sum, such as DoRA: peft merges them into a copy of the layer's weights."""
        placeholders = {}
        for name, parameter in layer.named_parameters(prefix=path):
            placeholders[parameter] = parameter.data
            values = views[name] if name in views else self._files[stock_name(name)]
            parameter.data = values.to("cpu", torch.float32, copy=True)
        layer.merge()
        layer.merged_adapters.clear()
        merged = [(name, parameter.data) for name, parameter in layer.get_base_layer().named_parameters(prefix=path)]
        for parameter, placeholder in placeholders.items():
            parameter.data = placeholder
        yield from merged

    def _direct(self, flat: Tensor) -> list[tuple[str, Tensor]]:
        views = self._layout.views(flat).items()
        return [(stock_name(name), view) for name, view in views if stock_name(name) in self._files]


def changes(weights: Tensor, theirs: Tensor | None, coding: Coding) -> Iterator[WeightChange]:
    """They bring a replica near to `weights`. `theirs` mirrors it, so what a codec misses goes with the next.

    fp32 gives the values themselves, and needs no mirror. Use such a change before `weights` move on.
    """
    for start in range(0, len(weights), _CHUNK):
        values = weights[start : start + _CHUNK].cpu()
        if theirs is not None and torch.equal(values, held := theirs[start : start + _CHUNK]):
            continue
        payload = values if coding == "fp32" else DENSE[coding](len(values)).encode(values - held)
        change = WeightChange(start, coding, cast(bytes, payload.view(torch.uint8).numpy().data))
        if theirs is not None:
            apply(change, theirs)
        yield change


def apply(change: WeightChange, flat: Tensor) -> None:
    """It raises `ValueError` if the change does not fit."""
    part = flat[change.start : change.start + _CHUNK]
    codec = DENSE[change.coding](len(part))
    if not 0 < len(change.payload) == codec.num_bytes:
        raise ValueError("it sent weights of the wrong size")
    payload = torch.frombuffer(bytearray(change.payload), dtype=torch.uint8)
    if change.coding == "fp32":
        part.copy_(payload.view(torch.float32))
    else:
        codec.decode([payload]).add_to(part, [1.0])
