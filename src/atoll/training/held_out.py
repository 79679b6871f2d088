"""The held-out loss during a run. The islands share its rows, or as federated sites each bring their own."""

import math
import time
from pathlib import Path

import torch

from atoll.core.seeds import derive
from atoll.data.order import share
from atoll.net.collectives.link import Link
from atoll.training.station import Station
from atoll.training.telemetry.logger import Line, read_lines


def evaluate(station: Station, link: Link, step: int) -> None:
    """All islands call it together. In a sweep, `eval_loss` is the best run's.

    One that a stop cuts short leaves no line, so the resumed run begins with it.
    """
    island, job, start = station.island, station.island.job, time.perf_counter()
    corpus, rows = job.held_out[0], list(job.held_out[1])
    index, size = (job.index, job.config.islands) if job.is_federated else (link.rank, link.size)
    mine = share(rows, corpus.lengths[rows].tolist(), size)[index]
    sums = torch.tensor([0.0] * len(job.variants) + [corpus.scored_counts[mine].sum()], dtype=torch.float64)
    for first in range(0, len(mine), job.eval_batch):
        station.fleet.pulse(island.learner.warming_up)
        batch = mine[first : first + job.eval_batch]
        sums[:-1] += sums.new_tensor(island.learner.evaluate(corpus, batch, station.stop.check_overdue))
    *totals, count = torch.stack(link.all_gather(sums).wait()).sum(0).tolist()
    if not count:
        return
    losses = {
        name: total / count if math.isfinite(total) else None for name, total in zip(job.variants, totals, strict=True)
    }
    best = min((loss for loss in losses.values() if loss is not None), default=math.nan)
    line: Line = {"step": step, f"eval_{job.measure}": best, "seconds": time.perf_counter() - start}
    if not job.is_federated:
        # A resumed run may be given other rows, and its results then compare only with each other.
        line["eval_set"] = f"{derive(corpus.fingerprint, str(rows)) % 16**8:08x}"
    island.logger.metrics(line | ({"eval_losses": losses} if job.config.sweep else {}))
    island.logger.display.say(f"Held-out {job.measure} at step {step}: {best:.4f}")


def has_baseline(metrics: Path) -> bool:
    """Whether the rows of the last evaluation were also evaluated before the first step."""
    lines = [line for line in read_lines(metrics) if "eval_loss" in line or "eval_reward" in line]
    return bool(lines) and lines[0]["step"] == 0 and lines[0].get("eval_set") in (None, lines[-1].get("eval_set"))
