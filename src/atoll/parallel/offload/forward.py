"""The losses of an offloaded model, without gradients.

Each unit is loaded once for several variants of the weights, such as the perturbations of a zeroth-order step.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from atoll.kernels.quantized.tensor import dequantized
from atoll.models.head import Head
from atoll.models.packing import Packing
from atoll.models.token_loss import TokenLoss
from atoll.parallel.block_runner import Activations, BlockRunner
from atoll.parallel.offload.units import OffloadUnit
from atoll.parallel.offload.vocabulary_tiles import finish_chunks, tiled_softmaxes, tokens_in
from atoll.parallel.offload.window import WindowedModel

Visit = Callable[[Sequence[OffloadUnit]], Iterator[tuple[OffloadUnit, int]]]
"""Loads each variant of each unit into the unit's slot in turn, and yields the unit with the variant's index."""


def look_up(window: WindowedModel, visit: Visit, variants: Sequence[Sequence[Packing]]) -> list[list[Tensor]]:
    """For each micro-batch of each variant, the embedding's row for each of its tokens."""
    ids = [torch.cat([packing.ids for packing in packings]) for packings in variants]
    tables = [window.weights.arena.new_empty(len(each), window.staged.embedding_width) for each in ids]
    used_tiles = [tile for tile in window.units.embedding if any(len(tokens_in(tile, each)[0]) for each in ids)]
    for tile, variant in visit(used_tiles):
        tokens, rows = tokens_in(tile, ids[variant])
        tables[variant][tokens] = dequantized(window.tiles[tile][rows])
    return [
        list(table.split([len(packing.ids) for packing in packings]))
        for table, packings in zip(tables, variants, strict=True)
    ]


@torch.no_grad()
def losses(
    window: WindowedModel,
    visit: Visit,
    variants: Sequence[Sequence[Packing]],
    token_losses: Sequence[TokenLoss],
    check: Callable[[], None],
) -> list[float]:
    """The summed loss of each variant on its own micro-batches."""
    # The head's bias and trained rows lie in a slot that holds one variant at a time, so each variant's are copied.
    chunks = []
    copies = []
    for variant, hidden in enumerate(head_inputs(window, visit, variants, check)):
        targets = torch.cat([packing.targets for packing in variants[variant]])
        chunks.append(tiled_softmaxes(hidden, targets, token_losses[variant]))
        copies.append({tile: [each.clone() for each in _small_tensors(head)] for tile, head in window.heads.items()})
    for tile, variant in visit(window.units.head):
        check()
        for tensor, values in zip(_small_tensors(window.heads[tile]), copies[variant][tile], strict=True):
            tensor.copy_(values)
        for chunk in chunks[variant]:
            chunk.add(window.heads[tile])
    return [finish_chunks(own, token_loss, None) for own, token_loss in zip(chunks, token_losses, strict=True)]


@torch.no_grad()
def head_inputs(
    window: WindowedModel, visit: Visit, variants: Sequence[Sequence[Packing]], check: Callable[[], None]
) -> Iterator[Tensor]:
    """For each variant, the hidden state before each target. Meanwhile its weights outside the blocks are loaded."""
    staged = window.staged
    units = window.units
    if staged.model.training:
        staged.model.eval()
    activations = _embed(window, visit, variants)

    runner = BlockRunner(staged)
    for unit, variant in visit(units.blocks):
        index = units.blocks.index(unit)
        for number in range(len(variants[variant])):
            check()
            runner.forward_block(activations[variant][number], index)

    for _, variant in visit([units.rest]):
        # Popped, so that each hidden state is freed once it is used.
        hidden = torch.cat([staged.leave(packing, activations[variant].pop(0).value) for packing in variants[variant]])
        yield hidden.to(staged.backend.dtype)


def _embed(window: WindowedModel, visit: Visit, variants: Sequence[Sequence[Packing]]) -> list[list[Activations]]:
    looked_up = look_up(window, visit, variants)
    activations: list[list[Activations]] = [[] for _ in variants]
    for _, variant in visit([window.units.rest]):
        for packing in variants[variant]:
            rows = nn.Parameter(looked_up[variant].pop(0), requires_grad=False)
            hidden, calls = window.staged.enter(packing, window.embed(rows))
            activations[variant].append(Activations(hidden, calls))
    return activations


def _small_tensors(head: Head) -> list[Tensor]:
    trained_rows = None if head.rows is None else head.rows.parameter
    return [tensor for tensor in (head.bias, trained_rows) if tensor is not None]
