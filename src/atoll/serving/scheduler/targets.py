"""Prefill and decode share one cache, and each pass is split between them so that most requests meet both targets.

As in semi-PD the split follows the targets, and as in Nexus it comes from a model of the next pass. They divide a
GPU's multiprocessors; this divides time, which any device can do.
"""

import heapq
import math
from collections.abc import Iterable

from atoll.serving.kv_cache.block_pool import PAGE
from atoll.serving.scheduler.base import Scheduler, SchedulerLimits
from atoll.serving.scheduler.costs import PassCostModel
from atoll.serving.scheduler.sequence import ScheduledChunk, Sequence

_MARGIN = 0.9
"""The share of a target that plans may use."""
_OVERDUE = 20
"""After so many times the target, a prompt that has missed it no longer gives way."""
_MOST_PLANNED = 256
_CALIBRATION_PASSES = 3


class TargetScheduler(Scheduler):
    """An answer that is ahead of its mean time per token lends that lead to prompts."""

    def __init__(self, limits: SchedulerLimits, ttft_s: float | None, tpot_s: float | None) -> None:
        super().__init__(limits)
        self._ttft_s, self._tpot_s = (_MARGIN * (seconds or math.inf) for seconds in (ttft_s, tpot_s))
        self._costs = PassCostModel()
        self._late = set[Sequence]()
        self._num_decode_passes = 0

    @property
    def is_calibrated(self) -> bool:
        """Whether some decode-only passes have been timed. Prefill alone says little of what decoding costs."""
        return self._num_decode_passes >= _CALIBRATION_PASSES

    def timed(self, pieces: list[ScheduledChunk], seconds: float) -> None:
        self._costs.observe(pieces, seconds)
        self._num_decode_passes += all(piece.sequence.num_output for piece in pieces)

    def _prompts(self, now: float, pieces: list[ScheduledChunk]) -> Iterable[Sequence]:
        """By deadline. Where one would be missed, the longest so far gives way (Moore and Hodgson's rule)."""
        prompts = sorted(super()._prompts(now, pieces), key=lambda sequence: sequence.arrived)
        first = [sequence for sequence in prompts if sequence.num_output]
        first += [s for s in prompts[:1] if not s.num_output and now - s.arrived > _OVERDUE * self._ttft_s]
        fresh = [s for s in prompts if s.arrived + self._ttft_s > now and not s.num_output]
        kept: list[tuple[float, int]] = []
        work_s = 0.0
        pass_s = self._costs.pass_s(pieces)
        lead_s = self._lead_s(now, pieces)
        for index, sequence in enumerate(fresh[:_MOST_PLANNED] if self._ttft_s < math.inf else ()):
            start = sequence.computed or len(self._found(sequence)) * PAGE
            heapq.heappush(kept, (-(cost_s := self._costs.piece_s(start, len(sequence.tokens) - start)), index))
            work_s += cost_s
            further = max(work_s + pass_s - lead_s, 0) / max(self._tpot_s - pass_s, 1e-6)
            if now + work_s + pass_s * (1 + further) > sequence.arrived + self._ttft_s:
                work_s += heapq.heappop(kept)[0]
        first += [fresh[index] for index in sorted(index for _, index in kept)] if self._ttft_s < math.inf else fresh
        self._late = set(prompts) - set(first)
        return first + sorted((s for s in prompts if s in self._late), key=lambda sequence: sequence.num_left)

    def _allowance(self, now: float, pieces: list[ScheduledChunk], sequence: Sequence) -> int:
        if pieces and self._must_wait(pieces, sequence):
            return 0
        room_s = self._lead_s(now, pieces)
        for other in (piece.sequence for piece in pieces if not piece.sequence.num_output):
            if other not in self._late:
                room_s = min(room_s, other.arrived + self._ttft_s - now)
        if sequence in self._late:
            # A long pass would make the next to arrive late too.
            room_s = min(room_s, self._ttft_s / 8)
        count = self._costs.tokens_in(room_s - self._costs.pass_s(pieces), sequence.computed, sequence.num_left)
        return count if pieces else max(count, PAGE)

    def _must_wait(self, pieces: list[ScheduledChunk], sequence: Sequence) -> bool:
        """Whether this prompt would put the time per token of the running requests at risk, however small its chunk."""
        if self._tpot_s == math.inf:
            return False
        if not self.is_calibrated:
            return any(piece.sequence.num_output for piece in pieces)
        if self._ttft_s < math.inf:
            return False
        # With no deadline for first tokens, the batch grows only as far as it can decode on time.
        alone_s = self._costs.base_s + self._costs.piece_s(len(sequence.tokens), 1)
        others_s = sum(self._costs.piece_s(len(piece.sequence.tokens), 1) for piece in pieces)
        return alone_s * _MARGIN <= self._tpot_s < alone_s + others_s

    def _lead_s(self, now: float, pieces: list[ScheduledChunk]) -> float:
        """How long the pass may take. If even the answers alone are too slow, prompts get as long as they take."""
        least_s = self._costs.pass_s(piece for piece in pieces if piece.sequence.num_output)
        sequences = (piece.sequence for piece in pieces)
        leads = [s.first_token + s.num_output * self._tpot_s - now for s in sequences if s.first_token is not None]
        if least_s > self._tpot_s:
            return max(min(leads, default=math.inf), 2 * least_s)
        return min(leads, default=math.inf)
