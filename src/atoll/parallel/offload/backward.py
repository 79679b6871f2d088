"""Forward and backward of an offloaded model. All micro-batches of a round use a unit while it is loaded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from atoll.kernels.base import PartialSoftmax
from atoll.models.dropout import OUTSIDE_BLOCKS, seed_dropout
from atoll.models.packing import Packing
from atoll.models.token_loss import TokenLoss
from atoll.parallel.activation_offload import ActivationOffload
from atoll.parallel.block_runner import Activations, BlockRunner, LayerGraph
from atoll.parallel.offload.forward import look_up
from atoll.parallel.offload.prefetcher import GradientSink, Prefetcher
from atoll.parallel.offload.vocabulary_tiles import TiledChunk, finish_chunks, tiled_softmaxes, tokens_in
from atoll.parallel.offload.window import WindowedModel

SinkFactory = Callable[[bool, bool], GradientSink]
"""Makes a sink, given whether its gradients are the first terms of their tensors in this round, and whether the last.

Only tied embeddings have two terms.
"""


@dataclass(frozen=True)
class _EmbeddedMicroBatch:
    packing: Packing
    activations: Activations
    embedding_rows: nn.Parameter
    """The embedding's row for each token."""
    first_input: GradientEdge | None
    """The first block's input, if anything before it is trained."""


class LayerwiseBackward:
    def __init__(
        self, window: WindowedModel, prefetcher: Prefetcher, offload: ActivationOffload | None, recompute: bool
    ) -> None:
        self._window = window
        self._staged = window.staged
        self._units = window.units
        self._prefetcher = prefetcher
        self._offload = offload
        self._recompute = recompute
        self._runner = BlockRunner(window.staged, recompute, offload)

    def forward_backward(
        self,
        packings: Sequence[Packing],
        dropout_keys: Sequence[int | None],
        token_loss: TokenLoss,
        factor: float,
        make_sink: SinkFactory,
        check: Callable[[], None],
    ) -> float:
        """Returns the summed loss. The gradient of `factor` times the loss goes to the sinks, unit by unit."""
        self._set_training_mode()
        units = self._units
        is_tied = units.head is units.embedding
        micro_batches: list[_EmbeddedMicroBatch] = []
        loss = 0.0
        try:
            for _ in self._prefetcher.visit([units.rest], make_sink(True, True)):
                micro_batches = self._embed(packings, dropout_keys, needs_backward=True)
                self._forward_blocks(micro_batches, check)
                loss = self._loss_and_gradients(micro_batches, token_loss, factor, make_sink(True, not is_tied), check)
                self._backward_blocks(micro_batches, make_sink(True, True), check)
                self._backward_embedding(micro_batches, make_sink(not is_tied, True))
        finally:
            # After an error, the traceback would keep the graphs in memory.
            for micro_batch in micro_batches:
                micro_batch.activations.saved.clear()
            if self._offload:
                self._offload.clear()
        return loss

    @torch.no_grad()
    def forward_for_routing(
        self, packings: Sequence[Packing], dropout_keys: Sequence[int | None], check: Callable[[], None]
    ) -> None:
        """Run the blocks as training does, but forward only, so that the routers' hooks count their load."""
        self._set_training_mode()
        for _ in self._prefetcher.visit([self._units.rest]):
            self._forward_blocks(self._embed(packings, dropout_keys, needs_backward=False), check)

    @property
    def _trains_embedding(self) -> bool:
        return self._units.embedding[0].spans[0].trained

    def _set_training_mode(self) -> None:
        has_dropout = self._staged.traits.random
        if self._staged.model.training != has_dropout:
            self._staged.model.train(has_dropout)

    def _embed(
        self, packings: Sequence[Packing], dropout_keys: Sequence[int | None], needs_backward: bool
    ) -> list[_EmbeddedMicroBatch]:
        (looked_up,) = look_up(self._window, self._prefetcher.as_one_variant, [packings])
        micro_batches = []
        for packing, dropout_key, rows in zip(packings, dropout_keys, looked_up, strict=True):
            seed_dropout(dropout_key, OUTSIDE_BLOCKS)
            embedding_rows = nn.Parameter(rows, needs_backward and self._trains_embedding)
            hidden, calls = self._staged.enter(packing, self._window.embed(embedding_rows))
            activations = Activations(hidden.detach(), calls, dropout_key, needs_backward)
            edge = get_gradient_edge(hidden) if hidden.requires_grad else None
            micro_batches.append(_EmbeddedMicroBatch(packing, activations, embedding_rows, edge))
        return micro_batches

    def _forward_blocks(self, micro_batches: Sequence[_EmbeddedMicroBatch], check: Callable[[], None]) -> None:
        for index, _ in enumerate(self._prefetcher.visit(self._units.blocks)):
            for micro_batch in micro_batches:
                check()
                self._runner.forward_block(micro_batch.activations, index)

    def _backward_blocks(
        self, micro_batches: Sequence[_EmbeddedMicroBatch], sink: GradientSink, check: Callable[[], None]
    ) -> None:
        blocks = self._units.blocks
        for unit in self._prefetcher.visit(blocks[::-1], sink):
            index = blocks.index(unit)
            for micro_batch in reversed(micro_batches):
                check()
                self._runner.backward_block(micro_batch.activations, index)

    def _loss_and_gradients(
        self,
        micro_batches: Sequence[_EmbeddedMicroBatch],
        token_loss: TokenLoss,
        factor: float,
        sink: GradientSink,
        check: Callable[[], None],
    ) -> float:
        """Replace the last block's outputs with their gradients, and return the summed loss."""
        graphs = [LayerGraph() for _ in micro_batches]
        outputs = []
        for micro_batch, graph in zip(micro_batches, graphs, strict=True):
            seed_dropout(micro_batch.activations.dropout_key, OUTSIDE_BLOCKS)
            head_input = partial(self._head_input, micro_batch.packing)
            outputs.append(graph.forward(head_input, micro_batch.activations.value))
        lengths = [len(output) for output in outputs]
        with torch.no_grad():
            hidden = torch.cat(outputs)
            outputs.clear()
            targets = torch.cat([micro_batch.packing.targets for micro_batch in micro_batches])
            d_hidden = torch.zeros_like(hidden)
            chunks = tiled_softmaxes(hidden, targets, token_loss)
            loss = self._run_head(chunks, token_loss, d_hidden, factor, sink, check)
        for micro_batch, graph, gradient in zip(micro_batches, graphs, d_hidden.split(lengths), strict=True):
            micro_batch.activations.value = graph.backward(gradient)
        return loss

    def _head_input(self, packing: Packing, hidden: Tensor) -> Tensor:
        return self._staged.leave(packing, hidden).float()

    def _run_head(
        self,
        chunks: list[TiledChunk],
        token_loss: TokenLoss,
        d_hidden: Tensor,
        factor: float,
        sink: GradientSink,
        check: Callable[[], None],
    ) -> float:
        """A token's gradient needs all tiles' logits. They are offloaded if activations are, and else recomputed."""
        heads = self._window.heads
        offload = None if self._recompute else self._offload
        saved: list[tuple[Callable[..., PartialSoftmax], list[Any]]] = []
        for tile in self._prefetcher.visit(self._units.head):
            check()
            for chunk in chunks:
                softmax = chunk.add(heads[tile])
                if offload and softmax is not None:
                    with offload.pushing() as frame:
                        saved.append((type(softmax), [None if each is None else frame.pack(each) for each in softmax]))
        loss = finish_chunks(chunks, token_loss, factor)
        for tile in self._prefetcher.visit(self._units.head[::-1], sink):
            check()
            for chunk in reversed(chunks):
                restored = None
                if offload and saved:
                    with offload.popping() as frame:
                        kind, tensors = saved.pop()
                        restored = kind(*(None if each is None else frame.unpack(each) for each in tensors))
                d_hidden[chunk.chunk] += chunk.backward(heads[tile], restored)
        return loss

    def _backward_embedding(self, micro_batches: Sequence[_EmbeddedMicroBatch], sink: GradientSink) -> None:
        row_gradients = []
        for micro_batch in micro_batches:
            if self._trains_embedding:
                row_gradients.append(torch.zeros_like(micro_batch.embedding_rows))
                micro_batch.embedding_rows.grad = row_gradients[-1]  # Autograd adds to it in place.
            if micro_batch.first_input is not None:
                torch.autograd.backward(micro_batch.first_input, micro_batch.activations.value)
        if not self._trains_embedding:
            return
        assert self._window.gradients
        ids = torch.cat([micro_batch.packing.ids for micro_batch in micro_batches])
        gradient = torch.cat(row_gradients)
        if self._window.padding_idx is not None:
            gradient[ids == self._window.padding_idx] = 0
        for tile in self._prefetcher.visit(self._units.embedding, sink, loads_weights=False):
            tokens, rows = tokens_in(tile, ids)
            total = self._window.gradients.of(tile).view(len(tile.rows), -1)
            self._staged.backend.add_rows(total, rows, gradient[tokens])
