"""A sharded island's weights as the rest of atoll sees them: full flat tensors in files, filled when they are read.

So checkpoints and the messages between islands do not depend on the layout.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from atoll.config.parts import PartSpec
from atoll.core import mapped
from atoll.core.flat_index import FlatIndex
from atoll.sync.base import Replica
from atoll.training.executors.base import ParamStore, UpdateStats
from atoll.training.executors.perturbation import Perturbation
from atoll.training.executors.sharded import commands
from atoll.training.executors.sharded.worker import RankWorker
from atoll.training.executors.sharded.world import World
from atoll.training.optim.base import Optimizer
from atoll.training.optim.flat import norm
from atoll.training.optim.matrices import state_layouts, whole_matrix_shapes


class ShardAccess:
    """On rank 0: scatters full tensors to the ranks' shards and gathers them again, and holds the full gradient."""

    def __init__(
        self,
        world: World,
        worker: RankWorker,
        contents: Sequence[commands.ShardContents],
        model: nn.Module,
        layout: FlatIndex,
        folder: Path,
        has_gradients: bool,
    ) -> None:
        """`model` is the whole model, on the meta device.

        Only an island that may exchange them `has_gradients` on rank 0. They then move at every step.
        """
        self._world = world
        self.worker = worker
        self._contents = contents
        self._model = model
        self.layout = layout
        self._folder = folder
        self.has_gradients = has_gradients
        self.gradients = self.new_flat(layout) if has_gradients else torch.zeros(1).expand(layout.size)
        self.grad_norm = 0.0
        """Of the gradient that the shards hold."""

    def new_flat(self, layout: FlatIndex, dtype: torch.dtype = torch.float32) -> Tensor:
        return mapped.scratch(layout.size, dtype, self._folder)

    def add_params(self, optimizer: Optimizer) -> dict[str, FlatIndex]:
        """Give the ranks another set of weights. Returns the layout of each kind of its optimizer state."""
        all_shapes = whole_matrix_shapes(optimizer, self._model)
        shapes = {name: shape for name, shape in all_shapes.items() if name in self.layout.shapes}
        slices = [[each for each in contents.slices if each.name in shapes] for contents in self._contents]
        self.on_all_ranks(commands.AddParams(PartSpec.of(optimizer), shapes, slices))
        return state_layouts(optimizer, self.layout, shapes)

    def renew_gradients(self) -> None:
        self.gradients.data = self.new_flat(self.layout)

    def on_all_ranks(self, command: commands.StateCommand) -> None:
        with self._world.running_command():
            self._world.broadcast_message(command)
            self.worker.change_state(command)

    def scatter(self, kind: str, full_tensors: Mapping[str, Tensor]) -> None:
        world = self._world
        with world.running_command():
            world.broadcast_message(commands.ReceiveState(kind))
            for shard_slice, values in self.worker.state_slices(kind):
                values.copy_(shard_slice.read(full_tensors[shard_slice.name]))
            for rank in world.others:
                for shard_slice in self._contents[rank].slices:
                    if kind == commands.INITIAL or shard_slice.name in full_tensors:
                        world.send(rank, shard_slice.read(full_tensors[shard_slice.name]))
            self.worker.finish_receiving(kind)

    def gather(self, kind: str, full_tensors: Mapping[str, Tensor]) -> None:
        world = self._world
        with world.running_command():
            world.broadcast_message(commands.SendState(kind))
            for shard_slice, values in self.worker.state_slices(kind):
                if shard_slice.is_primary:
                    shard_slice.write(full_tensors[shard_slice.name], values.cpu())
            for rank in world.others:
                for shard_slice in self._contents[rank].slices:
                    if shard_slice.name in full_tensors and shard_slice.is_primary:
                        values = world.receive(rank, shard_slice.stop - shard_slice.start)
                        shard_slice.write(full_tensors[shard_slice.name], values)


class ShardedParams(ParamStore):
    def __init__(self, shards: ShardAccess, optimizer: Optimizer, is_exchanged: bool) -> None:
        self._shards = shards
        self._index = shards.worker.num_param_sets
        self.state_layouts = shards.add_params(optimizer)
        self.is_exchanged = is_exchanged and shards.has_gradients
        """Whether its updates take the gradient from rank 0."""
        self._layouts = {"weights": shards.layout, **self.state_layouts}
        state = {kind: shards.new_flat(layout, optimizer.state_dtype) for kind, layout in self.state_layouts.items()}
        self._flats = {"weights": shards.new_flat(shards.layout), **state}
        self._num_updates = torch.zeros(())
        state["num_updates"] = self._num_updates
        self.replica = Replica(
            shards.layout, self._flats["weights"], shards.gradients, state, shards.renew_gradients, self._refresh
        )
        self._versions = {kind: flat._version for kind, flat in self._flats.items()}
        """A tensor's version counter tells whether it has been written to."""
        self._stale = set(self._flats)

    def activate(self) -> None:
        """Make these the ranks' weights, with whatever has been written to `replica`, such as a checkpoint."""
        shards = self._shards
        if shards.worker.active_param_set != self._index:
            shards.on_all_ranks(commands.SelectParams(self._index))
        for kind, flat in self._flats.items():
            if flat._version != self._versions[kind]:
                shards.worker.num_updates.copy_(self._num_updates)
                shards.scatter(kind, self._layouts[kind].views(flat))
                self._versions[kind] = flat._version
                self._stale.discard(kind)

    def step(self, step: int, lr: float, scale: float) -> UpdateStats:
        shards = self._shards
        if self.is_exchanged:
            shards.grad_norm = norm(shards.gradients)
        self.update(lr, scale, shards.grad_norm)
        return UpdateStats(scale * shards.grad_norm)

    def update(self, lr: float, scale: float, grad_norm: float) -> None:
        """`grad_norm` is what clipping takes for the norm of the gradient, before `scale`."""
        shards = self._shards
        self.activate()
        if self.is_exchanged:
            shards.scatter("gradients", shards.layout.views(shards.gradients))
        self._change(commands.ApplyUpdate(lr, scale, grad_norm))

    def perturb(self, perturbations: Sequence[Perturbation]) -> None:
        self.activate()
        self._change(commands.Perturb(list(perturbations)))

    def _change(self, command: commands.StateCommand) -> None:
        self._shards.on_all_ranks(command)
        self._stale = set(self._flats)
        self._num_updates.copy_(self._shards.worker.num_updates)

    def _refresh(self, with_optimizer_state: bool) -> None:
        wanted = [kind for kind in self._flats if with_optimizer_state or kind == "weights"]
        if not self._stale.intersection(wanted):
            return
        self.activate()
        for kind in wanted:
            if kind in self._stale:
                self._shards.gather(kind, self._layouts[kind].views(self._flats[kind]))
                self._versions[kind] = self._flats[kind]._version
                self._stale.remove(kind)
