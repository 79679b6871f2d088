"""Keeps a sequence's draft tokens in flight through a pipeline (PipeInfer), and drafts only what is likely to pass.

While a sequence's forward pass is on its way, the first stage starts further passes on the draft tokens that would
follow. If the model accepts all drafts of a pass, and then samples the token with which the next pass begins, that next
pass is exactly the one that the scheduler would start now. Otherwise all later passes are dropped. Stages run passes in
order, so what a dropped pass has written to the KV cache is overwritten before anything reads it.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

from atoll.serving.scheduler.base import Scheduler
from atoll.serving.scheduler.sequence import ScheduledChunk, Sequence
from atoll.serving.spec_decode import Proposer

_MAX_PASSES = 16
_MIN_CHANCE = 0.25
"""A draft token is sent only if it has this chance that the model accepts it, with all drafts before it."""
_DECAY = 0.97
"""For each draft token that is verified, of the counts from which a sequence's acceptance rate follows."""


class Pipeline(Protocol):
    def has_room(self) -> bool:
        """Whether the first stage would only wait if it started no further pass."""
        ...

    def drop(self, chunks: list[ScheduledChunk]) -> None:
        """Nobody will wait for the passes of these chunks."""


def passes_in_flight(round_trip_s: float, first_stage_s: float) -> int:
    """How many passes the first stage can start until the first of them is back. It is 1 until both are measured."""
    if not first_stage_s:
        return 1
    return min(1 + math.ceil(round_trip_s / first_stage_s), _MAX_PASSES)


@dataclass
class _Drafts:
    """One sequence's."""

    tokens: list[int] = field(default_factory=list)
    """All that are in flight, which follow the sequence's own tokens."""
    chunks: deque[ScheduledChunk] = field(default_factory=deque)
    """The passes beyond the one that the scheduler knows of."""
    num_accepted: float = 2.0
    num_verified: float = 3.0

    @property
    def max_tokens(self) -> int:
        rate = min(self.num_accepted / self.num_verified, 0.99)
        return max(int(math.log(_MIN_CHANCE) / math.log(max(rate, 0.01))), 1)

    def record(self, sampled: list[int]) -> None:
        for draft, token in zip(self.tokens, sampled, strict=False):
            self.num_accepted = _DECAY * self.num_accepted + (draft == token)
            self.num_verified = _DECAY * self.num_verified + 1


class Lookahead:
    """It does no I/O and reads no clock. Without a `pipeline`, it only limits the drafts of each pass."""

    def __init__(self, scheduler: Scheduler, proposer: Proposer, pipeline: Pipeline | None) -> None:
        self._scheduler = scheduler
        self._proposer = proposer
        self._pipeline = pipeline
        self._drafts: dict[Sequence, _Drafts] = {}

    def propose(self, chunks: list[ScheduledChunk]) -> None:
        """For a batch from the scheduler. With its drafts, it has no more rows of logits than a full batch without."""
        limits = self._scheduler.limits
        num_rows_left = max(limits.max_running, 1 + limits.num_draft_tokens) - len(chunks)
        for chunk in chunks:
            drafts = self._drafts.setdefault(chunk.sequence, _Drafts())
            chunk.num_draft_slots = max(min(chunk.num_draft_slots, drafts.max_tokens, num_rows_left), 0)
            num_rows_left -= chunk.num_draft_slots
        self._proposer.propose(chunks)
        for chunk in chunks:
            self._drafts[chunk.sequence].tokens = list(chunk.draft_tokens)

    def next_chunk(self) -> ScheduledChunk | None:
        """A further pass, if any is worth starting. With more sequences than stages, those fill the pipeline."""
        scheduler = self._scheduler
        if scheduler.waiting or len(scheduler.running) > scheduler.limits.depth:
            return None
        if not (self._pipeline and self._pipeline.has_room()):
            return None
        for sequence, drafts in sorted(self._drafts.items(), key=lambda item: len(item[1].chunks)):
            if not drafts.tokens or sequence.is_cancelled:
                continue
            start = len(sequence.tokens) + len(drafts.tokens)
            wanted = min(
                1 + scheduler.limits.num_draft_tokens,
                scheduler.limits.batch_tokens,
                drafts.max_tokens - len(drafts.tokens),
                sequence.request.sampling.max_tokens - sequence.num_output - len(drafts.tokens) - 1,
            )
            # A pass reads all weights however few tokens it has, so a short one is not worth its time.
            if 2 * wanted <= scheduler.limits.num_draft_tokens:
                continue
            count = scheduler.reserve_slots(sequence, start, wanted)
            tokens = self._proposer.extend(sequence, drafts.tokens, count) if count else []
            if tokens:
                chunk = ScheduledChunk(sequence, start, tokens[:1], 1, len(tokens) - 1, tokens[1:])
                drafts.tokens += tokens
                drafts.chunks.append(chunk)
                return chunk
        return None

    def on_commit(self, sequence: Sequence, new_tokens: list[int], goes_on: bool, now: float) -> list[ScheduledChunk]:
        """Call it after the scheduler's commit. It returns the chunks whose passes have become useless."""
        if sequence.in_flight:
            return []  # That was a part of its prompt, and the drafts follow a later part.
        drafts = self._drafts[sequence]
        drafts.record(new_tokens)
        if drafts.chunks and goes_on:
            following = drafts.chunks[0]
            if following.start == len(sequence.tokens) - 1 and following.tokens == sequence.tokens[-1:]:
                self._scheduler.adopt(drafts.chunks.popleft(), now)
                del drafts.tokens[: len(new_tokens)]
                return []
        dropped = list(drafts.chunks)
        drafts.chunks.clear()
        drafts.tokens = []
        if dropped and self._pipeline:
            self._pipeline.drop(dropped)
        return dropped

    def forget(self, sequence: Sequence) -> None:
        self._drafts.pop(sequence, None)
