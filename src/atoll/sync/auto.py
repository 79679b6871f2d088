"""`--sync auto`: chooses sync settings from measurements, and says when to measure again. No I/O and no clock.

Every island feeds this the same figures, so all reach the same choice at the same step with no vote.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median

import torch

from atoll.core.flat_index import FlatIndex
from atoll.sync.buckets import bucket_span, plan_buckets
from atoll.sync.presets import EXACT, SyncSettings
from atoll.sync.reports import StepTiming

_EXACT_SHARE = 0.05
"""Exact is used while it costs less than this share of a step, beyond what the alternative costs."""
_CODEC_SHARE = 0.03
# The rest of the step is how far one island can fall behind before the others wait for it.
_LINK_SHARE = 0.55
_TIMING_NOISE_S = 0.005
_MAX_DELAY = 4
_WINDOW = 5


def low_rank(rank: int, bits: int) -> SyncSettings:
    return SyncSettings("delta", "lowrank", delay=1, rank=rank, bits=bits)


DENSE_LADDER = [SyncSettings("delta", codec, delay=1) for codec in ("bf16", "int8")]
# Best first. For equal bytes, more ranks in fewer bits lose less, down to 2 bits.
_RANKS = (64, 48, 32, 24, 16, 12, 8, 6, 5, 4, 3, 2, 1)
_CANDIDATES = [*DENSE_LADDER, *(low_rank(rank, bits) for rank in _RANKS for bits in (4, 2))]
# Below this, lower ranks save almost no time and lose more quality.
_CHEAPEST_RANK = 4


def _best_that(fits: Callable[[SyncSettings], bool]) -> SyncSettings:
    """The best candidate that fits, or else the smallest."""
    return next(filter(fits, _CANDIDATES), _CANDIDATES[-1])


@dataclass(frozen=True)
class LinkSpeed:
    bytes_per_s: float
    latency_s: float
    probe_s: float
    """The seconds that measuring it took."""


ALONE = LinkSpeed(1e15, 0.0, 0.5)


@dataclass(frozen=True)
class CodecCosts:
    """Seconds of computation that one exchange takes from each island."""

    dense_s: dict[str, float]
    low_rank_s: float
    per_rank_s: float

    def of(self, choice: SyncSettings) -> float:
        return self.dense_s.get(choice.codec, self.low_rank_s + choice.rank * self.per_rank_s)


@dataclass(frozen=True)
class SyncMeasurements:
    link: LinkSpeed
    costs: CodecCosts


class AutoSync:
    def __init__(self, layout: FlatIndex, num_islands: int, costs: CodecCosts, link: LinkSpeed) -> None:
        self.layout = layout
        self._num_members = num_islands
        self.costs = costs
        self._follower_rate = math.inf
        self._chosen_follower_rate = math.inf
        self._sizes = {choice: choice.make_codec(layout, torch.device("cpu")).num_bytes for choice in _CANDIDATES}
        self._last_bucket_fraction = bucket_span(plan_buckets(layout)[-1], layout).stop / layout.size
        self._steps: deque[StepTiming] = deque(maxlen=4 * _WINDOW)
        self._transfers: deque[float] = deque(maxlen=_WINDOW)
        self._usual_transfer_s: float | None = None
        self._choice = EXACT
        self._chosen_step_s = 0.0
        self._patience = 2
        """In multiples of a probe's cost. It doubles with each probe that changes nothing."""
        self.set_link(link)

    def set_link(self, link: LinkSpeed) -> None:
        self.link = link
        self._since_probe_s = 0.0
        self._patience *= 2
        self._forget_transfers()

    def observe(self, timing: StepTiming | None, follower_rate: float = math.inf) -> None:
        """An island that is catching up counts as a member already: it must receive all that they exchange."""
        self._follower_rate = follower_rate
        if timing is None:
            return
        self._steps.append(timing)
        stall_s = timing.transfer_s if self._choice == EXACT else 0.0
        self._since_probe_s += timing.step_s + stall_s
        if timing.transfer_s:
            self._transfers.append(timing.transfer_s)
        if self._usual_transfer_s is None and len(self._transfers) == _WINDOW:
            self._usual_transfer_s = median(self._transfers)

    def wants_choice(self) -> bool:
        """Whether the followers, or the steps' time, are not what the choice was made for. First steps are slower."""
        if self._follower_rate != self._chosen_follower_rate:
            return True
        return len(self._steps) >= 3 and abs(self._step_s / self._chosen_step_s - 1) > 0.15

    def wants_probe(self) -> bool:
        """Whether the link seems to have changed. Probing stops the training, so it is rationed."""
        if not self._transfers:
            return False
        exact = self._choice == EXACT
        recent_s = median(self._transfers)
        allowed_s = self._exact_allowance_s() if exact else self._choice.every * self._step_s
        if self._transfers[-1] > 2 * allowed_s + 1.0:
            return True
        if len(self._transfers) < _WINDOW:
            return False
        age = self._since_probe_s / self.link.probe_s
        if recent_s > allowed_s:
            return age > self._patience
        usual_s = self._usual_transfer_s or 0.0
        # A message that fits a shaper's burst says nothing about the rate, hence the probe now and then.
        return not exact and (age > 500 or recent_s + _TIMING_NOISE_S < usual_s / 2)

    def choose(self) -> tuple[SyncSettings, str]:
        """The settings, and the reason for them in words."""
        step_s = self._step_s
        stall_s = self._exact_stall_s()
        self._chosen_step_s = step_s
        self._chosen_follower_rate = self._follower_rate
        choice = EXACT if stall_s <= self._exact_allowance_s() else self._best_hidden_behind(step_s)
        if choice != self._choice:
            self._choice = choice
            self._patience = 4
            self._forget_transfers()
        reason = (
            f"the link carries {self._bytes_per_s * 8e-6:,.1f} Mbit/s and a step computes for {step_s:.3g} s, "
            f"so exact gradients {'add' if choice == EXACT else 'would add'} {stall_s / step_s:.0%} to it"
        )
        if choice != EXACT:
            busy = self._sending_s(choice) / (choice.every * step_s)
            reason += f"; this keeps the link {busy:.0%} busy"
        return choice, reason

    def _best_hidden_behind(self, step_s: float) -> SyncSettings:
        """The best exchange that hides behind steps of this length. Frequent and coarse beats rare and precise."""
        affordable_s = max(_CODEC_SHARE * step_s, self.costs.of(low_rank(_CHEAPEST_RANK, 4)))
        choice = _best_that(
            lambda candidate: (
                self.costs.of(candidate) <= affordable_s and self._sending_s(candidate) <= _LINK_SHARE * step_s
            )
        )
        every = math.ceil(self._sending_s(choice) / (_LINK_SHARE * step_s))
        delay = math.ceil((self._sending_s(choice) + self.link.latency_s) / (0.9 * step_s))
        return replace(choice, every=every, delay=max(every, min(delay, every + _MAX_DELAY)))

    def for_last_merge(self, run_s: float) -> SyncSettings:
        """Nothing hides the last exchange, so it gets the time of any other, or a small share of a long run's."""
        budget_s = max(_LINK_SHARE * self._step_s, 0.002 * run_s)
        return _best_that(lambda candidate: self._sending_s(candidate) + self.costs.of(candidate) <= budget_s)

    @property
    def _num_islands(self) -> int:
        return self._num_members + 1 if self._follower_rate < math.inf else self._num_members

    @property
    def _bytes_per_s(self) -> float:
        return min(self.link.bytes_per_s, self._follower_rate)

    @property
    def _step_s(self) -> float:
        """The lower quartile of the recent steps, since messages must fit behind short steps too."""
        return sorted(timing.step_s for timing in self._steps)[len(self._steps) // 4]

    def _forget_transfers(self) -> None:
        self._transfers.clear()
        self._usual_transfer_s = None

    def _sending_s(self, choice: SyncSettings) -> float:
        return self._sizes[replace(choice, every=1, delay=1)] * (self._num_islands - 1) / self._bytes_per_s

    def _exact_stall_s(self) -> float:
        sending_s = 8 * self.layout.size * (1 - 1 / self._num_islands) / self._bytes_per_s
        overlap_s = median(timing.overlap_s for timing in self._steps)
        # An all-reduce goes around the ring twice.
        return max(sending_s - overlap_s, sending_s * self._last_bucket_fraction) + 2 * self.link.latency_s

    def _exact_allowance_s(self) -> float:
        return _EXACT_SHARE * self._step_s + self.costs.of(DENSE_LADDER[0]) + _TIMING_NOISE_S
