"""One rank of a sharded island: its shard of the model and of the optimizer state. Rank 0 has a worker too."""

import math
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from atoll.config.parts import OBJECTIVES, OPTIMIZERS, PartSpec
from atoll.config.train import TrainConfig
from atoll.core import mapped
from atoll.core.device import free_memory, matmul_flops_per_s, pick_dtype, release_memory, reuse_buffers, synchronize
from atoll.core.files import cache_dir
from atoll.core.memory_limit import enforce_memory_limit, runtime_bytes
from atoll.kernels.quantized.block_types import block_type_named
from atoll.kernels.select import select_training_backend
from atoll.models.adapters.folder import shape_folder
from atoll.models.loading import source
from atoll.models.loading.block_types import quantize_meta_model
from atoll.models.loading.weights import make_meta_model
from atoll.models.loss_model import buffers_of
from atoll.models.token_loss import TokenTotals
from atoll.parallel.group import RankGroup
from atoll.parallel.mesh import LAYOUT_DIMS, IslandMesh
from atoll.parallel.model_shard import ModelShard
from atoll.parallel.offload.weights import Tier, zeros
from atoll.parallel.pipeline.runner import PipelineRunner
from atoll.parallel.shard_index import ShardSlice
from atoll.parallel.transfer_cost import measure_links
from atoll.training.executors.perturbation import Direction, Perturbation
from atoll.training.executors.sharded import commands
from atoll.training.executors.sharded.early_stop import run_unless_dropped
from atoll.training.executors.sharded.matrix_optimizer import ShardedMatrixOptimizer
from atoll.training.executors.sharded.stage_passes import StagePasses
from atoll.training.executors.sharded.world import World
from atoll.training.job import DEFAULT_MODEL
from atoll.training.memory.sizing import USABLE_MEMORY_SHARE, MemoryBudget
from atoll.training.objectives.base import Objective
from atoll.training.optim.base import MatrixOptimizer, Optimizer
from atoll.training.optim.flat import FlatOptimizer, squared_norm_of_parts


def run_worker(world: World, config: TrainConfig) -> commands.Shutdown:
    """Run rank 0's commands until it shuts the island down. Every other rank calls it."""
    source.quiet_libraries()
    with enforce_memory_limit(config.memory_bytes):
        return _run_commands(world, config)


def _run_commands(world: World, config: TrainConfig) -> commands.Shutdown:
    worker = None
    while True:
        match world.receive_message(0, commands.Command):
            case commands.Inspect() as command:
                world.send_message(0, inspect_rank(world, config, command))
            case commands.BuildShard() as command:
                worker = None  # In a pool, an earlier stage's shard must go first.
                release_memory()
                worker = RankWorker(world, config, command)
                world.send_message(0, worker.contents)
            case commands.Shutdown() as shutdown:
                return shutdown
            case command:
                assert worker
                _run_on_shard(world, worker, command)


def _run_on_shard(world: World, worker: "RankWorker", command: Any) -> None:
    match command:
        case commands.Compute():
            world.send_message(0, worker.compute(command))
        case commands.BeginPass() | commands.ContinuePass():
            worker.stage_passes.run(command)
        case commands.ReceiveState(kind):
            for shard_slice, values in worker.state_slices(kind):
                values.copy_(world.receive(0, len(values), shard_slice.dtype))
            worker.finish_receiving(kind)
        case commands.SendState(kind):
            for shard_slice, values in worker.state_slices(kind):
                if shard_slice.is_primary:
                    world.send(0, values.to(shard_slice.dtype))
        case _:
            worker.change_state(command)


def inspect_rank(world: World, config: TrainConfig, command: commands.Inspect) -> commands.RankResources:
    device = world.device
    speed = matmul_flops_per_s(device, pick_dtype(config.dtype, device)) / 2 if command.measures_speed else 1.0
    num_sharing = len(world.same_machine_ranks) * config.islands if device.type == "cpu" else 1
    free_bytes = free_memory(device) // num_sharing
    runtime = runtime_bytes() if config.memory else 0
    host_budget = min(USABLE_MEMORY_SHARE * free_bytes, (config.memory_bytes or math.inf) - runtime)
    device_budget = host_budget if device.type == "cpu" else USABLE_MEMORY_SHARE * free_bytes
    return commands.RankResources(free_bytes, MemoryBudget(runtime, host_budget, device_budget), speed)


class RankWorker:
    def __init__(self, world: World, config: TrainConfig, command: commands.BuildShard) -> None:
        self._world = world
        self._objectives: dict[str, Objective] = {}
        plan = command.plan
        shard_counts = (plan.weight_shards, plan.gradient_shards)
        mesh = IslandMesh(plan.degrees, world.per_machine, world.device, shard_counts, world.meet)
        backend = select_training_backend(world.device, getattr(torch, command.dtype), config.kernels)
        shard = ModelShard(_meta_model(config, command), command.lora, plan, mesh, backend)
        fsdp = shard.fsdp
        self._shard = shard
        self._runner = PipelineRunner(shard)
        self.routing = shard.routing
        self.buffers = buffers_of(shard.staged.model)
        """These are whole on every rank."""

        cp_group = shard.context_packer.group
        cp_machines = {rank // world.per_machine for rank in cp_group.ranks}
        self.cp_link = measure_links(cp_group, world.device) if len(cp_machines) > 1 else None
        """The cost of a transfer, if this rank's `cp` group lies on several machines."""

        self._state_tier: Tier = "disk" if command.optimizer_state_on_disk else "device"
        self._optimizers: list[FlatOptimizer] = []
        """One for each set of weights. All update `fsdp.weights`, which hold the active set."""
        self._parked_weights: dict[int, Tensor] = {}
        self._starting_weights = fsdp.weights
        self.active_param_set = 0

        self._full_shapes = {name: param.full_shape for unit in fsdp.units for name, param in unit.params.items()}
        self._matrices = [values for each, values in shard.views(fsdp.weights) if len(self._full_shapes[each.name]) > 1]
        self._primary_gradients = [values for each, values in shard.views(fsdp.gradients) if each.is_primary]
        state_bytes = fsdp.weights.nbytes + fsdp.gradients.nbytes + sum(unit.num_bytes for unit in fsdp.units)
        self.contents = commands.ShardContents([each for each, _, _ in shard.slices], state_bytes, len(fsdp.weights))
        release_memory()
        reuse_buffers()

    @property
    def num_param_sets(self) -> int:
        return len(self._optimizers)

    @property
    def num_updates(self) -> Tensor:
        return self._optimizers[self.active_param_set].state["num_updates"]

    @cached_property
    def stage_passes(self) -> StagePasses:
        return StagePasses(self._world, self._shard, self._objective_of, self._with_starting_weights)

    @contextmanager
    def _with_starting_weights(self) -> Iterator[None]:
        """Unlike `UseStartingWeights` it keeps the gradient, since a pool's stage may be in the middle of a step."""
        fsdp = self._shard.fsdp
        with self._changing_weights():
            trained = mapped.MmapAllocator(cache_dir("scratch")).put(fsdp.weights)
            mapped.copy(fsdp.weights, self._starting_weights)
        yield
        with self._changing_weights():
            mapped.copy(fsdp.weights, trained)

    def _objective_of(self, spec: PartSpec) -> Objective:
        """An objective is made once, since it may load something large, such as a teacher's output layer."""
        key = repr(spec)
        if key not in self._objectives:
            self._objectives[key] = OBJECTIVES.make(spec, Objective)
        return self._objectives[key]

    def compute(self, command: commands.Compute) -> commands.ComputeResult:
        start = time.perf_counter()
        if command.compiles:
            self._shard.backend.try_compiling()
        stats = self._shard.mesh.stats
        stats.waited_s = 0.0
        routes_only = command.router_inputs is not None and command.factor is None
        micro_batches = [micro_batch.decode() for micro_batch in command.micro_batches]
        objective = self._objective_of(command.objective)
        totals = TokenTotals()
        run = partial(self._runner.run, micro_batches, objective, command.factor, totals, routes_only)
        with ExitStack() as stack:
            if command.perturbation:
                stack.enter_context(self._perturbed(command.perturbation))
            if command.router_inputs:
                stack.enter_context(self._routed(command.router_inputs))
            loss = run_unless_dropped(self._world, len(micro_batches), run)
        if loss is None:
            return commands.ComputeResult(is_dropped=True)
        if command.loss_scale:
            self._shard.fsdp.gradients.div_(command.loss_scale)
        synchronize(self._world.device)
        result = commands.ComputeResult(loss, tokens=commands.EncodedTokenTotals.of(totals))
        result.peak_activations = self._runner.peak_activations
        result.seconds = time.perf_counter() - start
        result.waited_s = stats.waited_s
        if command.factor is not None and self._primary_gradients:
            result.grad_norm_squared = squared_norm_of_parts(self._primary_gradients)
        result.bytes_within_machine = sum(stats.bytes_to[rank] for rank in self._world.same_machine_ranks)
        result.bytes_between_machines = stats.bytes_to.total() - result.bytes_within_machine
        if not routes_only:  # Its bytes are part of the step that follows.
            stats.bytes_to.clear()
        return result

    def change_state(self, command: commands.StateCommand) -> None:
        fsdp = self._shard.fsdp
        match command:
            case commands.AddParams():
                self._add_params(command)
            case commands.SelectParams(index):
                with self._changing_weights():
                    mapped.copy(self._parked_weights[self.active_param_set], fsdp.weights)
                    mapped.copy(fsdp.weights, self._parked_weights[index])
                self.active_param_set = index
            case commands.KeepStartingWeights():
                self._starting_weights = mapped.MmapAllocator(cache_dir("scratch")).put(fsdp.weights)
            case commands.UseStartingWeights(is_on):
                with self._changing_weights():
                    if is_on:
                        fsdp.gradients.copy_(fsdp.weights)
                    mapped.copy(fsdp.weights, self._starting_weights if is_on else fsdp.gradients)
            case commands.ClearGradients():
                fsdp.gradients.zero_()
            case commands.ReduceGradients():
                fsdp.reduce_all()
            case commands.ApplyUpdate(lr, scale, norm):
                with self._changing_weights():
                    self._optimizers[self.active_param_set].step(lr, scale, norm)
            case commands.Perturb(perturbations):
                self._perturb(perturbations)

    def _add_params(self, command: commands.AddParams) -> None:
        fsdp = self._shard.fsdp
        self._optimizers.append(self._make_optimizer(command))
        if self.num_param_sets == 1:
            return
        for index in range(self.num_param_sets):
            if index not in self._parked_weights:
                self._parked_weights[index] = self._make_state(len(fsdp.weights), torch.float32)
                mapped.copy(self._parked_weights[index], fsdp.weights)

    def _make_optimizer(self, command: commands.AddParams) -> FlatOptimizer:
        shard = self._shard
        optimizer = OPTIMIZERS.make(command.optimizer, Optimizer)  # type: ignore[type-abstract]
        if not isinstance(optimizer, MatrixOptimizer):
            fsdp = shard.fsdp
            return FlatOptimizer(
                optimizer, fsdp.weights, fsdp.gradients, self._matrices, shard.backend, self._make_state
            )
        return ShardedMatrixOptimizer(
            optimizer,
            shard,
            self._matrices,
            self._make_state,
            command.whole_matrices,
            command.matrix_slices,
            self._all_ranks,
        )

    @cached_property
    def _all_ranks(self) -> RankGroup:
        """Making it is a collective. The runs of a sweep share it."""
        return self._shard.mesh.new_group(*LAYOUT_DIMS)

    def _make_state(self, count: int, dtype: torch.dtype) -> Tensor:
        return zeros(count, self._state_tier, self._world.device, cache_dir("scratch"), dtype)

    @contextmanager
    def _changing_weights(self) -> Iterator[None]:
        self._shard.fsdp.wait_for_refresh()
        yield
        self._shard.fsdp.start_refresh()

    def _perturb(self, perturbations: Sequence[Perturbation]) -> None:
        with self._changing_weights():
            for perturbation in perturbations:
                direction = Direction(perturbation.key, self._world.device)
                if perturbation.shrink != 1 and self._matrices:
                    torch._foreach_mul_(self._matrices, perturbation.shrink)
                for shard_slice, values in self._shard.views(self._shard.fsdp.weights):
                    noise = shard_slice.generate(
                        self._full_shapes[shard_slice.name], partial(direction.values, shard_slice.name)
                    )
                    values.add_(noise, alpha=perturbation.scale)

    @contextmanager
    def _routed(self, router_inputs: commands.RouterInputs) -> Iterator[None]:
        shard = self._shard
        routing = self.routing
        assert routing
        for index, dispatcher in shard.dispatchers.items():
            dispatcher.replicas.hot = router_inputs.hot_experts.get(index, ())
        totals = None if router_inputs.totals is None else torch.tensor(router_inputs.totals)
        routing.start(router_inputs.balance_weight, totals)
        yield
        routing.settle()
        if not router_inputs.keeps_replicas:
            for dispatcher in shard.dispatchers.values():
                dispatcher.replicas.hot = ()
                dispatcher.replicas.free()

    @contextmanager
    def _perturbed(self, perturbation: Perturbation) -> Iterator[None]:
        """The gradients' memory keeps the weights meanwhile. Subtracting the noise would change their last bits."""
        fsdp = self._shard.fsdp
        fsdp.gradients.copy_(fsdp.weights)
        self._perturb([perturbation])
        yield
        with self._changing_weights():
            fsdp.weights.copy_(fsdp.gradients)

    def state_slices(self, kind: str) -> Iterator[tuple[ShardSlice, Tensor]]:
        """This rank's values of one kind of state, to read or to write, each until the next is asked for."""
        self._shard.fsdp.wait_for_refresh()
        if kind == commands.INITIAL:
            views = [(each, unit.local_shard[span]) for each, unit, span in self._shard.slices]
        else:
            views = self._trained_views(kind)
        for shard_slice, values in views:
            yield shard_slice, values
            mapped.release(values)

    def finish_receiving(self, kind: str) -> None:
        """Call it once all `state_slices` of that kind have been written. It is a collective."""
        if kind not in (commands.INITIAL, "gradients"):
            self._world.broadcast(self.num_updates)
        if kind in (commands.INITIAL, "weights"):
            for buffer in self.buffers.values():
                self._world.broadcast(buffer)
            self._shard.fsdp.start_refresh()
            self._shard.fsdp.wait_for_refresh()

    def _trained_views(self, kind: str) -> list[tuple[ShardSlice, Tensor]]:
        """A kind of optimizer state may exist for only some of the parameters."""
        shard = self._shard
        if kind in ("weights", "gradients"):
            return shard.views(shard.fsdp.weights if kind == "weights" else shard.fsdp.gradients)
        optimizer = self._optimizers[self.active_param_set]
        views = [(each, optimizer.state_of(kind, span)) for each, span in shard.trained_spans()]
        return [(each, values) for each, values in views if values is not None]


def _meta_model(config: TrainConfig, command: commands.BuildShard) -> Any:
    """The ranks need share no folder. A model's own code comes from this machine's copy."""
    trusted = config.trust_remote_code
    with tempfile.TemporaryDirectory() as folder:
        if trusted:
            for path in shape_folder(config.model or DEFAULT_MODEL, config.base, trusted).glob("*.py"):
                shutil.copy(path, folder)
        Path(folder, "config.json").write_text(command.config_json, encoding="utf-8")
        model_config = source.load_config(Path(folder), trusted)
        model_config.tie_word_embeddings = command.ties_embeddings
        model = make_meta_model(model_config, trusted)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in command.frozen_names)
    quantize_meta_model(model, {name: block_type_named(each) for name, each in command.block_types.items()})
    return model
