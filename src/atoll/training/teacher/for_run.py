"""Has the teacher score the samples that a run or an evaluation will read, before the student is loaded."""

from contextlib import closing

from atoll.config.train import EvalConfig
from atoll.core.progress import ProgressDisplay
from atoll.data.corpus import Corpus
from atoll.training.job import Job, JobInputs
from atoll.training.job.teacher import open_teacher
from atoll.training.teacher.scoring import WantedRows, score_missing
from atoll.training.teacher.targets import TeacherTargets
from atoll.training.telemetry.logger import RunLogger


def run_teacher(job: Job, logger: RunLogger) -> None:
    """It does nothing on an island that has been given the teacher's outputs, or in a run without a teacher."""
    targets = job.teacher_targets
    if not (job.teacher and targets):
        return
    num_scored = score_missing(job.teacher, targets, _rows_in_use(job), logger.display)
    num_bytes = sum(path.stat().st_size for path in targets.files())
    how = f"The teacher has scored {num_scored:,} samples" if num_scored else "The teacher had scored all samples"
    message = f"{how}. Its outputs take {num_bytes / 1e6:,.1f} MB in {targets.folder}."
    logger.event("teacher", message, scored=num_scored, bytes=num_bytes)


def teacher_targets(config: EvalConfig, student: JobInputs, corpus: Corpus) -> TeacherTargets:
    """For all samples of the corpus."""
    teacher = open_teacher(config, student)
    targets = teacher.targets(corpus)
    with closing(ProgressDisplay()) as display:
        score_missing(teacher, targets, [(corpus, range(len(corpus)))], display)
    return targets


def stored_bytes(job: Job) -> int:
    """What the teacher's outputs for this run take, including any that the cache holds already."""
    if not job.teacher_targets:
        return 0
    num_loss_tokens = sum(int(corpus.loss_token_counts[list(rows)].sum()) for corpus, rows in _rows_in_use(job))
    return job.teacher_targets.spec.disk_bytes(num_loss_tokens)


def _rows_in_use(job: Job) -> WantedRows:
    """The samples that the run's steps may take, and the held-out ones."""
    order = job.order
    num_steps = job.runs[0].steps
    rows = job.training_rows
    if num_steps * order.batch < job.num_rows and not job.is_federated:
        rows = sorted({row for step in range(1, num_steps + 1) for row in order.rows(step)})
    return [(job.corpus, rows), job.held_out]
