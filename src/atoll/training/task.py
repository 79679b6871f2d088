"""What a run trains on. By default, a corpus that is all there before it starts; `atoll rl` brings its own."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

from atoll.config.options import check_utf8
from atoll.config.train import TrainConfig
from atoll.net.membership.fleet import Fleet
from atoll.training.build import build_learner
from atoll.training.executors.sharded.world import World
from atoll.training.job import Job
from atoll.training.learner import Learner
from atoll.training.memory.seq_len import prepare_job_in_memory
from atoll.training.memory.sizing import Sizing
from atoll.training.state import TrainState
from atoll.training.stop import StopSignal
from atoll.training.telemetry.telemetry import Telemetry


class TrainingTask:
    """A run calls these once each, in this order."""

    memory_advice = "Try a ceiling such as --memory 4GB, a lower --micro-tokens or --lora."

    def prepare(self, config: TrainConfig) -> Job:
        job = prepare_job_in_memory(config)
        check_utf8(vars(job.options))  # Its paths now include the working folder.
        return job

    def build(self, job: Job, device: torch.device, scratch: Path, world: World | None) -> tuple[Learner, Sizing, str]:
        return build_learner(job, device, scratch, world)

    def running(
        self, state: TrainState, fleet: Fleet, telemetry: Telemetry, stop: StopSignal
    ) -> AbstractContextManager[None]:
        """Encloses the island's training. Its checkpoint has been restored."""
        return nullcontext()
