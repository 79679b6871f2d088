"""Runs one process's passes of any schedule. Without a pipeline, that is one stage with all the blocks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from atoll.models.packing import Row, pack
from atoll.models.token_loss import TokenObjective, TokenTotals, extras_on
from atoll.parallel.context.packing import SplitSamples
from atoll.parallel.decoder_stack import MicroBatchPart, StageActivations
from atoll.parallel.fsdp.unit import FsdpUnit
from atoll.parallel.model_shard import ModelShard
from atoll.parallel.pipeline.channel import StageChannel
from atoll.parallel.pipeline.embedding_and_head import EmbeddingAndHead, PackedMicroBatch
from atoll.parallel.pipeline.formulas import EMBEDDED_TOGETHER
from atoll.parallel.pipeline.presets import forward_only, make_schedule
from atoll.parallel.pipeline.schedule import Pass, Schedule
from atoll.parallel.tensor.region import RegionComm
from atoll.parallel.tensor.two_batch_overlap import BlockHooks, TwoBatchOverlap


@dataclass(frozen=True)
class MicroBatch:
    """A micro-batch."""

    halves: Sequence[Sequence[Row]]
    masks: int | None
    counts: bool
    shared: Sequence[SplitSamples] = ()
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)
    """For the objective: a value for each loss token of the `shared` samples, and then of the `halves`."""


@dataclass(frozen=True)
class _Action:
    run: Callable[[], None]
    reads: Sequence[FsdpUnit | None] = ()
    writes: Sequence[FsdpUnit | None] = ()


class PipelineRunner:
    def __init__(self, part: ModelShard) -> None:
        self._part = part
        self._parallel_plan = part.parallel_plan
        borders = list(pairwise(part.parallel_plan.owners))
        self._onward = [StageChannel(part.mesh, source, target) for source, target in borders]
        self._backward = [StageChannel(part.mesh, target, source) for source, target in borders]
        self._ends = EmbeddingAndHead(part)
        self._weave = TwoBatchOverlap(part.kernels.device)
        self._last = len(borders)
        self._trips: dict[tuple[int, int], list[StageActivations]] = {}
        self.peak = 0
        """The most stage activations that were alive at once in the last step."""

    def run(
        self,
        batches: Sequence[MicroBatch],
        objective: TokenObjective,
        factor: float | None,
        totals: TokenTotals,
        surveys: bool = False,
        check: Callable[[int], None] = lambda _: None,
    ) -> float:
        """The summed loss, on one of the ranks that have had these micro-batches, and 0 on the others.

        With a `factor`, the shards' gradients become those of `factor` times the whole island's loss.

        What `surveys` runs the blocks as in training, but forward only, and its loss means nothing.

        `check` is given each micro-batch's number before its forward pass. If it raises for the same one on all ranks,
        none is left waiting and the weights are intact, but the executor cannot run again.
        """
        part = self._part
        parallel_plan = self._parallel_plan
        trains = factor is not None
        if part.opened.model.training != (dropping := (trains or surveys) and parallel_plan.traits.random):
            part.opened.model.train(dropping)
        self._batches = [self._pack(rows, surveys) for rows in batches]
        self._schedule = self._plan(len(batches), trains)
        self.peak, actions = 0, list(self._actions(check))
        reads = [unit for action in actions for unit in action.reads if unit]
        writes = [unit for action in actions for unit in action.writes if unit and trains]
        # Breadth-first gathers a stage once for all its micro-batches.
        stage_units = max(parallel_plan.stages) * (1 + bool(part.mixtures))
        part.shards.begin(reads, writes, stage_units + 2 if parallel_plan.pipeline == "breadth-first" else 1)
        self._ends.open(self._batches, objective, factor, totals)
        for stage in range(self._last):
            width = parallel_plan.traits.widths[parallel_plan.blocks[stage][-1]]
            shapes = [(1, sum(strand.num_own for strand in batch.strands), width) for batch in self._batches]
            for channel in (self._onward[stage], *[self._backward[stage]] * trains):
                channel.open(shapes)
        # Backward stays on this thread, which is where a pass keeps its wire and what it puts off.
        with torch.set_grad_enabled(trains), torch.autograd.set_multithreading_enabled(False):
            for action in actions:
                action.run()
        for channel in (*self._onward, *self._backward):
            channel.close()
        if trains:
            part.shards.finish()
        return self._ends.close()

    def _plan(self, count: int, trains: bool) -> Schedule:
        parallel_plan = self._parallel_plan
        if trains:
            ranks = parallel_plan.degrees.pp
            return make_schedule(parallel_plan.pipeline, ranks, count, parallel_plan.chunks, parallel_plan.spread)
        return forward_only(parallel_plan.owners, count, parallel_plan.spread)

    def _pack(self, rows: MicroBatch, surveys: bool) -> PackedMicroBatch:
        part = self._part
        sequence = self._parallel_plan.sequence
        strands = []
        for half, team, turn in zip(rows.halves, part.tensor_teams, self._weave.turns, strict=False):
            packer = partial(part.context.pack, rows.shared) if rows.shared else pack
            packing = packer(half, part.kernels.device, team.size * sequence)
            packing = packing if rows.counts else packing.uncounted()
            packing = packing.cut_to(0) if surveys else packing
            wire = RegionComm.of(team, part.kernels.dtype, len(packing.ids), sequence)
            strands.append(
                MicroBatchPart(packing, replace(wire, turn=turn) if len(rows.halves) > 1 else wire, rows.masks)
            )
        extras = extras_on(part.kernels.device, rows.extras)
        target_indices = strands[0].packing.target_indices
        if target_indices is not None:
            extras = {name: values[target_indices] for name, values in extras.items()}
        return PackedMicroBatch(strands, rows.counts, extras)

    @property
    def _can_stop_early(self) -> bool:
        """A rank with several stages, or with a part of the vocabulary, owes work for earlier micro-batches after it
        has begun a later one. On an accelerator, a pipeline's receive that is never answered would block the exit.
        """
        parallel_plan = self._parallel_plan
        num_ranks = self._parallel_plan.degrees.pp
        if parallel_plan.spread or len(parallel_plan.owners) > num_ranks:
            return False
        return num_ranks == 1 or self._part.kernels.device.type == "cpu"

    def _actions(self, check: Callable[[int], None]) -> Iterator[_Action]:
        ends = self._ends
        embedding = [self._part.embedding_unit]
        count = len(self._batches)
        spread = self._parallel_plan.spread
        trains = self._schedule.runs_backward
        if spread:
            yield _Action(partial(ends.look_up, range(count)), reads=embedding)
        for step in self._schedule.orders[self._part.stage_rank]:
            start = step.batch - step.batch % EMBEDDED_TOGETHER
            group = range(start, min(start + EMBEDDED_TOGETHER, count))
            embeds = step.stage == 0 and not spread
            if step.kind == "F" and self._can_stop_early:
                yield _Action(partial(check, step.batch))
            if embeds and step.kind == "F" and step.batch == group[0]:
                yield _Action(partial(ends.look_up, group), reads=embedding)
            yield self._action(step)
            if embeds and step.kind == "B" and step.batch == group[-1]:
                yield _Action(partial(ends.add_embedding_gradients, group), writes=embedding)
        if spread and trains:
            yield _Action(partial(ends.add_embedding_gradients, range(count)), writes=embedding)

    def _action(self, step: Pass) -> _Action:
        (kind, stage, number), head = step, [self._part.head_unit]
        if kind == "S":
            return _Action(partial(self._ends.score, number), head)
        if kind == "T":
            return _Action(partial(self._ends.settle, number), head, head)
        blocks = self._parallel_plan.blocks[stage]
        units, back = ([u for i in way for u in self._part.block_units[i]] for way in (blocks, blocks[::-1]))
        if kind == "F":
            head *= stage == self._last and not self._parallel_plan.spread
            return _Action(partial(self._forward, stage, number), [*units, *head], head)
        if kind == "B":
            writes = [] if self._schedule.splits_backward else back
            return _Action(partial(self._back, stage, number), back, writes)
        return _Action(partial(self._weights, stage, number), writes=back)

    def _forward(self, stage: int, number: int) -> None:
        schedule = self._schedule
        strands = self._batches[number].strands
        blocks = self._parallel_plan.blocks[stage]
        if stage == 0:
            inputs = self._ends.enter(number)
        else:
            with torch.no_grad():
                calls = [self._part.opened.enter(strand.packing)[1] for strand in strands]
            inputs = list(zip(_apart(self._onward[stage - 1].take(), strands), calls, strict=True))
        trips = [
            StageActivations(strand, blocks, calls, x, schedule.runs_backward, schedule.splits_backward)
            for strand, (x, calls) in zip(strands, inputs, strict=True)
        ]
        outputs = self._through(self._part.body.forward, trips, writes=False)
        if schedule.runs_backward:
            self._trips[stage, number] = trips
            self.peak = max(self.peak, len(self._trips))
        if stage == self._last:
            self._ends.leave(number, outputs)
        else:
            self._onward[stage].put(torch.cat(outputs, 1))

    def _back(self, stage: int, number: int) -> None:
        splits = self._schedule.splits_backward
        trips = self._trips[stage, number] if splits else self._trips.pop((stage, number))
        if stage == self._last:
            gradients = self._ends.leave_backward(number)
        else:
            gradients = _apart(self._backward[stage].take(), self._batches[number].strands)
            self._onward[stage].retire()
        for trip, gradient in zip(trips, gradients, strict=True):
            trip.value = gradient
        gradients = self._through(self._part.body.backward, trips, writes=not splits)
        if stage == 0:
            self._ends.enter_backward(number, gradients)
        else:
            self._backward[stage - 1].put(torch.cat(gradients, 1))

    @torch.no_grad()
    def _weights(self, stage: int, number: int) -> None:
        trips = self._trips.pop((stage, number))
        for index in reversed(trips[0].blocks):
            self._open(index, reads=False, writes=True)
            for work in (work for trip in trips for work in trip.put_off.pop(index)):
                work()
            self._close(index, reads=False, writes=True)

    def _through(
        self, way: Callable[[BlockHooks, StageActivations], None], trips: list[StageActivations], writes: bool
    ) -> list[Tensor]:
        door = BlockHooks(len(trips), *(partial(each, reads=True, writes=writes) for each in (self._open, self._close)))
        self._weave.run(partial(way, door), trips)
        return [trip.value for trip in trips]

    def _open(self, index: int, reads: bool, writes: bool) -> None:
        for unit in self._part.block_units[index]:
            self._part.shards.open(unit, reads, writes)
        if reads and index in self._part.mixtures:
            self._part.mixtures[index].copies.fetch()

    def _close(self, index: int, reads: bool, writes: bool) -> None:
        for unit in self._part.block_units[index]:
            self._part.shards.close(unit, reads, writes)


def _apart(joined: Tensor, strands: Sequence[MicroBatchPart]) -> list[Tensor]:
    return list(joined.split([strand.num_own for strand in strands], 1))
