"""Evaluation during a run. The islands split the held-out samples, but federated sites each have their own."""

import math
import time
from collections.abc import Callable
from pathlib import Path

import torch

from atoll.core.seeds import derive
from atoll.data.order import split_by_cost
from atoll.net.collectives.link import Link
from atoll.training.job import Job
from atoll.training.state import TrainState
from atoll.training.telemetry.logger import LogLine, read_lines


def has_held_out_samples(job: Job) -> bool:
    # Other sites may hold samples out although this one does not.
    _, held_out = job.held_out
    return bool(held_out) or job.is_federated


def evaluate(
    state: TrainState, link: Link, step: int, pulse: Callable[[bool], None], check: Callable[[], None]
) -> None:
    """All islands call it together. In a sweep, `eval_loss` is the best run's.

    An evaluation that `check` cuts short leaves no line, so the resumed run begins with it.
    """
    job = state.job
    learner = state.learner
    start = time.perf_counter()
    corpus, held_out = job.held_out
    samples = list(held_out)
    index = job.index if job.is_federated else link.rank
    size = job.config.islands if job.is_federated else link.size
    own_samples = split_by_cost(samples, corpus.lengths[samples].tolist(), size)[index]
    weight = learner.objective.weight(corpus.loss_token_counts[own_samples])
    # The loss of each run of a sweep, and then the weight by which they are divided.
    sums = torch.tensor([0.0] * len(job.variants) + [weight], dtype=torch.float64)
    for first in range(0, len(own_samples), job.eval_batch):
        pulse(learner.warming_up)
        sums[:-1] += sums.new_tensor(learner.evaluate(corpus, own_samples[first : first + job.eval_batch], check))
    *totals, count = torch.stack(link.all_gather(sums).wait()).sum(0).tolist()
    if not count:
        return
    losses = {
        name: total / count if math.isfinite(total) else None for name, total in zip(job.variants, totals, strict=True)
    }
    best = min((loss for loss in losses.values() if loss is not None), default=math.nan)
    line: LogLine = {"step": step, f"eval_{job.measure}": best, "seconds": time.perf_counter() - start}
    if not job.is_federated:
        # A resumed run may be given other samples, and its results then compare only with each other.
        line["eval_set"] = f"{derive(corpus.fingerprint, str(samples)) % 16**8:08x}"
    if job.config.sweep:
        line["eval_losses"] = losses
    state.logger.metrics(line)
    state.logger.display.say(f"Held-out {job.measure} at step {step}: {best:.4f}")


def has_baseline(metrics: Path) -> bool:
    """Whether the samples of the last evaluation were also evaluated before the first step."""
    lines = [line for line in read_lines(metrics) if "eval_loss" in line or "eval_reward" in line]
    return bool(lines) and lines[0]["step"] == 0 and lines[0].get("eval_set") in (None, lines[-1].get("eval_set"))
