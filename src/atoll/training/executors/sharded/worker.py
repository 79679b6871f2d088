"""One process of a sharded island: its part of the model and of the optimiser. The first process has one too."""

import math
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from atoll.config.train import TrainConfig
from atoll.core import mapped
from atoll.core.device import best_seconds, free_memory, pick_dtype, release_memory, reuse_buffers, synchronize
from atoll.core.files import cache_dir
from atoll.core.flat_index import FlatIndex
from atoll.core.memory_limit import keeping_under, runtime_bytes
from atoll.models import source
from atoll.models.adapter_folder import shape_folder
from atoll.models.kernels import Kernels
from atoll.models.loss_model import buffers_of
from atoll.models.weights import skeleton
from atoll.parallel.mesh import IslandMesh
from atoll.parallel.model_shard import ModelShard
from atoll.parallel.offload.weights import zeros
from atoll.parallel.pipeline.runner import PipelineRunner
from atoll.parallel.shard_index import ShardPiece
from atoll.parallel.transfer_cost import measure_links
from atoll.training.executors.perturbation import Direction, Perturbation
from atoll.training.executors.sharded import commands
from atoll.training.executors.sharded.early_stop import run_unless_dropped
from atoll.training.executors.sharded.world import World
from atoll.training.job import DEFAULT_MODEL
from atoll.training.memory.sizing import SAFETY, MemoryBudget
from atoll.training.optim.flat import FlatOptimizer


def serve(world: World, own: TrainConfig) -> commands.Shutdown:
    """On every process but the first."""
    source.quiet_libraries()
    with keeping_under(own.memory_bytes):
        return _obey(world, own)


def _obey(world: World, own: TrainConfig) -> commands.Shutdown:
    while True:
        match world.hear(0, commands.Command):
            case commands.Inspect() as order:
                world.tell(0, means(world, own, order))
            case commands.BuildShard() as order:
                worker = RankWorker(world, own, order)
                world.tell(0, worker.holdings)
            case commands.Compute() as order:
                world.tell(0, worker.compute(order))
            case commands.ApplyUpdate() as order:
                worker.update(order)
            case commands.Perturb(moves):
                worker.move(moves)
            case commands.ReceiveState(kind):
                for _, values in worker.open(kind):
                    values.copy_(world.receive(0, len(values)))
                worker.taken(kind)
            case commands.SendState(kind):
                for piece, values in worker.open(kind):
                    if piece.counted:
                        world.send(0, values)
            case end:
                return end


def means(world: World, own: TrainConfig, order: commands.Inspect) -> commands.RankResources:
    device, speed = world.device, 1.0
    if order.times:
        size, dtype = 768 if device.type == "cpu" else 4096, pick_dtype(own.dtype, device)
        square = torch.ones(size, size, dtype=dtype, device=device)
        speed = size**3 / best_seconds(lambda: square @ square, device, repeats=10)
    sharers = len(world.neighbours) * own.islands if device.type == "cpu" else 1
    free_bytes, runtime = free_memory(device) // sharers, runtime_bytes() if own.memory else 0
    host = min(SAFETY * free_bytes, (own.memory_bytes or math.inf) - runtime)
    return commands.RankResources(
        free_bytes, MemoryBudget(runtime, host, host if device.type == "cpu" else SAFETY * free_bytes), speed
    )


class RankWorker:
    def __init__(self, world: World, own: TrainConfig, setup: commands.BuildShard) -> None:
        self._world, parallel_plan = world, setup.parallel_plan
        stops = parallel_plan.weight_shards, parallel_plan.gradient_shards
        mesh = IslandMesh(parallel_plan.degrees, world.per_machine, world.device, stops, world.meet)
        kernels = Kernels(world.device, getattr(torch, setup.dtype))
        self._part = part = ModelShard(_skeleton(own, setup), setup.lora, parallel_plan, mesh, kernels)
        self._executor, shards = PipelineRunner(part), part.shards
        self.routing, team = part.routing, part.context.team
        crosses = any(rank // world.per_machine != world.rank // world.per_machine for rank in team.ranks)
        self.context_link = measure_links(team, world.device) if crosses else None
        """Where its `cp` team lies on several machines."""
        recipe = setup.optimizer, setup.weight_decay, setup.clip
        in_file = partial(zeros, len(shards.weights), "disk", world.device, cache_dir("scratch"))
        self._optimizer = FlatOptimizer(
            FlatIndex({}), shards.weights, shards.gradients, *recipe, in_file if setup.moments_on_disk else None
        )
        self._shapes = {name: held.whole for unit in shards.units for name, held in unit.held.items()}
        matrices = {name for name, shape in self._shapes.items() if len(shape) > 1}
        self._optimizer.matrices = [values for piece, values in part.views(shards.weights) if piece.name in matrices]
        self._flats = {"weights": shards.weights, "gradients": shards.gradients, **self._optimizer.state}
        self._counted = [values for piece, values in part.views(shards.gradients) if piece.counted]
        self.num_updates, self.buffers = self._flats.pop("num_updates"), buffers_of(part.opened.model)
        """These are whole on every process."""
        state_bytes = sum(flat.nbytes for flat in self._flats.values() if not mapped.is_mapped(flat))
        state_bytes += sum(unit.num_bytes for unit in shards.units)
        self.holdings = commands.ShardContents([piece for piece, _, _ in part.pieces], state_bytes)
        release_memory()
        reuse_buffers()

    def compute(self, order: commands.Compute) -> commands.ComputeResult:
        usage, start = self._part.mesh.usage, time.perf_counter()
        if order.compiles:
            self._part.kernels.try_compiling()
        usage.waited_s, surveys = 0.0, order.routes is not None and order.factor is None
        with self._moved(order.move) if order.move else self._routed(order.routes) if order.routes else nullcontext():
            loss = run_unless_dropped(
                self._world,
                len(order.batches),
                partial(self._executor.run, [batch.rows for batch in order.batches], order.factor, surveys),
            )
        if loss is None:
            return commands.ComputeResult(0.0, 0.0, 0.0, 0.0, 0, 0, 0, is_dropped=True)
        synchronize(self._world.device)
        seconds, squares = time.perf_counter() - start, 0.0
        if order.factor is not None and self._counted:
            squares = torch.stack([torch.dot(values, values) for values in self._counted]).sum().item()
        within = sum(usage.bytes_to[rank] for rank in self._world.neighbours)
        between = usage.bytes_to.total() - within
        if not surveys:  # Its bytes are part of the step that follows.
            usage.bytes_to.clear()
        return commands.ComputeResult(loss, squares, seconds, usage.waited_s, self._executor.peak, within, between)

    def update(self, order: commands.ApplyUpdate) -> None:
        self._part.shards.settle()
        self._optimizer.step(order.lr, order.scale, order.norm)
        self._part.shards.refresh()

    def move(self, moves: Sequence[Perturbation]) -> None:
        shards = self._part.shards
        shards.settle()
        for move in moves:
            direction = Direction(move.key, self._world.device)
            if move.shrink != 1 and self._optimizer.matrices:
                torch._foreach_mul_(self._optimizer.matrices, move.shrink)
            for piece, values in self._part.views(shards.weights):
                noise = piece.made(self._shapes[piece.name], partial(direction.values, piece.name))
                values.add_(noise, alpha=move.scale)
        shards.refresh()

    @contextmanager
    def _routed(self, routes: commands.RouterInputs) -> Iterator[None]:
        part, routing = self._part, self.routing
        assert routing
        for index, mixture in part.mixtures.items():
            mixture.copies.hot = routes.hot.get(index, ())
        routing.start(routes.weight, None if routes.totals is None else torch.tensor(routes.totals))
        yield
        routing.settle()
        for mixture in () if routes.keeps_copies else part.mixtures.values():
            mixture.copies.hot = ()
            mixture.copies.drop()

    @contextmanager
    def _moved(self, move: Perturbation) -> Iterator[None]:
        """The gradients' memory keeps the weights meanwhile. A move back would not restore their last bits."""
        shards = self._part.shards
        shards.gradients.copy_(shards.weights)
        self.move([move])
        yield
        shards.settle()
        shards.weights.copy_(shards.gradients)
        shards.refresh()

    def open(self, kind: str) -> Iterator[tuple[ShardPiece, Tensor]]:
        """This process's values of one kind of state, to read or to write, each until the next is asked for."""
        self._part.shards.settle()
        initial = ((piece, unit.home[span]) for piece, unit, span in self._part.pieces)
        for piece, values in initial if kind == commands.INITIAL else self._part.views(self._flats[kind]):
            yield piece, values
            mapped.release(values)

    def taken(self, kind: str) -> None:
        if kind in (commands.INITIAL, "weights"):
            for tensor in (self.num_updates, *self.buffers.values()):
                self._world.spread(tensor)
            self._part.shards.refresh()
            self._part.shards.settle()


def _skeleton(own: TrainConfig, setup: commands.BuildShard) -> Any:
    """The processes need share no folder. A model's own code comes from this machine's copy."""
    trusted = own.trust_remote_code
    with tempfile.TemporaryDirectory() as folder:
        for path in shape_folder(own.model or DEFAULT_MODEL, own.base, trusted).glob("*.py") if trusted else ():
            shutil.copy(path, folder)
        Path(folder, "config.json").write_text(setup.model_config, encoding="utf-8")
        config = source.load_config(Path(folder), trusted)
        config.tie_word_embeddings = setup.tied
        model = skeleton(config, trusted)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in setup.frozen)
    return model
