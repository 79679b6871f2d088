"""The checkpoints of a pool. Each island saves its own stage, and copies of the others' arrive in the background."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from atoll.checkpoint.base import FileChunk, Snapshot, Store
from atoll.checkpoint.best import best_of
from atoll.checkpoint.format import file_chunks, read
from atoll.checkpoint.uploader import Uploader, UploadPart
from atoll.core.mapped import MmapAllocator
from atoll.core.units import duration
from atoll.net.collectives.objects import all_gather_objects
from atoll.training.artifacts.checkpoint_manager import CheckpointManager, read_for_upload
from atoll.training.artifacts.checkpoint_metadata import read_metadata
from atoll.training.artifacts.migrations import upgrade_snapshot
from atoll.training.executors.pooled.units import StateTensors
from atoll.training.pool.generation import PoolGeneration
from atoll.training.pool.moves import StateMover, tensors_of
from atoll.training.pool.recovery import START, Move, StateCopy, Version, newest_whole, plan_moves
from atoll.training.pool.retention import Retention
from atoll.training.pool.stage_store import StageStore, stage_name
from atoll.training.pool.state import PoolState, stage_snapshot, version_of

NUM_MIRRORS = 2
"""How many other islands get a stage's adapters between checkpoints."""
_QUICK_S = 1.0
"""Training waits for the copies of a checkpoint that takes no longer than this."""
_QUICK_MIRROR_S = 0.02
_QUICK_MIRROR_SHARE = 0.05
"""Likewise for the adapters, in seconds or as a share of a step. A loss then repeats no step."""
_MAX_CPU_SHARE = 0.1
_MAX_DISK_SHARE = 0.5
"""Of the time, for saving the adapters between checkpoints."""
_IS_CHECKPOINT = "is_checkpoint"
_ISLAND = "island"
_UNITS = "units"
"""These three keys are in the metadata of stage checkpoints alone."""
_BestOffer = tuple[bool, list[tuple[Version, dict[str, Any]]]]
"""Whether an island has the best checkpoint whole, and the metadata of the stages that it has of that step."""


class PoolCheckpoints(CheckpointManager):
    """All islands save the same steps. A stage checkpoint goes to other islands only when the last has reached them."""

    def __init__(self, state: PoolState, heartbeat: Callable[[], None], uploader: Uploader | None, name: str) -> None:
        """`name` is this island's."""
        self.stages = StageStore(state.folder.stage_checkpoints, partial(state.logger.event, "warning"))
        super().__init__(state, heartbeat, uploader)
        self._pool_state = state
        self._heartbeat = heartbeat
        self._units = state.executor.units
        self._name = name
        self._whole: Version | None = None
        """Of the latest whole checkpoint in the run's folder."""
        self._last_written_step = 0
        """Of a whole checkpoint, in this generation."""
        self._writing_whole = threading.Lock()
        self._in_transit: list[Snapshot] = []
        """Units that have arrived or been given up since the last step. A move that is cut short goes on from them."""
        self._final: StateTensors | None = None
        self._generation: PoolGeneration | None = None
        self._holders: Sequence[int] = ()
        self._retention = Retention(self.stages.versions())
        self._owes_checkpoint = False
        self._next_mirror_at = 0.0

    @property
    def _saving_store(self) -> Store:
        return self.stages

    def begin_generation(self, generation: PoolGeneration, holders: Sequence[int]) -> None:
        """`holders` are the ranks that hold this island's stage."""
        self._generation = generation
        self._holders = holders
        self._retention = Retention(self.stages.versions())
        self._owes_checkpoint = False
        self._last_written_step = 0
        if self._pool_state.version != START:
            self._send_if_due(0.0)

    def end_generation(self) -> None:
        self._generation = None

    def resume(self) -> None:
        """It loads no tensors, since the island has no stage yet."""
        state = self._pool_state
        whole = self.folder.latest()
        stored = self._uploader.store.latest(after_step=whole.step if whole else -1) if self._uploader else None
        if stored:
            state.restore_logs(stored)
            tensors = {group: named for group, named in stored.tensors.items() if group != "log"}
            whole = read(Path(self.folder.write(stored.step, file_chunks(replace(stored, tensors=tensors)))))
        self._whole = version_of(whole) if whole else None
        newest = max(reversed(self.snapshots()), key=lambda snapshot: snapshot.step, default=None)
        state.logger.rewind(newest.step if newest else None)
        if newest:
            state.require_within_run(newest)
            state.adopt(newest)
            state.history = version_of(newest).generation
            state.logger.event("resumed", f"Resuming {state.folder.path} after step {state.step}.", step=state.step)
        if self._uploader:
            self._uploader.download_best()

    def snapshots(self, version: Version | None = None) -> list[Snapshot]:
        """All that this island has of one version, or of any. The live stage comes first, and a whole one last."""
        state = self._pool_state
        found = [state.snapshot()] if state.held and state.version != START and version in (None, state.version) else []
        found += self.stages.snapshots(version)
        found += [each for each in self._in_transit if version in (None, version_of(each))]
        if self._whole and version in (None, self._whole):
            whole = read(self.folder.path(self._whole.step), verify=False)
            found.append(upgrade_snapshot(whole, state.job.inputs.model_config, state.job.config.trust_remote_code))
        return found

    def receive(self, mover: StateMover, moves: Sequence[Move], like: Snapshot) -> None:
        """All islands call it together. What arrives is among the `snapshots`, with the metadata of `like`."""
        own = self.snapshots(version_of(like))
        received: StateTensors = {"weights": {}, "optimizer": {}, "sync": {}}
        self._in_transit.append(replace(like, tensors=received))
        mover.run(moves, own, received)

    def keep_live_stage(self, version: Version) -> None:
        """Move it to the disk if it is of that version, since two stages might not fit in memory together."""
        state = self._pool_state
        if state.held and state.version == version != START:
            live = state.snapshot()
            put = MmapAllocator(state.folder.path).put
            tensors = {
                group: {name: put(each) for name, each in named.items()} for group, named in live.tensors.items()
            }
            self._in_transit.append(replace(live, tensors=tensors))

    def copy_of(self, snapshot: Snapshot) -> StateCopy:
        units = frozenset(index for index, unit in enumerate(self._units) if unit.is_in(snapshot.tensors))
        return StateCopy(version_of(snapshot), units, read_metadata(snapshot).totals.seconds)

    def last_own_stage(self) -> range:
        """The units that this island held when it last saved, which it need not be sent again."""
        own = [snapshot for snapshot in self.stages.snapshots() if snapshot.metadata.get(_ISLAND) == self._name]
        match max(own, key=lambda snapshot: snapshot.step).metadata.get(_UNITS) if own else None:
            case [int(start), int(stop)] if 0 <= start < stop <= len(self._units):
                return range(start, stop)
        return range(0)

    @property
    def cannot_upload(self) -> bool:
        assert self._generation
        # The saver is asked first, because it hands its checkpoint to the mirror before it is done.
        return self._saver.busy or self._generation.mirror.busy or time.monotonic() < self._next_mirror_at

    def lacks_best(self, step: int) -> bool:
        """No island may save by itself. The best step's stages are kept, and gathered at the end."""
        return self._final is not None and super().lacks_best(step)

    def save(self, step_s: float, upload: bool = True, is_best: bool = False) -> None:
        """`after_step` follows. Without `upload`, the links are busy, so a later step becomes the whole checkpoint."""
        self._owes_checkpoint = True
        if not upload:
            self._save_unsent(step_s)

    def after_step(self, step_s: float, may_send: bool) -> None:
        self._in_transit = []
        if may_send:
            self._send_if_due(step_s)

    def _send_if_due(self, step_s: float) -> None:
        generation = self._generation
        assert generation
        is_checkpoint = self._owes_checkpoint
        if not (is_checkpoint or (self._state.job.config.lora and generation.link.size > 1)):
            return
        self._retention.note_sending(self._pool_state.version)
        self._owes_checkpoint = False
        link = generation.link
        following = [(link.rank + offset) % link.size for offset in range(1, link.size)]
        others = [rank for rank in following if rank not in self._holders]
        targets = others if is_checkpoint else others[:NUM_MIRRORS]
        if link.rank not in self._holders[:1]:
            targets = []
        copying_s = self._stage_bytes * (1 + len(targets)) / generation.mirror.bytes_per_s
        quick_s = _QUICK_S if is_checkpoint else max(_QUICK_MIRROR_S, _QUICK_MIRROR_SHARE * step_s)
        is_quick = copying_s <= quick_s
        self._save_stage(
            0.0 if is_quick else step_s, is_checkpoint, lambda name: generation.mirror.send(name, targets, is_quick)
        )
        if is_quick:
            self._saver.wait()
            generation.mirror.wait(generation.check)
        elif not is_checkpoint:
            rest_s = max(self._saver.cpu_s / _MAX_CPU_SHARE, self._saver.writing_s / _MAX_DISK_SHARE)
            self._next_mirror_at = time.monotonic() + rest_s

    def before_departure(self) -> None:
        """Where the links are fast enough, the islands that stay get all of this step."""
        assert self._generation
        state = self._pool_state
        tensors = self._gather(state.version, max_s=_QUICK_S) if state.version != START else None
        if tensors:
            self._write_whole(state.snapshot(), tensors)

    def before_finish(self) -> None:
        state = self._pool_state
        best = best_of(self._scores(), self._scores())
        if state.job.config.patience and best not in (None, state.step):
            self._gather_best(best)
        self._final = self._gather(state.version, max_s=_QUICK_S)
        if self._final is None:
            self._save_unsent(0.0)  # So that no step is lost if this island dies during a long transfer.
            self._final = self._gather(state.version)

    def save_now(self) -> None:
        state = self._pool_state
        self._saver.wait()
        if state.finished and self._final:
            self._write_whole(state.snapshot(), self._final, is_last=True)
            self._final = None
        elif not state.finished and state.version != START:
            self._save_unsent(0.0)
            self._saver.wait()
        if state.finished:
            self._in_transit = []
            self.stages.clear()
            if self._uploader:
                self._uploader.download_best()

    def on_stage_arrived(self, name: str) -> None:
        """Write a whole checkpoint, if this was the last stage that one lacked."""
        version = self.stages.version_named(name)
        snapshots = self.stages.snapshots(version) if version else []
        is_wanted = any(snapshot.metadata.get(_IS_CHECKPOINT) for snapshot in snapshots) and not self.covered
        if is_wanted and newest_whole([list(map(self.copy_of, snapshots))], len(self._units)) == version:
            self._write_whole(snapshots[0], tensors_of(self._units, snapshots))

    @property
    def _stage_bytes(self) -> int:
        return sum(self._units[index].state_bytes for index in self._pool_state.held)

    def _save_unsent(self, step_s: float) -> None:
        self._retention.note_unsent(self._pool_state.version)
        self._save_stage(step_s, is_checkpoint=False)

    def _save_stage(self, step_s: float, is_checkpoint: bool, then: Callable[[str], None] | None = None) -> None:
        state = self._pool_state
        start = time.perf_counter()
        self._saver.wait()
        best = best_of(self._scores(), self._scores()) if state.job.config.patience else None
        self.stages.keep_only(lambda version: self._retention.keeps(version) or version.step == best)
        if not state.held:
            return
        snapshot = state.snapshot()
        extras = {_IS_CHECKPOINT: is_checkpoint, _ISLAND: self._name, _UNITS: [state.held.start, state.held.stop]}
        self.stages.next_name = stage_name(state.version, state.held)
        self._after_save = then
        self._saver.save(
            replace(snapshot, metadata=snapshot.metadata | extras),
            unhurried_s=step_s / 2,
            max_bytes=state.spare_bytes // 3,
            start=start,
            scratch=state.folder.path,
        )

    def _on_saved(self, step: int, name: str, costs: dict[str, float]) -> None:
        if self._after_save:
            self._after_save(name)
            self.on_stage_arrived(name)

    def _gather(self, version: Version, max_s: float = math.inf) -> StateTensors | None:
        """All islands call it together. None if they lack a unit, or if the transfer would take over `max_s`."""
        generation = self._generation
        assert generation
        self._saver.wait()
        own = self.snapshots(version)
        offer = [self.copy_of(snapshot) for snapshot in own], generation.mirror.bytes_per_s
        offers = all_gather_objects(generation.link, offer, tuple[list[StateCopy], float])
        copies = [theirs for theirs, _ in offers]
        if newest_whole(copies, len(self._units)) != version:
            return None
        moves = plan_moves(copies, version, [range(len(self._units))] * len(copies))
        seconds = generation.mover.num_bytes(moves) / max(min(rate for _, rate in offers), 1.0)
        if seconds > max_s:
            return None
        if seconds > _QUICK_S:
            message = f"Gathering step {version.step} from all stages, which takes about {duration(seconds)}."
            self._state.logger.event("gathering", message, step=version.step)
        self.receive(generation.mover, moves, stage_snapshot(version, self._state.totals, None, {}))
        return tensors_of(self._units, self.snapshots(version))

    def _gather_best(self, step: int) -> None:
        """Its stages stay on their islands if the links were busy at that step."""
        assert self._generation
        own = [(version_of(each), each.metadata) for each in self.stages.snapshots() if each.step == step]
        offers = all_gather_objects(self._generation.link, (step in self.folder.steps(), own), _BestOffer)
        found = [each for _, theirs in offers for each in theirs]
        if found and not any(is_whole for is_whole, _ in offers):
            version, metadata = max(found, key=lambda each: each[0])
            if tensors := self._gather(version):
                self.folder.insert(step, self._whole_chunks(step, metadata, tensors))

    def _write_whole(self, like: Snapshot, tensors: StateTensors, is_last: bool = False) -> None:
        """With the step and the metadata of `like`."""
        version = version_of(like)
        with self._writing_whole:
            # The copies of an earlier step may arrive late, and writing that would delete the later one.
            if like.step <= self._last_written_step and not is_last:
                return
            start = time.perf_counter()
            where = self.folder.write(like.step, self._whole_chunks(like.step, like.metadata, tensors))
            self._whole = version
            self._last_written_step = like.step
        costs = {"blocked_s": 0.0, "cpu_s": 0.0, "writing_s": time.perf_counter() - start}
        self._state.logger.event("checkpoint", f"Saved {where}.", step=like.step, **costs)
        if self._uploader and self.part and self.part[0] == 0:
            view = self._store_view()
            part = UploadPart(version.generation, 0, 1)
            self._uploader.upload(view(read_for_upload(Path(where))), part, is_last)
            self._uploader.upload_best(view, is_last)

    def _whole_chunks(self, step: int, metadata: dict[str, Any], tensors: StateTensors) -> Iterator[FileChunk]:
        """The files as one machine would have saved them."""
        common = {key: value for key, value in metadata.items() if key not in (_IS_CHECKPOINT, _ISLAND, _UNITS)}
        allocator = MmapAllocator(self._state.folder.path)
        on_host = {
            group: {name: each if each.is_cpu else allocator.put(each) for name, each in named.items()}
            for group, named in tensors.items()
        }
        for chunk in file_chunks(Snapshot(step, common, on_host | {"sync": {}})):
            self._heartbeat()
            yield chunk
