"""From a config to what is trained: a model folder, tokenized samples, and every default filled in."""

from atoll.config.train import FLEET_OPTIONS, SITE_OPTIONS
from atoll.training.job.base import Job
from atoll.training.job.inputs import DEFAULT_MODEL, USUAL_SEQ_LEN, JobInputs, open_inputs, require_data
from atoll.training.job.prepare import model_id, prepare_job, read_job

__all__ = [
    "DEFAULT_MODEL",
    "FLEET_OPTIONS",
    "SITE_OPTIONS",
    "USUAL_SEQ_LEN",
    "Job",
    "JobInputs",
    "model_id",
    "open_inputs",
    "prepare_job",
    "read_job",
    "require_data",
]
