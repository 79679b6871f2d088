"""Keeps the default `--seq-len`, which grows with the longest conversation, within the machine's memory."""

import dataclasses

from atoll.config.layout import Degrees
from atoll.config.train import TrainConfig
from atoll.core.device import pick_device
from atoll.core.errors import UserError
from atoll.training.job import USUAL_SEQ_LEN, Job, prepare_job
from atoll.training.memory.planner import empty_model_of, fit_job, fit_shards, free_bytes_per_process


def prepare_job_in_memory(config: TrainConfig, weights: bool = True) -> Job:
    """`prepare_job`, with a default `--seq-len` that is halved until it fits. A run records it, and resumes with it."""
    job = prepare_job(config, weights)
    if config.seq_len:
        return job
    longest = job.inputs.reading.seq_len
    seq_len = longest
    while seq_len > USUAL_SEQ_LEN and not _fits(job, seq_len):
        seq_len = max(seq_len // 2, USUAL_SEQ_LEN)
    if seq_len == longest:
        return job
    job = prepare_job(dataclasses.replace(config, seq_len=seq_len), weights)
    job.inputs.notes.append(f"--seq-len is {seq_len:,}, since longer sequences do not fit in memory.")
    return job


def _fits(job: Job, seq_len: int) -> bool:
    eval_corpus = job.eval_corpus and job.eval_corpus.with_truncated_lengths(seq_len)
    # A sampled holdout would read samples of the truncated corpus, and which are held out does not matter here.
    config = dataclasses.replace(job.config, holdout_split=job.config.holdout_split and "last")
    job = dataclasses.replace(
        job, config=config, corpus=job.corpus.with_truncated_lengths(seq_len), eval_corpus=eval_corpus
    )
    device = pick_device(job.config.device)
    try:
        if Degrees.parse(job.config.layout).size == 1:
            return fit_job(job, device, None).sizing.fits
        return fit_shards(job, empty_model_of(job), device, free_bytes_per_process(job.config, device)).fits
    except UserError:  # A refusal for another cause comes again when the model is built.
        return False
