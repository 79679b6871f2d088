"""An island's default process group, and the control messages between rank 0 and the other ranks."""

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
from atoll.core.seeds import derive
from atoll.net.collectives.nccl import gpu_id
from atoll.parallel.mesh import NO_TIMEOUT, Rendezvous
from atoll.training.executors.sharded.devices import abort_nccl_groups
from atoll.training.executors.sharded.guarded_groups import with_member_proof
from atoll.training.executors.sharded.rank_info import RankInfo

_FLAG_TAG = 1


class World:
    """It initializes torch.distributed. Control messages travel in a gloo group of their own, on the CPU."""

    def __init__(
        self,
        rank_info: RankInfo,
        store: dist.Store,
        device: torch.device,
        is_local: bool,
        meet: Rendezvous = lambda form: form(),
    ) -> None:
        if dist.is_initialized():
            raise UserError("With --layout, atoll sets up torch.distributed itself. Leave out init_process_group.")
        self.rank = rank_info.rank
        self.size = rank_info.size
        self.device = device
        self.is_local = is_local
        if is_local:
            meet = with_member_proof(meet, store, rank_info.rank, rank_info.size)
        self.meet = meet
        backend = dist.get_default_backend_for_device(device)
        meet(partial(dist.init_process_group, backend, store=store, rank=rank_info.rank, world_size=rank_info.size))
        places = torch.empty(rank_info.size, 2, dtype=torch.int64)
        own_place = torch.tensor([rank_info.local_rank, _gpu_number(device)])
        try:
            self._group = meet(partial(dist.new_group, backend="gloo", timeout=NO_TIMEOUT))
            meet(partial(dist.all_gather, list(places), own_place, self._group))
            local_ranks, gpu_numbers = places.unbind(1)
            _check_gpus_differ(gpu_numbers.tolist())
        except BaseException:
            dist.destroy_process_group()
            raise
        first_ranks_of_machines = (local_ranks == 0).nonzero().flatten().tolist()
        self.per_machine = math.gcd(rank_info.size, *first_ranks_of_machines)
        """Each aligned block of this many ranks lies on one machine."""
        ranks = torch.arange(rank_info.size)
        self.same_machine_ranks = set(ranks[ranks - local_ranks == rank_info.rank - rank_info.local_rank].tolist())
        """The ranks on this machine."""
        self.others = range(1, rank_info.size)
        self.is_idle = True
        """False while a command is under way, and after one has failed."""
        self.raise_if_rank_lost: Callable[[RuntimeError], None] = lambda _: None
        """Given a collective's error, it raises `ProcessLost` if a lost rank is the cause."""
        self.is_stop_overdue: Callable[[], bool] = lambda: False
        """Set on rank 0 only."""

    def close(self) -> None:
        del self._group
        abort_nccl_groups()  # Destroying a group waits for its transfers, and the other ranks may have gone.
        dist.destroy_process_group()

    @contextmanager
    def running_command(self) -> Iterator[None]:
        """Wrap a command and all the communication that follows from it."""
        self.is_idle = False
        try:
            yield
        except RuntimeError as error:
            self.raise_if_rank_lost(error)
            raise
        self.is_idle = True

    def send_message(self, rank: int, message: Any) -> None:
        data = torch.frombuffer(bytearray(msgspec.msgpack.encode(message)), dtype=torch.uint8)
        length = torch.tensor([len(data)])
        sends = [dist.isend(part, rank, self._group) for part in (length, data)]
        for send in sends:
            send.wait()  # type: ignore[union-attr]

    def broadcast_message(self, message: Any) -> None:
        for rank in self.others:
            self.send_message(rank, message)

    def receive_message(self, rank: int, message_type: Any) -> Any:
        length = int(self.receive(rank, 1, torch.int64))
        data = self.receive(rank, length, torch.uint8)
        return msgspec.msgpack.decode(data.numpy().data, type=message_type)

    def send(self, rank: int, values: Tensor) -> None:
        dist.send(values.cpu(), rank, self._group)

    def receive(self, rank: int, count: int, dtype: torch.dtype = torch.float32) -> Tensor:
        values = torch.empty(count, dtype=dtype)
        dist.recv(values, rank, self._group)
        return values

    def send_flag(self, flag: bool) -> list[Any]:
        """Send from rank 0 to all others, on a tag of its own. The caller must wait for the returned sends."""
        return [
            dist.isend(torch.tensor([flag], dtype=torch.uint8), rank, self._group, _FLAG_TAG) for rank in self.others
        ]

    def receive_flag(self) -> bool:
        flag = torch.empty(1, dtype=torch.uint8)
        dist.recv(flag, 0, self._group, _FLAG_TAG)
        return bool(flag)

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite `tensor` with rank 0's, on every rank."""
        staged = tensor.cpu().contiguous()
        dist.broadcast(staged, 0, self._group)
        tensor.copy_(staged)


def _gpu_number(device: torch.device) -> int:
    """A hash of the GPU's id, or 0 without a GPU."""
    gpu = gpu_id(device)
    return derive(gpu) if gpu else 0


def _check_gpus_differ(gpu_numbers: list[int]) -> None:
    """Counting the GPUs would not do: a launcher may show each rank only its own."""
    first_ranks: dict[int, int] = {}
    for rank, number in enumerate(gpu_numbers):
        first = first_ranks.setdefault(number, rank)
        if number and first != rank:
            raise UserError(
                f"Ranks {first} and {rank} have the same GPU, which NCCL refuses. "
                "Start one process for each GPU, or add --device cpu."
            )
