"""Divides a model into the units that a pool's stages hold and move: its ends, and each of its blocks.

Unit 0 has the embedding, the head and all else outside the blocks, and unit i + 1 is block i. So a stage is a range of
units, and the first stage is the one that starts at 0.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from atoll.core.flat_index import FlatIndex
from atoll.models.loss_model import buffers_of
from atoll.models.transforms import blocks
from atoll.parallel.offload.units import OffloadUnits
from atoll.parallel.pool.placement import Stage
from atoll.training.optim.base import Optimizer
from atoll.training.optim.matrices import state_layouts, whole_matrix_shapes

ENDS = 0
NUM_UPDATES = "num_updates"

StateTensors = dict[str, dict[str, Tensor]]
"""By group and name, as in a checkpoint."""


class StateEntry(NamedTuple):
    """One tensor of a checkpoint."""

    group: str
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def num_bytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


@dataclass(frozen=True)
class ModelUnit:
    trained: dict[str, nn.Parameter]
    frozen: dict[str, nn.Parameter]
    """Both are on the meta device, in the order in which they must lie in memory."""
    buffers: list[str]
    state: list[StateEntry]
    """What a checkpoint holds of it."""

    @property
    def state_bytes(self) -> int:
        return sum(entry.num_bytes for entry in self.state)

    def is_in(self, tensors: Mapping[str, Mapping[str, Tensor]]) -> bool:
        return all(entry.name in tensors.get(entry.group, {}) for entry in self.state)


def units_of_stage(stage: Stage, is_first: bool) -> range:
    return range(ENDS if is_first else stage.blocks.start + 1, stage.blocks.stop + 1)


def blocks_of_units(units: range) -> range:
    return range(max(units.start - 1, 0), max(units.stop - 1, 0))


def model_units(model: Any, optimizer: Optimizer) -> list[ModelUnit]:
    """Of a fused meta model. Raises `NotImplementedError` if its blocks cannot lie on different machines."""
    offload_units = OffloadUnits(model)
    parameters = offload_units.parameters
    buffers = buffers_of(model)
    hidden = whole_matrix_shapes(optimizer, model)

    def make_unit(parameter_names: Iterable[str], buffer_names: Iterable[str]) -> ModelUnit:
        templates = {name: nn.Parameter(parameters[name].detach(), requires_grad=False) for name in parameter_names}
        trained = {name: template for name, template in templates.items() if parameters[name].requires_grad}
        frozen = {name: template for name, template in templates.items() if name not in trained}
        layout = FlatIndex({name: tuple(parameter.shape) for name, parameter in trained.items()})
        own_buffers = list(buffer_names)
        state = [StateEntry("weights", name, shape, torch.float32) for name, shape in layout.shapes.items()]
        state += [StateEntry("weights", name, tuple(buffers[name].shape), buffers[name].dtype) for name in own_buffers]
        for kind, of_kind in state_layouts(optimizer, layout, hidden).items():
            for name, shape in of_kind.shapes.items():
                state.append(StateEntry("optimizer", f"{kind}/{name}", shape, optimizer.state_dtype))
        state.append(StateEntry("optimizer", NUM_UPDATES, (), torch.float32))
        return ModelUnit(trained, frozen, own_buffers, state)

    block_units = []
    for block, offload_unit in zip(blocks(model), offload_units.blocks, strict=True):
        names = [span.name for span in offload_unit.spans]
        if set(block.parameters()).intersection(parameters.values()) != {parameters[name] for name in names}:
            raise NotImplementedError("its blocks share weights")
        own_buffers = set(block.buffers())
        block_units.append(make_unit(names, [name for name, buffer in buffers.items() if buffer in own_buffers]))
    in_blocks = {name for unit in block_units for name in (*unit.trained, *unit.frozen, *unit.buffers)}
    ends = make_unit(
        [name for name in parameters if name not in in_blocks], [name for name in buffers if name not in in_blocks]
    )
    return [ends, *block_units]
