"""One rank's part in the micro-batches of a pool's stage, which arrive one at a time and in no fixed order."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from atoll.config.parts import PartSpec
from atoll.models.token_loss import TokenLoss, TokenObjective, extras_on
from atoll.parallel.model_shard import ModelShard
from atoll.parallel.tensor.region import RegionComm, Turn, current_comm
from atoll.training.executors.base import ignore
from atoll.training.executors.pooled.base import StagePass, StageTiers
from atoll.training.executors.pooled.runner import StageRunner
from atoll.training.executors.sharded import commands
from atoll.training.executors.sharded.world import World


class _ShardWeights:
    """What a `StageRunner` asks of its weights. A shard is always in memory."""

    def __init__(self, shard: ModelShard) -> None:
        (blocks,) = shard.plan.stage_blocks
        self.held = range(0 if shard.plan.has_ends else blocks.start + 1, blocks.stop + 1)
        self.tiers = StageTiers(recompute=shard.plan.recompute)

    def use_starting(self, is_on: bool) -> None:
        pass

    def release(self, index: int) -> None:
        pass


class _ShardRunner(StageRunner):
    """Every rank has a slice of the vocabulary, and all of the hidden state between blocks."""

    def __init__(self, shard: ModelShard) -> None:
        super().__init__(shard.staged, _ShardWeights(shard))
        self._vocabulary = shard.vocabulary

    def _look_up(self, ids: Tensor) -> Tensor:
        term = self._vocabulary.look_up(ids)
        total = self._vocabulary.group.start_sum(term.detach().clone())()
        return total + (term - term.detach())  # The gradient of the sum is that of each term.

    def _head_loss(
        self, hidden: Tensor, targets: Tensor, token_loss: TokenLoss, factor: float | None
    ) -> tuple[Tensor, Tensor]:
        loss, d_hidden = self._vocabulary.loss(hidden, targets, token_loss, factor)
        return loss, d_hidden if factor is None else self._vocabulary.group.start_sum(d_hidden)()


class StagePasses:
    def __init__(
        self,
        world: World,
        shard: ModelShard,
        objective_of: Callable[[PartSpec], TokenObjective],
        starting_weights: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._world = world
        self._fsdp = shard.fsdp
        self._runner = _ShardRunner(shard)
        self._comm = RegionComm(shard.tp_groups[0].start_sum, shard.backend.dtype, Turn())
        self._objective_of = objective_of
        self._starting_weights = starting_weights
        self._passes: dict[int, StagePass] = {}
        """By number, on all ranks but 0, whose caller keeps them."""

    def run(
        self, command: commands.PassCommand, stage_pass: StagePass | None = None, token_loss: TokenLoss | None = None
    ) -> StagePass | Tensor | None:
        """Rank 0 gives its own pass and loss, and gets the pass that has begun, or the head's loss."""
        current_comm.set(self._comm)
        if isinstance(command, commands.ContinuePass):
            stage_pass = stage_pass or self._passes[command.number]
        kind = command.kind if isinstance(command, commands.BeginPass) else stage_pass and stage_pass.kind
        # Backward must stay on this thread, whose context has the `RegionComm`.
        with (
            self._starting_weights() if kind == "reference" else nullcontext(),
            torch.autograd.set_multithreading_enabled(False),
        ):
            self._fsdp.wait_for_refresh()
            if isinstance(command, commands.BeginPass):
                return self._begin(command)
            assert stage_pass
            return self._continue(command, stage_pass, token_loss)

    def _begin(self, command: commands.BeginPass) -> StagePass:
        self._passes = {number: each for number, each in self._passes.items() if number in command.in_flight}
        samples = commands.decode_samples(command.samples)
        stage_pass = self._runner.begin(command.kind, samples, command.dropout_key, command.lora_dropout_seed)
        if self._world.rank:
            self._passes[command.number] = stage_pass
        return stage_pass

    def _continue(
        self, command: commands.ContinuePass, stage_pass: StagePass, token_loss: TokenLoss | None
    ) -> Tensor | None:
        runner = self._runner
        activations = stage_pass.activations
        if self._world.rank:
            activations.value = torch.empty(command.shape, device=runner.device)
        self._world.broadcast(activations.value)
        if command.loss:
            loss = command.loss
            if token_loss is None:
                extras = extras_on(runner.device, {name: values.decode() for name, values in loss.extras.items()})
                token_loss = TokenLoss(self._objective_of(loss.objective), extras, loss_token_counts=loss.token_counts)
            return runner.head(stage_pass, token_loss, loss.factor)
        if command.part == "forward":
            runner.forward(stage_pass, ignore)
        else:
            runner.backward(stage_pass, ignore)
        return None
