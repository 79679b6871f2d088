"""The scheduler for `--ttft` and `--tpot`. It splits each batch between prefill and decode to meet both targets.

As in semi-PD the split follows the targets, and as in Nexus it comes from a cost model of the next batch. Those divide
a GPU's multiprocessors; this divides time, which any device can do.
"""

import heapq
import math
from collections.abc import Iterable

from atoll.serving.kv_cache.block_pool import BLOCK_SIZE
from atoll.serving.scheduler.base import Scheduler, SchedulerLimits
from atoll.serving.scheduler.costs import PassCostModel
from atoll.serving.scheduler.sequence import ScheduledChunk, Sequence

_MARGIN = 0.9
"""The share of a target that the scheduler aims for."""
_OVERDUE_FACTOR = 20
"""After so many times `--ttft`, a prompt that has missed the target no longer gives way to others."""
_MAX_LOOKAHEAD = 256
_CALIBRATION_PASSES = 3


class TargetScheduler(Scheduler):
    """When running requests are ahead of their time per output token, it spends the slack on prefill."""

    def __init__(self, limits: SchedulerLimits, ttft_s: float | None, tpot_s: float | None) -> None:
        super().__init__(limits)
        self._ttft_s = _MARGIN * (ttft_s or math.inf)
        self._tpot_s = _MARGIN * (tpot_s or math.inf)
        self._costs = PassCostModel()
        self._late = set[Sequence]()
        """Prompts that are expected to miss their time to first token."""
        self._num_decode_passes = 0

    @property
    def is_calibrated(self) -> bool:
        """Whether some decode-only batches have been timed. Prefill alone says little of what decoding costs."""
        return self._num_decode_passes >= _CALIBRATION_PASSES

    def record_batch_time(self, chunks: list[ScheduledChunk], seconds: float) -> None:
        self._costs.observe(chunks, seconds)
        if all(chunk.sequence.num_output for chunk in chunks):
            self._num_decode_passes += 1

    def _prefill_order(self, now: float, chunks: list[ScheduledChunk]) -> Iterable[Sequence]:
        """Preempted sequences, an overdue prompt, those that can be on time, and then the late ones, shortest first."""
        by_arrival = sorted(super()._prefill_order(now, chunks), key=lambda sequence: sequence.arrival_time)
        order = [sequence for sequence in by_arrival if sequence.num_output]
        if by_arrival:
            oldest = by_arrival[0]
            if not oldest.num_output and now - oldest.arrival_time > _OVERDUE_FACTOR * self._ttft_s:
                order.append(oldest)
        not_yet_due = [each for each in by_arrival if each.arrival_time + self._ttft_s > now and not each.num_output]
        order += self._on_time(now, chunks, not_yet_due)
        self._late = set(by_arrival) - set(order)
        late = [sequence for sequence in by_arrival if sequence in self._late]
        return order + sorted(late, key=lambda sequence: sequence.num_uncomputed)

    def _on_time(self, now: float, chunks: list[ScheduledChunk], prompts: list[Sequence]) -> list[Sequence]:
        """Where a deadline would be missed, the longest prompt so far is left out (Moore and Hodgson's rule)."""
        if self._ttft_s == math.inf:
            return prompts
        decode_s = self._costs.pass_s(chunks)
        slack_s = self._slack_s(now, chunks)
        longest_first: list[tuple[float, int]] = []  # A heap of negated costs, with indices into `prompts`.
        prefill_s = 0.0
        for index, sequence in enumerate(prompts[:_MAX_LOOKAHEAD]):
            start = sequence.num_computed or len(self._cached_prefix(sequence)) * BLOCK_SIZE
            cost_s = self._costs.chunk_s(start, len(sequence.tokens) - start)
            heapq.heappush(longest_first, (-cost_s, index))
            prefill_s += cost_s
            more_passes = max(prefill_s + decode_s - slack_s, 0) / max(self._tpot_s - decode_s, 1e-6)
            if now + prefill_s + decode_s * (1 + more_passes) > sequence.arrival_time + self._ttft_s:
                negated_cost_s, _ = heapq.heappop(longest_first)
                prefill_s += negated_cost_s
        return [prompts[index] for index in sorted(index for _, index in longest_first)]

    def _max_prefill_tokens(self, now: float, chunks: list[ScheduledChunk], sequence: Sequence) -> int:
        if chunks and self._must_wait(chunks, sequence):
            return 0
        budget_s = self._slack_s(now, chunks)
        for chunk in chunks:
            if not chunk.sequence.num_output and chunk.sequence not in self._late:
                budget_s = min(budget_s, chunk.sequence.arrival_time + self._ttft_s - now)
        if sequence in self._late:
            # A long forward pass would make the next request to arrive late too.
            budget_s = min(budget_s, self._ttft_s / 8)
        budget_s -= self._costs.pass_s(chunks)
        num_tokens = self._costs.tokens_within(budget_s, sequence.num_computed, sequence.num_uncomputed)
        return num_tokens if chunks else max(num_tokens, BLOCK_SIZE)

    def _must_wait(self, chunks: list[ScheduledChunk], sequence: Sequence) -> bool:
        """Whether this prompt would put the time per token of the running requests at risk, however small its chunk."""
        if self._tpot_s == math.inf:
            return False
        if not self.is_calibrated:
            return any(chunk.sequence.num_output for chunk in chunks)
        if self._ttft_s < math.inf:
            return False
        # With no deadline for first tokens, the batch grows only as far as it can decode on time.
        alone_s = self._costs.base_s + self._costs.chunk_s(len(sequence.tokens), 1)
        others_s = sum(self._costs.chunk_s(len(chunk.sequence.tokens), 1) for chunk in chunks)
        return alone_s * _MARGIN <= self._tpot_s < alone_s + others_s

    def _slack_s(self, now: float, chunks: list[ScheduledChunk]) -> float:
        """How long the batch may take. If even decoding alone misses the target, prefill gets as long as decoding."""
        slack_s = math.inf
        for chunk in chunks:
            sequence = chunk.sequence
            if sequence.first_token_time is not None:
                slack_s = min(slack_s, sequence.first_token_time + sequence.num_output * self._tpot_s - now)
        decode_s = self._costs.pass_s(chunk for chunk in chunks if chunk.sequence.num_output)
        if decode_s > self._tpot_s:
            return max(slack_s, 2 * decode_s)
        return slack_s
