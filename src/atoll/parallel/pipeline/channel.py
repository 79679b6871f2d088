"""One tensor for each micro-batch, from one rank of a pipeline to another or to itself."""

from collections import deque
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from atoll.parallel.group import AsyncWork
from atoll.parallel.mesh import IslandMesh


class StageChannel:
    """A send never waits, and the next tensor arrives while the one before it is worked on."""

    def __init__(self, mesh: IslandMesh, source: int, target: int) -> None:
        self._team = mesh.team("pp", among=(source, target))
        self._device = mesh.device
        self._receives = source != target == mesh.index("pp")
        self._shapes: Iterator[tuple[int, ...]] = iter(())
        self._arrivals: deque[tuple[Tensor, AsyncWork | None]] = deque()
        self._sent: deque[AsyncWork] = deque()

    def open(self, shapes: Iterable[tuple[int, ...]]) -> None:
        if self._receives:
            self._shapes = iter(shapes)
            self._expect()

    def put(self, tensor: Tensor) -> None:
        if self._team.peers:
            self._sent.append(self._team.swap({self._team.peers[0]: tensor.float().contiguous()}, {}))
        else:
            self._arrivals.append((tensor, None))

    def take(self) -> Tensor:
        tensor, flight = self._arrivals.popleft()
        if flight:
            self._expect()
            flight.wait()
        return tensor

    def retire(self) -> None:
        """The oldest tensor that was sent has been answered, so its memory can go."""
        if self._sent:
            self._sent.popleft().wait()

    def close(self) -> None:
        while self._sent:
            self.retire()

    def _expect(self) -> None:
        if shape := next(self._shapes, None):
            tensor = torch.empty(shape, device=self._device)
            self._arrivals.append((tensor, self._team.expect({self._team.peers[0]: tensor})))
