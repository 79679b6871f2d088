"""A torch.distributed backend for the strict device that follows NCCL's rules.

- A group has one communicator, whose kernels run in order, each to its end. A send ends only once it is received.
- A group's first call blocks the host until all members have made one. So does its first collective, unless
  `NCCL_RUNTIME_CONNECT` is 0, and a pair's first transfer in each direction.
- Only contiguous device tensors are taken. Tags are ignored, and the two sides' sizes must match.
- A future completes once its work is queued, and `wait` holds up only the stream. `is_completed` is true when the
  kernel has ended, or the communicator has been aborted.
- A dead peer is no error: its kernels hang until `abort`, and then leave garbage. A peer's abort ends the collectives
  that it had not finished with garbage on all members, and with no error.
- Two ranks on one device are refused, unless they differ in `NCCL_HOSTID`.
- With `NCCL_LAUNCH_ORDER_IMPLICIT=1`, a process's kernels run one after the other, as they do before CUDA 12.3. So
  ranks that call their groups in different orders deadlock.

A deadlock raises `AssertionError` with the place of the call. Errors of a network, NCCL's rounding and the limits on
concurrent kernels are not modelled. Calls that atoll does not make are missing, and raise.
"""

import os
from functools import reduce
from types import SimpleNamespace

import torch
import torch.distributed as dist

from strict.communicator import Communicator, Kernel
from strict.deadlock import watched_pids
from strict.memory import is_on_device, to_host

_BACKEND = "strict_nccl"
_REDUCTIONS = [(dist.ReduceOp.SUM, torch.add), (dist.ReduceOp.MAX, torch.maximum), (dist.ReduceOp.MIN, torch.minimum)]


class ProcessGroupNCCL(dist.ProcessGroup):
    class Options:
        def __init__(self):
            self.config = SimpleNamespace()

    def __init__(self, store, rank, size, _options=None):
        super().__init__(rank, size)
        self._store = store
        self._peers = [peer for peer in range(size) if peer != rank]
        self._communicator = None
        store.set(f"pid/{rank}", str(os.getpid()))
        watched_pids.update(int(store.get(f"pid/{member}")) for member in range(size))

    @property
    def group_name(self):
        return dist.distributed_c10d._world.pg_names[self]

    def getBackendName(self):
        return _BACKEND

    def allreduce(self, tensors, options=None):
        (tensor,) = tensors
        wanted = options.reduceOp if options else dist.ReduceOp.SUM
        combine = next(function for operation, function in _REDUCTIONS if wanted == operation)

        def results(received):
            return [reduce(combine, self._in_rank_order(received, tensor))]

        return self._launch(Kernel("all-reduce", True, self._to_all(tensor), self._to_all(tensor), [tensor], results))

    def allgather(self, outputs, tensors, _options=None):
        (parts,) = outputs
        (tensor,) = tensors
        receives = [(peer, parts[peer]) for peer in self._peers]

        def results(received):
            return self._in_rank_order(received, tensor)

        return self._launch(Kernel("all-gather", True, self._to_all(tensor), receives, parts, results))

    def broadcast(self, tensors, options):
        (tensor,) = tensors
        if options.rootRank == self.rank():
            return self._launch(Kernel("broadcast", True, self._to_all(tensor), [], []), tensor)
        return self._launch(Kernel("broadcast", True, [], [(options.rootRank, tensor)], [tensor]))

    def batch_isend_irecv(self, operations):
        sends = [(each.group_peer, each.tensor) for each in operations if each.op is dist.isend]
        receives = [(each.group_peer, each.tensor) for each in operations if each.op is dist.irecv]
        return [self._launch(Kernel("transfer", False, sends, receives, [tensor for _, tensor in receives]))]

    def get_error(self):
        """torch's watchdog sets it after an error of the network, but not after an abort."""
        return torch._C._distributed_c10d.ErrorType.SUCCESS

    def abort(self):
        if self._communicator:
            self._communicator.abort()

    def shutdown(self):
        if self._communicator:
            self._communicator.flush()
            self._communicator.abort()

    def _to_all(self, tensor):
        return [(peer, tensor) for peer in self._peers]

    def _in_rank_order(self, received, own):
        return [*received[: self.rank()], to_host(own).clone(), *received[self.rank() :]]

    def _launch(self, kernel, *others):
        tensors = [*(tensor for _, tensor in kernel.sends), *kernel.outputs, *others]
        if not all(is_on_device(tensor) and tensor.is_contiguous() for tensor in tensors):
            raise ValueError("Tensors must be CUDA and dense")
        if self._communicator is None:
            self._communicator = Communicator(self._store, self.rank(), self.size(), tensors[0].device)
        if tensors[0].device != self._communicator.device:
            raise ValueError(f"This group has been used on {self._communicator.device}, and now on {tensors[0].device}")
        return self._communicator.launch(kernel)


def install():
    dist.Backend.register_backend(_BACKEND, ProcessGroupNCCL, devices=[torch._C._get_privateuse1_backend_name()])
    dist.ProcessGroupNCCL = ProcessGroupNCCL
    dist.is_nccl_available = lambda: torch.strict.kind == "cuda"
    batch_isend_irecv = dist.batch_isend_irecv

    def batch_as_one_kernel(operations):
        """torch hands a group that is written in Python a batch's transfers one by one."""
        group = operations[0].group
        if isinstance(group, ProcessGroupNCCL):
            return group.batch_isend_irecv(operations)
        return batch_isend_irecv(operations)

    dist.batch_isend_irecv = batch_as_one_kernel
