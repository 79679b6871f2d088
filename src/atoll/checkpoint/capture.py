"""Copies a snapshot out while the next forward and backward passes run (DataStates-LLM).

Those passes leave the state alone, so only the next commit has to wait, and only for the copy. At first the copy goes
no faster than its reader, through a few small buffers. If that would take too long, it takes the memory to run ahead,
or the disk if the tensors lie in files.

MPS allows no second thread, so there the training thread makes the copy at once.
"""

import math
import mmap
import shutil
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from atoll.checkpoint import format
from atoll.checkpoint.base import FileChunk, Snapshot
from atoll.core import mapped
from atoll.core.device import allows_side_threads, host_copier
from atoll.core.tensor_file import file_content

CHUNK_BYTES = 8 << 20
_NUM_BUFFERS = 4
POLL_S = 0.2


def _new_buffer(size: int) -> Tensor:
    """Aligned to a page, as a write past the system's cache needs, and given back to the system when dropped."""
    buffer = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        with suppress(AttributeError, OSError):
            buffer.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(buffer, dtype=torch.uint8)


class AsyncCapture:
    """Iterate it once, on any thread, for the files' chunks. The manifest comes last."""

    def __init__(
        self,
        snapshot: Snapshot,
        unhurried_s: float = math.inf,
        max_bytes: float = math.inf,
        scratch: Path | None = None,
    ) -> None:
        """After `unhurried_s`, or once somebody waits at the fence, the copy may hold up to `max_bytes`.

        With mapped tensors it takes no such memory, and runs ahead only into files under `scratch`.
        """
        self._snapshot = snapshot
        self._files = {group: file_content(tensors) for group, tensors in snapshot.tensors.items()}
        blocks = [block for blocks in self._files.values() for block in blocks]
        num_bytes = sum(map(len, blocks))
        self._chunk_bytes = min(CHUNK_BYTES, num_bytes + 1)
        self._disk_bytes = 0
        self._allocator = mapped.MmapAllocator(scratch) if scratch else None
        if any(map(mapped.is_mapped, blocks)):
            self._chunk_bytes = min(self._chunk_bytes, mapped.CHUNK_BYTES)
            max_bytes = 0
            # The checkpoint itself may go to that disk, and other captures may be under way.
            self._disk_bytes = (shutil.disk_usage(scratch).free - num_bytes) // 3 if scratch else 0
        devices = {block.device for block in blocks}
        self._copy = host_copier(devices)
        self._hurry_at = time.monotonic() + unhurried_s
        self._max_chunks = max(_NUM_BUFFERS, max_bytes / CHUNK_BYTES)
        self._changed = threading.Condition()
        self._filled: deque[tuple[str, Tensor, int]] = deque()
        self._spare: list[Tensor] = []
        self._copied = self._cancelled = False
        self._error: BaseException | None = None
        self.cpu_s = 0.0
        self._progress_at = time.monotonic()
        self._has_thread = all(map(allows_side_threads, devices))
        self._heartbeat: Callable[[], None] = lambda: None
        if self._has_thread:
            threading.Thread(target=self._copy_all, name="atoll-capture", daemon=False).start()

    def copy_if_threadless(self, heartbeat: Callable[[], None]) -> None:
        """Call it once the reader can start. If the device allows no second thread, it makes the whole copy."""
        if not self._has_thread:
            self._hurry_at = 0.0
            self._heartbeat = heartbeat
            self._copy_all()

    def fence(self, heartbeat: Callable[[], None]) -> None:
        """When this returns, the snapshot's tensors may change."""
        with self._changed:
            self._hurry_at = 0.0
            self._changed.notify_all()
            while not self._changed.wait_for(lambda: self._copied, POLL_S):
                self.heartbeat_if_progressing(heartbeat)

    def heartbeat_if_progressing(self, heartbeat: Callable[[], None]) -> None:
        """A process that waits for a hung disk is stuck, and must not look alive."""
        if time.monotonic() - self._progress_at < 2 * POLL_S:
            heartbeat()

    def cancel(self) -> None:
        """Stops the copy, for a reader that gives up."""
        with self._changed:
            self._cancelled = True
            self._filled.clear()
            self._changed.notify_all()

    def __iter__(self) -> Iterator[FileChunk]:
        checksums = {group: format.new_checksum() for group in self._files}
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._filled or self._copied)
                if self._error or self._cancelled:
                    raise self._error or ConnectionAbortedError("the snapshot was given up")
                if not self._filled:
                    break
                group, buffer, size = self._filled.popleft()
            data = buffer.numpy().data[:size]
            checksums[group].update(data)
            yield f"{group}.safetensors", data
            mapped.release(buffer)
            with self._changed:
                if not mapped.is_mapped(buffer):
                    self._spare = [*self._spare, buffer][-_NUM_BUFFERS:]
                self._progress_at = time.monotonic()
                self._changed.notify_all()
        self._spare.clear()
        digests = {group: checksum.hexdigest() for group, checksum in checksums.items()}
        yield format.MANIFEST, memoryview(format.manifest(self._snapshot, digests))

    def _copy_all(self) -> None:
        cpu_before_s = time.thread_time()
        try:
            for group, blocks in self._files.items():
                self._copy_file(group, deque(blocks))
        except BaseException as error:
            self._error = error
        with self._changed:
            self._copied = True
            self.cpu_s = time.thread_time() - cpu_before_s
            self._changed.notify_all()

    def _copy_file(self, group: str, blocks: deque[Tensor]) -> None:
        while blocks:
            buffer = self._take_buffer()
            if buffer is None:
                return
            size = 0
            mapped.reserve(buffer)
            while blocks and size < len(buffer):
                block = blocks.popleft()
                room = len(buffer) - size
                if len(block) > room:
                    blocks.appendleft(block[room:])
                fitting = block[:room]
                self._copy(buffer[size : size + len(fitting)], fitting)
                mapped.release(fitting)
                size += len(fitting)
            mapped.release(buffer)
            with self._changed:
                self._filled.append((group, buffer, size))
                self._progress_at = time.monotonic()
                self._changed.notify_all()
            self._heartbeat()

    def _take_buffer(self) -> Tensor | None:
        """Waits until the copy may use another buffer. Returns None if the capture was cancelled."""

        def has_room() -> bool:
            if self._cancelled:
                return True
            if time.monotonic() < self._hurry_at:
                return len(self._filled) < _NUM_BUFFERS
            return self._disk_bytes > 0 or len(self._filled) < self._max_chunks

        with self._changed:
            while not self._changed.wait_for(has_room, 0.05):
                pass
            if self._cancelled:
                return None
            if self._allocator and len(self._filled) >= self._max_chunks and self._disk_bytes > 0:
                self._disk_bytes -= self._chunk_bytes
                return self._allocator.zeros([self._chunk_bytes], torch.uint8)
            return self._spare.pop() if self._spare else _new_buffer(self._chunk_bytes)
