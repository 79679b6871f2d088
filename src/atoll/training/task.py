"""What a run trains on. By default, a corpus that is all there before it starts; `atoll rl` brings its own."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path

import torch

from atoll.config.options import check_utf8
from atoll.config.train import TrainConfig
from atoll.data.corpus import Corpus
from atoll.net.membership.fleet import Fleet
from atoll.scoring.metrics import check_prompts, open_own_metrics
from atoll.training.build import build_learner
from atoll.training.executors.sharded.world import World
from atoll.training.job import Job, open_inputs
from atoll.training.learner import Learner
from atoll.training.memory.seq_len import prepare_job_in_memory
from atoll.training.memory.sizing import Sizing
from atoll.training.state import TrainState
from atoll.training.stop import StopSignal
from atoll.training.telemetry.telemetry import Telemetry


class TrainingTask:
    """An island calls `open`, then `prepare` or `reopen`, then `build` and `running`."""

    memory_advice = "Try a ceiling such as --memory 4GB, a lower --micro-tokens or --lora."
    verb = "train"
    sends_job = True
    """Whether a joiner is sent the model and the data. Otherwise it prepares the job from its own options."""

    def open(self, stack: ExitStack) -> None:
        """Start the task's own threads, processes and ports. The island's ranks have been forked by now."""

    def prepare(self, config: TrainConfig) -> Job:
        job = prepare_job_in_memory(config)
        check_utf8(vars(job.options))  # Its paths now include the working folder.
        check_prompts(open_own_metrics(config.metric or ()), job.eval_prompts.prompts)
        return job

    def reopen(self, config: TrainConfig, model_folder: Path, model_id: str, corpus_folders: Sequence[Path]) -> Job:
        """The job that this machine's first island has prepared. `config` has every default filled in."""
        corpus, *eval_corpora = map(Corpus, corpus_folders)
        eval_corpus = eval_corpora[0] if eval_corpora else None
        return Job(config, open_inputs(config, model_folder), model_id, corpus, eval_corpus)

    def build(self, job: Job, device: torch.device, scratch: Path, world: World | None) -> tuple[Learner, Sizing, str]:
        return build_learner(job, device, scratch, world)

    def running(
        self, state: TrainState, fleet: Fleet, telemetry: Telemetry, stop: StopSignal
    ) -> AbstractContextManager[None]:
        """Encloses the island's training. Its checkpoint has been restored."""
        return nullcontext()
