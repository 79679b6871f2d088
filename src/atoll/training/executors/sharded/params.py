"""The whole model's state as the rest of atoll sees it: flat tensors in files, filled from the shards when asked for.

So checkpoints and the fleet's messages do not depend on the layout.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.core.flat_index import FlatIndex
from atoll.sync.base import Replica
from atoll.training.executors.sharded import commands
from atoll.training.executors.sharded.worker import RankWorker
from atoll.training.executors.sharded.world import World


class ShardedParams:
    def __init__(
        self,
        world: World,
        worker: RankWorker,
        holdings: Sequence[commands.ShardContents],
        layout: FlatIndex,
        moments: Sequence[str],
        folder: Path,
        has_gradients: bool,
    ) -> None:
        """Only an island that may exchange `has_gradients` here. They move at every step."""
        self._world, self._worker, self._holdings, self._folder = world, worker, holdings, folder
        self._flats = {kind: mapped.scratch(layout.size, torch.float32, folder) for kind in ("weights", *moments)}
        self.has_gradients, gradients = has_gradients, torch.zeros(1).expand(layout.size)
        if has_gradients:
            gradients = mapped.scratch(layout.size, torch.float32, folder)
        optimizer = {kind: self._flats[kind] for kind in moments} | {"num_updates": torch.zeros(())}
        self.replica = Replica(layout, self._flats["weights"], gradients, optimizer, self._renew, self.refresh)
        self._versions = {kind: flat._version for kind, flat in self._flats.items()}
        self._stale = set(self._flats)

    def outdate(self) -> None:
        """The shards have been updated."""
        self._stale = set(self._flats)
        self.replica.optimizer["num_updates"].copy_(self._worker.num_updates)

    def write_back(self) -> None:
        """Give the shards whatever has been written here, such as a checkpoint or a merge."""
        for kind, flat in self._flats.items():
            if flat._version != self._versions[kind]:
                self._worker.num_updates.copy_(self.replica.optimizer["num_updates"])
                self.scatter(kind, self.replica.layout.views(flat))
                self._versions[kind] = flat._version
                self._stale.discard(kind)

    def refresh(self, optimizer: bool) -> None:
        self.write_back()
        for kind, flat in self._flats.items():
            if kind in self._stale and (optimizer or kind == "weights"):
                self.gather(kind, flat)
                self._versions[kind] = flat._version
                self._stale.remove(kind)

    def scatter(self, kind: str, wholes: Mapping[str, Tensor]) -> None:
        world = self._world
        with world.at_work():
            world.tell_all(commands.ReceiveState(kind))
            for piece, values in self._worker.open(kind):
                values.copy_(piece.read(wholes[piece.name]))
            for rank in world.others:
                for piece in self._holdings[rank].pieces:
                    if piece.trained or kind == commands.INITIAL:
                        world.send(rank, piece.read(wholes[piece.name]))
            self._worker.taken(kind)

    def gather(self, kind: str, flat: Tensor) -> None:
        world, wholes = self._world, self.replica.layout.views(flat)
        with world.at_work():
            world.tell_all(commands.SendState(kind))
            for piece, values in self._worker.open(kind):
                if piece.counted:
                    piece.write(wholes[piece.name], values.cpu())
            for rank in world.others:
                for piece in self._holdings[rank].pieces:
                    if piece.trained and piece.counted:
                        piece.write(wholes[piece.name], world.receive(rank, piece.stop - piece.start))

    def _renew(self) -> None:
        self.replica.gradients.data = mapped.scratch(self.replica.layout.size, torch.float32, self._folder)
