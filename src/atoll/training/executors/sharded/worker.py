"""One process of a sharded island: its part of the model and of the optimiser. The first process has one too."""

import math
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from atoll.config.parts import OBJECTIVES, OPTIMIZERS
from atoll.config.train import TrainConfig
from atoll.core import mapped
from atoll.core.device import best_seconds, free_memory, pick_dtype, release_memory, reuse_buffers, synchronize
from atoll.core.files import cache_dir
from atoll.core.memory_limit import keeping_under, runtime_bytes
from atoll.models import source
from atoll.models.adapter_folder import shape_folder
from atoll.models.kernels import Kernels
from atoll.models.loss_model import buffers_of
from atoll.models.token_loss import TokenTotals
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
from atoll.training.objectives.base import Objective
from atoll.training.optim.base import Optimizer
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
            case commands.ReceiveState(kind):
                for _, values in worker.open(kind):
                    values.copy_(world.receive(0, len(values)))
                worker.taken(kind)
            case commands.SendState(kind):
                for piece, values in worker.open(kind):
                    if piece.counted:
                        world.send(0, values)
            case commands.Shutdown() as shutdown:
                return shutdown
            case command:
                worker.change_state(command)


def means(world: World, own: TrainConfig, order: commands.Inspect) -> commands.RankResources:
    device = world.device
    speed = 1.0
    if order.times:
        size = 768 if device.type == "cpu" else 4096
        dtype = pick_dtype(own.dtype, device)
        square = torch.ones(size, size, dtype=dtype, device=device)
        speed = size**3 / best_seconds(lambda: square @ square, device, repeats=10)
    sharers = len(world.neighbours) * own.islands if device.type == "cpu" else 1
    free_bytes = free_memory(device) // sharers
    runtime = runtime_bytes() if own.memory else 0
    host = min(SAFETY * free_bytes, (own.memory_bytes or math.inf) - runtime)
    return commands.RankResources(
        free_bytes, MemoryBudget(runtime, host, host if device.type == "cpu" else SAFETY * free_bytes), speed
    )


class RankWorker:
    def __init__(self, world: World, own: TrainConfig, setup: commands.BuildShard) -> None:
        self._world = world
        parallel_plan = setup.parallel_plan
        stops = parallel_plan.weight_shards, parallel_plan.gradient_shards
        mesh = IslandMesh(parallel_plan.degrees, world.per_machine, world.device, stops, world.meet)
        kernels = Kernels(world.device, getattr(torch, setup.dtype))
        self._part = part = ModelShard(_skeleton(own, setup), setup.lora, parallel_plan, mesh, kernels)
        self._executor = PipelineRunner(part)
        shards = part.shards
        self.routing = part.routing
        team = part.context.team
        crosses = any(rank // world.per_machine != world.rank // world.per_machine for rank in team.ranks)
        self.context_link = measure_links(team, world.device) if crosses else None
        """Where its `cp` team lies on several machines."""
        in_file = partial(zeros, len(shards.weights), "disk", world.device, cache_dir("scratch"))
        self._make_state = in_file if setup.optimizer_state_on_disk else partial(torch.zeros_like, shards.weights)
        self._optimizers: list[FlatOptimizer] = []
        """One for each set of weights. All update `shards.weights`, which hold the active set."""
        self._parked_weights: dict[int, Tensor] = {}
        self.active_param_set = 0
        self._shapes = {name: held.whole for unit in shards.units for name, held in unit.held.items()}
        self._matrices = [values for piece, values in part.views(shards.weights) if len(self._shapes[piece.name]) > 1]
        self._counted = [values for piece, values in part.views(shards.gradients) if piece.counted]
        self.buffers = buffers_of(part.opened.model)
        """These are whole on every rank."""
        state_bytes = shards.weights.nbytes + shards.gradients.nbytes + sum(unit.num_bytes for unit in shards.units)
        pieces = [piece for piece, _, _ in part.pieces]
        self.holdings = commands.ShardContents(pieces, state_bytes, len(shards.weights))
        release_memory()
        reuse_buffers()

    @property
    def num_param_sets(self) -> int:
        return len(self._optimizers)

    @property
    def num_updates(self) -> Tensor:
        return self._optimizers[self.active_param_set].state["num_updates"]

    def compute(self, command: commands.Compute) -> commands.ComputeResult:
        start = time.perf_counter()
        if command.compiles:
            self._part.kernels.try_compiling()
        usage = self._part.mesh.usage
        usage.waited_s = 0.0
        only_counts = command.routes is not None and command.factor is None
        micro_batches = [micro_batch.decode() for micro_batch in command.micro_batches]
        objective = OBJECTIVES.make(command.objective, Objective)
        totals = TokenTotals()
        run = partial(self._executor.run, micro_batches, objective, command.factor, totals, only_counts)
        with ExitStack() as stack:
            if command.perturbation:
                stack.enter_context(self._perturbed(command.perturbation))
            if command.routes:
                stack.enter_context(self._routed(command.routes))
            loss = run_unless_dropped(self._world, len(micro_batches), run)
        if loss is None:
            return commands.ComputeResult(is_dropped=True)
        synchronize(self._world.device)
        result = commands.ComputeResult(loss, tokens=commands.EncodedTokenTotals.of(totals), peak=self._executor.peak)
        result.seconds = time.perf_counter() - start
        result.waited_s = usage.waited_s
        if command.factor is not None and self._counted:
            result.squares = torch.stack([torch.dot(values, values) for values in self._counted]).sum().item()
        result.bytes_within = sum(usage.bytes_to[rank] for rank in self._world.neighbours)
        result.bytes_between = usage.bytes_to.total() - result.bytes_within
        if not only_counts:  # Its bytes are part of the step that follows.
            usage.bytes_to.clear()
        return result

    def change_state(self, command: commands.StateCommand) -> None:
        shards = self._part.shards
        match command:
            case commands.AddParams(optimizer):
                self._add_params(OPTIMIZERS.make(optimizer, Optimizer))  # type: ignore[type-abstract]
            case commands.SelectParams(index):
                with self._changing_weights():
                    mapped.copy(self._parked_weights[self.active_param_set], shards.weights)
                    mapped.copy(shards.weights, self._parked_weights[index])
                self.active_param_set = index
            case commands.ClearGradients():
                shards.gradients.zero_()
            case commands.ApplyUpdate(lr, scale, norm):
                with self._changing_weights():
                    self._optimizers[self.active_param_set].step(lr, scale, norm)
            case commands.Perturb(perturbations):
                self._perturb(perturbations)

    def _add_params(self, optimizer: Optimizer) -> None:
        shards = self._part.shards
        flat = FlatOptimizer(optimizer, shards.weights, shards.gradients, self._matrices, self._make_state)
        self._optimizers.append(flat)
        for index in range(self.num_param_sets) if self.num_param_sets > 1 else ():
            if index not in self._parked_weights:
                self._parked_weights[index] = self._make_state()
                mapped.copy(self._parked_weights[index], shards.weights)

    @contextmanager
    def _changing_weights(self) -> Iterator[None]:
        self._part.shards.settle()
        yield
        self._part.shards.refresh()

    def _perturb(self, perturbations: Sequence[Perturbation]) -> None:
        with self._changing_weights():
            for perturbation in perturbations:
                direction = Direction(perturbation.key, self._world.device)
                if perturbation.shrink != 1 and self._matrices:
                    torch._foreach_mul_(self._matrices, perturbation.shrink)
                for piece, values in self._part.views(self._part.shards.weights):
                    noise = piece.made(self._shapes[piece.name], partial(direction.values, piece.name))
                    values.add_(noise, alpha=perturbation.scale)

    @contextmanager
    def _routed(self, routes: commands.RouterInputs) -> Iterator[None]:
        part = self._part
        routing = self.routing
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
    def _perturbed(self, perturbation: Perturbation) -> Iterator[None]:
        """The gradients' memory keeps the weights meanwhile. Subtracting the noise would change their last bits."""
        shards = self._part.shards
        shards.gradients.copy_(shards.weights)
        self._perturb([perturbation])
        yield
        with self._changing_weights():
            shards.weights.copy_(shards.gradients)

    def open(self, kind: str) -> Iterator[tuple[ShardPiece, Tensor]]:
        """This rank's values of one kind of state, to read or to write, each until the next is asked for."""
        self._part.shards.settle()
        initial = ((piece, unit.home[span]) for piece, unit, span in self._part.pieces)
        for piece, values in initial if kind == commands.INITIAL else self._part.views(self._flat(kind)):
            yield piece, values
            mapped.release(values)

    def taken(self, kind: str) -> None:
        """The values of that kind have been written."""
        if kind not in (commands.INITIAL, "gradients"):
            self._world.spread(self.num_updates)
        if kind in (commands.INITIAL, "weights"):
            for buffer in self.buffers.values():
                self._world.spread(buffer)
            self._part.shards.refresh()
            self._part.shards.settle()

    def _flat(self, kind: str) -> Tensor:
        shards = self._part.shards
        state = self._optimizers[self.active_param_set].state
        return {"weights": shards.weights, "gradients": shards.gradients, **state}[kind]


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
