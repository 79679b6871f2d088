"""A model of an NCCL communicator: a queue of kernels that move device tensors. gloo carries their bytes."""

import os
import struct
import threading
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from enum import IntEnum
from queue import SimpleQueue

import torch
import torch.distributed as dist

from strict.counts import count_launch
from strict.deadlock import WatchedFuture
from strict.memory import poison, to_host
from strict.streams import Stream, current_stream

_FOREVER = timedelta(days=365)
_NOTICE = timedelta(seconds=0.2)
_HEADER = struct.Struct("qq")
_SLACK_BYTES = 1 << 20
"""gloo ends the process if a message is longer than its buffer. Within this much, a mismatch is reported instead."""

_last_launched = []
"""The future of this process's last kernel, on any communicator."""


class _Tag(IntEnum):
    TRANSFER = 0
    COLLECTIVE = 1
    CONNECT_TRANSFER = 2
    CONNECT_COLLECTIVE = 3
    ABORT = 4


@dataclass
class Kernel:
    """`sends` and `receives` pair each peer with a device tensor. What is received has that tensor's shape and type."""

    name: str
    is_collective: bool
    sends: Sequence[tuple[int, torch.Tensor]]
    receives: Sequence[tuple[int, torch.Tensor]]
    outputs: Sequence[torch.Tensor]
    results: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]] = list
    """From what was received to the values of the outputs, on the host."""


class Work:
    def __init__(self, communicator, done, end):
        self._communicator = communicator
        self._done = done
        self._end = end
        self._error = None

    def is_completed(self):
        self._error = self._communicator.error
        return self._end.query() or self._error is not None

    def wait(self):
        """Only the stream waits. It raises only an error that `is_completed` has seen."""
        current_stream(self._communicator.device).wait_event(self._end)
        self._communicator.stashed.pop(self._done, None)
        if self._error:
            raise dist.DistBackendError(self._error)
        return True

    def get_future(self):
        future = torch.futures.Future()
        future.set_result(None)
        return future


class Communicator:
    def __init__(self, store, rank, size, device):
        """It blocks until all members have made theirs."""
        self.device = device
        self.error = None
        self.stashed = {}
        """As torch does, it keeps a kernel's tensors alive until a stream has waited for it."""
        self._name = f"rank {rank} of {size}"
        self._peers = [peer for peer in range(size) if peer != rank]
        self._gloo = self._block_host("building the communicator", lambda: _connect(store, rank, size, device))
        self._stream = Stream(device)
        self._connections = set()
        self._lock = threading.Lock()
        self._unfinished = deque()
        self._collectives = []
        self._queue = SimpleQueue()
        threading.Thread(target=self._run_kernels, name="strict-nccl", daemon=True).start()
        threading.Thread(target=self._await_aborts, name="strict-nccl-aborts", daemon=True).start()

    def launch(self, kernel):
        stream = current_stream(self.device)
        if stream.is_capturing():
            raise NotImplementedError("Collectives in a CUDA graph are not modelled.")
        if self.error:
            raise dist.DistBackendError(self.error)
        self._make_connections(kernel)
        count_launch("nccl")
        done = WatchedFuture(f"{self._name} waits for its {kernel.name}")
        self._stream.wait_stream(stream)
        earlier = list(self._stream.pending())
        if os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT") == "1":
            earlier += _last_launched
        _last_launched[:] = [done]
        with self._lock:
            if self.error:
                raise dist.DistBackendError(self.error)
            self._stream.enqueue(done, reads=[tensor for _, tensor in kernel.sends], writes=kernel.outputs)
            self._unfinished.append((done, kernel))
            if kernel.is_collective:
                self._collectives.append(done)
            self.stashed[done] = kernel
            self._queue.put((done, kernel, earlier))
        return Work(self, done, self._stream.record_event())

    def flush(self):
        for done, _ in list(self._unfinished):
            done.result()

    def abort(self):
        with self._lock:
            if self.error:
                return
            self.error = f"NCCL communicator was aborted on {self._name}."
            cut_off = [index for index, done in enumerate(self._collectives) if not done.done()]
            was_busy = bool(self._unfinished)
            self._end_with_garbage([done for done, _ in self._unfinished])
        self._queue.put(None)
        self._stream.query()  # As in NCCL, the kernels have ended when this returns.
        self.stashed.clear()
        if cut_off:
            self._tell_of_abort(cut_off)
        if was_busy:
            self._close_connections()

    def _make_connections(self, kernel):
        if not kernel.is_collective:
            wanted = {("send", peer) for peer, _ in kernel.sends} | {("recv", peer) for peer, _ in kernel.receives}
            fresh = sorted(wanted - self._connections)
            self._connections |= wanted
            tag = _Tag.CONNECT_TRANSFER
        elif not self._collectives and os.environ.get("NCCL_RUNTIME_CONNECT") != "0":
            fresh = [(direction, peer) for direction in ("recv", "send") for peer in self._peers]
            tag = _Tag.CONNECT_COLLECTIVE
        else:
            return

        def connect():
            for work in [getattr(self._gloo, direction)([torch.zeros(1)], peer, tag) for direction, peer in fresh]:
                work.wait(_FOREVER)

        if fresh:
            self._block_host(f"connecting {fresh} for its first {kernel.name}", connect)

    def _block_host(self, action, function):
        future = WatchedFuture(f"{self._name} is blocked in {action}")

        def run():
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, name="strict-nccl-connect", daemon=True).start()
        return future.result()

    def _run_kernels(self):
        while self._run_next_kernel():
            pass

    def _run_next_kernel(self):
        job = self._queue.get()
        if job is None:
            return False
        done, kernel, earlier = job
        for future in earlier:
            _wait_for_ever(future)
        try:
            if not done.done():
                self._finish(done, kernel, self._exchange(kernel))
        except RuntimeError:
            _wait_for_ever(done)  # Between GPUs of one machine, nothing tells NCCL that a peer has died.
        except AssertionError as mismatch:
            done.description = f"{mismatch}, and {done.description}"
            _wait_for_ever(done)
        return True

    def _exchange(self, kernel):
        tag = _Tag.COLLECTIVE if kernel.is_collective else _Tag.TRANSFER
        kind = zlib.crc32(kernel.name.encode())
        buffers = [
            torch.empty(_HEADER.size + like.nbytes + _SLACK_BYTES, dtype=torch.uint8) for _, like in kernel.receives
        ]
        works = [
            self._gloo.recv([buffer], peer, tag) for buffer, (peer, _) in zip(buffers, kernel.receives, strict=True)
        ]
        for peer, tensor in kernel.sends:
            header = torch.frombuffer(bytearray(_HEADER.pack(kind, tensor.nbytes)), dtype=torch.uint8)
            message = torch.cat([header, to_host(tensor).detach().reshape(-1).view(torch.uint8)])
            works.append(self._gloo.send([message], peer, tag))
        for work in works:
            work.wait(_FOREVER)
        received = []
        for buffer, (peer, like) in zip(buffers, kernel.receives, strict=True):
            sent_kind, num_bytes = _HEADER.unpack_from(buffer.numpy())
            assert sent_kind == kind, f"rank {peer} has called another collective"
            assert num_bytes == like.nbytes, f"rank {peer} has sent {num_bytes} bytes where {like.nbytes} were expected"
            received.append(buffer[_HEADER.size :][:num_bytes].view(like.dtype).view(like.shape))
        return received

    def _finish(self, done, kernel, received):
        with self._lock:
            if done.done():
                return
            for output, values in zip(kernel.outputs, kernel.results(received), strict=True):
                to_host(output).copy_(values)
            self._unfinished.popleft()
            done.set_result(None)

    def _end_with_garbage(self, futures):
        ended = [(done, kernel) for done, kernel in self._unfinished if done in futures]
        self._unfinished = deque((done, kernel) for done, kernel in self._unfinished if done not in futures)
        for done, kernel in ended:
            for output in kernel.outputs:
                poison(to_host(output))
            done.set_result(None)

    def _tell_of_abort(self, cut_off):
        span = torch.tensor([cut_off[0], cut_off[-1] + 1])
        works = []
        for peer in self._peers:
            with suppress(RuntimeError):
                works.append(self._gloo.send([span], peer, _Tag.ABORT))
        for work in works:
            with suppress(RuntimeError):
                work.wait(_NOTICE)

    def _await_aborts(self):
        """An aborted kernel skips its copies, but still tells its neighbors that their data is there."""
        span = torch.empty(2, dtype=torch.int64)
        with suppress(RuntimeError):
            self._gloo.recv_anysource([span], _Tag.ABORT).wait(_FOREVER)
            with self._lock:
                self._end_with_garbage(self._collectives[slice(*span.tolist())])

    def _close_connections(self):
        """A receive that times out closes all of gloo's connections, which ends the wait of the kernels' thread."""
        for peer in self._peers:
            with suppress(RuntimeError):
                self._gloo.recv([torch.empty(1)], peer, _Tag.ABORT + 1).wait(timedelta(milliseconds=1))


def _connect(store, rank, size, device):
    uuid = torch.get_device_module(device.type).get_device_properties(device).uuid
    store.set(f"gpu/{rank}", f"{os.environ.get('NCCL_HOSTID', '')} {uuid}")
    gpus = [store.get(f"gpu/{member}") for member in range(size)]
    if len(set(gpus)) < size:
        raise dist.DistBackendError(f"NCCL error: invalid usage. Duplicate GPU detected among {gpus}")
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = _FOREVER
    options._threads = 1
    return dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, options)


def _wait_for_ever(future):
    """Unlike the host's waits, a kernel's may be long: the host can go on without it."""
    ended = threading.Event()
    future.add_done_callback(lambda _: ended.set())
    ended.wait()
