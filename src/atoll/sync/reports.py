"""Step reports: the few numbers that every island all-gathers about every step."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from enum import IntFlag
from functools import reduce
from itertools import zip_longest
from operator import or_

import torch
from torch import Tensor

from atoll.sync.fingerprint import fingerprints_match


class FleetRequest(IntFlag):
    """What one island asks of all. They hear of it at the same step, so they act together."""

    NONE = 0
    CHECKPOINT = 1
    PAUSE = 2
    LEAVE = 4
    """With `PAUSE`, from an island that will not be in the next generation."""
    REPAIR = 8
    """Nobody asks for this: it follows from the islands' fingerprints."""
    SKIP_STORE = 16
    """For this step alone: the island is busy with an earlier checkpoint, and could not add its slice to this one."""
    VOID = 32
    """A vote against the step's sum, since others take over the samples of an island that has stalled."""
    FINISH = 64
    """End the run early, with its evaluation and export."""


@dataclass(frozen=True)
class StepTiming:
    step_s: float
    """Seconds of computation, without any waiting."""
    overlap_s: float
    """The part of backward during which gradients can travel."""
    transfer_s: float
    """Exact: the wait after backward. Otherwise: how much longer the last message took than its report."""


@dataclass(frozen=True)
class StepReport:
    step: int
    loss: float
    """The fleet's mean per loss token."""
    requests: FleetRequest
    timing: StepTiming
    follower_rate: float
    """Bytes per second to the slowest island that is catching up, or infinity."""
    compute_s: list[float]
    tokens: list[float]
    """`compute_s` and `tokens` are by island."""
    is_scheduled: bool = False
    """Whether a `RoundScheduler` made up the step."""
    metric_sums: Sequence[float] = ()
    """`StepWork.metric_sums`, added up over the islands."""


_REQUESTS_COLUMN = 2
_NUM_FIXED_COLUMNS = 7
"""The metrics' sums follow these, and then the fingerprint."""


def encode(
    loss: float,
    tokens: int,
    requests: FleetRequest,
    timing: StepTiming,
    follower_rate: float,
    fingerprint: Sequence[float],
    metric_sums: Sequence[float] = (),
) -> Tensor:
    fixed = [loss, tokens, requests, *astuple(timing), follower_rate]
    return torch.tensor([*fixed, *metric_sums, *fingerprint], dtype=torch.float64)


def add_metric_sums(total: Sequence[float], term: Sequence[float], factor: float = 1.0) -> list[float]:
    """An empty list stands for zeros."""
    return [before + factor * value for before, value in zip_longest(total, term, fillvalue=0.0)]


def add_request(report: Tensor, request: FleetRequest) -> None:
    report[_REQUESTS_COLUMN] = int(report[_REQUESTS_COLUMN]) | request


def decode(step: int, parts: Sequence[Tensor], summed: bool, num_metric_sums: int = 0) -> StepReport:
    table = torch.stack(list(parts))
    losses, tokens, requests, step_s, overlap_s, transfer_s, rates = table[:, :_NUM_FIXED_COLUMNS].T.tolist()
    # The island that came last to a sum waited for the links alone. A message is late only behind the slowest link.
    timing = StepTiming(sum(step_s) / len(step_s), min(overlap_s), min(transfer_s) if summed else max(transfer_s))
    all_requests = FleetRequest(reduce(or_, map(int, requests)))
    fingerprint_start = _NUM_FIXED_COLUMNS + num_metric_sums
    metric_sums = table[:, _NUM_FIXED_COLUMNS:fingerprint_start].sum(0).tolist()
    first, *others = table[:, fingerprint_start:].tolist()
    if first and not all(fingerprints_match(first, other) for other in others):
        all_requests |= FleetRequest.REPAIR
    return StepReport(step, sum(losses), all_requests, timing, min(rates), step_s, tokens, metric_sums=metric_sums)
