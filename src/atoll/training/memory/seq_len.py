"""Keeps the default `--seq-len`, which grows with the longest conversation, within the machine's memory."""

import copy
import dataclasses

import numpy as np

from atoll.config.layout import Degrees
from atoll.config.train import TrainConfig
from atoll.core.device import pick_device
from atoll.core.errors import UserError
from atoll.data.corpus import Corpus
from atoll.models import source
from atoll.training.job import USUAL_SEQ_LEN, Job, prepare_job
from atoll.training.memory.planner import fit_job, fit_shards, free_for_process, origin_of


def prepare_job_in_memory(config: TrainConfig, weights: bool = True) -> Job:
    """`prepare_job`, with a default `--seq-len` that is halved until it fits. A run records it, and resumes with it."""
    job = prepare_job(config, weights)
    if config.seq_len:
        return job
    whole = job.inputs.reading.seq_len
    seq_len = whole
    while seq_len > USUAL_SEQ_LEN and not _fits(job, seq_len):
        seq_len = max(seq_len // 2, USUAL_SEQ_LEN)
    if seq_len == whole:
        return job
    job = prepare_job(dataclasses.replace(config, seq_len=seq_len), weights)
    job.inputs.notes.append(f"--seq-len is {seq_len:,}, since longer sequences do not fit in memory.")
    return job


def _fits(job: Job, seq_len: int) -> bool:
    eval_corpus = job.eval_corpus and _as_if_cut(job.eval_corpus, seq_len)
    # A sampled holdout would read rows of the cut corpus, and which rows are held out does not matter here.
    config = dataclasses.replace(job.config, holdout_split=job.config.holdout_split and "last")
    job = dataclasses.replace(job, config=config, corpus=_as_if_cut(job.corpus, seq_len), eval_corpus=eval_corpus)
    device = pick_device()
    try:
        if Degrees.parse(job.config.layout).size == 1:
            return fit_job(job, device, None).sizing.fits
        origin = origin_of(job.inputs, job.config)
        model = source.empty_model(origin.model_config, origin.trusted)
        model = origin.lora(model) if origin.lora else model
        return fit_shards(job, model, device, free_for_process(job.config, device)).fits
    except UserError:  # A refusal for another cause comes again when the model is built.
        return False


def _as_if_cut(corpus: Corpus, seq_len: int) -> Corpus:
    """Only its lengths are right."""
    cut = copy.copy(corpus)
    cut.lengths = np.minimum(corpus.lengths, seq_len)
    return cut
