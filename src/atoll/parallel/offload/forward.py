"""The losses of several variants of a model, in one pass over its units."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from atoll.models.head import Head
from atoll.models.packing import Packing
from atoll.models.staged import BlockCall
from atoll.models.token_loss import TokenLoss
from atoll.parallel.offload.units import OffloadUnit
from atoll.parallel.offload.vocabulary_tiles import places_in, tiled_softmaxes
from atoll.parallel.offload.window import WindowedModel

Visit = Callable[[Sequence[OffloadUnit]], Iterator[tuple[OffloadUnit, int]]]
"""It puts each unit into its slot as each variant has it in turn, and names both."""


def look_up(window: WindowedModel, visit: Visit, variants: Sequence[Sequence[Packing]]) -> list[list[Tensor]]:
    """For each pass of each variant, the embedding's row for each of its tokens."""
    ids = [torch.cat([packing.ids for packing in passes]) for passes in variants]
    tables = [window.weights.arena.new_empty(len(each), window.opened.embedding_width) for each in ids]
    used = [tile for tile in window.units.embedding if any(len(places_in(tile, each)[0]) for each in ids)]
    for tile, variant in visit(used):
        where, rows = places_in(tile, ids[variant])
        tables[variant][where] = window.weights.of(tile).view(len(tile.rows), -1)[rows]
    return [list(t.split([len(p.ids) for p in passes])) for t, passes in zip(tables, variants, strict=True)]


@torch.no_grad()
def losses(
    window: WindowedModel,
    visit: Visit,
    variants: Sequence[Sequence[Packing]],
    token_losses: Sequence[TokenLoss],
    check: Callable[[], None],
) -> list[float]:
    """Each variant has its own micro-batches, and their loss."""
    opened = window.opened
    units = window.units
    hidden = look_up(window, visit, variants)
    calls: list[list[list[BlockCall]]] = [[] for _ in variants]
    if opened.model.training:
        opened.model.eval()
    for _, variant in visit([units.rest]):
        for number, packing in enumerate(variants[variant]):
            rows = nn.Parameter(hidden[variant][number], requires_grad=False)
            hidden[variant][number], own = opened.enter(packing, window.embed(rows))
            calls[variant].append(own)
    for unit, variant in visit(units.blocks):
        index = units.blocks.index(unit)
        states = hidden[variant]
        for number, own in enumerate(calls[variant]):
            check()
            states[number] = opened.block(index, states[number], own[index]).float()

    # The head's bias and trained rows lie in a slot that holds one variant at a time.
    chunks = []
    kept = []
    for _, variant in visit([units.rest]):
        x = torch.cat([opened.leave(packing, hidden[variant].pop(0)) for packing in variants[variant]])
        targets = torch.cat([packing.targets for packing in variants[variant]])
        chunks.append(tiled_softmaxes(x.to(opened.kernels.dtype), targets, token_losses[variant]))
        kept.append({tile: [t.clone() for t in _small_tensors(head)] for tile, head in window.heads.items()})
    for tile, variant in visit(units.head):
        check()
        for tensor, values in zip(_small_tensors(window.heads[tile]), kept[variant][tile], strict=True):
            tensor.copy_(values)
        for chunk in chunks[variant]:
            chunk.add(window.heads[tile])
    return [sum(chunk.finish(None) for chunk in own) for own in chunks]


def _small_tensors(head: Head) -> list[Tensor]:
    trained_rows = None if head.rows is None else head.rows.parameter
    return [tensor for tensor in (head.bias, trained_rows) if tensor is not None]
