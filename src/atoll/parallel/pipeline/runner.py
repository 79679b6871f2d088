"""Runs one rank's passes of any pipeline schedule. Without a pipeline, there is one stage with all the blocks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from atoll.models.packing import pack
from atoll.models.token_loss import TokenObjective, TokenTotals, extras_on
from atoll.parallel.decoder_stack import BlockHooks, StageActivations
from atoll.parallel.fsdp.unit import FsdpUnit
from atoll.parallel.model_shard import ModelShard
from atoll.parallel.pipeline.channel import StageChannel
from atoll.parallel.pipeline.embedding_and_head import EmbeddingAndHead
from atoll.parallel.pipeline.formulas import EMBEDDED_TOGETHER
from atoll.parallel.pipeline.micro_batch import MicroBatch, PackedHalf, PackedMicroBatch
from atoll.parallel.pipeline.presets import forward_only, make_schedule
from atoll.parallel.pipeline.schedule import Pass, Schedule
from atoll.parallel.tensor.region import RegionComm, SequenceParallelComm, Turn
from atoll.parallel.tensor.two_batch_overlap import TwoBatchOverlap


@dataclass(frozen=True)
class _Action:
    """Work, with the FSDP units whose weights it reads and whose gradients it writes, in order."""

    run: Callable[[], None]
    reads: Sequence[FsdpUnit | None] = ()
    writes: Sequence[FsdpUnit | None] = ()


class PipelineRunner:
    def __init__(self, shard: ModelShard) -> None:
        self._shard = shard
        self._plan = shard.plan
        self._last_stage = len(shard.plan.owners) - 1
        boundaries = list(pairwise(shard.plan.owners))
        # Channel n of each list lies between stages n and n + 1.
        self._activation_channels = [StageChannel(shard.mesh, earlier, later) for earlier, later in boundaries]
        self._gradient_channels = [StageChannel(shard.mesh, later, earlier) for earlier, later in boundaries]
        self._ends = EmbeddingAndHead(shard)
        self._overlap = TwoBatchOverlap(shard.backend.device)
        self._in_flight: dict[tuple[int, int], list[StageActivations]] = {}
        """Each half's activations that await backward, by stage and micro-batch."""
        self.peak_activations = 0
        """The most stage activations that were alive at once in the last step."""

    def run(
        self,
        micro_batches: Sequence[MicroBatch],
        objective: TokenObjective,
        factor: float | None,
        totals: TokenTotals,
        routes_only: bool = False,
        check: Callable[[int], None] = lambda _: None,
    ) -> float:
        """Returns the summed loss on one of the ranks that have had these micro-batches, and 0 on the others.

        With a `factor`, the shards' gradients become those of `factor` times the whole island's loss.

        With `routes_only`, the blocks run as in training but forward only, so that the routers count their load. The
        loss then means nothing.

        `check` is given each micro-batch's index before its forward pass. If it raises for the same one on all ranks,
        none is left waiting and the weights are intact, but this runner cannot run again.
        """
        trains = factor is not None
        model = self._shard.staged.model
        has_dropout = (trains or routes_only) and self._plan.traits.random
        if model.training != has_dropout:
            model.train(has_dropout)
        self._micro_batches = [self._pack(micro_batch, routes_only) for micro_batch in micro_batches]
        self._schedule = self._make_schedule(len(micro_batches), trains)
        self.peak_activations = 0
        actions = list(self._actions(check))

        self._begin_fsdp_step(actions, trains)
        self._ends.begin_step(self._micro_batches, objective, factor, totals)
        self._open_channels(trains)
        # Backward must stay on this thread, whose context has the `RegionComm` and the deferred weight gradients.
        with torch.set_grad_enabled(trains), torch.autograd.set_multithreading_enabled(False):
            for action in actions:
                action.run()
        for channel in (*self._activation_channels, *self._gradient_channels):
            channel.close()
        if trains:
            self._shard.fsdp.finish_step()
        return self._ends.finish_step()

    def _pack(self, micro_batch: MicroBatch, routes_only: bool) -> PackedMicroBatch:
        shard = self._shard
        device = shard.backend.device
        turns = self._overlap.turns if len(micro_batch.halves) > 1 else [Turn()]
        seed = micro_batch.lora_dropout_seed
        halves = []
        for samples, group, turn in zip(micro_batch.halves, shard.tp_groups, turns, strict=False):
            min_length = group.size if self._plan.sequence_parallel else 0
            if micro_batch.split_samples:
                packing = shard.context_packer.pack(micro_batch.split_samples, samples, device, min_length, seed)
            else:
                packing = pack(samples, device, min_length, seed)
            if micro_batch.is_filler:
                packing = packing.uncounted()
            if routes_only:
                packing = packing.cut_to(0)
            if self._plan.sequence_parallel and group.peers:
                comm: RegionComm = SequenceParallelComm(group, len(packing.ids), shard.backend.dtype, turn)
            else:
                comm = RegionComm(group.start_sum, shard.backend.dtype, turn)
            halves.append(PackedHalf(packing, comm))
        extras = extras_on(device, micro_batch.extras)
        target_indices = halves[0].packing.target_indices
        if target_indices is not None:
            extras = {name: values[target_indices] for name, values in extras.items()}
        counts = [int(loss_mask[1:].sum()) for samples in micro_batch.halves for _, loss_mask in samples]
        return PackedMicroBatch(halves, micro_batch.dropout_key, extras, micro_batch.is_filler, counts)

    def _make_schedule(self, num_micro_batches: int, trains: bool) -> Schedule:
        plan = self._plan
        if not trains:
            return forward_only(plan.owners, num_micro_batches, plan.spread_vocabulary)
        return make_schedule(
            plan.pipeline, plan.degrees.pp, num_micro_batches, plan.pipeline_chunks, plan.spread_vocabulary
        )

    def _begin_fsdp_step(self, actions: Sequence[_Action], trains: bool) -> None:
        reads = [unit for action in actions for unit in action.reads if unit]
        writes = [unit for action in actions for unit in action.writes if unit] if trains else []
        keep_distance = 1
        if self._plan.pipeline == "breadth-first":
            # It all-gathers a stage once for all its micro-batches. The embedding and the head may come in between.
            units_per_block = max(map(len, self._shard.block_units.values()))
            keep_distance = max(self._plan.blocks_per_stage) * units_per_block + 2
        self._shard.fsdp.begin_step(reads, writes, keep_distance)

    def _open_channels(self, trains: bool) -> None:
        for stage in range(self._last_stage):
            width = self._plan.traits.widths[self._plan.stage_blocks[stage][-1]]
            shapes = [(1, micro_batch.num_local_tokens, width) for micro_batch in self._micro_batches]
            self._activation_channels[stage].open(shapes)
            if trains:
                self._gradient_channels[stage].open(shapes)

    @property
    def _can_stop_early(self) -> bool:
        """A rank with several stages, or with a part of the vocabulary, owes work for earlier micro-batches after it
        has begun a later one. On an accelerator, a pipeline's receive that is never answered would block the exit.
        """
        num_ranks = self._plan.degrees.pp
        if self._plan.spread_vocabulary or len(self._plan.owners) > num_ranks:
            return False
        return num_ranks == 1 or self._shard.backend.device.type == "cpu"

    def _actions(self, check: Callable[[int], None]) -> Iterator[_Action]:
        """This rank's passes, with the embedding's lookups and their backward among them."""
        ends = self._ends
        embedding = [self._shard.embedding_unit]
        num_micro_batches = len(self._micro_batches)
        is_spread = self._plan.spread_vocabulary
        if is_spread:
            yield _Action(partial(ends.look_up, range(num_micro_batches)), reads=embedding)
        for step in self._schedule.orders[self._shard.pp_rank]:
            start = step.batch - step.batch % EMBEDDED_TOGETHER
            together = range(start, min(start + EMBEDDED_TOGETHER, num_micro_batches))
            embeds = step.stage == 0 and not is_spread
            if step.kind == "F" and self._can_stop_early:
                yield _Action(partial(check, step.batch))
            if embeds and step.kind == "F" and step.batch == together[0]:
                yield _Action(partial(ends.look_up, together), reads=embedding)
            yield self._action(step)
            if embeds and step.kind == "B" and step.batch == together[-1]:
                yield _Action(partial(ends.look_up_backward, together), writes=embedding)
        if is_spread and self._schedule.runs_backward:
            yield _Action(partial(ends.look_up_backward, range(num_micro_batches)), writes=embedding)

    def _action(self, step: Pass) -> _Action:
        kind, stage, index = step
        head = [self._shard.head_unit]
        if kind == "S":
            return _Action(partial(self._ends.start_spread_loss, index), reads=head)
        if kind == "T":
            return _Action(partial(self._ends.finish_spread_loss, index), reads=head, writes=head)
        blocks = self._plan.stage_blocks[stage]
        if kind == "F":
            if stage != self._last_stage or self._plan.spread_vocabulary:
                head = []
            return _Action(partial(self._forward, stage, index), reads=[*self._units_of(blocks), *head], writes=head)
        units = self._units_of(reversed(blocks))
        if kind == "B":
            writes = [] if self._schedule.splits_backward else units
            return _Action(partial(self._backward, stage, index), reads=units, writes=writes)
        return _Action(partial(self._weight_gradients, stage, index), writes=units)

    def _units_of(self, blocks: Iterable[int]) -> list[FsdpUnit]:
        return [unit for block in blocks for unit in self._shard.block_units[block]]

    def _forward(self, stage: int, index: int) -> None:
        micro_batch = self._micro_batches[index]
        if stage == 0:
            inputs, calls = self._ends.before_blocks(index)
        else:
            with torch.no_grad():
                calls = [self._shard.staged.enter(half.packing)[1] for half in micro_batch.halves]
            inputs = micro_batch.split(self._activation_channels[stage - 1].receive())
        halves = [
            StageActivations(
                x,
                half_calls,
                micro_batch.dropout_key,
                needs_backward=self._schedule.runs_backward,
                blocks=self._plan.stage_blocks[stage],
                comm=half.comm,
                defers_weight_gradients=self._schedule.splits_backward,
            )
            for half, x, half_calls in zip(micro_batch.halves, inputs, calls, strict=True)
        ]
        outputs = self._run_blocks(self._shard.stack.forward, halves, writes=False)
        if self._schedule.runs_backward:
            self._in_flight[stage, index] = halves
            self.peak_activations = max(self.peak_activations, len(self._in_flight))
        if stage == self._last_stage:
            self._ends.after_blocks(index, outputs)
        else:
            self._activation_channels[stage].send(torch.cat(outputs, 1))

    def _backward(self, stage: int, index: int) -> None:
        is_split = self._schedule.splits_backward
        halves = self._in_flight[stage, index] if is_split else self._in_flight.pop((stage, index))
        if stage == self._last_stage:
            gradients = self._ends.after_blocks_backward(index)
        else:
            gradients = self._micro_batches[index].split(self._gradient_channels[stage].receive())
            self._activation_channels[stage].free_oldest_send()
        for half, gradient in zip(halves, gradients, strict=True):
            half.value = gradient
        gradients = self._run_blocks(self._shard.stack.backward, halves, writes=not is_split)
        if stage == 0:
            self._ends.before_blocks_backward(index, gradients)
        else:
            self._gradient_channels[stage - 1].send(torch.cat(gradients, 1))

    @torch.no_grad()
    def _weight_gradients(self, stage: int, index: int) -> None:
        halves = self._in_flight.pop((stage, index))
        for block in reversed(self._plan.stage_blocks[stage]):
            self._acquire(block, reads=False, writes=True)
            for half in halves:
                for weight_gradient in half.deferred.pop(block):
                    weight_gradient()
            self._release(block, reads=False, writes=True)

    def _run_blocks(
        self, run: Callable[[BlockHooks, StageActivations], None], halves: list[StageActivations], writes: bool
    ) -> list[Tensor]:
        acquire = partial(self._acquire, reads=True, writes=writes)
        release = partial(self._release, reads=True, writes=writes)
        self._overlap.run(partial(run, BlockHooks(len(halves), acquire, release)), halves)
        return [half.value for half in halves]

    def _acquire(self, block: int, reads: bool, writes: bool) -> None:
        for unit in self._shard.block_units[block]:
            self._shard.fsdp.acquire(unit, reads, writes)
        if reads and block in self._shard.dispatchers:
            self._shard.dispatchers[block].replicas.prefetch()

    def _release(self, block: int, reads: bool, writes: bool) -> None:
        for unit in self._shard.block_units[block]:
            self._shard.fsdp.release(unit, reads, writes)
