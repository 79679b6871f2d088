"""Decides when an island saves a checkpoint, where it goes, and which one the island resumes from."""

import math
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from atoll.checkpoint.base import Snapshot, Store
from atoll.checkpoint.best import best_of, read_scores
from atoll.checkpoint.folder import FolderStore
from atoll.checkpoint.format import read
from atoll.checkpoint.saver import FIRST_INTERVAL_S, AsyncSaver, interval_s
from atoll.checkpoint.uploader import Uploader, UploadPart
from atoll.core.mapped import MmapAllocator
from atoll.training.parts import training_parts
from atoll.training.state import PRIVATE_GROUP, TrainState


class CheckpointManager:
    def __init__(self, state: TrainState, heartbeat: Callable[[], None], uploader: Uploader | None = None) -> None:
        """`uploader` copies finished checkpoints to `--store`. Its owner waits for it; this class never does."""
        self._state = state
        self._uploader = uploader
        self.replay = training_parts(state.job.config).replay(state)
        self._scores = partial(read_scores, state.folder.metrics)
        if uploader:
            self.folder = uploader.folder
        else:
            keep = state.job.config.keep_checkpoints
            self.folder = FolderStore(state.folder.checkpoints, keep, self._warn, self._scores)
        self.folder.check_writable()
        self._saver = AsyncSaver(self._saving_store, self._on_saved, heartbeat)
        self._after_save: Callable[[str], None] | None = None
        """What follows the save that is under way. It is given the finished checkpoint's folder."""
        self.covered = False
        """Whether another island of this generation writes this machine's run folder."""
        self.part: tuple[int, int] | None = 0, 1
        """This island's index among those that write to its store, and their count."""
        self.num_failures = 0
        self._began = self._saved_at = time.monotonic()
        self._saved_version: object = None
        state.fences.append(self._saver.fence)

    @property
    def _saving_store(self) -> Store:
        return self.folder

    def resume(self) -> None:
        self.replay.resume(self._restore)
        if self._uploader:
            self._uploader.download_best()

    def _restore(self) -> None:
        state = self._state
        snapshot = self.folder.latest()
        where = str(state.folder.path)
        if self._uploader:
            newer = self._uploader.store.latest(after_step=snapshot.step if snapshot else -1)
            if newer:
                snapshot = newer
                where = self._uploader.store.url
        if snapshot is None:
            if self.folder.steps():
                self._warn("No checkpoint is whole. Unless another island has the run, it starts from step 0.")
            state.logger.rewind(None)
            return
        self.replay.restore(snapshot)
        state.logger.event("resumed", f"Resuming {where} after step {state.step}.", step=state.step)
        if where == str(state.folder.path):
            self._saved_version = self._version

    def is_due(self) -> bool:
        """Whether it is time for a checkpoint. It is true once for each."""
        saver = self._saver
        now = time.monotonic()
        wait_s = FIRST_INTERVAL_S
        if saver.writing_s:
            cost_s = saver.blocked_s + saver.cpu_s + (self._uploader.cpu_s if self._uploader else 0.0)
            wait_s = interval_s(cost_s, saver.writing_s, now - self._began, self.num_failures)
        if self.covered or saver.busy or now - self._saved_at < wait_s:
            return False
        self._saved_at = now
        return True

    @property
    def store_id(self) -> int | None:
        """Equal for the islands that write to one store."""
        return None if self.covered or not self._uploader else self._uploader.store.id

    @property
    def cannot_upload(self) -> bool:
        # The saver is asked first, because it hands its checkpoint to the uploader before it is done.
        return bool(self._uploader and self.part and (self._saver.busy or self._uploader.busy))

    def is_best(self, step: int) -> bool:
        """Whether no evaluation after training has been better than this step's. All islands agree on it."""
        scores = self._scores()
        return best_of(scores, scores) == step

    def lacks_best(self, step: int) -> bool:
        """Whether this step is the best, and this island has no checkpoint of it, as after a fault."""
        if not self.is_best(step):
            return False
        self.wait()
        return step not in self.folder.steps()

    def save(self, step_s: float, upload: bool = True, is_best: bool = False) -> None:
        """Saves in the background. `step_s` is about how long it is until the next commit.

        The best checkpoint is never left out: it waits for a busy disk, and is uploaded once a busy store is free.
        """
        if self._is_covered or (self._is_outpaced and step_s < math.inf and not is_best):
            return
        uploader = self._uploader
        part = self._own_part()
        if not (uploader and part):
            self._save(step_s, None)
            return
        if not (upload or is_best):
            self._warn(
                f"Step {self._state.step} does not go to {uploader.store.url}, which is busy with an earlier one."
            )
        view = self._store_view()

        def queue_upload(folder: str) -> None:
            if upload:
                uploader.upload(view(read_for_upload(Path(folder))), part)
            if part.rank == 0:
                uploader.upload_best(view)

        self._save(step_s, queue_upload)

    def after_step(self, step_s: float, may_send: bool) -> None:
        """Follows any `save` of the step. `may_send` says that no island is busy with an earlier checkpoint.

        This and the next two are for a pool, where no island has the whole state. All islands call them together.
        """

    def before_departure(self) -> None:
        """An island is about to leave the run."""

    def before_finish(self) -> None:
        """The last step has been evaluated."""

    def save_now(self) -> None:
        """Saves this process's last checkpoint. On return, it is in the run's folder and queued for upload."""
        state = self._state
        is_new = self._saved_version != self._version
        if state.step and is_new and not self._is_covered:
            self._save(math.inf, None)
        self.wait()
        if not (self._uploader and self.part and state.step) or self.covered:
            return
        view = self._store_view()
        if part := self._own_part():
            checkpoint = view(read_for_upload(self.folder.path(state.step)))
            self._uploader.upload(checkpoint, part, is_last=True, unless_stored=not is_new)
        self._uploader.upload_best(view, is_last=True)
        if state.finished:
            self._uploader.download_best()

    def wait(self) -> None:
        """Blocks until all that has been saved is durable in the run's folder."""
        self._saver.wait()

    def _own_part(self) -> UploadPart | None:
        """Islands with equal states each upload a slice. Where they differ, the first uploads all of its own."""
        if not self.part:
            return None
        index, count = self.part
        if self._state.is_replicated:
            return UploadPart(self._state.history, index, count)
        return None if index else UploadPart(self._state.history, 0, 1)

    def _save(self, step_s: float, after_save: Callable[[str], None] | None) -> None:
        state = self._state
        start = time.perf_counter()
        self._saver.wait()
        self._after_save = after_save
        self._saver.save(
            state.snapshot(),
            unhurried_s=step_s / 2,
            max_bytes=state.spare_bytes // 3,
            start=start,
            scratch=state.folder.path,
        )
        self._saved_at = time.monotonic()
        self._saved_version = self._version

    def _store_view(self) -> Callable[[Snapshot], Snapshot]:
        """What the store gets of a checkpoint: the logs as they are now, and nothing that is private to a site."""
        logs = self._state.for_others(Snapshot(0, {}, {})).tensors
        return partial(_with_logs, logs)

    @property
    def _is_covered(self) -> bool:
        """Whether another island of this machine saves the same state."""
        return self.covered and (self._state.is_replicated or self._state.finished)

    @property
    def _is_outpaced(self) -> bool:
        """Whether another island's schedule asks for more checkpoints than this island's disk can take."""
        return self._saver.busy and not self._state.job.config.checkpoint_every

    @property
    def _version(self) -> object:
        """Changes whenever there is something new to save."""
        state = self._state
        return state.step, state.history, state.finished_at, len(state.shares)

    def _on_saved(self, step: int, where: str, costs: dict[str, float]) -> None:
        self._state.logger.event("checkpoint", f"Saved {where}.", step=step, **costs)
        if self._after_save:
            self._after_save(where)

    def _warn(self, message: str) -> None:
        self._state.logger.event("warning", message)


def read_for_upload(folder: Path) -> Snapshot:
    """A checkpoint that has just been written. Later saves may replace or delete it while the upload goes on."""
    checkpoint = read(folder, verify=False)
    if sys.platform != "win32":
        return checkpoint
    # Windows allows neither while its files are mapped.
    copy = MmapAllocator(folder.parent).put
    tensors = {
        group: {name: copy(tensor) for name, tensor in named.items()} for group, named in checkpoint.tensors.items()
    }
    return replace(checkpoint, tensors=tensors)


def _with_logs(logs: Mapping[str, Mapping[str, Tensor]], checkpoint: Snapshot) -> Snapshot:
    shared = {group: tensors for group, tensors in checkpoint.tensors.items() if group != PRIVATE_GROUP}
    return replace(checkpoint, tensors={**shared, **logs})
