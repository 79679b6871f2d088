"""The parts of a pipeline step before the first block and after the last: the embedding, the head and the loss."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from atoll.models.dropout import OUTSIDE_BLOCKS, seed_dropout
from atoll.models.logits_loss import PendingLoss
from atoll.models.staged import BlockCall
from atoll.models.token_loss import TokenLoss, TokenObjective, TokenTotals
from atoll.parallel.fsdp.unit import FsdpUnit
from atoll.parallel.group import PendingTensor
from atoll.parallel.model_shard import ModelShard
from atoll.parallel.pipeline.channel import StageChannel
from atoll.parallel.pipeline.micro_batch import PackedMicroBatch


class _BeforeBlocks(NamedTuple):
    """The graph from the embeddings to each half's input of the first block."""

    embeddings: Tensor
    block_inputs: list[Tensor]


class _AfterBlocks(NamedTuple):
    """The graph from each half's output of the last block to the head's input."""

    block_outputs: list[Tensor]
    head_input: Tensor
    d_head_input: PendingTensor


class EmbeddingAndHead:
    """Its methods name a micro-batch by its index in the step.

    With a spread vocabulary, the last stage sends the head's input to every pipeline rank, and each sends back its
    term of the gradient.
    """

    def __init__(self, shard: ModelShard) -> None:
        mesh = shard.mesh
        last_rank = shard.plan.owners[-1]
        self._shard = shard
        self._is_spread = shard.plan.spread_vocabulary
        head_ranks = range(mesh.degrees.pp if self._is_spread else 0)
        self._to_heads = [StageChannel(mesh, last_rank, rank) for rank in head_ranks]
        self._from_heads = [StageChannel(mesh, rank, last_rank) for rank in head_ranks]
        self._pp_group = mesh.new_group("pp", only_all_reduce=True) if self._is_spread else None
        self._reports_loss = shard.pp_rank == last_rank and shard.tp_groups[0].rank == 0
        # What is in flight, by micro-batch.
        self._embeddings: dict[int, PendingTensor] = {}
        self._lookup_edges: dict[int, GradientEdge] = {}
        self._before_blocks: dict[int, _BeforeBlocks] = {}
        self._d_embeddings: dict[int, Tensor | None] = {}
        self._after_blocks: dict[int, _AfterBlocks] = {}
        self._pending_losses: dict[int, PendingLoss] = {}

    def begin_step(
        self,
        micro_batches: Sequence[PackedMicroBatch],
        objective: TokenObjective,
        factor: float | None,
        totals: TokenTotals,
    ) -> None:
        """Of the ranks that have these micro-batches, the one that reports their loss also adds to `totals`."""
        if not self._reports_loss:
            totals = TokenTotals()
        self._token_losses = [
            TokenLoss() if each.is_filler else TokenLoss(objective, each.extras, totals, each.loss_token_counts)
            for each in micro_batches
        ]
        self._micro_batches = micro_batches
        self._factor = factor
        self._trains = factor is not None
        self._loss = torch.zeros((), device=self._shard.backend.device)
        width = self._shard.vocabulary.head.weight.shape[1]
        shapes = [(len(micro_batch.targets), width) for micro_batch in micro_batches]
        for channel in self._to_heads:
            channel.open(shapes)
        if self._trains:
            for channel in self._from_heads:
                channel.open(shapes)

    def finish_step(self) -> float:
        """Returns the summed loss on one of the ranks that have had these micro-batches, and 0 on the others."""
        for channel in (*self._to_heads, *self._from_heads):
            channel.close()
        return self._loss.item() if self._reports_loss else 0.0

    def look_up(self, indices: range) -> None:
        shard = self._shard
        with self._using(shard.embedding_unit, reads=True, writes=False):
            for index in indices:
                term = shard.vocabulary.look_up(self._micro_batches[index].ids)
                if term.requires_grad:
                    self._lookup_edges[index] = get_gradient_edge(term)
                embeddings = shard.vocabulary.group.start_sum(term)
                if shard.pp_rank == shard.plan.owners[0]:
                    self._embeddings[index] = embeddings
                else:
                    embeddings()  # This rank only contributes its slice of the vocabulary.

    def look_up_backward(self, indices: range) -> None:
        with self._using(self._shard.embedding_unit, reads=False, writes=True):
            for index in indices:
                gradient = self._d_embeddings.pop(index, None)
                edge = self._lookup_edges.pop(index, None)
                if edge is None:
                    continue
                if gradient is None:
                    num_tokens = sum(half.num_tokens for half in self._micro_batches[index].halves)
                    gradient = self._loss.new_zeros(1, num_tokens, self._shard.staged.embedding_width)
                if self._pp_group:
                    gradient = self._pp_group.start_sum(gradient)()
                torch.autograd.backward(edge, gradient)

    def before_blocks(self, index: int) -> tuple[list[Tensor], list[list[BlockCall]]]:
        """Returns each half's input of the first block, and each half's calls of all blocks."""
        micro_batch = self._micro_batches[index]
        halves = micro_batch.halves
        embeddings = self._embeddings.pop(index)()
        embeddings.requires_grad_(index in self._lookup_edges)
        block_inputs = []
        calls = []
        for half, embedded in zip(halves, embeddings.split([half.num_tokens for half in halves], 1), strict=True):
            seed_dropout(micro_batch.dropout_key, OUTSIDE_BLOCKS)
            block_input, half_calls = self._shard.staged.enter(half.packing, embedded)
            block_inputs.append(block_input)
            calls.append(half_calls)
        if block_inputs[0].requires_grad:
            self._before_blocks[index] = _BeforeBlocks(embeddings, block_inputs)
        local_inputs = [
            half.comm.scatter(x.detach()).contiguous() for half, x in zip(halves, block_inputs, strict=True)
        ]
        return local_inputs, calls

    def before_blocks_backward(self, index: int, gradients: list[Tensor]) -> None:
        graph = self._before_blocks.pop(index, None)
        if graph is None:
            return
        halves = self._micro_batches[index].halves
        full_gradients = [half.comm.gather(gradient) for half, gradient in zip(halves, gradients, strict=True)]
        torch.autograd.backward(graph.block_inputs, full_gradients)
        self._d_embeddings[index] = graph.embeddings.grad

    def after_blocks(self, index: int, local_outputs: list[Tensor]) -> None:
        """Compute the loss from each half's output of the last block, or start to if the vocabulary is spread."""
        shard = self._shard
        micro_batch = self._micro_batches[index]
        halves = micro_batch.halves
        outputs = [
            half.comm.gather(x).requires_grad_(self._trains) for half, x in zip(halves, local_outputs, strict=True)
        ]
        seed_dropout(micro_batch.dropout_key, OUTSIDE_BLOCKS)
        hidden = torch.cat(
            [shard.staged.leave(half.packing, x) for half, x in zip(halves, outputs, strict=True)]
        ).float()
        if self._is_spread:
            for channel in self._to_heads:
                channel.send(hidden.detach())
            if self._trains:
                self._after_blocks[index] = _AfterBlocks(outputs, hidden, self._receive_head_gradient)
            return
        with self._using(shard.head_unit, reads=True, writes=self._trains):
            token_loss = self._token_losses[index]
            loss, d_hidden = shard.vocabulary.loss(hidden, micro_batch.targets, token_loss, self._factor_of(index))
        self._add_loss(index, loss)
        if self._trains:
            self._after_blocks[index] = _AfterBlocks(outputs, hidden, shard.vocabulary.group.start_sum(d_hidden))

    def after_blocks_backward(self, index: int) -> list[Tensor]:
        """Returns the gradient of each half's output of the last block."""
        graph = self._after_blocks.pop(index)
        graph.head_input.backward(graph.d_head_input())
        gradients = []
        for half, output in zip(self._micro_batches[index].halves, graph.block_outputs, strict=True):
            assert output.grad is not None
            gradients.append(half.comm.scatter(output.grad).contiguous())
        return gradients

    def start_spread_loss(self, index: int) -> None:
        """The S pass of a schedule."""
        shard = self._shard
        hidden = self._to_heads[shard.pp_rank].receive()
        targets = self._micro_batches[index].targets
        token_loss = self._token_losses[index]
        with self._using(shard.head_unit, reads=True, writes=False):
            self._pending_losses[index] = shard.vocabulary.start_loss(hidden, targets, token_loss)

    def finish_spread_loss(self, index: int) -> None:
        """The T pass of a schedule."""
        with self._using(self._shard.head_unit, reads=True, writes=self._trains):
            loss, d_hidden = self._pending_losses.pop(index)(self._factor_of(index))
        self._add_loss(index, loss)
        if self._trains:
            self._from_heads[self._shard.pp_rank].send(d_hidden)

    def _receive_head_gradient(self) -> Tensor:
        for channel in self._to_heads:
            channel.free_oldest_send()
        over_pipeline = torch.stack([channel.receive() for channel in self._from_heads]).sum(0)
        return self._shard.tp_groups[0].start_sum(over_pipeline)()

    def _factor_of(self, index: int) -> float | None:
        return 0.0 if self._trains and self._micro_batches[index].is_filler else self._factor

    def _add_loss(self, index: int, loss: Tensor) -> None:
        if not self._micro_batches[index].is_filler:
            self._loss += loss

    @contextmanager
    def _using(self, unit: FsdpUnit | None, reads: bool, writes: bool) -> Iterator[None]:
        assert unit
        self._shard.fsdp.acquire(unit, reads, writes)
        yield
        self._shard.fsdp.release(unit, reads, writes)
