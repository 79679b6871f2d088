"""Carries units of the training state between the islands of a pool, while none of them trains."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from atoll.checkpoint.base import Snapshot
from atoll.core import mapped
from atoll.net.collectives.link import Link
from atoll.net.collectives.topics import Topic
from atoll.training.executors.pooled.units import ModelUnit, StateEntry, StateTensors
from atoll.training.pool.recovery import Move

_CHUNK_BYTES = 8 << 20


def tensors_of(units: Iterable[ModelUnit], snapshots: Sequence[Snapshot]) -> StateTensors:
    """Each unit's tensors, from the first of these snapshots that has it. Units that none has are left out."""
    tensors: StateTensors = {"weights": {}, "optimizer": {}}
    for unit in units:
        source = next((snapshot for snapshot in snapshots if unit.is_in(snapshot.tensors)), None)
        if source:
            for entry in unit.state:
                tensors[entry.group][entry.name] = source.tensors[entry.group][entry.name]
    return tensors


class StateMover:
    """All members make the same calls. Any of them may raise `PeerLost`."""

    def __init__(
        self, link: Link, barriers: Topic[None], units: Sequence[ModelUnit], scratch: Path, check: Callable[[], None]
    ) -> None:
        self._link = link
        self._barriers = barriers
        self._units = units
        self._scratch = scratch
        self._check = check
        self._num_ahead = [0] * link.size
        """By rank, the barriers that it has reached and this member has yet to pass."""

    def barrier(self) -> None:
        """Unlike a collective it has no deadline, since a slow link may take hours for a stage."""
        link = self._link
        peers = [rank for rank in range(link.size) if rank != link.rank]
        self._barriers.post(peers, None)
        while not all(self._num_ahead[peer] for peer in peers):
            self._num_ahead[self._barriers.receive(self._check).sender] += 1
        for peer in peers:
            self._num_ahead[peer] -= 1

    def num_bytes(self, moves: Iterable[Move]) -> int:
        return sum(self._units[move.unit].state_bytes * len(move.targets) for move in moves)

    def run(self, moves: Iterable[Move], own: Sequence[Snapshot], received: StateTensors) -> None:
        """It sends from this member's `own` snapshots. Each unit that arrives is added to `received`, in a file."""
        rank = self._link.rank
        allocator = mapped.MmapAllocator(self._scratch)
        for move in moves:
            unit = self._units[move.unit]
            # The unit's tensors lie end to end, so that a small one does not cost a round trip of its own.
            offsets = _offsets(unit.state)
            is_involved = rank == move.source or rank in move.targets
            flat = allocator.zeros([offsets[-1] if is_involved else 0], torch.uint8)
            views = _views(unit.state, offsets, flat) if is_involved else {}
            if rank == move.source:
                tensors = tensors_of([unit], own)
                for entry, view in views.items():
                    mapped.copy(view, tensors[entry.group][entry.name])
            for start in range(0, offsets[-1], _CHUNK_BYTES):
                self._check()
                chunk = flat[start : start + _CHUNK_BYTES]
                mapped.reserve(chunk)
                self._link.send(chunk, move.source, move.targets).wait()
                mapped.release(chunk)
            if rank in move.targets:
                for entry, view in views.items():
                    received[entry.group][entry.name] = view
            self.barrier()


def _offsets(entries: Sequence[StateEntry]) -> list[int]:
    """Where each entry starts, aligned for any type, and then where the last ends."""
    offsets = [0]
    for entry in entries:
        offsets.append(offsets[-1] + entry.num_bytes + -entry.num_bytes % 8)
    return offsets


def _views(entries: Sequence[StateEntry], offsets: Sequence[int], flat: Tensor) -> Mapping[StateEntry, Tensor]:
    return {
        entry: flat[start : start + entry.num_bytes].view(entry.dtype).view(entry.shape)
        for entry, start in zip(entries, offsets, strict=False)
    }
