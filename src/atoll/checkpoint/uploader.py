"""Copies finished checkpoints from the run's folder to its remote store, in the background and however slowly.

An upload reads mapped files, which outlive their names. So it never touches the live training state, and the run's
folder may prune a checkpoint while it is being sent.
"""

import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from atoll.checkpoint.base import DamagedCheckpoint, Snapshot
from atoll.checkpoint.best import Scores, best_of
from atoll.checkpoint.folder import FolderStore
from atoll.checkpoint.format import file_chunks, read
from atoll.checkpoint.remote import RemoteStore
from atoll.checkpoint.slices import part_of
from atoll.core.errors import AtollError, describe_failure

RETRY_DELAYS_S = (1.0, 3.0, 9.0)


class UploadPart(NamedTuple):
    """Which slice of a checkpoint one island uploads."""

    history: str
    rank: int
    size: int


@dataclass(frozen=True)
class _Transfer:
    run: Callable[[], None]
    is_last: bool = False
    """No later checkpoint will make up for it, so its failure is the command's."""
    kind: str | None = None
    """A transfer replaces a waiting one of the same kind."""


class Uploader:
    """One transfer at a time, in order. Only `wait` blocks."""

    def __init__(self, store: RemoteStore, folder: FolderStore, scores: Scores, on_event: Callable[..., Any]) -> None:
        """`on_event(kind, message, **details)` is called in the background."""
        self.store = store
        self.folder = folder
        self._scores = scores
        self._on_event = on_event
        self._changed = threading.Condition()
        self._waiting: deque[_Transfer] = deque()
        self.failure: str | None = None
        """Why a transfer that was marked `is_last` has been given up."""
        self._sliced_step: int | None = None
        """The last step of which this island has sent a slice. The other slices may still be on their way."""
        self.busy = False
        self.cpu_s = 0.0
        """The CPU time of the last upload."""

    def upload(
        self, checkpoint: Snapshot, part: UploadPart, is_last: bool = False, unless_stored: bool = False
    ) -> None:
        """Queue this island's part of a checkpoint, whose tensors must not change."""

        def run() -> None:
            if not unless_stored:
                self._send(checkpoint, part)
            elif checkpoint.step not in self.store.steps():
                self._send(checkpoint, part if part.size > 1 else _unsliced_part())

        self._submit(_Transfer(run, is_last))

    def upload_best(self, view: Callable[[Snapshot], Snapshot], is_last: bool = False) -> None:
        """Queue the best evaluated checkpoint, if the store lacks it when its turn comes. The store gets its `view`."""
        self._submit(_Transfer(partial(self._upload_best, view), is_last, "upload best"))

    def download_best(self) -> None:
        """Queue a download of the best evaluated checkpoint, if only the store has it."""
        if self._scores():
            self._submit(_Transfer(self._download_best, kind="download best"))

    def wait(self, timeout_s: float | None = None) -> bool:
        """Blocks until every transfer has succeeded or been given up. False means that the time ran out."""
        with self._changed:
            return self._changed.wait_for(lambda: not self.busy, timeout_s)

    def _submit(self, transfer: _Transfer) -> None:
        with self._changed:
            if transfer.kind:
                self._waiting = deque(other for other in self._waiting if other.kind != transfer.kind)
            self._waiting.append(transfer)
            if not self.busy:
                self.busy = True
                # A daemon, so that a store that hangs cannot keep an interrupted process alive.
                threading.Thread(target=self._work, name="atoll-upload", daemon=True).start()

    def _work(self) -> None:
        while True:
            with self._changed:
                if not self._waiting:
                    self.busy = False
                    self._changed.notify_all()
                    return
                transfer = self._waiting.popleft()
            try:
                self._attempt(transfer)
            except Exception as error:  # Whatever it is, `wait` must return.
                self._give_up(transfer, describe_failure(error))

    def _attempt(self, transfer: _Transfer) -> None:
        for delay_s in RETRY_DELAYS_S:
            try:
                return transfer.run()
            except AtollError as error:
                self._on_event("retrying", f"{describe_failure(error)}. Trying again in {delay_s:g} s.")
                time.sleep(delay_s)
        transfer.run()

    def _give_up(self, transfer: _Transfer, cause: str) -> None:
        if transfer.is_last:
            self.failure = cause
            with self._changed:
                self._waiting.clear()
        else:
            with suppress(OSError):  # A full disk must not end this thread.
                self._on_event("warning", f"{cause}. Training goes on, and the next checkpoint will be tried.")

    def _send(self, checkpoint: Snapshot, part: UploadPart) -> None:
        start = time.perf_counter()
        cpu_before_s = time.thread_time()
        own = _slice(checkpoint, part)
        num_bytes = sum(tensor.nbytes for named in own.tensors.values() for tensor in named.values())
        self.store.part = part
        where = self.store.write(own.step, file_chunks(own), num_bytes)
        if part.size > 1:
            self._sliced_step = own.step
        self.cpu_s = time.thread_time() - cpu_before_s
        costs = {"blocked_s": 0.0, "cpu_s": self.cpu_s, "writing_s": time.perf_counter() - start}
        self._on_event("checkpoint", f"Saved {where}.", step=own.step, **costs)

    def _upload_best(self, view: Callable[[Snapshot], Snapshot]) -> None:
        scores = self._scores()
        if not scores:
            return
        stored = self.store.steps()
        step = best_of([*self.folder.steps(), *stored], scores)
        if step is None or step in stored or step == self._sliced_step:
            return
        try:
            checkpoint = read(self.folder.path(step))
        except DamagedCheckpoint as error:
            # If it is gone, a better one has taken its place, and is next.
            if self.folder.path(step).exists():
                self._on_event("warning", f"{error} It does not go to {self.store.url}.")
            return
        self._send(view(checkpoint), _unsliced_part())

    def _download_best(self) -> None:
        held = self.folder.steps()
        step = best_of([*held, *self.store.steps()], self._scores())
        if step is None or step in held:
            return
        if checkpoint := self.store.fetch(step):
            self.folder.insert(step, file_chunks(checkpoint))
            self._on_event("downloaded", f"Downloaded the best checkpoint to {self.folder.path(step)}.", step=step)


def _slice(checkpoint: Snapshot, part: UploadPart) -> Snapshot:
    """The islands' logs differ even where their states are equal, so the first part holds its own, uncut."""
    state = dict(checkpoint.tensors)
    logs = state.pop("log", None)
    own = part_of(replace(checkpoint, tensors=state), part.rank, part.size)
    if logs is None or part.rank:
        return own
    return replace(own, tensors={**own.tensors, "log": logs})


def _unsliced_part() -> UploadPart:
    """The part for a whole checkpoint that other islands may be uploading too, unknown to this one."""
    return UploadPart(secrets.token_hex(4), 0, 1)
