"""An island's checkpoints: where they go, when, and what it resumes from."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from atoll.checkpoint.base import Snapshot
from atoll.checkpoint.best import best_of, read_scores
from atoll.checkpoint.folder import FolderStore
from atoll.checkpoint.format import read
from atoll.checkpoint.saver import FIRST_S, AsyncSaver, interval_s
from atoll.checkpoint.uploader import Uploader, UploadPart
from atoll.training.parts import training_parts
from atoll.training.state import PRIVATE_GROUP, TrainState


class CheckpointManager:
    def __init__(self, island: TrainState, pulse: Callable[[], None], uploader: Uploader | None = None) -> None:
        """`uploader` copies finished checkpoints to `--store`. Its owner waits for it; this class never does."""
        self._island = island
        self._uploader = uploader
        self.replay = training_parts(island.job.config).replay(island)
        self._scores = partial(read_scores, island.folder.metrics)
        if uploader:
            self.folder = uploader.folder
        else:
            keep = island.job.config.keep_checkpoints
            self.folder = FolderStore(island.folder.checkpoints, keep, self._warn, self._scores)
        self.folder.check_writable()
        self._saver = AsyncSaver(self.folder, self._saved, pulse)
        self._after_save: Callable[[str], None] | None = None
        """What follows the save that is under way. It is given the finished checkpoint's folder."""
        self.covered = False
        """Whether another island of this epoch writes this machine's run folder."""
        self.part: tuple[int, int] | None = 0, 1
        """This island's index among those that write to its store, and their count."""
        self.num_failures = 0
        self._began = self._saved_at = time.monotonic()
        self._saved_state: object = None
        island.fences.append(self._saver.fence)

    def resume(self) -> None:
        self.replay.resume(self._restore)
        if self._uploader:
            self._uploader.download_best()

    def _restore(self) -> None:
        island = self._island
        snapshot = self.folder.latest()
        where = str(island.folder.path)
        if self._uploader and (newer := self._uploader.store.latest(snapshot.step if snapshot else -1)):
            snapshot = newer
            where = self._uploader.store.url
        if snapshot is None:
            if self.folder.steps():
                self._warn("No checkpoint is whole. Unless another island has the run, it starts from step 0.")
            return island.logger.rewind(None)
        self.replay.restore(snapshot)
        island.logger.event("resumed", f"Resuming {where} after step {island.step}.", step=island.step)
        if where == str(island.folder.path):
            self._saved_state = self._state

    def is_due(self) -> bool:
        """By the clock. True once for each checkpoint."""
        saver = self._saver
        now = time.monotonic()
        wait_s = FIRST_S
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
        """Whether no evaluation after training has been better than this step's. All islands give one answer."""
        scores = self._scores()
        return best_of(scores, scores) == step

    def save(self, step_s: float, upload: bool = True, is_best: bool = False) -> None:
        """In the background. `step_s` is about how long it is until the next commit.

        The best checkpoint is never left out: it waits for a busy disk, and is uploaded once a busy store is free.
        """
        if self._is_covered or (self._is_outpaced and step_s < math.inf and not is_best):
            return
        uploader = self._uploader
        part = self._own_part()
        if not (uploader and part):
            return self._save(step_s, None)
        if not (upload or is_best):
            self._warn(
                f"Step {self._island.step} does not go to {uploader.store.url}, which is busy with an earlier one."
            )
        view = self._store_view()

        def queue_upload(folder: str) -> None:
            if upload:
                uploader.upload(view(read(Path(folder), verify=False)), part)
            if part.rank == 0:
                uploader.upload_best(view)

        self._save(step_s, queue_upload)

    def save_now(self) -> None:
        """The last checkpoint of this process. When this returns, it is in the run's folder and queued for upload."""
        island = self._island
        is_new = self._saved_state != self._state
        if island.step and is_new and not self._is_covered:
            self._save(math.inf, None)
        self.wait()
        if not (self._uploader and self.part and island.step) or self.covered:
            return
        view = self._store_view()
        if part := self._own_part():
            checkpoint = view(read(self.folder.path(island.step), verify=False))
            self._uploader.upload(checkpoint, part, is_last=True, unless_stored=not is_new)
        self._uploader.upload_best(view, is_last=True)
        if island.finished:
            self._uploader.download_best()

    def wait(self) -> None:
        """Until all that has been saved is durable in the run's folder."""
        self._saver.wait()

    def _own_part(self) -> UploadPart | None:
        """Islands with equal states each upload a slice. Where they differ, the first uploads all of its own."""
        if not self.part:
            return None
        index, count = self.part
        if self._island.is_like_all:
            return UploadPart(self._island.history, index, count)
        return None if index else UploadPart(self._island.history, 0, 1)

    def _save(self, step_s: float, then: Callable[[str], None] | None) -> None:
        island = self._island
        start = time.perf_counter()
        self._saver.wait()
        self._after_save = then
        self._saver.save(island.snapshot(), step_s / 2, island.spare_bytes // 3, start, island.folder.path)
        self._saved_at, self._saved_state = time.monotonic(), self._state

    def _store_view(self) -> Callable[[Snapshot], Snapshot]:
        """What the store gets of a checkpoint: the logs as they are now, and nothing that is private to a site."""
        logs = self._island.for_others(Snapshot(0, {}, {})).tensors
        return partial(_with_logs, logs)

    @property
    def _is_covered(self) -> bool:
        """Whether another island of this machine saves the same state."""
        return self.covered and (self._island.is_like_all or self._island.finished)

    @property
    def _is_outpaced(self) -> bool:
        """Another island's clock may ask for more than this one's disk can take."""
        return self._saver.busy and not self._island.job.config.checkpoint_every

    @property
    def _state(self) -> object:
        island = self._island
        return island.step, island.history, island.finished_at, len(island.shares)

    def _saved(self, step: int, where: str, costs: dict[str, float]) -> None:
        self._island.logger.event("checkpoint", f"Saved {where}.", step=step, **costs)
        if self._after_save:
            self._after_save(where)

    def _warn(self, message: str) -> None:
        self._island.logger.event("warning", message)


def _with_logs(logs: Mapping[str, Mapping[str, Tensor]], checkpoint: Snapshot) -> Snapshot:
    shared = {group: tensors for group, tensors in checkpoint.tensors.items() if group != PRIVATE_GROUP}
    return replace(checkpoint, tensors={**shared, **logs})
