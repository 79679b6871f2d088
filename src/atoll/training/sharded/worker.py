"""One process of a sharded island: its part of the model and of the optimiser. The first process has one too."""

import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from atoll.core.device import best_seconds, free_memory, release_memory, reuse_buffers, synchronize
from atoll.core.layout import Layout
from atoll.models import source
from atoll.models.kernels import Kernels
from atoll.models.scorer import buffers_of
from atoll.models.weights import skeleton
from atoll.parallel.mesh import Mesh
from atoll.parallel.part import Part
from atoll.parallel.pieces import Piece
from atoll.parallel.pipeline.executor import Executor
from atoll.training.config import TrainConfig
from atoll.training.job import DEFAULT_MODEL
from atoll.training.optimizers import Optimizer
from atoll.training.sharded import orders
from atoll.training.sharded.world import World


def serve(world: World, own: TrainConfig) -> orders.End:
    """On every process but the first."""
    source.quiet_libraries()
    while True:
        match world.hear(0, orders.Order):
            case orders.Survey() as order:
                world.tell(0, means(world, own, order))
            case orders.Setup() as order:
                worker = Worker(world, own, order)
                world.tell(0, worker.holdings)
            case orders.Compute() as order:
                world.tell(0, worker.compute(order))
            case orders.Update() as order:
                worker.update(order)
            case orders.Take(kind):
                for _, values in worker.open(kind):
                    values.copy_(world.receive(0, len(values)))
                worker.taken(kind)
            case orders.Give(kind):
                for piece, values in worker.open(kind):
                    if piece.counted:
                        world.send(0, values)
            case end:
                return end


def means(world: World, own: TrainConfig, order: orders.Survey) -> orders.Means:
    device, speed = world.device, 1.0
    if order.times:
        square = torch.ones(size := 768 if device.type == "cpu" else 4096, size, device=device)
        speed = 1 / best_seconds(lambda: square @ square, device, repeats=10)
    sharers = len(world.neighbours) * own.islands if device.type == "cpu" else 1
    return orders.Means(free_memory(device) // sharers, speed)


class Worker:
    def __init__(self, world: World, own: TrainConfig, setup: orders.Setup) -> None:
        self._world, arrangement = world, setup.arrangement
        stops = arrangement.weight_shards, arrangement.gradient_shards
        mesh = Mesh(arrangement.degrees, world.per_machine, world.device, stops)
        kernels = Kernels(world.device, getattr(torch, setup.dtype))
        self._part = part = Part(_skeleton(own, setup), setup.lora, arrangement, mesh, kernels)
        self._executor, shards = Executor(part), part.shards
        recipe = setup.optimizer, setup.weight_decay, setup.clip
        self._optimizer = Optimizer(Layout({}), shards.weights, shards.gradients, *recipe)
        matrices = {name for unit in shards.units for name, held in unit.held.items() if len(held.whole) > 1}
        self._optimizer.matrices = [values for piece, values in part.views(shards.weights) if piece.name in matrices]
        self._flats = {"weights": shards.weights, "gradients": shards.gradients, **self._optimizer.state}
        self._counted = [values for piece, values in part.views(shards.gradients) if piece.counted]
        self.num_updates, self.buffers = self._flats.pop("num_updates"), buffers_of(part.opened.model)
        """These are whole on every process."""
        state_bytes = sum(flat.nbytes for flat in self._flats.values()) + sum(unit.num_bytes for unit in shards.units)
        self.holdings = orders.Holdings([piece for piece, _, _ in part.pieces], state_bytes)
        release_memory()
        reuse_buffers()

    def compute(self, order: orders.Compute) -> orders.Outcome:
        usage, start = self._part.mesh.usage, time.perf_counter()
        if order.compiles:
            self._part.kernels.try_compiling()
        usage.waited_s = 0.0
        loss = self._executor.run([batch.rows for batch in order.batches], order.factor)
        synchronize(self._world.device)
        seconds, squares = time.perf_counter() - start, 0.0
        if order.factor is not None and self._counted:
            squares = torch.stack([torch.dot(values, values) for values in self._counted]).sum().item()
        within = sum(usage.bytes_to[rank] for rank in self._world.neighbours)
        between = usage.bytes_to.total() - within
        usage.bytes_to.clear()
        return orders.Outcome(loss, squares, seconds, usage.waited_s, self._executor.peak, within, between)

    def update(self, order: orders.Update) -> None:
        self._part.shards.settle()
        self._optimizer.step(order.lr, order.scale, order.norm)
        self._part.shards.refresh()

    def open(self, kind: str) -> list[tuple[Piece, Tensor]]:
        """This process's values of one kind of state, to read or to write."""
        self._part.shards.settle()
        if kind == orders.INITIAL:
            return [(piece, unit.home[span]) for piece, unit, span in self._part.pieces]
        return self._part.views(self._flats[kind])

    def taken(self, kind: str) -> None:
        if kind in (orders.INITIAL, "weights"):
            for tensor in (self.num_updates, *self.buffers.values()):
                self._world.spread(tensor)
            self._part.shards.refresh()
            self._part.shards.settle()


def _skeleton(own: TrainConfig, setup: orders.Setup) -> Any:
    """The processes need share no folder. A model's own code comes from this machine's copy."""
    trusted = own.trust_remote_code
    with tempfile.TemporaryDirectory() as folder:
        for path in source.resolve(own.model or DEFAULT_MODEL, False, trusted).glob("*.py") if trusted else ():
            shutil.copy(path, folder)
        Path(folder, "config.json").write_text(setup.model_config, encoding="utf-8")
        config = source.load_config(Path(folder), trusted)
        config.tie_word_embeddings = setup.tied
        return skeleton(config, trusted)
