"""What a run learns from. By default, rows that are all there before it starts."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from atoll.config.options import check_utf8
from atoll.config.train import TrainConfig
from atoll.training.build import build_learner
from atoll.training.job import Job
from atoll.training.learner import Learner
from atoll.training.memory.seq_len import prepare_job_in_memory
from atoll.training.memory.sizing import Sizing

if TYPE_CHECKING:
    from atoll.training.station import Station


class TrainingTask:
    """A run calls these once each, in this order."""

    memory_advice = "Try a ceiling such as --memory 4GB, a lower --micro-tokens or --lora."

    def prepare(self, config: TrainConfig) -> Job:
        job = prepare_job_in_memory(config)
        check_utf8(vars(job.options))  # Its paths now include the working folder.
        return job

    def build(self, job: Job, device: torch.device, scratch: Path) -> tuple[Learner, Sizing, str]:
        return build_learner(job, device, scratch)

    def attending(self, station: "Station") -> AbstractContextManager[None]:
        """For as long as the island trains. Its checkpoint has been restored."""
        return nullcontext()
