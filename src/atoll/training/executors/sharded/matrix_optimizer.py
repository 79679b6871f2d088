"""A `MatrixOptimizer` on shards. Each hidden matrix is transformed once, by one of the ranks that hold part of it.

In a round, every rank gets the directions of one batch of its own matrices, transforms them, and sends each holder
its part of the updates. So the work is divided among all ranks, replicas included, and their weights stay equal.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

import torch
from torch import Tensor

from atoll.parallel.group import RankGroup
from atoll.parallel.model_shard import ModelShard
from atoll.parallel.shard_index import ShardSlice
from atoll.training.optim.base import MatrixOptimizer, PlannedUpdate
from atoll.training.optim.flat import MakeState
from atoll.training.optim.matrices import FlatMatrixOptimizer, HiddenMatrix, Shapes, batches_of, matrices_in

_Part = tuple[int, ShardSlice]
"""A matrix's index in its batch, and a slice of that matrix alone."""


@dataclass
class _Round:
    """One rank's work in one round. The dictionaries are by rank, this one included."""

    own_batch: list[HiddenMatrix] = field(default_factory=list)
    """The matrices that this rank transforms."""
    held: dict[int, list[slice]] = field(default_factory=dict)
    """The spans of this rank's weights that lie in each rank's batch."""
    is_sent: dict[int, list[bool]] = field(default_factory=dict)
    """For each of those spans, whether that rank gets its direction from this one."""
    sources: dict[int, list[_Part]] = field(default_factory=dict)
    """The parts of `own_batch` whose directions each rank sends."""
    holders: dict[int, list[_Part]] = field(default_factory=dict)
    """The parts of `own_batch` that each rank holds."""


class ShardedMatrixOptimizer(FlatMatrixOptimizer):
    """Its `step` is a collective of all the island's ranks."""

    def __init__(
        self,
        optimizer: MatrixOptimizer,
        shard: ModelShard,
        matrices: Sequence[Tensor],
        make_state: MakeState | None,
        hidden: Shapes,
        slices_by_rank: Sequence[Sequence[ShardSlice]],
        all_ranks: RankGroup,
    ) -> None:
        fsdp = shard.fsdp
        own_spans: dict[HiddenMatrix, list[slice]] = {}
        for shard_slice, span in shard.trained_spans():
            for matrix, part, offset in _matrix_parts(shard_slice, hidden):
                start = span.start + offset
                own_spans.setdefault(matrix, []).append(slice(start, start + _size(part)))
        hidden_spans = [span for spans in own_spans.values() for span in spans]
        super().__init__(optimizer, fsdp.weights, fsdp.gradients, matrices, shard.backend, make_state, hidden_spans)
        self._group = all_ranks
        self._rounds = _plan_rounds(hidden, slices_by_rank, all_ranks.rank, own_spans, fsdp.weights.is_cpu)

    @torch.no_grad()
    def apply(self, update: PlannedUpdate, span: slice, decays: bool) -> None:
        assert span == slice(0, len(self.weights))
        super().apply(update, span, decays)
        for each in self._rounds:
            changes = self._scatter(each, self._transform(each, self._gather(each, update)))
            for owner, spans in each.held.items():
                self._descend(update, spans, changes[owner].split(_sizes(spans)), decays)

    def _gather(self, work: _Round, update: PlannedUpdate) -> dict[int, Tensor]:
        """The directions of `work.sources`."""
        sends = {}
        for owner, spans in work.held.items():
            directions = self._directions(update, spans)  # A replica that sends nothing still advances its state.
            is_sent = work.is_sent[owner]
            if all(is_sent):
                sends[owner] = directions
            elif any(is_sent):
                parts = zip(directions.split(_sizes(spans)), is_sent, strict=True)
                sends[owner] = torch.cat([values for values, is_wanted in parts if is_wanted])
        sizes = {rank: sum(_size(part) for _, part in parts) for rank, parts in work.sources.items()}
        return self._exchange(sends, sizes)

    def _transform(self, work: _Round, directions: dict[int, Tensor]) -> Tensor:
        """The updates of `work.own_batch`."""
        if not work.own_batch:
            return self.weights.new_empty(0)
        whole = self.weights.new_zeros(len(work.own_batch), *work.own_batch[0].shape)
        for rank, parts in work.sources.items():
            received = directions.pop(rank).split([_size(part) for _, part in parts])
            for (index, part), values in zip(parts, received, strict=True):
                part.write(whole[index], values)
        return self.optimizer.transform(whole, self._backend.dtype)

    def _scatter(self, work: _Round, changes: Tensor) -> dict[int, Tensor]:
        """The updates of `work.held`."""
        messages: dict[tuple[_Part, ...], Tensor] = {}
        sends = {}
        for rank, parts in work.holders.items():
            key = tuple(parts)  # Replicas share one message.
            if key not in messages:
                messages[key] = torch.cat([part.read(changes[index]) for index, part in parts])
            sends[rank] = messages[key]
        return self._exchange(sends, {owner: sum(_sizes(spans)) for owner, spans in work.held.items()})

    def _exchange(self, sends: dict[int, Tensor], receive_sizes: dict[int, int]) -> dict[int, Tensor]:
        own_rank = self._group.rank
        to_itself = {own_rank: sends.pop(own_rank)} if own_rank in sends else {}
        receives = {rank: self.weights.new_empty(size) for rank, size in receive_sizes.items() if rank != own_rank}
        self._group.send_and_receive(sends, receives).wait()
        return receives | to_itself


def _plan_rounds(
    hidden: Shapes,
    slices_by_rank: Sequence[Sequence[ShardSlice]],
    own_rank: int,
    own_spans: dict[HiddenMatrix, list[slice]],
    is_cpu: bool,
) -> list[_Round]:
    """All ranks derive their rounds from the same slices, so their sends and receives match."""
    parts: dict[HiddenMatrix, dict[int, list[ShardSlice]]] = {matrix: {} for matrix in matrices_in(hidden)}
    for rank, slices in enumerate(slices_by_rank):
        for shard_slice in slices:
            for matrix, part, _ in _matrix_parts(shard_slice, hidden):
                parts[matrix].setdefault(rank, []).append(part)

    owned: list[list[HiddenMatrix]] = [[] for _ in slices_by_rank]
    loads: Counter[int] = Counter()
    for matrix in sorted(parts, key=_cost, reverse=True):
        if parts[matrix]:
            owner = min(parts[matrix], key=loads.__getitem__)
            owned[owner].append(matrix)
            loads[owner] += _cost(matrix)

    rounds = []
    for batches in zip_longest(*(batches_of(matrices, is_cpu) for matrices in owned), fillvalue=[]):
        work = _Round(batches[own_rank])
        for owner, batch in enumerate(batches):
            for matrix in batch:
                for part, span in zip(parts[matrix].get(own_rank, ()), own_spans.get(matrix, ()), strict=True):
                    work.held.setdefault(owner, []).append(span)
                    work.is_sent.setdefault(owner, []).append(_is_source(own_rank, part, owner, parts[matrix]))
        for index, matrix in enumerate(work.own_batch):
            for rank, held in parts[matrix].items():
                for part in held:
                    work.holders.setdefault(rank, []).append((index, _as_replica(part)))
                    if _is_source(rank, part, own_rank, parts[matrix]):
                        work.sources.setdefault(rank, []).append((index, part))
        rounds.append(work)
    return rounds


def _is_source(rank: int, part: ShardSlice, owner: int, parts_by_rank: dict[int, list[ShardSlice]]) -> bool:
    """Whether the owner takes this part's direction from this rank. It prefers its own copy to the primary one."""
    return rank == owner or (part.is_primary and _as_replica(part) not in parts_by_rank[owner])


def _as_replica(part: ShardSlice) -> ShardSlice:
    return replace(part, is_primary=False)


def _matrix_parts(shard_slice: ShardSlice, hidden: Shapes) -> Iterator[tuple[HiddenMatrix, ShardSlice, int]]:
    """The slice's parts in single hidden matrices, each with its offset in the slice."""
    shape = hidden.get(shard_slice.name)
    if shape is None:
        return
    cut = shard_slice.cut and replace(shard_slice.cut, dim=shard_slice.cut.dim - (len(shape) - 2))
    size = math.prod(cut.shape(shape[-2:]) if cut else shape[-2:])
    for position in range(shard_slice.start // size, -(-shard_slice.stop // size)):
        origin = position * size
        start = max(shard_slice.start, origin)
        stop = min(shard_slice.stop, origin + size)
        part = replace(shard_slice, start=start - origin, stop=stop - origin, cut=cut)
        offset = start - shard_slice.start
        for each in _without_row_cut(part, shape[-1]):
            yield HiddenMatrix(shard_slice.name, position, shape[-2:]), each, offset
            offset += _size(each)


def _without_row_cut(part: ShardSlice, width: int) -> Iterator[ShardSlice]:
    """A slice cannot have a cut along its first dimension. Each range of rows is contiguous, and needs none."""
    if not part.cut or part.cut.dim:
        yield part
        return
    position = 0  # In the cut matrix.
    for first_row, end_row in part.cut.ranges:
        shift = first_row * width - position
        start = max(part.start, position)
        position += (end_row - first_row) * width
        stop = min(part.stop, position)
        if start < stop:
            yield replace(part, start=start + shift, stop=stop + shift, cut=None)


def _cost(matrix: HiddenMatrix) -> int:
    return matrix.size * min(matrix.shape)


def _size(part: ShardSlice) -> int:
    return part.stop - part.start


def _sizes(spans: Sequence[slice]) -> list[int]:
    return [span.stop - span.start for span in spans]
