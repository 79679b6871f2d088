"""The `TrainState` of an island that holds one stage of a pool."""

from dataclasses import asdict
from typing import Any, NamedTuple

from atoll.checkpoint.base import Snapshot
from atoll.checkpoint.folder import FolderStore
from atoll.core.device import release_memory, reuse_buffers
from atoll.sync.in_flight import InFlightMessages
from atoll.sync.presets import EXACT
from atoll.training.artifacts.checkpoint_metadata import read_metadata
from atoll.training.executors.pooled.base import StageTiers
from atoll.training.executors.pooled.executor import PooledParams
from atoll.training.executors.pooled.units import StateTensors
from atoll.training.pool.recovery import START, Version
from atoll.training.state import TrainState
from atoll.training.telemetry.throughput import Totals


def version_of(snapshot: Snapshot) -> Version:
    return Version(snapshot.step, read_metadata(snapshot).cohort)


def stage_snapshot(version: Version, totals: Totals, log2_loss_scale: float | None, tensors: StateTensors) -> Snapshot:
    """With the metadata of a checkpoint that has no message in flight."""
    metadata: dict[str, Any] = {
        "totals": asdict(totals),
        "finished_at": None,
        "sync": {"choice": asdict(EXACT), "messages": []},
        "cohort": version.generation,
    }
    if log2_loss_scale is not None:
        metadata["log2_loss_scale"] = log2_loss_scale
    return Snapshot(version.step, metadata, tensors | {"sync": {}})


class PreparedStep(NamedTuple):
    """A step whose gradient this island holds, and for which it has voted."""

    version: Version
    scale: float


class PoolState(TrainState):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        params = self.learner.optimizer.params
        assert isinstance(params, PooledParams)
        self.executor = params.executor
        self.version = START
        """Of the stage's live state."""
        self.prepared: PreparedStep | None = None

    @property
    def held(self) -> range:
        """The units of this island's stage."""
        return self.executor.stage.held

    def snapshot(self, for_follower: bool = False) -> Snapshot:
        """Of this island's stage, without sync state. A follower comes only after the end, and gets the whole run."""
        if for_follower:
            whole = FolderStore(self.folder.checkpoints, 1, self.logger.display.say).latest()
            assert whole
            return whole
        self.learner.replica.refresh(True)
        tensors = self.learner.state()
        tensors["weights"] |= {name: buffer.clone() for name, buffer in self.executor.buffers().items()}
        snapshot = stage_snapshot(self.version, self.totals, self.learner.executor.log2_loss_scale, tensors)
        snapshot.metadata["finished_at"] = self.finished_at
        return snapshot

    def holds(self, held: range, tiers: StageTiers, version: Version) -> bool:
        return (held, tiers, version) == (self.held, self.executor.stage.tiers, self.version)

    def drop_stage(self) -> None:
        self.fence()
        self.executor.drop_stage()
        self._use_new_replica()

    def hold(self, held: range, tiers: StageTiers, version: Version, tensors: StateTensors | None) -> None:
        """After `drop_stage`. Without `tensors`, the units are as at step 0."""
        self.executor.hold(held, tiers, tensors if held else None)
        self.version = version
        self._use_new_replica()
        self.learner.warming_up = True
        release_memory()
        reuse_buffers()

    def resume_at(self, totals: Totals, log2_loss_scale: float | None, log: bytes | None) -> None:
        """Go on from the stage's version. Another island's `log` replaces this one's."""
        # What the holders of a stage have in flight ends with their generation.
        self.in_flight = InFlightMessages(self.learner.replica)
        self.shares = {}
        if log is not None or self.logger.mark > 2 * self.version.step + 1:
            self.logger.rewind(self.version.step, log)
        self.step = self.version.step
        self.totals = totals
        self.finished_at = None
        self.rewound_from = 0
        self.learner.executor.log2_loss_scale = log2_loss_scale

    def adopt(self, snapshot: Snapshot) -> None:
        """Take the step and the totals of a checkpoint."""
        metadata = read_metadata(snapshot)
        self.step = snapshot.step
        self.totals = metadata.totals
        self.finished_at = metadata.finished_at
        self.learner.executor.log2_loss_scale = metadata.log2_loss_scale

    def _use_new_replica(self) -> None:
        replica = self.executor.params.replica
        self.learner.optimizer.replica = replica
        self.learner.replica = replica
        self.in_flight = InFlightMessages(replica)
