"""An island's processes, joined, and messages between the first and the others."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from atoll.core.errors import UserError
from atoll.parallel.mesh import PATIENCE, Meet
from atoll.training.executors.sharded.guarded_groups import guarded
from atoll.training.executors.sharded.rank_info import RankInfo

_FLAG_TAG = 1


class World:
    def __init__(
        self, seat: RankInfo, store: dist.Store, device: torch.device, is_local: bool, meet: Meet = lambda form: form()
    ) -> None:
        if dist.is_initialized():
            raise UserError("With --layout, atoll sets up torch.distributed itself. Leave out init_process_group.")
        self.rank = seat.rank
        self.size = seat.size
        self.device = device
        self.is_local = is_local
        if is_local:
            meet = guarded(meet, store, seat.rank, seat.size)
        self.meet = meet
        backend = dist.get_default_backend_for_device(device)
        meet(partial(dist.init_process_group, backend, store=store, rank=seat.rank, world_size=seat.size))
        local_ranks = torch.empty(seat.size, dtype=torch.int64)
        own = torch.tensor([seat.local_rank])
        try:
            self._group = meet(partial(dist.new_group, backend="gloo", timeout=PATIENCE))
            meet(partial(dist.all_gather, list(local_ranks.split(1)), own, self._group))
        except BaseException:
            dist.destroy_process_group()
            raise
        self.per_machine = math.gcd(seat.size, *(local_ranks == 0).nonzero().flatten().tolist())
        """Each run of so many ranks lies on one machine."""
        ranks = torch.arange(seat.size)
        self.neighbours = set(ranks[ranks - local_ranks == seat.rank - seat.local_rank].tolist())
        """The ranks on this machine."""
        self.others = range(1, seat.size)
        self.is_idle = True
        self.explain: Callable[[RuntimeError], None] = lambda _: None
        """It raises an error that names the process that is lost, if one is."""
        self.is_stop_overdue: Callable[[], bool] = lambda: False
        """On the first process."""

    def close(self) -> None:
        del self._group
        dist.destroy_process_group()

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """On the first process, around an order and all that follows from it."""
        self.is_idle = False
        try:
            yield
        except RuntimeError as error:
            self.explain(error)
            raise
        self.is_idle = True

    def tell(self, rank: int, message: Any) -> None:
        data = torch.frombuffer(bytearray(msgspec.msgpack.encode(message)), dtype=torch.uint8)
        for work in [dist.isend(part, rank, self._group) for part in (torch.tensor([len(data)]), data)]:
            work.wait()  # type: ignore[union-attr]

    def tell_all(self, message: Any) -> None:
        for rank in self.others:
            self.tell(rank, message)

    def hear(self, rank: int, kind: Any) -> Any:
        data = self.receive(rank, int(self.receive(rank, 1, torch.int64)), torch.uint8)
        return msgspec.msgpack.decode(data.numpy().data, type=kind)

    def send(self, rank: int, values: Tensor) -> None:
        dist.send(values.cpu(), rank, self._group)

    def receive(self, rank: int, count: int, dtype: torch.dtype = torch.float32) -> Tensor:
        dist.recv(values := torch.empty(count, dtype=dtype), rank, self._group)
        return values

    def post_flag(self, flag: bool) -> list[Any]:
        """From the first process to all others, apart from the orders. It returns the sends, to be waited for."""
        return [
            dist.isend(torch.tensor([flag], dtype=torch.uint8), rank, self._group, _FLAG_TAG) for rank in self.others
        ]

    def receive_flag(self) -> bool:
        flag = torch.empty(1, dtype=torch.uint8)
        dist.recv(flag, 0, self._group, _FLAG_TAG)
        return bool(flag)

    def spread(self, tensor: Tensor) -> None:
        """Make it the first process's on all."""
        dist.broadcast(staged := tensor.cpu().contiguous(), 0, self._group)
        tensor.copy_(staged)
