"""What each rank of `test_nccl.py` and `test_nccl_link.py` runs, in a process of its own.

They lie apart from the tests so that no rank has to import pytest.
"""

import os
import sys
import time
from contextlib import contextmanager
from functools import partial

import strict
import torch
import torch.distributed as dist
from gpu.one_gpu import share_gpu
from processes import Process, until

from atoll.core.device import pick_device
from atoll.core.errors import PeerLost
from atoll.net.collectives.group_link import GroupLink
from atoll.net.collectives.nccl import AbortableGroup, nccl_group
from atoll.net.collectives.rendezvous import Rendezvous, gloo_group
from atoll.sync.in_flight import SyncMessage

_LARGE = 5000
"""Values of a tensor that a link sends through NCCL."""
_PAUSE_S = 0.3


def run_ranks(program, size, folder, **environment):
    steps = [[share_gpu, partial(_run_rank, program, index, size, folder)] for index in range(size)]
    environment |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [Process([], folder / f"rank{index}", steps[index], environment) for index in range(size)]
    try:
        until(lambda: all(each.process.exitcode == 0 for each in ranks) or any(each.process.exitcode for each in ranks))
        assert not any(each.process.exitcode for each in ranks), "\n".join(each.errors for each in ranks)
    finally:
        for each in ranks:
            each.process.kill()
            each.process.join()


def _run_rank(program, index, size, folder):
    rank = Rank(index, size, folder)
    program(rank)
    rank.meet("end")
    sys.stderr.flush()
    os._exit(0)  # Some programs leave their groups in a deadlock.


class Rank:
    def __init__(self, index, size, folder):
        self.index = index
        self.size = size
        self.device = pick_device("auto")
        self.store = dist.FileStore(str(folder / "store"), -1)

    def meet(self, name):
        self.store.set(f"{name}/{self.index}", "")
        self.store.wait([f"{name}/{other}" for other in range(self.size)])

    def full(self, value, count=4):
        return torch.full((count,), float(value), device=self.device)

    def init_process_group(self):
        backend = dist.get_default_backend_for_device(self.device)
        dist.init_process_group(backend, store=self.store, rank=self.index, world_size=self.size)

    def transfer(self, *operations):
        """Each is a function of torch's, a tensor and a tag. The peer is the other of two ranks."""
        peer = 1 - self.index
        (work,) = dist.batch_isend_irecv([dist.P2POp(how, tensor, peer, tag=tag) for how, tensor, tag in operations])
        return work

    def link(self, uses_nccl=True):
        store = Rendezvous(self.size, {}, self.store.set, self.store.get)
        group = gloo_group(store, self.index, self.size)
        nccl = None
        if uses_nccl:
            nccl = AbortableGroup(nccl_group(store, self.index, self.size, self.device, lambda: None))
        names = list(map(str, range(self.size)))
        return GroupLink(group, store, names, lambda: None, lambda _: 0.0, self.device, nccl)


@contextmanager
def _raises(kind, words=""):
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise RuntimeError(f"{kind} was not raised.")


@contextmanager
def _deadlocks(words="called at gpu/nccl_programs.py"):
    os.environ["STRICT_DEADLOCK_S"] = "0.25"
    with _raises(AssertionError, words):
        yield
    del os.environ["STRICT_DEADLOCK_S"]


# The model's rules.


def transfer_in_order(rank):
    rank.init_process_group()
    with _raises(ValueError):
        dist.all_reduce(torch.ones(4, 4, device=rank.device)[:, 0])
    with _raises((ValueError, RuntimeError)):
        dist.all_reduce(torch.ones(4))
    received = [rank.full(0), rank.full(0)]
    for tag, tensor in enumerate(received):
        if rank.index == 0:
            rank.transfer((dist.isend, rank.full(1 + tag), tag)).wait()
        else:
            rank.transfer((dist.irecv, tensor, 1 - tag)).wait()
    assert [tensor[0].item() for tensor in received] == ([1, 2] if rank.index else [0, 0])
    rank.transfer((dist.isend, rank.full(rank.index), 0), (dist.irecv, received[0], 0)).wait()
    assert received[0][0].item() == 1 - rank.index


def complete_late_then_abort(rank):
    rank.init_process_group()
    dist.all_reduce(rank.full(1))
    values = rank.full(1 + rank.index)
    if rank.index == 0:
        work = dist.all_reduce(values, async_op=True)
        work.wait()
        time.sleep(_PAUSE_S)
        assert work.get_future().done() and not work.is_completed()
    rank.meet("queued")
    if rank.index == 1:
        work = dist.all_reduce(values, async_op=True)
        work.wait()
    assert values[0].item() == 3 and work.is_completed()
    rank.meet("summed")
    if rank.index == 0:
        work = dist.all_reduce(values, async_op=True)
        dist.group.WORLD.abort()
        assert work.is_completed()
        with _raises(dist.DistBackendError):
            work.wait()
        with _raises(dist.DistBackendError, "aborted"):
            dist.all_reduce(values)


def hang_on_dead_peer(rank):
    rank.init_process_group()
    values = rank.full(1)
    dist.all_reduce(values)
    assert values[0].item() == 2
    rank.meet("summed")
    if rank.index == 1:
        rank.store.set("end/1", "")
        os._exit(0)
    dist.all_reduce(values)
    with _deadlocks():
        values[0].item()
    dist.group.WORLD.abort()
    assert values.isnan().all()


def block_in_first_calls(rank):
    rank.init_process_group()
    other_group = dist.new_group()
    if rank.index == 0:
        with _deadlocks("building the communicator"):
            dist.all_reduce(rank.full(1), group=other_group, async_op=True)
    dist.all_reduce(rank.full(1))
    if rank.index == 0:
        with _deadlocks("for its first transfer"):
            rank.transfer((dist.isend, rank.full(1), 0))


def call_groups_in_opposite_orders(rank):
    rank.init_process_group()
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        dist.all_reduce(rank.full(1), group=group)
    order = groups if rank.index == 0 else groups[::-1]
    for work in [dist.all_reduce(rank.full(1), group=group, async_op=True) for group in order]:
        work.wait()
    with _deadlocks():
        rank.full(1).sum().item()


def send_unequal_sizes(rank):
    rank.init_process_group()
    values = rank.full(1, count=4 + rank.index)
    dist.all_reduce(values)
    with _raises(AssertionError, "bytes where"):
        values.sum().item()


def share_a_host_id(rank):
    del os.environ["NCCL_HOSTID"]
    rank.init_process_group()
    with _raises(dist.DistBackendError, "GPU"):
        dist.all_reduce(rank.full(1))


# The link between islands.


def _exchange(rank, link):
    """Large and small tensors, on the GPU on one rank and on the host on the other."""
    device = rank.device if rank.index == 0 else "cpu"
    tensors = [torch.arange(count, dtype=torch.float32).add(rank.index).to(device) for count in (_LARGE, 3)]
    tensors.append(torch.arange(_LARGE + 1, dtype=torch.float32).add(rank.index))
    gathers = [link.all_gather(tensor) for tensor in tensors]
    sums = [link.all_reduce(tensor) for tensor in tensors]
    for tensor, gathered, summed in zip(tensors, gathers, sums, strict=True):
        values = torch.arange(len(tensor), dtype=torch.float32)
        assert summed.wait() is tensor and tensor.cpu().equal(2 * values + 1)
        assert all(part.device == tensor.device for part in gathered.wait())
        assert torch.stack(gathered.wait()).cpu().equal(torch.stack([values, values + 1]))


def exchange_by_nccl(rank):
    link = rank.link()
    _exchange(rank, link)
    if rank.index == 0:
        pending = link.all_gather(rank.full(0, _LARGE))
        assert not pending.ends_within(_PAUSE_S)
        assert rank.full(1).sum().item() == 4, "The GPU computes meanwhile."
    rank.meet("queued")
    if rank.index == 1:
        pending = link.all_gather(rank.full(1, _LARGE))
    assert [part[0].item() for part in pending.wait()] == [0, 1]
    assert rank.index == 1 or pending.seconds >= _PAUSE_S


def exchange_by_gloo(rank):
    _exchange(rank, rank.link(uses_nccl=False))


def count_syncs(rank):
    for uses_nccl in (False, True):
        rank.store = dist.PrefixStore(str(uses_nccl), rank.store)
        link = rank.link(uses_nccl)
        values = rank.full(1, _LARGE)
        with strict.counting() as counts:
            link.all_reduce(values).wait()
            parts = link.all_gather(values).wait()
        assert counts.syncs == 0, counts.sync_sites
        assert counts.kernels["nccl"] == (2 if uses_nccl else 0)
        assert torch.stack(parts).sum().item() == 4 * _LARGE


def abort_a_message(rank):
    """Rank 2 is frozen, and rank 0 notices first. Its abort may complete rank 1's all-gather, with garbage."""
    link = rank.link()
    if rank.index < 2:
        message = SyncMessage(1, rank.index, {}, link.all_gather(rank.full(1, _LARGE)))
    rank.meet("queued")
    if rank.index == 0:
        link.fail("Rank 2 is lost.")
        assert link.frees_device_within(30)
    rank.meet("aborted")
    if rank.index == 1:
        message.arrival.ends_within(_PAUSE_S)
        assert not message.has_arrived
        link.fail("Rank 2 is lost.")
        assert link.frees_device_within(30)
    if rank.index < 2:
        assert not message.has_arrived
        with _raises(PeerLost):
            message.wait()
        torch.accelerator.synchronize()


def give_up_connecting(rank):
    """Rank 1 never comes."""
    deadline = time.monotonic() + _PAUSE_S

    def check():
        if time.monotonic() > deadline:
            raise PeerLost("Rank 1 is lost.")

    if rank.index == 0:
        with _raises(PeerLost):
            nccl_group(rank.store, 0, 2, rank.device, check)
        assert rank.full(1).sum().item() == 4
