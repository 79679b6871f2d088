"""Within a step, all that comes before the first block and after the last: embeddings, the head and the loss."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from atoll.models.dropout import OUTSIDE_BLOCKS, draw_masks
from atoll.models.staged import BlockCall
from atoll.models.token_loss import Extras, TokenLoss, TokenObjective, TokenTotals
from atoll.parallel.decoder_stack import MicroBatchPart
from atoll.parallel.fsdp.unit import FsdpUnit
from atoll.parallel.model_shard import ModelShard
from atoll.parallel.pipeline.channel import StageChannel
from atoll.parallel.vocabulary import PendingLoss


@dataclass(frozen=True)
class PackedMicroBatch:
    strands: list[MicroBatchPart]
    counts: bool
    """If not, it only keeps this process in step with those that have more rows."""
    extras: Extras

    @property
    def targets(self) -> Tensor:
        return torch.cat([strand.packing.targets for strand in self.strands])


class EmbeddingAndHead:
    """With a spread vocabulary, the last stage's output goes to every rank, and the terms of its gradient come back."""

    def __init__(self, part: ModelShard) -> None:
        self._part = part
        self._spread = part.parallel_plan.spread
        mesh = part.mesh
        last = part.parallel_plan.owners[-1]
        ranks = range(mesh.degrees.pp * self._spread)
        self._out = [StageChannel(mesh, last, r) for r in ranks]
        self._back = [StageChannel(mesh, r, last) for r in ranks]
        self._stages = mesh.team("pp") if self._spread else None
        self._tells = last == part.stage_rank and part.tensor_teams[0].rank == 0
        self._embedded: dict[int, Callable[[], Tensor]] = {}
        self._edges: dict[int, GradientEdge] = {}
        self._entered: dict[int, tuple[Tensor, list[Tensor]]] = {}
        self._d_embedded: dict[int, Tensor | None] = {}
        self._left: dict[int, tuple[list[Tensor], Tensor, Callable[[], Tensor]]] = {}
        self._scored: dict[int, PendingLoss] = {}

    def open(
        self, batches: Sequence[PackedMicroBatch], objective: TokenObjective, factor: float | None, totals: TokenTotals
    ) -> None:
        """Of the ranks that have these micro-batches, the one that returns their loss also adds to `totals`."""
        self._token_losses = [
            TokenLoss(objective, batch.extras, totals if self._tells else TokenTotals())
            if batch.counts
            else TokenLoss()
            for batch in batches
        ]
        self._batches = batches
        self._factor = factor
        self._total = torch.zeros((), device=self._part.kernels.device)
        shapes = [(len(batch.targets), self._part.vocabulary.head.weight.shape[1]) for batch in batches]
        for channel in (*self._out, *self._back * (factor is not None)):
            channel.open(shapes)

    def close(self) -> float:
        """The summed loss, on one of the processes that have had these rows."""
        for channel in (*self._out, *self._back):
            channel.close()
        return self._total.item() if self._tells else 0.0

    def look_up(self, numbers: range) -> None:
        part = self._part
        with self._using(part.embedding_unit, reads=True, writes=False):
            for number in numbers:
                found = part.vocabulary.look_up(torch.cat([s.packing.ids for s in self._batches[number].strands]))
                if found.requires_grad:
                    self._edges[number] = get_gradient_edge(found)
                self._embedded[number] = part.vocabulary.team.sum(found)
                if part.stage_rank != part.parallel_plan.owners[0]:
                    self._embedded.pop(number)()

    def add_embedding_gradients(self, numbers: range) -> None:
        with self._using(self._part.embedding_unit, reads=False, writes=True):
            for number in numbers:
                gradient = self._d_embedded.pop(number, None)
                if (edge := self._edges.pop(number, None)) is None:
                    continue
                if gradient is None:
                    length = sum(len(strand.packing.ids) for strand in self._batches[number].strands)
                    gradient = self._total.new_zeros(1, length, self._part.opened.embedding_width)
                torch.autograd.backward(edge, self._stages.sum(gradient)() if self._stages else gradient)

    def enter(self, number: int) -> list[tuple[Tensor, list[BlockCall]]]:
        """For each strand, the first block's input and every block's call."""
        strands = self._batches[number].strands
        embedded = self._embedded.pop(number)()
        parts = embedded.requires_grad_(number in self._edges).split([len(s.packing.ids) for s in strands], 1)
        entered = []
        for strand, part in zip(strands, parts, strict=True):
            draw_masks(strand.masks, OUTSIDE_BLOCKS)
            entered.append(self._part.opened.enter(strand.packing, part))
        if entered[0][0].requires_grad:
            self._entered[number] = embedded, [first for first, _ in entered]
        return [
            (s.wire.own(first.detach()).contiguous(), calls) for s, (first, calls) in zip(strands, entered, strict=True)
        ]

    def enter_backward(self, number: int, gradients: list[Tensor]) -> None:
        if number in self._entered:
            (embedded, firsts), strands = self._entered.pop(number), self._batches[number].strands
            torch.autograd.backward(firsts, [s.wire.gather(d) for s, d in zip(strands, gradients, strict=True)])
            self._d_embedded[number] = embedded.grad

    def leave(self, number: int, outputs: list[Tensor]) -> None:
        part = self._part
        batch = self._batches[number]
        pairs = zip(batch.strands, outputs, strict=True)
        wholes = [s.wire.gather(output).requires_grad_(self._factor is not None) for s, output in pairs]
        draw_masks(batch.strands[0].masks, OUTSIDE_BLOCKS)
        x = torch.cat([part.opened.leave(s.packing, h) for s, h in zip(batch.strands, wholes, strict=True)]).float()
        for channel in self._out:
            channel.put(x.detach())
        if not self._spread:
            with self._using(part.head_unit, reads=True, writes=self._factor is not None):
                token_loss = self._token_losses[number]
                term = self._tally(number, *part.vocabulary.loss(x, batch.targets, token_loss, self._factor_of(number)))
        if self._factor is not None:
            self._left[number] = wholes, x, self._collect if self._spread else part.vocabulary.team.sum(term)

    def leave_backward(self, number: int) -> list[Tensor]:
        """The gradient of the last block's output, for each strand."""
        wholes, x, gradient = self._left.pop(number)
        x.backward(gradient())
        pairs = zip(self._batches[number].strands, wholes, strict=True)
        return [strand.wire.own(whole.grad).contiguous() for strand, whole in pairs]  # type: ignore[arg-type]

    def score(self, number: int) -> None:
        part = self._part
        x = self._out[part.stage_rank].take()
        with self._using(part.head_unit, reads=True, writes=False):
            targets = self._batches[number].targets
            self._scored[number] = part.vocabulary.start_loss(x, targets, self._token_losses[number], slice(None))

    def settle(self, number: int) -> None:
        with self._using(self._part.head_unit, reads=True, writes=self._factor is not None):
            term = self._tally(number, *self._scored.pop(number)(self._factor_of(number)))
        if self._factor is not None:
            self._back[self._part.stage_rank].put(term)

    def _collect(self) -> Tensor:
        for channel in self._out:
            channel.retire()
        return self._part.tensor_teams[0].sum(torch.stack([channel.take() for channel in self._back]).sum(0))()

    def _factor_of(self, number: int) -> float | None:
        return None if self._factor is None else self._factor * self._batches[number].counts

    def _tally(self, number: int, loss: Tensor, gradient: Tensor) -> Tensor:
        if self._batches[number].counts:
            self._total += loss
        return gradient

    @contextmanager
    def _using(self, unit: FsdpUnit | None, reads: bool, writes: bool) -> Iterator[None]:
        assert unit
        self._part.shards.open(unit, reads, writes)
        yield
        self._part.shards.close(unit, reads, writes)
