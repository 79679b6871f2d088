"""An island with all that works beside its training."""

from dataclasses import dataclass

from atoll.net.membership.fleet import Fleet
from atoll.training.artifacts.checkpoint_manager import CheckpointManager
from atoll.training.elastic.parity_backup import ParityBackup
from atoll.training.elastic.state_sender import StateSender
from atoll.training.state import TrainState
from atoll.training.stop import StopSignal
from atoll.training.telemetry.monitor import HealthMonitor
from atoll.training.telemetry.recorder import TimingRecorder
from atoll.training.telemetry.step_timer import StepTimer


@dataclass
class Station:
    island: TrainState
    fleet: Fleet
    keeper: CheckpointManager
    feeds: StateSender
    memory: ParityBackup
    stop: StopSignal
    recorder: TimingRecorder
    step_timer: StepTimer
    watch: HealthMonitor
    clock: float | None = None
    """Where the last epoch's clock stopped, unless this island has been out of the training since."""
