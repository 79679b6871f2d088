"""Sends one tensor for each micro-batch from one pipeline rank to another, or to itself."""

from collections import deque
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from atoll.parallel.group import AsyncWork
from atoll.parallel.mesh import IslandMesh


class StageChannel:
    """A send never blocks, and the next tensor is received while the one before it is in use."""

    def __init__(self, mesh: IslandMesh, source: int, target: int) -> None:
        self._group = mesh.new_group("pp", among=(source, target))
        self._device = mesh.device
        self._is_receiver = source != target and target == mesh.local_rank("pp")
        self._shapes: Iterator[tuple[int, ...]] = iter(())
        self._receives: deque[tuple[Tensor, AsyncWork | None]] = deque()
        self._sends: deque[AsyncWork] = deque()

    def open(self, shapes: Iterable[tuple[int, ...]]) -> None:
        """Begin a step, whose tensors have these shapes."""
        if self._is_receiver:
            self._shapes = iter(shapes)
            self._post_next_receive()

    def send(self, tensor: Tensor) -> None:
        if self._group.peers:
            self._sends.append(self._group.send_and_receive({self._group.peers[0]: tensor.float().contiguous()}, {}))
        else:
            self._receives.append((tensor, None))

    def receive(self) -> Tensor:
        tensor, work = self._receives.popleft()
        if work:
            self._post_next_receive()
            work.wait()
        return tensor

    def free_oldest_send(self) -> None:
        """Call it when that tensor's gradient has come back, so that waiting for the send costs nothing."""
        if self._sends:
            self._sends.popleft().wait()

    def close(self) -> None:
        while self._sends:
            self.free_oldest_send()

    def _post_next_receive(self) -> None:
        if shape := next(self._shapes, None):
            tensor = torch.empty(shape, device=self._device)
            self._receives.append((tensor, self._group.receive({self._group.peers[0]: tensor})))
