"""Copies stage checkpoints to other islands in the background, in the time that activations leave on the links."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue

import torch
from msgspec import Struct

from atoll.checkpoint.format import FILE_NAME
from atoll.core.errors import AtollError, PeerLost, ProtocolError, describe
from atoll.core.files import replace_folder
from atoll.net.collectives.topics import Topic
from atoll.training.pool.stage_store import StageStore, is_stage_name

_MAX_CHUNK_BYTES = 16 << 20
_MIN_CHUNK_BYTES = 16 << 10
_CHUNK_S = 0.2
"""How long a chunk should take on the link, which is the longest that it holds up a micro-batch."""
_POLL_S = 0.1


class Chunk(Struct, tag=True):
    """Its body is the next bytes of a file of a stage checkpoint."""

    name: str
    file: str


class CopyEnd(Struct, tag=True):
    name: str


class ChunkAck(Struct, tag=True):
    """The last message has been written to the disk."""


MirrorMessage = Chunk | CopyEnd | ChunkAck


@dataclass
class _Arriving:
    name: str
    folder: Path
    stack: ExitStack
    num_bytes: int = 0


@dataclass
class _Transfer:
    name: str
    targets: Sequence[int]
    is_urgent: bool
    done: threading.Event = field(default_factory=threading.Event)


class StageMirror:
    """It lasts for one generation. What has not arrived whole by its end is dropped."""

    def __init__(
        self, topic: Topic[MirrorMessage], store: StageStore, max_bytes: int, on_arrival: Callable[[str], None]
    ) -> None:
        """`on_arrival` is called on another thread with each name. No stage checkpoint is larger than `max_bytes`."""
        self._topic = topic
        self._store = store
        self._max_bytes = max_bytes
        self._on_arrival = on_arrival
        self.bytes_per_s = float(_MIN_CHUNK_BYTES)
        """Of the slowest link."""
        self._achieved_bytes_per_s = 0.0
        """Of the last chunk. A long round trip makes small messages understate a link, so chunks grow by this."""
        self._failure: Exception | None = None
        self._transfers: SimpleQueue[_Transfer] = SimpleQueue()
        self._last: _Transfer | None = None
        self._acks = threading.Semaphore(0)
        self._arriving: dict[int, _Arriving] = {}
        self._closed = threading.Event()
        self._threads = [
            threading.Thread(target=self._run, args=(work,), name="atoll-mirror", daemon=True)
            for work in (self._send_all, self._receive_all)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def busy(self) -> bool:
        self.check()
        return self._last is not None and not self._last.done.is_set()

    def send(self, name: str, targets: Sequence[int], is_urgent: bool) -> None:
        """Unless it `is_urgent`, it takes half of the link's time at the most."""
        if targets:
            self._last = _Transfer(name, targets, is_urgent)
            self._transfers.put(self._last)

    def wait(self, check: Callable[[], None]) -> None:
        """Until the targets have all that was sent on their disks."""
        while self._last and not self._last.done.wait(_POLL_S):
            check()
            self.check()

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except OSError as error:
            self._failure = AtollError(f"Cannot keep a stage checkpoint in {self._store.root}: {describe(error)}.")
        except AtollError as error:
            self._failure = error

    def _send_all(self) -> None:
        while not self._closed.is_set():
            try:
                transfer = self._transfers.get(timeout=_POLL_S)
            except Empty:
                continue
            for message, body in self._messages(transfer):
                start = time.perf_counter()
                self._topic.post(transfer.targets, message, body)
                for _ in transfer.targets:
                    while not self._acks.acquire(timeout=_POLL_S):
                        if self._closed.is_set():
                            return
                seconds = time.perf_counter() - start
                if len(body) < self._chunk_bytes(len(transfer.targets)) // 2:
                    continue  # Its time was mostly the round trip, during which the link was free.
                self._achieved_bytes_per_s = len(body) * len(transfer.targets) / seconds
                if not transfer.is_urgent and self._closed.wait(min(seconds, 2 * _CHUNK_S)):
                    return
            transfer.done.set()

    def _messages(self, transfer: _Transfer) -> Iterator[tuple[MirrorMessage, torch.Tensor]]:
        for path in sorted((self._store.root / transfer.name).iterdir()):
            with path.open("rb") as file:
                while data := file.read(self._chunk_bytes(len(transfer.targets))):
                    yield Chunk(transfer.name, path.name), torch.frombuffer(bytearray(data), dtype=torch.uint8)
        yield CopyEnd(transfer.name), torch.empty(0, dtype=torch.uint8)

    def _chunk_bytes(self, num_targets: int) -> int:
        bytes_per_s = max(self.bytes_per_s, self._achieved_bytes_per_s)
        return int(min(max(bytes_per_s * _CHUNK_S / num_targets, _MIN_CHUNK_BYTES), _MAX_CHUNK_BYTES))

    def _receive_all(self) -> None:
        with self._dropping_the_rest():
            while not self._closed.is_set():
                received = self._topic.poll(_POLL_S)
                if received is None:
                    continue
                match received.message:
                    case ChunkAck():
                        self._acks.release()
                    case Chunk() as chunk:
                        self._write(received.sender, chunk, received.body)
                        self._topic.post([received.sender], ChunkAck())
                    case CopyEnd(name):
                        self._finish(received.sender, name)
                        self._topic.post([received.sender], ChunkAck())

    def _write(self, sender: int, chunk: Chunk, body: torch.Tensor) -> None:
        if not (is_stage_name(chunk.name) and FILE_NAME.fullmatch(chunk.file)):
            raise ProtocolError("An island sent a file that no checkpoint has.")
        if sender not in self._arriving:
            stack = ExitStack()
            folder = stack.enter_context(replace_folder(self._store.root / chunk.name))
            self._arriving[sender] = _Arriving(chunk.name, folder, stack)
        arriving = self._arriving[sender]
        arriving.num_bytes += len(body)
        if chunk.name != arriving.name or arriving.num_bytes > self._max_bytes:
            raise ProtocolError("An island sent more than a checkpoint of this model can hold.")
        with (arriving.folder / chunk.file).open("ab") as file:
            file.write(body.numpy().data)

    def _finish(self, sender: int, name: str) -> None:
        if sender not in self._arriving or self._arriving[sender].name != name:
            raise ProtocolError("An island ended a stage checkpoint that it had not begun.")
        self._arriving.pop(sender).stack.close()
        if self._store.verify(name):
            self._on_arrival(name)

    @contextmanager
    def _dropping_the_rest(self) -> Iterator[None]:
        try:
            yield
        finally:
            for arriving in self._arriving.values():
                # With an error, the unfinished folder is removed and does not take its place.
                arriving.stack.__exit__(PeerLost, PeerLost("The generation is over."), None)
