"""The few bytes that every island tells the others about every step."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from enum import IntFlag
from functools import reduce
from operator import or_

import torch
from torch import Tensor

from atoll.sync.auto import Timing


class Request(IntFlag):
    """What one island asks of all. They hear of it at the same step, so they act together."""

    NONE = 0
    CHECKPOINT = 1
    PAUSE = 2


@dataclass(frozen=True)
class Report:
    step: int
    loss: float
    """The fleet's mean per scored token."""
    requests: Request
    timing: Timing
    compute_s: list[float]
    tokens: list[float]
    """These two are for each island."""


def encode(loss: float, tokens: int, requests: Request, timing: Timing) -> Tensor:
    return torch.tensor([loss, tokens, requests, *astuple(timing)], dtype=torch.float64)


def decode(step: int, parts: Sequence[Tensor]) -> Report:
    losses, tokens, requests, step_s, overlap_s, transfer_s = torch.stack(list(parts)).T.tolist()
    # The island that came last to an exchange waited for the link alone.
    timing = Timing(sum(step_s) / len(step_s), min(overlap_s), min(transfer_s))
    asked = Request(reduce(or_, map(int, requests)))
    return Report(step, sum(losses), asked, timing, step_s, tokens)
