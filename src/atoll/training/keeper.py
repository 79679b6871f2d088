"""An island's checkpoints: where they go, when, and what it resumes from."""

import math
import time
from collections.abc import Callable
from pathlib import Path

from atoll.checkpoint.folder import FolderStore
from atoll.checkpoint.remote import RemoteStore
from atoll.checkpoint.saver import FIRST_S, Saver, interval_s
from atoll.checkpoint.slices import part_of
from atoll.core.errors import UserError
from atoll.training.island import Island
from atoll.training.journal import read_lines
from atoll.training.zo.replay import go_on_from_log, is_replayable, restore


class Keeper:
    def __init__(self, island: Island, pulse: Callable[[], None]) -> None:
        self._island, config = island, island.job.config
        self.folder = FolderStore(island.folder.checkpoints, config.keep_checkpoints, self._warn)
        self.folder.check_writable()
        self._saver = Saver(self.folder, self._saved, pulse)
        self._remote: tuple[RemoteStore, Saver] | None = None
        if config.store:
            if Path(config.store).expanduser().resolve().is_relative_to(self.folder.root.resolve()):
                raise UserError(f"--store {config.store} is where the run keeps its own checkpoints. Give another.")
            store = RemoteStore(config.store, config.keep_checkpoints, island.folder.path, self._warn)
            store.claim(island.job.identity)
            self._remote = store, Saver(store, self._saved, pulse, patience_s=2 * config.failure_timeout)
        self.covered = False
        """Whether another island of this epoch writes this machine's run folder."""
        self.part: tuple[int, int] | None = 0, 1
        """This island's index among those that write to its store, and their count."""
        self.num_failures = 0
        self._began = self._saved_at = time.monotonic()
        self._saved_state: object = None
        island.fences.append(self._fence)

    def resume(self) -> None:
        island, log = self._island, list(read_lines(self._island.folder.metrics)) if is_replayable(self._island) else []
        self._restore()
        go_on_from_log(island, log)

    def _restore(self) -> None:
        island, snapshot = self._island, self.folder.latest()
        where = str(island.folder.path)
        if self._remote and (newer := self._remote[0].latest(snapshot.step if snapshot else -1)):
            snapshot, where = newer, self._remote[0].url
        if snapshot is None:
            if self.folder.steps():
                self._warn("No checkpoint is whole. Unless another island has the run, it starts from step 0.")
            return island.journal.rewind(None)
        restore(island, snapshot)
        island.journal.event("resumed", f"Resuming {where} after step {island.step}.", step=island.step)
        if where == str(island.folder.path):
            self._saved_state = self._state

    def is_due(self) -> bool:
        """By the clock. True once for each checkpoint."""
        saver, now = self._saver, time.monotonic()
        wait_s = FIRST_S
        if saver.writing_s:
            savers = [saver, *(self._remote or ())[1:]]
            cost_s = sum(each.blocked_s + each.cpu_s for each in savers)
            wait_s = interval_s(cost_s, max(each.writing_s for each in savers), now - self._began, self.num_failures)
        if self.covered or saver.busy or now - self._saved_at < wait_s:
            return False
        self._saved_at = now
        return True

    @property
    def store_id(self) -> int | None:
        """Equal for the islands that write to one store."""
        return None if self.covered or not self._remote else self._remote[0].id

    @property
    def cannot_upload(self) -> bool:
        return bool(self._remote and self.part and (self._remote[1].busy or self._is_outpaced))

    def save(self, step_s: float, upload: bool = True) -> None:
        """In the background. `step_s` is about how long it is until the next commit."""
        island, exact = self._island, self._island.is_like_all
        if (self._is_outpaced and step_s < math.inf) or (self.covered and (exact or island.finished)):
            return
        start = time.perf_counter()
        snapshot, room = island.snapshot(), island.spare_bytes // 3
        self._saver.save(snapshot, step_s / 2, room, start, island.folder.path)
        self._saved_at, self._saved_state = time.monotonic(), self._state
        # Where islands differ, one of them writes all of its state.
        if self._remote and self.part and (exact or self.part[0] == 0):
            (store, saver), (index, count) = self._remote, self.part if exact else (0, 1)
            if not upload:
                return self._warn(f"Step {island.step} does not go to {store.url}, which is busy with an earlier one.")
            self._tolerating(saver.wait)
            store.part, part = (island.history, index, count), part_of(snapshot, index, count)
            part = part if index else island.for_others(part)
            saver.save(part, step_s / 2, room, time.perf_counter(), island.folder.path)

    def save_now(self) -> None:
        if self._island.step and self._saved_state != self._state:
            self.save(math.inf)
        self.wait()

    def wait(self) -> None:
        """Until all that has been saved is durable."""
        try:
            self._saver.wait()
        finally:
            if self._remote:
                self._tolerating(self._remote[1].wait)

    @property
    def _is_outpaced(self) -> bool:
        """Another island's clock may ask for more than this one's disk can take."""
        return self._saver.busy and not self._island.job.config.checkpoint_every

    @property
    def _state(self) -> object:
        island = self._island
        return island.step, island.history, island.finished_at, len(island.shares)

    def _fence(self) -> None:
        self._saver.fence()
        if self._remote:
            self._tolerating(self._remote[1].fence)

    def _tolerating(self, work: Callable[[], None]) -> None:
        """A store that is away for a while is no reason to stop training."""
        try:
            work()
        except UserError as error:
            self._warn(f"{error} The run's folder has its checkpoints, and the next one will be tried.")

    def _saved(self, step: int, where: str, costs: dict[str, float]) -> None:
        self._island.journal.event("checkpoint", f"Saved {where}.", step=step, **costs)

    def _warn(self, message: str) -> None:
        self._island.journal.event("warning", message)
