"""A pool's stage that tensor parallelism splits over an island's ranks. It runs on rank 0, and commands them all."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from atoll.config.parts import PartSpec
from atoll.core.flat_index import FlatIndex
from atoll.models.packing import MaskedSample
from atoll.models.token_loss import TokenLoss
from atoll.training.executors.base import ParamStore
from atoll.training.executors.pooled.base import HeldStage, PassKind, StagePass, StageTiers
from atoll.training.executors.pooled.units import ENDS, ModelUnit, blocks_of_units
from atoll.training.executors.sharded import commands
from atoll.training.executors.sharded.build import ShardPlan, build_shards
from atoll.training.executors.sharded.params import ShardAccess, ShardedParams
from atoll.training.executors.sharded.world import World
from atoll.training.job import Job


class ShardedStage(HeldStage):
    """Its ranks build their shards anew for each stage. They all compute each micro-batch together."""

    def __init__(
        self, job: Job, world: World, plan: ShardPlan, units: list[ModelUnit], empty: ParamStore, scratch: Path
    ) -> None:
        """`empty` stands for its `params` while it holds nothing."""
        self._job = job
        self._world = world
        self._plan = plan
        self._units = units
        self._empty = empty
        self._scratch = scratch
        self._shards: ShardAccess | None = None
        self.params = empty
        self.runner = self
        self.device = world.device
        self.num_ranks = world.size
        self._numbers: weakref.WeakKeyDictionary[StagePass, int] = weakref.WeakKeyDictionary()
        self._num_begun = 0

    def drop(self) -> None:
        self._shards = None
        self.params = self._empty
        self.held = range(0)

    def hold(self, held: range, tiers: StageTiers, base: Mapping[str, Tensor], keeps_starting: bool) -> None:
        self.held = held
        self.tiers = tiers
        if not held:
            return
        blocks = blocks_of_units(held)
        command = self._plan.command
        plan = replace(
            command.plan, recompute=tiers.recompute, pool_blocks=(blocks.start, blocks.stop), has_ends=ENDS in held
        )
        command = structs.replace(command, plan=plan, optimizer_state_on_disk=tiers.optimizer != "device")
        trained = {name: each for index in held for name, each in self._units[index].trained.items()}
        layout = FlatIndex({name: tuple(each.shape) for name, each in trained.items()})
        worker, contents = build_shards(self._world, self._job.config, command)
        shards = ShardAccess(self._world, worker, contents, self._plan.model, layout, self._scratch, has_gradients=True)
        for name, buffer in worker.buffers.items():
            buffer.copy_(base[name])
        # An island need not have the base model's values of weights that are about to be replaced.
        shards.scatter(
            commands.INITIAL, {name: _zeros_like(each) if each.is_meta else each for name, each in base.items()}
        )
        if keeps_starting:
            shards.on_all_ranks(commands.KeepStartingWeights())
        self._shards = shards
        self.params = ShardedParams(shards, self._job.optimizer, is_exchanged=True)

    def zero_gradient(self) -> None:
        if self._shards:
            self._shards.on_all_ranks(commands.ClearGradients())

    def finish_gradient(self) -> None:
        if self._shards:
            self._shards.on_all_ranks(commands.ReduceGradients())
            self._shards.gather("gradients", self._shards.layout.views(self._shards.gradients))

    def update(self, lr: float, scale: float, pool_norm: float) -> None:
        if isinstance(self.params, ShardedParams):
            self.params.update(lr, scale, pool_norm / scale)

    def begin(
        self, kind: PassKind, samples: list[MaskedSample], dropout_key: int | None, lora_dropout_seed: int | None
    ) -> StagePass:
        assert isinstance(self.params, ShardedParams)
        self.params.activate()
        number = self._num_begun
        self._num_begun += 1
        encoded = commands.encode_samples(samples)
        in_flight = list(self._numbers.values())
        stage_pass = self._run(commands.BeginPass(number, kind, encoded, dropout_key, lora_dropout_seed, in_flight))
        self._numbers[stage_pass] = number
        return stage_pass

    def forward(self, stage_pass: StagePass, check: Callable[[], None]) -> None:
        check()  # Not later, since the ranks cannot drop a pass halfway.
        self._continue(stage_pass, "forward")

    def head(self, stage_pass: StagePass, token_loss: TokenLoss, factor: float | None) -> Tensor:
        extras = {name: commands.EncodedArray.of(values.cpu().numpy()) for name, values in token_loss.extras.items()}
        loss = commands.PassLoss(PartSpec.of(token_loss.objective), extras, list(token_loss.loss_token_counts), factor)
        return self._continue(stage_pass, "head", loss, token_loss)

    def backward(self, stage_pass: StagePass, check: Callable[[], None]) -> None:
        check()
        self._continue(stage_pass, "backward")

    def _continue(
        self,
        stage_pass: StagePass,
        part: commands.PassPart,
        loss: commands.PassLoss | None = None,
        token_loss: TokenLoss | None = None,
    ) -> Any:
        shape = tuple(stage_pass.activations.value.shape)
        return self._run(commands.ContinuePass(self._numbers[stage_pass], part, shape, loss), stage_pass, token_loss)

    def _run(
        self, command: commands.PassCommand, stage_pass: StagePass | None = None, token_loss: TokenLoss | None = None
    ) -> Any:
        assert self._shards
        with self._world.running_command():
            self._world.broadcast_message(command)
            return self._shards.worker.stage_passes.run(command, stage_pass, token_loss)


def _zeros_like(meta: Tensor) -> Tensor:
    return torch.zeros((), dtype=meta.dtype).expand(meta.shape)
